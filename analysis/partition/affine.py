"""A model's affine first and last layers, whose work can mostly be spared."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from analysis import probing
from analysis.probing import torch_internals

_AFFINE = {nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.AvgPool2d, nn.AdaptiveAvgPool2d}
_AFFINE |= {nn.Flatten, nn.Unflatten, nn.Identity}
_ACTIVATIONS = {nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU}

Stage = Callable[[Tensor], Tensor]


class Shortcut:
    """Runs a model on points + steps, passing the two through its affine start separately."""

    def __init__(self, model: nn.Module, sample: Tensor, steps: Tensor) -> None:
        self.start, self.rest = split_affine(model)
        # Scaled to 1 and back, so that a small step is not lost in the rounding of the bias.
        scale = steps.abs().max().clamp_min(torch.finfo(steps.dtype).tiny)
        moves, self.layout = scale * linear_part(self.start, steps / scale), torch.contiguous_format
        with suppress(RuntimeError):  # Only images have this layout, and `view` may not take it.
            faster = torch.channels_last  # For convolutions and pools.
            self.rest(self.start(sample[[0, -1]]).clone(memory_format=faster))
            self.layout = faster
        self.moves = moves.contiguous(memory_format=self.layout)
        self.reach = torch.stack([moves.amin(0), moves.amax(0)]).contiguous(
            memory_format=self.layout
        )
        children = torch_internals.children(model).items() if _is_plain_sequence(model) else []
        name, layer = next(
            ((n, m) for n, m in children if m is not None and not _is_affine(m)), ("", model)
        )
        # The activation, if there is one, that receives the start's output as it is.
        self.opening = name if type(layer) in _ACTIVATIONS and not _is_altered(layer) else None

    def run(self, points: Tensor) -> None:
        self.centres = self.start(points).contiguous(memory_format=self.layout)[:, None]
        self.rest((self.centres + self.moves).flatten(0, 1))

    def opening_range(self) -> tuple[Tensor, Tensor]:
        """The lowest and highest input to `opening` around each point now running."""
        low, high = (self.centres + self.reach).flatten(2).unbind(1)
        return low, high


def split_affine(model: nn.Module) -> tuple[Stage, Stage]:
    """The model as (affine start, rest). Only a plain Sequential has a start that is not empty."""
    if not _is_plain_sequence(model):
        return lambda x: x, lambda x: probing.main_tensor(model(x))
    layers = list(model)
    stop = next((i for i, layer in enumerate(layers) if not _is_affine(layer)), len(layers))
    return partial(_through, layers[:stop]), partial(_through, layers[stop:])


def ends_affine(model: nn.Module, name: str) -> bool:
    """Whether the model is a plain Sequential with only affine layers after the named one."""
    names = list(torch_internals.children(model))
    if not (_is_plain_sequence(model) and name in names):
        return False
    return all(map(_is_affine, list(model)[names.index(name) + 1 :]))


def linear_part(start: Stage, vectors: Tensor) -> Tensor:
    """How far the output of an affine map moves when its input moves by each vector."""
    return start(vectors) - start(torch.zeros_like(vectors[:1]))


def _is_plain_sequence(model: nn.Module) -> TypeGuard[nn.Sequential]:
    return type(model).forward is nn.Sequential.forward and not _is_altered(model)


def _is_affine(layer: nn.Module) -> bool:
    return type(layer) in _AFFINE and not _is_altered(layer)


def _is_altered(module: nn.Module) -> bool:
    return torch_internals.has_hooks(module) or "forward" in vars(module)


def _through(layers: list[nn.Module], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return probing.main_tensor(x)
