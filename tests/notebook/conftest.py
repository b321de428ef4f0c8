import json

import pytest
from IPython.core.compilerop import CachingCompiler

import analysis
from tests.small import CELLS


def run_cell(source, namespace):
    """As IPython does, which keeps the source of each cell under a name of its own."""
    exec(compile(source, CachingCompiler().cache(source), "exec"), namespace)


class Kernel:
    """Runs the small notebook's cells in this process, by their tags."""

    def __init__(self):
        self.restart()

    def restart(self):
        self.namespace = {"__name__": "__main__"}

    def run(self, *cells):
        for cell in cells or CELLS:
            run_cell(CELLS.get(cell, cell), self.namespace)

    def __getattr__(self, name):
        return self.namespace[name]

    @property
    def saved(self):
        """The saved result's parameters, and its groups."""
        tree = analysis.load("results/small.nc")
        return json.loads(tree.attrs["parameters"]), {*tree.children} - {"claims"}

    @property
    def steps_taken(self):
        with open("steps-small.log") as log:  # noqa: PTH123
            return len(log.readlines())


@pytest.fixture
def kernel(small):
    return Kernel()
