"""Build a model by any of its names, and fit one of your own to the data."""

import math
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analysis import checks, probing
from analysis.cache import watching
from analysis.models import factories, zoo
from analysis.models.factories import Factory, is_own
from analysis.models.normalisation import stated_normalisation
from analysis.models.weights import SeedWatch, load_weights, share_weights, untrained
from analysis.models.zoo import Shape
from analysis.probing.padding import padding_token, special_tokens
from analysis.runtime import CPU, derive_seed, random_state_kept, resolve_device, seeded

_SIDES = (32, 64, 224, 299)  # Tried in turn for a model that fails on small images.


def build(
    name: str,
    input_shape: Shape,
    outputs: int | Shape,
    *,
    weights: str | os.PathLike[str] | None = None,
    untrained: bool = False,
    vocabulary: int | None = None,
    padding: int | None = None,
    device: str | torch.device = "auto",
    **design: Any,
) -> Any:
    """A new model for examples of this shape; see docs/your-model.md for the forms of `name`.

    `outputs` is a number of classes, or a shape such as (classes, factors). For texts, `vocabulary`
    is the number of tokens, and `padding` is by default the model's own token for it, or 0.
    A last layer that `weights` has in another size stays fresh.
    `untrained` draws new weights even where the factory loads pretrained ones.

    Zoo models take a `design`, where None is the architecture's own: `width` and `depth` of the
    dense hidden layers; `normalised`, for batch norm or a transformer's layer norm; `activation`;
    `pooling`; and `init`, "default" for PyTorch's own or "he" for He-normal weights.
    """
    head = None
    if is_own(name):
        sizes = checks.shape("input_shape", input_shape), checks.shape("outputs", outputs)
        make = recipe(name, *sizes, vocabulary, padding)
        if given := [option for option, value in design.items() if value is not None]:
            raise ValueError(f"{given[0]} applies to zoo models only. Set it in {name} itself.")
        if make.sets_seed and weights is None:
            raise ValueError(
                f"{name} sets a seed of its own, so repeats and the members of an ensemble would "
                "all start as one network. Take the seed out of it, and set it before the call."
            )
        model, head = make(is_untrained=untrained), make.head
    elif vocabulary:
        model = zoo.for_tokens(name, vocabulary, padding or 0, outputs, **design)
    else:
        model = zoo.assemble(name, input_shape, outputs, **design)
    if weights is not None and not untrained:
        last = [head] if head else [*_linear_layers(model)][-1:]
        resized = [f"{layer}.{part}" for layer in last for part in ("weight", "bias")]
        try:
            load_weights(model, weights, resized=resized)
        except ValueError as error:
            if name != "resnet18":
                raise
            hint = "For torchvision's, the name is torchvision:resnet18."
            raise ValueError(f"{error} {hint}") from None
    if isinstance(outputs, Sequence) and len(outputs) > 1:
        vars(model)["has_factors"] = True
    # Drawn on the CPU, so that a seed gives the same weights on every device.
    target = resolve_device(device)
    is_there = target.type == "cpu" and not is_own(name)
    return model if is_there or any(p.is_meta for p in model.parameters()) else model.to(target)


def check(name: str, input_shape: Shape, vocabulary: int | None = None) -> object:
    """Refuse a model that cannot take these examples. Returns its architecture or recipe."""
    if is_own(name):
        return recipe(name, tuple(input_shape), (2,), vocabulary)
    return zoo.check(name, input_shape, vocabulary)


def recipe(
    name: str,
    shape: tuple[int, ...],
    outputs: tuple[int, ...],
    vocabulary: int | None = None,
    padding: int | None = None,
) -> "Recipe":
    return _kept_recipe(factories.find(name), name, shape, outputs, vocabulary, padding)


def n_tokens(model: nn.Module) -> int:
    """How many its first embedding knows, or 0 if it has none."""
    layer = probing.first_embedding(model)
    return len(model.get_parameter(f"{layer}.weight")) if layer else 0


