"""Feed a network its inputs on the scale on which its weights were trained."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from analysis import checks, probing

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # A mean and a deviation by channel.

RAW: Normalisation = (0.0,), (1.0,)
IMAGENET: Normalisation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

SCALES = ("raw", "half", "imagenet", "standardised", "standardised-numbers", "min-max")


def usual(x: Tensor) -> dict[str, Normalisation]:
    """The common ways to normalise such examples, by their names in SCALES."""
    if x.ndim == 4:
        imagenet = for_channels(IMAGENET, x.shape[1])
        found = {"raw": RAW, "half": ((0.5,), (0.5,)), "imagenet": imagenet}
        return found | {"standardised": of_values(x)}
    columns = x.transpose(0, 1).flatten(1)
    low, high = columns.aminmax(dim=1)
    found = {"raw": RAW, "standardised": of_values(x)}
    found["min-max"] = tuple(low.tolist()), tuple((high - low).where(high > low, 1).tolist())
    if (is_category := ((columns == 0) | (columns == 1)).all(1)).any():
        mean, deviation = (x.new_tensor(values) for values in found["standardised"])
        mean[is_category], deviation[is_category] = 0, 1
        found["standardised-numbers"] = tuple(mean.tolist()), tuple(deviation.tolist())
    return found


def parsed(value: Any) -> str | list[float]:
    """An `input_scale`, whose numbers may come as text."""
    if str(value).replace("z", "s") in ("auto", *SCALES):
        return str(value).replace("z", "s")
    with suppress(ValueError):
        numbers = [float(n) for n in re.findall(r"[^][(), ]+", str(value))]
        are_pairs = numbers and not len(numbers) % 2 and all(map(math.isfinite, numbers))
        if are_pairs and min(numbers[len(numbers) // 2 :]) > 0:
            return numbers
    raise ValueError(
        f"The input scale {value!r} is unknown. Give auto, {', '.join(SCALES)}, or the means "
        "and then the deviations."
    )


def chosen(scale: str | Sequence[float], x: Tensor) -> Normalisation:
    """The meaning of an `input_scale` for such examples: a name, or means and then deviations."""
    if isinstance(scale, str):
        options = usual(x)
        return options[checks.one_of("input_scale", scale, options)]
    if (half := len(scale) // 2) not in (1, x.shape[1]):
        raise ValueError(
            f"input_scale has {half} means, and the model takes {x.shape[1]} channels. Give a "
            "mean for each, and then a deviation for each."
        )
    return tuple(scale[:half]), tuple(scale[half:])


def for_channels(stated: Normalisation, channels: int) -> Normalisation:
    """One that is meant for other channels is averaged over them."""
    if len(stated[0]) in (1, channels):
        return stated
    return (fmean(stated[0]),), (fmean(stated[1]),)


def stated_normalisation(model: nn.Module) -> Normalisation | None:
    """The mean and deviation that a timm, torchvision or Hugging Face model expects of images."""
    for module in model.modules():
        if (
            isinstance(stated := getattr(module, "pretrained_cfg", None), Mapping)
            and "std" in stated
        ):
            return tuple(stated["mean"]), tuple(stated["std"])
        if type(module).__module__.startswith("torchvision.models"):
            return IMAGENET  # That of all its classifiers' weights.
        if getattr(module, "main_input_name", None) == "pixel_values":
            return _of_image_processor(module.name_or_path)
    return None


def _of_image_processor(name: Any) -> Normalisation | None:
    from transformers import ImageProcessingMixin

    with suppress(OSError, KeyError):  # One that was built from a config has none.
        stated = ImageProcessingMixin.get_image_processor_dict(name)[0] if name else {}
        if stated.get("do_normalize") is False:
            return RAW
        return tuple(stated["image_mean"]), tuple(stated["image_std"])
    return None


@dataclass(frozen=True)
class Rescale:
    """Turns values that are normalised as `given` into the same values normalised as `wanted`."""

    given: Normalisation
    wanted: Normalisation

    def __call__(self, x: Tensor) -> Tensor:
        mean, deviation, new_mean, new_deviation = (
            torch.tensor(values, dtype=x.dtype, device=x.device).reshape(-1, *[1] * (x.ndim - 2))
            for values in (*self.given, *self.wanted)
        )
        return (x * deviation + mean - new_mean) / new_deviation

    def of_inputs(self, model: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return self(args[0]), *args[1:]

    def of_output(self, model: nn.Module, args: Any, output: Any) -> Tensor:
        return self(probing.main_tensor(output))


def of_values(x: Tensor) -> Normalisation:
    """That which standardises these examples."""
    others = [axis for axis in range(x.ndim) if axis != 1]
    deviation, mean = torch.std_mean(x, others)
    return tuple(mean.flatten().tolist()), tuple(
        deviation.where(deviation > 0, 1).flatten().tolist()
    )
