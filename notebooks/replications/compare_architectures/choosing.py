"""Which model to train, and whether each one can fit its training set."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from torch import nn

from analysis import (
    plotting,
    training,
)
from analysis.notebook import (
    Setting,
    claims,
    estimates,
    require,
    scores,
)
from analysis.notebook.claims import Claim
from replications.compare_architectures.base import (
    candidates,
    examples,
    forecast_of,
    held_out,
    names,
    new,
    study,
)
from replications.compare_architectures.figures import by_model, draw, shortened
from replications.compare_architectures.tuned import (
    best,
    best_run,
    budget,
    final_score,
    runs,
    score,
    trained,
    tuning,
    tuning_cost,
)
from replications.compare_architectures.verdicts import (
    CHOSEN,
    advice,
    call,
    duel,
    ranked_table,
    ranking,
)


def score_of_guessing(p: Setting, seed: int) -> float:
    """Of always naming the commonest class, or the mean."""
    y = examples(p, seed)[0].y
    return 0 if p.data.targets else y.bincount().max().item() / len(y)


def learning_curve(p: Setting, model: str, seed: int) -> Mapping[Any, xr.DataArray]:
    """The chosen run again, scored along the way. It is blank if that run diverged."""
    at = training.checkpoints(p.steps, 6)
    if best(p, model, seed) is None:
        blank = xr.DataArray(np.full(len(at), np.nan), {"step": at})
        return {f"train_{p.score}": blank, f"validation_{p.score}": blank}
    (train, validation), rate = examples(p, seed), best_run(p, model, seed)[1]
    splits = {"train": train[: p.n_points * 2], "validation": validation[: p.n_points * 2]}

    def measure(network: nn.Module) -> dict[str, float]:
        return {f"{part}_{p.score}": score(network, split) for part, split in splits.items()}

    return training.train(
        new(p, model, seed), train, measure=measure, at=at, checkpoints=p, **budget(p, rate, seed)
    )


@study.experiment(model=names, cost=lambda p: [*tuning_cost(p), *runs(p, 1.2, "curve")])
def decision(p: Setting, seed: int, model: str) -> dict[str, Any]:
    """Which of these architectures should I train?

    The models are ranked by their test score, each at its best learning rate. Beside it stands the
    forecast, a score of the untrained network that counts the features, input directions and
    weights in play. It only chooses which models are trained, when there are more than `shortlist`,
    and it ignores `weights`.

    Two models see the same examples in a repeat, so they are compared by their differences. If the
    interval of those includes 0, the pair is too close to call. Among many pairs some would differ
    by luck, so the intervals are widened for their number, by Bonferroni's rule. The operations are
    those of one training step on one example.
    """
    return {
        **learning_curve(p, model, seed),
        f"test_{p.score}": final_score(p, model, seed),
        "chosen_lr": best_run(p, model, seed)[1],
        "guessing": score_of_guessing(p, seed),
    }


@decision.finish
def decision_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    def each(function: Callable[[str], float]) -> tuple[str, list[float]]:
        return "candidate", [function(name) for name in candidates(p)]

    batch, seed = examples(p, p.first_seed)[0][: p.batch_size], p.first_seed
    seconds = {n: estimates.seconds_per_step(new(p, n, seed), batch) for n in names(p)}
    return result.assign(
        candidate=candidates(p),
        test_examples=len(held_out(p, seed)),
        forecast=each(lambda name: forecast_of(p, name)[0]),
        forecast_error=each(lambda name: forecast_of(p, name)[1]),
        parameters=each(lambda name: sum(w.numel() for w in new(p, name, seed).parameters())),
        operations=each(lambda name: p.work(name, 2, 1).operations / 2),
    ).assign_attrs(seconds_per_step=json.dumps(seconds))  # No seed repeats these.


@decision.claims
def decision_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for a, b in combinations(result.model.values.tolist(), 2):
        yield duel(result, a, b)


@decision.figure
def decision_figure(result: xr.Dataset, p: Setting) -> Iterator[pd.DataFrame]:
    """The learning curves of the chosen runs, and the forecast beside the outcome. The more models
    are compared, the wider each interval is made."""
    yield ranked_table(result)
    left, middle, right = plotting.panels(3)
    for ax, part in [(left, "train"), (middle, "validation")]:
        plotting.curves(shortened(scores.of(result, part)), "step", "model", ax=ax, marker=".")
    middle.sharey(left)
    for colour, _, own in plotting.groups(scores.of(result, "test"), "model"):
        predicted = result.forecast.sel(candidate=own.model).item()
        right.scatter([predicted] * own.size, own, 18, color=colour, alpha=0.7)
    right.set(xlabel="forecast, without training", ylabel=f"test {scores.word(result)}")
    duels = {(a, b): duel(result, a, b) for a, b in combinations(ranking(result), 2)}
    rows = {f"{a} against {b}": [f"{c.effect:+.3f}", call(c)] for (a, b), c in duels.items()}
    yield pd.DataFrame(rows, ["lead", "verdict"]).T


@study.answer
def which_to_train(results: Mapping[str, xr.Dataset], p: Setting) -> str:
    result = results["decision"]
    word, test = scores.word(result), scores.of(result, "test")
    finished = [name for name in ranking(result) if test.sel(model=name).notnull().all()]
    if not finished:
        return "Every model diverged at its chosen learning rate. Lower lr."
    listed = ", ".join(f"{name} {test.sel(model=name).mean():.3f}" for name in finished)
    outcome = f"At each one's best learning rate, the test {word} is: {listed}."
    for name in finished:
        if (said := advice(result, p, name)).startswith(CHOSEN):
            return f"Train {name}{said.removeprefix(CHOSEN)} {outcome}"
    return f"No model fits its training set, so raise steps before you choose. {outcome}"


@study.view
def what_to_train(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[str]:
    """One sentence of advice for each model."""
    require("decision" in results, "Run decision, and then this cell.")
    result = results["decision"]
    for name in dict.fromkeys([*ranking(result), *result.candidate.values.tolist()]):
        yield f"{name}: {advice(result, p, name)}"


@study.experiment(model=names, cost=tuning_cost)
def fit(p: Setting, seed: int, model: str) -> dict[str, Any]:
    """Can each model fit its training set?

    A model that cannot fit its training set has another problem than one that fits it and then
    fails on the test set. It fits if, at some learning rate, its training accuracy gets `fit_share`
    of the way from guessing the commonest class to perfect.
    """
    train, validation = examples(p, seed)[0], tuning(p, model, seed).score
    networks = (trained(p, model, rate, seed)[0] for rate in validation.lr.values.tolist())
    guessing = score_of_guessing(p, seed)
    return {
        f"train_{p.score}": validation.copy(data=[score(n, train[: p.n_test]) for n in networks]),
        f"validation_{p.score}": validation,
        "chosen_lr": best_run(p, model, seed)[1],
        f"test_{p.score}": final_score(p, model, seed),
        "bar": guessing + p.fit_share * (1 - guessing),
    }


@fit.finish
def fit_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    highest = scores.of(result, "train").max("lr")
    return result.assign(never_fits=(highest < result.bar).all("repeat"))


@fit.claims
def fit_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    word = scores.word(result)
    control = f"best training {word}, against {p.fit_share:.0%} of the way from guessing to 1"
    for name in result.model.values.tolist():
        own = result.sel(model=name)
        yield claims.greater(
            f"{name} fits its training set", scores.of(own, "train").max("lr"), own.bar, control
        ).given(scores.of(own, "test").notnull(), "The chosen network diverged. Lower lr.")
    for rival in result.model.values.tolist()[1:]:
        yield duel(result, p.model, rival, claims.less)


@fit.figure
def fit_figure(result: xr.Dataset, p: Setting) -> None:
    """The training and validation score at each rate, and the test score of the chosen runs."""
    left, middle, right = plotting.panels(3)
    words = {"xlabel": "learning rate", "ylabel": f"training {scores.word(result)}"}
    by_model(scores.of(result, "train"), left, **words)
    left.axhline(result.bar.mean(), label="fits above this", **plotting.REFERENCE)
    draw("fit", result, middle)
    chosen = scores.of(result, "test").expand_dims(rate=["the best on validation"], axis=-1)
    by_model(chosen, right, xlabel="learning rate")
