"""Skip a model's affine first layers when the inputs are combinations of a few vectors."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from analysis import probing

_AFFINE = (nn.Flatten, nn.Unflatten, nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Identity)

Stage = Callable[[Tensor], Tensor]


def split_affine(model: nn.Module) -> tuple[Stage, Stage]:
    """The model as (affine start, rest). Only a plain Sequential has a start that is not empty."""
    plain = type(model).forward is nn.Sequential.forward and not _is_altered(model)
    if not (plain and isinstance(model, nn.Sequential)):
        return lambda x: x, lambda x: probing.main_tensor(model(x))
    layers = list(model)
    stops = (
        i for i, layer in enumerate(layers) if type(layer) not in _AFFINE or _is_altered(layer)
    )
    stop = next(stops, len(layers))
    return partial(_through, layers[:stop]), partial(_through, layers[stop:])


def linear_part(start: Stage, vectors: Tensor) -> Tensor:
    """How far the output of an affine map moves when its input moves by each vector."""
    return start(vectors) - start(torch.zeros_like(vectors[:1]))


def _is_altered(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _through(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return probing.main_tensor(x)
