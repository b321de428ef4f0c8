"""The report in a browser, at the width of a laptop and of a phone."""

import shutil

import nbformat
import pytest

import analysis
from analysis import catalogue
from analysis.cli import main
from analysis.notebook import evidence

pytestmark = pytest.mark.slow
NAME = "compare_architectures"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report #1")
    shutil.copy(evidence.path_of(NAME), folder / "other.nc")
    tree = analysis.load(evidence.path_of(NAME))
    analysis.save(tree.drop_nodes("transfer"), folder / f"{NAME}.nc")
    executed = nbformat.read(catalogue.find(NAME), 4)
    executed.metadata["analysis"] = {"preset": "full", "changed": ["seed"]}
    nbformat.write(executed, folder / f"{NAME}.ipynb")
    assert main(["report", str(folder)]) == 0
    return folder


@pytest.mark.parametrize("width", [1366, 390])
def test_a_reader_finds_what_fails_and_its_figure(browser, folder, width):
    from playwright.sync_api import expect

    verdicts = analysis.load(evidence.path_of(NAME))["claims"].verdict.values.tolist()
    with browser.new_page(viewport={"width": width, "height": 768}) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
        page.on("pageerror", requests.append)
        page.goto((folder / "index.html").as_uri())
        for words in [
            "preset full, but for seed",
            "Not run: transfer",
            "claims fail",
            "Notebooks not run",
        ]:
            expect(page.get_by_text(words).first).to_be_in_viewport()
        assert page.evaluate("document.body.scrollHeight") < 1366 * 3500 / max(width, 900)
        assert page.evaluate("document.documentElement.scrollWidth") <= width

        expect(page.locator("img:visible")).to_have_count(0)
        page.locator("#failing a", has_text="Their agreement").last.click()
        expect(page.locator("figcaption:visible")).to_contain_text("features:")
        expect(page.locator("img:visible")).to_be_in_viewport()

        rows = page.locator("tr[data-verdict]:visible")
        page.get_by_label("Verdict").select_option("fails")
        expect(rows).to_have_count(2 * verdicts.count("fails"))
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.get_by_label("Origin").select_option("paper")
        expect(rows).to_have_count(0)

        page.get_by_role("link", name="The notebook").click()
        expect(page.locator("h1")).to_contain_text("Which architecture should I train")
        assert page.locator("math").count() and page.locator("img").count()
        assert {*requests} <= {"file", "data"}
