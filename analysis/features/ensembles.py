"""Train the members of an ensemble, and measure how often they agree."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from analysis import checks, probing, training
from analysis.data import Split
from analysis.probing import torch_internals
from analysis.progress import progress
from analysis.runtime import CPU, derive_seed, generator, to_numpy

SUBSETS = ["disjoint", "pooled", "shared"]
_BINS = 10
_MOST_GROUPS = 20  # Of models, left out in turn.
_RANGES = {"gap": (-1, 1), "calibration_error": (0, 2)}  # The others are shares.
_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Identity)
# Other options, such as a clipped norm, would tie the members together.
_SEPARABLE = {"checkpoints", "steps", "batch_size", "lr", "optimizer", "weight_decay", "schedule"}
_MOST_WEIGHTS = 2**20  # Of one member. A larger one keeps the processor busy by itself.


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
    `options`, such as lr, go to `training.train`. Plain MLPs of one shape are `stacked` and trained
    together, which gives the same weights up to rounding.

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

    groups = defaultdict(list)
    for i, member in enumerate(members):
        shape = _stackable_shape(member, data, options) if stacked else None
        groups[shape or i].append(i)
    for group in progress(groups.values(), "members"):
        if len(group) > 1:
            together = [members[i] for i in group]
            _train_stacked(together, data, rows[group], [seeds[i] for i in group], options)
        else:
            training.train(members[group[0]], data[rows[group[0]]], seed=seeds[group[0]], **options)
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
    partial = [without(group) for group in groups] if n_models > 2 else []
    result: dict[str, float] = {}
    for name, values in _by_example(alike, right).items():
        mean, half = values.mean(), _half_width(values, np.array([p[name] for p in partial]))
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
    try:
        from scipy.special import stdtrit
    except ImportError:  # The GPU tests run on machines that have little more than torch.
        return np.nan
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


def _stackable_shape(model: nn.Module, data: Split, options: Mapping[str, Any]) -> Hashable | None:
    """What members must have in common to be stacked, or None if this one cannot be."""
    if type(model) is not nn.Sequential or options.keys() - _SEPARABLE or data.y.ndim != 1:
        return None
    layers = _after_flattening(model)
    weights = [p for layer in layers for p in layer.parameters()]
    plain = (
        (data.x.ndim == 2 or len(layers) < len(model))
        and data.x.is_floating_point()
        and not data.y.is_floating_point()
        and [m.out_features for m in layers if type(m) is nn.Linear][-1:] != [1]
        and all(
            type(m) in _ELEMENTWISE or (type(m) is nn.Linear and m.bias is not None) for m in layers
        )
        and not any(map(torch_internals.has_hooks, model.modules()))
        and all(p.requires_grad for p in weights)
        and len(weights) == len(list(model.parameters()))  # None is tied.
        and 0 < sum(p.numel() for p in weights) <= _MOST_WEIGHTS
    )
    return (tuple(map(repr, layers)), probing.placement(model)) if plain else None


def _train_stacked(
    members: Sequence[Any], data: Split, rows: Tensor, seeds: list[int], options: Mapping[str, Any]
) -> None:
    """As `training.train` would train member i on data[rows[i]] with seeds[i]."""
    device, dtype = probing.placement(members[0])
    used, rows = rows.unique(return_inverse=True)
    stack = _Stack(members, data.x[used].flatten(1).to(device, dtype))
    labels = data.y[used].to(device)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        orders = [training.epochs(rows.shape[1], options["batch_size"], seed) for seed in seeds]
        for epoch in zip(*orders, strict=True):
            visited = torch.stack([own[order] for own, order in zip(rows, epoch, strict=True)], 2)
            for batch in visited.to(device):
                yield batch, labels[batch]

    def stacked_loss(logits: Tensor, y: Tensor) -> Tensor:
        """With the sum's gradient and the worst member's value, which shows if one diverges."""
        each = cross_entropy(logits, y.T, reduction="none").mean(1)
        return (each - each.detach()).sum() + each.detach().amax()

    training.train(stack, batches(), loss=stacked_loss, **options)
    stack.write_back()


class _Stack(nn.Module):
    """Takes the rows (example, member) of its inputs, and gives (member, class, example).

    With the examples last, no product has only a few columns, which is several times as slow.
    """

    def __init__(self, members: Sequence[nn.Sequential], inputs: Tensor) -> None:
        super().__init__()
        self.inputs = inputs
        self.columns = list(zip(*map(_after_flattening, members), strict=True))
        self.weights, self.biases = nn.ParameterDict(), nn.ParameterDict()
        for i, column in enumerate(self.columns):
            if isinstance(column[0], nn.Linear):
                self.weights[str(i)] = nn.Parameter(torch.stack([m.weight for m in column]))
                self.biases[str(i)] = nn.Parameter(torch.stack([m.bias[:, None] for m in column]))

    def forward(self, rows: Tensor) -> Tensor:
        x = self.inputs.index_select(0, rows.T.flatten()).unflatten(0, rows.T.shape).mT
        for i, column in enumerate(self.columns):
            if str(i) in self.weights:
                x = torch.baddbmm(self.biases[str(i)], self.weights[str(i)], x)
            else:
                x = column[0](x)
        return x

    @torch.no_grad()
    def write_back(self) -> None:
        for i in self.weights:
            for member, layer in enumerate(self.columns[int(i)]):
                layer.weight.copy_(self.weights[i][member])
                layer.bias.copy_(self.biases[i][member, :, 0])


def _after_flattening(model: nn.Sequential) -> list[Any]:
    layers = list(model)
    return layers[1:] if layers and repr(layers[0]) == repr(nn.Flatten()) else layers
