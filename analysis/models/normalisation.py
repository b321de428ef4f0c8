"""The scale of a network's inputs: the usual ones, the one that it states, and hooks to convert."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from analysis import checks, probing

Scale = str | Sequence[float]  # A value of `input_scale`: a name, or means and then deviations.

NAMES = ("raw", "half", "imagenet", "standardised", "standardised-numbers", "min-max")
_MUCH_BETTER = 0.1  # In accuracy or R².


class Normalisation(NamedTuple):
    """A mean and a deviation for each channel or column, or one of each for all."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    def apply(self, x: Tensor) -> Tensor:
        return (x - _by_channel(self.mean, x)) / _by_channel(self.deviation, x)

    def undo(self, x: Tensor) -> Tensor:
        return x * _by_channel(self.deviation, x) + _by_channel(self.mean, x)

    def for_channels(self, channels: int) -> "Normalisation":
        """One that is meant for other channels is averaged over them."""
        if len(self.mean) in (1, channels):
            return self
        return Normalisation((fmean(self.mean),), (fmean(self.deviation),))


RAW = Normalisation((0.0,), (1.0,))
HALF = Normalisation((0.5,), (0.5,))
IMAGENET = Normalisation((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def standardising(x: Tensor) -> Normalisation:
    """That which gives each channel or column of these examples mean 0 and deviation 1."""
    deviation, mean = torch.std_mean(x, [axis for axis in range(x.ndim) if axis != 1])
    return _from_tensors(mean, deviation)


def parsed(value: object) -> str | list[float]:
    """An `input_scale`, whose numbers may come as text."""
    if (name := str(value).replace("z", "s")) in ("auto", *NAMES):
        return name
    with suppress(ValueError):
        numbers = [float(n) for n in re.findall(r"[^][(), ]+", str(value))]
        are_pairs = numbers and not len(numbers) % 2 and all(map(math.isfinite, numbers))
        if are_pairs and min(numbers[len(numbers) // 2 :]) > 0:
            return numbers
    raise ValueError(
        f"The input scale {value!r} is unknown. Give auto, {', '.join(NAMES)}, or the means "
        "and then the deviations."
    )


def stated_normalisation(model: nn.Module) -> Normalisation | None:
    """The mean and deviation that a timm, torchvision or Hugging Face model expects of images."""
    for module in model.modules():
        stated = getattr(module, "pretrained_cfg", None)
        if isinstance(stated, Mapping) and "std" in stated:
            return Normalisation(tuple(stated["mean"]), tuple(stated["std"]))
        if type(module).__module__.startswith("torchvision.models"):
            return IMAGENET  # That of all its classifiers' weights.
        if getattr(module, "main_input_name", None) == "pixel_values":
            return _of_image_processor(str(module.name_or_path))
    return None


class Scales:
    """The `usual` normalisations of some training inputs, by name, and that of real `targets`."""

    def __init__(self, x: Tensor, targets: Tensor | None = None) -> None:
        self.targets = None if targets is None else standardising(targets)
        self.standard = standardising(x)
        if x.ndim == 4:
            self.usual = {"raw": RAW, "half": HALF, "imagenet": IMAGENET.for_channels(x.shape[1])}
            self.usual["standardised"] = self.standard
            return
        columns = x.transpose(0, 1).flatten(1)
        low, high = columns.aminmax(dim=1)
        self.usual = {"raw": RAW, "standardised": self.standard}
        self.usual["min-max"] = _from_tensors(low, high - low)
        if (is_category := ((columns == 0) | (columns == 1)).all(1)).any():
            mean, deviation = x.new_tensor(self.standard)
            mean[is_category], deviation[is_category] = 0, 1
            self.usual["standardised-numbers"] = _from_tensors(mean, deviation)

    def chosen(self, scale: Scale, channels: int) -> Normalisation:
        """What an `input_scale` means for a model that takes so many channels."""
        if isinstance(scale, str):
            return self.usual[checks.one_of("input_scale", scale, self.usual)]
        if (half := len(scale) // 2) not in (1, channels):
            raise ValueError(
                f"input_scale has {half} means, and the model takes {channels} channels. Give a "
                "mean for each, and then a deviation for each."
            )
        return Normalisation(tuple(scale[:half]), tuple(scale[half:]))

    def hook(
        self, network: nn.Module, given: Normalisation, wanted: Normalisation, on_targets: bool
    ) -> list[RemovableHandle]:
        """Convert its inputs, and `on_targets` make it predict the standardised targets."""
        hooks = []
        if given != wanted:
            convert = Rescale(given, wanted).of_inputs
            hooks.append(network.register_forward_pre_hook(convert, prepend=True))
        # Weights that were not trained on standardised inputs predict the targets as in the file.
        if on_targets and self.targets and wanted != self.standard:
            hooks.append(network.register_forward_hook(Rescale(RAW, self.targets).of_output))
        return hooks

    def require_best(
        self, name: str, network: nn.Module, used: Normalisation, score: Callable[[], float]
    ) -> None:
        """Refuse weights that do far better on a usual scale. `score` feeds them raw inputs."""

        def score_on(wanted: Normalisation) -> float:
            with ExitStack() as stack:
                for hook in self.hook(network, RAW, wanted, on_targets=True):
                    stack.enter_context(hook)
                return score()

        scores = {word: score_on(other) for word, other in self.usual.items()}
        own, best = score_on(used), max(scores, key=scores.__getitem__)
        if scores[best] > max(own, 0) + _MUCH_BETTER:
            raise ValueError(
                f"The weights of {name} score {own:.3f} as they would be fed here, and "
                f"{scores[best]:.3f} with input_scale {best}. Set input_scale as in their training."
            )


@dataclass(frozen=True)
class Rescale:
    """Hooks that turn values normalised as `given` into the same values normalised as `wanted`."""

    given: Normalisation
    wanted: Normalisation

    def of_inputs(self, model: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self.wanted.apply(self.given.undo(args[0])), *args[1:]

    def of_output(self, model: nn.Module, args: object, output: object) -> Tensor:
        return self.wanted.apply(self.given.undo(probing.main_tensor(output)))


def _of_image_processor(name: str) -> Normalisation | None:
    from transformers import ImageProcessingMixin

    with suppress(OSError, KeyError):  # One that was built from a config has none.
        stated = ImageProcessingMixin.get_image_processor_dict(name)[0] if name else {}
        if stated.get("do_normalize") is False:
            return RAW
        return Normalisation(tuple(stated["image_mean"]), tuple(stated["image_std"]))
    return None


def _from_tensors(mean: Tensor, deviation: Tensor) -> Normalisation:
    """What is constant is only shifted."""
    deviation = deviation.where(deviation > 0, 1)
    return Normalisation(tuple(mean.flatten().tolist()), tuple(deviation.flatten().tolist()))


def _by_channel(values: tuple[float, ...], x: Tensor) -> Tensor:
    return torch.tensor(values, dtype=x.dtype, device=x.device).reshape(-1, *[1] * (x.ndim - 2))
