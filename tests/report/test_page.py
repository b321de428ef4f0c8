"""The report in a browser, at the width of a laptop and of a phone."""

import shutil

import pytest

import analysis
from analysis.cli import main
from analysis.notebook import saving

pytestmark = pytest.mark.slow
NAME = "partition_density"
# Enough of them that their figures are folded.
EXPERIMENTS = ["robustness", "phases", "train_test", "random_points", "gelu"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tree = tmp_path_factory.mktemp("report #1"), analysis.load(saving.shipped_path(NAME))
    found = tree["claims"].to_dataset()
    tree = tree.drop_nodes({*tree.children} - {*EXPERIMENTS})
    tree["claims"] = found.isel(claim=found.experiment.isin(EXPERIMENTS).values)
    analysis.save(tree, folder / f"{NAME}.nc")
    assert main(["report", str(folder)]) == 0
    for name in (f"{NAME}.nc", f".resume/{NAME}.nc.report", f".resume/written/{NAME}.nc.report"):
        shutil.copy(folder / name, folder / name.replace(NAME, "other #2"))
    assert main(["report", str(folder)]) == 0
    return folder


@pytest.fixture(params=[(1366, 768), (390, 844)], ids=["laptop", "phone"])
def page(request, browser, folder):
    width, height = request.param
    with browser.new_page(viewport={"width": width, "height": height}) as page:
        requests = []
        page.on("request", lambda request: requests.append(request.url.partition(":")[0]))
        page.on("pageerror", requests.append)
        page.goto((folder / "index.html").as_uri())
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert {*requests} <= {"file", "data"}


def test_the_first_screen_has_the_answer_the_key_figure_and_the_counts(page, folder):
    from playwright.sync_api import expect

    result = analysis.load(folder / f"{NAME}.nc")
    start = result["phases"].local_complexity.sel(points="train", step=0).mean().item()
    expect(page.locator(".answer").first).to_contain_text(f"{start:.1f}")
    expect(page.locator(".exhibit").first).to_have_id(f"{NAME}/phases")
    for part in (".answer", ".counts", ".exhibit > summary", "img"):
        expect(page.locator(part).first).to_be_in_viewport(ratio=1)
    found = result["claims"]
    for row, origin in [(1, "paper"), (-1, "ours")]:
        verdicts = found.verdict.values[found.origin == origin].tolist()
        counts = [verdicts.count(v) for v in ("holds", "fails", "inconclusive", "not tested")]
        cells = page.locator(".counts").first.locator("tr").nth(row).locator("td")
        expect(cells).to_have_text([*map(str, counts)])


@pytest.mark.parametrize("experiment", ["train_test", "phases"])
def test_a_claim_leads_to_its_figure_and_back_returns_to_it(page, folder, experiment):
    from playwright.sync_api import expect

    found = analysis.load(folder / f"{NAME}.nc")["claims"].to_dataset()
    claim = found.isel(claim=found.experiment.values.tolist().index(experiment))
    section = page.locator("section").last
    listed = section.locator(".filtered", has_text="The paper's claims")
    exhibit = section.locator(f".exhibit[id$='/{experiment}']")
    expect(exhibit.locator("img")).to_be_visible(visible=experiment == "phases")

    listed.locator("summary").click()
    link = listed.get_by_role("link", name=claim.claim.item(), exact=True)
    for _ in range(2):
        link.click()
        expect(exhibit.locator("img")).to_be_in_viewport(ratio=1)
        for text in (f"{claim.effect:.3g}", f"{claim.low:.3g} to {claim.high:.3g}"):
            expect(exhibit.get_by_text(text, exact=True).first).to_be_in_viewport()
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = false)")
        page.go_back()
        expect(link).to_be_in_viewport()
    page.reload()
    expect(link).to_be_in_viewport()


def test_claims_are_found_by_verdict_and_origin(page, folder):
    from playwright.sync_api import expect

    found = analysis.load(folder / f"{NAME}.nc")["claims"]
    rows, holds = page.locator(".filtered tr[data-verdict]:visible"), found.verdict == "holds"
    page.get_by_label("Verdict").select_option("holds")
    expect(rows).to_have_count(2 * holds.sum().item())
    expect(rows.first).to_be_in_viewport()
    page.get_by_label("Origin").select_option("paper")
    expect(rows).to_have_count(2 * (holds & (found.origin == "paper")).sum().item())
