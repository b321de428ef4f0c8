"""A result that version 0.1 stored still opens and draws."""

from pathlib import Path

import analysis
from analysis.cli import main

OLD = Path(__file__).with_name("version_0_1.nc")  # Of compare_architectures, at the smoke preset.


def test_an_old_result_is_drawn_by_todays_notebook(tmp_path):
    assert main(["export", str(OLD), "--out", str(tmp_path)]) == 0
    drawn = {file.stem for file in tmp_path.glob("*.pdf")}
    assert drawn > {*analysis.load(OLD).children} - {"claims"}
    captions = (tmp_path / "captions.txt").read_text("utf-8")
    assert "fit: The training and validation score" in captions
