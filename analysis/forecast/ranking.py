"""Rank architectures without training them, by how much of each is in play. The score is ours."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from analysis import checks, probing
from analysis.forecast.counting import count_in_play
from analysis.models.weights import refuse_repeat
from analysis.progress import progress
from analysis.runtime import CPU, derive_seed, generator, keep_heap, resolve_device, seeded

# Chosen among powers of two, on other architectures than those that the docs report.
POWERS = {"features": 1.0, "directions": 0.5, "weights": 0.25}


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
    _check(factories)
    n_models, size = (
        checks.whole("n_models", n_models, 2),
        checks.whole("batch_size", batch_size, 4),
    )
    target, batches, logs, parameters = resolve_device(device), list[probing.Batch](), [], {}
    keep_heap()
    for name, make_model in progress(factories.items(), "architectures"):
        seen: set[str] = set()
        for i in range(n_models):
            try:
                with seeded(derive_seed(seed, "ranking", i)), torch.inference_mode(False):
                    model = make_model()
                    batches = batches or _batches(data, model, n_models, size, seed)
                    counts = count_in_play(model, batches[i], task, target)
                    refuse_repeat(seen, model)
            except Exception as error:
                error.add_note(f"While scoring the architecture {name!r}.")
                raise
            logs.append(np.log([counts[key] for key in POWERS]))
        parameters[name] = sum(weight.numel() for weight in model.parameters())
    by_draw = np.reshape(logs, (len(factories), n_models, len(POWERS)))
    scores = by_draw @ [*POWERS.values()]
    found = dict(zip(POWERS, np.exp(by_draw.mean(1)).T, strict=True)) | {
        "score": scores.mean(1),
        "standard_error": scores.std(1, ddof=1) / np.sqrt(n_models),
        "parameters": [*parameters.values()],
    }
    return xr.Dataset(
        {key: ("architecture", values) for key, values in found.items()},
        {"architecture": [*factories]},
        {"n_models": n_models, "batch_size": probing.count_examples(batches[0]), "seed": seed},
    )


def _check(factories: Any) -> None:
    if not isinstance(factories, Mapping) or not factories:
        raise ValueError(
            "Give the factories by name, as in {'small': make_small, 'big': make_big}."
        )
    for name, make_model in factories.items():
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise TypeError(
                f"{name!r} is a {type(make_model).__name__}. Give a function that builds a new "
                "model at each call, since the score averages over initialisations."
            )


def _batches(data: Any, model: nn.Module, count: int, size: int, seed: int) -> list[probing.Batch]:
    """Disjoint, if there are enough examples."""
    drawn = probing.sample(data, count * size, seed, model)
    if (total := probing.count_examples(drawn)) < 4:
        raise ValueError(
            f"The data has {total} examples. Give at least 4, and better {count * size}."
        )
    if total == count * size:
        return [*probing.batches(drawn, size)]
    source = generator(seed, "ranking")
    orders = (torch.randperm(total, generator=source, device=CPU) for _ in range(count))
    return [probing.rows_of(drawn, order[:size]) for order in orders]
