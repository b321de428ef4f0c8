"""Rebuild the results that are kept in the repository, as far as they are out of date.

python -m tests.evidence [NOTEBOOK ...] [--preset NAME] [--only EXPERIMENT ...] [--again]
                         [--default | --second-seed]

They are those of the `full` and `full_…` presets, which ship. With --second-seed they are those of
the main claims on seed 1, and with --default those of the default runs, which the articles'
sentences are held against. Claims are always judged anew. After a change of the package's numbers,
give --again. A rebuild that was cut off goes on where it stopped.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

from analysis import catalogue, results
from analysis.cache.code import Reach
from analysis.cache.steps import FILE
from analysis.data.loading import EMBEDDED
from analysis.notebook import claims, definitions, saving
from analysis.report import scorecard

# Megabytes that only the explorers read, and no claim or figure.
LEFT_OUT = {"interaction": ["active", "in_example", "score", "correlation", "picture"]}
DEFAULT_RUNS = Path(__file__).parent / "articles"
SHIPPED = [(name, one) for name in catalogue.STUDIES for one in saving.shipped_presets(name)]
SECOND_SEED = Path(__file__).parent / "second_seed"
LARGEST = 50_000  # Values in a variable that does not ship. No sentence rests on a larger one.


class Evidence:
    """The result of a preset, or if that is None of the default run."""

    def __init__(self, name, preset="full", notebook=None, output_dir="build/evidence", **changes):
        notebook, self.ships = notebook or catalogue.find(name), preset and not changes
        self.path = saving.shipped_path(name, preset) if preset else DEFAULT_RUNS / f"{name}.nc"
        if changes:
            self.path = SECOND_SEED / self.path.name
        given = catalogue.preset(notebook, preset, name) if preset else {}
        given |= {"device": "cpu", "output_dir": output_dir, **changes}
        self.study = definitions.load(notebook, catalogue.cells(notebook), given)
        self.p = self.study.unchecked()  # Checking it would load the data.
        # Claims only ask the data for its classes, so judging them needs no download.
        self.offline = self.study.now(dataset=EMBEDDED)
        self.asked = self.study.asked(self.p)
        self.protocols = {n: Reach(self.study.experiments[n]).hash for n in self.asked}

    def current(self):
        """The shipped outcomes whose protocol and values still stand, with today's claims."""
        if not self.path.exists():
            return {}
        return {
            name: self.judged(name, found)
            for name, found in saving.outcomes_in(results.load(self.path)).items()
            if found.code == self.protocols.get(name) and not self.p.differences(found.record.reads)
        }

    def judged(self, name, found):
        anew = self.study.experiments[name].judged(self.offline, found.record, found.result)
        return replace(anew, record=found.record)  # The new one may name the stand-in data.

    def write(self, **new):
        found = self.current() | new
        found = {name: found[name] for name in self.asked if name in found}
        for name, outcome in found.items():
            outcome.code = self.protocols[name]
            large = [key for key, v in outcome.result.items() if v.size > LARGEST]
            left_out = LEFT_OUT.get(name, []) if self.ships else large
            outcome.result = outcome.result.drop_vars(left_out, errors="ignore")
            # A download is the same everywhere, but its folder is not.
            reads = outcome.record.reads
            outcome.record.reads = {k: v for k, v in reads.items() if not k.startswith(FILE)}
        values = self.study.values() | {"experiments": [*found], "output_dir": "results"}
        tree = saving.assemble(self.study.now(), values, found, [])
        tree.attrs |= {"notebook": self.study.name, "sources": json.dumps({})}
        results.save(tree, self.path)

    def rebuild(self, only, again):
        done = {} if again else self.current()
        for name in [name for name in self.asked if name in (only or [name]) and name not in done]:
            started = time.monotonic()
            outcome = self.study.experiments[name].outcome(self.study.now(), compute=True)
            assert not outcome.skipped, outcome.skipped
            self.write(**{name: outcome})
            print(f"{self.path.stem}: {name} took {time.monotonic() - started:.0f} s", flush=True)
        if self.path.exists():
            self.write()


def entries(name):
    """The paper's claims, from the shipped results."""
    found = saving.shipped_outcomes(name)
    made = claims.to_dataset((n, claim) for n, own in found.items() for claim in own.outcome.claims)
    return scorecard.entries(name, scorecard.tests_in(made))


def on_the_second_seed(name, **options):
    """Each preset's share of the experiments behind the main claims."""
    main = {test["experiment"] for own in entries(name) if own.is_main for test in own.tests}
    decided_by = {n: own.preset for n, own in saving.shipped_outcomes(name).items() if n in main}
    # No main claim involves the other arms.
    options |= {"baselines": None} if name == "guidance" else {}
    for preset in sorted({*decided_by.values()}):
        experiments = [n for n in decided_by if decided_by[n] == preset]
        yield Evidence(name, preset, seed=1, experiments=experiments, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", default=catalogue.STUDIES)
    parser.add_argument("--preset")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--again", action="store_true")
    parser.add_argument("--default", action="store_true")
    parser.add_argument("--second-seed", action="store_true")
    asked = parser.parse_args()
    for name in asked.notebooks:
        if asked.default:
            # `make notebooks` has done a default run's work already, and keeps it there.
            kept = [Evidence(name, None, output_dir="notebooks/results")]
        elif asked.second_seed:
            kept = on_the_second_seed(name)
        else:
            presets = [asked.preset] if asked.preset else saving.shipped_presets(name)
            kept = (Evidence(name, preset) for preset in presets)
        for evidence in kept:
            evidence.rebuild(asked.only, asked.again)
