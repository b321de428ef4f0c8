"""How many features, input directions and weights are in play in one pass of an untrained model."""

import math
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing
from analysis.partition.nonlinearities import PIECEWISE_LINEAR, SMOOTH
from analysis.runtime import to_float64

# The layers that count are those of the first kind that the model has.
_KINDS = [PIECEWISE_LINEAR | SMOOTH | {"relu6", "hardtanh"}, {"tanh", "sigmoid"}, {"linear"}]
_ROWS = 2048  # Places in the batch, behind a layer's rank.
_ROUNDING = 16 * torch.finfo(torch.float32).eps  # Also for float64, so that both score alike.


def count_in_play(
    model: nn.Module, batch: probing.Batch, task: Any, device: torch.device
) -> dict[str, float]:
    """Each is at least 1, and NaN if the model's output or gradient is not finite."""
    with probing.borrowed(model, grad=True, device=device, batch_statistics=True) as model:
        x, y = probing.placed(batch, model)
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if not (weights := [weight for weight in trained if weight.ndim > 1] or trained):
            raise ValueError("The model has no trainable parameter. Unfreeze some.")
        ranks = _Ranks(probing.real_positions(model, x))
        with ExitStack() as stack:
            moving = _moving(model, x, stack)
            stack.enter_context(probing.watching_functions(model, ranks.see))
            output = probing.call(model, probing.mapped(Tensor.clone, x))
        loss = probing.Scoring(model, None, task).loss(x, output, y)
        slopes = torch.autograd.grad(loss, [*moving, *weights], materialize_grads=True)
    n = probing.count_examples(batch)
    rows = torch.cat([to_float64(g).reshape(n, -1) for g in slopes[: len(moving)]], dim=1)
    gradient = torch.cat([to_float64(g.to_dense()).flatten() for g in slopes[len(moving) :]])
    if not (loss.isfinite() and rows.isfinite().all() and gradient.isfinite().all()):
        return dict.fromkeys(["features", "directions", "weights"], math.nan)
    return {
        "features": ranks.geometric_mean(),
        "directions": _participation(torch.linalg.eigvalsh(rows @ rows.T)),
        "weights": _participation(gradient.abs()),
    }


def _participation(sizes: Tensor) -> float:
    """(Σ s)² / Σ s²: n for n equal sizes, and 1 if one holds all."""
    sizes = sizes / sizes.max()
    return (sizes.sum().square() / sizes.square().sum()).nan_to_num(1).item()


def _moving(model: nn.Module, x: Any, stack: ExitStack) -> list[Tensor]:
    """The real inputs, or else the embedded tokens, once the forward pass has made them."""
    found = [part.requires_grad_() for part in probing.tensors_in(x) if part.is_floating_point()]
    if found:
        return found
    if (layer := probing.first_embedding(model)) is None:
        raise ValueError("The inputs are whole numbers, and no embedding reads them. Give floats.")

    def keep(module: nn.Module, args: Any, output: Tensor) -> Tensor:
        found.append(output.requires_grad_())
        return output.clone()

    stack.enter_context(model.get_submodule(layer).register_forward_hook(keep))
    return found


class _Ranks:
    """The channels' spectrum at each nonlinearity, with every place of every example a row."""

    def __init__(self, real: Tensor | None) -> None:
        self._real, self._axis = real, 1
        self._spectra: list[list[Tensor]] = [[] for _ in _KINDS]

    def see(self, call: probing.FunctionCall) -> None:
        if call.function.startswith("conv") or call.function in ("linear", "addmm", "embedding"):
            self._axis = 1 if call.function.startswith("conv") else -1
        z = call.argument(0, "input")
        for i, kind in enumerate(_KINDS):
            is_wanted = call.function in kind and not any(self._spectra[:i])
            if is_wanted and z.is_floating_point() and z.ndim > 1:
                self._spectra[i].append(self._spectrum(z.detach()))

    def geometric_mean(self) -> float:
        """Of the effective ranks (Roy and Vetterli 2007), but for layers that get only zeros."""
        layers = self._spectra[0] or self._spectra[1] or self._spectra[2][-1:]
        entropies = [torch.special.entr(s / s.sum()).sum() for s in layers if len(s)]
        return torch.stack(entropies).mean().exp().item() if entropies else 1.0

    def _spectrum(self, z: Tensor) -> Tensor:
        """The singular values above rounding, or just one where the examples have become alike."""
        z = z.movedim(self._axis, -1)
        if self._real is not None and z.ndim == 3 and z.shape[:2] == self._real.shape:
            z = z[self._real]
        rows = z.flatten(0, -2)
        rows = rows[:: len(rows) // _ROWS | 1]  # An odd stride visits every column of an image.
        rows = to_float64(rows).nan_to_num(0, 0, 0)  # Such a model gets no score anyway.
        floor, rows = _ROUNDING * rows.norm(), rows - rows.mean(0)
        gram = rows.T @ rows if rows.shape[1] <= len(rows) else rows @ rows.T
        values = torch.linalg.eigvalsh(gram).clamp_min(0).sqrt()
        return values[values > floor] if values[-1] > floor or not floor else floor[None]
