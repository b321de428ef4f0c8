"""Rank architectures without training them, by how much of each is in play. The score is ours."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from analysis import checks, probing, runtime
from analysis.forecast.first_pass import count_operations, first_pass
from analysis.models.weights import refuse_repeat
from analysis.progress import progress

Factories = Mapping[str, Callable[[], nn.Module]]
# Chosen among powers of two, on other architectures than those that the docs report.
POWERS = {"capacity": 1.0, "directions": 0.5, "operations": 0.5, "signal": 1.0}
POWERS |= {"features": 0.0, "weights": 0.0}  # They describe a network, and do not help to rank it.


def rank_architectures(
    factories: Factories,
    data: Any,
    *,
    n_models: int = 2,
    batch_size: int = 32,
    task: str | probing.Task | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
) -> xr.Dataset:
    """score(architecture), which is higher for those likely to train to a better test score.

    It is log(capacity × directions^½ × operations^½ × signal), from one forward and backward pass
    of a fresh model on a batch of labelled examples, scaled as they would be in training:

    capacity    the effective number of channels in use, summed over the nonlinearities;
    directions  the participation ratio of G, from the examples' input gradients;
    operations  those of a forward pass on one example;
    signal      1 if the examples' differences reach the outputs, and near 0 if they fade or are
                scrambled on the way, as in a network that is too deep.

    Each is a geometric mean over `n_models` initialisations and batches, which give the score's
    `standard_error`. All architectures get the same batches. Compare only scores of the same data
    and `batch_size`. Also gives the number of `parameters`, the effective rank of a typical
    layer as `features`, and the effective number of `weights` that the gradient reaches.
    """
    require_factories(factories)
    n_models = checks.whole("n_models", n_models, least=2)
    size = checks.whole("batch_size", batch_size, least=4)
    target = runtime.resolve_device(device)
    batches, factors, parameters = list[probing.Batch](), [], []
    runtime.keep_heap()
    for name, make_model in progress(factories.items(), "architectures"):
        seen: set[str] = set()
        for i in range(n_models):
            own_seed = runtime.derive_seed(seed, "ranking", i)
            with about(name), runtime.seeded(own_seed), torch.inference_mode(False):
                model = make_model()
                batches = batches or _batches(data, model, n_models, size, seed)
                found = first_pass(model, batches[i], task, target)
                if i == 0:
                    operations = max(count_operations(model, batches[0]), 1)
                values = found._asdict() | {"operations": operations, "signal": found.signal}
                factors.append([values[key] for key in POWERS])
                refuse_repeat(seen, model)
        parameters.append(sum(weight.numel() for weight in model.parameters()))
    by_draw = np.log(factors).reshape(len(factories), n_models, len(POWERS))
    scores = by_draw @ [*POWERS.values()]
    columns = dict(zip(POWERS, np.exp(by_draw.mean(1)).T, strict=True)) | {
        "score": scores.mean(1),
        "standard_error": scores.std(1, ddof=1) / np.sqrt(n_models),
        "parameters": parameters,
    }
    return xr.Dataset(
        {key: ("architecture", values) for key, values in columns.items()},
        {"architecture": [*factories]},
        {"n_models": n_models, "batch_size": probing.count_examples(batches[0]), "seed": seed},
    )


def require_factories(factories: Factories) -> None:
    if not isinstance(factories, Mapping) or not factories:
        raise ValueError("Give factories by name, as in {'small': make_small, 'big': make_big}.")
    for name, make_model in factories.items():
        if isinstance(make_model, nn.Module) or not callable(make_model):
            raise TypeError(
                f"{name!r} is a {type(make_model).__name__}. Give a function that builds a new "
                "model at each call, since several initialisations are tried."
            )


@contextmanager
def about(name: str) -> Iterator[None]:
    """An error within it names the architecture."""
    try:
        yield
    except Exception as error:
        error.add_note(f"While trying the architecture {name!r}.")
        raise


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
