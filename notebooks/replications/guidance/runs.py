"""A run trains one target in one arm. Experiments share the runs that they have in common.

At six steps a run records its scores, and compares every layer of the target with every layer of
the guide by debiased CKA on test examples. An arm without a guide is compared with the trained one.

The paper gives each arm the best of five learning rates. With several `lr_factors`, a trial on a
seed of its own picks the one with the lowest validation loss. Unless `tuned` is all, only the arms
none, trained and untrained have trials, and each other arm borrows from the one most like it.
"""

import warnings
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import guidance, probing, training
from analysis.data import Split
from analysis.notebook import Setting, kinds
from analysis.runtime import derive_seed, seeded
from replications.guidance.arms import (
    UNGUIDED,
    UNTRAINED,
    Pairs,
    helped,
    hidden_layers,
    paired_layers,
)
from replications.guidance.base import study
from replications.guidance.tasks import Budget, Task, guide_of

study.parameter(
    "lr_factors",
    [1],
    "Multiples of a target's learning rate, of which an arm takes the best.",
    kinds.many(kinds.Positive),
)
study.parameter(
    "tuned",
    "guides",
    "Who chooses among lr_factors: guides (the arms none, trained and untrained) or all.",
    kinds.choice(["guides", "all"]),
)
study.parameter(
    "must_settle",
    False,
    "Whether a claim is tested only if its arms' validation losses have stopped falling.",
    kinds.Flag,
)


def recalibrated(network: nn.Module, examples: Split) -> nn.Module:
    """Batch norm's running statistics lag behind the weights, which makes a deep network's score
    jump from step to step. Recomputing them does not change the training."""
    batch = probing.placed(examples[:500].in_memory().x, network)
    torch.optim.swa_utils.update_bn([batch], network)
    return network


def scores_on(p: Setting, task: Task, network: nn.Module, **splits: Split) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, split in splits.items():
        own = training.evaluate(network, split, batch_size=512, **task.scoring(p))
        found |= {f"{name}_{measure}": value for measure, value in own.items()}
    return found


def layer_similarity(
    p: Setting, target: nn.Module, guide: nn.Module, x: Tensor, pairs: Pairs
) -> dict[str, xr.DataArray]:
    with p.naming(a="the target", b="the guide"):
        similarity = guidance.compare_layers(target, guide, x).similarity
    paired = xr.zeros_like(similarity, bool)
    for guide_layer, target_layer in pairs:
        paired.loc[target_layer, guide_layer] = True
    return {"similarity": similarity, "paired": paired}


def fresh_run(
    p: Setting,
    seed: int,
    task: Task,
    arm: str,
    lr: float,
    share: float | None = None,
    layers: str | None = None,
    on_noise: dict[str, Any] | None = None,
    **options: Any,
) -> SimpleNamespace:
    """Its `curves`, its finished `target`, and the `history` of its guidance if it had any.

    `share` is the part of its budget that the guide had, and the `options` go to `Guidance`.
    """
    seen, test, validation = task.examples(p, seed)
    budget: Budget = task.target.budget(p) | {"lr": lr}
    x, shown = seen[: budget["batch_size"]].in_memory().x, test[:128].in_memory().x
    if share is None:
        share = 0 if arm in UNTRAINED else 1
    guide = guide_of(p, seed, task, share)

    warnings.filterwarnings("ignore", "The guide's cache is full")  # That only costs time.
    batches_recur = task.on_dataset and isinstance(seen, Split) and "noise" not in arm
    with seeded(seed):
        target = task.target.build(p).to(p.device)
        hidden = hidden_layers(guide, x), hidden_layers(target, x)
        pairs = paired_layers(layers or task.layers(p), *hidden)
        setup = helped(p, arm, target, guide, pairs, x, cache=batches_recur, **options)
    if on_noise:
        with p.naming(lr="noise_lr"):
            guidance.align_on_noise(setup.pop("guided"), x, **on_noise, seed=seed)

    def measure(model: nn.Module) -> dict[str, Any]:
        recalibrated(target, seen)
        similarity = layer_similarity(p, target, guide, shown, pairs)
        found = scores_on(p, task, target, train=seen[:500], test=test, validation=validation)
        return {**found, **similarity}

    setup |= {"measure": measure, "at": training.checkpoints(budget["steps"], 7)[1:]}
    with p.naming(lr=task.target.rate):
        curves = training.train(
            data=task.batches(p, seed), **setup, **budget, seed=seed, checkpoints=p
        )
    history = setup["guided"].history() if "guided" in setup else None
    curves = curves.assign(scores_on(p, task, guide, guide=test) | {"learning_rate": lr})
    curves["dissimilarity"] = 1 - history.similarity.mean().item() if history else np.nan
    curves["similarity"] = curves.similarity.astype("float32")  # It is most of the saved file.
    return SimpleNamespace(curves=curves, history=history, target=target.cpu())


@study.shared
def trial(p: Setting, task: Task, arm: str, lr: float, **options: Any) -> xr.Dataset:
    curves = fresh_run(p, derive_seed(p.seed, "trial"), task, arm, lr, **options).curves
    has_diverged = p.excuse("A learning rate that diverged in its trial was passed over.")
    lowest = curves.validation_loss.fillna(np.inf).min()
    return xr.Dataset({"loss": np.inf if has_diverged else lowest})


def most_like(arm: str) -> str:
    if arm in UNGUIDED:
        return "none"
    return "untrained" if arm in UNTRAINED else "trained"


def rate_of(p: Setting, task: Task, arm: str, but: Mapping[str, Any] = {}, **options: Any) -> float:
    guided_lr = None if arm in UNGUIDED else task.guided_lr(p)
    given = guided_lr or task.target.budget(p)["lr"]
    rates = [factor * given for factor in p.lr_factors]
    if len(rates) == 1:
        return rates[0]
    if p.tuned == "all":
        return min(rates, key=lambda lr: trial(p.but(**but), task, arm, lr, **options).loss)
    return min(rates, key=lambda lr: trial(p, task.like or task, most_like(arm), lr).loss)


@study.shared
def kept_run(p: Setting, seed: int, task: Task, arm: str, lr: float) -> SimpleNamespace:
    return fresh_run(p, seed, task, arm, lr)


def finished(p: Setting, seed: int, task: Task, arm: str) -> SimpleNamespace:
    return kept_run(p, seed, task, arm, rate_of(p, task, arm))


@study.shared
def curves_of(
    p: Setting, seed: int, task: Task, arm: str, lr: float, keep: bool, **options: Any
) -> xr.Dataset:
    if keep:
        return kept_run(p, seed, task, arm, lr).curves
    return fresh_run(p, seed, task, arm, lr, **options).curves


def run(
    p: Setting, seed: int, task: Task, arm: str, but: Mapping[str, Any] = {}, **options: Any
) -> xr.Dataset:
    """Its curves, with the parameters in `but` changed. A target may be large, so few are kept."""
    keep = arm in task.kept and not options and not p.differences(but)
    lr = rate_of(p, task, arm, but, **options)
    curves = curves_of(p.but(**but), seed, task, arm, lr, keep, **options)
    return curves.assign(must_settle=p.must_settle)


def scored(p: Setting, seed: int, task: Task, arm: str, **options: Any) -> xr.Dataset:
    """As `run`, but only the target's scores and its learning rate."""
    curves = run(p, seed, task, arm, **options)
    wanted = "train_", "test_", "validation_", "learning_rate", "must_settle"
    return curves[[name for name in curves if str(name).startswith(wanted)]]
