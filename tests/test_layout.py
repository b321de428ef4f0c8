"""Imports inside the package run only downwards; docs/architecture.md says why."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import analysis

PACKAGE = Path(analysis.__file__).parent
FILES = {
    ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): file
    for file in sorted(PACKAGE.rglob("*.py"))
}
ABOVE = [
    {"", "__main__", "cli", "report"},
    {"notebook"},
    {"inspection", "comparison"},
    {"tracking", "forecast"},
]
BELOW = [
    {"data", "models", "training", "descent", "stacking", "plotting", "legends"},
    {"cache", "catalogue"},
    {"probing", "results", "runtime", "progress", "checks", "files", "neighbours", "lockstep"},
]


def part_of(module):
    return f"{module}.".split(".")[1]


INSTRUMENTS = {*map(part_of, FILES)}.difference(*ABOVE, *BELOW)
LEVELS = {part: i for i, parts in enumerate([*ABOVE, INSTRUMENTS, *BELOW]) for part in parts}


def imported_by(module):
    """Also inside a function, and for type checking alone."""
    for node in ast.walk(ast.parse(FILES[module].read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in names)


@pytest.mark.parametrize("module", FILES)
def test_a_module_imports_only_what_its_level_may(module):
    own = part_of(module)
    may_draw = own in ("notebook", "report", "plotting", "legends") or module.endswith(".plots")
    for other in imported_by(module):
        is_drawing = other.startswith(("matplotlib", "ipywidgets", "analysis.plotting"))
        assert may_draw or not is_drawing
        if other in FILES:
            assert LEVELS[part_of(other)] >= LEVELS[own]
            assert not ({own, part_of(other)} <= INSTRUMENTS and own != part_of(other))


@pytest.mark.parametrize("node", [str, part_of], ids=["modules", "folders"])
def test_there_is_no_circle(node):
    graph = defaultdict(set)
    for module in FILES:
        others = {node(other) for other in imported_by(module) if other in FILES}
        graph[node(module)] |= others - {node(module)}
    assert {*TopologicalSorter(graph).static_order()} == {*map(node, FILES)}
