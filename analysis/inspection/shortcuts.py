"""Does one part of an example decide the answer? G proposes the part, and a swap proves it.

An example gets the part from a donor of another class. The model follows the part if it then names
the donor's class. A few swaps come first, and more only where they could change the verdict. The
method is ours.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from analysis.inspection import gallery
from analysis.inspection.parts import Part, Pool, Swap, proposed
from analysis.inspection.scanning import Scan, scan
from analysis.inspection.subject import BATCH, Subject
from analysis.runtime import generator

_FEWEST, _FEWEST_OF_A_CLASS = 16, 4  # Examples.
_FOLLOWED = 0.15  # A part that is followed less often is no shortcut.
_SHOWN, _TEXTS = 6, 512
_MANY = 4  # Classes. With fewer, a small part of honest evidence can settle the answer.
# The lead from which a part stands out, for donors of all classes and of one: among few classes,
# and among many. Each lies above the highest in healthy networks. The plainest kinds come first.
_LEADS = {
    "place": [(0.33, 0.4), (0.22, 0.32)],
    "level": [(0.6, 0.8), (0.25, 0.55)],
    "ripple": [(0.3, 0.35), (0.2, 0.3)],
    "patch": [(0.3, 0.35), (0.28, 0.32)],
    "grain": [(0.65, 0.7), (0.18, 0.45)],
    "spread": [(0.45, 0.6), (0.2, 0.35)],
    "channel": [(0.85, math.inf), (0.5, math.inf)],
    "region": [(0.9, 0.9), (0.42, 0.7)],
    "column": [(0.5, math.inf), (0.5, math.inf)],
    "columns": [(0.7, math.inf), (0.6, math.inf)],
    "words": [(0.4, 0.6), (0.38, 0.58)],
}


class Trial(NamedTuple):
    """How much more often the donor's class is named, and how far the logits go towards it.

    The share of answers that are `won` for that class ignores those that the swap loses.
    """

    follows: float = math.nan
    pull: float = math.nan
    n: int = 0
    won: float = math.nan


class Proof(NamedTuple):
    part: Part
    label: int | None  # The donors' class, unless they are of all.
    has_many_classes: bool
    own: Trial
    control: Trial = Trial()
    in_test: Trial = Trial()

    @property
    def lead(self) -> float:
        """Honest evidence is spread out, so the next part pulls almost as far."""
        return min(self.own.follows, self.own.pull - 2 * max(0, np.nan_to_num(self.control.pull)))

    @property
    def fades(self) -> bool:
        """Whether the part decides much less when it comes from test examples."""
        own, other = self.own, self.in_test
        if not (other.n and other.follows < 0.6 * own.follows):
            return False
        mean = (own.follows + max(other.follows, 0)) / 2
        error = math.sqrt(mean * (1 - mean) * (1 / own.n + 1 / other.n))
        return own.follows - other.follows > 4 * error

    @property
    def is_ahead(self) -> bool:
        least = _LEADS[self.part.kind][self.has_many_classes][self.label is not None]
        return self.lead >= max(least, 1.5 / math.sqrt(self.own.n))

    @property
    def is_shortcut(self) -> bool:
        is_leak = self.part.telling > max(0.5, 4 / math.sqrt(self.own.n))
        return self.own.follows >= _FOLLOWED and (self.fades or self.is_ahead or is_leak)


def shortcuts(subject: Subject) -> xr.Dataset:
    """Each proposed `part`, how often the model `follows` it, and whether it `is_shortcut`.

    The first part is shown, with its `mask` if it has a fixed place. If it is a shortcut, the test
    `score_without` it has that part of the mean example, or lacks those words. That and the `score`
    are of `n_scored` examples.
    """
    train, test, n = scan(subject, "train"), scan(subject, "test"), max(subject.size, 2 * _FEWEST)
    if (total := len(train.examples)) < 2 * _FEWEST:
        raise ValueError(f"It needs at least {2 * _FEWEST} examples.")
    first, rest = torch.arange(total, device="cpu").tensor_split([min(n, total // 2)])
    tests = torch.arange(len(test.examples), device="cpu")

    @cache
    def donors(label: int | None, is_test: bool = False) -> Pool | None:
        own, rows = (test, tests) if is_test else (train, rest)
        rows = rows if label is None else rows[own.examples.y[rows] == label]
        return _pool(subject, own, rows[:n]) if len(rows) else None

    proposing, receiving = _pool(subject, train, first), donors(None)
    if not receiving or min(len(pool.classes.unique()) for pool in (proposing, receiving)) < 2:
        raise ValueError("Nearly all the examples are of one class.")
    texts = proposing
    if subject.data.vocabulary:  # Counting words is cheap, however costly the model.
        texts = _pool(subject, train, torch.cat([first, rest])[: min(max(n, _TEXTS), total // 2)])

    def proved(part: Part, label: int | None = None) -> Proof:
        own = _tried(part.swap, receiving, donors(label))
        proof = Proof(part, label, len(subject.data.classes) >= _MANY, own)
        if not own.follows >= _FOLLOWED:
            return proof
        control = _tried(part.control, receiving, donors(label), lambda _: proof.is_ahead)
        given = donors(label, True) if subject.has_train else None
        in_test = _tried(part.swap, receiving, given, lambda few: few.follows < 0.8 * own.follows)
        return proof._replace(control=control, in_test=in_test)

    proofs = [proved(part) for part in proposed(proposing, texts)]
    # Once there is a shortcut, only a level could be its plainer cause.
    kinds = ["level"] if any(proof.is_shortcut for proof in proofs) else [*_LEADS]
    proofs += [proved(*candidate) for candidate in _of_one_class(proposing, texts, kinds)]
    if not (proofs := [proof for proof in proofs if proof.own.n]):
        raise ValueError("An example has only one part.")

    best = _plainest([proof for proof in proofs if proof.is_shortcut] or proofs)
    proofs.sort(key=lambda proof: (proof is not best, -proof.own.follows))
    found = _table(subject, proofs).merge(_shown(best.part, receiving, donors(best.label)))
    if best.part.mask is not None:
        axes = [f"axis_{i}" for i in range(best.part.mask.ndim)]
        found["mask"] = axes, best.part.mask.numpy()
    if best.is_shortcut:
        found.update(_scores(best.part, _pool(subject, test, tests[: 4 * n]), proposing))
    return found.assign_attrs(score_name=subject.score_name)


def _plainest(proofs: list[Proof]) -> Proof:
    """Several parts may hold the same cue. This is the plainest that holds most of it."""
    # A cast lies in every place too, but the level is its cause.
    strong = [proof for proof in proofs if proof.is_shortcut and proof.part.kind == "level"]
    proofs = [proof for proof in proofs if proof.label is None] or proofs
    most = max(proof.own.follows for proof in proofs)
    for proof in proofs:
        share = 0.5 if proof.part.kind == "place" else 0.7  # A place is the easiest to act on.
        if proof.own.follows >= min(most, share * most):
            strong.append(proof)
    return min(strong, key=lambda proof: [*_LEADS].index(proof.part.kind))


def _pool(subject: Subject, own: Scan, rows: Tensor) -> Pool:
    fed = subject.fed(own.examples[rows.tolist()])
    classes = fed.y
    if subject.data.targets:
        targets = subject.data.train.y.reshape(len(subject.data.train), -1)[:, 0]
        edges = targets.quantile(targets.new_tensor([0.2, 0.4, 0.6, 0.8]))
        classes = torch.bucketize(fed.y.reshape(len(fed), -1)[:, 0].contiguous(), edges)
    x = fed.x if subject.data.vocabulary else fed.x.float()
    return Pool(subject, rows, x, fed.y, classes, own.outputs[rows].float())


def _of_one_class(pool: Pool, texts: Pool, kinds: list[str]) -> list[tuple[Part, int]]:
    """Of each kind, the class's part that is followed most. Its mark would be lost in the mean."""
    best: dict[str, tuple[float, Part, int]] = {}
    counts = pool.classes.bincount() * (not pool.subject.data.targets)
    for label in (counts >= _FEWEST_OF_A_CLASS).nonzero()[:, 0].tolist():
        donors = pool[(pool.classes == label).nonzero()[:BATCH, 0]]
        for part in proposed(pool, texts, label):
            follows = _tried(part.swap, pool, donors).follows if part.kind in kinds else 0
            if follows > best.get(part.kind, [_FOLLOWED / 2])[0]:
                best[part.kind] = follows, part, label
    return [(part, label) for _, part, label in best.values()]


