"""Results that earlier versions stored still open and draw."""

import shutil
from pathlib import Path

import pytest
from IPython.display import HTML, Image

import analysis
from analysis.cli import main
from analysis.notebook import saving
from analysis.report.saved import Saved

OLD = Path(__file__).with_name("version_0_1.nc")  # Of compare_architectures, at the smoke preset.
EXPERIMENTS = {*analysis.load(OLD).children} - {"claims"}
CAPTION = "The training and validation score"


def test_an_old_result_is_exported_by_todays_notebook(tmp_path):
    assert main(["export", str(OLD), "--out", str(tmp_path)]) == 0
    assert {file.stem for file in tmp_path.glob("*.pdf")} >= EXPERIMENTS
    assert f"fit: {CAPTION}" in (tmp_path / "captions.txt").read_text("utf-8")


def test_an_old_result_is_reported(tmp_path, capsys):
    shutil.copy(OLD, tmp_path)
    assert main(["report", str(tmp_path)]) == 0 and not capsys.readouterr().err
    page = (tmp_path / "index.html").read_text("utf-8")
    assert all(f'id="{OLD.stem}/{name}"' in page for name in EXPERIMENTS) and CAPTION in page


def test_an_old_result_is_reopened(monkeypatch):
    shown = []
    monkeypatch.setattr("analysis.report.saved.display", lambda *things: shown.extend(things))
    analysis.reopen(OLD)
    assert sum(isinstance(thing, Image) for thing in shown) >= len(EXPERIMENTS)
    *texts, table = (thing.data for thing in shown if isinstance(thing, HTML))
    assert CAPTION in "".join(texts) and "Verdict" in table


@pytest.mark.parametrize("name", ["partition_density", "gradient_directions"])
def test_a_result_that_names_no_notebook_is_known_by_its_parameters(name):
    result = analysis.load(saving.shipped_path(name))
    result.attrs.pop("notebook", None)
    assert Saved(result, None).original == name
