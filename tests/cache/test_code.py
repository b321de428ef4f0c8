"""The hash of code follows its source, and all of one's own that it reaches."""

import runpy
import sys

import pytest

from analysis.cache.code import Reach
from analysis.runtime import seeded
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


def test_a_librarys_object_counts_by_its_name_and_not_by_its_state():
    source = "from scipy.stats import {} as law\ndef protocol(p): return law.cdf(0)"
    before = hashed(source.format("norm"))
    with seeded(1):
        assert before == hashed(source.format("norm")) != hashed(source.format("cauchy"))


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


HIDDEN = {
    "a library's wrapper": "protocol = torch.func.{}(lambda x: x)|grad|jacrev",
    "its argument": "protocol = torch.func.grad(lambda x, y: x, argnums={})|0|1",
    "a decorator": "@torch.{}()\ndef protocol(): ...|no_grad|enable_grad",
    "an attribute": "def protocol(): ...\nprotocol.gain = {}|1|2",
    "a view": "protocol = dict(gain={}).values()|1|2",
    "a tuple's method": "class Pair(tuple):\n    def gain(self): return {}\nprotocol = Pair()|1|2",
    "a setter": "protocol = property(print, lambda self, value: {})|1|2",
    "a global in a class": "N = {}\ndef protocol():\n    class Net: N = N|1|2",
}


@pytest.mark.parametrize("case", HIDDEN)
def test_an_edit_counts_wherever_it_hides(case):
    source, old, new = f"import torch\n{HIDDEN[case]}".split("|")
    assert hashed(source.format(old)) == hashed(source.format(old)) != hashed(source.format(new))


@pytest.mark.parametrize(
    "source",
    [
        "def protocol():\n    from loose import knob",
        "def protocol():\n    import loose.knob",
        "def protocol():\n    from loose.knob import gain",
        "import loose.knob\ndef protocol(): return loose.knob.gain",
    ],
)
def test_a_module_counts_however_it_is_imported(source, tmp_path, monkeypatch):
    """Its package has no __init__.py, and each hash is taken as after a restart."""
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "loose").mkdir()
    found = set()
    for gain in (1, 22):
        (tmp_path / "loose" / "knob.py").write_text(f"gain = {gain}")
        found.add(hashed(source))
        del sys.modules["loose"], sys.modules["loose.knob"]
    assert len(found) == 2
