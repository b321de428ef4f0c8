"""Build a model by any of its names: from the zoo, from torchvision, or from your own code."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from analysis import checks
from analysis.models import adapting, resetting, zoo
from analysis.models.factories import is_own
from analysis.models.trunks import Shape
from analysis.models.weights import load_weights
from analysis.runtime import resolve_device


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
        make = adapting.recipe(name, *sizes, vocabulary, padding)
        if given := [option for option, value in design.items() if value is not None]:
            raise ValueError(f"{given[0]} applies to zoo models only. Set it in {name} itself.")
        if make.sets_seed and weights is None:
            raise ValueError(
                f"{name} sets a seed of its own, so repeats and the members of an ensemble would "
                "all start as one network. Take the seed out of it, and set it before the call."
            )
        model = resetting.untrained(make()) if untrained else make()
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
        return adapting.recipe(name, tuple(input_shape), (2,), vocabulary)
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
