"""What a reader sees, and what the saved notebook holds, as cells run and buttons are pressed."""

import builtins
import inspect
import json
import sys
import threading
import time
from pathlib import Path

import pytest
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import analysis
from analysis.notebook import saving, turns, widgets
from analysis.notebook.panel import ADOPT
from tests.small import CELLS, PARAMETERS, write

NET = """
from torch import nn

class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
"""
VIEW = """
from analysis.notebook import widgets

@study.view
def curves(results, p):
    require("fit" in results, "Run fit first.")
    loss = results["fit"].loss

    def draw(figure, repeat):
        figure.subplots().plot(loss[repeat])

    yield widgets.Explorer(draw, (2, 2), repeat=[0, 1])

curves.show()
"""
FIT, SIZE = "experiment:fit", "experiment:size"
SOURCES = CELLS | {"net": NET, "view": VIEW, "verdicts": "study.verdicts()"}
OF_FIT = [FIT, "view", "verdicts", "claims"]


class Notebook(DisplayPublisher):
    """Runs cells in an IPython shell, and keeps their outputs as JupyterLab does."""

    def __init__(self):
        super().__init__()
        self.outputs, self.widgets, self._by_id = {}, {}, {}
        self.gives_ids = "cell_id" in inspect.signature(InteractiveShell.run_cell).parameters

    def publish(self, data, metadata=None, *, transient=None, update=False, **others):
        display_id = (transient or {}).get("display_id")
        if update:
            self._by_id[display_id].clear()
            self._by_id[display_id].update(data)
        else:
            self.outputs[self.cell].append(data)
            self._by_id[display_id] = data

    def run(self, *cells):
        for cell in cells:
            self.edit(cell, SOURCES.get(cell, cell)).raise_error()

    def edit(self, cell, source):
        self.cell, self.outputs[cell] = cell, []
        named = {"cell_id": cell} if self.gives_ids else {}
        return self.shell.run_cell(source, store_history=True, **named)

    def set(self, line):
        self.edit("parameters", PARAMETERS + line).raise_error()

    def words(self, cell):
        return "".join(output.get("text/html", "") for output in self.outputs[cell])

    def pictures(self, cell):
        return [output["image/png"] for output in self.outputs[cell] if "image/png" in output]

    def live(self, cell):
        return self.widgets[cell].children[1]

    def outdated(self):
        return [cell for cell in self.outputs if "ut of date" in self.words(cell)]


@pytest.fixture
def notebook(small, monkeypatch):
    made = Notebook()
    monkeypatch.setenv("JPY_SESSION_NAME", write([("", NET), *CELLS.items()]))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(builtins, "__IPYTHON__", True, raising=False)
    config = Config({"HistoryManager": {"enabled": False}})
    made.shell = InteractiveShell.instance(
        config=config, ipython_dir=str(Path("ipython").resolve())
    )
    made.shell.display_pub = made
    made.shell.display_formatter.active_types = made.shell.display_formatter.format_types
    monkeypatch.setattr(made.shell, "enable_gui", lambda gui=None: None)

    def note(widget):
        made.widgets[made.cell] = widget

    monkeypatch.setattr(widgets.Live, "_ipython_display_", note, raising=False)
    made.run("net", "parameters", "check", "definitions", FIT, SIZE, *OF_FIT[1:])
    yield made
    made.shell.cleanup()
    InteractiveShell.clear_instance()


def is_dimmed(face):
    return "lab-outdated" in face.body._dom_classes


def enter(panel, **values):
    panel.controls.fold.selected_index = 0
    for name, value in values.items():
        panel.controls.each[name].box.value = value


def saved_parameters():
    return json.loads(analysis.load("results/small.nc").attrs["parameters"])


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_controls_are_what_was_read_and_the_rare_ones_are_folded(notebook):
    controls = notebook.live(FIT).controls
    in_view = ["seed", "repeats", "dataset", "model", "lr", "steps", "batch_size", "pause"]
    assert [*controls.each] == in_view
    assert 'title="The size of a step."' in controls.each["lr"].children[0].value
    controls.fold.selected_index = 0
    folded = "device weights labels tokenizer image_size input_scale text_length task series"
    assert {*controls.each} == {*in_view, *folded.split(), "missing", "drop"}


