"""Where a trained model's nonlinearity sits: by layer, and on a slice."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import partition, probing
from analysis.inspection.directions import embedded
from analysis.inspection.subject import Subject
from analysis.partition.nonlinearities import inputs_by_label
from analysis.runtime import to_numpy


def nonlinearity(s: Subject) -> xr.Dataset:
    """By layer, the share of units that switch near an example; and the cuts on a slice."""
    x = s.test_points.x
    radius, rows = partition.usual_radius(s.model, x, at=s.at), slice(max(8, len(x) // 4))
    corners = s.test_points.y.reshape(len(x), -1)[:, 0].unique(return_inverse=True)[1]
    corners = _one_of_each(corners)

    def measure(model: nn.Module) -> xr.Dataset:
        counted = partition.local_complexity(
            model, x[rows], radius=radius, directions=1, seed=s.seed, at=s.at
        )
        shares = {"share_switching": counted.crossings.mean("example") / counted.units}
        return xr.Dataset(shares | _slice(s, model, x[corners]))

    found = s.both(measure).assign_attrs(radius=radius)
    return found.assign(corner_label=s.shown(corners, "corner").label)


def _one_of_each(groups: Tensor) -> Tensor:
    """Three rows: of the first, the last and a middle group, if there are as many."""
    last = int(groups.max())
    firsts = [int((groups == group).byte().argmax()) for group in (0, last // 2, last)]
    return groups.new_tensor([*dict.fromkeys([*firsts, 0, 1, 2])][:3])


def _slice(s: Subject, model: nn.Module, corners: Tensor) -> dict[str, Any]:
    """On a grid over the plane of three examples: the prediction, and the units that switch."""
    if s.at:
        corners = corners[:, : min(12, max(1, int((corners != s.data.padding).sum(1).min())))]
        corners, model = (
            embedded(s, model, corners),
            probing.from_layer(model, s.at, corners.shape[1:]),
        )
    side = int(np.clip(2.5 * s.size**0.5, 8, 48) if s.operations < 1e8 else 12)
    ticks = torch.linspace(-0.25, 1.25, side, device="cpu")
    (a, b, c), shape = corners, (-1, *[1] * (corners.ndim - 1))
    cuts, predictions, before = [], [], None
    with probing.borrowed(model) as model:
        outputs: list[Tensor] = []
        with model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            for t in ticks:
                found = inputs_by_label(
                    model, a + t * (c - a) + ticks.reshape(shape) * (b - a), pools=False
                )
                signs = torch.cat([(z > 0).reshape(side, -1) for z in found.values()], dim=1)
                if before is not None:
                    switches = (signs != before)[1:].sum(1) + (signs[1:] != signs[:-1]).sum(1)
                    cuts.append(switches / 2 / signs.shape[1])
                    predictions.append(
                        outputs[-1][1:, 0] if s.data.targets else outputs[-1][1:].argmax(1)
                    )
                before = signs
    grid = {"t": ticks[1:].numpy(), "s": ticks[1:].numpy()}
    return {
        "cuts": xr.DataArray(to_numpy(torch.stack(cuts)), grid),
        "prediction": xr.DataArray(to_numpy(torch.stack(predictions)), grid),
    }
