"""A trained model by name or from a factory, with the last layer that it was trained with."""

from pathlib import Path
from typing import Any

from torch import nn

from analysis import models
from analysis.data import Data
from analysis.files import SHIPPED
from analysis.models import adapting, published, weights
from analysis.tracking.copying import frozen_copy


def trained(
    name: str, data: Data, path: str | None, device: str
) -> tuple[nn.Module, dict[str, Any]]:
    """The model, with the weights at `path` if given, and what `prepared` needs to know of it."""
    if (own := published.find(name, path)) is None:
        return _from_factory(name, data, path).to(device), {}
    if bool(own.tokenizer) != bool(data.vocabulary):
        kind = "texts" if own.tokenizer else "images"
        raise ValueError(f"{name} takes {kind}, and {data.name} has none, or more. Check `drop`.")
    model = frozen_copy(own.model)
    if path:
        models.load_weights(model, path)
    return model.to(device), {"labels": own.labels, "prepare": own.prepare}


def _from_factory(name: str, data: Data, path: str | None) -> nn.Module:
    """Without a `path`, the factory must load its weights itself."""
    if name == published.EXAMPLE:
        name, path = "cnn", path or str(SHIPPED / "data" / "example.safetensors")
    vocabulary = len(data.vocabulary or []) or None

    def build(outputs: int) -> nn.Module:
        if models.is_own(name):  # It may set a seed, which `models.build` would refuse.
            return adapting.recipe(name, data.shape, (outputs,), vocabulary, data.padding)().cpu()
        return models.build(
            name, data.shape, outputs, vocabulary=vocabulary, padding=data.padding, device="cpu"
        )

    model = build(data.outputs)
    if path is None:
        sizes = data.shape, (data.outputs,), vocabulary, data.padding
        if not (models.is_own(name) and (recipe := adapting.recipe(name, *sizes)).is_pretrained):
            raise ValueError(f"{name} has no trained weights. Give a file of them as `weights`.")
        own = recipe.make().get_submodule(recipe.head) if recipe.head else None
        size = getattr(own, "out_features", 1)
        return model if size in (1, data.outputs) else build(size)
    if unlike := models.load_weights(model, path, resized=model.state_dict()):
        saved = weights.state_at(Path(path).expanduser())
        model = build(next(len(t) for key, t in saved.items() if key.endswith(unlike[-1])))
        models.load_weights(model, path)
    return model
