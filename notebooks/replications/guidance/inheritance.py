"""Whether a target inherits its own guide's errors, or its invariance."""

import copy
from collections.abc import Iterable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import guidance, plotting, training
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim, pair
from analysis.notebook.estimates import Work
from replications.guidance.arms import THREE
from replications.guidance.base import study
from replications.guidance.costs import cost_of
from replications.guidance.figures import arm_dots
from replications.guidance.images import MAIN, image_examples, named, usable
from replications.guidance.judging import last
from replications.guidance.other_guides import UNDER_VIT
from replications.guidance.runs import finished
from replications.guidance.tasks import Task, guide_of

study.parameter("shift", 2, "Pixels by which shift_invariance moves the images.", kinds.Whole)

COUPLES = [
    ("guide", "ViT"),
    ("under guide", "under ViT"),
    ("taught by guide", "taught by ViT"),
    ("unguided", "under guide"),
    ("guide", "under guide"),
    ("ViT", "under guide"),
    ("ViT", "under ViT"),
    ("guide", "under ViT"),
]


def logits(p: Setting, network: nn.Module, x: Tensor | Split) -> Tensor:
    # Finished targets wait on the CPU, and are shared.
    return training.predict(copy.deepcopy(network).to(p.device), x, batch_size=512).cpu()


def consistency_cost(p: Setting) -> list[Work]:
    return cost_of(p, MAIN, ["none", *UNDER_VIT.kept]) + cost_of(p, UNDER_VIT, UNDER_VIT.kept)


@study.experiment(
    needs=lambda p: usable(p, p.vit_model, images=True, classes=True), cost=consistency_cost
)
def error_consistency(p: Setting, seed: int) -> dict[str, xr.DataArray]:
    """Does a target make the same mistakes as its guide?

    Cohen's κ says how much more often two models are right and wrong together than their accuracies
    imply. We use two trained guides, the usual one and a vision transformer (ViT). The paper finds
    that targets under two guides agree about as much as the guides do, and more than targets that
    are taught by them through distillation. If a target inherited its guide's errors, it would also
    be closer to that guide than to the other.
    """
    test = image_examples(p, seed).test
    networks = {"unguided": finished(p, seed, MAIN, "none").target}
    for name, task in {"guide": MAIN, "ViT": UNDER_VIT}.items():
        networks[name] = guide_of(p, seed, task, 1)
        networks[f"under {name}"] = finished(p, seed, task, "trained").target
        networks[f"taught by {name}"] = finished(p, seed, task, "distillation").target
    best = [logits(p, network, test).topk(p.top).indices for network in networks.values()]
    right = [(guesses == test.y[:, None]).any(1) for guesses in best]
    kappa = [[guidance.error_consistency(a, b) for b in right] for a in right]
    return {"kappa": xr.DataArray(kappa, {"a": list(networks), "b": list(networks)})}


def agreement(result: xr.Dataset, a: str, b: str) -> xr.DataArray:
    return result.kappa.sel(a=a, b=b, drop=True)


@error_consistency.claims
def error_consistency_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    kappa = partial(agreement, result)
    guided = kappa("under guide", "under ViT")
    yield claims.greater(
        "Two guided targets err more alike than a guided and an unguided one",
        guided,
        kappa("unguided", "under guide"),
        "κ between the targets under the two guides, against κ with the unguided target",
    ).paper("Fig. 3", "κ 0.49 against 0.036", effect=0.454)
    yield claims.greater(
        "Two guided targets err more alike than two distilled ones",
        guided,
        kappa("taught by guide", "taught by ViT"),
        "κ between the targets under the two guides, against those distilled from them",
    ).paper("Figs. 3 and 13", "κ 0.49 against 0.26", effect=0.23)
    yield claims.within(
        "Two guided targets err as alike as their guides do",
        guided,
        kappa("guide", "ViT"),
        "κ between the targets, against κ between the guides",
        margin=0.1,
    ).paper("Fig. 3", "κ 0.49 against 0.53", effect=-0.04)
    yield claims.greater(
        "A target errs more like its own guide than like the other",
        (kappa("guide", "under guide") + kappa("ViT", "under ViT")) / 2,
        (kappa("ViT", "under guide") + kappa("guide", "under ViT")) / 2,
        "κ with its own guide against κ with the other, averaged over both targets",
    )