def test_a_trial_stands_beside_the_notebooks_own_and_reaches_nothing_that_is_saved(notebook):
    panel, saved = notebook.live(FIT), (notebook.pictures(FIT), notebook.words(FIT))
    own = panel.face.words.value
    panel.controls.each["lr"].children[1].value = "0.05"
    assert is_dimmed(panel.face) and "lr has changed from 0.01 to 0.05" in panel.status.value
    panel.start().join()
    assert not is_dimmed(panel.face) and "-p experiments fit -p lr 0.05" in panel.face.notice.value
    for words in ("falls at 0.05", "The &lt;test&gt; loss."):
        assert words in panel.face.words.value
    panel.which.index = 1
    assert panel.face.words.value == own and "trial" not in panel.face.notice.value
    notebook.run("claims")
    assert saved_parameters()["lr"] == 0.01 and not notebook.outdated()
    assert (notebook.pictures(FIT), notebook.words(FIT)) == saved
    panel.which.index = 0
    panel.reset()
    assert panel.face.words.value == own and not is_dimmed(panel.face)


def edit_value(notebook, is_back=False):
    notebook.set("" if is_back else "lr = 0.05")


def edit_class(notebook, is_back=False):
    notebook.edit("net", NET if is_back else NET.replace("8", "16"))


def edit_helper(notebook, is_back=False):
    source = CELLS["definitions"]
    notebook.edit("definitions", source if is_back else source.replace("t, y)\n", "t / 2, y)\n"))


def edit_file(notebook, is_back=False):
    Path("sizes.py").write_text("WIDTH = 8" if is_back else "WIDTH = 16")
    notebook.run("pass")


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (edit_value, "lr has changed from 0.01 to 0.05"),
        (edit_class, "Net was edited"),
        (edit_helper, "the code of fit was edited"),
        (edit_file, "sizes.py has changed"),
    ],
)
def test_what_no_longer_matches_is_dimmed_until_its_work_is_finished(notebook, edit, reason):
    if edit is edit_class:
        notebook.set("model = Net")
        notebook.run("check", *OF_FIT)
    first = {cell: notebook.pictures(cell) for cell in (FIT, "view")}
    edit(notebook)
    for cell in OF_FIT:
        assert reason in notebook.words(cell) and "opacity:0.3" in notebook.words(cell)
        face = getattr(notebook.live(cell), "face", notebook.live(cell))
        assert is_dimmed(face) and reason in face.notice.value
    dimmed = {cell: notebook.pictures(cell) for cell in first}

    notebook.live(FIT).start().join()
    assert {*notebook.outdated()} - {"check"} == {"claims"}  # Only its cell writes the file.
    assert not is_dimmed(notebook.live("view"))
    for cell in first:
        assert len({*first[cell], *dimmed[cell], *notebook.pictures(cell)}) == 3

    edit(notebook, is_back=True)
    assert not notebook.outdated()
    assert {cell: notebook.pictures(cell) for cell in first} == first


def test_a_value_dims_only_what_read_it_and_a_bad_one_dims_all(notebook):
    notebook.live(SIZE).start().join()
    notebook.set("scale = 2")
    assert notebook.outdated() == [SIZE, "verdicts"]
    notebook.set("scale = -1")
    assert "scale must be a number above 0" in notebook.words("view")
    notebook.set("")
    assert notebook.outdated() == ["claims"] and "size has been run" in notebook.words("claims")


def test_the_notebooks_own_is_marked_behind_a_trial_and_a_trial_can_become_it(notebook):
    panel = notebook.live(FIT)
    enter(panel, lr="0.05")
    panel.start().join()
    assert "The notebook&#x27;s own" in panel.face.words.value
    notebook.set("steps = 6")
    assert is_dimmed(panel.face) and "steps has changed from 4 to 6" in panel.status.value
    panel.start().join()
    assert not is_dimmed(panel.face) and "The notebook&#x27;s own" not in panel.face.words.value
    panel.which.index = 1
    assert is_dimmed(panel.face) and "Out of date" in panel.face.notice.value
    notebook.set("steps, lr = 6, 0.05")
    assert panel.trial is None and "falls at 0.05" in notebook.words(FIT)


