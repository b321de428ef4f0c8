"""No command replaces a file of the user's, or a result that held more."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import analysis
from analysis import files, results
from analysis.cli import main
from analysis.cli.plan import plan
from analysis.notebook import saving

EXPORT = ["export", "c.nc", "--out", "paper", "--experiments", "mine"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kept(folder="."):
    return {file.name: file.read_bytes() for file in Path(folder).glob("earlier/*")}


def test_our_own_file_is_replaced_and_every_edit_of_it_is_kept():
    path = Path("a.txt")
    assert [files.write(path, text) for text in ("one", "two")] == [None, None]
    for edit in ("mine", "mine too", "mine"):
        path.write_text(edit)
        assert files.write(path, "three").read_text() == edit
    files.remove(path)
    files.write(path, "four")
    path.write_text("last")
    files.remove(path)
    assert kept() == {"a.1.txt": b"mine", "a.2.txt": b"mine too", "a.3.txt": b"last"}
    assert not path.exists()


def test_a_kill_before_the_new_file_is_in_place_leaves_the_old_one_ours(monkeypatch):
    def killed(temporary, target):
        if target == path:
            raise KeyboardInterrupt
        return replace(temporary, target)

    path, replace = Path("a.txt"), Path.replace
    files.write(path, "old", {"from": "this"})
    monkeypatch.setattr(Path, "replace", killed)
    with pytest.raises(KeyboardInterrupt):
        files.write(path, "new", {"from": "that"})
    assert path.read_text() == "old" and files.made_from(path) == {"from": "this"}


def result(repeats=2, shift=0, names=("fit",)):
    loss = xr.Dataset({"loss": ("repeat", np.arange(repeats) + shift)}, {"repeat": range(repeats)})
    return xr.DataTree.from_dict(dict.fromkeys(names, loss))


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        (result(), False),
        (result(repeats=3), False),
        (result(names=["fit", "size"]), False),
        (result(repeats=1), True),
        (result(shift=1), True),
        (result(names=["size"]), True),
    ],
)
def test_a_result_is_kept_unless_the_new_one_holds_all_of_it(new, is_kept):
    results.update(result(), path := Path("r.nc"))
    before = path.read_bytes()
    results.update(new, path)
    assert [*kept().values()] == ([before] if is_kept else [])
    assert analysis.load(path).identical(new)


@pytest.mark.parametrize(
    ("command", "name", "attributes"),
    [
        ("run", "small.ipynb", None),
        ("run", "index.html", None),
        ("run", "small.nc", {}),
        ("run", "small.nc", {"parameters": "{}", "grid": "{}"}),
        ("sweep", "index.html", None),
        ("sweep", "small.nc", {}),
        ("sweep", "small.nc", {"parameters": "{}"}),
    ],
)
def test_a_file_in_the_way_is_refused_before_any_work(small, capsys, command, name, attributes):
    (path := Path("out", name)).parent.mkdir()
    if attributes is None:
        path.write_text("mine")
    else:
        analysis.save(xr.Dataset(attrs=attributes), path)
    before, grid = path.read_bytes(), ["--grid", "seed", "0"] if command == "sweep" else []
    assert main([command, small, "--out", "out", *grid]) == 2
    assert f"would replace {path}" in capsys.readouterr().err.replace(f"{Path.cwd()}/", "")
    assert path.read_bytes() == before and not [*Path().glob("steps-*")]


def test_a_plain_dataset_with_a_sweeps_attributes_holds_no_experiment():
    analysis.save(xr.Dataset(attrs={"parameters": "{}", "grid": "{}"}), "plain.nc")
    assert saving.held(Path("plain.nc")) == {}


@pytest.fixture
def exportable():
    tree = analysis.load(saving.shipped_path("compare_architectures"))
    mine = xr.Dataset({"lead": (("repeat", "size"), [[1, 2], [2, 3]])}, {"size": [1, 2]})
    analysis.save(xr.DataTree.from_dict({"/": tree.to_dataset(), "mine": mine}), "c.nc")
    Path("paper").mkdir()


@pytest.mark.parametrize("name", ["references.bib", "provenance.json", "mine.pdf", "mine.csv"])
def test_an_export_writes_nothing_if_a_file_of_yours_is_in_the_way(exportable, capsys, name):
    Path("paper", name).write_text("mine")
    assert main(EXPORT) == 2 and name in capsys.readouterr().err
    assert [file.read_text() for file in Path("paper").iterdir()] == ["mine"]


@pytest.mark.filterwarnings("ignore:mine")
def test_an_export_is_repeated_and_keeps_what_was_edited_also_without_its_notes(exportable, capsys):
    assert [main(EXPORT), main(EXPORT)] == [0, 0] and not kept("paper")
    Path("paper/mine.svg").write_text("retouched")
    assert main(EXPORT) == 0 and kept("paper") == {"mine.1.svg": b"retouched"}
    assert str(Path("paper/earlier/mine.1.svg")) in capsys.readouterr().out
    shutil.rmtree("paper/.resume")
    Path("paper/references.bib").write_text("extended")
    assert main(EXPORT) == 0 and kept("paper")["references.1.bib"] == b"extended"


def test_a_report_refuses_your_page_and_renews_its_own():
    analysis.save(xr.Dataset(), "stray.nc")
    (page := Path("index.html")).write_text("mine")
    assert main(["report", "."]) == 2 and page.read_text() == "mine"
    page.unlink()
    assert main(["report", "."]) == 0
    shutil.rmtree(".resume")
    assert main(["report", "."]) == 0 and not kept()


@pytest.mark.slow
def test_a_run_goes_on_over_damaged_files_and_keeps_an_edited_notebook(small, capsys):
    assert main(command := ["run", small, "--out", "out"]) == 0
    first, (job,) = analysis.load("out/small.nc"), plan([small], Path("out"), None, {})
    assert job.finished()
    ((seal, note),) = json.loads((file := Path("out/.resume/written/small.ipynb")).read_text())
    altered = [[[seal, note | change]] for change in ({"sources": 3}, {"parameters": {}})]
    for damaged in ([], None, [3], *altered):
        file.write_text(json.dumps(damaged))
        assert not plan([small], Path("out"), None, {})[0].finished()

    for file in [Path("out/small.nc"), *filter(Path.is_file, Path("out/.resume").rglob("*"))]:
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2] + b"\xff")
    edited = Path("out/small.ipynb").read_bytes().replace(b"A small study", b"My remarks")
    Path("out/small.ipynb").write_bytes(edited)
    Path("out/small.failed.ipynb").write_text("debugged")
    assert main(command) == 0 and "small.1.ipynb" in capsys.readouterr().out
    assert {edited, b"debugged"} <= {*kept("out").values()}
    assert analysis.load("out/small.nc")["fit"].identical(first["fit"])


def test_the_command_prints_in_an_encoding_without_greek(monkeypatch):
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["list", "geometry_bias"]) == 0
    pipe.flush()
    assert b"n_models" in pipe.buffer.getvalue()
