"""Make sure that a factory's models are new draws, and not one network again and again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from analysis.cache import keys
from analysis.probing import torch_internals


def refuse_repeat(seen: set[str], model: nn.Module, *outputs: Tensor) -> None:
    """Add a factory's model to those `seen`. `outputs` tell apart models with the same tensors."""
    tensors = [*model.parameters(), *model.buffers(), *outputs]
    if (digest := keys.of_tensors(t.to_dense() for t in tensors)) in seen:
        raise ValueError(
            "The factory gave the same network twice, and this averages over initialisations. Let "
            "it build a new model at each call, and set no seed and load no weights in it. "
            "To measure one network, use geometry_at or inspect."
        )
    seen.add(digest)


class SeedWatch(TorchFunctionMode):
    """Notes whether the code within it computes under a seed or a generator of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._seed, self.has_own_seed = torch.initial_seed(), False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.initial_seed() != self._seed or kwargs.get("generator") is not None:
            self.has_own_seed = True
        return func(*args, **kwargs)


def untrained(model: nn.Module) -> nn.Module:
    """A model that was just built, reinitialised if its factory loaded its weights."""
    return reinitialise(model) if vars(model).pop("came_pretrained", False) else model


def reinitialise(model: nn.Module) -> nn.Module:
    """Draw all its weights anew, in place, and forget its running statistics.

    A layer uses its own `reset_parameters`. Any other matrix, such as a position embedding, is
    drawn from N(0, 0.02²), and any other vector becomes ones if it is a scale, or else zeros.
    A Hugging Face model gets the weights that its library draws.
    """
    for module in reversed([*model.modules()]):  # An attention layer resets its children's too.
        before = [(weight, weight.detach().clone()) for weight in module.parameters(recurse=False)]
        reset = torch_internals.resetter(module)
        if reset:
            reset()
        for weight, old in before:
            if torch.equal(weight, old) and old.unique().numel() > 1:
                if weight.ndim > 1:
                    nn.init.normal_(weight, std=0.02)
                else:
                    nn.init.constant_(weight, float(old.mean() > 0.5))
    _draw_as_its_library(model)
    return model


def _draw_as_its_library(model: Any) -> None:
    if not hasattr(type(model), "_from_config"):
        for child in model.children():
            _draw_as_its_library(child)
        return
    own, drawn = model.state_dict(), type(model)._from_config(model.config).state_dict()
    fitting = {key: new for key, new in drawn.items() if key in own and own[key].shape == new.shape}
    model.load_state_dict(fitting, strict=False)


def share_weights(a: nn.Module, b: nn.Module) -> bool:
    """Whether two calls of a factory gave mostly the same matrices, as when it loads them."""
    pairs = zip(a.parameters(), b.parameters(), strict=False)
    matrices = [(x, y) for x, y in pairs if x.ndim > 1 and x.any()]
    same = sum(x.numel() for x, y in matrices if torch.equal(x, y))
    return 2 * same > sum(x.numel() for x, _ in matrices)