def test_one_button_gives_a_value_to_the_whole_notebook_until_the_parameters_run(notebook):
    notebook.set("experiments = 'all'")
    notebook.run(SIZE)
    panel = notebook.live(FIT)
    assert panel.buttons[ADOPT].layout.display == "none"
    enter(panel, model="notebook:Net")
    assert panel.buttons[ADOPT].layout.display is None
    panel.adopt().join()
    assert notebook.outdated() == ["check", "claims"]
    notebook.run("claims")
    for cell in [*OF_FIT, SIZE]:
        assert "A panel has set model notebook:Net" in notebook.words(cell)
    assert notebook.live(SIZE).controls.each["model"].box.value == "notebook:Net"
    assert saved_parameters()["model"] == "notebook:Net"
    assert saved_parameters()["experiments"] == ["fit", "size"]
    assert "A panel has set model notebook:Net" in analysis.load("results/small.nc").attrs["notes"]

    notebook.set("experiments = 'all'")
    assert notebook.outdated() == ["claims"] and "A panel" not in notebook.words(SIZE)
    assert panel.controls.each["model"].box.value == "nets.py:make"


def test_a_later_cell_overrules_a_panel(notebook):
    study = notebook.shell.user_ns["study"]
    study.adopt(lr=0.05, steps=6)
    notebook.run("lr = 0.01")
    assert study.now().pick("lr", "steps") == {"lr": 0.01, "steps": 6}


def test_another_experiment_shows_its_cost_and_is_kept_once_run(notebook):
    panel = notebook.live(SIZE)
    assert "likely to take 5 minutes" in panel.status.value and not panel.controls.each
    assert "Not run" in notebook.words(SIZE)
    enter(panel)
    likely = {*panel.controls.each}
    panel.start().join()
    assert {*panel.controls.each} > {"scale", "lr"} and {*panel.controls.each} - {"device"} < likely
    assert "Not run" not in notebook.words(SIZE) and "scale 1" in notebook.words(SIZE)
    notebook.run("claims")
    assert saved_parameters()["experiments"] == ["fit", "size"]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("lr", "<b>", "not &#x27;&lt;b&gt;&#x27;"), ("dataset", "a/b.csv", "no file or folder")],
)
def test_a_bad_value_is_explained_in_place(notebook, name, value, message):
    enter(panel := notebook.live(FIT), **{name: value})
    panel.adopt().join()
    assert message in panel.status.value and not panel.buttons["Run"].disabled
    notebook.run("pass")
    assert not notebook.outdated()


def test_stop_ends_a_long_run_after_a_double_click(notebook):
    enter(panel := notebook.live(FIT), steps="1e7")
    log, threads = Path("steps-small.log"), threading.active_count()
    thread, before = panel.start(), log.stat().st_size
    panel.buttons["Run"].click()
    assert threading.active_count() == threads + 1
    wait_for(lambda: log.stat().st_size > before)
    panel.buttons["Stop"].click()
    thread.join(60)
    notebook.run("pass")  # Every panel is brought up to date after a cell.
    assert "Stopped" in panel.status.value
    panel.reset()
    assert "Stopped" not in panel.status.value


def test_a_second_stop_breaks_off_work_that_reports_no_progress(notebook, monkeypatch):
    monkeypatch.setattr(turns, "_GRACE", 0)
    endless = "def endless(p):\n    pathlib.Path('begun').touch()\n    while True: time.sleep(0.01)"
    notebook.edit("endless", f"@study.experiment\n{endless}\nendless.show()").raise_error()
    thread = (panel := notebook.live("endless")).start()
    wait_for(Path("begun").exists)
    panel.stop()
    assert "Press Stop again" in panel.status.value
    panel.stop()
    thread.join(60)
    assert "Stopped" in panel.status.value


