"""What each layer holds: its likeness to another model's, its dimension, and its labels."""

import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from analysis import checks, probing
from analysis.guidance import similarity
from analysis.guidance.taps import Layers, Taps, masks
from analysis.progress import progress
from analysis.runtime import float64_device, require_memory, row_products, to_float64, to_numpy

_MIXED_BYTES = 2**30  # Of sorted data, this much is drawn and held in a random order.


def compare_layers(
    a: nn.Module,
    b: nn.Module,
    data: Any,
    *,
    data_b: Any = None,
    layers_a: Sequence[str] | None = None,
    layers_b: Sequence[str] | None = None,
    debiased: bool = True,
    batch_size: int = 256,
) -> xr.Dataset:
    """similarity(layer_a, layer_b): minibatch CKA (Nguyen et al. 2021), both fed the same batches.

    ⟨K, L⟩, ⟨K, K⟩ and ⟨L, L⟩ are summed over batches and divided once. Debiased, the estimate does
    not drift with the batch size. A layer that is constant or not finite gives NaN and a warning.
    `data_b` is the same examples in the same order, as b needs them: at another resolution, say.
    Batches of one class would hide all that tells classes apart, so sorted data is shuffled.
    """
    fewest = 4 if debiased else 2
    checks.whole("batch_size", batch_size, least=fewest)
    taps_a, taps_b = Taps(a, layers_a), Taps(b, layers_b)
    sums: Any = 0
    total, first = 0, None

    with probing.borrowed(a), probing.borrowed(b):
        stream = _side_by_side(taps_a.model, taps_b.model, data, data_b, batch_size, fewest)
        for batch, x_b in progress(stream, "comparing layers"):
            x_a, n = batch.inputs, probing.count_examples(batch.inputs)
            if n < fewest:
                raise ValueError(f"CKA needs batches of {fewest} or more examples, and got {n}.")
            if first is None:
                first = batch
                _require_room_for_cka([(taps_a, x_a), (taps_b, x_b)], n)
            elif _are_unlike(first, batch):
                if data_b is not None or isinstance(data, Iterator):
                    raise ValueError(
                        "The examples come sorted, and CKA compares only those of one batch. "
                        "Put them in a random order, and any data_b in the same."
                    )
                most = n * _MIXED_BYTES // sum(x.nbytes for x in probing.tensors_in(batch))
                mixed = probing.sample(data, max(most, n), model=taps_a.model)
                options: Any = {"debiased": debiased, "batch_size": batch_size}
                return compare_layers(a, b, mixed, layers_a=layers_a, layers_b=layers_b, **options)
            real_a, real_b = masks(taps_a, taps_b, x_a, x_b)
            grams_a = taps_a.read(x_a, similarity.gram, real_a)
            grams_b = taps_b.read(x_b, similarity.gram, real_b)
            names_a, names_b = list(grams_a), list(grams_b)
            sums += _products([*grams_a.values(), *grams_b.values()], debiased)
            total += n
            del grams_a, grams_b  # Or they are held beside the next batch's.

    products, n_a = to_numpy(sums), len(names_a)
    own_a, own_b = np.split(products.diagonal(), [n_a])
    norms = np.outer(_norms(own_a, names_a, "a"), _norms(own_b, names_b, "b"))
    return xr.Dataset(
        {"similarity": (("layer_a", "layer_b"), products[:n_a, n_a:] / norms)},
        {"layer_a": names_a, "layer_b": names_b},
        {"debiased": debiased, "batch_size": batch_size, "n_examples": total},
    )


def _are_unlike(first: probing.Batch, other: probing.Batch) -> bool:
    """Whether their mean inputs or labels lie over five standard errors apart."""
    n = min(probing.count_examples(first), probing.count_examples(other))
    for x, y in zip(probing.tensors_in(first), probing.tensors_in(other), strict=True):
        if x.ndim and x.shape[1:] == y.shape[1:]:
            step = 1 + x[0].numel() // 1024
            both = torch.stack([z[:n].reshape(n, -1)[:, ::step].real.float() for z in (x, y)])
            if both.mean(1).var(0).sum() > 25 * both.var((0, 1)).sum() / n:
                return True
    return False


def _products(grams: list[Tensor], debiased: bool) -> Tensor:
    """⟨K, L⟩ of every two once centred, in float64. Each is scaled to 1 for the float32 part."""
    stack = torch.stack([matrix.to(grams[0].device) for matrix in grams])
    scales = stack.diagonal(0, 1, 2).amax(1)
    scales = scales.clamp_min(torch.finfo(scales.dtype).tiny)
    stack *= 1 / scales[:, None, None]
    rows, scales = similarity.doubly_centred(stack, debiased).flatten(1), to_float64(scales)
    return to_float64(rows @ rows.T) * scales * scales[:, None]


def _side_by_side(
    a: nn.Module, b: nn.Module, data: Any, data_b: Any, size: int, fewest: int
) -> Iterator[tuple[probing.Batch, Any]]:
    ours = probing.rebatched(data, size, fewest, a)
    if data_b is None:
        yield from ((batch, batch.inputs) for batch in ours)
        return
    problem = "data and data_b must hold the same examples in the same order"
    if any(isinstance(d, DataLoader) and type(d.sampler) is RandomSampler for d in (data, data_b)):
        raise ValueError(f"{problem}. Turn shuffle off.")
    for one, other in zip_longest(ours, probing.rebatched(data_b, size, fewest, b)):
        if not (one and other) or probing.count_examples(one) != probing.count_examples(other):
            raise ValueError(f"{problem}, and their numbers differ.")
        labels = [y for y in probing.tensors_in([one.labels, other.labels]) if y.ndim == 1]
        if len(labels) == 2 and (labels[0].cpu() != labels[1].cpu()).any():
            raise ValueError(f"{problem}, and their labels differ.")
        yield one, other.inputs


