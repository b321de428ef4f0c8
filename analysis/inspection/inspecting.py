"""Inspect a model in memory, with one call."""

import json
import os
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing, results, tracking
from analysis import data as datasets
from analysis.data import Data, Split
from analysis.inspection.feeding import LAYOUTS
from analysis.inspection.findings import findings
from analysis.inspection.preparing import all_for_testing, prepared
from analysis.inspection.readings import READINGS, estimate, layers, shift
from analysis.inspection.subject import Subject
from analysis.models import normalisation, published
from analysis.models.building import n_tokens
from analysis.tracking.readings import frozen_copy
from analysis.tracking.tracker import loaded

Checkpoints = str | os.PathLike[str] | Sequence[nn.Module]

_FROM_PYTHON = "your examples"
_MOST_NUMBERS = 2**29  # That are copied out of a Dataset or loader.
_MOST_STREAMED = 10_000  # Examples, where their number is not known.


def inspect(
    model: nn.Module,
    data: Any,
    *,
    train: Any = None,
    shifted: Any = None,
    checkpoints: Checkpoints | None = None,
    label_map: Mapping[str, str] = {},
    input_scale: normalisation.Scale | None = None,
    image_size: int | str = "auto",
    layout: str = "auto",
    n_test: int | None = None,
    n_points: int | None = None,
    seed: int = 0,
    **loading: Any,
) -> xr.DataTree:
    """What the notebook `inspect_model` finds, as a group for each reading and `findings`.

    `data` is a path, which is read with the `loading` options of `data.load` and fed as by the
    command. Or it is held-out examples as the model takes them, with some of its `train` examples
    to find shortcuts in; or what `data.load` returns, which has both. `shifted` is more of the same
    kind, and may lack labels. `checkpoints` is a folder of them, or the models in order.
    `reopen` draws the result. The model is neither trained nor changed.
    """
    started, is_path = time.monotonic(), isinstance(data, str | os.PathLike)
    own = published.described(model := probing.unwrap(model), with_inputs=is_path)
    if is_path:
        loading |= published.reading_options(own, loading.get("tokens"), loading.get("text_length"))
    elif loading and not isinstance(data, Data):
        raise TypeError(f"{min(loading)} is no argument, unless `data` is a path.")

    def read(source: Any, like: Data | None = None) -> Data:
        if isinstance(source, str | os.PathLike):
            return datasets.load(source, like=like, **loading)
        return source if isinstance(source, Data) else _as_data(source, model, like)

    known = whole = read(data)
    if train is not None:  # Then all of the data is held out.
        whole = replace(all_for_testing(known), train=all_for_testing(read(train, known)).test)
    options: dict[str, Any] = {
        "label_map": label_map,
        "input_scale": normalisation.parsed(input_scale or ("auto" if is_path else "raw")),
        "image_size": image_size if is_path or image_size != "auto" else None,
        "layout": checks.one_of("layout", layout, ["auto", *LAYOUTS]),
        "n_test": n_test,
        "n_points": n_points,
    }
    facts = own.facts
    if known.name == _FROM_PYTHON:
        facts["labels"] = [[name] for name in known.classes]  # They are the outputs' numbers.
        if len(known.test) == _affordable(data, model):
            facts["n_unread"] = max(probing.known_size(data) - len(known.test), 0)
    subject, alike = prepared(model, whole, **facts, seed=seed, **options)

    wanted = {name: partial(reading, subject) for name, reading in READINGS.items()}
    new = None if shifted is None else alike(read(shifted, known))
    if new is not None and not (new.y == probing.UNSCORED).all():
        wanted["shift"] = partial(shift, subject, new)
    if checkpoints is not None:
        wanted["layers"] = partial(layers, subject, earliest(subject, checkpoints))
        wanted["estimate"] = partial(estimate, subject, members(subject, checkpoints), new)
    found, skipped = {}, {}
    for name, reading in wanted.items():
        try:
            found[name] = reading()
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