@error_consistency.figure
def error_consistency_figure(result: xr.Dataset, p: Setting) -> None:
    """Agreement on errors between the two trained guides, the targets under them, and the targets
    that they taught by distillation."""
    couples = {f"{a} and {b}": agreement(result, a, b) for a, b in COUPLES if a in result.a}
    kappa = xr.Dataset(couples).to_dataarray("models", "Cohen's κ")
    plotting.ranked(kappa, "models", highest=True, ax=plotting.wide_panel(7))


def invariant_network(p: Setting) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in pairwise([p.data.shape[0], 8, 16, 32]):
        convolution = nn.Conv2d(before, after, 3, padding=1, padding_mode="circular")
        layers += [convolution, nn.BatchNorm2d(after), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32, len(p.data.classes)))


def dense_network(p: Setting) -> nn.Module:
    return named(p, "mlp", depth=4, normalised=True)


def under(name: str) -> Task:
    build = invariant_network if name == "invariant" else dense_network
    guide = MAIN.guide._replace(build=build)
    return MAIN._replace(name=name, guide=guide, like=MAIN, kept=["trained"])


def steadiness(p: Setting, network: nn.Module, x: Tensor) -> float:
    """The share of its predictions that a shift leaves as they were."""
    before = logits(p, network, x).argmax(1)
    moved = (x.roll(by, axis) for by in (-p.shift, p.shift) for axis in (2, 3))
    is_kept = torch.stack([logits(p, network, own).argmax(1) == before for own in moved])
    return is_kept.double().mean().item()


@study.experiment(
    guide=["none", "invariant", "dense"],
    needs=lambda p: usable(p, images=True, classes=True),
    cost=lambda p: cost_of(p, MAIN, ["none"]) + cost_of(p, under("invariant"), THREE[:2]),
)
def shift_invariance(p: Setting, seed: int, guide: str) -> dict[str, float]:
    """Does a guide that ignores shifts of the image teach its target to ignore them?

    A reviewer asked whether a known bias passes over, and the protocol is ours. Circular
    convolutions without strides, followed by a global mean, ignore a circular shift exactly. We
    count the predictions that survive a shift in each of four directions. A better model may be
    steadier anyway, so the control is a dense guide with as many layers and no such invariance.
    Both guides are trained.
    """
    x = image_examples(p, seed).test[:1000].in_memory().x
    if guide == "none":
        found, by_guide = finished(p, seed, MAIN, "none"), np.nan
    else:
        found = finished(p, seed, under(guide), "trained")
        by_guide = steadiness(p, guide_of(p, seed, under(guide), 1), x)
    own = steadiness(p, found.target, x)
    return {"kept": own, "kept_by_guide": by_guide, "test_accuracy": last(found.curves).item()}


@shift_invariance.claims
def shift_invariance_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    statement = "The invariant guide keeps its predictions under a shift"
    own = result.kept_by_guide.sel(guide="invariant")
    yield claims.exact(statement, own, 1, "share kept, up to ties in rounding", tolerance=0.002)
    for control, words in [("none", "an unguided one"), ("dense", "one under a dense guide")]:
        arms = ["invariant", control]
        made = claims.greater(
            f"Under an invariant guide, a target keeps more predictions than {words}",
            *pair(result.kept, guide=arms),
            f"share of predictions kept, invariant against {control}",
        )
        learned = result.test_accuracy.sel(guide=arms) > p.top / len(p.data.classes)
        reason = (
            "A target is at chance, and one that ignores its input keeps them all. Raise steps."
        )
        yield made.reviewer("A review").given(learned, reason)


@shift_invariance.figure
def shift_invariance_figure(result: xr.Dataset, p: Setting) -> None:
    """The share of predictions that a shift leaves as they were, and the accuracy without one."""
    titles = {
        "kept_by_guide": "the guide's predictions kept",
        "kept": "the target's predictions kept",
        "test_accuracy": "the target's test accuracy",
    }
    for ax, (name, title) in zip(plotting.panels(3, sharey=True), titles.items(), strict=True):
        arm_dots(result[name], "guide", ax)
        ax.set(title=title, xlabel="guide", ylabel="share of test examples")
        ax.label_outer()
