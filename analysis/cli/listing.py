"""Describe notebooks from their source, without the seconds that running a cell would take."""

import textwrap
from pathlib import Path
from typing import Any

from analysis import catalogue


def describe(notebook: Path, *, in_full: bool) -> str:
    """Its question, experiments, presets and parameters; `in_full` with their values and help."""
    cells = catalogue.cells(notebook)
    parameters = catalogue.parameters(notebook, cells)
    named = parameters.get("result_name", [notebook.stem])[0].strip("\"'")
    title = next((c["source"] for c in cells if c["source"].startswith("# ")), "")
    parts = [f"{notebook.stem}: {title.splitlines()[0][2:]}" if title else notebook.stem]
    listed = {
        "experiments": catalogue.experiments(cells),
        "presets": catalogue.presets(notebook, catalogue.replication(cells) or named),
        "parameters": [] if in_full else parameters,
    }
    indents: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "    "}
    parts += [textwrap.fill(f"{k}: {', '.join(v)}", 100, **indents) for k, v in listed.items()]
    for name, (value, meaning) in parameters.items() if in_full else ():
        parts.append(f"    {name} = {value}".ljust(40) + f"  {meaning}")
    return "\n".join(parts)
