"""Load a trained model, and settle how it is fed and what its outputs mean for this data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from analysis import models, probing
from analysis.data import Data, Split, images
from analysis.data.images import ImageStream
from analysis.files import SHIPPED
from analysis.inspection import feeding, pairing
from analysis.inspection.feeding import Reader, Trial, Way
from analysis.inspection.pairing import Labels, Matching
from analysis.inspection.subject import Examples, Subject
from analysis.models import factories, published, weights
from analysis.models.building import Logits, n_tokens, resize_head
from analysis.models.normalisation import RAW, Rescale, Scale
from analysis.runtime import random_state_kept
from analysis.tracking.readings import frozen_copy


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
    tokenizer: Callable[[str], Mapping[str, list[int]]] | None = None,
    input_scale: Scale = "auto",
    image_size: int | str | None = "auto",
    layout: str = "auto",
    **settings: Any,
) -> tuple[Subject, Callable[[Data], Examples]]:
    """The subject, and a function that gives other data's test split with the same class numbers.

    `labels`, `prepare` and `tokenizer` are what the model's library states. Whatever is "auto" is
    found on training examples. An `image_size` of None takes the examples in their own shape.
    The `settings` are the subject's `seed`, `n_points` and `n_test`.
    """
    if data.train.y.ndim > 1 and not data.targets:
        raise ValueError(f"{data.name} has several labels. Name one.")
    if tokenizer and not data.vocabulary:
        raise ValueError(f"The model takes texts, and {data.name} has none, or more. Check `drop`.")
    if prepare and len(data.shape) != 3:
        raise ValueError(f"The model takes images, and {data.name} has none. Give some.")
    if prepare and (input_scale != "auto" or layout != "auto" or isinstance(image_size, int)):
        raise ValueError("This model preprocesses images itself. Leave out how it is to be fed.")
    model, is_given = frozen_copy(probing.unwrap(model)).requires_grad_().eval(), image_size is None
    likely, others = [Reader()], list[Reader]()
    if prepare:
        likely = [Reader(partial(feeding.preprocessed, prepare))]
    elif data.vocabulary:
        settings["is_masked"] = _hook_texts(model, data, tokenizer, is_given)
    else:
        likely, others = feeding.readers(model, data, image_size, layout)
    first = likely[0].read(data.train[[0, -1]])
    n_outputs = _hook_outputs(model, first, data)

    classes = pairing.kept(data.classes, label_map)
    stated = pairing.stated(classes, labels, n_outputs, label_map) if classes else None
    names, numbers = pairing.merged(classes, stated)
    outputs = [*dict.fromkeys(stated.values())] if stated else []

    def alike(other: Data) -> Examples:
        _check_alike(other, data)
        return _renumbered(other.test, other.classes, numbers)

    def interpret(logits: Tensor, y: Tensor) -> Tensor:
        """Until the outputs are known, each way of feeding gets those that suit it best."""
        own = outputs or [(i,) for i in pairing.implied(logits, y, len(names))]
        return Matching(own).logits(logits)

    train = _renumbered(data.train, data.classes, numbers)
    own = replace(data, train=train, test=alike(all_for_testing(data)), classes=names)
    subject = Subject(model, own, Way(likely[0]), **settings)
    trial = Trial(subject, interpret, input_scale)
    tied = [Way(likely[0])] if prepare or data.vocabulary else trial.best(likely, others)
    way, how = tied[0], ""
    if classes and not stated:
        order, how = pairing.checked(replace(subject, feed=way), labels, insist=not is_given)
        outputs += [(i,) for i in order]
    is_searched = input_scale == "auto" and not (prepare or tokenizer)
    if is_searched or (labels and how):
        trial.require_skill(way)

    if prepare:
        fed = f"{first.shape[2]} × {first.shape[3]} images from its own preprocessing"
    elif data.vocabulary:
        fed = f"up to {data.shape[0]:,} tokens of each text"
    elif is_searched or way.reader.options:
        fed = f"{way.words}, which fits its training examples best ({way.options})"
    else:
        fed = way.words
    notes = [f"It was fed {fed}."]
    if spread := trial.spread(tied):
        notes.append(f"Other ways fit as well, and move the score by at most {spread:.3f}.")
    if how:
        notes.append(f"Its outputs are the classes {how}.")
    elif pairs := pairing.described(names, outputs, labels):
        notes.append(f"The classes are its labels {pairs}.")
    if classes:
        model.register_forward_hook(Matching(outputs))
    elif way.targets != RAW:
        model.register_forward_hook(Rescale(way.targets, RAW).of_output)
        notes.append("Its outputs are read as standardised targets.")
    if not data.has_test_split:
        notes.append("The data has no test split, so all of it is taken for one.")
    if data.columns:
        order = feeding.column_order(data, way.reader.layout)
        own = replace(own, columns=[data.columns[i] for i in order])
    return replace(subject, data=own, feed=way, notes=notes), alike


def all_for_testing(data: Data) -> Data:
    """Where the source has no test split, all its examples are one."""
    if data.has_test_split:
        return data
    train, test = data.train, data.test
    y = torch.cat([train.y, test.y])
    if isinstance(train, ImageStream):
        whole: Examples = replace(train, paths=np.concatenate([train.paths, test.paths]), y=y)
    else:
        whole = Split(torch.cat([train.x, test.x]), y)
    return replace(data, test=whole, has_test_split=True)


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
    vocabulary, padding = len(data.vocabulary or []) or None, data.padding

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


@dataclass(frozen=True)
class _Masking:
    """A forward pre-hook that gives a model of texts its mask, own padding and token types."""

    padding: int
    filler: int
    types: dict[int, int]  # In a single text, only special tokens can have a type other than 0.

    def __call__(
        self, model: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        is_real = args[0] != self.padding
        tokens = args[0].where(is_real, self.filler)
        added: dict[str, Any] = {"attention_mask": is_real.long()}
        if self.types:
            added["token_type_ids"] = sum(kind * (tokens == t) for t, kind in self.types.items())
        return (tokens, *args[1:]), added | kwargs


def _hook_texts(model: nn.Module, data: Data, tokenizer: Any, is_given: bool) -> bool:
    """Returns whether the model takes a mask. Tokens that are not `is_given` must be its own."""
    config, rows = getattr(model, "config", None), n_tokens(model)
    are_our_words = (vocabulary := data.vocabulary or [])[:2] == ["<padding>", "<unknown>"]
    if are_our_words and not is_given and rows and rows != len(vocabulary):
        raise ValueError(
            f"The model knows {rows:,} tokens, and the words of {data.name} make "
            f"{len(vocabulary):,}. Give its tokenizer, or the text_length that it was trained with."
        )
    vars(model)["padding_token"] = data.padding
    if "attention_mask" not in probing.arguments(model):
        return False
    if (filler := getattr(config, "pad_token_id", None)) is None:
        filler = _ending_no_text(data) if 0 < rows <= data.padding else data.padding
        if config is not None:
            config.pad_token_id = filler  # A decoder finds the end of a text by it.
    encoded = tokenizer("a") if tokenizer else {}
    pairs = zip(encoded.get("input_ids", []), encoded.get("token_type_ids", []), strict=False)
    types = {token: kind for token, kind in pairs if kind}
    model.register_forward_pre_hook(_Masking(data.padding, filler, types), with_kwargs=True)
    return True


def _ending_no_text(data: Data) -> int:
    ends = set()
    for x in (data.train.x, data.test.x):
        last = (x != data.padding).cumsum(1).argmax(1, keepdim=True)
        ends |= {*x.gather(1, last).flatten().tolist()}
    return next(token for token in count() if token not in ends)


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
    terms = attrgetter("columns", "targets", "vocabulary", "padding")
    if terms(other) != terms(data) or (other.shape != data.shape and not data.vocabulary):
        raise ValueError(f"{other.name} is not of the form of {data.name}. Load it `like` that.")
    if strangers := {*other.classes} - {*data.classes}:
        raise ValueError(f"{other.name} has the class {min(strangers)!r}, and {data.name} has not.")


def _renumbered(split: Examples, classes: list[str], numbers: Mapping[str, int]) -> Examples:
    """Without the examples of classes that have no number."""
    if not classes or (split.y == probing.UNSCORED).all():
        return split
    y = split.y.new_tensor([numbers.get(name, -1) for name in classes])[split.y]
    split = replace(split, y=y)
    return split if (y >= 0).all() else split[(y >= 0).nonzero()[:, 0].tolist()]
