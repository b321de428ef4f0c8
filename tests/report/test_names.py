"""A name stays text in a figure, and a formula beside it stays a formula."""

import io
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr

import analysis
from analysis import plotting
from analysis.cache.steps import Reader
from analysis.cache.store import Store
from analysis.cli import main
from analysis.notebook.sheets import drawn
from analysis.notebook.widgets import Explorer

NAMES = ["$a$.py:make", r"$\oops{$", "US$", "AU$", "from $5 to $10", "$", "$$", "_private"]
RESULT = xr.Dataset(
    {"score": (("model", "repeat"), np.arange(16.0).reshape(8, 2) + 1)}, {"model": NAMES}
)


@pytest.fixture(autouse=True)
def no_names(monkeypatch):
    monkeypatch.setattr(plotting, "_names", set())


def texts(figure):
    """Those that are plain. A formula is written letter by letter."""
    with plotting.for_a_column(7):
        figure.savefig(file := io.BytesIO(), format="svg")
    return in_svg(file.getvalue())


def in_svg(contents):
    return [node.text for node in ElementTree.fromstring(contents).iterfind(".//{*}text")]


def by_hand(ax):
    for name, scores in zip(NAMES, RESULT.score, strict=True):
        ax.plot([name, name], scores, label=name)
    ax.set(title="US$/AU$", xlabel="$v_j$ of $a$.py:make", ylabel=r"$\lambda$", yscale="log")
    ax.text(0, 1, NAMES[0][:5])
    ax.legend()


def test_names_in_ticks_legends_and_titles_stay_text():
    made = drawn(lambda result, p: by_hand(plotting.panels(1)[0]), RESULT, Reader({}, Store()))
    shown = texts(*made.figures)
    assert [shown.count(name) for name in NAMES] == [2] * len(NAMES)
    assert {"US$/AU$", "$a$.p"} <= {*shown}
    (ax,) = made.figures[0].axes
    assert (ax.get_xlabel(), ax.get_ylabel()) == (r"$v_j$ of \$a\$.py:make", r"$\lambda$")
    assert not any("mathdefault" in text for text in filter(None, shown))
    assert Explorer(lambda figure, n: by_hand(figure.subplots()), n=[1, 2]).image.value


def test_the_shared_plots_keep_names_outside_a_notebook_too():
    ax = plotting.dots(RESULT.score.expand_dims(data=["$x$"]), "data", "model")
    shown = {text.removeprefix(plotting.KEEP) for text in texts(ax.figure)}
    assert {*NAMES, "$x$"} <= shown


def test_a_trackers_keys_and_the_names_to_show_are_exported_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    curves = xr.Dataset({key: ("step", [1.0, 2.0]) for key in ["$a$", "_b", "c"]}, {"step": [0, 1]})
    analysis.save(xr.DataTree.from_dict({"/": curves[["step"]], "mine": curves}), "run.nc")
    assert main(["export", "run.nc", "--name", "$a$", "$x$", "--name", "c", r"$\y$"]) == 0
    assert {"$x$", "_b", r"$\y$"} <= {*in_svg(Path("run_export/mine.svg").read_bytes())}
