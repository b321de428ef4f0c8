"""Pin the numbers of a smoke run, and find where another run departs from them.

Training amplifies rounding, and by how much differs from one variable to the next. So each
variable's tolerance is measured, from runs that differ only in their arithmetic.
"""

import json
import re
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parent
SAMPLE = 24  # Values kept of each variable, evenly spaced.
ROUNDING, HEADROOM = 1e-3, 4  # A share of the variable's size; times the measured spread.
ONE_EXAMPLE = 0.04  # An effect may be a difference of two accuracies on a few dozen examples.
# These jump when one example or unit changes sides, so a quarter of their values may differ.
JUMPY = re.compile(
    r"/.*(effects|accuracy|kept|kappa|share|dimension|step|case|crossings|dead|ascent|descent|late_fall)"
)


def variables(result):
    """Each numeric variable and coordinate by name, and each experiment's effects."""
    claims = result["claims"].to_dataset()
    for name in [name for name in result.children if name != "claims"]:
        group = result[name].to_dataset()
        yield f"{name}/effects", claims.effect[claims.experiment == name].variable
        for key, variable in group.variables.items():
            if variable.dtype.kind in "biuf":
                yield f"{name}/{key}", variable.to_base_variable().astype(float)


def sampled(variable):
    values = variable.values.ravel()
    places = np.linspace(0, values.size - 1, min(values.size, SAMPLE)).round().astype(int)
    return values[places]


def pin(name, first, others):
    others, lines = [dict(variables(other)) for other in others], []
    for key, variable in variables(first):
        values = sampled(variable)
        gaps = [np.nan_to_num(abs(other[key] - variable).values, posinf=0) for other in others]
        size = np.abs(values[np.isfinite(values)]).max(initial=0)
        tolerance = 1e-9 + ROUNDING * size + HEADROOM * max(gap.max(initial=0) for gap in gaps)
        tolerance += ONE_EXAMPLE * key.endswith("/effects")
        entry = [
            dict(variable.sizes),
            float(f"{tolerance:.2g}"),
            [float(f"{v:.5g}") for v in values],
        ]
        lines.append(f"{json.dumps(key)}: {json.dumps(entry)}")
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(sorted(lines)) + "\n}\n")


def departures(name, result):
    """The variables that are missing, have other dimensions, or have other values."""
    found, pinned = dict(variables(result)), json.loads((FOLDER / f"{name}.json").read_text())
    for key, (sizes, tolerance, values) in pinned.items():
        if key.partition("/")[0] not in result.children:
            continue
        if key not in found or [*found[key].sizes.items()] != [*sizes.items()]:
            yield key
            continue
        apart = ~np.isclose(sampled(found[key]), values, rtol=0, atol=tolerance, equal_nan=True)
        if apart.sum() > ((len(values) + 2) // 4 if JUMPY.search(key) else 0):
            yield key
