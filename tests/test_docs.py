import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """Its `python` blocks. A `py` block is a fragment, which cannot run by itself."""
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_the_examples_print_numbers_or_pass_their_own_tests(tmp_path, monkeypatch, capsys, page):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    exec(examples(page), defined := {})
    tested = [test() for name, test in defined.items() if name.startswith("test_")]
    printed = capsys.readouterr().out
    assert tested or re.search(r"\d", printed)
    assert "nan" not in printed.lower().split()


def test_the_api_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "docs" / "make_api.py"))
    assert capsys.readouterr().out == (ROOT / "docs" / "api.md").read_text("utf-8"), "make api"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
