"""The readings in plain sentences, each with its control. Defects come first."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr

from analysis.data.containers import listed

_DEAD = 0.99  # Of a layer's units.
_REPEATED = 0.97  # CKA.


def findings(readings: Mapping[str, xr.Dataset]) -> xr.Dataset:
    """text(finding), with the `reading` that it comes from, and any `defect` that it names."""
    rows = []
    for defect, check in _DEFECTS.items():
        if "health" in readings and (text := check(readings["health"])):
            rows.append(("health", defect, text))
    for name, describe in _DESCRIBERS.items():
        if name in readings:
            rows += [(name, "", text) for text in describe(readings[name])]
    reading, defects, texts = (("finding", v) for v in np.array(rows, str).reshape(-1, 3).T)
    return xr.Dataset({"reading": reading, "defect": defects, "text": texts})


def _score(found: xr.Dataset, prefix: str) -> tuple[xr.DataArray, str, str]:
    """The values, their name for a reader, and their format."""
    if f"{prefix}_r2" in found:
        return found[f"{prefix}_r2"], "R²", ".3f"
    return found[f"{prefix}_accuracy"], "accuracy", ".1%"


def _dead_layer(found: xr.Dataset) -> str | None:
    own, fresh = found.dead_share
    if not (dead := own.layer.values[own >= _DEAD].tolist()):
        return None
    later = f" {len(dead) - 1} later layers are dead too." if dead[1:] else ""
    return (
        f"Layer {dead[0]} is dead: {own.sel(layer=dead[0]):.0%} of its units respond to no "
        f"example, against {fresh.sel(layer=dead[0]):.0%} when re-initialised.{later}"
    )


def _shortcut(found: xr.Dataset) -> str | None:
    if "follows_corner" not in found:
        return None
    *others, worst = found.follows_corner.sortby(found.follows_corner)
    usual = max(float(np.median(others)), 0)
    if not worst > max(0.1, 3 * usual, 1.5 / math.sqrt(found.n_examples)):
        return None
    return (
        f"It has learned a shortcut in the {worst.corner.item()} corner: given that corner of "
        f"another training image, it names that image's class {100 * worst:.0f} points more often, "
        f"against {100 * usual:.0f} for the other corners."
    )


def _wrong_scale(found: xr.Dataset) -> str | None:
    if "scale" not in found.coords or _dead_layer(found):  # Large inputs can wake a dead layer.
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
        return None
    return (
        f"The inputs are on the wrong scale: taken {best}, its training {word} is "
        f"{scores.sel(scale=best):{form}} and its loss {losses.sel(scale=best):.3g}, against "
        f"{scores[0]:{form}} and {losses[0]:.3g} as fed. Set input_scale."
    )


def _with_interval(found: xr.Dataset, prefix: str) -> str:
    score, _, form = _score(found, prefix)
    if "low" not in found:
        return f"{score:{form}}"
    return f"{score:{form}} (95% interval: {found.low:{form}} to {found.high:{form}})"


def _performance(found: xr.Dataset) -> Iterator[str]:
    (control, word, form), n = _score(found, "control"), found.n_examples.item()
    of = f" of the {found.n_available:,}" if found.n_available > n else ""
    fewer = f" on {found.n_control.item():,} of them" if found.n_control < n else ""
    sentences = [
        f"Its {word} on {n:,}{of} test examples is {_with_interval(found, 'test')}, against "
        f"{control:{form}}{fewer} when re-initialised."
    ]
    if "matched_accuracy" in found:
        sentences.append(
            f"If it could choose only among these {found.label.size} classes, it would get "
            f"{found.matched_accuracy:.1%}."
        )
    yield " ".join([*sentences, found.notes]).strip()
    if "confusion" in found and (rates := found.class_accuracy[0]).min() < rates.max():
        worst = rates.idxmin().item()
        mistaken = found.confusion.sel(label=worst).drop_sel(predicted=worst).idxmax().item()
        yield (
            f"Its worst class is {worst}, at {rates.min():.1%} against {rates.max():.1%} for its "
            f"best, and is most often taken for {mistaken}."
        )


def _directions(found: xr.Dataset) -> Iterator[str]:
    own, fresh = found.class_share.clip(0, 1)
    if own.notnull():
        own, fresh, chance = (f"{v:.{1 if v >= 0.01 else 3}%}" for v in (own, fresh, found.chance))
        yield (
            f"The {found.k} input directions that it responds to most hold {own} of what separates "
            f"{found.groups}, against {fresh} when re-initialised and {chance} by chance."
        )


def _nonlinearity(found: xr.Dataset) -> Iterator[str]:
    own, fresh = found.share_switching
    if own.max() > 0:
        layer = own.idxmax().item()
        yield (
            f"Its nonlinearity is densest at {layer!r}, where {own.max():.1%} of the units "
            f"switch near an example, against {fresh.sel(layer=layer):.1%} when re-initialised."
        )


def _layers(found: xr.Dataset) -> Iterator[str]:
    own, names = found.similarity.values[0], found.layer_a.values.tolist()
    hidden = range(len(own) - 2)  # An output layer is meant to keep what the one before has found.
    if alike := [(own[i, i + 1], i) for i in hidden if own[i, i + 1] > _REPEATED]:
        value, i = max(alike)
        yield (
            f"{len(alike)} of {len(hidden)} hidden layers all but repeat the one before, most of "
            f"all {names[i + 1]}: its CKA with {names[i]} is {value:.3f}, against "
            f"{found.similarity.values[1, i + 1, i]:.3f} with that layer re-initialised."
        )
    if "moved" in found:
        yield _movement(found.moved)


def _movement(moved: xr.DataArray) -> str:
    usual = f"{100 * moved[moved > 0].median():.3g}%"
    if still := moved.weights.values[moved == 0].tolist():
        return (
            f"{len(still)} of {moved.size} weight matrices did not change since the first "
            f"checkpoint: layer {listed(still, 4, str)}. The others moved by a median of {usual}."
        )
    return (
        f"Every weight matrix changed since the first checkpoint, least of all layer "
        f"{moved.idxmin().item()}: by {100 * moved.min():.3g}%, against a median of {usual}."
    )


def _features(found: xr.Dataset) -> Iterator[str]:
    own, fresh = found.explained.isel(feature=0).clip(0, 1)
    if own.notnull():
        yield (
            f"The labels explain {own:.0%} of its strongest feature, against {fresh.fillna(0):.0%} "
            "when re-initialised."
        )


def _shift(found: xr.Dataset) -> Iterator[str]:
    word, score = _score(found, "shifted")[1], _with_interval(found, "shifted")
    yield (
        f"On the shifted set its {word} is {score}. The gradient gap to that set is "
        f"{found.gap[0]:.3g}, against a floor of {found.floor[0]:.3g} between two test samples."
    )


def _estimate(found: xr.Dataset) -> Iterator[str]:
    caution = found.reason if found.trusted else f"Do not trust it. {found.reason}"
    yield (
        f"Without labels, the mean accuracy of {found.n_models} checkpoints on the new inputs is "
        f"estimated at {found.accuracy:.1%} ({found.low:.1%} to {found.high:.1%}), against "
        f"{found.labelled_accuracy:.1%} on the labelled ones. {caution}"
    )


# Each check reads what `health` measured, and gives a sentence if it finds its defect.
_DEFECTS = {"dead layer": _dead_layer, "shortcut": _shortcut, "input scale": _wrong_scale}
_DESCRIBERS = {
    "performance": _performance,
    "shift": _shift,
    "estimate": _estimate,
    "directions": _directions,
    "nonlinearity": _nonlinearity,
    "layers": _layers,
    "features": _features,
}
