"""What the experiments of the five instruments share.

Each gives a reading and its control for every model. A model that an instrument refuses is left out
of that one, with the reason. For texts, geometry and partition work on the embeddings.
"""

from collections.abc import Callable
from typing import Any, SupportsFloat

import xarray as xr
from torch import nn

from analysis import probing
from analysis.notebook import Setting, require
from analysis.notebook.estimates import Work
from analysis.notebook.experiments import Experiment
from replications.compare_architectures.base import names, study


def instrument(
    cost: Callable[[Setting], list[Work]], models: Callable[[Setting], list[str]] = names
) -> Callable[..., Experiment]:
    """Define an experiment over the models that goes on without those that it refuses."""

    def define(protocol: Callable[..., dict[str, Any]]) -> Experiment:
        name = protocol.__name__.removesuffix("_")

        def guarded(p: Setting, seed: int, model: str) -> dict[str, Any]:
            try:
                return protocol(p, seed, model) | {"refusal": ""}
            except ValueError as error:
                return {"refusal": str(error)}

        def leave_out(result: xr.Dataset, p: Setting) -> xr.Dataset:
            reasons = {n: max(result.refusal.sel(model=n).values.tolist()) for n in models(p)}
            said = {n: f"{name} leaves out {n}. {why}" for n, why in reasons.items() if why}
            require(
                len(said) < len(reasons), " ".join(["It takes none of the models.", *said.values()])
            )
            for text in said.values():
                p.note(text)
            return result.drop_vars("refusal").assign_attrs({"left_out": [*said]} if said else {})

        guarded.__name__, guarded.__doc__ = protocol.__name__, protocol.__doc__
        experiment = study.experiment(guarded, model=models, cost=cost)
        experiment.finish(leave_out)
        return experiment

    return define


def beside(**values: SupportsFloat) -> xr.DataArray:
    return xr.DataArray([*map(float, values.values())], {"arm": list(values)})


def layer_of(p: Setting, network: nn.Module) -> str | None:
    return probing.first_embedding(network) if p.data.vocabulary else None
