"""Rank architectures without training them, by how much of each is in play. The score is ours."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing, runtime
from analysis.models.weights import refuse_repeat
from analysis.partition.nonlinearities import PIECEWISE_LINEAR, SMOOTH
from analysis.progress import progress

# Chosen among powers of two, on other architectures than those that the docs report.
POWERS = {"features": 1.0, "directions": 0.5, "weights": 0.25}
# The layers that count are those of the first kind that the model has.
_KINDS = [PIECEWISE_LINEAR | SMOOTH | {"relu6", "hardtanh"}, {"tanh", "sigmoid"}, {"linear"}]
_ROWS = 2048  # Places in the batch, behind a layer's rank.
_ROUNDING = 16 * torch.finfo(torch.float32).eps  # Also for float64, so that both score alike.


def rank_architectures(
    factories: Mapping[str, Callable[[], nn.Module]],
    data: Any,
    *,
    n_models: int = 2,
    batch_size: int = 32,
    task: str | probing.Task | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> xr.Dataset:
    """score(architecture), which is higher for those likely to train to a better test score.

    It is log(features × directions^½ × weights^¼), from one forward and backward pass of a fresh
    model on a batch of labelled examples, scaled as they would be in training:

    features    the effective rank of the channels that a nonlinearity receives, over all of them;
    directions  the participation ratio of G, from the examples' input gradients;
    weights     the effective number of weights that the gradient reaches, ‖g‖₁² / ‖g‖₂².

    Each is a geometric mean over `n_models` initialisations and batches, which give the score's
    `standard_error`. All architectures get the same batches. Compare only scores of the same data
    and `batch_size`. Also gives the number of `parameters`.
    """
    if not isinstance(factories, Mapping) or not factories:
        raise ValueError("Give factories by name, as in {'small': make_small, 'big': make_big}.")
    for name, make_model in factories.items():
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise TypeError(
                f"{name!r} is a {type(make_model).__name__}. Give a function that builds a new "
                "model at each call, since the score averages over initialisations."
            )
    n_models = checks.whole("n_models", n_models, least=2)
    size = checks.whole("batch_size", batch_size, least=4)
    target = runtime.resolve_device(device)
    batches, logs, parameters = list[probing.Batch](), [], []
    runtime.keep_heap()
    for name, make_model in progress(factories.items(), "architectures"):
        seen: set[str] = set()
        for i in range(n_models):
            own_seed = runtime.derive_seed(seed, "ranking", i)
            try:
                with runtime.seeded(own_seed), torch.inference_mode(False):
                    model = make_model()
                    batches = batches or _batches(data, model, n_models, size, seed)
                    logs.append(np.log(_in_play(model, batches[i], task, target)))
                    refuse_repeat(seen, model)
            except Exception as error:
                error.add_note(f"While scoring the architecture {name!r}.")
                raise
        parameters.append(sum(weight.numel() for weight in model.parameters()))
    by_draw = np.reshape(logs, (len(factories), n_models, len(POWERS)))
    scores = by_draw @ [*POWERS.values()]
    found = dict(zip(POWERS, np.exp(by_draw.mean(1)).T, strict=True)) | {
        "score": scores.mean(1),
        "standard_error": scores.std(1, ddof=1) / np.sqrt(n_models),
        "parameters": parameters,
    }
    return xr.Dataset(
        {key: ("architecture", values) for key, values in found.items()},
        {"architecture": [*factories]},
        {"n_models": n_models, "batch_size": probing.count_examples(batches[0]), "seed": seed},
    )


def _batches(data: Any, model: nn.Module, count: int, size: int, seed: int) -> list[probing.Batch]:
    """Disjoint, if there are enough examples."""
    drawn = probing.sample(data, count * size, seed, model)
    if (total := probing.count_examples(drawn)) < 4:
        raise ValueError(f"The data has {total} examples. Give 4 or more, at best {count * size}.")
    if total == count * size:
        return [*probing.batches(drawn, size)]
    source = runtime.generator(seed, "ranking")
    orders = (torch.randperm(total, generator=source, device=runtime.CPU) for _ in range(count))
    return [probing.rows_of(drawn, order[:size]) for order in orders]


def _in_play(
    model: nn.Module, batch: probing.Batch, task: str | probing.Task | None, device: torch.device
) -> tuple[float, float, float]:
    """The features, directions and weights: at least 1, or NaN if the pass is not finite."""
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
    rows = torch.cat([runtime.to_float64(g).reshape(n, -1) for g in slopes[: len(moving)]], dim=1)
    gradient = torch.cat(
        [runtime.to_float64(g.to_dense()).flatten() for g in slopes[len(moving) :]]
    )
    if not (loss.isfinite() and rows.isfinite().all() and gradient.isfinite().all()):
        return math.nan, math.nan, math.nan
    directions = _participation(torch.linalg.eigvalsh(rows @ rows.T))
    return ranks.geometric_mean(), directions, _participation(gradient.abs())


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

    def keep(module: nn.Module, args: object, output: Tensor) -> Tensor:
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
        rows = runtime.to_float64(rows).nan_to_num(0, 0, 0)  # Such a model gets no score anyway.
        floor, rows = _ROUNDING * rows.norm(), rows - rows.mean(0)
        gram = rows.T @ rows if rows.shape[1] <= len(rows) else rows @ rows.T
        values = torch.linalg.eigvalsh(gram).clamp_min(0).sqrt()
        return values[values > floor] if values[-1] > floor or not floor else floor[None]
