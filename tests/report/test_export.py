import shutil
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr

import analysis
from analysis import plotting
from analysis.cli import main
from analysis.notebook import saving
from tests.figures import overprints


@pytest.fixture
def compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copy(saving.shipped_path("compare_architectures"), "c.nc")


def test_chosen_experiments_are_exported_with_their_numbers_and_the_models_display_names(compared):
    names, chosen = (
        ["--name", "cnn", "Net-S & co", "--name", "mlp", "Ours"],
        "fit,decision,transfer",
    )
    assert main(["export", compared, "--out", "out", "--experiments", chosen, *names]) == 0
    assert {file.stem for file in Path("out").glob("*.pdf")} == {*chosen.split(",")}
    picture, table = (Path("out", n).read_text("utf-8") for n in ("fit.svg", "claims_tabular.tex"))
    assert "Net-S &amp; co" in picture and "cnn" not in picture and "mlp" not in picture
    assert r"Guided by Net-S \& co, Ours is closer" in table and r"\begin{tabular}" in table
    assert {*pd.read_csv("out/claims.csv").experiment} == {"transfer"}
    assert "Ours" in pd.read_csv("out/decision_table_1.csv").iloc[:, 0].tolist()
    rows = pd.read_csv("out/fit.csv").query("variable == 'test_accuracy' and model == 'cnn'")
    expected = analysis.load(compared)["fit"].test_accuracy.sel(model="cnn")
    assert rows.value.tolist() == pytest.approx(expected.values.tolist())


def test_an_unknown_experiment_is_refused_before_anything_is_written(compared, capsys):
    assert main(["export", compared, "--out", "out", "--experiments", "fitt"]) == 2
    assert "Did you mean 'fit'" in capsys.readouterr().err and not Path("out").exists()


def test_an_added_experiment_gets_a_figure_also_without_its_notebook(compared):
    tree = analysis.load(compared)
    tree["mine"] = xr.Dataset(
        {"lead": (("repeat", "size"), [[1, 2, 4], [2, 3, 5]])}, {"size": [1, 2, 3]}
    )
    analysis.save(tree, compared)
    with pytest.warns(UserWarning, match="--notebook"):
        assert main(["export", compared, "--out", "out", "--experiments", "mine"]) == 0
    assert ">lead<" in Path("out/mine.svg").read_text("utf-8")


def test_labels_that_would_overprint_are_turned_wrapped_and_given_room():
    with plotting.for_a_column(3.25), plotting.collected() as figures:
        for ax in plotting.panels(4):
            ax.set_xticks(range(6), [f"method {i}" for i in range(6)])
            ax.set_yticks(range(18), [f"layer {i}" for i in range(18)])
            ax.set_title("A title that is much longer than its panel")
    assert len([*overprints(figures[0])]) > 4
    plotting.fit_width(figures[0], 3.25)
    assert not [*overprints(figures[0])]
    assert len(figures[0].axes[0].get_yticklabels()) == 18
