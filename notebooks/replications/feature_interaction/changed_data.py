"""What breaks the equality? Each experiment changes the data, in training and testing alike."""

from collections.abc import Iterable, Iterator

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from analysis.data import Split
from analysis.notebook import Setting, claims, kinds, scores
from analysis.notebook.claims import Claim
from replications.feature_interaction.base import if_fitted, inputs, numbers_only, study
from replications.feature_interaction.gaps import (
    beside_table_1,
    draw_gaps,
    equal,
    in_table_1,
    wider,
)
from replications.feature_interaction.measures import at_highest
from replications.feature_interaction.small_ensembles import small_cost, votes_on

study.parameter(
    "merged_classes", [2, 3, 5], "Numbers of classes in merging.", kinds.many(kinds.whole(2))
)
study.parameter(
    "code_counts",
    [10, 30, 100, 300, 3000],
    "Numbers of rare codes in rare_codes.",
    kinds.several(kinds.Whole),
)
study.parameter("noise_share", 0.3, "Of the labels redrawn in label_noise.", kinds.Share)


CODE_LENGTH = 32
CODED_SHARE = 0.3


def class_counts(p: Setting) -> list[int]:
    most = len(p.data.classes)
    return sorted({min(count, most) for count in [*p.merged_classes, most]})


@study.experiment(
    classes=class_counts,
    needs=scores.needs_classes,
    cost=lambda p: small_cost(p, len(class_counts(p))),
)
def merging(p: Setting, seed: int, classes: int) -> xr.Dataset:
    """Does agreement still equal accuracy when classes are merged?

    The paper finds that it does, and does not give its grouping. We replace a label by its
    remainder after division by the new number of classes, and train a small ensemble on each
    version.
    """
    data = inputs(p)
    train, test = (Split(split.x, split.y % classes) for split in (data.train, data.test))
    return votes_on(p, seed, train, test, classes)


@merging.claims
def merging_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for n in result.classes.values:
        statement = f"With {n} classes, agreement equals accuracy"
        yield in_table_1(equal(p, statement, result.sel(classes=n), prefix="small_"), n)


@merging.figure
def merging_figure(result: xr.Dataset, p: Setting) -> Iterator[pd.DataFrame]:
    """For each number of classes: agreement against accuracy, the gap, and the members' fit."""
    draw_gaps(p, result, "classes")
    yield beside_table_1(result, "classes")


def has_colour(p: Setting) -> bool:
    x = p.data.train.x
    return x.ndim == 4 and x.shape[1] == 3 and not torch.equal(x[:, 1], x[:, 2])


def blueness(p: Setting, raw: Split) -> Tensor:
    sums = raw.x.reshape(*raw.x.shape[:2], -1).sum(2)
    return (sums[:, 2] / sums.sum(1)).nan_to_num(1 / 3) if has_colour(p) else sums[:, -1]


@study.experiment(fifth=["random", *"12345"], needs=numbers_only, cost=lambda p: small_cost(p, 6))
def repartition(p: Setting, seed: int, fifth: str) -> xr.Dataset:
    """Does the equality break within a narrow part of the data?

    The paper sorts images by blue's share of their total intensity, and cuts them into fifths.
    Members are trained and tested within one fifth, and in three of the five it finds a gap. Data
    without colour cannot test that claim, and is cut by brightness or by its last column. Our
    control is a random fifth.
    """

    def part(split: Split, raw: Split) -> Split:
        order = torch.randperm(len(split))  # Also breaks ties.
        if fifth == "random":
            return split[order.tensor_split(5)[0]]
        order = order[blueness(p, raw)[order].argsort(stable=True)]
        return split[order.tensor_split(5)[int(fifth) - 1]]

    data = inputs(p)
    found = votes_on(p, seed, part(data.train, p.data.train), part(data.test, p.data.test))
    return found.assign(by_blue=has_colour(p))


@repartition.claims
def repartition_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    fifths, random = abs(result.gap).drop_sel(fifth="random"), abs(result.gap).sel(fifth="random")
    by_blue = result.by_blue.all().item()
    statement = "In some fifth by the share of blue, agreement parts from accuracy"
    control = "|gap| of the worst fifth, against the margin"
    claim = claims.greater(statement, at_highest(fifths, "fifth"), p.margin, control)
    claim = claim.paper("Table 1", "gaps of 0.08, 0.07, 0.10, 0.05, 0.05", effect=0.1 - p.margin)
    claim = claim.given(
        random.mean() <= p.margin,
        "The gap passes the margin in a random fifth too. Change small_examples or subsets.",
    )
    claim = if_fitted(p, claim, result, "small_")
    yield claim.given(
        by_blue, "The data has no colour, and so no share of blue. Set dataset to cifar10."
    )

    measure = "the share of blue" if by_blue else "brightness or the last column"
    statement = f"Fifths by {measure} have wider gaps than a random fifth"
    claim = claims.greater(statement, fifths.mean("fifth"), random, "mean |gap|")
    yield if_fitted(p, claim, result, "small_")