def test_an_interrupt_fails_the_cell_in_one_line(notebook, capsys):
    notebook.run("@study.experiment\ndef cut(p): raise KeyboardInterrupt", "experiments = 'cut'")
    for cell in ("cut.show()", "cut.run()"):
        capsys.readouterr()
        assert not notebook.edit("cut", cell).success
        (line,) = capsys.readouterr().out.splitlines()
        assert "Finished work is kept" in line


@pytest.fixture
def others(notebook, monkeypatch):
    """Three experiments without a cell of their own. Only `second` has a shipped result."""
    for name in ("first", "second", "third"):
        source = CELLS[FIT].replace("fit", name).removesuffix(f"{name}.show()\n")
        notebook.run(source.replace("seed):", f'seed):\n    """Is it {name}?\n\n    Why not."""'))
    study = notebook.shell.user_ns["study"]
    shipped = {"second": saving.Shipped(study.outcome("fit", study.now()), "full", {})}
    monkeypatch.setattr(saving, "shipped_outcome", lambda notebook, own: shipped.get(own.name))
    notebook.set("experiments = 'fit,first'")


def sources(notebook):
    table = notebook.outputs["browse"][0]["text/plain"]
    return [line.partition(":")[0] for line in table.splitlines()]


def test_browse_lists_the_others_runs_those_named_and_keeps_what_a_button_ran(notebook, others):
    notebook.edit("browse", "study.browse()").raise_error()
    assert sources(notebook) == ["first (this run)", "second (shipped)", "third (not run)"]
    assert len(notebook.pictures("browse")) == 1
    assert notebook.words("browse").count("1 holds") + notebook.words("browse").count("1 inc") == 2

    chooser = notebook.live("browse")
    assert [*chooser.panels] == ["first"]
    chooser.menu.value = "second"
    panel = chooser.opened.children[0]
    assert "Why not." in panel.children[0].value and "lr" in panel.controls.each
    assert "shipped result" in panel.face.words.value and "<img" in panel.face.words.value
    assert "<img" not in notebook.words("browse")
    panel.start().join()
    assert sources(notebook)[1] == "second (this run)" and "<img" in notebook.words("browse")

    notebook.set("lr = 0.05")
    assert sources(notebook) == ["first (not run)", "second (shipped)", "third (not run)"]
    assert notebook.words("browse").count("Out of date") == 2


def test_a_chosen_experiment_goes_on_following_when_a_cell_runs_twice(notebook, others):
    notebook.edit("browse", "study.browse()").raise_error()
    (chooser := notebook.live("browse")).menu.value = "second"
    (panel := chooser.panels["second"]).start().join()
    for line in ("", "", "lr = 0.05"):
        notebook.set(line)
    assert is_dimmed(panel.face) and "lr has changed" in panel.face.notice.value


def test_without_cell_ids_neither_of_two_equal_cells_is_left_unmarked(notebook):
    notebook.gives_ids = False
    for cell in ("one", "two"):
        notebook.edit(cell, "fit.show()").raise_error()
    assert "two" not in notebook.outdated()
    notebook.set("lr = 0.05")
    assert {"one", "two"} <= {*notebook.outdated()}


def test_browse_in_a_batch_run_announces_each_and_makes_no_widget(notebook, others, monkeypatch):
    monkeypatch.setenv("ANALYSIS_BATCH", "request")
    monkeypatch.setenv("ANALYSIS_EVENTS", "events")
    notebook.edit("browse", "study.browse(leaving_out=[third])").raise_error()
    assert sources(notebook) == ["first (this run)", "second (shipped)"]
    assert Path("events").read_text().splitlines()[-1] == "done first"
    assert len(notebook.pictures("browse")) == 1 and "browse" not in notebook.widgets


def test_an_edited_folder_dims_what_read_it_once_a_run_has_seen_the_edit(notebook):
    Path("extra").mkdir()
    source = "def seen(p):\n    p.watch('extra')\n    return {'n': 1}\nseen.run()\nseen.show()"
    notebook.edit("seen", f"@study.experiment\n{source}").raise_error()
    Path("extra/new").touch()
    notebook.run("claims")
    assert "extra has changed" in notebook.words("seen")
