"""Write the docs' verdict tables and the scorecard from the shipped results: `make evidence`."""

import re
from collections import Counter
from pathlib import Path

import analysis
from analysis.notebook import claims, saving, tables
from analysis.report import scorecard

DOCS = Path(__file__).parent
PAGES = {
    "geometry_bias": "geometry",
    "partition_density": "partition",
    "guidance": "guidance",
    "feature_interaction": "features",
    "gradient_directions": "gradients",
    "compare_architectures": "comparing",
}
PAPERS = [*PAGES][:5]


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


def exceptions(name):
    """The totals, and the claims that fail. The scorecard has all of the paper's own."""
    groups = grouped(name)
    totals = [[claims.ORIGINS[origin], *counts(rows)] for origin, rows in groups.items()]
    failed = [
        f"- {row['claim']} (`{row['experiment']}`, {origin})"
        for origin, rows in groups.items()
        for row in rows
        if row["verdict"] == "fails"
    ]
    titles = ["", *map(str.capitalize, tables.COLOURS)]
    return "\n".join([table(titles, totals), "", "These fail:", "", *failed])


def summary(name):
    own = claims.by_origin(claims.rows(claims_of(name)))["paper"]
    link = f"[{PAGES[name].title()}](docs/{PAGES[name]}.md)"
    return [link, *counts(own)]


def overview():
    titles = map(str.capitalize, tables.COLOURS)
    return table(["The paper's own claims", *titles], [*map(summary, PAPERS)])


def filled(page, text):
    marked = r"(<!-- verdicts -->\n).*(<!-- /verdicts -->)"
    new, count = re.subn(
        marked, lambda m: f"{m[1]}{text}\n\n{m[2]}", page.read_text("utf-8"), flags=re.S
    )
    assert count, f"{page.name} lacks the marks."
    return page, new


def pages():
    yield filled(DOCS.parent / "README.md", overview())
    for name, page in PAGES.items():
        yield filled(DOCS / f"{page}.md", exceptions(name))


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text, "utf-8")
    for name in PAPERS:
        drawn = scorecard.picture(PAGES[name].title(), claims_of(name))
        (DOCS / "scorecard" / f"{PAGES[name]}.png").write_bytes(drawn)
