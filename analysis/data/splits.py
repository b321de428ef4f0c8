"""Labelled examples held in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from analysis import checks
from analysis.data import summary
from analysis.data.request import Terms
from analysis.models.normalisation import standardising
from analysis.runtime import CPU, generator

_STREAM_SAMPLE = 1024  # Images from which a stream's mean and deviation are estimated.


def sampled_rows(total: int, n: int, seed: int) -> Tensor:
    order = torch.randperm(total, generator=generator(seed, "sample"), device=CPU)
    return order[: checks.whole("n", n)]


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Examples and their labels."""

    x: Tensor
    y: Tensor

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Any) -> "Split":
        return Split(self.x[rows], self.y[rows])

    def __repr__(self) -> str:
        return f"Split({len(self):,} examples of shape {self.shape})"

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return tuple(self.x.shape[1:])

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """(x, y) batches in order; the last may be short."""
        checks.whole("size", size)
        return zip(self.x.split(size), self.y.split(size), strict=True)

    def sample(self, n: int, seed: int) -> "Split":
        """`n` examples drawn without replacement, or all of them, shuffled, if there are fewer."""
        return self[sampled_rows(len(self), n, seed)]

    def to(self, device: torch.device | str) -> "Split":
        return Split(self.x.to(device), self.y.to(device))

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "Split":
        return Split(function(self.x), self.y)

    def in_memory(self) -> "Split":
        return self


@dataclass(frozen=True, eq=False)
class Data:
    """Label i means `classes[i]`. Several labels get a column of `y` and a class list each.

    A regression has no classes: `y` is float32, (N,) or (N, K), and `targets` names its columns.
    The splits are each a Split, or for a folder of images an ImageStream.
    """

    name: str
    classes: list[Any]
    train: Any
    test: Any
    vocabulary: list[str] | None = None  # Of texts, whose `x` numbers their tokens.
    padding: int = 0  # The token that fills short texts up.
    columns: list[str] | None = None  # Of a table.
    also_read: tuple[str, ...] = ()  # Files and folders beside the one that was named.
    targets: list[str] | None = None
    notes: tuple[str, ...] = ()  # Whatever was merged, guessed, filled or dropped.
    has_test_split: bool = (
        True  # False if `load` held examples out. With `like`, it holds none out.
    )
    terms: Terms | None = field(default_factory=Terms, repr=False)  # None once it is transformed.

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one example."""
        return self.train.shape

    @property
    def outputs(self) -> int:
        """How many a model needs: one for each class, or for each target."""
        return len(self.targets or self.classes)

    def summary(self) -> str:
        """The task, the splits, the classes, the columns, the `notes` and a few examples."""
        return summary.text(self)

    def _repr_html_(self) -> str:
        return summary.html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.summary())

    def transformed(self, function: Callable[[Tensor], Tensor]) -> "Data":
        """The same examples with a function applied to the inputs of both splits."""
        return self._with_each_split(lambda split: split.transformed(function))

    def standardised(self) -> "Data":
        """Mean 0 and deviation 1 on the training split, for each channel, column and target."""
        found = self.with_standard_targets()
        if self.vocabulary:
            return found
        held = isinstance(self.train, Split)
        x = (self.train if held else self.train.sample(_STREAM_SAMPLE, 0).in_memory()).x
        return found.transformed(standardising(x).apply)

    def with_standard_targets(self) -> "Data":
        if not self.targets:
            return self
        scale = standardising(self.train.y).apply
        return self._with_each_split(lambda split: replace(split, y=scale(split.y)))

    def _with_each_split(self, change: Callable[[Any], Any]) -> "Data":
        test = change(self.test)
        train = test if self.train is self.test else change(self.train)
        return replace(self, train=train, test=test, terms=None)
