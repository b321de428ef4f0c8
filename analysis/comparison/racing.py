"""Successive halving (Jamieson and Talwalkar 2016) over architectures and their learning rates."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from analysis import checks, probing, runtime
from analysis.cache.steps import Reader
from analysis.comparison import causes, judging
from analysis.comparison.judging import Standings
from analysis.comparison.trials import Run, Trials, divided
from analysis.forecast.first_pass import count_operations
from analysis.forecast.ranking import Factories, about, require_factories
from analysis.progress import progress

RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
_FEWEST_STEPS = 16

History = dict[str, dict[int, list[Run]]]  # Each candidate's runs by their steps, shortest first.


def compare(
    factories: Factories,
    data: Any,
    *,
    steps: int,
    rates: Sequence[float] = RATES,
    repeats: int = 3,
    finalists: int = 2,
    optimizer: str = "adam",
    batch_size: int = 64,
    task: str | probing.Task | None = None,
    seed: int = 0,
    device: str | torch.device = "auto",
    checkpoints: Reader | None = None,
) -> xr.Dataset:
    """Each architecture's test `score`, from `low` to `high`, and the `choice` with its `reason`.

    `factories` are functions that each build a new model, by name. `data` is what `data.load`
    returns, or (train, test), scaled as the models should get it. A loader is read once, so its
    augmentation is not drawn again. A fifth of the training examples, up to 2,000, is set aside to
    choose the learning rates and who stays in the race.

    Every candidate is trained briefly at all `rates`, and the better half goes on for twice as
    long. The `finalists` are trained for the full `steps`, `repeats` times. The attribute `choice`
    names the best, or the one with the fewest `operations` if the best are tied. `certainty` is
    "clear", "likely", "tied" or "none". Each architecture has a `cause`, and a sentence `why`.
    One that left early has the score of its last run, which took fewer `steps`.
    """
    require_factories(factories)
    steps, repeats = checks.whole("steps", steps), checks.whole("repeats", repeats)
    if not (rates := sorted({checks.real("Each rate", rate) for rate in rates})):
        raise ValueError("There is no learning rate. Give some as `rates`.")
    budget = {"optimizer": optimizer, "batch_size": checks.whole("batch_size", batch_size)}
    budget |= {"schedule": "trapezoid", "task": task, "checkpoints": checkpoints}
    with about(first := next(iter(factories))), runtime.seeded(seed):
        model = factories[first]()
    examples = divided(data, model, steps * batch_size, seed)
    trials = Trials(factories, *examples, budget, seed, runtime.resolve_device(device))
    costs = {name: _cost(trials, name) for name in factories}
    history = race(trials, costs, steps, rates, repeats, checks.whole("finalists", finalists, 2))
    return _result(trials, history, costs, steps)


def race(
    trials: Trials,
    costs: Mapping[str, tuple[float, int]],
    steps: int,
    rates: Sequence[float],
    repeats: int,
    finalists: int,
) -> History:
    history: History = {name: {} for name in costs}

    def train(name: str, length: int) -> None:
        """A longer run often wants a lower rate, so it also tries the one below its best so far."""
        own = rates
        if history[name]:
            place = rates.index(longest(history)[name][0].rate)
            own = rates[max(place - 1, 0) : place + 1]
        if length not in history[name]:
            history[name][length] = [trials.best(name, length, own)]

    def promise(name: str) -> float:
        """Its validation score, and half of its latest gain, which gives slow starters a chance."""
        *earlier, score = (trials.tried[name, n, own[0].rate] for n, own in history[name].items())
        gain = np.fmax(score - earlier[-1], 0) if earlier else 0
        return np.nan_to_num(score + gain / 2, nan=-math.inf)

    racing = [*costs]
    for length in lengths(len(costs), steps, finalists):
        for name in progress(racing, f"racing for {length:,} steps"):
            train(name, length)
        racing.sort(key=lambda name: (-promise(name), costs[name]))
        racing = racing[: max(math.ceil(len(racing) / 2), finalists)]
    while racing:
        for name in progress(racing, "finalists"):
            train(name, steps)
            runs = history[name][steps]
            runs += [trials.again(name, steps, runs[0].rate, i) for i in range(len(runs), repeats)]
        # One that left early may be as good as the finalists after all. It then has to prove that.
        choice = Standings(longest(history), costs, trials.guessing()).choice()
        racing = [] if len(history[choice].get(steps, [])) == repeats else [choice]
    return history


def lengths(n_candidates: int, steps: int, finalists: int) -> list[int]:
    """The steps of each round before the final. The last of them has a quarter of its steps."""
    n_rounds = max(math.ceil(math.log2(n_candidates / finalists)), 1)
    shortest = min(_FEWEST_STEPS, steps)
    return [max(steps // 2 ** (i + 1), shortest) for i in range(n_rounds, 0, -1)]


def longest(history: History) -> dict[str, list[Run]]:
    return {name: own[max(own)] for name, own in history.items() if own}


def _cost(trials: Trials, name: str) -> tuple[float, int]:
    """Its operations and parameters. This also refuses a faulty candidate before any is trained."""
    model, twin = trials.new(name), trials.new(name)
    if {weight for weight in model.parameters() if weight.requires_grad} & {*twin.parameters()}:
        raise ValueError(
            f"{name!r} gives the same weights at each call, which every run would go on training. "
            "Let it build a new model, or return copy.deepcopy(model)."
        )
    with about(name):
        operations = count_operations(model, next(probing.batches(trials.train, 4)))
    return operations, sum(weight.numel() for weight in model.parameters())


def _result(
    trials: Trials, history: History, costs: Mapping[str, tuple[float, int]], steps: int
) -> xr.Dataset:
    standings = Standings(runs := longest(history), costs, trials.guessing())
    choice, tied, n_test = standings.choice(), standings.tied(), probing.known_size(trials.test)
    finalists = [name for name in history if steps in history[name]]
    certainty, reason = judging.recommendation(standings, finalists, trials.metric)

    def cause(name: str) -> causes.Cause:
        if name == choice:
            return causes.Cause("chosen", "It is the one to train.")
        if name in tied:
            return causes.Cause("tied", f"It is about as good as {choice}, and no cheaper.")
        length = max(history[name])
        alike = (own for taken, own in history[choice].items() if taken >= length)
        best = next((own for own in alike if not math.isnan(own[0].train)), runs[choice])
        sizes = costs[name][1], costs[choice][1]
        return causes.of_loss(trials, name, length, runs[name], choice, best, sizes)

    def row(name: str) -> dict[str, Any]:
        behind = standings.lead(choice, name)
        if name == choice:
            behind = judging.Estimate(0, 0, 0, 0)
        return {
            **judging.with_interval(runs[name], trials.metric, n_test),
            "behind": behind.mean,
            "behind_low": behind.low,
            "behind_high": behind.high,
            "train_score": standings.train_score(name),
            "steps": max(history[name]),
            "repeats": len(runs[name]),
            "lr": runs[name][0].rate,
            **dict(zip(["operations", "parameters"], costs[name], strict=True)),
            **dict(zip(["cause", "why"], cause(name), strict=True)),
        }

    table = pd.DataFrame([*map(row, history)], pd.Index([*history], name="architecture"))
    tried = pd.Series(trials.tried).rename_axis(["architecture", "length", "rate"]).to_xarray()
    result = table.to_xarray().assign(validation=tried.sel(architecture=[*history]))
    close = table.index[(table.cause == "close") & (table.steps < steps)]
    if certainty == "clear" and len(close):
        certainty = "likely"
        reason += f" But {' and '.join(close)} left the race while still close, and may do as well."
    said = {"choice": choice, "reason": reason, "certainty": certainty, "metric": trials.metric}
    return result.assign_attrs(said, steps_taken=trials.steps_taken, n_test=n_test)
