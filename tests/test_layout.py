"""Imports inside the package run only downwards; docs/architecture.md says why."""

import ast
from pathlib import Path

import pytest

import analysis

PACKAGE = Path(analysis.__file__).parent
INSTRUMENTS = {"geometry", "partition", "guidance", "features", "gradients"}
LEVELS = [
    {"__init__", "__main__", "cli", "report"},
    {"notebook"},
    {"inspection"},
    {"tracking", "forecast"},
    INSTRUMENTS,
    {"data", "models", "training", "plotting", "legends"},
    {"cache", "catalogue"},
    {"probing", "results", "runtime", "products", "progress", "checks", "files"},
]
DRAWING = {"plots.py", "plotting.py", "widgets.py", "legends.py", "export.py"}
DRAWING |= {"drawing.py", "sheets.py", "controls.py", "panel.py", "scorecard.py", "saved.py"}
DRAWING |= {"playground.py", "faces.py", "chooser.py"}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports are absolute."
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def level_of(part):
    (level,) = [i for i, parts in enumerate(LEVELS) if part in parts]
    return level


@pytest.mark.parametrize(
    "file", sorted(PACKAGE.rglob("*.py")), ids=lambda f: str(f.relative_to(PACKAGE))
)
def test_a_file_imports_only_what_its_level_may(file):
    own = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for top, *inner in imports_of(file):
        assert top not in ("matplotlib", "ipywidgets") or file.name in DRAWING
        if top == "analysis":
            assert level_of(inner[0]) >= level_of(own)
            assert "plotting" not in inner or file.name in DRAWING
            if inner[0] in INSTRUMENTS:
                assert own in (inner[0], "tracking", "forecast", "inspection", "__init__")
