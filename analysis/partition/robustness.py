"""Accuracy under a projected gradient attack (Madry et al. 2018)."""

import math
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition.decisions import class_scores
from analysis.partition.neighbourhoods import moving_part
from analysis.progress import progress
from analysis.runtime import CPU, generator, to_numpy


def pgd_accuracy(
    model: nn.Module,
    data: Any,
    *,
    epsilon: float,
    steps: int = 20,
    step_size: float | None = None,
    bounds: tuple[float, float] | None = (0, 1),
    seed: int = 0,
    batch_size: int = 256,
) -> xr.Dataset:
    """`robust_accuracy` when no input entry moves by more than `epsilon` or leaves `bounds`.

    From a random start the attack takes signed steps, by default of 2.5 ε / steps, up the
    cross-entropy. robust(example) is true if the example and every step from it were classified
    rightly. An attack can miss, so this is an upper bound. Also gives the clean `accuracy`.
    """
    epsilon = checks.real("epsilon", epsilon, closed=True)
    checks.whole("steps", steps)
    stride = 2.5 * epsilon / steps if step_size is None else checks.real("step_size", step_size)
    least, most = (-math.inf, math.inf) if bounds is None else map(float, bounds)
    source, verdicts = generator(seed, "attack"), []
    with probing.borrowed(model, grad=True) as model:
        for batch in progress(probing.batches(data, batch_size), "attack"):
            inputs, labels = probing.placed(batch, model)
            x = moving_part(inputs).detach()
            if not ((least <= x) & (x <= most)).all():
                raise ValueError(
                    f"The inputs run from {x.min():g} to {x.max():g}, outside bounds={bounds}. "
                    "Pass their real range as bounds, or None."
                )
            low, high = (x - epsilon).clamp_min(least), (x + epsilon).clamp_max(most)
            noise = torch.rand(x.shape, generator=source, device=CPU, dtype=torch.float32).to(x)
            scores = class_scores(probing.run(model, inputs))
            _check_labels(labels, scores)
            correct = robust = scores.argmax(1) == labels
            moved = x + epsilon * (2 * noise - 1)
            for _ in range(steps + 1):
                moved = moved.clamp(low, high)
                right, slope = _probe(model, inputs, moved, labels)
                robust, moved = robust & right, moved + stride * slope.sign()
            verdicts.append(torch.stack([correct, robust]))
    correct_at, robust_at = to_numpy(torch.cat(verdicts, dim=1))
    return xr.Dataset(
        {
            "robust_accuracy": robust_at.mean(),
            "accuracy": correct_at.mean(),
            "robust": ("example", robust_at),
        },
        attrs={"epsilon": epsilon, "steps": steps, "step_size": stride, "seed": seed},
    )


def _check_labels(labels: Any, scores: Tensor) -> None:
    one_each = isinstance(labels, Tensor) and labels.shape == scores.shape[:1]
    if not (one_each and ((labels >= 0) & (labels < scores.shape[1])).all()):
        raise ValueError(
            f"An attack needs one class number from 0 to {scores.shape[1] - 1} for each example. "
            "Pass (x, y) with such labels."
        )


def _probe(model: nn.Module, inputs: Any, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each example is classified rightly at x, and which way its loss rises."""
    x = x.detach().requires_grad_()
    moved = probing.mapped(lambda t: x if t.is_floating_point() else t, inputs)
    scores = class_scores(probing.run(model, moved))
    true = labels.reshape(-1, 1) == torch.arange(scores.shape[1], device=x.device)
    # The log odds of a mistake rise in the same direction as cross-entropy, and never saturate.
    odds = scores.masked_fill(true, -torch.inf).logsumexp(1) - (scores * true).sum(1)
    return (scores.argmax(1) == labels) & odds.isfinite(), torch.autograd.grad(odds.sum(), x)[0]
