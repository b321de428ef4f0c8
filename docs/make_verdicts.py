"""Write the scorecard and the docs' verdict tables from the shipped results: `make evidence`."""

import re
from collections import Counter
from html import escape
from pathlib import Path

import analysis
from analysis import catalogue
from analysis.notebook import claims, saving, tables
from analysis.report import scorecard

DOCS = Path(__file__).parent
SCORECARD = DOCS / "scorecard" / "README.md"
SECOND_SEED = DOCS.parent / "tests" / "second_seed"
# A paper's page names its notebook in a mark: <!-- verdicts geometry_bias -->.
PAGES = {
    name: page
    for name in catalogue.NOTEBOOKS
    for page in DOCS.glob("*.md")
    if f"<!-- verdicts {name} -->" in page.read_text("utf-8")
}
VERDICTS = [*map(str.capitalize, tables.COLOURS)]
DECIDED = "holds", "fails"
DATASETS = {
    "fashion-mnist-14": "Fashion-MNIST",
    "mnist": "MNIST",
    "cifar10-16": "CIFAR-10 at 16 px",
}
OTHER_DATA = {  # Of the experiments that take no examples from `dataset`.
    "random inputs": "spectrum architectures",
    "the paper's formulas": "closed_form",
    "synthetic data": "donut memorisation eigen_index simplicity unit_probes theorem_mlp "
    "theorem_conv copy_paste collisions parity",
    "Python's help pages": "language large_language",
}


def claims_of(name):
    found = saving.shipped_outcomes(name).items()
    return claims.to_dataset((n, claim) for n, own in found for claim in own.outcome.claims)


def data_of(name, experiment):
    if name == "gradient_directions":
        return "synthetic data"
    others = [data for data, listed in OTHER_DATA.items() if experiment in listed.split()]
    dataset = saving.shipped_outcomes(name)[experiment].parameters["dataset"]
    return others[0] if others else DATASETS[dataset]


def entries(name):
    tests = scorecard.tests_in(claims_of(name))
    for test in tests:
        shipped = saving.shipped_outcomes(name)[test["experiment"]]
        test["data"] = data_of(name, test["experiment"])
        test["run"] = f"`{shipped.preset}`, seed {shipped.parameters['seed']}"
        if repeats := shipped.outcome.result.sizes.get("repeat"):
            test["run"] += f", {repeats} repeats"
    return scorecard.entries(name, tests)


def on_the_second_seed(name):
    found = (analysis.load(file)["claims"] for file in sorted(SECOND_SEED.glob(f"{name}*.nc")))
    tests = [test for own in found for test in scorecard.tests_in(own.to_dataset())]
    return {entry.statement: entry for entry in scorecard.entries(name, tests)}


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", r"\|") for c in row) + " |" for row in lines)


def counts(verdicts):
    found = Counter(verdicts)
    return [str(found[verdict]) for verdict in tables.COLOURS]


def title(name):
    return PAGES[name].stem.title()


def totals(name):
    """The paper's claims, and then the single tests of each origin."""
    tests = claims.by_origin(claims.table(claims_of(name), in_full=True))
    rows = [[claims.ORIGINS["paper"], *counts(entry.verdict for entry in entries(name))]]
    labels = claims.ORIGINS | {"paper": "Our tests of them"}
    for origin in [origin for origin in tests if origin != "identity"]:
        rows.append([labels[origin], *counts(test["verdict"] for test in tests[origin])])
    return table(["", *VERDICTS], rows)


def overview(folder):
    rows = [
        [f"[{title(name)}]({folder}/{page.name})", *counts(own.verdict for own in entries(name))]
        for name, page in PAGES.items()
    ]
    return table(["The paper's own claims", *VERDICTS], rows)


def decided():
    every = [entry for name in PAGES for entry in entries(name)]
    tests = [test for entry in every for test in entry.tests]
    settled = sum(entry.verdict in DECIDED for entry in every)
    singly = sum(test["verdict"] in DECIDED for test in tests)
    return (
        f"Of the papers' {len(every)} claims, {settled} hold or fail ({settled / len(every):.0%}). "
        f"Of the {len(tests)} tests behind them, {singly} do ({singly / len(tests):.0%})."
    )


def undecided():
    rows = [
        [title(name), entry.statement, entry.verdict, why(entry.deciding)]
        for name in PAGES
        for entry in entries(name)
        if entry.verdict not in DECIDED
    ]
    return table(["Paper", "Claim", "Verdict", "Reason"], rows)


def why(test):
    if test["verdict"] == "not tested":
        return test["reason"]
    return f"{test['claim']}: {test['measured']}. {test['reason']}"


def both_seeds():
    rows = []
    for name in PAGES:
        second = on_the_second_seed(name)
        for entry in [entry for entry in entries(name) if entry.is_main]:
            other, shown = second[entry.statement], entry.deciding
            twin = next(test for test in other.tests if test["claim"] == shown["claim"])
            first = f"{entry.verdict}: {shown['measured']}"
            rows.append([entry.statement, first, f"{other.verdict}: {twin['measured']}"])
    return table(["Main claim", "As reported", "On seed 1"], rows)


def every_test(name):
    rows = []
    for entry in entries(name):
        rows.append([f"**{entry.statement}**", "", "", "", "", f"**{entry.verdict}**"])
        for test in entry.tests:
            published = ": ".join(filter(None, [test["source"], test["published"]]))
            run = f"`{test['experiment']}` on {test['data']}; {test['run']}"
            rows.append([test["claim"], published, run, test["measured"], test["region"]])
            rows[-1].append(test["verdict"])
    titles = ["Claim, and its tests", "Published", "Run", "Effect", "Holds if", "Verdict"]
    return folded(f"{title(name)}: every claim and test", table(titles, rows))


def folded(summary, text):
    return f"<details><summary>{escape(summary, False)}</summary>\n\n{text}\n\n</details>"


def scorecard_text():
    parts = [scorecard.CAPTION, overview(".."), decided()]
    parts.append(folded("The claims that are undecided, and why", undecided()))
    parts.append(folded("The main claims on a second seed", both_seeds()))
    return "\n\n".join([*parts, *map(every_test, PAGES)])


def filled(page, text):
    marked = r"(<!-- verdicts[ \w]* -->\n).*(<!-- /verdicts -->)"
    new, count = re.subn(
        marked, lambda m: f"{m[1]}{text}\n\n{m[2]}", page.read_text("utf-8"), flags=re.S
    )
    assert count, f"{page.name} lacks the marks."
    return page, new


def pages():
    yield filled(DOCS.parent / "README.md", overview("docs"))
    yield filled(SCORECARD, scorecard_text())
    for name, page in PAGES.items():
        yield filled(page, totals(name))


if __name__ == "__main__":
    for page, text in pages():
        page.write_text(text, "utf-8")
    drawn = scorecard.picture({title(name): entries(name) for name in PAGES})
    SCORECARD.with_name("main.png").write_bytes(drawn)
