"""Guidance: a penalty that pulls a target's representations towards a frozen guide's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from analysis import checks, probing
from analysis.guidance.similarity import SIGNATURES, ridge_similarity
from analysis.guidance.taps import Taps, spread_pairs

METRICS = [*SIGNATURES, "ridge"]
_FEWEST_EXAMPLES = {"debiased_cka": 4, "ridge": 4}


class Guidance:
    """In your own loop: `output, penalty = guided(x)`, then add the penalty to the task loss.

    penalty = weight × Σ over pairs of (1 − similarity). `metric` is one of METRICS or a function
    of (target rows, guide rows). `pairs` lists (guide layer, target layer); by default the guide's
    weighted layers are spread evenly over the target's, without either's last. The guide runs in
    evaluation mode and is never changed. A batch too short for the metric has no penalty.

    After a call, `pairs` holds the pairs in use and `similarity` their values, detached.
    """

    def __init__(
        self,
        target: nn.Module,
        guide: nn.Module,
        *,
        metric: str | Callable[[Tensor, Tensor], Tensor] = "cka",
        pairs: Sequence[tuple[str, str]] | None = None,
        weight: float = 1.0,
    ) -> None:
        self.target, self.guide = probing.unwrap(target, keep_distributed=True), guide
        self.weight = checks.real("weight", weight, closed=True)
        if pairs is not None and any(isinstance(p, str) or len(p) != 2 for p in pairs):
            raise ValueError("pairs must be a list of (guide layer, target layer) tuples.")
        self.pairs = None if pairs is None else [(g, t) for g, t in pairs]
        self._guide_taps = Taps(guide, None if pairs is None else [g for g, _ in pairs])
        self._target_taps = Taps(target, None if pairs is None else [t for _, t in pairs])
        probing.refuse_opaque(self._target_taps.model)
        self.similarity: Tensor | None = None

        name = "" if callable(metric) else checks.one_of("metric", metric, METRICS)
        self._fewest = _FEWEST_EXAMPLES.get(name, 2)
        # Reducing inside the hook frees each activation at once and survives in-place layers.
        self._reduce = SIGNATURES.get(name, torch.clone)
        self._compare: Callable[[Tensor, Tensor], Tensor] = (
            metric if callable(metric) else ridge_similarity if name == "ridge" else _inner_product
        )

    def __call__(self, x: Any) -> tuple[Any, Tensor]:
        if isinstance(x, np.ndarray):
            x = probing.placed(x, self.target)
        if probing.count_examples(x) < self._fewest:
            output = probing.call(self.target, x)
            return output, probing.main_tensor(output).new_zeros(())
        with probing.borrowed(self.guide, precision=None):
            theirs = self._guide_taps.read(x, self._reduce)
        with probing.eager(), self._target_taps.reading(x, self._reduce) as ours:
            output = probing.call(self.target, x)
        if self.pairs is None:
            self.pairs = spread_pairs(_hidden(theirs), _hidden(ours))
            self._guide_taps.keep_only([g for g, _ in self.pairs])
            self._target_taps.keep_only([t for _, t in self.pairs])
        values = [self._compare(ours[t], theirs[g].to(ours[t])) for g, t in self.pairs]
        similarity = torch.stack(values)
        self.similarity = similarity.detach()
        return output, self.weight * (1 - similarity).sum()


def _inner_product(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum()


def _hidden(taps: dict[str, Tensor]) -> list[str]:
    """All but the last tap, which is the logits."""
    if len(taps) < 2:
        raise ValueError(
            f"A model has only the one layer {next(iter(taps))!r}. Name it in `pairs`."
        )
    return list(taps)[:-1]
