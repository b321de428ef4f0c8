"""From the scores to a ranking, a call on each pair, and a sentence of advice for each model."""

import json
from collections.abc import Callable
from math import comb

import numpy as np
import pandas as pd
import xarray as xr

from analysis.notebook import Setting, claims, kinds, scores
from analysis.notebook.claims import Claim, pair
from replications.compare_architectures.base import study

study.parameter(
    "fit_share",
    0.5,
    "A model fits if it gets this share of the way from guessing to perfect.",
    kinds.Share,
)

CHOSEN = "Train this one"  # How the advice begins for exactly one of the models that fit.


def duel(result: xr.Dataset, a: str, b: str, claim: Callable[..., Claim] = claims.greater) -> Claim:
    """One pair of models, among all the pairs that could be called."""
    statement = f"{a} does {'better' if claim is claims.greater else 'worse'} than {b}"
    both = pair(scores.of(result, "test"), model=[a, b])
    control = f"test {scores.word(result)}, each at its best rate"
    made = claim(statement, *both, control, pairs=comb(result.model.size, 2))
    return made.between(-1, 1) if scores.kind(result) == "accuracy" else made


def call(claim: Claim) -> str:
    if claim.verdict == "holds":
        return "better"
    if not np.isfinite(claim.effect):
        return "no comparison, as a run diverged"
    needed = claim.repeats_needed if len(claim.differences) >= 3 else 3
    if claim.verdict == "not tested" or needed > claims.MOST_REPEATS:
        return f"too close to call, even with {claims.MOST_REPEATS:,} repeats"
    count = "about" if len(claim.differences) >= 3 else "at least"
    return f"too close to call: it takes {count} {needed:.0f} repeats"


def ranking(result: xr.Dataset) -> list[str]:
    means = scores.of(result, "test").mean("repeat", skipna=False).to_series()
    return means.sort_values(ascending=False, kind="stable").index.tolist()


def fits(p: Setting, own: xr.Dataset) -> bool:
    guessing = own.guessing.mean()
    highest = scores.of(own, "train").mean("repeat").max()
    return bool(highest >= guessing + p.fit_share * (1 - guessing))


def advice(result: xr.Dataset, p: Setting, name: str) -> str:
    """One sentence, from the outcome of training alone."""
    if name not in result.model:
        return "Its forecast kept it off the shortlist, so raise shortlist to train it."
    own, diverged = result.sel(model=name), scores.of(result, "test").isnull().any("repeat")
    if diverged.sel(model=name):
        return "It diverged at its chosen rate, so lower lr."
    if not fits(p, own):
        return "It does not fit its training set, so give it more steps or normalisation first."
    first, *others = (
        n for n in ranking(result) if not diverged.sel(model=n) and fits(p, result.sel(model=n))
    )
    close = [other for other in others if duel(result, first, other).verdict != "holds"]
    if name == first and not close:
        return f"{CHOSEN}: it beats every other that fits its training set."
    if name in (first, *close):
        cheapest = result.operations.sel(candidate=[first, *close]).fillna(np.inf).idxmin().item()
        if name != cheapest:
            return f"It cannot be told from the best, and {cheapest} takes no more operations."
        choice = f"{CHOSEN}: of those that cannot be told from the best, it costs least"
        if name != first and np.isfinite(most := duel(result, first, name).high):
            return f"{choice}, though it may be up to {most:.3f} behind {first}."
        return f"{choice}."
    return advice_for_a_loser(own, p, first)


def advice_for_a_loser(own: xr.Dataset, p: Setting, first: str) -> str:
    train, validation = (scores.of(own, part).mean("repeat") for part in ("train", "validation"))
    behind, rate = f"It is behind {first}", own.chosen_lr.median() / p.lr
    for end, word in [(max(p.lr_factors), "higher"), (min(p.lr_factors), "lower")]:
        if len(p.lr_factors) > 1 and np.isclose(rate, end):
            return f"{behind}, but its best rate is the last tried, so try a {word} lr."
    if train[-1] - validation[-1] > 0.2:
        return f"{behind} and memorises, so it needs more data or regularisation."
    return f"{behind} at this budget, so leave it unless you will train for longer."


def with_interval(values: xr.DataArray, examples: int) -> str:
    if values.isnull().any():
        return "diverged"
    if (values <= -1).any():  # R² is not followed below that.
        return f"at most {values.mean():.3f}"
    low, high = scores.interval(values, examples)
    if not np.isfinite(low):
        return f"{values.mean():.3f}"
    return f"{values.mean():.3f} ({low:.3f} to {high:.3f})"


def ranked_table(result: xr.Dataset) -> pd.DataFrame:
    test = scores.of(result, "test")
    seconds = json.loads(result.attrs.get("seconds_per_step", "{}"))
    facts = result[["forecast", "forecast_error", "parameters", "operations"]].to_pandas()
    places = facts.forecast.rank(ascending=False, method="min")
    untrained = facts.drop(ranking(result)).forecast.sort_values(ascending=False).index

    def row(name: str) -> dict[str, str]:
        own, shown = facts.loc[name], "not trained"
        if name in result.model:
            shown = with_interval(test.sel(model=name), int(result.get("test_examples", 0)))
        return {
            f"test {scores.word(result)} (95% interval)": shown,
            "forecast": f"{own.forecast:.2f} ± {own.forecast_error:.2f}",
            "rank by forecast": f"{places[name]:.0f}",
            "parameters": f"{own.parameters:,.0f}",
            "operations": f"{own.operations / 1e6:,.2f} M",
            "time per step": f"{1000 * seconds[name]:.1f} ms" if name in seconds else "",
        }

    rows = {name: row(name) for name in [*ranking(result), *untrained]}
    return pd.DataFrame(rows).T.replace(r"^nan\b.*", "unknown", regex=True)
