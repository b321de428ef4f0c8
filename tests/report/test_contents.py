"""What the report says of a result, and where its figures come from."""

import json
import re
import shutil
from pathlib import Path

import nbformat
import numpy as np
import pytest
import xarray as xr

import analysis
from analysis import catalogue, files, plotting
from analysis.cli import main
from analysis.notebook import claims, saving
from analysis.report.page import write_report
from analysis.tracking.plots import plot_group

NAME = "partition_density"
OWN_CAPTION = "<figcaption>The &lt;test&gt; loss."


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def shipped():
    return analysis.load(saving.shipped_path(NAME))


def save_part(tree, *experiments):
    found = tree["claims"].to_dataset()
    part = tree.drop_nodes({*tree.children} - {*experiments}).copy(deep=True)
    part["claims"] = found.isel(claim=found.experiment.isin(experiments).values)
    analysis.save(part, f"{NAME}.nc")
    return part


def save_own(name="small", differences=([1, 2, 3],), loss=1.0, **attributes):
    """A result as tests/small.py gives it, with a claim for each list of differences."""
    made = [claims.greater(f"Claim {i}", d, 0, "zero") for i, d in enumerate(differences)]
    fit = xr.Dataset({"loss": (("repeat", "step"), [[2, 2, loss]])}, {"step": [0, 1, 2]})
    groups = {"fit": fit, "claims": claims.to_dataset(("fit", claim) for claim in made)}
    tree = xr.DataTree.from_dict(groups)
    tree.attrs = analysis.results.provenance({"pause": 0, "steps": 2}, "cpu", 1) | attributes
    analysis.save(tree, f"{name}.nc")
    return tree


def report(**notebooks):
    return write_report(Path(), notebooks).read_text("utf-8")


def pictures(page):
    return re.findall(r'<img src="([^"]+)', page)


def answer(page):
    return re.findall(r'class="answer">(.*?)</p>', page)[0]


def test_without_the_key_experiment_the_verdicts_answer_and_the_first_figure_opens(shipped):
    verdicts = save_part(shipped, "train_test")["claims"].verdict.values.tolist()
    assert sorted(verdicts) == ["fails", "holds"]
    page = report()
    assert answer(page) == "Of the paper&#39;s claims, 1 holds, 1 fails and none is undecided."
    assert f'id="{NAME}/train_test" open' in page and "How this experiment works" in page
    assert re.search("Not run: .*phases", page)


def test_claims_that_are_not_decided_do_not_pass_for_a_success():
    found = save_own(differences=[[1, -1, 2], [1, 2], [1, np.nan, 2]])["claims"]
    page = report()
    assert "none is decided" in answer(page) and "<td>0</td><td>0</td><td>2</td><td>1</td>" in page
    assert all(reason and reason in page for reason in found.reason.values)


def test_a_notebooks_own_figures_are_kept_until_the_result_changes(small, monkeypatch):
    save_own()
    assert OWN_CAPTION not in report()  # The notebook lies there, but nobody has named it.
    own = report(small=Path(small))
    assert OWN_CAPTION in own and "A small study" in own
    with monkeypatch.context() as patch:
        patch.setattr("analysis.report.page.Saved", None)  # Nothing is drawn twice.
        assert report() == report(small=Path(small)) == own
    save_own(loss=0.5)
    assert "standard layout" in (changed := report()) and pictures(changed) != pictures(own)


def test_a_copy_of_the_replications_draws_only_when_its_notebook_has_run(shipped):
    catalogue.copy_to(Path())
    with Path("replications", NAME, "__init__.py").open("a") as file:
        file.write("open('was_run', 'w').close()\nphases.draw.__doc__ = 'My caption.'\n")
    save_part(shipped, "phases")
    assert "My caption." not in report() and not Path("was_run").exists()
    assert "My caption." in report(**{NAME: Path(f"{NAME}.ipynb")})
    Path("was_run").unlink()
    assert "My caption." in report() and not Path("was_run").exists()


@pytest.mark.parametrize("replaced", [None, "result", "notebook"])
def test_only_the_notebook_that_made_the_result_is_linked(replaced):
    save_own()
    output = nbformat.v4.new_output("display_data", {"image/png": "b2xkIHBpY3R1cmU="})
    cells = [nbformat.v4.new_code_cell(outputs=[output]), nbformat.v4.new_markdown_cell("$x^2$")]
    note = {"result": files.digest("small.nc"), "choice": "preset full, but for seed"}
    files.write(Path("small.ipynb"), nbformat.writes(nbformat.v4.new_notebook(cells=cells)), note)
    if replaced == "result":
        save_own(loss=0.5)
    elif replaced == "notebook":
        nbformat.write(nbformat.v4.new_notebook(cells=cells[:1]), "small.ipynb")
    is_record = replaced is None
    page = report()
    assert "b2xkIHBpY3R1cmU=" not in page and len(pictures(page)) == 1
    assert ("small.ipynb.html" in page) == ("preset full, but for seed" in page) == is_record
    assert not is_record or "<math" in Path("small.ipynb.html").read_text("utf-8")


