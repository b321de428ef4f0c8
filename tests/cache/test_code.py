"""The hash of code follows its source, and all of one's own that it reaches."""

import runpy

import pytest

from analysis.cache.code import Reach
from tests.notebook.conftest import run_cell

SOURCE = """
from functools import partial
SIZES = {"small": 1}
class Net:
    def forward(self): return 2
def helper(x, power=3): return x ** power
scaled = partial(helper, 4)
def unrelated(): return 7
def protocol(p): return [SIZES, Net, scaled, lambda: p.width + 5]  # 6
"""


def hashed(source, run=run_cell):
    run(source, namespace := {"__name__": "__main__"})
    return Reach(namespace["protocol"]).hash


@pytest.mark.parametrize("run", [run_cell, exec], ids=["with source", "without"])
@pytest.mark.parametrize("digit", "1234567")
def test_it_follows_all_that_it_reaches(digit, run):
    is_same = hashed("\n" + SOURCE.replace(digit, "9"), run) == hashed(SOURCE, run)
    assert is_same == (digit in "67")


def test_types_docstrings_and_layout_do_not_count():
    plain = hashed("def protocol(p):\n    return p.a + 1")
    assert plain == hashed('def protocol(p: int) -> int:\n    """Why."""\n    return (p.a\n + 1)')


def test_an_edited_default_counts():
    assert len({hashed(f"def protocol(p, *, n={n}): return n") for n in (1, 1.0, 2)}) == 3


def test_lambdas_on_one_line_are_told_apart():
    line = "protocol = [lambda: 1, lambda: 2, lambda: lambda: 2, (lambda: lambda: 2)()][{}]"
    one, two, outer, inner = (hashed(line.format(i)) for i in range(4))
    assert len({one, two, outer}) == 3 and inner == two


def test_code_that_is_older_than_its_file_never_passes_for_the_new(tmp_path):
    (path := tmp_path / "mine.py").write_text("def protocol(p): return 1")
    old = runpy.run_path(path)["protocol"]
    path.write_text("def protocol(p): return 22")
    assert Reach(old).hash != Reach(runpy.run_path(path)["protocol"]).hash