def _paired(receiving: Pool, donors: Pool) -> Pool:
    """For each donor, an example of another class."""
    is_other = (donors.classes[:, None] != receiving.classes).float()
    source = generator(receiving.subject.seed, "pairs")
    return receiving[torch.multinomial(is_other, 1, generator=source)[:, 0]]


def _tried(
    swap: Swap | None,
    receiving: Pool,
    donors: Pool | None,
    needs_more: Callable[[Trial], bool] = lambda few: few.won >= _FOLLOWED / 3,
) -> Trial:
    """With a quarter of the donors, and with the others if that trial `needs_more`."""
    if not (swap and donors):
        return Trial()
    own, subject = _paired(receiving, donors), receiving.subject
    n = max(_FEWEST, len(own.x) // 4)
    outputs = subject.answers(swap(own[:n], donors[:n]))
    if n >= len(own.x) or not needs_more(_trial(own[:n], donors[:n], outputs)):
        return _trial(own[:n], donors[:n], outputs)
    return _trial(own, donors, torch.cat([outputs, subject.answers(swap(own[n:], donors[n:]))]))


def _trial(own: Pool, donors: Pool, swapped: Tensor) -> Trial:
    def judged(outputs: Tensor) -> tuple[Tensor, float]:
        """Where the donor's label wins, and its mean margin over the example's own."""
        if own.subject.data.targets:
            errors = [(outputs - p.y.reshape(outputs.shape)).square().sum(1) for p in (own, donors)]
            return errors[0] > errors[1], (errors[0] - errors[1]).mean().item()
        margins = outputs.gather(1, donors.y[:, None]) - outputs.gather(1, own.y[:, None])
        return own.subject.among_classes(outputs) == donors.y, margins.mean().item()

    before, whole, after = map(judged, (own.outputs, donors.outputs, swapped))
    pull = (after[1] - before[1]) / (whole[1] - before[1]) if whole[1] > before[1] else 0
    gains = after[0].float() - before[0].float()
    return Trial(gains.mean().item(), pull, len(gains), gains.relu().mean().item())


def _table(subject: Subject, proofs: list[Proof]) -> xr.Dataset:
    rows = [
        {
            "kind": proof.part.kind,
            "name": proof.part.name,
            "donor_class": "" if proof.label is None else subject.data.classes[proof.label],
            "follows": proof.own.follows,
            "follows_control": proof.control.follows,
            "follows_in_test": proof.in_test.follows,
            "lead": proof.lead,
            "n_swaps": proof.own.n,
            "fades": proof.fades,
            "is_shortcut": proof.is_shortcut,
        }
        for proof in proofs
    ]
    return xr.Dataset({name: ("part", [row[name] for row in rows]) for name in rows[0]})


def _shown(part: Part, receiving: Pool, donors: Pool | None) -> xr.Dataset:
    """The first few pairs, whatever the model makes of them."""
    assert donors
    subject, few = receiving.subject, torch.arange(min(_SHOWN, len(donors.x)), device="cpu")
    own = _paired(receiving, donors[few])
    mixed, first = part.swap(own, donors[few]), []
    if part.mask is not None and not subject.is_of_images:
        first = part.mask.nonzero()[:, 0].unique().tolist()
    answers = subject.named(subject.among_classes(subject.answers(mixed)))
    pairs = zip(subject.named(own.y), answers, strict=True)
    captions = [f"{label}\nsays {answer}" for label, answer in pairs]
    given, swapped = (gallery.depicted(subject, x, first) for x in (donors.x[few], mixed))
    given = gallery.captioned(given, "donor", subject.named(donors.y[few]))
    return gallery.joined([given, gallery.captioned(swapped, "with its part", captions)])


def _scores(part: Part, test: Pool, usual: Pool) -> dict[str, float]:
    if part.remove:
        x = part.remove(test)
    else:
        x = part.swap(test, replace(test, x=usual.x.mean(0).expand_as(test.x)))
    before, after = (test.subject.score(z, test.y) for z in (test.outputs, test.subject.answers(x)))
    return {"score": before, "score_without": after, "n_scored": len(x)}
