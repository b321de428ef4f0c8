"""Settle how a trained model is fed, and what its outputs mean for this data."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analysis import probing
from analysis.data import Data, Split
from analysis.data.images import ImageStream
from analysis.inspection import labels as naming
from analysis.inspection import pairing, readers, texts
from analysis.inspection.feeding import Scale, Trial, Way
from analysis.inspection.labels import Labels, Matching
from analysis.inspection.readers import AsGiven, Reader
from analysis.inspection.subject import Subject
from analysis.models.building import Feed, Logits
from analysis.models.normalisation import RAW, Rescale
from analysis.tracking.readings import frozen_copy


def prepared(
    model: nn.Module,
    data: Data,
    *,
    labels: Labels = (),
    label_map: Mapping[str, str] = {},
    prepare: Callable[[Any], Tensor] | None = None,
    tokenizer: Any = None,
    input_scale: Scale = "auto",
    image_size: int | str | None = "auto",
    layout: str = "auto",
    **sizes: Any,
) -> tuple[Subject, Callable[[Data], Any]]:
    """The subject, and a function that gives other data's test split with the same class numbers.

    `labels`, `prepare` and `tokenizer` are what the model's library states. Whatever is "auto" is
    found on training examples. An `image_size` of None takes the examples in their own shape.
    """
    if data.train.y.ndim > 1 and not data.targets:
        raise ValueError(f"{data.name} has several labels. Name one.")
    is_said = input_scale != "auto" or layout != "auto" or isinstance(image_size, int)
    if prepare and is_said:
        raise ValueError("This model preprocesses images itself. Leave out how it is to be fed.")
    model, is_given = frozen_copy(probing.unwrap(model)).requires_grad_().eval(), image_size is None
    is_masked = bool(data.vocabulary) and texts.hook(model, data, tokenizer, is_given)
    likely, others = _readers(model, data, prepare, image_size, layout)
    n_outputs = _hook_outputs(model, likely[0](data.train[[0, -1]]), data)

    classes = naming.kept(data.classes, label_map)
    stated = naming.stated(classes, labels, n_outputs, label_map) if classes else None
    names, numbers = naming.merged(classes, stated)
    outputs = [*dict.fromkeys(stated.values())] if stated else []

    def alike(other: Data, part: str = "test") -> Any:
        _check_alike(other, data)
        return _renumbered(getattr(other, part), other.classes, numbers)

    def interpret(logits: Tensor, y: Tensor) -> Tensor:
        """Until the outputs are known, each way of feeding gets those that suit it best."""
        own = outputs or [(i,) for i in pairing.implied(logits, y, len(names))]
        return Matching(own).logits(logits)

    train, test = alike(data, "train"), alike(all_for_testing(data))
    own = replace(data, train=train, test=test, classes=names)
    subject = Subject(model, own, Way(likely[0]), is_masked=is_masked, **sizes)
    trial = Trial(subject, interpret, input_scale)
    tied = [Way(likely[0])] if prepare or data.vocabulary else trial.best(likely, others)
    subject, how = replace(subject, feed=tied[0]), ""
    if classes and not stated:
        order, how = pairing.checked(subject, labels, insist=not is_given)
        outputs += [(i,) for i in order]
    is_searched = input_scale == "auto" and not (prepare or tokenizer)
    if is_searched or (labels and classes and not stated):
        trial.require_skill(tied[0])

    notes = _feeding_notes(subject, tied, trial.spread(tied), is_searched)
    if classes:
        model.register_forward_hook(Matching(outputs))
        notes += _pairing_notes(naming.described(names, outputs, labels), how)
    elif tied[0].targets != RAW:
        model.register_forward_hook(Rescale(tied[0].targets, RAW).of_output)
        notes.append("Its outputs are read as standardised targets.")
    if not data.has_test_split:
        notes.append("The data has no test split, so all of it is taken for one.")
    if isinstance(reader := tied[0].reader, readers.Columns) and own.columns:
        own = replace(own, columns=[own.columns[i] for i in reader.order])
    return replace(subject, data=own, notes=notes), alike


def all_for_testing(data: Data) -> Data:
    """Where the source has no test split, all its examples are one."""
    if data.has_test_split:
        return data
    train, test = data.train, data.test
    y = torch.cat([train.y, test.y])
    if isinstance(train, ImageStream):
        whole: Any = replace(train, paths=np.concatenate([train.paths, test.paths]), y=y)
    else:
        whole = Split(torch.cat([train.x, test.x]), y)
    return replace(data, test=whole, has_test_split=True)


def _readers(
    model: nn.Module, data: Data, prepare: Any, image_size: int | str | None, layout: str
) -> tuple[list[Reader], list[Reader]]:
    """Those that the model takes. One that takes only flat examples is hooked to flatten them."""
    if prepare and len(data.shape) != 3:
        raise ValueError(f"The model takes images, and {data.name} has none. Give some.")
    if prepare:
        return [readers.Preprocessed(prepare=prepare)], []
    if data.vocabulary:
        return [AsGiven("the texts")], []

    @cache
    def takes(shape: tuple[int, ...]) -> bool:
        try:
            return probing.run(borrowed, torch.zeros(2, *shape, device="cpu")).ndim <= 2
        except Exception:  # Libraries refuse a size in many ways.
            return False

    for is_flat in (False, True):
        takes.cache_clear()
        hook = model.register_forward_pre_hook(Feed(flat=is_flat), with_kwargs=True)
        with probing.borrowed(model) as borrowed:
            if image_size is None and takes(data.shape):
                return [AsGiven()], []
            if image_size and (found := readers.candidates(data, takes, image_size, layout))[0]:
                return found
        hook.remove()
    return [AsGiven()], []  # Its own error says most.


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


def _check_alike(other: Data, data: Data) -> None:
    same = (other.columns, other.targets, other.vocabulary, other.padding) == (
        (data.columns, data.targets, data.vocabulary, data.padding)
    )
    if not same or (other.shape != data.shape and not data.vocabulary):
        raise ValueError(f"{other.name} is not of the form of {data.name}. Load it `like` that.")
    if strangers := {*other.classes} - {*data.classes}:
        raise ValueError(f"{other.name} has the class {min(strangers)!r}, and {data.name} has not.")


def _renumbered(split: Any, classes: list[str], numbers: Mapping[str, int]) -> Any:
    """Without the examples of classes that have no number."""
    if not classes or (split.y == probing.UNSCORED).all():
        return split
    y = split.y.new_tensor([numbers.get(name, -1) for name in classes])[split.y]
    split = replace(split, y=y)
    return split if (y >= 0).all() else split[(y >= 0).nonzero()[:, 0].tolist()]


def _feeding_notes(
    subject: Subject, tied: list[Way], spread: float, is_searched: bool
) -> list[str]:
    way, data = tied[0], subject.data
    if data.vocabulary:
        return [f"It was fed up to {data.shape[0]:,} tokens of each text."]
    if isinstance(way.reader, readers.Preprocessed):
        rows, columns = way(data.train[[0]]).shape[2:]
        return [f"It was fed {rows} × {columns} images from its own preprocessing."]
    if not is_searched and not way.reader.options:
        return [f"It was fed {way.words}."]
    notes = [f"It was fed {way.words}, which fits its training examples best ({way.options})."]
    if spread:
        notes.append(f"Other ways fit as well, and move the score by at most {spread:.3f}.")
    return notes


def _pairing_notes(pairs: str, how: str) -> list[str]:
    if how == pairing.IMPLIED:
        return [f"Its outputs are the classes {how} (label_map '{pairs}')."]
    if how:
        return [f"Its outputs are the classes {how}."]
    return [f"The classes are its labels {pairs}."] if pairs else []
