"""What each instrument reads from one model at one step. Keyword arguments are its options."""

import copy
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, features, geometry, gradients, guidance, partition, probing, training
from analysis.probing import Batch
from analysis.runtime import to_numpy

Reading = Callable[[nn.Module], xr.Dataset]

# These compare with the measurement before, so they start as NaN although nothing is wrong.
COMPARISONS = {"velocity", "soft_overlap", "agreement"}


@dataclass(frozen=True)
class Setting:
    """The fixed examples, and what all instruments share."""

    train: Batch
    test: Batch | None
    loss: training.Loss | None
    at: str | None
    seed: int
    task: str | probing.Task | None


def performance(setting: Setting, *, batch_size: int = 32) -> Reading:
    """The loss and the task's score on the fixed examples."""
    options: Any = {"loss": setting.loss, "task": setting.task, "batch_size": batch_size}

    def read(model: nn.Module) -> xr.Dataset:
        result = xr.Dataset()
        for name, batch in [("train", setting.train), ("test", setting.test)]:
            scores = training.evaluate(model, batch, **options) if batch else {}
            result.update({f"{name}_{key}": value for key, value in scores.items()})
        return result

    return read


def input_geometry(
    setting: Setting,
    *,
    k: int = 10,
    n_probes: int = 128,
    sigma: float | None = None,
    output: int = 0,
) -> Reading:
    """The top of Gᵗ's spectrum, and how far Gᵗ has turned since the last step measured.

    At a layer, the probes and the gradients are by default in units of its present output.
    """
    inputs, at, seed = setting.train.inputs, setting.at, setting.seed
    options = {"n_probes": n_probes, "sigma": 1.0 if sigma is None else sigma, "output": output}
    before: list[Tensor] = []

    def read(model: nn.Module) -> xr.Dataset:
        shape, unit = probing.tensors_in(inputs)[0].shape[1:], 1.0
        if (real := probing.real_positions(model, inputs)) is not None:
            shape = torch.Size([int(real.sum(1).max()), *shape[1:]])  # The probes have no padding.
        if sigma is None and at is not None:
            entries = probing.layer_output(model, [setting.train], at)
            if real is not None and real.shape == entries.shape[:2]:
                entries = entries[real.to(entries.device)]
            unit = entries.square().mean().sqrt().item()
        spread = unit if sigma is None else sigma
        g = unit * geometry.input_gradients(
            model, shape, n_probes=n_probes, sigma=spread, output=output, seed=seed, at=at
        )
        values = torch.linalg.eigvalsh(g @ g.T / len(g)).flip(0).clamp_min(0)
        turned = 1 - geometry.gradient_correlation(before.pop(), g) if before else math.nan
        before.append(g)
        top, ratio = ("direction", to_numpy(values[:k])), geometry.gradient_participation(g)
        found = {"eigenvalue": top, "participation_ratio": ratio, "velocity": turned}
        return xr.Dataset(found, attrs=options)

    return read


def partition_density(
    setting: Setting, *, radius: float | None = None, directions: int | str | Tensor = 25
) -> Reading:
    """The mean local complexity around the fixed examples.

    Training changes the scale of a layer's output, so there the default `radius` follows it.
    """

    def read(model: nn.Module) -> xr.Dataset:
        counted = partition.local_complexity(
            model,
            [setting.train],
            radius=radius or partition.usual_radius(model, [setting.train], at=setting.at),
            directions=directions,
            seed=setting.seed,
            at=setting.at,
        ).mean("example", keep_attrs=True)
        if radius is None and setting.at is not None:
            counted["radius"] = counted.attrs.pop("radius")
        return counted.assign(local_complexity=counted.crossings.sum())

    return read


def layer_similarity(
    setting: Setting, *, guide: nn.Module | None = None, **options: Any
) -> Reading:
    """CKA with the layers of `guide`, or else of the model as it was when first measured."""

    def read(model: nn.Module) -> xr.Dataset:
        nonlocal guide
        guide = frozen_copy(model) if guide is None else guide
        return guidance.compare_layers(model, guide, [setting.train], **options)

    return read


