"""Check a notebook's parameters, which papermill does not."""

import re
from collections.abc import Mapping, MutableMapping
from typing import Any

from analysis import checks, training
from analysis.notebook import rules
from analysis.notebook.rules import Rule

COMMON: dict[str, Rule] = {
    "seed": rules.whole(0),
    "repeats": rules.whole(),
    "device": rules.text,
    "dataset": rules.text,
    "model": rules.model,
    "optimizer": rules.choice(training.OPTIMIZERS),
    "lr": rules.real(),
    "steps": rules.whole(),
    "batch_size": rules.whole(2),
    "output_dir": rules.folder,
    "result_name": rules.file_name,
}


def check(namespace: MutableMapping[str, Any], declared: Mapping[str, Rule]) -> dict[str, Any]:
    """Replace each parameter by its checked value and return them, or raise with every problem."""
    problems = [
        checks.unknown("parameter", name, declared)
        for name in _injected(namespace)
        if name not in declared
    ]
    values = {}
    for name, rule in declared.items():
        try:
            if name not in namespace:
                raise ValueError(
                    f"{name} is not set. Define it in the parameters cell and run that."
                )
            values[name] = rule(name, namespace[name])
        except ValueError as error:
            problems.append(str(error))
    if problems:
        raise ValueError("\n".join(problems))
    namespace.update(values)
    return values


def _injected(namespace: Mapping[str, Any]) -> list[str]:
    """The names in the cell that papermill added, read from IPython's input history."""
    cells = [cell for cell in namespace.get("In", []) if cell.startswith("# Parameters\n")]
    return re.findall(r"^([\w.]+) = ", cells[-1], re.MULTILINE) if cells else []
