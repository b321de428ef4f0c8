"""Train the members of an ensemble, each on its own examples."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing, training
from analysis.data import Split
from analysis.features import stacking
from analysis.progress import progress
from analysis.runtime import CPU, derive_seed, generator, to_numpy

SUBSETS = ["disjoint", "pooled", "shared"]


def train_ensemble(
    models: Iterable[nn.Module],
    data: Any,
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
    if not isinstance(data, Split):
        if not isinstance(data, tuple) or len(data) != 2:
            raise TypeError(
                "Subsets are drawn from data in memory. Pass a Split or an (x, y) tuple."
            )
        probing.count_examples(data)
        data = Split(*map(probing.as_tensor, data))
    size = max(len(data) // len(members), 1) if n_examples is None else n_examples
    rows = _rows(len(data), len(members), checks.whole("n_examples", size), subsets, pool, seed)
    seeds = [derive_seed(seed, "member", i) for i in range(len(members))]
    options |= {"steps": steps, "batch_size": checks.whole("batch_size", batch_size)}

    groups = defaultdict(list)
    for i, member in enumerate(members):
        shape = stacking.shape_of(member, data, options) if stacked else None
        groups[shape or i].append(i)
    for group in progress(groups.values(), "members"):
        if len(group) > 1:
            together = [members[i] for i in group]
            stacking.train(together, data, rows[group], [seeds[i] for i in group], options)
        else:
            training.train(members[group[0]], data[rows[group[0]]], seed=seeds[group[0]], **options)
    task = options.get("task")
    fits = [
        training.evaluate(m, data[own], task=task) for m, own in zip(members, rows, strict=True)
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