def feature_overlap(setting: Setting, *, k: int = 10) -> Reading:
    """How far the top `k` features, and the predictions, are those of the last step measured."""
    before: list[tuple[Tensor, Tensor]] = []

    def read(model: nn.Module) -> xr.Dataset:
        before.append(features.read_out(model, setting.test or setting.train, task=setting.task))
        del before[:-2]
        if len(before) == 1:
            return xr.Dataset({"soft_overlap": math.nan, "agreement": math.nan})
        activations, predictions = zip(*before, strict=True)
        overlap = features.soft_overlap(*activations, k=k)
        are_classes = predictions[0].ndim == 1 and not predictions[0].is_floating_point()
        agreement = features.agreement(list(predictions)).agreement if are_classes else math.nan
        return xr.Dataset({"soft_overlap": overlap, "agreement": agreement}, attrs={"k": k})

    return read


def gradient_gap(setting: Setting, **options: Any) -> Reading:
    """The gap between the training and the test gradient, with its floor from other examples."""
    if setting.test is None:
        raise ValueError("The instrument 'gradients' compares with other data. Give `test`.")
    size = min(probing.count_examples(setting.train) // 2, probing.count_examples(setting.test))
    train, control, *_ = probing.batches([setting.train], max(size, 1))
    test = next(probing.batches([setting.test], size))
    return lambda model: gradients.gradient_bias(
        model, setting.loss, [train], [test], control=[control], task=setting.task, **options
    )


READINGS: dict[str, Callable[..., Reading]] = {
    "performance": performance,
    "geometry": input_geometry,
    "partition": partition_density,
    "guidance": layer_similarity,
    "features": feature_overlap,
    "gradients": gradient_gap,
}
INSTRUMENTS = tuple(READINGS)


def chosen_readings(
    instruments: str | Iterable[str] | Mapping[str, Any], setting: Setting
) -> dict[str, Reading]:
    """By the name of its group, a reading for each of a Tracker's `instruments`."""
    if not isinstance(instruments, Mapping):
        instruments = dict.fromkeys([instruments] if isinstance(instruments, str) else instruments)
    if not instruments:
        raise ValueError(f"Name at least one instrument from {', '.join(INSTRUMENTS)}.")
    readings = {}
    for name, options in instruments.items():
        if callable(options):
            readings[_storable(name)] = _of_your_own(name, options)
            continue
        make = READINGS[checks.one_of("instrument", name, INSTRUMENTS)]
        _, *known = inspect.signature(make).parameters
        if options and "options" not in known:  # An instrument checks those that it is handed.
            for option in options:
                checks.one_of(f"option of {name}", option, known)
        readings[name] = make(setting, **options or {})
    return readings


def _of_your_own(title: str, function: Callable[[nn.Module], object]) -> Reading:
    def read(model: nn.Module) -> xr.Dataset:
        with probing.borrowed(model) as model:
            found = function(model)
        found = found if isinstance(found, Mapping) else {title: found}
        names = {name: _storable(name) for name in found}
        if len({*names.values()}) < len(names):
            raise ValueError(f"A slash is stored as _, so two of {[*names]} are alike. Rename one.")
        if not isinstance(found, xr.Dataset):
            found = xr.Dataset({name: _as_variable(name, value) for name, value in found.items()})
        return found.rename_vars(names).copy(deep=True)  # It may share memory with a weight.

    return read


def _as_variable(name: str, value: Any) -> object:
    if isinstance(value, Tensor):
        value = value.tolist()
    is_labelled = isinstance(value, tuple) and isinstance(value[0], str | tuple | list)
    if is_labelled or isinstance(value, xr.DataArray):
        return value
    if value is None or np.size(value) != 1:
        raise TypeError(
            f"{name!r} is not one number. Return a number, a dict of them, or an xarray Dataset."
        )
    return np.asarray(value).item()


def _storable(name: object) -> str:
    """Loggers write `val/loss`, and in a result a slash separates groups."""
    return str(name).replace("/", "_")


def frozen_copy(model: nn.Module) -> nn.Module:
    """A deep copy. Torch refuses one if a layer holds a normalised weight or a past activation."""
    model = probing.unwrap(model)
    kept = probing.tensors_in([[*vars(module).values()] for module in model.modules()])
    return copy.deepcopy(model, {id(t): t.detach().clone() for t in kept if not t.is_leaf})
