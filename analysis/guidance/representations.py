"""How many directions a layer uses, and how much a linear classifier can read from it."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.guidance import grams
from analysis.guidance.similarity import ridge_prediction, z_scores
from analysis.guidance.taps import Taps
from analysis.probing import Rows
from analysis.products import row_products
from analysis.progress import progress
from analysis.runtime import float64_device, require_memory, to_float64


def effective_rank(x: Any) -> float:
    """exp of the entropy of s / Σ s, for the singular values s of the centred (example, ...) x.

    After Roy and Vetterli (2007). A constant x has rank 0.
    """
    return _effective_rank(_singular_values(x))


def intrinsic_dimension(x: Any, *, share: float = 0.95) -> float:
    """The fewest principal components of (example, ...) x that hold this share of its variance."""
    return _dimension(_singular_values(x), checks.real("share", share, 0, 1))


def dimension_penalty(
    x: Any, dimension: int, *, share: float = 0.95, sharpness: float = 20.0
) -> Tensor:
    """A differentiable loss, least where (example, ...) x has this intrinsic dimension t.

    σ(b (share − cₜ)) + Σ over j < t of σ(b (cⱼ − share)), where b is the sharpness and cⱼ the share
    of the variance in the first j principal components (the guidance paper's Eqs. 10 to 14).
    """
    checks.whole("dimension", dimension)
    x = grams.from_first(probing.as_tensor(x, "x")).reshape(len(x), -1)
    x = grams.rescaled(x - x.mean(0))
    products = row_products(x if len(x) < x.shape[1] else x.T).nan_to_num()  # Or eigvalsh raises.
    variances = torch.linalg.eigvalsh(products.to(float64_device(x.device))).to(x.device).flip(0)
    held = (variances.cumsum(0) / (variances.sum() + 1e-12))[:dimension]
    excess = checks.real("sharpness", sharpness) * (held - checks.real("share", share, 0, 1))
    return excess[:-1].sigmoid().sum() + (-excess[-1]).sigmoid()


def layer_dimensions(
    model: nn.Module,
    data: Any,
    *,
    layers: Sequence[str] | None = None,
    share: float = 0.95,
    n_examples: int = 1000,
    batch_size: int = 256,
    seed: int = 0,
) -> xr.Dataset:
    """effective_rank(layer) and intrinsic_dimension(layer) on a sample of `n_examples`."""
    checks.real("share", share, 0, 1)
    drawn = probing.sample(data, checks.whole("n_examples", n_examples, least=2), seed, model)
    rows = _collect(model, drawn.inputs, layers, batch_size)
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
    seed: int = 0,
) -> xr.Dataset:
    """The test accuracy(layer) of a ridge classifier on each layer's z-scored output.

    It is fitted to one-hot labels with an intercept, on a sample of `n_examples` from each set.
    Real targets are fitted as they are, and give r2(layer).
    """
    checks.real("penalty", penalty)
    checks.whole("n_examples", n_examples, least=2)
    samples = [probing.sample(data, n_examples, seed, model) for data in (train, test)]
    both, n = probing.joined(samples, model), probing.count_examples(samples[0])
    task, targets = _probe_task(both.labels)
    rows, found = _collect(model, both.inputs, layers, batch_size, n), []
    for x in progress(rows.values(), "probes"):
        x_fit, x_new = z_scores(to_float64(x), n)
        y_fit, y_new = to_float64(targets).to(x_fit).tensor_split([n])
        guess = y_fit.mean(0) + ridge_prediction(x_fit, y_fit - y_fit.mean(0), x_new, penalty)
        ((name, score),) = task.scores(task.tally(guess, y_new, 1)).items()
        found.append(score if guess.isfinite().all() else math.nan)
    return xr.Dataset(
        {name: ("layer", found)},
        {"layer": list(rows)},
        {"penalty": penalty, "n_train": n, "n_test": len(targets) - n},
    )


def _probe_task(y: Any) -> tuple[probing.Task, Tensor]:
    """What a probe learns, and its targets as (example, output)."""
    if isinstance(y, Tensor) and y.ndim <= 2:
        y = y.reshape(len(y), -1)
        if y.is_floating_point() and probing.kind_of_values(y) == "regression":
            return probing.Task("regression"), y
        if y.shape[1] == 1 and len(classes := y.unique()) > 1:
            return probing.Task("classes"), y == classes
    raise ValueError(
        "A probe needs one class for each example, or real targets. Pass (x, y) with such labels, "
        "of at least two classes."
    )


def _collect(
    model: nn.Module, inputs: Any, layers: Sequence[str] | None, size: int, n_fit: int | None = None
) -> dict[str, Tensor]:
    """Each layer's rows. The first `n_fit` give the means that stand in for padding."""
    taps, parts = Taps(model, layers), dict[str, Rows]()
    total = probing.count_examples(inputs)
    with probing.borrowed(model):
        for x, _ in progress(probing.batches(probing.Batch(inputs, None), size), "reading layers"):
            part = taps.read(x, torch.clone, real := taps.real_positions(x), fill=False)
            if not parts:
                _require_room(list(part.values()), total, n_fit or 0)
                parts = {layer: Rows(total) for layer in part}
            elif part.keys() != parts.keys():
                raise ValueError("A model calls other layers for other batches. Name the layers.")
            for layer in list(part):
                parts[layer].append(part.pop(layer))
    rows = {layer: parts.pop(layer).joined for layer in list(parts)}
    for layer, x in rows.items() if real is not None else ():
        rows[layer] = probing.filled(x[:, ~x.isnan().all(0)], n_fit)
    if broken := [layer for layer, x in rows.items() if not x.isfinite().all()]:
        warnings.warn(f"Layer {broken[0]!r} is not finite, so its reading is NaN.", stacklevel=3)
    return rows


def _require_room(batch: list[Tensor], total: int, n_fit: int) -> None:
    """All layers are held. One at a time has a few copies in float64, and a probe its system."""
    held, widest = sum(x[0].nbytes for x in batch), max(x.shape[1] for x in batch)
    copies = 3 if len(batch) == 1 else 4  # One is left from the layer before.
    n_bytes = total * (held + copies * 8 * widest) + 3 * 8 * min(n_fit, widest) ** 2 + 2**25
    request = f"Holding {len(batch)} layers for {total:,} examples"
    require_memory(n_bytes, batch[0].device, request, "Name fewer layers, or lower n_examples.")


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