def members(subject: Subject, checkpoints: Checkpoints) -> list[nn.Module]:
    """Copies of the subject's model, with its hooks, and the weights of each checkpoint."""
    if isinstance(checkpoints, str | os.PathLike):
        return tracking.load_checkpoints(subject.model, checkpoints)
    copies = [frozen_copy(subject.model) for _ in checkpoints]
    for twin, own in zip(copies, checkpoints, strict=True):
        twin.load_state_dict(probing.unwrap(own).state_dict())
    return copies


def earliest(subject: Subject, checkpoints: Checkpoints) -> nn.Module | None:
    """The first checkpoint, which in a folder may lie before those that `members` takes."""
    if isinstance(checkpoints, str | os.PathLike):
        return loaded(subject.model, checkpoints, slice(1))[0]
    return members(subject, checkpoints[:1])[0] if checkpoints else None


def _as_data(given: Any, model: nn.Module, like: Data | None) -> Data:
    """Examples from Python stay as they are, where `data.load` would rescale and renumber them."""
    inputs, y = probing.sample(given, _affordable(given, model), model=model)
    x, padding = _one_input(inputs, model, like.padding if like else n_tokens(model))
    if like is not None:
        y = torch.full((len(x),), probing.UNSCORED, device="cpu") if y is None else y
        split = _split(x, y, bool(like.targets))
        return replace(like, train=split, test=split, has_test_split=True)
    if y is None:
        raise ValueError("The data has no labels. Pass (x, y), or batches that include labels.")
    with probing.borrowed(model) as inner:
        some = probing.rows_of(probing.Batch(inputs, y), slice(64))
        output = probing.run(inner, some.inputs)
        task = probing.infer_task(inner, some.inputs, output, probing.placed(some.labels, inner))
    if task.kind not in ("classes", "regression") or output.ndim > 2:
        raise ValueError(f"It takes one class or real targets for each example, not {task.kind}.")
    targets, classes = None, []
    if task.kind == "regression":
        targets = [f"target {i}" for i in range(output[0].numel())]
    else:
        classes = [*map(str, range(task.logits(output).shape[1]))]
    words = [] if x.is_floating_point() else [*map(str, range(n_tokens(model)))]
    split = _split(x, y, bool(targets))
    return Data(_FROM_PYTHON, classes, split, split, words or None, padding, targets=targets)


def _affordable(given: Any, model: nn.Module) -> int:
    if isinstance(given, Iterator) or not isinstance(given, Sized):
        return _MOST_STREAMED
    first = probing.sample(given, 1, model=model).inputs
    return max(1, _MOST_NUMBERS // sum(part.numel() for part in probing.tensors_in(first)))


def _one_input(inputs: Any, model: nn.Module, spare: int) -> tuple[Tensor, int]:
    """The inputs as one tensor, and the token that marks its padding, such as the `spare`."""
    takes_mask = "attention_mask" in probing.arguments(model)
    if len(parts := probing.tensors_in(inputs)) == 1:
        padding = probing.padding.padding_token(model)
        return parts[0], spare if padding is None or takes_mask else padding
    others = {*inputs} - {"input_ids", "attention_mask"} if isinstance(inputs, Mapping) else set()
    is_real = probing.real_positions(model, inputs)
    has_more = len(parts) - len(others) > 2 or any(inputs[name].any() for name in others)
    if is_real is None or has_more or not takes_mask:
        raise ValueError(
            "Give a model of one input, which may be input_ids with their attention_mask."
        )
    tokens = inputs["input_ids"] if isinstance(inputs, Mapping) else parts[0]
    return tokens.where(is_real, spare), spare


def _split(x: Tensor, y: Tensor, is_regression: bool) -> Split:
    y = y.cpu().reshape(len(y), -1)
    if is_regression:
        return Split(x.cpu(), y.float().squeeze(1))
    return Split(x.cpu(), y[:, 0].long() if y.shape[1] == 1 else y.argmax(1))
