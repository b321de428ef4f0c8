"""Guidance as an initialisation: alignment alone, before any data is seen."""

from collections.abc import Iterator
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from analysis import checks, probing, training
from analysis.guidance.guide import Guidance
from analysis.runtime import CPU, generator

NOISES = ["gaussian", "uniform"]


def align_on_noise(
    guided: Guidance,
    like: Any,
    *,
    steps: int = 300,
    lr: float = 1e-3,
    noise: str = "gaussian",
    seed: int = 0,
) -> xr.Dataset:
    """Train the target in place on the penalty alone, both models fed the same fresh noise.

    The noise has the shape of the batch `like`. It is standard normal, or uniform over that batch's
    range; tokens are always drawn uniformly from their range, and a mask stays as it is. Returns
    `guided.history()`.
    """
    checks.one_of("noise", noise, NOISES)
    if guided.disconnect is not None:
        raise ValueError("On noise the guide is all there is. Use a Guidance without disconnect.")
    source = generator(seed, "noise")
    like = probing.mapped(lambda x: x.detach().to(CPU), like)

    first, real = probing.tensors_in(like)[0], probing.real_positions(None, like)

    def draw(x: Tensor) -> Tensor:
        if real is not None and x is not first and x.ndim < 3:
            return x
        low, high = x.min().item(), x.max().item()
        if not x.is_floating_point():
            return torch.empty_like(x).random_(int(low), int(high) + 1, generator=source)
        if noise == "uniform":
            return torch.empty_like(x).uniform_(low, high, generator=source)
        return torch.empty_like(x).normal_(generator=source)

    def batches() -> Iterator[probing.Batch]:
        while True:
            yield probing.Batch(probing.mapped(draw, like), first)

    training.train(
        guided.target,
        batches(),
        steps=steps,
        lr=lr,
        batch_size=probing.count_examples(like),
        loss=lambda output, y: probing.main_tensor(output).new_zeros(()),
        guided=guided,
        seed=seed,
    )
    return guided.history()