def test_an_unreadable_result_is_named_and_a_foreign_file_is_passed_over(capsys):
    save_own()
    shutil.copy(Path(__file__).parents[1] / "format_version_1.nc", "released.nc")
    Path("cut.nc").write_bytes(Path("small.nc").read_bytes()[:3000])
    Path("empty.nc").touch()
    weather = xr.Dataset({"rain": ("day", [1.0, 2.0])})
    weather.to_netcdf("weather.nc", engine="h5netcdf")
    weather.to_netcdf("classic.nc", engine="scipy")
    assert main(["report", "."]) == 0
    page, told = Path("index.html").read_text("utf-8"), capsys.readouterr().err
    assert re.findall(r"(\w+)\.nc could not be read", page) == ["cut", "empty"]
    assert re.findall(r"^(\w+)\.nc: ", told, re.MULTILINE) == ["cut", "empty"]
    assert re.findall(r'<section id="(\w+)', page) == ["released", "small"]


def test_a_figure_that_cannot_be_drawn_costs_neither_the_claims_nor_the_other_figures(
    shipped, capsys
):
    part = save_part(shipped, "phases", "train_test")
    part["phases"] = part["phases"].to_dataset().rename(local_complexity="mine")
    analysis.save(part, f"{NAME}.nc")
    page = report()
    assert "The figure of phases could not be drawn" in page and len(pictures(page)) == 2
    assert "phases could not" in capsys.readouterr().err and "claims" in answer(page)


def test_a_point_that_was_replaced_since_the_merge_lends_the_sweep_no_figure():
    Path("swept").mkdir()
    trees = [save_own(f"swept/lr={lr}", [[lr, 2 * lr, 4 * lr]]) for lr in (1, 2)]
    groups = {
        name: xr.concat([t[name].to_dataset() for t in trees], xr.Variable("lr", [1, 2]))
        for name in ("fit", "claims")
    }
    merged = xr.DataTree.from_dict(groups)
    lists = {"grid": {"lr": [1, 2]}, "points": ["lr=1", "lr=2"], "failed": {}}
    merged.attrs = trees[-1].attrs | {name: json.dumps(value) for name, value in lists.items()}
    analysis.save(merged, "swept.nc")
    assert len(pictures(page := report())) == 3 and 'href="#swept/fit"' in page
    save_own("swept/lr=2", [[-1, -2, -3]], created="2020-01-01T00:00:00+00:00")
    assert len(pictures(report())) == 2
    save_own("swept/lr=2", [[2, 4, 8]], loss=0.5, created="2999-01-01T00:00:00+00:00")
    assert len(pictures(report())) == 2  # Its claims are the same, or it may have none.
    shutil.rmtree("swept")
    assert len(pictures(page := report())) == 1 and "could not be read" not in page


@pytest.mark.parametrize(
    ("steps", "scale"),
    [
        ([0, 1, 3, 10, 30, 100, 300, 1000], "symlog"),
        ([0, *np.unique(np.geomspace(1, 500, 40).astype(int))], "symlog"),
        ([16, 32, 64, 128], "log"),
        ([0, 100, 200, 300, 400, 500], "linear"),
        ([0, 1, 100, 200, 300, 350], "linear"),
        ([0, 100, 150], "linear"),
        ([7], "linear"),
    ],
)
def test_a_trackers_steps_get_the_axis_on_which_they_lie_evenly(steps, scale):
    with plotting.collected():
        (ax,) = plot_group("mine", xr.Dataset({"size": ("step", steps)}, {"step": steps}))
    low, high = ax.get_xlim()
    assert ax.get_xscale() == scale and -steps[-1] / 10 < low < steps[0] <= steps[-1] < high


def test_a_trackers_figures_say_what_they_show():
    steps = xr.Dataset(coords={"step": [0, 1000]})
    performance = steps.assign(train_loss=("step", [2.0, 0.5]))
    gradients = steps.assign(gap=("step", [0.1, 0.2]), floor=("step", [0.1, 0.1]))
    groups = {"/": steps, "performance": performance, "gradients": gradients}
    analysis.save(xr.DataTree.from_dict(groups), "run.nc")
    page = report()
    assert answer(page) == "Between steps 0 and 1,000, the train loss went from 2 to 0.5."
    loss, gap = re.findall("<figcaption>(.*?)<", page)
    assert loss.startswith("The loss at each step") and "The floor is" in gap
