"""Each notebook in real JupyterLab: run it small, move its explorers, press its button."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import papermill
import pytest

from analysis import catalogue

pytestmark = pytest.mark.slow

EXPERIMENTS = {
    "geometry_bias": "spectrum",
    "partition_density": "phases,slice",
    "guidance": "guides",
    "feature_interaction": "interaction",
    "gradient_directions": "bias",
    "compare_architectures": "fit,geometry",
}
PANEL = "jupyterapp.shell.currentWidget"


def without_a_browser(reason):
    (pytest.fail if os.environ.get("ANALYSIS_NEEDS_BROWSER") else pytest.skip)(reason)


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        without_a_browser("Playwright is missing: pip install playwright")
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(path).exists():
            without_a_browser("There is no Chromium: playwright install chromium")
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        with playwright.chromium.launch(executable_path=path, args=quiet) as chromium:
            yield chromium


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


@pytest.mark.parametrize("name", catalogue.EVERY_NOTEBOOK)
def test_the_widgets_change_their_pictures(browser, lab, name):
    from playwright.sync_api import expect

    (folder, address), source = lab, catalogue.find(name)
    small = catalogue.preset(source, "smoke", name) | {"experiments": EXPERIMENTS[name]}
    papermill.execute_notebook(source, folder / f"{name}.ipynb", small, prepare_only=True)
    cells = enumerate(cell["source"] for cell in catalogue.cells(folder / f"{name}.ipynb"))
    panels = {
        i: "RunPanel" in text
        for i, text in cells
        if "widgets.Explorer(" in text or "widgets.RunPanel(" in text
    }
    assert {*panels.values()} == {True, False}

    with browser.new_page(viewport={"width": 1400, "height": 1100}) as page:
        page.set_default_timeout(180_000)
        page.goto(address(name))
        page.wait_for_function(
            f"window.jupyterapp && {PANEL}?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        page.evaluate("jupyterapp.commands.execute('notebook:run-all-cells')")
        assert (folder / "results" / f"{name}.nc").exists()
        for index, has_button in panels.items():
            page.evaluate(f"{PANEL}.content.activeCellIndex = {index}")
            page.evaluate(f"{PANEL}.content.scrollToItem({index}, 'end')")
            box = page.locator(".jp-Cell.jp-mod-active .widget-vbox").first
            picture = box.locator("img.widget-image")
            before = picture.get_attribute("src")
            if has_button:
                expect(picture).to_be_hidden()
                box.get_by_role("button", name="Run").click()
            else:
                pixels = picture.screenshot()
                slider = box.locator(".noUi-handle").first
                is_first = float(slider.get_attribute("aria-valuenow")) == 0
                slider.press("ArrowRight" if is_first else "ArrowLeft")
            expect(picture).not_to_have_attribute("src", before or "", timeout=90_000)
            expect(picture).to_be_visible()
            assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 400
            assert has_button or picture.screenshot() != pixels
            box.screenshot(path=folder / f"{name}-{index}.png")  # For a look after a change.
        page.evaluate(f"{PANEL}.sessionContext.shutdown()")
