"""Train the members of an ensemble, and measure how often they agree."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from scipy.special import stdtrit
from torch import Tensor, nn

from analysis import checks, lockstep, probing, training
from analysis.data import Split
from analysis.progress import progress
from analysis.runtime import CPU, derive_seed, generator, to_numpy

SUBSETS = ["disjoint", "pooled", "shared"]
_BINS = 10
_MOST_GROUPS = 20  # Of models, left out in turn.
_RANGES = {"gap": (-1, 1), "calibration_error": (0, 2)}  # The others are shares.


def train_ensemble(
    models: Iterable[nn.Module],
    data: Split | tuple[ArrayLike, ArrayLike],
    *,
    steps: int,
    n_examples: int | None = None,
    subsets: str = "disjoint",
    pool: int | None = None,
    batch_size: int = 100,
    stacked: bool = True,
    seed: int = 0,
    **options: Any,
) -> xr.Dataset:
    """Train models in place on `n_examples` each, from a Split or an (x, y) tuple.

    Their `subsets` are "disjoint", "pooled" (drawn independently from `pool` examples, by default
    from all) or "shared" (the same for all). `n_examples` defaults to an equal share of the data.
    `options`, such as lr, go to `training.train`. Small networks of one shape are `stacked` and
    trained together, which gives the same weights up to rounding.

    Returns the row(model, example) of the data that each saw, and its train_accuracy(model), or
    for a regression train_r2.
    """
    members = list(models)
    trained = [id(p) for member in members for p in member.parameters() if p.requires_grad]
    if not members or len({*trained}) < len(trained):
        raise ValueError(
            "Give a list of separate models that share no trained layer. [model] * n repeats a "
            "single one."
        )
    if isinstance(data, tuple) and len(data) == 2:
        probing.count_examples(data)  # Refuses unequal lengths.
        data = Split(*map(probing.as_tensor, data))
    if not isinstance(data, Split):
        raise TypeError("Subsets are drawn from data in memory. Pass a Split or an (x, y) tuple.")
    size = max(len(data) // len(members), 1) if n_examples is None else n_examples
    rows = _rows(len(data), len(members), checks.whole("n_examples", size), subsets, pool, seed)
    seeds = [derive_seed(seed, "member", i) for i in range(len(members))]
    options |= {"steps": steps, "batch_size": checks.whole("batch_size", batch_size)}

    ticks = progress(members, "members")

    def fit(i: int) -> None:
        next(ticks)
        training.train(members[i], data[rows[i]], seed=seeds[i], **options)

    tasks = [partial(fit, i) for i in range(len(members))]
    with closing(ticks):
        for group in [tasks] if stacked else [[task] for task in tasks]:
            lockstep.run(group, probing.placement(members[0])[0])
    fits = [
        training.evaluate(member, data[own], task=options.get("task"))
        for member, own in zip(members, rows, strict=True)
    ]
    score = "r2" if "r2" in fits[0] else "accuracy"
    return xr.Dataset(
        {
            "row": (("model", "example"), to_numpy(rows)),
            f"train_{score}": ("model", [f[score] for f in fits]),
        },
        {"model": range(len(members))},
        {"subsets": subsets, "steps": steps, "seed": seed},
    )


def _rows(total: int, members: int, size: int, subsets: str, pool: int | None, seed: int) -> Tensor:
    if checks.one_of("subsets", subsets, SUBSETS) != "pooled" and pool is not None:
        raise ValueError(f"pool applies to pooled subsets, not to {subsets} ones. Leave it out.")
    pool = max(total, size) if pool is None else checks.whole("pool", pool, least=size)
    needed = {"disjoint": members * size, "pooled": pool, "shared": size}[subsets]
    if needed > total:
        raise ValueError(
            f"{members} {subsets} subsets of {size:,} need {needed:,} examples, and the data has "
            f"{total:,}. Lower n_examples or pool, or choose other subsets."
        )
    source = generator(seed, "subsets")
    drawn = torch.randperm(total, generator=source, device=CPU)[:needed]
    if subsets == "pooled":
        orders = (torch.randperm(needed, generator=source, device=CPU) for _ in range(members))
        return torch.stack([drawn[order[:size]] for order in orders])
    return drawn.reshape(size, members).T if subsets == "disjoint" else drawn.repeat(members, 1)


def agreement(predictions: ArrayLike, labels: ArrayLike | None = None) -> xr.Dataset:
    """`agreement`: the chance that two different models predict the same class for an example.

    `predictions` is (model, example). With labels, also the members' mean `accuracy`,
    gap = agreement − accuracy, and the class-aggregated `calibration_error` of the vote shares.
    Where the gap is near 0, unlabelled data estimates the accuracy.

    Each has a 95% interval, as in `gap_low` and `gap_high`. It covers the draw of the examples and,
    from three models on, that of the models, by a jackknife.
    """
    votes = _classes(predictions, "predictions")
    if votes.ndim != 2 or len(votes) < 2 or not votes.size:
        raise ValueError(
            f"predictions must be the classes (model, example) of at least two models, not of "
            f"shape {votes.shape}. Take the argmax of scores first."
        )
    n_models, n_examples = votes.shape
    right = None if labels is None else _right(votes, _classes(labels, "labels"))
    codes = np.unique(votes, return_inverse=True)[1].reshape(votes.shape)
    ballots = codes + np.arange(n_examples) * (codes.max() + 1)
    _, ballot, counts = np.unique(ballots, return_inverse=True, return_counts=True)
    alike = counts[ballot.reshape(votes.shape)]

    def without(group: np.ndarray) -> dict[str, float]:
        kept = np.setdiff1d(np.arange(n_models), group)
        fewer = alike[kept] - sum(codes[kept] == codes[model] for model in group)
        shares = _by_example(fewer, None if right is None else right[kept])
        return {name: values.mean() for name, values in shares.items()}

    groups = np.array_split(np.arange(n_models), min(n_models, _MOST_GROUPS))
    jackknife = [without(group) for group in groups] if n_models > 2 else []
    result: dict[str, float] = {}
    for name, values in _by_example(alike, right).items():
        mean, half = values.mean(), _half_width(values, np.array([j[name] for j in jackknife]))
        low, high = np.clip([mean - half, mean + half], *_RANGES.get(name, (0, 1)))
        result |= {name: mean, f"{name}_low": low, f"{name}_high": high}
    return xr.Dataset(result, attrs={"n_models": n_models, "n_examples": n_examples})


def _by_example(alike: np.ndarray, right: np.ndarray | None) -> dict[str, np.ndarray]:
    """Each statistic as a mean over examples. alike(model, example) counts votes like that one."""
    n_models = len(alike)
    agreeing = (alike.mean(0) - 1) / (n_models - 1)
    if right is None:
        return {"agreement": agreeing}
    accuracy = right.mean(0)
    # In the bin of its vote share, a class counts 1 if it is the label, and −1 / M for each vote.
    of_label, of_vote = (
        np.minimum(_BINS * votes // n_models, _BINS - 1) for votes in (right.sum(0), alike)
    )
    excess = n_models * np.bincount(of_label, minlength=_BINS)
    signs = np.sign(excess - np.bincount(of_vote.ravel(), minlength=_BINS))
    return {
        "agreement": agreeing,
        "accuracy": accuracy,
        "gap": agreeing - accuracy,
        "calibration_error": signs[of_label] - signs[of_vote].mean(0),
    }


def _half_width(by_example: np.ndarray, jackknife: np.ndarray) -> float:
    """Welch's interval for the sum of the two variances."""
    if len(by_example) < 2:
        return np.nan
    parts = [(by_example.var(ddof=1) / len(by_example), len(by_example) - 1)]
    if len(jackknife):
        parts.append((jackknife.var() * (len(jackknife) - 1), len(jackknife) - 1))
    total = sum(variance for variance, _ in parts)
    if not total:
        return 0.0
    freedom = 1 / sum((variance / total) ** 2 / degrees for variance, degrees in parts)
    return stdtrit(freedom, 0.975) * total**0.5


def _right(votes: np.ndarray, truth: np.ndarray) -> np.ndarray:
    truth = truth[:, 0] if truth.shape[1:] == (1,) else truth
    if truth.shape != votes.shape[1:] or (truth.dtype.kind in "UO") != (votes.dtype.kind in "UO"):
        raise ValueError(
            f"labels must be {votes.shape[1]} classes written like the predictions, not "
            f"{truth.dtype} of shape {truth.shape}."
        )
    return votes == truth


def _classes(values: ArrayLike, name: str) -> np.ndarray:
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [to_numpy(row) for row in values]
    array = to_numpy(values) if isinstance(values, Tensor) else np.asarray(values)
    if array.dtype.kind == "f" and (array != array.round()).any():
        raise ValueError(f"{name} must be classes, not scores or NaN. Take the argmax first.")
    return array