@repartition.figure
def repartition_figure(result: xr.Dataset, p: Setting) -> Iterator[pd.DataFrame]:
    """Within each fifth: agreement against accuracy, the gap, and the members' fit."""
    if "by_blue" in result and result.by_blue.all():
        draw_gaps(p, result, "fifth", "fifth, by share of blue")
        yield beside_table_1(result, "fifth")
    else:
        draw_gaps(p, result, "fifth", "fifth, by brightness or last column")


def flat_inputs(p: Setting) -> None:
    numbers_only(p)
    if p.is_fixed or (p.model, p.depth) != ("mlp", 2):
        p.note("rare_codes trains new MLPs of depth 2, whatever model, depth and weights are.")


@study.experiment(
    codes=lambda p: p.code_counts,
    needs=flat_inputs,
    cost=lambda p: small_cost(p.but(model="mlp", depth=2), len(p.code_counts)),
)
def rare_codes(p: Setting, seed: int, codes: int) -> xr.Dataset:
    """Do many rare patterns in the data open the gap, as the paper's model predicts?

    This change is ours. We add 32 inputs, which are zero for 70% of the examples. The rest carry
    one of some fixed random codes, which then sets the label. With many codes a member sees each
    one seldom, as with the rare features of the model. Codes are no image, so the members are MLPs.

    The calibration error says how far the shares of the members' votes are from the frequencies
    with which those votes are right.
    """
    table = torch.randn(codes, CODE_LENGTH)
    meanings = torch.randint(1, len(p.data.classes), (codes,))

    def marked(split: Split) -> Split:
        code = torch.randint(codes, (len(split),))
        carries = torch.rand(len(split)) < CODED_SHARE
        x = torch.cat([split.x.flatten(1), table[code] * carries[:, None]], dim=1)
        return Split(x, meanings[code].where(carries, split.y))

    data, as_mlps = inputs(p), p.but(model="mlp", depth=2, weights=None)
    return votes_on(as_mlps, seed, marked(data.train), marked(data.test))


@rare_codes.claims
def rare_codes_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    ends = [p.code_counts[-1], p.code_counts[0]]
    for measure, outcome in [("gap", "open the gap"), ("calibration_error", "break calibration")]:
        yield wider(p, f"Many rare codes {outcome}", result, measure, "small_", codes=ends)


@rare_codes.figure
def rare_codes_figure(result: xr.Dataset, p: Setting) -> None:
    """For each number of codes: agreement against accuracy, the gap, the calibration error, and the
    members' fit."""
    draw_gaps(p, result, "codes", beside=["calibration_error", "train_accuracy"])


@study.experiment(
    redrawn=lambda p: [0.0, p.noise_share],
    needs=scores.needs_classes,
    cost=lambda p: small_cost(p, 2),
)
def label_noise(p: Setting, seed: int, redrawn: float) -> xr.Dataset:
    """Do noisy labels open the gap?

    This change is ours. A share of the labels is drawn anew. No member can foresee that on the test
    set, while the members may still agree on the true class. The calibration error says how far the
    shares of their votes are from the frequencies with which those votes are right.
    """

    def noisy(split: Split) -> Split:
        drawn = torch.randint_like(split.y, len(p.data.classes))
        return Split(split.x, drawn.where(torch.rand(len(split)) < redrawn, split.y))

    data = inputs(p)
    return votes_on(p, seed, noisy(data.train), noisy(data.test))


@label_noise.claims
def label_noise_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    ends = [p.noise_share, 0.0]
    for measure, outcome in [("gap", "opens the gap"), ("calibration_error", "breaks calibration")]:
        yield wider(p, f"Label noise {outcome}", result, measure, "small_", redrawn=ends)


@label_noise.figure
def label_noise_figure(result: xr.Dataset, p: Setting) -> None:
    """With true and noisy labels: agreement against accuracy, the gap, the calibration error, and
    the members' fit."""
    beside = ["calibration_error", "train_accuracy"]
    draw_gaps(p, result, "redrawn", "share of labels redrawn", beside)
