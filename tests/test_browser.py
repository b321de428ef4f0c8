"""An article, used as a reader would: at length in JupyterLab, and briefly in the classic Notebook.

The tests in JupyterLab share one kernel.
"""

import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib.metadata import distributions
from importlib.util import find_spec

import nbformat
import psutil
import pytest

from analysis import catalogue
from tests.conftest import without_a_browser

pytestmark = pytest.mark.slow

NAME = "partition_density"
PANEL = "jupyterapp.shell.currentWidget"
KERNEL = f"{PANEL}?.sessionContext?.session?.kernel"
# Cells are known by words in their source.
PARAMETERS, NET, PLAYGROUND = "radius: float", "class Net(", "Playground("
CHECK, PHASES, EXPLORER = "study.check()", "phases.show()", "through_training.show()"
BROWSE, SAVE, SCRATCH = "study.browse(", "study.save()", "# Scratch"
HANDLE = ":is(.noUi-handle, .ui-slider-handle)"  # Of a slider in ipywidgets 8, and in 7.


@contextmanager
def reading(front_end, browser, folder):
    """A reader of the article in this front end, who has pressed Run All."""
    token = secrets.token_hex()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"--no-browser --allow-root --ip=127.0.0.1 --port={port}".split()
    homes = {f"JUPYTER_{kind}_DIR": str(folder / ".home") for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | homes | {"JUPYTER_TOKEN": token, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", *front_end.COMMAND.split(), *options]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            address = f"http://127.0.0.1:{port}/{front_end.PAGES}/{NAME}.ipynb?token={token}"
            with browser.new_page(viewport={"width": 1366, "height": 900}) as page:
                yield front_end(page, folder, address, psutil.Process(server.pid))
        finally:
            server.terminate()


def write_small(path):
    """At the smoke preset, without outputs, and of the toys only with the playground."""
    notebook = nbformat.read(source := catalogue.find(NAME), as_version=4)
    values = catalogue.preset(source, "smoke", NAME) | {"experiments": ["phases", "layers"]}
    cells = []
    for cell in notebook.cells:
        tags = cell.metadata.get("tags", [])
        if "parameters" in tags:
            cell.source += "".join(f"\n{name} = {value!r}" for name, value in values.items())
        is_shown = ".show()" in cell.source or catalogue.TOY in tags
        is_used = any(words in cell.source for words in (PLAYGROUND, PHASES, EXPLORER))
        if cell.cell_type == "code" and (is_used or not is_shown):
            cells.append(nbformat.v4.new_code_cell(cell.source, metadata=cell.metadata))
    notebook.cells = [*cells, nbformat.v4.new_code_cell(SCRATCH)]
    notebook.metadata.pop("widgets", None)
    nbformat.write(notebook, path)
    return [cell.source for cell in notebook.cells]


class Reader:
    """In JupyterLab."""

    COMMAND = """jupyterlab --expose-app-in-browser --LabApp.extension_manager=readonly
        --LabApp.news_url=None --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"""
    PAGES = "lab/tree"

    def __init__(self, page, folder, address, server):
        self.page, self.path, self.server = page, folder / f"{NAME}.ipynb", server
        self.sources = write_small(self.path)
        page.set_default_timeout(180_000)
        page.goto(address)
        self.wait_for_kernel()
        self.command("notebook:run-all-cells")

    def wait_for_kernel(self):
        self.page.wait_for_function(f"window.jupyterapp && {KERNEL}?.status == 'idle'")
        self.page.add_style_tag(content=".Toastify { display: none }")

    def command(self, name, *, wait=True):
        self.page.evaluate(f"{'' if wait else 'void '}jupyterapp.commands.execute('{name}')")

    def index(self, words):
        return next(i for i, source in enumerate(self.sources) if words in source)

    def cell(self, words):
        """Select it, and return its output."""
        index, notebook = self.index(words), f"{PANEL}.content"
        self.page.evaluate(f"{notebook}.deselectAll(); {notebook}.activeCellIndex = {index}")
        self.page.evaluate(f"{notebook}.scrollToItem({index}, 'end')")
        return self.page.locator(".jp-Cell.jp-mod-active .jp-Cell-outputArea")

    def live(self, words):
        return self.cell(words).locator(".lab-live")

    def run(self, words, *, add="", swap=("", ""), wait=True):
        """The cell as it first was, but for a line that is added or words that are swapped."""
        self.cell(words)
        source = f"{self.sources[self.index(words)].replace(*swap)}\n{add}"
        self.type(source)
        self.command("notebook:run-cell", wait=wait)

    def type(self, source):
        model = f"{PANEL}.content.activeCell.model.sharedModel"
        self.page.evaluate(f"source => {model}.setSource(source)", source)

    def save(self):
        self.page.evaluate(f"{PANEL}.context.save()")

    def restart(self):
        self.page.evaluate(f"{KERNEL}.restart()")

    def reopen(self):
        """With a new kernel, which knows none of the widgets."""
        self.save()
        self.restart()
        self.page.reload()
        self.wait_for_kernel()

    def saved(self, words):
        """The pictures and the HTML of the cell, in the file."""
        self.save()
        outputs = nbformat.read(self.path, as_version=4).cells[self.index(words)].outputs
        assert not [output for output in outputs if output.output_type == "error"]
        data = [output.get("data", {}) for output in outputs]
        pictures = ["".join(each["image/png"].split()) for each in data if "image/png" in each]
        return pictures, "".join(each.get("text/html", "") for each in data)

    def use_workers(self, count):
        self.run(SCRATCH, add=f"import os; os.environ['ANALYSIS_WORKERS'] = '{count}'")

    def workers(self):
        """Without the two resource trackers, which live as long as the kernel does."""
        children = [child for kernel in self.server.children() for child in kernel.children()]
        return [child for child in children if "LokyProcess" in " ".join(child.cmdline())]

    def look(self, name):
        """For a look after a change."""
        self.page.screenshot(path=self.path.with_name(f"{name}.png"))


class ClassicReader(Reader):
    """Its page has nothing in common with JupyterLab's, and it tells the kernel no cell's id."""

    COMMAND = "nbclassic"
    _HAS_SEVEN = any(not each.version.startswith("6.") for each in distributions(name="notebook"))
    PAGES = "nbclassic/notebooks" if _HAS_SEVEN else "notebooks"

    def wait_for_kernel(self):
        self.page.wait_for_function(
            "window.Jupyter?.notebook?.kernel?.info_reply.status && !Jupyter.notebook.kernel_busy"
            " && Jupyter.notebook.kernel.widget_manager"
        )

    def command(self, name, *, wait=True):
        action = name.replace("run-all-below", "run-all-cells-below")
        self.page.evaluate(f"Jupyter.actions.call('jupyter-{action}')")
        if wait:
            self.page.wait_for_function("!document.querySelector('.cell.running')")

    def cell(self, words):
        self.page.evaluate(f"void Jupyter.notebook.select({self.index(words)})")
        self.page.locator(".cell.selected").evaluate("cell => cell.scrollIntoView(false)")
        return self.page.locator(".cell.selected .output")

    def type(self, source):
        self.page.evaluate("text => Jupyter.notebook.get_selected_cell().set_text(text)", source)

    def save(self):
        self.page.evaluate("Jupyter.notebook.save_notebook(false)")

    def restart(self):
        self.page.evaluate("new Promise(done => Jupyter.notebook.kernel.restart(done))")


@pytest.fixture(scope="module")
def reader(browser, tmp_path_factory):
    with reading(Reader, browser, tmp_path_factory.mktemp("lab")) as made:
        yield made


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=120_000)
    return expect(locator)


def press(panel, name):
    panel.get_by_role("button", name=name, exact=True).first.click()


def run(panel):
    press(panel, "Run")
    expect(panel.locator(".lab-outdated")).to_have_count(0)
    expect(panel.get_by_role("button", name="Run", exact=True)).to_be_enabled()


def enter(panel, name, value):
    panel.locator(f".parameter-{name} input").fill(value)


def picture(panel):
    return panel.locator("img").first.get_attribute("src").partition(",")[2]


def effects(panel):
    return panel.locator("td:nth-child(2)").all_inner_texts()


def test_the_playground_follows_its_sliders_and_waits_for_train(reader):
    playground, before = reader.live(PLAYGROUND), reader.saved(PLAYGROUND)
    image, sliders = playground.locator("img"), playground.locator(HANDLE)
    expect(image).to_be_visible()
    expect(reader.cell(PLAYGROUND).locator("img:visible")).to_have_count(1)
    first = image.get_attribute("src")
    sliders.last.press("ArrowLeft")
    expect(image).not_to_have_attribute("src", first)
    second = image.get_attribute("src")
    sliders.first.press("ArrowLeft")
    expect(image).to_have_css("opacity", "0.3")
    expect(playground).to_contain_text("Press Train")
    reader.look("playground")
    press(playground, "Train")
    expect(image).to_have_css("opacity", "1")
    expect(image).not_to_have_attribute("src", second)
    assert len(before[0]) == 1 and reader.saved(PLAYGROUND) == before


def test_a_trial_is_shown_and_not_saved(reader):
    panel, before = reader.live(PHASES), reader.saved(PHASES)
    expect(reader.cell(PHASES).locator("img:visible")).to_have_count(1)
    assert [picture(panel)] == before[0]
    reader.look("own")
    own = effects(panel)
    panel.locator(f".parameter-radius {HANDLE}").press("ArrowRight")
    expect(panel).to_contain_text("Press Run")
    run(panel)
    expect(panel).to_contain_text("-p experiments phases -p radius 1")
    reader.look("trial")
    assert [picture(panel)] != before[0] and effects(panel) != own
    assert reader.saved(PHASES) == before
    press(panel, "Reset")
    expect(panel).not_to_contain_text("A trial")


@pytest.mark.parametrize(("workers", "radius"), [(1, 3), (2, 2)])
def test_run_brings_the_saved_notebook_up_to_date(reader, workers, radius):
    reader.use_workers(workers)
    before = reader.saved(PHASES)[0]
    reader.run(PARAMETERS, add=f"radius = {radius}")
    for cell in (SAVE, EXPLORER, PHASES):
        expect(reader.live(cell)).to_contain_text("Out of date, since radius has changed")
        assert "Out of date" in reader.saved(cell)[1]
    reader.look("outdated")
    run(panel := reader.live(PHASES))
    pictures, words = reader.saved(PHASES)
    assert pictures == [picture(panel)] != before
    assert f"radius {radius}," in words and "Out of date" not in words
    assert "Out of date" not in reader.saved(EXPLORER)[1]
    image = (explorer := reader.live(EXPLORER)).locator("img")
    first = image.get_attribute("src")
    explorer.locator(HANDLE).press("ArrowLeft")
    expect(image).not_to_have_attribute("src", first)


def test_an_edited_class_gives_new_numbers(reader):
    reader.run(PARAMETERS, add="model = Net")
    run(panel := reader.live(PHASES))
    before = effects(panel)
    reader.run(NET, swap=("32", "12"))
    expect(reader.live(PHASES)).to_contain_text("Out of date, since Net was edited")
    run(panel := reader.live(PHASES))
    assert effects(panel) != before and reader.saved(PHASES)[0] == [picture(panel)]
    reader.run(PARAMETERS)
    expect(reader.live(PHASES)).not_to_contain_text("Out of date")


def test_stop_stops_after_a_double_click_and_while_a_cell_waits(reader):
    reader.use_workers(2)
    enter(panel := reader.live(PHASES), "steps", "1000000")
    expect(panel).to_contain_text("Press Run")
    for cell_waits in (False, True):
        panel.get_by_role("button", name="Run", exact=True).dblclick()
        expect(panel.locator("progress")).to_be_visible()
        assert len(reader.workers()) == 2
        if cell_waits:
            reader.run(SCRATCH, add="print(6 * 7)", wait=False)
            expect(reader.cell(SCRATCH)).to_contain_text("Waiting for the run of phases")
            panel = reader.live(PHASES)
            reader.look("waiting")
        press(panel, "Stop")
        expect(panel).to_contain_text("Stopped")
        assert not reader.workers()
    press(panel, "Reset")
    expect(reader.cell(SCRATCH)).to_have_text("42")


def test_an_interrupt_is_brief_and_halts_run_all(reader):
    reader.run(PARAMETERS, add="steps = 1000000")
    reader.cell(PHASES)
    reader.command("notebook:run-all-below", wait=False)
    expect((output := reader.cell(PHASES)).locator("progress")).to_be_visible()
    reader.command("notebook:interrupt-kernel")
    expect(output).to_contain_text("Finished work is kept")
    assert len(output.inner_text().strip().splitlines()) == 1
    reader.wait_for_kernel()
    expect(reader.cell(SCRATCH)).to_have_text("")
    reader.run(PARAMETERS, add="experiments = ['phases', 'unheard_of']")
    reader.run(CHECK)
    expect(reader.cell(CHECK)).to_contain_text("Unknown experiment 'unheard_of'")
    for cell in (PARAMETERS, CHECK, PHASES, BROWSE, SAVE):
        reader.run(cell)


def test_an_experiment_from_the_table_runs_and_is_there_after_reopening(reader):
    chooser = reader.live(BROWSE)
    row = chooser.locator("tr", has_text="random_points")
    expect(row).not_to_contain_text("this run")
    expect(chooser.locator("tr", has_text="layers").first).to_contain_text("this run")
    menu = chooser.locator(".lab-chooser select")
    menu.select_option(index=1)
    panel = chooser.locator(".lab-panel").first
    expect(panel).to_contain_text("It is likely to take")
    labels = panel.locator(".lab-control .widget-html-content")
    assert all(label.evaluate("x => x.scrollWidth <= x.clientWidth") for label in labels.all())
    panel.scroll_into_view_if_needed()
    reader.look("chosen")
    press(panel, "Run")
    expect(row).to_contain_text("this run")
    expect(panel).not_to_contain_text("Not run")
    drawn = picture(panel)
    expect(reader.live(SAVE)).to_contain_text("random_points has been run")

    reader.reopen()
    expect(reader.cell(BROWSE).locator("img:visible")).to_have_count(2)
    assert reader.cell(BROWSE).locator("img").last.get_attribute("src").endswith(drawn)
    for cell in (PLAYGROUND, PHASES):
        expect(reader.cell(cell).locator("img:visible")).to_have_count(1)
        expect(reader.cell(cell).locator(".jupyter-widgets:visible")).to_have_count(0)
    reader.look("reopened")


def test_the_classic_notebook_shows_each_figure_once_with_and_without_a_kernel(browser, tmp_path):
    if not find_spec("nbclassic"):
        without_a_browser("The classic Notebook is missing: pip install nbclassic")
    with reading(ClassicReader, browser, tmp_path) as reader:
        for cell in (PLAYGROUND, EXPLORER, BROWSE, PHASES):
            expect(reader.live(cell).locator("img")).to_be_visible()
            expect(reader.cell(cell).locator("img:visible")).to_have_count(1)
            expect(reader.cell(cell).locator(".lab-static:visible")).to_have_count(0)
        reader.look("own")
        before = reader.saved(PHASES)[0]
        reader.run(PARAMETERS, add="radius = 2")
        expect(panel := reader.live(PHASES)).to_contain_text("Out of date, since radius")
        run(panel)
        assert reader.saved(PHASES)[0] == [picture(panel)] != before

        reader.reopen()
        reader.run(PLAYGROUND)  # One cell that is alive hides nothing of the others.
        expect(reader.live(PLAYGROUND).locator("img")).to_be_visible()
        for cell in (PLAYGROUND, EXPLORER, PHASES):
            expect(reader.cell(cell).locator("img:visible")).to_have_count(1)
        expect(reader.cell(PHASES).get_by_text("radius 2")).to_be_visible()
        expect(reader.cell(PHASES).get_by_text("could not be displayed")).to_be_hidden()
        reader.look("reopened")
        expect(reader.cell(SAVE).get_by_text("Out of date, since radius")).to_be_visible()
