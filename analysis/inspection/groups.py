"""Groups of test examples on which the model fails. The method is ours.

A group that was searched for looks worse than it is. So one half of the examples finds the groups,
and the other half scores them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from scipy.cluster.hierarchy import linkage, to_tree
from torch import Tensor

from analysis.inspection import gallery, labels
from analysis.inspection.scanning import Scan, scan
from analysis.inspection.subject import Subject
from analysis.neighbours import left_out, nearest, similarities, standardised

_MOST_GROUPS, _MOST_CLASSES = 3, 16
_SMALLEST = 10  # Examples of a group, in each half.
_RARE = 5  # Times as common in testing. Memorising alone makes training examples look different.
_MOST_CLUSTERED = 2000  # Examples.
_CLOSE = 0.8  # This share of a regression's predictions count as right.


class Candidate(NamedTuple):
    """Only the even examples find it. The odd ones join by their layers, and not by labels."""

    merit: float
    member: Tensor
    train_share: float


def groups(subject: Subject) -> xr.Dataset:
    """Which test examples are a `member` of each group, with the weakest group first.

    On the `n_scored` members that played no part in finding it, a group has its `accuracy`.
    Other examples of the same classes have the `expected` one.
    """
    test = scan(subject, "test")
    if len(test.examples) < 8 * _SMALLEST:
        raise ValueError(f"It needs at least {8 * _SMALLEST} test examples.")
    is_right, confidence, classes, tolerance = _marked(subject, test)
    is_scored = torch.arange(len(is_right), device="cpu") % 2 == 1
    usual = _by_class(is_right, classes, ~is_scored)
    overconfidence = confidence - is_right - (confidence - is_right).mean()
    # Neither a hard class nor a doubt that the model itself has is news.
    surprise = (usual - is_right + overconfidence) / 2

    rows: list[tuple[Tensor, dict[str, Any]]] = []
    candidates = [*_predicted(subject, test, surprise), _clustered(subject, test, usual - is_right)]
    for member, in_training in _distinct(candidates):
        if (own := member & is_scored).sum() >= _SMALLEST / 2:
            row = {
                "accuracy": is_right[own].mean().item(),
                "expected": _by_class(is_right, classes, is_scored & ~member)[own].mean().item(),
                "overconfidence": overconfidence[own].mean().item(),
                "n_scored": int(own.sum()),
                "test_share": own.sum().item() / is_scored.sum().item(),
                "train_share": in_training,
                "cohesion": _cohesion(test, member),
            }
            words = {"about": _described(subject, test, member), "is_weak": _is_weak(**row)}
            rows.append((member, row | words))
    rows = [(member, row) for member, row in rows if row["accuracy"] < row["expected"]]
    rows.sort(key=lambda pair: (not pair[1]["is_weak"], pair[1]["accuracy"]))
    found = _assembled(subject, test, rows[:_MOST_GROUPS], is_right)
    return found.assign_attrs(tolerance=tolerance, score_name=subject.score_name)


def _marked(subject: Subject, test: Scan) -> tuple[Tensor, Tensor, Tensor, float]:
    """Whether each answer is right, how sure it is, its class, and a regression's tolerance."""
    outputs, y = test.outputs.float(), test.examples.y
    if not subject.data.targets:
        return (outputs.argmax(1) == y).float(), outputs.softmax(1).amax(1), y, np.nan
    errors = (outputs - y.reshape(outputs.shape)).abs().amax(1)
    tolerance = errors.quantile(_CLOSE).item()
    same = torch.zeros_like(errors)
    return (errors <= tolerance).float(), same, same.long(), tolerance


def _by_class(is_right: Tensor, classes: Tensor, among: Tensor) -> Tensor:
    """For each example, its class's accuracy `among` some. A small class's is near the mean."""
    n = int(classes.max()) + 1
    right = classes[among].bincount(is_right[among], n) + 2 * is_right[among].mean()
    return (right / (classes[among].bincount(minlength=n) + 2))[classes]


def _taught(subject: Subject, test: Scan) -> list[Tensor]:
    """The layers at some training examples, if there are any."""
    if not subject.has_train:
        return [layer[:0] for layer in test.layers]
    return [layer[: max(2000, len(test.outputs))] for layer in scan(subject, "train").layers]


def _predicted(subject: Subject, test: Scan, surprise: Tensor) -> Iterator[Candidate]:
    """In each layer, where surprising failures gather, and where training examples are rare."""
    n, is_finding = len(surprise), slice(0, None, 2)
    for own, taught in zip(test.layers, _taught(subject, test), strict=True):
        design = similarities(standardised(torch.cat([own, taught])))
        is_test = torch.arange(len(design), device="cpu") < n
        is_fitted = torch.arange(len(design), device="cpu") % 2 == 0
        fits = [(is_fitted & is_test, surprise[is_finding], 0.2)]
        if len(taught) >= 4 * _SMALLEST:
            fits.append((is_fitted, is_test[is_fitted].float(), 0.01))
        for rows, targets, penalty in fits:
            left, weights = left_out(design[rows], targets[:, None], penalty)
            scores = (design @ weights)[:, 0]
            scores[rows] = left[:, 0]
            merit, edge = _best_edge(scores[:n][is_finding], surprise[is_finding])
            member = scores >= edge
            in_training = member[~is_test & ~is_fitted].float().mean().item()
            is_rare = member[:n][is_finding].float().mean() > _RARE * in_training
            # A reader can tell what such a group is, so it goes before others like it.
            yield Candidate(2 * merit if is_rare else merit, member[:n], in_training)


