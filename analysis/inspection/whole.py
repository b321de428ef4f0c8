"""Inspect a model in memory, with one call."""

import json
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import data as datasets
from analysis import probing, results, tracking
from analysis.data import Data, Split
from analysis.inspection.directions import directions
from analysis.inspection.features import top_features
from analysis.inspection.findings import findings
from analysis.inspection.health import health
from analysis.inspection.layers import layers
from analysis.inspection.nonlinearity import nonlinearity
from analysis.inspection.preparing import prepared
from analysis.inspection.scores import estimate, performance, shift
from analysis.inspection.subject import Subject
from analysis.tracking.checkpoints import loaded
from analysis.tracking.copying import frozen_copy

READINGS: dict[str, Callable[[Subject], xr.Dataset]] = {
    "performance": performance,
    "health": health,
    "directions": directions,
    "nonlinearity": nonlinearity,
    "layers": layers,
    "features": top_features,
}
_MOST_HELD = 10_000  # Examples that are copied out of a Dataset or loader.


def inspect(
    model: nn.Module,
    data: Any,
    *,
    train: Any = None,
    shifted: Any = None,
    checkpoints: str | os.PathLike[str] | Sequence[nn.Module] | None = None,
    label_map: Mapping[str, str] = {},
    input_scale: Any = "raw",
    n_points: int | None = None,
    seed: int = 0,
) -> xr.DataTree:
    """What the notebook `inspect_model` finds, as a group for each reading and `findings`.

    `data` is held-out examples as the model takes them, with some of its `train` examples to find
    shortcuts in; or a path, or what `data.load` returns, which has both. `shifted` is more of the
    same kind, and may lack labels. `checkpoints` is a folder of them, or the models in order.
    `reopen` draws the result. The model is neither trained nor changed.
    """
    started, whole = time.monotonic(), _as_data(data, model)
    if train is not None:
        whole = replace(whole, train=_as_data(train, model, whole).train)
    names = getattr(getattr(model, "config", None), "id2label", None) or {}
    options: Any = {"label_map": label_map, "input_scale": input_scale, "n_points": n_points}
    labels = [str(name).split(", ") for name in names.values()] if whole.name != _OWN else []
    subject, alike = prepared(model, whole, labels=labels, seed=seed, **options)
    wanted = {name: partial(read, subject) for name, read in READINGS.items()}
    other = None if shifted is None else _as_data(shifted, model, whole)
    is_labelled = other is not None and not (other.test.y == probing.UNSCORED).all()
    new = other and (alike(other) if is_labelled else other.test)
    if is_labelled:
        wanted["shift"] = partial(shift, subject, new)
    if checkpoints is not None:
        wanted["layers"] = partial(layers, subject, earliest(subject, checkpoints))
        wanted["estimate"] = partial(estimate, subject, members(subject, checkpoints), new)
    found, skipped = {}, {}
    for name, read in wanted.items():
        try:
            found[name] = read()
        except ValueError as error:
            if name == "performance":
                raise
            skipped[name] = str(error)
            warnings.warn(f"There is no reading of the {name}. {error}", stacklevel=2)
    tree = xr.DataTree.from_dict({"findings": findings(found), **found})
    parameters = {"model": type(model).__name__, "dataset": whole.name, "seed": seed} | options
    device = str(probing.placement(model)[0])
    tree.attrs = results.provenance(parameters, device, round(time.monotonic() - started, 1))
    tree.attrs |= {"notebook": "inspect_model", "skipped": json.dumps(skipped)}
    return tree


def members(subject: Subject, checkpoints: Any) -> list[nn.Module]:
    """Copies of the subject's model, with its hooks, and the weights of each checkpoint."""
    if isinstance(checkpoints, str | os.PathLike):
        return tracking.load_checkpoints(subject.model, checkpoints)
    copies = [frozen_copy(subject.model) for _ in checkpoints]
    for twin, own in zip(copies, checkpoints, strict=True):
        twin.load_state_dict(probing.unwrap(own).state_dict())
    return copies


def earliest(subject: Subject, checkpoints: Any) -> nn.Module | None:
    """The first checkpoint, which in a folder may lie before those that `members` takes."""
    if isinstance(checkpoints, str | os.PathLike):
        return loaded(subject.model, checkpoints, slice(1))[0]
    return members(subject, checkpoints[:1])[0] if checkpoints else None


_OWN = "your examples"


def _as_data(given: Any, model: nn.Module, like: Data | None = None) -> Data:
    """Examples from Python stay as they are, where `data.load` would rescale and renumber them."""
    if isinstance(given, str | os.PathLike):
        return datasets.load(given, image_size="auto", tokens=like.vocabulary if like else None)
    if isinstance(given, Data):
        return given
    x, y = probing.sample(given, _MOST_HELD, model=model)
    if y is None and like is None:
        raise ValueError("The data has no labels. Pass (x, y), or batches that include labels.")
    real, padding = probing.real_positions(model, x), probing.padding.padding_token(model)
    first, *others = probing.tensors_in(x)
    if others and (real is None or len(others) > 2):
        raise ValueError("Give a model of one input, which may be tokens with their mask.")
    if real is not None and not first.is_floating_point():
        padding = int(first[~real][0]) if not real.all() else padding
    if like is not None:
        y = torch.full((len(first),), probing.UNSCORED, device="cpu") if y is None else y
        return replace(like, train=(split := _split(first, y, like.targets)), test=split)
    with probing.borrowed(model) as inner:
        two = probing.rows_of(probing.Batch(x, y), slice(64))
        output = probing.run(inner, two.inputs)
        task = probing.infer_task(inner, two.inputs, output, probing.placed(two.labels, inner))
    if task.kind not in ("classes", "regression") or output.ndim > 2:
        raise ValueError(f"It takes one class or real targets for each example, not {task.kind}.")
    targets = (
        [f"target {i}" for i in range(output[0].numel())] if task.kind == "regression" else None
    )
    classes = [] if targets else [*map(str, range(task.logits(output).shape[1]))]
    words = None
    if not first.is_floating_point() and (embedding := probing.first_embedding(model)):
        words = [*map(str, range(len(probing.unwrap(model).get_parameter(f"{embedding}.weight"))))]
    split = _split(first, y, targets)
    return Data(
        _OWN, classes, split, split, words, -1 if padding is None else padding, targets=targets
    )


def _split(x: Tensor, y: Tensor, targets: Any) -> Split:
    y = y.cpu().reshape(len(y), -1)
    if targets:
        return Split(x.cpu(), y.float().squeeze(1))
    return Split(x.cpu(), y[:, 0].long() if y.shape[1] == 1 else y.argmax(1))
