"""Which of a guide's layers go with which of a target's."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from analysis import checks
from analysis.guidance.taps import tapped_layers

Pairs = list[tuple[str, str]]

COLLISIONS = ["sum", "last"]


def layer_pairs(
    target: nn.Module, guide: nn.Module, x: Any, *, collisions: str = "sum", guide_input: Any = None
) -> Pairs:
    """The (guide layer, target layer) pairs that Guidance would use, to look at or to edit."""
    checks.one_of("collisions", collisions, COLLISIONS)
    theirs = tapped_layers(guide, x if guide_input is None else guide_input)
    return default_pairs(theirs, tapped_layers(target, x), collisions)


def spread_pairs(guide: Sequence[str], target: Sequence[str]) -> Pairs:
    """Spread the guide's layers evenly over the target's, first to first and last to last."""
    if not guide or not target:
        raise ValueError("A model has no hidden layer to pair. Give both at least one.")
    stride = (len(target) - 1) / max(len(guide) - 1, 1)
    return [(name, target[round(i * stride)]) for i, name in enumerate(guide)]


def default_pairs(guide: Sequence[str], target: Sequence[str], collisions: str) -> Pairs:
    """Each model's last layer gives the logits, and is left out."""
    for layers in (guide, target):
        if len(layers) < 2:
            raise ValueError(f"A model has only the one layer {layers[0]!r}. Name it in `pairs`.")
    return resolved(spread_pairs(guide[:-1], target[:-1]), collisions)


def resolved(pairs: Pairs, collisions: str) -> Pairs:
    return pairs if collisions == "sum" else list({t: (g, t) for g, t in pairs}.values())


def checked_pairs(pairs: Sequence[tuple[str, str]]) -> Pairs:
    pairs = list(pairs)
    if any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
        raise ValueError("pairs must be a list of (guide layer, target layer) tuples.")
    return [(g, t) for g, t in pairs]
