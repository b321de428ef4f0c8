"""The readings in plain sentences: the defects with what to do, the score, and what is sound."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr

from analysis.data.containers import listed
from analysis.inspection import gallery

DEAD = 0.99  # Of a layer's units.
_COPIED = 0.01  # Of the test examples.
_SHOWN = 6  # Examples on each shelf.

_SCORES = {"r2": ("R²", ".3f"), "accuracy": ("accuracy", ".1%")}
_STATUSES = ["defect", "score", "healthy", "not checked", "note"]
_COLUMNS = ["status", "reading", "defect", "text", "advice"]
_PICTURED = {"mask", "dead_share", "train_accuracy", "train_r2"}
_NO_SHIFT = "It was not scored on data from elsewhere. Give some, with labels, as “shifted”."
_BROKEN = "Mend the dead layer or the scale of the inputs first."
_CURES = {
    "column": "drop the column",
    "columns": "drop these columns",
    "words": "delete it from the texts",
    "level": "subtract each example's own mean",
    "spread": "divide each example by its own deviation",
    "ripple": "filter out this frequency",
    "grain": "blur the examples a little",
    "patch": "paste such patches onto the training images of all classes",
}


class Verdict(NamedTuple):
    """Only a defect has `advice`. Its examples are on these `shelves` of the reading."""

    text: str
    advice: str = ""
    shelves: tuple[str, ...] = ()
    is_open: bool = False  # Whether the check could not decide.


def findings(readings: Mapping[str, xr.Dataset], skipped: Mapping[str, str] = {}) -> xr.Dataset:
    """text(finding), with its `status`, its `reading`, and any `defect` and `advice`.

    The statuses come in the order "defect", "score", "healthy", "not checked" and "note". `skipped`
    says why readings are missing. The examples along `shown` each `illustrate` a defect.
    """
    rows, shelves = [], []
    if "health" in readings:
        verdicts = _dead_layer(readings["health"]), _wrong_scale(readings["health"])
        if any(verdict and verdict.advice for verdict in verdicts):
            # A model that hardly works would pass these checks, whatever it has learned.
            skipped = {**skipped, **dict.fromkeys(["shortcuts", "groups"], _BROKEN)}
    for defect, (name, check) in _DEFECTS.items():
        if name in skipped:
            text = f"There was no check for the defect “{defect}”. {skipped[name]}"
            rows.append(("not checked", name, "", text, ""))
        elif name in readings and (verdict := check(readings[name])):
            status = "not checked" if verdict.is_open else "healthy"
            status, named = ("defect", defect) if verdict.advice else (status, "")
            rows.append((status, name, named, verdict.text, verdict.advice))
            if verdict.shelves:
                shown = gallery.on(readings[name], verdict.shelves, _SHOWN)
                shelves.append(shown.assign(illustrates=xr.full_like(shown.shelf, defect, "U20")))
    for name, (status, describe) in _DESCRIBERS.items():
        if name in readings:
            rows += [(status, name, "", text, "") for text in describe(readings[name])]
    if "performance" in readings and "shift" not in readings:
        rows.append(("not checked", "shift", "", _NO_SHIFT, ""))
    rows.sort(key=lambda row: _STATUSES.index(row[0]))
    columns = zip(_COLUMNS, np.array(rows, str).reshape(-1, len(_COLUMNS)).T, strict=True)
    found = xr.Dataset({name: ("finding", values) for name, values in columns})
    for name in found.reading.values[found.defect != ""]:  # What else their pictures need.
        found.update({k: v for k, v in readings[name].items() if k in _PICTURED})
    return found.merge(gallery.joined(shelves))


def _score(found: xr.Dataset, prefix: str) -> tuple[xr.DataArray, str, str]:
    """The values, their name for a reader, and their format."""
    name = "r2" if f"{prefix}_r2" in found else "accuracy"
    return found[f"{prefix}_{name}"], *_SCORES[name]


def _dead_layer(found: xr.Dataset) -> Verdict | None:
    own, fresh = found.dead_share
    if not own.size:
        return None
    if not (dead := np.flatnonzero(own >= DEAD)).size:
        return Verdict("No layer is dead.")
    later = f" {len(dead) - 1} later layers are dead too." if len(dead) > 1 else ""
    name = gallery.names_along(own, "layer")[dead[0]]
    return Verdict(
        f"Layer {name} is dead: {own[dead[0]]:.0%} of its units "
        f"respond to no example, against {fresh[dead[0]]:.0%} in re-initialised copies.{later}",
        "Train again with a lower learning rate, or put a normalisation layer before it.",
    )


def _shortcut(found: xr.Dataset) -> Verdict:
    first, (word, form) = found.isel(part=0), _SCORES[found.score_name]
    if not first.is_shortcut:
        n = found.n_swaps.max().item()
        return Verdict(f"No shortcut stands out when likely parts of {n} examples are swapped.")
    donor = "an example of another class raises the share of answers for that class"
    if label := first.donor_class.item():
        donor = f"an example of class {label} raises the share of answers for that class"
    if word != "accuracy":
        donor = "another example raises the share of answers that are nearer to its target"
    against, names = "", ["follows", "follows_in_test", "follows_control"]
    follows, in_test, control = (100 * first[name].clip(min=0) for name in names)
    if first.fades:
        against = f" From a test example it does so by only {in_test:.0f}."
    elif control.notnull():
        against = f" The next best part does so by {control:.0f}."
    cure = _CURES.get(first.kind.item(), "shuffle this part among the training examples")
    return Verdict(
        f"It leans on a shortcut: {first['name'].item()}. Swapping that in from {donor} by "
        f"{follows:.0f} points.{against} With the part neutralised, its {word} on "
        f"{found.n_scored:,} test examples goes from {found.score:{form}} to "
        f"{found.score_without:{form}}.",
        f"Only you can tell whether this is honest evidence. If not, {cure}, and train again.",
        tuple(dict.fromkeys(found.shelf.values)),
    )


def _duplicates(found: xr.Dataset) -> Verdict:
    n, (word, form) = int(found.is_copy.sum()), _SCORES[found.score_name]
    known = f"one of the {found.n_train:,} training examples, exactly or nearly"
    if not n:
        return Verdict(f"No test example repeats {known}.")
    text = f"{n:,} test {'examples repeat' if n > 1 else 'example repeats'} {known}."
    if found.score_without.notnull():
        text += f" Without {'them' if n > 1 else 'it'}, its {word} is {found.score_without:{form}}."
    if n < max(3, _COPIED * found.example.size):
        return Verdict(text)
    return Verdict(
        f"{text} They are {found.is_copy.mean():.1%} of the test set, and on them it is "
        f"{found.score_of_copies:{form}}.",
        "Report the score without them. Split the data again, with all copies on the same side.",
        tuple(dict.fromkeys(found.shelf.values)),
    )


def _label_errors(found: xr.Dataset) -> Verdict:
    split = "training" if found.split == "train" else "test"
    ranked = f"The {found.example.size:,} {split} labels are ranked by suspicion"
    if "is_noisy" not in found:
        return Verdict(f"{ranked}, but a wrong target cannot be told from noise.", is_open=True)
    clear = f"{found.n_clear.item():,} {split} examples"
    if not found.is_noisy:
        if found.clear_errors > 0.03:
            return Verdict(f"{ranked}, but wrong ones cannot be told from hard ones.", is_open=True)
        return Verdict(
            f"Of the clearest {clear}, {found.clear_errors:.1%} look mislabelled. {ranked}, and "
            f"the votes go against {(found.label != found.likely).mean():.1%} of them."
        )
    text = (
        f"Some labels look wrong. Of the {clear} whose neighbours agree most on a class, "
        f"{found.clear_errors:.1%} have another label."
    )
    if "mixed" in found:
        voted, given = found.mixed.values
        text = (
            f"Some labels look wrong. Of the {clear} that are most clearly of class "
            f"{voted}, {found.clear_errors:.1%} are labelled {given}."
        )
    advice = "Check the suspects from the top, until most are right. Correct them, and train again."
    return Verdict(text, advice, ("suspect labels",))


def _weak_group(found: xr.Dataset) -> Verdict:
    if not found.group.size:
        return Verdict("No group of test examples does worse than its classes.")
    first, right = found.isel(group=0), "right"
    if not np.isnan(found.tolerance):
        right = f"to within {found.tolerance:.3g}"
    about = f" ({first.about.item()})" if first.about.item() else ""
    group = f"{first.member.sum().item():,} test examples{about}"
    scores = (
        f"Of the {first.n_scored.item():,} that played no part in finding it, it gets "
        f"{first.accuracy:.0%} {right}, against {first.expected:.0%} of comparable others."
    )
    if not first.is_weak:
        opening = "No group stands out from the usual hard cases."
        return Verdict(f"{opening} The hardest has {group}. {scores}")
    if first.train_share.notnull():
        scores += (
            f" The group is {first.test_share:.1%} of the test set, and {first.train_share:.1%} of "
            "the training set."
        )
    return Verdict(
        f"It fails on a group of {group}. {scores}",
        "Look at what these examples share. Add more of them to the training set, and train again.",
        ("group 1",),
    )


def _wrong_scale(found: xr.Dataset) -> Verdict | None:
    # Large inputs can wake a dead layer.
    if "scale" not in found.coords or (found.dead_share[0] >= DEAD).any():
        return None
    scores, word, form = _score(found, "train")
    losses, noise = found.train_loss.fillna(np.inf), 1 / math.sqrt(found.n_examples)
    fed, best = float(scores.fillna(-np.inf)[0]), scores.fillna(-np.inf).idxmax().item()
    is_wrong = scores.sel(scale=best) > max(fed, 0) + max(0.1, 1.5 * noise)
    is_wild = found.n_classes and losses[0] > max(math.log(found.n_classes), 3 * losses.min())
    if is_wild and not is_wrong:
        best = losses.idxmin().item()
        is_wrong = scores.sel(scale=best) > max(fed - noise, 1 / found.n_classes + 3 * noise)
    if not is_wrong:
        return Verdict("No other usual scale of the inputs suits it better.")
    return Verdict(
        f"The inputs are on the wrong scale: taken {best}, its training {word} is "
        f"{scores.sel(scale=best):{form}} and its loss {losses.sel(scale=best):.3g}, against "
        f"{scores[0]:{form}} and {losses[0]:.3g} as fed.",
        "Scale the inputs as they were in training, or set input_scale.",
    )


def _with_interval(found: xr.Dataset, prefix: str) -> str:
    score, _, form = _score(found, prefix)
    if "low" not in found:
        return f"{score:{form}}"
    return f"{score:{form}} (95% interval: {found.low:{form}} to {found.high:{form}})"


def _performance(found: xr.Dataset) -> Iterator[str]:
    word, n = _score(found, "test")[1], found.n_examples.item()
    of = f" of the {found.n_available:,}" if found.n_available > n else ""
    sentences = [f"Its {word} on {n:,}{of} test examples is {_with_interval(found, 'test')}."]
    if "confusion" in found:
        commonest = found.confusion.sum("predicted").max() / n
        sentences.append(f"Always naming the commonest class would get {commonest:.1%}.")
    if "matched_accuracy" in found:
        sentences.append(
            f"If it could choose only among these {found.label.size} classes, it would get "
            f"{found.matched_accuracy:.1%}."
        )
    yield " ".join([*sentences, found.notes]).strip()
    if "matched_accuracy" in found and found.matched_accuracy > found.test_accuracy + 0.1:
        yield (
            f"{found.confusion[:, -1].sum() / n:.0%} of its answers are labels that stand for none "
            "of your classes. Add those that should to label_map, or fine-tune it on your classes."
        )
    if "confusion" in found and (rates := found.class_accuracy[0]).min() < rates.max():
        worst = rates.idxmin().item()
        mistaken = found.confusion.sel(label=worst).drop_sel(predicted=worst).idxmax().item()
        yield (
            f"Its worst class is {worst}, at {rates.min():.1%} against {rates.max():.1%} for its "
            f"best, and is most often taken for {mistaken}."
        )


def _frozen(found: xr.Dataset) -> Iterator[str]:
    if "moved" in found and (is_still := found.moved == 0).any():
        names = listed(gallery.names_along(found.moved, "weights")[is_still], 4, str)
        yield (
            f"{is_still.sum().item()} of {is_still.size} weight matrices did not change since the "
            f"first checkpoint: layer {names}. Unless you froze them, check the optimiser's list."
        )


def _shift(found: xr.Dataset) -> Iterator[str]:
    word, score = _score(found, "shifted")[1], _with_interval(found, "shifted")
    yield (
        f"On the shifted set its {word} is {score}. The gradient gap to that set is "
        f"{found.gap[0]:.3g}, against a floor of {found.floor[0]:.3g} between two test samples."
    )


def _estimate(found: xr.Dataset) -> Iterator[str]:
    caution = found.reason if found.trusted else f"Do not trust it. {found.reason}"
    whose = f"the mean accuracy of {found.n_models} checkpoints"
    yield (
        f"Without labels, {whose if found.n_models > 1 else 'its accuracy'} on the new inputs is "
        f"estimated at {found.accuracy:.1%} ({found.low:.1%} to {found.high:.1%}), against "
        f"{found.labelled_accuracy:.1%} on the labelled ones. {caution}"
    )


# Each defect, with the reading that measures it and the check that judges it.
_DEFECTS: dict[str, tuple[str, Callable[[xr.Dataset], Verdict | None]]] = {
    "dead layer": ("health", _dead_layer),
    "shortcut": ("shortcuts", _shortcut),
    "input scale": ("health", _wrong_scale),
    "duplicates": ("duplicates", _duplicates),
    "label errors": ("labels", _label_errors),
    "weak group": ("groups", _weak_group),
}
CHECKS = [*dict.fromkeys(name for name, _ in _DEFECTS.values())]
_DESCRIBERS = {
    "performance": ("score", _performance),
    "shift": ("note", _shift),
    "estimate": ("note", _estimate),
    "layers": ("note", _frozen),
}
