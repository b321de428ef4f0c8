"""Fit your own model to a dataset's inputs and classes, without renaming any of its layers."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing
from analysis.models import factories
from analysis.models.factories import Factory
from analysis.runtime import CPU, random_state_kept

_SIDES = (32, 64, 224)  # Tried in turn for a model that fails on small images and names no size.


@dataclass(frozen=True)
class Feed:
    """A forward pre-hook that reshapes a batch for the model. Each change is linear."""

    flat: bool = False
    rgb: bool = False
    size: tuple[int, ...] | None = None
    padding: int | None = None  # The token to mask, for a model that takes an attention_mask.

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, *others = args
        if self.size:
            x = nn.functional.interpolate(x, self.size, mode="bilinear")
        x = x.repeat(1, 3, 1, 1) if self.rgb else x.flatten(1) if self.flat else x
        mask = {} if self.padding is None else {"attention_mask": (x != self.padding).long()}
        return (x, *others), mask | kwargs


@dataclass(frozen=True)
class Logits:
    """A forward hook that gives the output as one tensor of the wanted shape."""

    shape: tuple[int, ...]

    def __call__(self, model: nn.Module, args: Any, output: Any) -> Tensor:
        return probing.main_tensor(output).unflatten(1, self.shape)


@dataclass(frozen=True)
class Recipe:
    """Builds the adapted model. `notes` says in words what was changed."""

    make: Factory
    example: Tensor
    outputs: tuple[int, ...]
    feed: Feed = field(default_factory=Feed)
    head: str | None = None
    is_plain: bool = True  # Whether its output is a tensor as it is.
    notes: tuple[str, ...] = ()

    def __call__(self) -> nn.Module:
        model = probing.unwrap(self.make())
        if isinstance(model, nn.Linear):  # So that it has a name, and can be replaced.
            model = nn.Sequential(model)
        if self.feed != Feed():
            model.register_forward_pre_hook(self.feed, with_kwargs=True)
        if not _is_built(model):
            self.tried(model)
        if self.head is not None:
            old: Any = model.get_submodule(self.head)
            if old.out_features != (size := math.prod(self.outputs)):
                new = nn.Linear(old.in_features, size, old.bias is not None, device=CPU)
                model.set_submodule(self.head, new.to(old.weight))
        if not self.is_plain or len(self.outputs) > 1:
            model.register_forward_hook(Logits(self.outputs))
        return model

    def tried(self, model: nn.Module) -> Any:
        with probing.borrowed(model) if _is_built(model) else torch.no_grad():
            return model(probing.placed(self.example, model))


def recipe(
    name: str,
    shape: tuple[int, ...],
    outputs: tuple[int, ...],
    vocabulary: int | None = None,
    padding: int = 0,
) -> Recipe:
    return _recipe(factories.find(name), name, shape, outputs, vocabulary, padding)


@cache
def _recipe(
    factory: Factory,
    name: str,
    shape: tuple[int, ...],
    outputs: tuple[int, ...],
    vocabulary: int | None,
    padding: int,
) -> Recipe:
    offered = {"outputs": math.prod(outputs), "shape": shape, "inputs": math.prod(shape)}
    offered |= {"channels": shape[0], "side": shape[-1]} if len(shape) == 3 else {}
    offered |= {"vocabulary": vocabulary, "padding": padding} if vocabulary else {}
    example = torch.full((2, *shape), vocabulary - 1 if vocabulary else 0.5, device=CPU)
    found = Recipe(factories.with_arguments(factory, name, offered), example, outputs)
    with random_state_kept(), CPU:
        try:
            model = found.make()
        except Exception as error:
            raise ValueError(f"Calling {name} fails with {error!r}. Fix that.") from error
        if not isinstance(model, nn.Module):
            raise ValueError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
        probing.refuse_opaque(model := probing.unwrap(model))
        feeds = _token_feeds(model, padding) if vocabulary else _feeds(model, shape)
        found = _fitted(found, model, name, feeds)
        try:
            fits = found.tried(found()).shape[1:] == outputs
        except RuntimeError:
            fits = False
        if not fits:
            raise ValueError(
                f"{name} must give {math.prod(outputs)} outputs here, and does not end in a linear "
                "layer that could be resized. Let its factory take the argument num_classes."
            )
    return replace(found, notes=found.notes + _vocabulary_notes(model, vocabulary))


def _fitted(found: Recipe, model: nn.Module, name: str, feeds: Iterator[Feed]) -> Recipe:
    """With the first feed that gives (example, class) scores, and the last linear layer."""
    linear = [label for label, module in model.named_modules() if isinstance(module, nn.Linear)]
    called: list[str] = []
    problems = []
    for feed in feeds:
        try:
            with (
                model.register_forward_pre_hook(feed, with_kwargs=True),
                probing.watching_layers(model, linear, lambda label, _: called.append(label)),
            ):
                output = found.tried(model)
            scores = probing.main_tensor(output)
            if scores.ndim == 2 and len(scores) == 2:
                break
            problems.append(f"two examples give an output of shape {tuple(scores.shape)}")
        except Exception as error:  # Libraries refuse a size in many ways.
            problems.append(f"{type(error).__name__}: {error}")
    else:
        kind = "floats" if found.example.is_floating_point() else "tokens"
        raise ValueError(
            f"{name} gives no (example, class) scores for {kind} of shape "
            f"{tuple(found.example.shape[1:])}: {problems[0]}. Change image_size or text_length, "
            "or let its factory take input_shape or vocab_size."
        )
    notes = {
        "examples are flattened": feed.flat,
        "grey is repeated as RGB": feed.rgb,
        f"images are enlarged to {feed.size}": feed.size,
        f"its last layer of {scores.shape[1]} outputs is replaced by a new one": (
            scores.shape[1] != math.prod(found.outputs)
        ),
    }
    return replace(
        found,
        feed=feed,
        head=called[-1].partition("#")[0] or "0" if called else None,
        is_plain=isinstance(output, Tensor),
        notes=tuple(note for note, applies in notes.items() if applies),
    )


def _feeds(model: nn.Module, shape: tuple[int, ...]) -> Iterator[Feed]:
    yield Feed()
    yield Feed(flat=True)
    if len(shape) == 3:
        owners = [model, getattr(model, "config", None), getattr(model, "patch_embed", None)]
        named = [getattr(o, key, None) for o in owners for key in ("image_size", "img_size")]
        sides = [side for side in named if side] or [s for s in _SIDES if s > min(shape[1:])]
        for size in [None, *((s, s) if isinstance(s, int) else tuple(s) for s in sides)]:
            yield from (Feed(rgb=rgb, size=size) for rgb in sorted({False, shape[0] == 1}))


def _token_feeds(model: nn.Module, padding: int) -> Iterator[Feed]:
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    yield Feed(padding=padding if takes_mask else None)


def _vocabulary_notes(model: nn.Module, vocabulary: int | None) -> tuple[str, ...]:
    name = probing.first_embedding(model)
    rows = len(model.get_parameter(f"{name}.weight")) if name else vocabulary
    note = f"it knows {rows} tokens and the data {vocabulary}, so if it is pretrained, set `tokens`"
    return (note,) if vocabulary and rows != vocabulary else ()


def _is_built(model: nn.Module) -> bool:
    return not any(map(nn.parameter.is_lazy, model.parameters()))
