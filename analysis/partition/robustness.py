"""Accuracy under a projected gradient attack (Madry et al. 2018)."""

import math
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing
from analysis.partition.decisions import classifier
from analysis.partition.neighbourhoods import moving_part, real_entries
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
    task: str | probing.Task | None = None,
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
    source, verdicts = generator(seed, "attack"), list[Tensor]()
    with probing.borrowed(model, grad=True) as model:
        for batch in progress(probing.batches(data, batch_size, model), "attack"):
            inputs, labels = probing.placed(batch, model)
            x = moving_part(inputs).detach()
            real = real_entries(x, probing.real_positions(model, inputs))
            real = torch.ones_like(x, dtype=torch.bool) if real is None else real
            if not ((least <= x) & (x <= most) | ~real).all():
                raise ValueError(
                    f"The inputs run from {x.min():g} to {x.max():g}, outside bounds={bounds}. "
                    "Pass their real range as bounds, or None."
                )
            low, high = (x - epsilon).clamp_min(least), (x + epsilon).clamp_max(most)
            draws = torch.rand(int(real.sum()), generator=source, device=CPU, dtype=torch.float32)
            noise = torch.full_like(x, 0.5).masked_scatter(real, draws.to(x))
            task = task if verdicts else classifier(model, inputs, labels, task)
            assert isinstance(task, probing.Task)
            scores, labels = _scores_and_classes(task, probing.run(model, inputs), labels)
            correct = robust = scores.argmax(1) == labels
            moved = x + epsilon * (2 * noise - 1)
            for _ in range(steps + 1):
                moved = moved.clamp(low, high)
                right, slope = _probe(model, task, inputs, moved, labels)
                robust, moved = robust & right, moved + stride * slope.sign() * real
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


def _scores_and_classes(task: probing.Task, output: Tensor, labels: Any) -> tuple[Tensor, Tensor]:
    if (scores := task.logits(output)).isnan().any():
        raise ValueError("The model's output is NaN, so it predicts nothing. Did it diverge?")
    y = None if labels is None else task.targets(output, labels, None)
    y = y.argmax(1) if y is not None and y.is_floating_point() else y
    if y is None or not ((y >= 0) & (y < scores.shape[1])).all():
        raise ValueError(
            f"An attack needs one class number from 0 to {scores.shape[1] - 1} for each example. "
            "Pass (x, y) with such labels."
        )
    return scores, y


def _probe(
    model: nn.Module, task: probing.Task, inputs: Any, x: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Whether each example is classified rightly at x, and which way its loss rises."""
    x = x.detach().requires_grad_()
    moved = probing.mapped(lambda t: x if t.is_floating_point() else t, inputs)
    scores = task.logits(probing.run(model, moved))
    true = labels.reshape(-1, 1) == torch.arange(scores.shape[1], device=x.device)
    # The log odds of a mistake rise in the same direction as cross-entropy, and never saturate.
    odds = scores.masked_fill(true, -torch.inf).logsumexp(1) - (scores * true).sum(1)
    return (scores.argmax(1) == labels) & odds.isfinite(), torch.autograd.grad(odds.sum(), x)[0]
