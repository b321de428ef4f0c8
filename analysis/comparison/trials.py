"""Training and scoring the candidates, all on the same examples."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from analysis import probing, training
from analysis.checks import DivergedWarning
from analysis.data import Data
from analysis.data.images import ImageStream
from analysis.forecast.ranking import Factories, about
from analysis.runtime import derive_seed, seeded

_MOST_VALIDATION, _MOST_TEST = 2000, 10_000  # Examples.
_PARTS = 40  # Of the test set, behind the intervals.
_WORST = -1.0  # R² is not followed below this.


class Run(NamedTuple):
    """One trained network. Its scores are NaN if it diverged."""

    rate: float
    train: float
    test: np.ndarray  # A value for each part of the test set. Their mean is the score.


@dataclass
class Trials:
    """`budget` has the arguments of `training.train` that all runs share."""

    factories: Factories
    train: Any
    validation: Any
    test: Any
    budget: Mapping[str, Any]
    seed: int
    device: torch.device
    tasks: dict[str, probing.Task] = field(default_factory=dict)  # Known once it has been scored.
    tried: dict[tuple[str, int, float], float] = field(default_factory=dict)  # Validation scores.
    steps_taken: int = 0

    def new(self, name: str, repeat: int = 0) -> nn.Module:
        with about(name), seeded(derive_seed(self.seed, "compare", repeat)):
            return self.factories[name]().to(self.device)

    def best(self, name: str, steps: int, rates: Sequence[float]) -> Run:
        """The run at whichever rate does best on the validation examples, or else the lowest."""
        top, kept, chosen = -math.inf, None, min(rates)
        for rate in sorted(rates):
            model = self._trained(name, steps, rate, 0)
            score = self._scores(name, model, self.validation, 1).item()
            self.tried[name, steps, rate] = score
            if score > top:
                top, kept, chosen = score, model, rate
        return self._run(name, kept, chosen)

    def again(self, name: str, steps: int, rate: float, repeat: int) -> Run:
        return self._run(name, self._trained(name, steps, rate, repeat), rate)

    def _trained(self, name: str, steps: int, rate: float, repeat: int) -> nn.Module | None:
        model, seed = self.new(name, repeat), derive_seed(self.seed, "compare", repeat)
        self.steps_taken += steps
        with about(name), warnings.catch_warnings(action="error", category=DivergedWarning):
            try:
                training.train(model, self.train, steps=steps, lr=rate, seed=seed, **self.budget)
            except DivergedWarning:
                return None
        return model

    def _run(self, name: str, model: nn.Module | None, rate: float) -> Run:
        seen = self._scores(name, model, _rows(self.train, slice(_MOST_VALIDATION)), 1).item()
        n_parts = min(_PARTS, probing.known_size(self.test) // 2)
        return Run(rate, seen, self._scores(name, model, self.test, n_parts))

    def _scores(
        self, name: str, model: nn.Module | None, examples: Any, n_parts: int
    ) -> np.ndarray:
        """Jackknife values, since a score such as R² is no mean over the examples."""
        if model is None:
            return np.full(n_parts, math.nan)
        totals = []
        with about(name), probing.borrowed(model) as model:
            scoring = probing.Scoring(model, None, self.tasks.get(name, self.budget["task"]))
            for i in range(n_parts):
                part = _rows(examples, slice(i, None, n_parts))
                for batch in probing.batches(part, 4 * self.budget["batch_size"], model):
                    x, y = probing.placed(batch, model)
                    scoring.add(x, probing.call(model, x), y)
                totals.append(torch.stack(scoring.tallies).sum(0))
        assert scoring.task is not None
        task = self.tasks[name] = scoring.task
        whole = scoring.scores()[self.metric]
        if n_parts == 1 or not whole > _WORST:
            return np.full(n_parts, np.maximum(whole, _WORST))
        parts = torch.stack([0 * totals[0], *totals]).diff(dim=0)
        without = np.array([task.scores(totals[-1] - part)[self.metric] for part in parts])
        return whole + (n_parts - 1) * np.nan_to_num(np.nanmean(without) - without)

    @property
    def metric(self) -> str:
        is_regression = any(task.kind == "regression" for task in self.tasks.values())
        return "r2" if is_regression else "accuracy"

    def guessing(self) -> float:
        """The test score of always naming the commonest class, or else 0."""
        y = self.test.labels if isinstance(self.test, probing.Batch) else self.test.y
        if self.metric == "r2" or not isinstance(y, torch.Tensor) or y.numel() != len(y):
            return 0.0
        return y.unique(return_counts=True)[1].max().item() / len(y)


def divided(data: Any, model: nn.Module, n_used: int, seed: int) -> tuple[Any, Any, Any]:
    """The training, validation and test examples. A run uses at most `n_used`."""
    if isinstance(data, Data):
        data = data.train, data.test
    is_pair = isinstance(data, tuple | list) and len(data) == 2
    if not is_pair or isinstance(data[1], torch.Tensor | np.ndarray):
        raise ValueError(
            "Give what data.load returns, or (train, test), where each is (x, y) or a loader."
        )
    if data[0] is data[1]:
        raise ValueError("The test examples are the training examples. Set some aside.")
    train = _drawn(data[0], n_used + 5 * _MOST_VALIDATION, seed, model)
    test = _drawn(data[1], _MOST_TEST, seed, model)
    n_train, n_test = probing.known_size(train), probing.known_size(test)
    if n_train < 10 or n_test < 4:
        raise ValueError(
            f"There are {n_train} training and {n_test} test examples. It takes 10 and 4, "
            "and some thousands of each to tell close models apart."
        )
    held = min(n_train // 5, _MOST_VALIDATION)
    return _rows(train, slice(held, None)), _rows(train, slice(held)), test


def _drawn(examples: Any, n: int, seed: int, model: nn.Module) -> Any:
    if isinstance(examples, ImageStream):  # It stays on disk.
        return examples.sample(n, seed)
    return probing.sample(examples, n, seed, model)


def _rows(examples: Any, chosen: slice) -> Any:
    is_held = isinstance(examples, probing.Batch)
    return probing.rows_of(examples, chosen) if is_held else examples[chosen]
