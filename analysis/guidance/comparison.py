"""CKA between every layer of one model and every layer of another."""

import warnings
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.utils.data import DataLoader, RandomSampler

from analysis import checks, probing
from analysis.guidance.grams import doubly_centred, gram
from analysis.guidance.memory import require_room_for_cka
from analysis.guidance.taps import Taps, masks
from analysis.progress import progress
from analysis.runtime import to_float64, to_numpy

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
    names: list[list[str]] = []
    total, first = 0, None

    with probing.borrowed(a), probing.borrowed(b):
        stream = _side_by_side(taps_a.model, taps_b.model, data, data_b, batch_size, fewest)
        for batch, x_b in progress(stream, "comparing layers"):
            n = probing.count_examples(x_a := batch.inputs)
            if first and _are_unlike(first, batch):
                if data_b is not None or isinstance(data, Iterator):
                    raise ValueError(
                        "The examples come sorted, and CKA compares only those of one batch. "
                        "Put them in a random order, and any data_b in the same."
                    )
                most = n * _MIXED_BYTES // sum(x.nbytes for x in probing.tensors_in(batch))
                mixed = probing.sample(data, max(most, n), model=taps_a.model)
                options: Any = {"debiased": debiased, "batch_size": batch_size}
                return compare_layers(a, b, mixed, layers_a=layers_a, layers_b=layers_b, **options)
            first = first or batch
            if n < fewest:
                raise ValueError(f"CKA needs batches of {fewest} or more examples, and got {n}.")
            if not total:
                require_room_for_cka([(taps_a, x_a), (taps_b, x_b)], n)
            real_a, real_b = masks(taps_a, taps_b, x_a, x_b)
            grams = [taps_a.read(x_a, gram, real_a), taps_b.read(x_b, gram, real_b)]
            if names and names != [list(side) for side in grams]:
                raise ValueError("A model calls other layers for other batches. Name the layers.")
            names = [list(side) for side in grams]
            sums = sums + _products([*grams[0].values(), *grams[1].values()], debiased)
            total += n
            del grams  # Or they are held beside the next batch's.

    n_a, sums = len(names[0]), to_numpy(sums)
    cross, (own_a, own_b) = sums[:n_a, n_a:], np.split(sums.diagonal(), [n_a])
    norm_a, norm_b = _norms(own_a, names[0], "a"), _norms(own_b, names[1], "b")
    return xr.Dataset(
        {"similarity": (("layer_a", "layer_b"), cross / np.outer(norm_a, norm_b))},
        {"layer_a": names[0], "layer_b": names[1]},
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
    centred = doubly_centred(stack, debiased, in_place=True).flatten(1)
    scales = to_float64(scales)
    return to_float64(centred @ centred.T) * scales * scales[:, None]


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
