"""Each notebook in real JupyterLab: run it small, and use its panels and explorers."""

import os
import secrets
import socket
import subprocess
import sys
import time

import papermill
import pytest

from analysis import catalogue

pytestmark = pytest.mark.slow

# An experiment to run with the notebook; a parameter of it; one that makes it long; another one.
EXPERIMENTS = {
    "geometry_bias": ("spectrum", "n_models", "n_models", "theorem_mlp"),
    "partition_density": ("phases", "radius", "steps", "membership"),
    "guidance": ("guides", "lr", "steps", "parity"),
    "feature_interaction": ("interaction", "k", "steps", "estimation"),
    "gradient_directions": ("bias", "lr", "steps", "leak"),
    "compare_architectures": ("fit", "steps", "steps", "partition"),
}
PANEL = "jupyterapp.shell.currentWidget"


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    """The folder that it serves, and the address of a file there."""
    folder, token = tmp_path_factory.mktemp("lab"), secrets.token_hex()
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    options = f"""--no-browser --allow-root --expose-app-in-browser --ip=127.0.0.1 --port={port}
        --LabApp.news_url=None --LabApp.extension_manager=readonly
        --LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate""".split()
    homes = {f"JUPYTER_{kind}_DIR": str(folder / ".home") for kind in ("CONFIG", "DATA", "RUNTIME")}
    environment = os.environ | homes | {"JUPYTER_TOKEN": token, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            root = f"http://127.0.0.1:{port}/lab/workspaces"
            yield folder, lambda name: f"{root}/{name}/tree/{name}.ipynb?token={token}&reset"
        finally:
            server.terminate()


@pytest.mark.parametrize("name", catalogue.STUDIES)
def test_a_reader_can_explore(browser, lab, name):
    from playwright.sync_api import expect

    (folder, address), source = lab, catalogue.find(name)
    experiment, parameter, budget, other = EXPERIMENTS[name]
    small = catalogue.preset(source, "smoke", name) | {"experiments": experiment}
    papermill.execute_notebook(source, folder / f"{name}.ipynb", small, prepare_only=True)
    cells, result = catalogue.cells(folder / f"{name}.ipynb"), folder / "results" / f"{name}.nc"
    expect.set_options(timeout=120_000)

    def outputs(tag, word=""):
        is_it = (tag in cell["metadata"]["tags"] and word in cell["source"] for cell in cells)
        for index in [index for index, found in enumerate(is_it) if found]:
            page.evaluate(
                f"{PANEL}.content.deselectAll(); {PANEL}.content.activeCellIndex = {index}"
            )
            page.evaluate(f"{PANEL}.content.scrollToItem({index}, 'end')")
            yield page.locator(".jp-Cell.jp-mod-active .jp-Cell-outputArea")

    def press(button):
        panel.get_by_role("button", name=button, exact=True).click()

    def nudge(slider):
        is_first = float(slider.get_attribute("aria-valuenow")) == 0
        slider.press("ArrowRight" if is_first else "ArrowLeft")

    with browser.new_page(viewport={"width": 1366, "height": 900}) as page:
        page.set_default_timeout(180_000)
        page.goto(address(name))
        page.wait_for_function(
            f"window.jupyterapp && {PANEL}?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        page.add_style_tag(content=".Toastify { display: none }")
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        saved = result.read_bytes()

        output = next(outputs(f"experiment:{experiment}", ".show()"))
        panel = output.locator(".lab-live")
        expect(panel.locator("img").first).to_be_visible()
        expect(output.locator(".lab-static").first).to_be_hidden()
        picture = panel.locator("img").first.get_attribute("src")
        effects = panel.locator("td:nth-child(2)").all_inner_texts()
        nudge(panel.locator(f".parameter-{parameter} .noUi-handle"))
        expect(panel).to_contain_text("Press Run")
        press("Run")
        expect(panel).to_contain_text(f"-p experiments {experiment} -p {parameter} ")
        assert panel.locator("img").first.get_attribute("src") != picture
        assert panel.locator("td:nth-child(2)").all_inner_texts() != effects
        panel.screenshot(path=folder / f"{name}.png")  # For a look after a change.

        panel.locator(f".parameter-{budget} input").fill("-3")
        press("Run")
        expect(panel).to_contain_text(f"{budget} must be a whole number")
        panel.locator(f".parameter-{budget} input").fill("1000000")
        expect(panel).to_contain_text("Press Run")
        press("Run")
        expect(panel.locator("progress")).to_be_visible()
        press("Stop")
        expect(panel).to_contain_text("Stopped")

        panel = next(outputs(f"experiment:{other}", ".show()")).locator(".lab-live")
        expect(panel).to_contain_text("It is likely to take")
        press("Parameters")
        labels = panel.locator(".lab-control .widget-html-content")
        expect(labels.first).to_be_visible()
        assert all(label.evaluate("x => x.scrollWidth <= x.clientWidth") for label in labels.all())
        press("Run")
        expect(panel.locator("img").first).to_be_visible()
        expect(panel.locator("table").last).to_contain_text("Verdict")

        for output in outputs("explorer", "Explorer("):
            image = output.locator("img.widget-image").first
            before = image.get_attribute("src")
            nudge(output.locator(".noUi-handle").first)
            expect(image).not_to_have_attribute("src", before)
            assert image.evaluate("image => image.decode().then(() => image.naturalWidth)") > 400
        assert result.read_bytes() == saved
        page.evaluate(f"{PANEL}.sessionContext.shutdown()")
