"""Which layers of a trained model repeat each other, and which did not change."""

import warnings

import numpy as np
import xarray as xr
from torch import nn

from analysis import guidance
from analysis.inspection.subject import BATCH, Subject

_MOST_LAYERS = 24


def layers(s: Subject, first: nn.Module | None = None) -> xr.Dataset:
    """The CKA between the model's layers, and with the control's.

    Given the `first` checkpoint, `moved` is each matrix's distance from it, over the larger norm.
    """
    x = s.test_points.x[:128]
    names = guidance.tapped_layers(s.model, x[:4])
    names = [
        names[i]
        for i in np.unique(np.linspace(0, len(names) - 1, _MOST_LAYERS).round().astype(int))
    ]
    with warnings.catch_warnings(action="ignore"):  # Of constant layers, which `health` names.
        found = s.both(
            lambda model: guidance.compare_layers(
                s.model, model, x, layers_a=names, layers_b=names, batch_size=BATCH
            )
        )

    if first is None or not (moved := _moved(s.model, first)).any():
        return found  # A model that is its own first checkpoint has nothing to be compared with.
    return found.assign(moved=moved)


def _moved(model: nn.Module, first: nn.Module) -> xr.DataArray:
    shares = {}
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1:
            now, then = (w.detach().cpu().double() for w in (parameter, first.get_parameter(name)))
            share = (now - then).norm() / now.norm().maximum(then.norm()).clamp_min(1e-300)
            shares[name.removesuffix(".weight")] = share.item()
    return xr.DataArray(np.array([*shares.values()]), {"weights": np.array([*shares], str)})
