"""The ways in: load a trained model, settle how it meets the data, and take all readings."""

import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from PIL.Image import Image
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from analysis import checks, models, probing, results
from analysis.data import Data, Split, images, load
from analysis.data.images import ImageStream
from analysis.files import SHIPPED
from analysis.inspection import feeding
from analysis.inspection.feeding import LAYOUTS, Reader, Trial, Way
from analysis.inspection.findings import CHECKS, findings
from analysis.inspection.pairing import Labels, Pairing
from analysis.inspection.readings import READINGS, estimate, layers, shift
from analysis.inspection.subject import Examples, Subject, Tokenizer, hook_texts
from analysis.models import factories, normalisation, published, weights
from analysis.models.building import Logits, n_tokens, resize_head
from analysis.models.normalisation import RAW, Rescale, Scale
from analysis.progress import progress, tell
from analysis.runtime import random_state_kept
from analysis.tracking.readings import frozen_copy
from analysis.tracking.tracker import load_checkpoints, loaded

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
    input_scale: Scale | None = None,
    image_size: int | str = "auto",
    layout: str = "auto",
    n_test: int | None = None,
    n_train: int | None = None,
    n_points: int | None = None,
    seed: int = 0,
    **loading: Any,
) -> xr.DataTree:
    """What the notebook `inspect_model` finds, as a group for each reading and `findings`.

    `data` is a path, which is read with the `loading` options of `data.load` and fed as by the
    command. Or it is held-out examples as the model takes them, with its `train` examples; or
    what `data.load` returns, which has both. `shifted` is more of the same kind, and may lack
    labels. `checkpoints` is a folder of them, or the models in order. `reopen` draws the result.
    The model is neither trained nor changed. A long inspection prints the score before it goes on.
    """
    started, is_path = time.monotonic(), isinstance(data, str | os.PathLike)
    model = probing.unwrap(model)
    own = published.described(model, with_inputs=is_path)
    if is_path:
        loading |= published.reading_options(own, loading.get("tokens"), loading.get("text_length"))
    elif loading and not isinstance(data, Data):
        raise TypeError(f"{min(loading)} is no argument, unless `data` is a path.")

    def read(source: Any, like: Data | None = None) -> Data:
        if isinstance(source, str | os.PathLike):
            return load(source, like=like, **loading)
        return source if isinstance(source, Data) else _as_data(source, model, like)

    known = whole = read(data)
    if train is not None:  # Then all of the data is held out.
        whole, taught = _all_for_testing(known), _all_for_testing(read(train, known))
        origins = {"train": _origins(taught, "test"), "test": _origins(whole, "test")}
        whole = replace(whole, train=taught.test[:], origins=origins)
    options: dict[str, Any] = {
        "label_map": label_map,
        "input_scale": normalisation.parsed(input_scale or ("auto" if is_path else "raw")),
        "image_size": image_size if is_path or image_size != "auto" else None,
        "layout": checks.one_of("layout", layout, ["auto", *LAYOUTS]),
        "n_test": n_test,
        "n_train": n_train,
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
    elif new is not None and not subject.data.targets:
        wanted["estimate"] = partial(estimate, subject, [subject.model], new)
    found, skipped = {}, {}
    for name, reading in progress(wanted.items(), "readings"):
        try:
            found[name] = reading()
        except ValueError as error:
            if name == "performance":
                raise
            skipped[name] = str(error)
            if name not in CHECKS:  # The findings say which of those were left out.
                warnings.warn(f"There is no reading of the {name}. {error}", stacklevel=2)
        if name == "performance":
            tell(findings(found).text.values[0], since=started)
    tree = xr.DataTree.from_dict({"findings": findings(found, skipped), **found})
    parameters = {"model": type(model).__name__, "dataset": whole.name, "seed": seed} | options
    device = str(probing.placement(model)[0])
    tree.attrs = results.provenance(parameters, device, round(time.monotonic() - started, 1))
    tree.attrs |= {"notebook": "inspect_model", "skipped": json.dumps(skipped)}
    return tree


def trained(
    name: str, data: Data, path: str | None, device: str, image_size: int | str = "auto"
) -> tuple[nn.Module, dict[str, Any]]:
    """The model, with the weights at `path` if given, and what `prepared` needs to know of it."""
    if own := published.find(name, path):
        model = frozen_copy(own.model)
        if path:
            models.load_weights(model, path)
        return model.to(device), own.facts
    if name == published.EXAMPLE:
        name, path = "cnn", path or str(SHIPPED / "data" / "example.safetensors")
    errors = []
    for shape in _shapes(data, image_size):  # The first that its weights fit is taken.
        try:
            with random_state_kept():
                return _from_factory(name, data, shape, path).to(device), {}
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def prepared(
    model: nn.Module,
    data: Data,
    *,
    labels: Labels = (),
    label_map: Mapping[str, str] = {},
    prepare: Callable[[Image], Tensor] | None = None,
    tokenizer: Tokenizer | None = None,
    input_scale: Scale = "auto",
    image_size: int | str | None = "auto",
    layout: str = "auto",
    **settings: Any,
) -> tuple[Subject, Callable[[Data], Examples]]:
    """The subject, and a function that gives other data's test split with the same class numbers.

    `labels`, `prepare` and `tokenizer` are what the model's library states. Whatever is "auto" is
    found on training examples. An `image_size` of None takes the examples in their own shape.
    The `settings` are the subject's `seed`, `n_points`, `n_test` and `n_train`.
    """
    if data.train.y.ndim > 1 and not data.targets:
        raise ValueError(f"{data.name} has several labels. Name one.")
    if tokenizer and not data.vocabulary:
        raise ValueError(f"The model takes texts, and {data.name} has none, or more. Check `drop`.")
    if prepare and len(data.shape) != 3:
        raise ValueError(f"The model takes images, and {data.name} has none. Give some.")
    if prepare and (input_scale != "auto" or layout != "auto" or isinstance(image_size, int)):
        raise ValueError("This model preprocesses images itself. Leave out how it is to be fed.")
    model = frozen_copy(model).requires_grad_().eval()
    is_given = image_size is None
    likely, others = [Reader()], list[Reader]()
    if prepare:
        likely = [Reader(partial(feeding.preprocessed, prepare))]
    elif data.vocabulary:
        settings["is_masked"] = hook_texts(model, data, tokenizer, is_given)
    else:
        likely, others = feeding.readers(model, data, image_size, layout)
    first = likely[0].read(data.train[[0, -1]])
    n_outputs = _hook_outputs(model, first, data)
    if first.ndim == 4 and probing.placement(model)[0].type == "cpu":
        _hook_layout(model, first)
    pairing = Pairing(data.classes, labels, n_outputs, label_map)

    def alike(other: Data) -> Examples:
        _check_alike(other, data)
        return pairing.renumbered(other.test, other.classes)

    whole = _all_for_testing(data)
    origins = {
        name: _origins(whole, name)[pairing.kept(split, data.classes).numpy(force=True)]
        for name, split in [("train", whole.train), ("test", whole.test)]
    }
    train = pairing.renumbered(data.train, data.classes)
    own = replace(data, train=train, test=alike(whole), classes=pairing.names, origins=origins)
    settings["has_train"] = data.has_test_split and data.train is not data.test
    subject = Subject(model, own, Way(likely[0]), **settings)
    trial = Trial(subject, pairing.logits, input_scale)
    tied = [Way(likely[0])] if prepare or data.vocabulary else trial.best(likely, others)
    way, how = tied[0], ""
    if data.classes and not pairing.outputs:
        how = pairing.settle(replace(subject, feed=way), insist=not is_given)
    is_searched = input_scale == "auto" and not (prepare or tokenizer)
    if is_searched or (labels and how):
        trial.require_skill(way)

    if prepare:
        fed = f"{first.shape[2]} × {first.shape[3]} images from its own preprocessing"
    elif data.vocabulary:
        fed = f"up to {data.shape[0]:,} tokens of each text"
    else:
        fed = f"{way.reader.words}, with {way.options}"
        if is_searched or way.reader.options:
            fed += ", which fits its training examples best"
    notes = [f"It was fed {fed}."]
    if spread := trial.spread(tied):
        notes.append(f"Other ways fit as well, and move the score by at most {spread:.3f}.")
    if how:
        notes.append(f"Its outputs are the classes {how}.")
    elif pairs := pairing.pairs():
        notes.append(f"The classes are its labels {pairs}.")
    if data.classes:
        model.register_forward_hook(pairing)
    elif way.targets != RAW:
        model.register_forward_hook(Rescale(way.targets, RAW).of_output)
        notes.append("Its outputs are read as standardised targets.")
    if not data.has_test_split:
        notes.append("The data has no test split, so all of it is taken for one.")
    if data.columns:
        order = feeding.column_order(data, way.reader.layout)
        own = replace(own, columns=[data.columns[i] for i in order])
    return replace(subject, data=own, feed=way, scale=way.normalisation, notes=notes), alike


def members(subject: Subject, checkpoints: Checkpoints) -> list[nn.Module]:
    """Copies of the subject's model, with its hooks, and the weights of each checkpoint."""
    if isinstance(checkpoints, str | os.PathLike):
        return load_checkpoints(subject.model, checkpoints)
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
    shuffled, rows = probing.numbered_sample(given, _affordable(given, model), model=model)
    inputs, y = probing.rows_of(shuffled, rows.argsort())
    origins = dict.fromkeys(["train", "test"], pd.Series("", rows.sort().values.numpy(), object))
    x, padding = _one_input(inputs, model, like.padding if like else n_tokens(model))
    if like is not None:
        y = torch.full((len(x),), probing.UNSCORED, device="cpu") if y is None else y
        split = _split(x, y, bool(like.targets))
        return replace(like, train=split, test=split, has_test_split=True, origins=origins)
    if y is None:
        raise ValueError("The data has no labels. Pass (x, y), or batches that include labels.")
    with probing.borrowed(model) as inner:
        some = probing.rows_of(shuffled, slice(64))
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
    found = Data(_FROM_PYTHON, classes, split, split, words or None, padding, targets=targets)
    return replace(found, origins=origins)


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


def _all_for_testing(data: Data) -> Data:
    """Where the source has no test split, all its examples are one."""
    if data.has_test_split:
        return data
    train, test = data.train, data.test
    y = torch.cat([train.y, test.y])
    if isinstance(train, ImageStream):
        whole: Examples = replace(train, paths=np.concatenate([train.paths, test.paths]), y=y)
    else:
        whole = Split(torch.cat([train.x, test.x]), y)
    origins = {name: _origins(data, name) for name in ("train", "test")}
    origins["test"] = pd.concat(origins.values(), ignore_index=not data.origins)
    return replace(data, test=whole, has_test_split=True, origins=origins)


def _origins(data: Data, split: str) -> pd.Series:
    """Examples that were not read from files, or were replaced since, have only their rows."""
    known, n = data.origins.get(split, ()), len(getattr(data, split))
    return known if len(known) == n else pd.Series("", range(n), object)


def _shapes(data: Data, image_size: int | str) -> list[tuple[int, ...]]:
    """Those of an example, for which a factory's model may have been built."""
    if len(data.shape) != 3:
        return [data.shape]
    sizes = [feeding.own_size(data) if image_size == "auto" else (int(image_size),) * 2]
    if isinstance(data.train, ImageStream) and image_size == "auto":
        sizes += [images.auto_size(data.train.paths)[::-1], (224, 224)]
    shapes = ((c, *size) for size in sizes if size for c in feeding.channel_counts(data))
    return [*dict.fromkeys(shapes)]


def _from_factory(name: str, data: Data, shape: tuple[int, ...], path: str | None) -> nn.Module:
    """With the last layer that it was trained with. Unlike `models.build`, this fits nothing."""
    vocabulary = len(data.vocabulary) if data.vocabulary else None
    padding = data.padding

    def built(outputs: int) -> nn.Module:
        if not models.is_own(name):
            return models.build(
                name, shape, outputs, vocabulary=vocabulary, padding=padding, device="cpu"
            )
        make = factories.for_data(factories.find(name), name, shape, outputs, vocabulary, padding)
        model = factories.called(make, name)
        return nn.Sequential(model) if isinstance(model, nn.Linear) else model

    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(True)):
        model = built(data.outputs)
    if not path:  # Then it must train the model, or load weights, which are the same each time.
        if not (steps or weights.share_weights(model, built(data.outputs))):
            raise ValueError(f"{name} has no trained weights. Give a file of them as `weights`.")
    elif unlike := models.load_weights(model, path, resized=model.state_dict()):
        saved = weights.state_at(Path(path).expanduser())
        outputs = next(len(tensor) for key, tensor in saved.items() if key.endswith(unlike[-1]))
        model = built(outputs)
        resize_head(model, unlike[-1].rpartition(".")[0], outputs)
        models.load_weights(model, path)
    return model


