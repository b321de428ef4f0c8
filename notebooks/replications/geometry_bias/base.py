"""The study, and the average geometry G from which its tasks are built.

For the zoo's models, images are padded to a multiple of four pixels, so that pooling treats all
edges alike. Inputs are standardised, and synthetic tasks take their shape from them. Wherever a
task is built from G, it is the G of the model under study, estimated afresh in each repeat, and
the control architecture gets the very same task. G is always that of fresh initialisations; only
training starts from `weights`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from analysis import geometry, models
from analysis.data import Data
from analysis.notebook import Replication, Setting, kinds, require
from analysis.notebook.estimates import Work
from replications.common import add_common_parameters

study = Replication("geometry_bias", key="donut", takes=["texts", "real targets"])
add_common_parameters(study)
study.parameter("experiments", ["spectrum", "donut", "memorisation"], "Or all.")
study.parameter(
    "model", "cnn", "A class or function, a zoo or torchvision name, or file.py:factory."
)
study.parameter(
    "control_model", "mlp", "The architecture that `model` is compared with.", kinds.Model
)
study.parameter(
    "repeats", 4, "Runs with fresh weights and data. Below 3, statistical claims are inconclusive."
)
study.parameter(
    "normalised",
    False,
    "Whether both models have batch norm, or layer norm in a transformer.",
    kinds.Flag,
)
study.parameter("activation", "relu", "Or gelu.", kinds.choice(models.ACTIVATIONS))
study.parameter("pooling", "average", "Or max.", kinds.choice(models.POOLS))
study.parameter(
    "n_models",
    4000,
    "Fresh networks behind each G. From 4,000 on, at least 4 for each input.",
    kinds.whole(2),
)
study.parameter(
    "sigma",
    0.001,
    "Standard deviation of the probes for G. The paper's text has 1.",
    kinds.Positive,
)
study.parameter(
    "batch_norm",
    "eval",
    "Its mode while G is measured: eval, or train for the probes' statistics.",
    kinds.choice(geometry.BATCH_NORM_MODES),
)
study.parameter(
    "grey_synthetic",
    False,
    "Whether synthetic inputs have one channel even if the data has more.",
    kinds.Flag,
)
study.parameter(
    "positive_classes",
    None,
    "Class numbers that form one side of the two-class task. None chooses.",
    kinds.optional(kinds.many(kinds.whole(0))),
)
study.parameter("text_length", 8, "Tokens kept of each text.")
study.parameter(
    "at",
    None,
    "A layer whose outputs stand in for the inputs. For texts, None is the embedding.",
    kinds.optional(kinds.Text),
)
study.parameter("estimate", False, "Whether to report the expected time and memory.")


def is_redesigned(p: Setting) -> bool:
    return (p.normalised, p.activation, p.pooling) != (False, "relu", "average")


@study.requires
def check_parameters(p: Setting) -> None:
    for name in (p.model, p.control_model):
        p.check_model(name)
        if models.is_own(name) and is_redesigned(p):
            p.note(f"{name} is used as it is: normalised, activation and pooling do not change it.")
    size, n = math.prod(p.data.shape), len(p.data.classes)
    require(size >= 4, f"The tasks need at least 4 inputs, and the data has {size}.")
    is_split = not p.positive_classes or {*p.positive_classes} < {*range(n)}
    require(is_split, f"positive_classes must be some, but not all, of 0 to {n - 1}.")
    geometry.require_dense_fits(p.data.shape, torch.device(p.device))


@study.shared
def inputs(p: Setting) -> Data:
    data = p.data
    if len(data.shape) == 3 and not p.is_fixed:
        height, width = (-size % 4 for size in data.shape[1:])
        margins = (width // 2, width - width // 2, height // 2, height - height // 2)
        data = data.transformed(partial(nn.functional.pad, pad=margins))
    return data if p.layer else data.standardised()


def synthetic_shape(p: Setting) -> tuple[int, ...]:
    shape = inputs(p).shape
    return (1, *shape[1:]) if len(shape) == 3 and p.grey_synthetic else shape


def last_index(p: Setting) -> int:
    return math.prod(synthetic_shape(p)) - 1


def design(p: Setting, name: str) -> dict[str, Any]:
    return {} if models.is_own(name) else p.pick("normalised", "activation", "pooling")


def factory(p: Setting, name: str, shape: Sequence[int]) -> Callable[[], nn.Module]:
    return partial(p.build, name, shape, 2, untrained=True, device="cpu", **design(p, name))


def n_initialised(p: Setting, shape: Sequence[int]) -> int:
    """With under four for each input, G's last directions are noise. Only a trial takes fewer."""
    return max(p.n_models, 4 * math.prod(shape)) if p.n_models >= 4000 else p.n_models


def measure_g(
    p: Setting, name: str, shape: Sequence[int], seed: int, n_probes: int | None = None
) -> xr.Dataset:
    settings = p.pick("sigma", "batch_norm", "device")
    settings["n_probes"] = n_probes
    settings["n_models"] = p.n_models if n_probes else n_initialised(p, shape)
    settings["replay"] = not models.is_own(name)
    with p.naming(make_model=name):
        return geometry.average_geometry(factory(p, name, shape), shape, seed=seed, **settings)


g_of = study.shared(measure_g)


def directions_of(p: Setting, seed: int) -> np.ndarray:
    """The model's directions for synthetic tasks, in rows."""
    return g_of(p, p.model, synthetic_shape(p), seed).eigenvector.values


def redesignable(p: Setting) -> None:
    require(not p.layer, "It redesigns networks, which `at` rules out.")


@study.shared
def n_parameters(p: Setting, name: str) -> int:
    return sum(weight.numel() for weight in factory(p, name, synthetic_shape(p))().parameters())


def g_cost(p: Setting, name: str) -> Work:
    return p.work(name, 8, n_initialised(p, inputs(p).shape), f"G of {name}")