def _clustered(subject: Subject, test: Scan, shortfall: Tensor) -> Candidate:
    """Of the clusters in Ward's tree of the earliest layer, the one that falls shortest."""
    n, rows = len(shortfall), standardised(torch.cat([test.layers[0], _taught(subject, test)[0]]))
    known = rows[:n:2][:_MOST_CLUSTERED]
    nodes = to_tree(linkage(known.double().numpy(), "ward"), rd=True)[1]
    sums = shortfall[::2][: len(known)].tolist()
    for node in nodes[len(known) :]:
        sums.append(sums[node.left.id] + sums[node.right.id])
    fitting = [node for node in nodes if _SMALLEST <= node.count <= len(known) / 3] or nodes[:1]
    # A higher power than chance asks for, since a pure cluster says more than a large one.
    best = max(fitting, key=lambda node: sums[node.id] / (node.count + _SMALLEST) ** 0.7)
    cluster = torch.zeros_like(known[:, 0])
    cluster[best.pre_order()] = 1
    member = cluster[nearest(rows, known, 5)[1]].mean(1) > 0.5
    merit = sums[best.id] / (best.count + _SMALLEST) ** 0.5
    return Candidate(merit, member[:n], member[n:].float().mean().item())


def _best_edge(scores: Tensor, surprise: Tensor) -> tuple[float, Tensor]:
    """The score from which the examples' surprise stands out most from chance."""
    scores, order = scores.sort(descending=True)
    sizes = torch.arange(1, len(scores) + 1, device="cpu")
    merits = surprise[order].cumsum(0) / (sizes + _SMALLEST).sqrt()
    merit, place = merits[_SMALLEST - 1 : len(scores) // 3].max(0)
    return merit.item(), scores[_SMALLEST - 1 + place]


def _distinct(candidates: list[Candidate]) -> list[tuple[Tensor, float]]:
    kept: list[tuple[Tensor, float]] = []
    for merit, member, in_training in sorted(candidates, key=lambda own: -own.merit):
        shared = ((member & other).sum() / min(member.sum(), other.sum()) for other, _ in kept)
        if merit > 0 and max(shared, default=0) < 0.5:
            kept.append((member, in_training))
    return kept


def _is_weak(
    accuracy: float,
    expected: float,
    overconfidence: float,
    n_scored: float,
    test_share: float,
    train_share: float,
    cohesion: float,
) -> bool:
    """Every model fails where its classes meet, which is no defect.

    It doubts those examples, it met as many in training, and they are scattered among the others.
    """
    middle = (accuracy + expected) / 2
    least_gap = expected - accuracy - 2 * (middle * (1 - middle) / n_scored) ** 0.5
    is_rare, is_apart = test_share > _RARE * train_share, cohesion > 0.8
    if is_rare:
        return least_gap > (0.02 if is_apart else 0.1)
    if is_apart:
        return least_gap > 0.25
    return least_gap > 0.3 and (overconfidence > 0.3 or accuracy < expected / 3)


def _cohesion(test: Scan, member: Tensor) -> float:
    """The share of members among the members' neighbours, in the earliest layer."""
    rows = standardised(test.layers[0][:_MOST_CLUSTERED])
    member = member[: len(rows)]
    if not member.any():
        return np.nan
    return member[nearest(rows[member], rows, 6)[1][:, 1:]].float().mean().item()


def _described(subject: Subject, test: Scan, member: Tensor) -> str:
    """By the columns that set it apart, or else by its commonest classes."""
    if subject.is_table:
        offsets = standardised(test.inputs.float())[member].mean(0)
        traits = []
        for i in gallery.highest(offsets.abs(), 2).tolist():
            words = ("seldom", "often") if " = " in subject.columns[i] else ("low", "high")
            traits.append(f"{words[int(offsets[i] > 0)]} {subject.columns[i]}")
        return " and ".join(traits)
    if subject.data.targets:
        return ""
    shares = test.examples.y[member].bincount() / member.sum()
    common = gallery.highest(shares, 2, shares > 0)
    pairs = zip(subject.named(common), shares[common].tolist(), strict=True)
    return " and ".join(f"{share:.0%} of class {name}" for name, share in pairs)


def _assembled(
    subject: Subject, test: Scan, rows: list[tuple[Tensor, dict[str, Any]]], is_right: Tensor
) -> xr.Dataset:
    """With each example's prediction and suspicion, and examples of each group and weak class."""
    y, outputs = test.examples.y, test.outputs
    predicted = subject.named(outputs if subject.data.targets else outputs.argmax(1))
    suspicion, likely, _ = labels.judged(subject, test)
    found = test.table(
        label=subject.named(y),
        predicted=predicted,
        is_right=is_right.bool(),
        suspicion=suspicion,
        likely=subject.named(likely),
    )
    members = np.array([member.numpy() for member, _ in rows], bool).reshape(len(rows), len(y))
    found["member"] = ("group", "example"), members
    for name in rows[0][1] if rows else ():
        found[name] = "group", [row[name] for _, row in rows]

    # A group is shown by a random sample, and the others by their most suspect examples.
    shown = {f"group {i}": own.nonzero()[:, 0] for i, (own, _) in enumerate(rows, 1)}
    shown["suspect test labels"] = gallery.highest(suspicion, len(y))
    if not subject.data.targets:
        rates = y.bincount(is_right) / y.bincount()
        for label in gallery.highest(-rates, _MOST_CLASSES, rates.isfinite()).tolist():
            name = f"class {subject.data.classes[label]}"
            shown[name] = gallery.highest(suspicion, len(y), y == label)
    shelves = []
    for title, own in shown.items():
        remarks = [f"says {predicted[row]}" for row in own[: 2 * gallery.PAGE].tolist()]
        shelves.append(gallery.shelf(subject, test, own[: 2 * gallery.PAGE], title, remarks))
    found = found.sortby("example").assign_coords(group=range(1, len(rows) + 1))
    return found.merge(gallery.joined(shelves))
