"""A trained model by name or from a factory, with the last layer that it was trained with."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from analysis import models
from analysis.data import Data, images
from analysis.data.images import ImageStream
from analysis.files import SHIPPED
from analysis.inspection import readers
from analysis.models import factories, published, weights
from analysis.runtime import random_state_kept
from analysis.tracking.readings import frozen_copy


def trained(
    name: str, data: Data, path: str | None, device: str, image_size: int | str = "auto"
) -> tuple[nn.Module, dict[str, Any]]:
    """The model, with the weights at `path` if given, and what `prepared` needs to know of it."""
    if (own := published.find(name, path)) is None:
        with random_state_kept():
            return _from_factory(name, data, path, image_size).to(device), {}
    model = frozen_copy(own.model)
    if path:
        models.load_weights(model, path)
    return model.to(device), stated(own, data)


def stated(own: published.Published, data: Data) -> dict[str, Any]:
    if own.tokenizer and not data.vocabulary:
        raise ValueError(f"The model takes texts, and {data.name} has none, or more. Check `drop`.")
    return {"labels": own.labels, "prepare": own.prepare, "tokenizer": own.tokenizer}


def _from_factory(name: str, data: Data, path: str | None, image_size: int | str) -> nn.Module:
    """Built for the first shape of examples that its weights fit."""
    if name == published.EXAMPLE:
        name, path = "cnn", path or str(SHIPPED / "data" / "example.safetensors")
    errors = []
    for shape in _shapes(data, image_size):
        make = partial(_built, name, data, shape)
        try:
            return _with_weights(make, data.outputs, path) if path else _as_built(name, data, shape)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _shapes(data: Data, image_size: int | str) -> list[tuple[int, ...]]:
    if len(data.shape) != 3:
        return [data.shape]
    sizes = [readers.own_size(data) if image_size == "auto" else (int(image_size),) * 2]
    if isinstance(data.train, ImageStream) and image_size == "auto":
        sizes += [images.auto_size(data.train.paths)[::-1], (224, 224)]
    shapes = ((c, *size) for size in sizes if size for c in readers.channel_counts(data))
    return [*dict.fromkeys(shapes)]


def _built(name: str, data: Data, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Not fitted to the data, as `models.build` would: how it is fed is still to be found."""
    vocabulary = len(data.vocabulary or []) or None
    if not models.is_own(name):
        words: Any = {"vocabulary": vocabulary, "padding": data.padding}
        return models.build(name, shape, outputs, **words, device="cpu")
    make = factories.for_data(factories.find(name), name, shape, outputs, vocabulary, data.padding)
    model = factories.called(make, name)
    return nn.Sequential(model) if isinstance(model, nn.Linear) else model


def _as_built(name: str, data: Data, shape: tuple[int, ...]) -> nn.Module:
    """The factory must train the model, or load its weights, which then are the same each time."""
    steps = []
    with register_optimizer_step_post_hook(lambda *_: steps.append(True)):
        model = _built(name, data, shape, data.outputs)
    if not (steps or weights.share_weights(model, _built(name, data, shape, data.outputs))):
        raise ValueError(f"{name} has no trained weights. Give a file of them as `weights`.")
    return model


def _with_weights(make: Callable[[int], nn.Module], outputs: int, path: str) -> nn.Module:
    model = make(outputs)
    if not (unlike := models.load_weights(model, path, resized=model.state_dict())):
        return model
    saved = weights.state_at(Path(path).expanduser())
    model = make(outputs := next(len(t) for key, t in saved.items() if key.endswith(unlike[-1])))
    head = model.get_submodule(layer := unlike[-1].rpartition(".")[0])
    if isinstance(head, nn.Linear) and head.out_features != outputs:
        has_bias = head.bias is not None
        model.set_submodule(layer, nn.Linear(head.in_features, outputs, has_bias, device="cpu"))
    models.load_weights(model, path)
    return model