def _norms(squares: np.ndarray, names: list[str], side: str) -> np.ndarray:
    usable = np.isfinite(squares) & (squares > 0)
    if not usable.all():
        degenerate = [name for name, fine in zip(names, usable, strict=True) if not fine]
        message = f"Layers {degenerate} of model {side} are constant or not finite, so CKA is NaN."
        warnings.warn(message, stacklevel=3)
    return np.sqrt(np.where(usable, squares, np.nan))


def _require_room_for_cka(sides: list[tuple[Taps, Any]], n: int) -> None:
    """For batches of n. Two of each model's inputs show its layers' sizes."""
    count, grams, forward = 0, 0, 0.0
    for taps, inputs in sides:
        two = next(probing.batches(probing.Batch(inputs, None), 2)).inputs
        rows = copy.copy(taps).read(two, lambda x: x).values()
        count += len(rows)
        grams += n**2 * sum(max(4, x.element_size()) for x in rows)
        # The copies of its widest layer that each kind of model was measured to hold.
        weighted = [m for m in taps.model.modules() if list(m.parameters(recurse=False))]
        copies = 3 if all(isinstance(m, nn.Linear) for m in weighted) else 6.9
        copies = 10.5 if any(isinstance(m, nn.LayerNorm) for m in weighted) else copies
        forward = max(forward, copies * n * max(x[0].nbytes for x in rows))
    # The matrices are stacked, and the heap keeps some of what was freed.
    n_bytes = int(grams + max(forward, grams + min(3 * grams, 7e7)))
    request = f"CKA of {count} layers on batches of {n:,}"
    device = probing.placement(sides[0][0].model)[0]
    require_memory(n_bytes, device, request, "Lower batch_size, or name fewer layers.")


def effective_rank(x: ArrayLike) -> float:
    """exp of the entropy of s / Σ s, for the singular values s of the centred (example, ...) x.

    After Roy and Vetterli (2007). A constant x has rank 0.
    """
    return _effective_rank(_singular_values(x))


def intrinsic_dimension(x: ArrayLike, *, share: float = 0.95) -> float:
    """The fewest principal components of (example, ...) x that hold this share of its variance."""
    return _dimension(_singular_values(x), checks.real("share", share, 0, 1))


def dimension_penalty(
    x: ArrayLike, dimension: int, *, share: float = 0.95, sharpness: float = 20.0
) -> Tensor:
    """A differentiable loss, least where (example, ...) x has this intrinsic dimension t.

    σ(b (share − cₜ)) + Σ over j < t of σ(b (cⱼ − share)), where b is the sharpness and cⱼ the share
    of the variance in the first j principal components (the guidance paper's Eqs. 10 to 14).
    """
    checks.whole("dimension", dimension)
    x = probing.as_tensor(x, "x")
    x = similarity.rescaled(similarity.centred(x.reshape(len(x), -1)))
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
        z = similarity.z_scores(to_float64(x), n)
        y_fit, y_new = to_float64(targets).to(z).tensor_split([n])
        guess = y_fit.mean(0) + similarity.ridge_prediction(z, y_fit - y_fit.mean(0), penalty)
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
        if y.shape[1] == 1 and len(y.unique()) > 1:
            return probing.Task("classes"), y == y.unique()
    raise ValueError(
        "A probe needs one class for each example, or real targets. Pass (x, y) with such labels, "
        "of at least two classes."
    )


def _collect(
    model: nn.Module, inputs: Any, layers: Sequence[str] | None, size: int, n_fit: int | None = None
) -> Layers:
    """Each layer's rows. The first `n_fit` give the means that stand in for padding."""
    taps, parts = Taps(model, layers, fill=False), dict[str, probing.Rows]()
    total = probing.count_examples(inputs)
    with probing.borrowed(model):
        for x, _ in progress(probing.batches(probing.Batch(inputs, None), size), "reading layers"):
            real = taps.real_positions(x)
            part = taps.read(x, torch.clone, real)
            if not parts:
                _require_room(list(part.values()), total, n_fit or 0)
                parts = {layer: probing.Rows(total) for layer in part}
            for layer in list(part):
                parts[layer].append(part.pop(layer))
    rows = {layer: parts.pop(layer).joined for layer in list(parts)}
    if real is not None:
        for layer, x in rows.items():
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


def _singular_values(x: ArrayLike) -> Tensor:
    x = to_float64(probing.as_tensor(x, "x").detach())
    if not x.ndim or len(x) < 2:
        raise ValueError(f"Give two or more examples along the first axis, not {tuple(x.shape)}.")
    if not x.isfinite().all():
        return x.new_full((1,), math.nan)
    return torch.linalg.svdvals(similarity.centred(x.reshape(len(x), -1)))


def _effective_rank(values: Tensor) -> float:
    return torch.special.entr(values / values.sum()).sum().exp().item() if values.any() else 0.0


def _dimension(values: Tensor, share: float) -> float:
    variances = values.square()
    before = variances.cumsum(0) - variances
    return math.nan if values.isnan().any() else float((before < share * variances.sum()).sum())
