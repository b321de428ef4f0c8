"""Labelled examples held in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from analysis import checks
from analysis.runtime import CPU, generator


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    x: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> "Split":
        return Split(self.x[rows], self.y[rows])

    def __repr__(self) -> str:
        return f"Split({len(self):,} examples of shape {tuple(self.x.shape[1:])})"

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """(x, y) batches in order; the last may be short."""
        checks.whole("size", size)
        return zip(self.x.split(size), self.y.split(size), strict=True)

    def sample(self, n: int, seed: int) -> "Split":
        """`n` examples drawn without replacement, or all of them, shuffled, if there are fewer."""
        order = torch.randperm(len(self), generator=generator(seed, "sample"), device=CPU)
        return self[order[: checks.whole("n", n)]]

    def to(self, device: torch.device | str) -> "Split":
        return Split(self.x.to(device), self.y.to(device))


@dataclass(frozen=True, eq=False)
class Data:
    """Label i means `classes[i]`. Several labels get a column of `y` and a class list each."""

    name: str
    classes: list[Any]
    train: Split
    test: Split

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return tuple(self.train.x.shape[1:])

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "Data":
        """The same examples with a function applied to the inputs of both splits."""
        train, test = (Split(function(split.x), split.y) for split in (self.train, self.test))
        return replace(self, train=train, test=test)

    def standardised(self) -> "Data":
        """Mean 0 and deviation 1 on the training split, for each channel or table column."""
        others = [axis for axis in range(self.train.x.ndim) if axis != 1]
        deviation, mean = torch.std_mean(self.train.x, others, keepdim=True)
        return self.transformed(lambda x: (x - mean) / deviation.where(deviation > 0, 1))