def resize_head(model: nn.Module, layer: str, outputs: int) -> None:
    """Replace this layer by a new one, if it is linear and has another number of outputs."""
    old = model.get_submodule(layer)
    if isinstance(old, nn.Linear) and old.out_features != outputs:
        new = nn.Linear(old.in_features, outputs, old.bias is not None, device=CPU)
        model.set_submodule(layer, new.to(old.weight))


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
        if self.rgb:
            x = x.repeat(1, 3 // x.shape[1], 1, 1)
        if self.padding is not None:
            kwargs = {"attention_mask": (x != self.padding).long()} | kwargs
        return (x.flatten(1) if self.flat else x, *others), kwargs


@dataclass(frozen=True)
class Logits:
    """A forward hook that gives the output as one tensor of the wanted shape.

    `task` is that of a model that gives probabilities, or one logit for two classes.
    """

    shape: tuple[int, ...]
    task: probing.Task | None = None

    def __call__(self, model: nn.Module, args: object, output: object) -> Tensor:
        scores = probing.main_tensor(output)
        scores = scores if self.task is None else self.task.logits(scores)
        return (scores[:, None] if scores.ndim == 1 else scores).unflatten(1, self.shape)


class Recipe:
    """How a factory's model is fitted to some data, found by trial. Call it for a new model.

    No layer is renamed. `notes` says in words what is changed.
    """

    def __init__(
        self,
        factory: Factory,
        name: str,
        shape: tuple[int, ...],
        outputs: tuple[int, ...],
        vocabulary: int | None,
        padding: int | None,
    ) -> None:
        self.outputs, size = outputs, math.prod(outputs)
        self.sets_seed = self.is_pretrained = False
        self._make = factories.for_data(factory, name, shape, size, vocabulary, padding or 0)
        self._example = torch.full((2, *shape), vocabulary - 1 if vocabulary else 0.5, device=CPU)
        self._padding: int | None = None
        seed = derive_seed(0, "recipe")
        with seeded(seed), CPU:
            with SeedWatch() as watch:
                model = factories.called(self._make, name)
            is_reseeded, upcoming = torch.initial_seed() != seed, _next_draws()
            feeds = [self._token_feed(model, padding)] if vocabulary else _feeds(model, shape)
            self._fit(model, name, feeds)
            try:
                with seeded(seed + 1):
                    other = self()
                    is_reseeded |= bool(upcoming & _next_draws())
                fits = self._tried(other).shape[1:] == outputs
            except RuntimeError:
                fits = False
        if not fits:
            raise ValueError(
                f"{name} must give {size} outputs here, and does not end in a linear layer that "
                "could be resized. Let its factory take the argument num_classes."
            )
        if {*map(id, model.parameters())} & {*map(id, other.parameters())}:
            raise ValueError(
                f"{name} returns the same layers at each call, so training one model would change "
                "the next. Build them inside it."
            )
        self.is_pretrained = share_weights(model, other)
        self.sets_seed = is_reseeded or (self.is_pretrained and watch.has_own_seed)
        if self.is_pretrained:
            self.notes.append("each call gives the same weights, so all repeats start from those")
        stated = stated_normalisation(model) if len(shape) == 3 else None
        self.normalisation = stated and stated.for_channels(3 if self.feed.rgb else shape[0])

    def __call__(self, *, is_untrained: bool = False) -> nn.Module:
        with random_state_kept() if self.sets_seed else nullcontext():
            model = probing.unwrap(self._make())
        if isinstance(model, nn.Linear):  # So that it has a name, and can be replaced.
            model = nn.Sequential(model)
        if self.feed != Feed():
            model.register_forward_pre_hook(self.feed, with_kwargs=True)
        if self.is_pretrained:
            vars(model)["came_pretrained"] = True
        if self._padding is not None:
            _state_padding(model, self._padding)
        if _is_lazy(model):
            self._tried(model)
        if self.head and self._is_resized:
            resize_head(model, self.head, math.prod(self.outputs))
        if self._logits:
            model.register_forward_hook(self._logits)
        return untrained(model) if is_untrained else model

    def _token_feed(self, model: nn.Module, padding: int | None) -> Feed:
        """With the data's padding, or else the model's. The example ends as BART needs."""
        self._padding = (padding_token(model) or 0) if padding is None else padding
        _state_padding(model, self._padding)
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            self._example[:, -1] = special_tokens(model, "eos_token_id")[0]
        takes_mask = "attention_mask" in probing.arguments(model)
        return Feed(padding=self._padding if takes_mask else None)

    def _fit(self, model: nn.Module, name: str, feeds: Iterable[Feed]) -> None:
        """Take the first feed that gives (example, class) scores, and the layer that made them."""
        problems = []
        for feed in feeds:
            try:
                with model.register_forward_pre_hook(feed, with_kwargs=True):
                    output = self._tried(model)
                    scores = probing.main_tensor(output)
                    if scores.ndim <= 2 and len(scores) == 2:
                        in_training = self._tried(model, training=True)  # With auxiliary heads.
                        task = probing.infer_task(model, self._example, scores, None)
                        self.feed, self.head = feed, _head(model, self._example)
                        break
                problems.append(f"two examples give an output of shape {tuple(scores.shape)}")
            except Exception as error:  # Libraries refuse a size in many ways.
                problems.append(f"{type(error).__name__}: {error}")
        else:
            kind = "floats" if self._padding is None else "tokens"
            raise ValueError(
                f"{name} gives no (example, class) scores for {kind} of shape "
                f"{tuple(self._example.shape[1:])}: {problems[0]}. Change image_size or "
                "text_length, or let its factory take input_shape or vocab_size."
            )
        size = scores[0].numel()
        is_one_logit = size == 1 and self.outputs == (2,)
        is_converted = is_one_logit or (task.probabilities and size > 1)
        self._is_resized = size != math.prod(self.outputs) and not is_one_logit
        is_tensor = isinstance(output, Tensor) and isinstance(in_training, Tensor)
        is_plain = is_tensor and scores.ndim == 2 and len(self.outputs) == 1 and not is_converted
        self._logits = None if is_plain else Logits(self.outputs, task if is_converted else None)
        notes = {
            "examples are flattened": feed.flat,
            "grey is repeated as RGB": feed.rgb,
            f"images are enlarged to {feed.size}": feed.size,
            f"its last layer of {size} outputs is replaced by a new one": self._is_resized,
            "its output is turned into a logit for each class": is_converted,
            "only its main output is trained": len(probing.tensors_in(in_training)) > 1,
        }
        self.notes: list[str] = [note for note, applies in notes.items() if applies]

    @watching.noted()
    def _tried(self, model: nn.Module, *, training: bool = False) -> Any:
        with torch.no_grad() if _is_lazy(model) else probing.borrowed(model, training=training):
            return model(probing.placed(self._example, model))


_kept_recipe = cache(Recipe)


def _next_draws() -> set[float]:
    """Of Python's and NumPy's global generators."""
    return {random.random(), np.random.random() + 1}  # noqa: NPY002


def _linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """A model that is one such layer will be put into a Sequential, as "0"."""
    return {name or "0": m for name, m in model.named_modules() if isinstance(m, nn.Linear)}


def _head(model: nn.Module, example: Tensor) -> str | None:
    """The linear layer that made the main output."""
    with probing.borrowed(model):
        weight = probing.traced(model, example)[1].weight
        for name, layer in reversed(_linear_layers(model).items()):
            if weight is not None and torch.equal(layer.weight, weight):
                return name
    return None


def _feeds(model: nn.Module, shape: tuple[int, ...]) -> Iterator[Feed]:
    yield Feed()
    yield Feed(flat=True)
    if len(shape) == 3:
        owners = [model, getattr(model, "config", None), getattr(model, "patch_embed", None)]
        named = [getattr(o, key, None) for o in owners for key in ("image_size", "img_size")]
        sides = [side for side in named if side] or [s for s in _SIDES if s > min(shape[1:])]
        for size in [None, *((s, s) if isinstance(s, int) else tuple(s) for s in sides)]:
            yield Feed(size=size)
            if shape[0] == 1:
                yield Feed(rgb=True, size=size)


def _state_padding(model: nn.Module, padding: int) -> None:
    vars(model)["padding_token"] = padding
    config: Any = getattr(model, "config", None)
    if hasattr(config, "pad_token_id"):
        config.pad_token_id = padding  # GPT-2 and Llama classify by the last token before it.


def _is_lazy(model: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, model.parameters()))
