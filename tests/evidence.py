"""Rebuild the shipped results of the `full` presets, as far as they are out of date.

python -m tests.evidence [NOTEBOOK ...] [--only EXPERIMENT ...] [--again]

Claims are always judged anew. After a change of the package's numbers, give --again.
"""

import argparse
import json
import time

from analysis import catalogue, results
from analysis.notebook import definitions, evidence, protocols, saving

# Megabytes that only the explorers read, and no claim or figure.
LEFT_OUT = {"interaction": ["active", "in_example", "score", "correlation", "picture"]}


class Evidence:
    def __init__(self, name, cells=None, output_dir="build/evidence"):
        notebook, self.path = catalogue.find(name), evidence.path_of(name)
        cells = cells or catalogue.cells(notebook)
        given = catalogue.preset(notebook, "full", name)
        given |= {"device": "cpu", "output_dir": output_dir}
        self.study = definitions.load(notebook, cells, given)
        self.p = self.study.now()
        sources = [cell["source"] for cell in cells if cell["cell_type"] == "code"]
        self.protocols = {n: protocols.fingerprint(sources, n) for n in self.study.experiments}

    def current(self):
        """The shipped outcomes whose protocol and values still stand, with today's claims."""
        if not self.path.exists():
            return {}
        tree = results.load(self.path)
        made_by = json.loads(tree.attrs["protocols"])
        return {
            name: self.study.experiments[name].judged(self.p, found.record, found.result)
            for name, found in saving.outcomes_in(tree).items()
            if made_by[name] == self.protocols.get(name)
            and not self.p.differences(found.record.reads)
        }

    def write(self, **new):
        found = self.current() | new
        found = {name: found[name] for name in self.study.experiments if name in found}
        for name, outcome in found.items():
            outcome.code = self.protocols[name]
            outcome.result = outcome.result.drop_vars(LEFT_OUT.get(name, []), errors="ignore")
        values = self.study.values() | {"experiments": [*found], "output_dir": "results"}
        tree = saving.assemble(self.p, values, found, [])
        tree.attrs["protocols"] = json.dumps({name: self.protocols[name] for name in found})
        results.save(tree, self.path)

    def rebuild(self, only, again):
        done = {} if again else self.current()
        for name in [name for name in only or self.study.experiments if name not in done]:
            started = time.monotonic()
            outcome = self.study.experiments[name].outcome(self.p, compute=True)
            assert not outcome.skipped, outcome.skipped
            self.write(**{name: outcome})
            print(f"{self.path.stem}: {name} took {time.monotonic() - started:.0f} s", flush=True)
        self.write()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", default=catalogue.STUDIES)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--again", action="store_true")
    asked = parser.parse_args()
    for name in asked.notebooks:
        Evidence(name).rebuild(asked.only, asked.again)
