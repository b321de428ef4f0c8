"""From the candidates' runs to one choice, with how sure it is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from analysis.comparison.trials import Run

_MARGIN = 0.01  # A smaller lead is no reason to pay more, unless it is clear.


class Estimate(NamedTuple):
    """With its 95% interval."""

    mean: float
    low: float
    high: float
    standard_error: float


def lead(runs: Sequence[Run], others: Sequence[Run] = ()) -> Estimate:
    """The mean test score of the runs, less that of the others.

    Its error has a part from the test examples, which both share, and one from the repeats of
    each. Their degrees of freedom are combined as by Welch and Satterthwaite.
    """
    from scipy.stats import t

    each = [np.array([run.test for run in own]) for own in (runs, others) if own]
    by_part = each[0].mean(0) - (each[1].mean(0) if others else 0)
    samples = [by_part, *(scores.mean(1) for scores in each if len(scores) > 1)]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in samples])
    mean, error = by_part.mean().item(), math.sqrt(variances.sum())
    if not error > 1e-12:
        return Estimate(mean, mean, mean, 0.0)
    freedom = 1 / (np.square(variances / error**2) / [len(sample) - 1 for sample in samples]).sum()
    reach = t.ppf(0.975, freedom).item() * error
    return Estimate(mean, mean - reach, mean + reach, error)


def with_interval(runs: Sequence[Run], metric: str, n_examples: int) -> dict[str, float]:
    """An accuracy's interval covers the binomial one, which has a width even if all is right."""
    from scipy.stats import binomtest

    score, low, high, _ = lead(runs)
    if metric == "accuracy" and not math.isnan(score):
        exact = binomtest(round(score * n_examples), n_examples).proportion_ci()
        low, high = max(min(low, exact.low), 0), max(high, exact.high)
    return {"score": score, "low": low, "high": float(np.minimum(high, 1))}


@dataclass
class Standings:
    """Each candidate's longest `runs`, and its `costs`, by which the cheapest sorts first."""

    runs: Mapping[str, Sequence[Run]]
    costs: Mapping[str, tuple[float, int]]
    guessing: float

    def score(self, name: str) -> float:
        return lead(self.runs[name]).mean

    def train_score(self, name: str) -> float:
        return float(np.mean([run.train for run in self.runs[name]]))

    def lead(self, name: str, other: str) -> Estimate:
        return lead(self.runs[name], self.runs[other])

    def contenders(self) -> list[str]:
        """Those that no other clearly beats, and that fit their training examples.

        To fit is to get halfway from guessing to the highest training score among them.
        """
        finished = [name for name in self.runs if not math.isnan(self.score(name))]
        unbeaten = [n for n in finished if not any(self.lead(o, n).low > 0 for o in finished)]
        highest = max(map(self.train_score, unbeaten), default=0)
        bar = min((self.guessing + highest) / 2, highest)
        return [name for name in unbeaten if self.train_score(name) >= bar]

    def tied(self) -> list[str]:
        """The contenders within a point of the best, or within a standard error, cheapest first."""
        if not (contenders := self.contenders()):
            return []
        best = max(contenders, key=self.score)
        gaps = {name: self.lead(best, name) for name in contenders}
        close = [n for n, gap in gaps.items() if gap.mean <= max(_MARGIN, gap.standard_error)]
        return sorted(close, key=self.costs.__getitem__)

    def choice(self) -> str:
        return next(iter(self.tied()), min(self.costs, key=self.costs.__getitem__))


def recommendation(standings: Standings, finalists: Sequence[str], metric: str) -> tuple[str, str]:
    """One word for how sure the choice is, and the sentences that say so."""
    choice, tied = standings.choice(), standings.tied()[1:]
    if not standings.contenders():
        return "none", (
            f"Every model diverged, so {choice} is chosen only because it is the cheapest. Lower "
            "the learning rates, and check the scale of the inputs."
        )
    score = lead(standings.runs[choice])
    said = f"Train {choice}. Its test {metric.replace('r2', 'R²')} is {shown(score.mean, metric)}"
    if score.low <= standings.guessing:
        return "none", (
            f"{said}, and so not clearly better than guessing. The choice means little: give more "
            "steps or examples, and check the labels."
        )
    if tied:
        worst = max(standings.lead(other, choice).high for other in tied)
        return "tied", (
            f"{said}. It is tied with {' and '.join(tied)}, and no tied model is cheaper. With 95% "
            f"confidence it is at most {gap(max(worst, 0), metric)} behind."
        )
    leads = {other: standings.lead(choice, other) for other in finalists if other != choice}
    if not (leads := {other: own for other, own in leads.items() if not math.isnan(own.mean)}):
        return "clear", f"{said}, and no other model finished its training."
    rival, own = min(leads.items(), key=lambda item: item[1].low)
    seeds = "" if len(standings.runs[choice]) > 1 else ", for one seed alone"
    by = f"{gap(own.mean, metric)} (95% interval {gap(own.low, metric, own.high)}{seeds})"
    if own.low > 0:
        return "clear", f"{said}. It clearly beats the runner-up, {rival}, by {by}."
    return "likely", (
        f"{said}. The choice is not certain, since its lead over {rival} is {by}. More repeats or "
        "test examples would tell."
    )


def shown(score: float, metric: str) -> str:
    return f"{score:.3f}" if metric == "r2" else f"{score:.1%}"


def gap(difference: float, metric: str, upto: float | None = None) -> str:
    values = [difference] if upto is None else [difference, upto]
    if metric == "r2":
        return " to ".join(f"{value:z.3f}" for value in values)
    return " to ".join(f"{100 * value:z.1f}" for value in values) + " points"
