"""Rebuild the results that are kept in the repository, as far as they are out of date.

python -m tests.evidence [NOTEBOOK ...] [--default] [--only EXPERIMENT ...] [--again]

They are those of the `full` presets, which ship, or with --default those of the default runs, which
the articles' sentences are held against. Claims are always judged anew. After a change of the
package's numbers, give --again.
"""

import argparse
import time
from pathlib import Path

from analysis import catalogue, results
from analysis.cache.code import Reach
from analysis.notebook import definitions, saving

# Megabytes that only the explorers read, and no claim or figure.
LEFT_OUT = {"interaction": ["active", "in_example", "score", "correlation", "picture"]}
DEFAULT_RUNS = Path(__file__).parent / "articles"
LARGEST_DEFAULT = 50_000  # Values in a variable. No sentence rests on a larger one.


class Evidence:
    def __init__(self, name, notebook=None, output_dir="build/evidence", is_default=False):
        notebook, self.is_default = notebook or catalogue.find(name), is_default
        self.path = DEFAULT_RUNS / f"{name}.nc" if is_default else saving.shipped_path(name)
        given = {} if is_default else catalogue.preset(notebook, "full", name)
        given |= {"device": "cpu", "output_dir": output_dir}
        self.study = definitions.load(notebook, catalogue.cells(notebook), given)
        self.p = self.study.now()
        self.asked = self.study.asked(self.p)
        self.protocols = {n: Reach(self.study.experiments[n]).hash for n in self.asked}

    def current(self):
        """The shipped outcomes whose protocol and values still stand, with today's claims."""
        if not self.path.exists():
            return {}
        tree = results.load(self.path)
        return {
            name: self.study.experiments[name].judged(self.p, found.record, found.result)
            for name, found in saving.outcomes_in(tree).items()
            if found.code == self.protocols.get(name) and not self.p.differences(found.record.reads)
        }

    def write(self, **new):
        found = self.current() | new
        found = {name: found[name] for name in self.study.experiments if name in found}
        for name, outcome in found.items():
            outcome.code = self.protocols[name]
            large = [key for key, v in outcome.result.items() if v.size > LARGEST_DEFAULT]
            left_out = large if self.is_default else LEFT_OUT.get(name, [])
            outcome.result = outcome.result.drop_vars(left_out, errors="ignore")
        values = self.study.values() | {"experiments": [*found], "output_dir": "results"}
        tree = saving.assemble(self.p, values, found, [])
        tree.attrs["notebook"] = self.study.name
        results.save(tree, self.path)

    def rebuild(self, only, again):
        done = {} if again else self.current()
        for name in [name for name in only or self.asked if name not in done]:
            started = time.monotonic()
            outcome = self.study.experiments[name].outcome(self.p, compute=True)
            assert not outcome.skipped, outcome.skipped
            self.write(**{name: outcome})
            print(f"{self.path.stem}: {name} took {time.monotonic() - started:.0f} s", flush=True)
        self.write()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", default=catalogue.STUDIES)
    parser.add_argument("--default", action="store_true")
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--again", action="store_true")
    asked = parser.parse_args()
    for name in asked.notebooks:
        # `make notebooks` has done a default run's work already, and keeps it there.
        place = "notebooks/results" if asked.default else "build/evidence"
        Evidence(name, None, place, asked.default).rebuild(asked.only, asked.again)
