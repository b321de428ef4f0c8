"""Which model to train, and how each one does at each learning rate."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis import comparison, plotting
from analysis.comparison.judging import shown
from analysis.comparison.racing import lengths
from analysis.notebook import Setting, estimates, kinds, scores
from analysis.notebook.estimates import Work
from replications.compare_architectures.base import examples, held_out, inputs, names, new, study
from replications.compare_architectures.figures import by_model, draw, shortened
from replications.compare_architectures.tuned import (
    best_run,
    final_score,
    rates,
    score,
    trained,
    tuning,
    tuning_cost,
)

study.parameter(
    "shortlist",
    2,
    "How many models reach the final, and are trained in full. None: all.",
    kinds.optional(kinds.whole(2)),
)


def finalists(p: Setting) -> int:
    return min(p.shortlist or len(names(p)), len(names(p)))


def race_cost(p: Setting) -> list[Work]:
    """Nobody knows yet who will stay, so each model is charged its share of every round."""
    first, *later = lengths(len(names(p)), p.steps, finalists(p))
    steps = len(rates(p)) * first + sum(2 * length / 2**i for i, length in enumerate(later, 1))
    steps += (p.repeats + 1) * p.steps * finalists(p) / len(names(p))
    return [p.work(name, p.batch_size, steps) for name in names(p)]


@study.experiment(cost=race_cost)
def decision(p: Setting) -> xr.Dataset:
    """Which of these architectures should I train?

    `analysis.compare` trains every model briefly at each learning rate. The better half, by its
    score on validation examples and how fast that rises, goes on for twice as long, until only the
    `shortlist` is left. Those are trained for all `steps`, `repeats` times, and compared on the
    test examples. If the best are tied, the one with the fewest operations is chosen.

    A model that left the race early shows the score of its last, shorter run. The reason for its
    loss comes from that run and from the chosen model's run of the same length.
    """
    seed = p.first_seed
    train = inputs(p).train.sample(p.n_examples, seed)
    result = comparison.compare(
        {name: partial(p.build, name) for name in names(p)},
        (train, held_out(p, seed)),
        **p.pick("steps", "repeats", "optimizer", "batch_size", "device"),
        rates=rates(p),
        finalists=finalists(p),
        seed=seed,
        checkpoints=p,
    )
    batch = train[: p.batch_size]
    seconds = {name: estimates.seconds_per_step(new(p, name, seed), batch) for name in names(p)}
    return result.assign_attrs(seconds_per_step=json.dumps(seconds))  # No seed repeats these.


def in_order(result: xr.Dataset) -> pd.DataFrame:
    """The choice, and then those that stayed longest, by their score."""
    rows = result.drop_dims(["length", "rate"]).to_dataframe()
    rows["is_chosen"] = rows.index == result.choice
    return rows.sort_values(["is_chosen", "steps", "score"], ascending=False)


def outcomes(result: xr.Dataset) -> pd.DataFrame:
    def row(own: Any) -> dict[str, str]:
        value, low, high = (shown(x, result.metric) for x in (own.score, own.low, own.high))
        tested = "diverged" if np.isnan(own.score) else f"{value} ({low} to {high})"
        return {
            f"test {scores.word([result.metric])} (95% interval)": tested,
            "steps": f"{own.steps:,}",
            "outcome": own.cause,
            "why": result.reason if own.is_chosen else own.why,
        }

    return pd.DataFrame({own.Index: row(own) for own in in_order(result).itertuples()}).T


def costs(result: xr.Dataset) -> pd.DataFrame:
    rows, seconds = in_order(result), json.loads(result.seconds_per_step)
    columns = {
        f"training {scores.word([result.metric])}": rows.train_score.map(
            partial(shown, metric=result.metric), na_action="ignore"
        ),
        "learning rate": rows.lr.map("{:.2g}".format),
        "parameters": rows.parameters.map("{:,}".format),
        "operations": rows.operations.map("{:,.0f}".format),
        "time per step": [f"{1000 * seconds[name]:.1f} ms" for name in rows.index],
    }
    return pd.DataFrame(columns).fillna("").rename_axis(None)


@decision.figure
def decision_figure(result: xr.Dataset, p: Setting) -> Iterator[pd.DataFrame]:
    """Left: each model's line ends with the round in which it left the race. Right: the first
    round, at every learning rate. The operations are those of a forward pass on one example."""
    if "choice" not in result.attrs:  # An older result has only the scores.
        tested = scores.of(result, "test").expand_dims(runs=["all"], axis=-1)
        by_model(tested, plotting.wide_panel())
        return
    yield outcomes(result)
    validation = result.validation.rename(architecture="model", rate="lr")
    left, right = plotting.panels(2)
    plotting.curves(shortened(validation.max("lr")), "length", "model", ax=left, marker="o")
    left.set_xscale("log")
    left.minorticks_off()
    left.set_xticks(result.length, [f"{steps:,}" for steps in result.length.values])
    left.set(xlabel="training steps", ylabel=f"validation {scores.word([result.metric])}")
    across = f"learning rate, over {result.length[0]:,} steps"
    by_model(validation.isel(length=0, drop=True), right, xlabel=across, ylabel=left.get_ylabel())
    yield costs(result)


@study.answer
def which_to_train(results: Mapping[str, xr.Dataset], p: Setting) -> str:
    return results["decision"].attrs.get("reason", "Run it again to get a recommendation.")


@study.experiment(model=names, cost=tuning_cost)
def fit(p: Setting, seed: int, model: str) -> dict[str, Any]:
    """How does each model do at each learning rate, when it is trained in full?

    The race spares most of these runs. They show whether a model that left it early would have
    caught up, and how far its training score lies above its validation score.
    """
    train, validation = examples(p, seed)[0], tuning(p, model, seed).score
    networks = (trained(p, model, rate, seed)[0] for rate in validation.lr.values.tolist())
    return {
        f"train_{p.score}": validation.copy(data=[score(n, train[: p.n_test]) for n in networks]),
        f"validation_{p.score}": validation,
        "chosen_lr": best_run(p, model, seed)[1],
        f"test_{p.score}": final_score(p, model, seed),
    }


@fit.figure
def fit_figure(result: xr.Dataset, p: Setting) -> None:
    """The training and validation score at each rate, and the test score of the chosen runs."""
    left, middle, right = plotting.panels(3)
    words = {"xlabel": "learning rate", "ylabel": f"training {scores.word(result)}"}
    by_model(scores.of(result, "train"), left, **words)
    draw("fit", result, middle)
    chosen = scores.of(result, "test").expand_dims(rate=["the best on validation"], axis=-1)
    by_model(chosen, right, xlabel="learning rate")