def _hook_outputs(model: nn.Module, x: Tensor, data: Data) -> int:
    """Make the model give (example, output) logits, or the targets. Returns their number."""
    with probing.borrowed(model) as borrowed:
        try:
            output = probing.run(borrowed, x)
        except (RuntimeError, TypeError, IndexError, AssertionError) as error:
            raise ValueError(
                f"The model fails on the examples of {data.name}, of shape {tuple(x.shape[1:])}: "
                f"{error} Give data like that which it was trained on, or its image_size."
            ) from error
        if output.ndim > 2 or (data.targets and output[0].numel() != data.outputs):
            raise ValueError(
                f"The model gives {tuple(output.shape[1:])} for an example, and {data.name} needs "
                f"{data.outputs} numbers. Check `labels` and `task`."
            )
        task = None if data.targets else probing.infer_task(borrowed, x, output, None)
    n_outputs = data.outputs if task is None else task.logits(output).shape[1]
    model.register_forward_hook(Logits((n_outputs,), task))
    return n_outputs


def _hook_layout(model: nn.Module, x: Tensor) -> None:
    """Convolutions take a third less time with channels last, but not every model allows it."""
    with probing.borrowed(model) as borrowed:
        usual, hook = probing.run(borrowed, x), model.register_forward_pre_hook(_channels_last)
        with suppress(RuntimeError):  # As from `view`.
            if (probing.run(borrowed, x) - usual).norm() <= 1e-4 * usual.norm():
                return
    hook.remove()


def _channels_last(model: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(x.clone(memory_format=torch.channels_last) if x.ndim == 4 else x for x in args)


def _check_alike(other: Data, data: Data) -> None:
    terms = attrgetter("columns", "targets", "vocabulary", "padding")
    if terms(other) != terms(data) or (other.shape != data.shape and not data.vocabulary):
        raise ValueError(f"{other.name} is not of the form of {data.name}. Load it `like` that.")
    if strangers := {*other.classes} - {*data.classes}:
        raise ValueError(f"{other.name} has the class {min(strangers)!r}, and {data.name} has not.")
