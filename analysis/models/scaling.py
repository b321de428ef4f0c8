"""Feed a network its inputs on the scale on which its weights were trained."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing

Normalisation = tuple[tuple[float, ...], tuple[float, ...]]  # A mean and a deviation by channel.

RAW: Normalisation = (0.0,), (1.0,)
IMAGENET: Normalisation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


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
