"""A trained model's strongest features, with their top examples."""

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import features
from analysis.inspection.subject import BATCH, Subject

_SHOWN = 4


def top_features(s: Subject) -> xr.Dataset:
    """The principal components of what the last layer receives, and the examples at their ends.

    `explained` is the share of a component's variance that the labels account for.
    """
    if (received := s.outputs[1]) is None:
        raise ValueError("The model does not end in a linear layer, so it has no such features.")
    points = s.test_points
    fresh = features.read_out(s.networks["control"], points.x, batch_size=BATCH, task="regression")[
        0
    ]
    scores, by_chance = (_components(h.cpu()) for h in (received, fresh))
    n = min(5, len(scores) // 2)
    order = scores.argsort(0, descending=True).T
    ends = torch.stack([order[:, :n], order[:, -n:].flip(1)], dim=1)
    explained = [
        _explained(z, points.y, bool(s.data.targets)) for z in (scores[: len(points)], by_chance)
    ]
    return (
        s.shown(ends, "feature", "end", "example")
        .assign(
            explained=xr.DataArray(
                np.stack(explained),
                {"network": [*s.networks], "feature": range(1, 1 + scores.shape[1])},
            )
        )
        .assign_coords(end=["highest", "lowest"])
    )


def _components(h: Tensor) -> Tensor:
    h = (h - h.mean(0)).double()
    basis = torch.linalg.svd(h[:2000], full_matrices=False).Vh[:_SHOWN]
    return nn.functional.pad(h @ basis.T, (0, _SHOWN - len(basis)))


def _explained(z: Tensor, y: Tensor, is_real: bool) -> np.ndarray:
    """Adjusted R² of each column, from the classes or the targets."""
    given = y.reshape(len(y), -1) if is_real else y[:, None] == y.unique()
    given, z = (v.double() - v.double().mean(0) for v in (given, z))
    left = (z - given @ (torch.linalg.pinv(given) @ z)).square().sum(0) / z.square().sum(0)
    freedom = max(1, len(z) - 1 - int(torch.linalg.matrix_rank(given)))
    return (1 - left * (len(z) - 1) / freedom).numpy()
