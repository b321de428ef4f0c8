"""Write the docs' verdict tables and the scorecard from the shipped results: `make evidence`."""

import re
from collections import Counter
from pathlib import Path

import analysis
from analysis import catalogue
from analysis.notebook import claims, saving, tables
from analysis.report import scorecard

DOCS = Path(__file__).parent
# A paper's page names its notebook in a mark: <!-- verdicts geometry_bias -->.
PAGES = {
    name: page
    for name in catalogue.NOTEBOOKS
    for page in DOCS.glob("*.md")
    if f"<!-- verdicts {name} -->" in page.read_text("utf-8")
}


def claims_of(name):
    return analysis.load(saving.shipped_path(name))["claims"].to_dataset()


def grouped(name):
    return claims.by_origin(claims.table(claims_of(name), in_full=True))


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in lines)


def counts(rows):
    found = Counter(row["verdict"] for row in rows)
    return [str(found[verdict]) for verdict in tables.COLOURS]


def failures(name):
    return [row for row in grouped(name)["paper"] if row["verdict"] == "fails"]


def totals(name):
    """The counts by origin, and those of the paper's own claims that fail."""
    groups = {origin: rows for origin, rows in grouped(name).items() if origin != "identity"}
    rows = [[claims.ORIGINS[origin], *counts(rows)] for origin, rows in groups.items()]
    text = table(["", *map(str.capitalize, tables.COLOURS)], rows)
    failed = [f"- {row['claim']} (`{row['experiment']}`)" for row in failures(name)]
    if not failed:
        return f"{text}\n\nNone of the paper's claims fails."
    return "\n".join([text, "", "These claims of the paper fail:", "", *failed])


def overview():
    rows = [
        [f"[{page.stem.title()}](docs/{page.name})", *counts(grouped(name)["paper"])]
        for name, page in PAGES.items()
    ]
    return table(["The paper's own claims", *map(str.capitalize, tables.COLOURS)], rows)


def filled(page, text):
    marked = r"(<!-- verdicts[ \w]* -->\n).*(<!-- /verdicts -->)"
    new, count = re.subn(
        marked, lambda m: f"{m[1]}{text}\n\n{m[2]}", page.read_text("utf-8"), flags=re.S
    )
    assert count, f"{page.name} lacks the marks."
    return page, new


def pages():
    yield filled(DOCS.parent / "README.md", overview())
    for name, page in PAGES.items():
        yield filled(page, totals(name))


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text, "utf-8")
    for name, page in PAGES.items():
        drawn = scorecard.picture(page.stem.title(), claims_of(name))
        (DOCS / "scorecard" / f"{page.stem}.png").write_bytes(drawn)
