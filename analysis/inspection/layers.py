"""Which layers of a trained model repeat each other, and which did not change."""

import warnings
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import guidance
from analysis.inspection.subject import BATCH, Subject
from analysis.runtime import generator

_MOST_LAYERS = 24


def layers(s: Subject, first: nn.Module | None = None) -> xr.Dataset:
    """The CKA between the model's layers and with the control's, and its weights' `structure`.

    That is a matrix's largest singular value over that of its entries shuffled, or the same ratio
    of ‖WWᵀ‖ if it is larger, as where many directions grew alike. It is 1 as initialised.
    Small matrices and the last one are left out, since their spectra can stay flat in training.
    Given the `first` checkpoint, `moved` is each matrix's distance from it, over the larger norm.
    """
    x = s.test_points.x[:128]
    names = guidance.tapped_layers(s.model, x[:4])
    names = [
        names[i]
        for i in np.unique(np.linspace(0, len(names) - 1, _MOST_LAYERS).round().astype(int))
    ]
    with warnings.catch_warnings(action="ignore"):  # Of constant layers, which `health` names.
        alike = s.both(
            lambda model: guidance.compare_layers(
                s.model, model, x, layers_a=names, layers_b=names, batch_size=BATCH
            )
        )

    def structures(model: nn.Module) -> dict[str, Any]:
        matrices = {
            name.removesuffix(".weight"): w.detach().flatten(1).float().cpu()
            for name, w in [(n, w) for n, w in model.named_parameters() if w.ndim > 1][:-1]
            if min(len(w), w[0].numel()) >= 16 and w.numel() >= 1024
        }
        source = generator(s.seed, "shuffling")
        values = [_structure(w, source) for w in matrices.values()]
        return {"structure": xr.DataArray(np.array(values), {"matrix": np.array([*matrices], str)})}

    found = alike.assign(s.both(structures))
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


def _structure(w: Tensor, source: torch.Generator) -> float:
    def largest(matrix: Tensor) -> Tensor:
        v = torch.randn(matrix.shape[1], 4, generator=source, device="cpu")
        for _ in range(15):
            v = torch.linalg.qr(matrix.T @ (matrix @ v)).Q
        return torch.linalg.matrix_norm(matrix @ v, 2)

    w = w[: 2**20 // w.shape[1] + 8]
    w = w - w.mean()
    shuffled = w.flatten()[torch.randperm(w.numel(), generator=source, device="cpu")].view_as(w)
    grams = [(m @ m.T if len(m) < m.shape[1] else m.T @ m).norm() for m in (w, shuffled)]
    return torch.maximum(largest(w) / largest(shuffled), grams[0] / grams[1]).item()
