"""Say so when a network computes nothing, and its gradients describe nothing."""

import math
import warnings

from torch import nn

from analysis.probing import torch_internals

# Below this mean ‖g‖², a unit step of the input is lost in float32's rounding of the output.
_FAINT = 1e-14
UNDERFLOW = 1e-72  # Below this, float32 cannot hold the gradients themselves.
_NORM_FIX = (
    'Fresh batch norm does not normalise in evaluation mode: set batch_norm="train", to measure '
    "the network as training sees it. "
)


class NoSignalError(ValueError):
    """The input gradients are all zero, or not finite."""


def has_fresh_norm(model: nn.Module) -> bool:
    """Whether it has batch norm that never gathered any statistics."""
    return any(
        isinstance(module, torch_internals.BatchNorm)
        and module.running_var is not None
        and bool((module.running_var == 1).all())
        for module in model.modules()
    )


def require_signal(mean_square: float, fresh_norm: bool) -> None:
    """Refuse a mean ‖g‖² that is zero or not finite, and warn of one that has run away."""
    fix = "Check the scale of the weights, and for a layer that saturates."
    norm_fix = _NORM_FIX if fresh_norm else ""
    if not math.isfinite(mean_square):
        raise NoSignalError(
            f"The output or its input gradients hold NaN or infinity. {norm_fix}Check the weights "
            "and sigma. If the network diverged in training, lower the learning rate."
        )
    if mean_square < UNDERFLOW:
        raise NoSignalError(
            f"Every input gradient is zero, so no direction is preferred. {norm_fix}Check for "
            "dead units or a layer that starts at zero, or raise sigma."
        )
    if not _FAINT < mean_square < 1 / _FAINT:
        effect = "barely depends on" if mean_square < 1 else "explodes with"
        warnings.warn(
            f"The network's output {effect} its input: G's trace is {mean_square:.0e}. "
            f"{norm_fix.strip() or fix}",
            stacklevel=2,
        )


def warn_of_silence(mean_square: float, fresh_norm: bool) -> None:
    """The same with no refusal, for readings that can be given as zero or NaN."""
    try:
        require_signal(mean_square, fresh_norm)
    except NoSignalError as error:
        warnings.warn(str(error), stacklevel=2)
