"""The claims and panels that compare a signal in sight with a hidden one.

Several experiments ask the same three things: whether hiding the signal hurts the model, whether
it leaves the control alone, and whether it hurts the model more. A network can only lose what it
has learned, so these claims are tested only if it beats guessing by two standard errors in every
repeat, with the signal in sight or with it hidden.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim, pair
from replications.geometry_bias.base import last_index, study

study.parameter("n_indices", 4, "Directions tried along the spectrum.", kinds.whole(2))


Premise = tuple[Any, str]  # Whether it is met in each repeat, and the reason if not.


def both_models(p: Setting) -> list[str]:
    """An experiment that compares the two architectures tests nothing if they are one."""
    if p.model == p.control_model:
        p.doubt(f"{p.model} is its own control. Set control_model to another architecture.")
    return [*dict.fromkeys([p.model, p.control_model])]


def learned(score: Any, n: int, cure: str = "steps", chance: float = 0.5) -> Premise:
    """The premise that an accuracy on n examples is more than guessing."""
    reason = (
        f"A network did no better than guessing where it had to learn. Change lr, or raise {cure}."
    )
    return score > chance + 2 * math.sqrt(chance * (1 - chance) / n), reason


def does_worse(
    task: str, seen: xr.DataArray, hidden: xr.DataArray, measure: str, *premise: Any
) -> Claim:
    claim = claims.less(f"{task}: the model does worse", hidden, seen, measure)
    return claim.given(*learned(np.maximum(seen, hidden), *premise))


def blindness(
    p: Setting, task: str, seen: xr.DataArray, hidden: xr.DataArray, measure: str, *premise: Any
) -> Iterator[Claim]:
    """The claims on the model, on the control and on their gap, from each one's two scores."""
    names = [p.model, p.control_model]
    better = xr.ufuncs.maximum(seen, hidden)
    seen_by, hidden_from = pair(seen, model=names), pair(hidden, model=names)
    yield does_worse(task, seen_by[0], hidden_from[0], measure, *premise)
    yield claims.within(
        f"{task}: the control is unaffected", hidden_from[1], seen_by[1], measure, margin=0.03
    ).given(*learned(better.sel(model=p.control_model), *premise))
    yield claims.greater(
        f"{task}: the model loses more than the control",
        *pair(seen - hidden, model=names),
        f"loss of accuracy, {p.model} against {p.control_model}",
    ).given(*learned(better, *premise))


def ends(score: xr.DataArray) -> tuple[xr.DataArray, xr.DataArray]:
    return score.isel(direction=0), score.isel(direction=-1)


def trend(score: xr.DataArray) -> xr.DataArray:
    """Kendall's rank correlation of a score with the direction's index."""
    later = score.rename(direction="later")
    signs = xr.ufuncs.sign(later - score).where(later.later > score.direction)
    return signs.mean(["direction", "later"])


def indices(p: Setting, top: int | None = None, log: bool = False) -> list[int]:
    """Closer together at the top of the spectrum, where it changes fastest."""
    top, even = top or last_index(p), np.linspace(0, 1, p.n_indices)
    spaced = (1 + top) ** even - 1 if log else top * even**2
    return np.unique(spaced.round().astype(int)).tolist()


def panel_each(
    values: xr.DataArray | xr.Dataset, dimension: str, **options: Any
) -> Iterator[tuple[Axes, Any]]:
    """For each label along a dimension, a panel with that title, and its part of the values."""
    axes = plotting.panels(values.sizes[dimension], sharey=True, **options)
    for i, ax in enumerate(axes):
        label = values[dimension].values[i]
        ax.set_title(", ".join(label) if isinstance(label, tuple) else label)
        yield ax, values.isel({dimension: i})
        ax.label_outer()
