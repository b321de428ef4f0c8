"""Build a model by any of its names, and fit one of your own to the data."""

import inspect
import math
import os
import random
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analysis import checks, probing
from analysis.cache import watching
from analysis.models import factories, zoo
from analysis.models.factories import Factory, is_own
from analysis.models.normalisation import Normalisation, stated_normalisation
from analysis.models.weights import SeedWatch, load_weights, share_weights
from analysis.models.weights import untrained as without_training
from analysis.models.zoo import Shape
from analysis.probing.padding import padding_token, special_tokens
from analysis.runtime import CPU, derive_seed, random_state_kept, resolve_device, seeded

_SIDES = (32, 64, 224, 299)  # Tried in turn for a model that fails on small images.


@dataclass(frozen=True)
class Feed:
    """A forward pre-hook that reshapes a batch for the model. Each change is linear."""

    flat: bool = False
    rgb: bool = False
    size: tuple[int, ...] | None = None
    padding: int | None = None  # The token to mask, for a model that takes an attention_mask.
    filler: int | None = None  # That model's own padding token.

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x, *others = args
        if self.size:
            x = nn.functional.interpolate(x, self.size, mode="bilinear")
        x = x.repeat(1, 3 // x.shape[1], 1, 1) if self.rgb else x.flatten(1) if self.flat else x
        if self.padding is None:
            return (x, *others), kwargs
        is_real = x != self.padding
        x = x if self.filler is None else x.where(is_real, self.filler)
        return (x, *others), {"attention_mask": is_real.long()} | kwargs


@dataclass(frozen=True)
class Logits:
    """A forward hook that gives the output as one tensor of the wanted shape.

    `task` is that of a model that gives probabilities, or one logit for two classes.
    """

    shape: tuple[int, ...]
    task: probing.Task | None = None

    def __call__(self, model: nn.Module, args: Any, output: Any) -> Tensor:
        scores = probing.main_tensor(output)
        scores = scores if self.task is None else self.task.logits(scores)
        return (scores[:, None] if scores.ndim == 1 else scores).unflatten(1, self.shape)


@dataclass(frozen=True)
class Recipe:
    """Builds the adapted model. `notes` says in words what was changed."""

    make: Factory
    example: Tensor
    outputs: tuple[int, ...]
    padding: int = 0
    feed: Feed = field(default_factory=Feed)
    head: str | None = None
    is_plain: bool = True  # Whether its output is a tensor as it is.
    task: probing.Task | None = None
    is_one_logit: bool = False
    is_pretrained: bool = False
    sets_seed: bool = False
    normalisation: Normalisation | None = None
    notes: tuple[str, ...] = ()

    def __call__(self) -> nn.Module:
        with random_state_kept() if self.sets_seed else nullcontext():
            model = probing.unwrap(self.make())
        if isinstance(model, nn.Linear):  # So that it has a name, and can be replaced.
            model = nn.Sequential(model)
        if self.feed != Feed():
            model.register_forward_pre_hook(self.feed, with_kwargs=True)
        vars(model).update({"came_pretrained": True} if self.is_pretrained else {})
        if not self.example.is_floating_point():
            _state_padding(model, self.padding)
        if not _is_built(model):
            self.tried(model)
        if self.head is not None:
            old: Any = model.get_submodule(self.head)
            if old.out_features != (size := math.prod(self.outputs)) and not self.is_one_logit:
                new = nn.Linear(old.in_features, size, old.bias is not None, device=CPU)
                model.set_submodule(self.head, new.to(old.weight))
        if not self.is_plain or self.task or len(self.outputs) > 1:
            model.register_forward_hook(Logits(self.outputs, self.task))
        return model

    @watching.noted()
    def tried(self, model: nn.Module, *, training: bool = False) -> Any:
        with probing.borrowed(model, training=training) if _is_built(model) else torch.no_grad():
            return model(probing.placed(self.example, model))


def recipe(
    name: str,
    shape: tuple[int, ...],
    outputs: tuple[int, ...],
    vocabulary: int | None = None,
    padding: int | None = None,
) -> Recipe:
    return _recipe(factories.find(name), name, shape, outputs, vocabulary, padding)


@cache
def _recipe(
    factory: Factory,
    name: str,
    shape: tuple[int, ...],
    outputs: tuple[int, ...],
    vocabulary: int | None,
    padding: int | None,
) -> Recipe:
    example = torch.full((2, *shape), vocabulary - 1 if vocabulary else 0.5, device=CPU)
    make = factories.for_data(factory, name, shape, math.prod(outputs), vocabulary, padding or 0)
    found = Recipe(make, example, outputs)
    with seeded(seed := derive_seed(0, "recipe")), CPU:
        with SeedWatch() as watch:
            model = factories.called(make, name)
        is_reseeded, upcoming = torch.initial_seed() != seed, _next_draws()
        found = _for_texts(found, model, padding) if vocabulary else found
        feeds = _token_feeds(model, found.padding) if vocabulary else _feeds(model, shape)
        found = _fitted(found, model, name, feeds)
        try:
            with seeded(seed + 1):
                other = found()
                is_reseeded |= bool(upcoming & _next_draws())
            fits = found.tried(other).shape[1:] == outputs
        except RuntimeError:
            fits = False
        if not fits:
            raise ValueError(
                f"{name} must give {math.prod(outputs)} outputs here, and does not end in a linear "
                "layer that could be resized. Let its factory take the argument num_classes."
            )
    if {*map(id, model.parameters())} & {*map(id, other.parameters())}:
        raise ValueError(
            f"{name} returns the same layers at each call, so training one model would change the "
            "next. Build them inside it."
        )
    repeats = share_weights(model, other)
    stated = stated_normalisation(model) if len(shape) == 3 else None
    notes = found.notes
    if repeats:
        notes += ("each call gives the same weights, so all repeats start from those",)
    return replace(
        found,
        is_pretrained=repeats,
        sets_seed=is_reseeded or (repeats and watch.has_own_seed),
        normalisation=stated and stated.for_channels(3 if found.feed.rgb else shape[0]),
        notes=notes,
    )


def _next_draws() -> set[float]:
    """Of Python's and NumPy's global generators."""
    return {random.random(), np.random.random() + 1}  # noqa: NPY002


def _fitted(found: Recipe, model: nn.Module, name: str, feeds: Iterator[Feed]) -> Recipe:
    """With the first feed that gives (example, class) scores, and the last linear layer."""
    problems = []
    for feed in feeds:
        try:
            with model.register_forward_pre_hook(feed, with_kwargs=True):
                scores = probing.main_tensor(output := found.tried(model))
                if scores.ndim <= 2 and len(scores) == 2:
                    in_training = found.tried(model, training=True)  # Auxiliary heads run then.
                    task = probing.infer_task(model, found.example, scores, None)
                    head = _head(found, model)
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
    size, wanted = scores[0].numel(), math.prod(found.outputs)
    is_one_logit = size == 1 and found.outputs == (2,)
    is_converted = is_one_logit or (task.probabilities and size > 1)
    notes = {
        "examples are flattened": feed.flat,
        "grey is repeated as RGB": feed.rgb,
        f"images are enlarged to {feed.size}": feed.size,
        f"its last layer of {size} outputs is replaced by a new one": (
            size != wanted and not is_one_logit
        ),
        "its output is turned into a logit for each class": is_converted,
        "only its main output is trained": len(probing.tensors_in(in_training)) > 1,
    }
    return replace(
        found,
        feed=feed,
        head=head,
        is_plain=isinstance(output, Tensor)
        and isinstance(in_training, Tensor)
        and output.ndim == 2,
        task=task if is_converted else None,
        is_one_logit=is_one_logit,
        notes=tuple(note for note, applies in notes.items() if applies),
    )


def _head(found: Recipe, model: nn.Module) -> str | None:
    """The linear layer that made the main output."""
    with probing.borrowed(model):
        weight = probing.traced(model, found.example)[1].weight
        layers = ((name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear))
        fitting = [
            name for name, m in layers if weight is not None and torch.equal(m.weight, weight)
        ]
    return fitting[-1] or "0" if fitting else None


def _feeds(model: nn.Module, shape: tuple[int, ...]) -> Iterator[Feed]:
    yield Feed()
    yield Feed(flat=True)
    if len(shape) == 3:
        owners = [model, getattr(model, "config", None), getattr(model, "patch_embed", None)]
        named = [getattr(o, key, None) for o in owners for key in ("image_size", "img_size")]
        sides = [side for side in named if side] or [s for s in _SIDES if s > min(shape[1:])]
        for size in [None, *((s, s) if isinstance(s, int) else tuple(s) for s in sides)]:
            yield from (Feed(rgb=rgb, size=size) for rgb in sorted({False, shape[0] == 1}))


def _for_texts(found: Recipe, model: nn.Module, padding: int | None) -> Recipe:
    """With the padding that the data states, or else the model, and an end token as BART needs."""
    padding = (padding_token(model) or 0) if padding is None else padding
    _state_padding(model, padding)
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        found.example[:, -1] = special_tokens(model, "eos_token_id")[0]
    return replace(found, padding=padding)


def _state_padding(model: nn.Module, padding: int) -> None:
    vars(model)["padding_token"] = padding
    config: Any = getattr(model, "config", None)
    if hasattr(config, "pad_token_id"):
        config.pad_token_id = padding  # GPT-2 and Llama classify by the last token before it.


def _token_feeds(model: nn.Module, padding: int) -> Iterator[Feed]:
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    filler = getattr(getattr(model, "config", None), "pad_token_id", None)
    yield Feed(padding=padding, filler=filler) if takes_mask else Feed()


def _is_built(model: nn.Module) -> bool:
    return not any(map(nn.parameter.is_lazy, model.parameters()))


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
        model = without_training(make()) if untrained else make()
    elif vocabulary:
        model = zoo.for_tokens(name, vocabulary, padding or 0, outputs, **design)
    else:
        zoo.check(name, input_shape)
        model = zoo.assemble(name, input_shape, outputs, **design)
    if weights is not None and not untrained:
        _load(model, name, weights, make.head if is_own(name) else None)
    if isinstance(outputs, Sequence) and len(outputs) > 1:
        vars(model)["has_factors"] = True
    # Drawn on the CPU, so that a seed gives the same weights on every device.
    target = resolve_device(device)
    return model if target.type == "cpu" and not is_own(name) else _moved(model, target)


def check(name: str, input_shape: Shape, vocabulary: int | None = None) -> Any:
    """Refuse a model that cannot take these examples. Returns its architecture or recipe."""
    if is_own(name):
        return recipe(name, tuple(input_shape), (2,), vocabulary)
    return zoo.check(name, input_shape, vocabulary)


def _load(model: nn.Module, name: str, weights: str | os.PathLike[str], head: str | None) -> None:
    linear = [label for label, module in model.named_modules() if isinstance(module, nn.Linear)]
    last: Sequence[str] = linear[-1:] if head is None else [head]
    try:
        resized = [f"{layer}.{part}" for layer in last for part in ("weight", "bias")]
        load_weights(model, weights, resized=resized)
    except ValueError as error:
        hint = " For torchvision's, the name is torchvision:resnet18." if name == "resnet18" else ""
        raise ValueError(f"{error}{hint}") from None


def _moved(model: nn.Module, device: torch.device) -> nn.Module:
    return model if any(p.is_meta for p in model.parameters()) else model.to(device)
