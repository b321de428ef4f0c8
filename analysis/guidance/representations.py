"""How many directions a layer uses, and how much a linear classifier can read from it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.guidance.similarity import ridge_prediction, z_scores
from analysis.guidance.taps import Taps
from analysis.progress import progress
from analysis.runtime import require_memory, to_float64


def effective_rank(x: Any) -> float:
    """exp of the entropy of s / Σ s, for the singular values s of the centred (example, ...) x.

    After Roy and Vetterli (2007). A constant x has rank 0.
    """
    return _effective_rank(_singular_values(x))


def intrinsic_dimension(x: Any, *, share: float = 0.95) -> float:
    """The fewest principal components of (example, ...) x that hold this share of its variance."""
    return _dimension(_singular_values(x), checks.real("share", share, 0, 1))


def layer_dimensions(
    model: nn.Module,
    data: Any,
    *,
    layers: Sequence[str] | None = None,
    share: float = 0.95,
    n_examples: int = 1000,
    batch_size: int = 256,
) -> xr.Dataset:
    """effective_rank(layer) and intrinsic_dimension(layer) on the first `n_examples` examples."""
    checks.real("share", share, 0, 1)
    rows, _ = _collect(model, data, layers, n_examples, batch_size)
    spectra = [_singular_values(x) for x in progress(rows.values(), "layers")]
    return xr.Dataset(
        {
            "effective_rank": ("layer", [_effective_rank(s) for s in spectra]),
            "intrinsic_dimension": ("layer", [_dimension(s, share) for s in spectra]),
        },
        {"layer": list(rows)},
        {"share": share, "n_examples": len(next(iter(rows.values())))},
    )


def linear_probes(
    model: nn.Module,
    train: Any,
    test: Any,
    *,
    layers: Sequence[str] | None = None,
    penalty: float = 1.0,
    n_examples: int = 4000,
    batch_size: int = 256,
) -> xr.Dataset:
    """The test accuracy(layer) of a ridge classifier on each layer's z-scored output.

    It is fitted to one-hot labels with an intercept, on the first `n_examples` of each set.
    """
    checks.real("penalty", penalty)
    (fit, y_fit), (new, y_new) = (
        _collect(model, data, layers, n_examples, batch_size) for data in (train, test)
    )
    if any(y is None or y.ndim != 1 or y.is_floating_point() for y in (y_fit, y_new)):
        raise ValueError("A probe needs one class for each example. Pass (x, y) with whole labels.")
    classes, codes = y_fit.unique(return_inverse=True)
    one_hot = to_float64(nn.functional.one_hot(codes))
    prior = one_hot.mean(0)
    accuracies = []
    for layer in progress(fit, "probes"):
        x_fit, x_new = z_scores(to_float64(torch.cat([fit[layer], new[layer]])), len(y_fit))
        scores = prior + ridge_prediction(x_fit, one_hot - prior, x_new, penalty)
        right = (classes[scores.argmax(1).to(classes.device)] == y_new).sum().item()
        accuracies.append(right / len(y_new) if scores.isfinite().all() else math.nan)
    return xr.Dataset(
        {"accuracy": ("layer", accuracies)},
        {"layer": list(fit)},
        {"penalty": penalty, "n_train": len(y_fit), "n_test": len(y_new)},
    )


def _collect(
    model: nn.Module, data: Any, layers: Sequence[str] | None, limit: int, batch_size: int
) -> tuple[dict[str, Tensor], Any]:
    """Each layer's rows for the first examples, and their labels."""
    batches, total = [], 0
    for batch in probing.batches(data, batch_size):
        room = checks.whole("n_examples", limit, least=2) - total
        batches.append(next(probing.batches([batch], room)))
        total += probing.count_examples(batches[-1])
        if total == limit:
            break
    taps, parts = Taps(model, layers), list[dict[str, Tensor]]()
    with probing.borrowed(model):
        device = probing.placement(model)[0]
        for batch in progress(batches, "reading layers"):
            part = taps.read(batch.inputs, torch.clone)
            if not parts:
                sizes = [rows[0].nbytes * total for rows in part.values()]
                request = f"Holding {len(part)} layers for {total:,} examples"
                fix = "Name fewer layers, or lower n_examples."
                require_memory(sum(sizes) + 12 * max(sizes), device, request, fix)
            elif [*map(_width, part.items())] != [*map(_width, parts[0].items())]:
                raise ValueError("The layers' sizes differ between batches. Pad all to one length.")
            parts.append(part)
    rows = {layer: torch.cat([part.pop(layer) for part in parts]) for layer in list(parts[0])}
    labelled = all(isinstance(batch.labels, Tensor) for batch in batches)
    return rows, torch.cat([batch.labels for batch in batches]).to(device) if labelled else None


def _width(tap: tuple[str, Tensor]) -> tuple[str, int]:
    return tap[0], tap[1].shape[1]


def _singular_values(x: Any) -> Tensor:
    x = to_float64(probing.as_tensor(x, "x").detach())
    if not x.ndim or len(x) < 2:
        raise ValueError(f"Give two or more examples along the first axis, not {tuple(x.shape)}.")
    if not x.isfinite().all():
        return x.new_full((1,), math.nan)
    x = (x - x[:1]).reshape(len(x), -1)  # Makes a constant column exactly 0.
    return torch.linalg.svdvals(x - x.mean(0))


def _effective_rank(values: Tensor) -> float:
    return torch.special.entr(values / values.sum()).sum().exp().item() if values.any() else 0.0


def _dimension(values: Tensor, share: float) -> float:
    variances = values.square()
    before = variances.cumsum(0) - variances
    return math.nan if values.isnan().any() else float((before < share * variances.sum()).sum())
