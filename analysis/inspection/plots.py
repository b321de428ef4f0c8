"""A figure for each reading of a trained model. Some yield a table too."""

import math
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting

_MOST_ROWS = 16
_NETWORKS = {"trained": "trained", "control": "re-initialised"}


def plot_performance(found: xr.Dataset) -> None:
    if "target" in found:
        ax = plotting.panels(1)[0]
        for name, label in [("prediction", "trained"), ("control", "re-initialised")]:
            ax.scatter(found.target, found[name], 10, alpha=0.6, label=label)
        ax.axline([found.target.mean().item()] * 2, slope=1, label="exact", **plotting.REFERENCE)
        ax.set(xlabel="target", ylabel="prediction")
        ax.legend()
        return
    worst = np.sort(found.class_accuracy[0].fillna(2).argsort().values[:_MOST_ROWS])
    other = range(found.label.size, found.predicted.size)
    found = found.isel(label=worst, predicted=[*worst, *other])
    left, right = plotting.panels(2, size=(9, 3.8))
    _rows(left, found.class_accuracy, "test accuracy").set(xlim=(-0.03, 1.03), ylabel="class")
    _matrix(right, found.confusion, "examples").set(xlabel="predicted", ylabel="true class")


def plot_health(found: xr.Dataset) -> None:
    score = next((found[n] for n in ("train_accuracy", "train_r2") if n in found), None)
    worst = np.sort((-found.dead_share[0]).argsort().values[:10])
    shown = [(found.dead_share.isel(layer=worst), "share of dead units")]
    if "follows_corner" in found:
        shown.append((found.follows_corner, "follows a swapped corner"))
    if score is not None:
        shown.append((score.clip(min=-1), plotting.words(score.name)))
    for ax, (values, label) in zip(plotting.panels(len(shown)), shown, strict=True):
        _rows(ax, values, label).set_xlim(min(values.min().item(), 0) - 0.05, 1.05)


def plot_directions(found: xr.Dataset) -> Iterator[pd.DataFrame]:
    if "picture" in found:
        pictures = found.picture / abs(found.picture).quantile(0.995, ["row", "column", "channel"])
        axes = _mosaic((pictures.clip(-1, 1).fillna(0).values + 1) / 2, "RdBu_r", top=1)
        for j, ax in enumerate(axes[0]):
            ax.set_title(f"direction {j + 1}")
        for ax, network in zip(axes[:, 0], _NETWORKS.values(), strict=True):
            ax.set_ylabel(network)
        return
    share, *others = plotting.panels(2 if "weight" in found else 1)
    inside = found.class_share.clip(0, 1).expand_dims(directions=[f"top {found.k}"], axis=1)
    _rows(share, inside, "share of the classes' scatter").set_xlim(-0.03, 1.03)
    share.axvline(found.chance, label="chance", **plotting.REFERENCE)
    if inside.isnull().all():
        share.text(0.5, 0, "The means do not differ measurably.", ha="center")
    for ax in others:
        weights = abs(found.weight.isel(direction=0))
        _rows(ax, weights.isel(input=(-weights[0]).argsort().values[:10]), "weight in direction 1")
    if "words" in found:
        words = found.words[0].values.T
        yield pd.DataFrame(words, [f"direction {i + 1}" for i in range(len(words))], ["from", "to"])


def plot_nonlinearity(found: xr.Dataset) -> None:
    left, *others = plotting.panels(3 if "cuts" in found else 1)
    step = math.ceil(found.layer.size / _MOST_ROWS)
    _rows(left, found.share_switching[:, ::step], "share of units switching")
    if not others:
        return
    colour, box = plotting.COLOURS[0], {"facecolor": "white", "edgecolor": "none", "pad": 1}
    for ax, (name, title) in zip(others, _NETWORKS.items(), strict=True):
        own = found.sel(network=name)
        image = ax.pcolormesh(own.s, own.t, own.cuts, cmap="gist_heat_r", rasterized=True)
        image.set_clim(0, found.cuts.max().item())
        if own.prediction.dtype.kind == "f":
            ax.contour(own.s, own.t, own.prediction, 6, colors=colour, linewidths=0.8)
        else:
            for label in np.unique(own.prediction)[1:]:
                ax.contour(own.s, own.t, own.prediction == label, [0.5], colors=colour)
        for place, label in zip([(0, 0), (1, 0), (0, 1)], found.corner_label.values, strict=True):
            ax.plot(*place, "o", color="black", markeredgecolor="white")
            text = ax.annotate(_short(label), place, (0, 6), textcoords="offset points", bbox=box)
            text.set(horizontalalignment="right" if place[0] else "left", parse_math=False)
        ax.set(title=title, xticks=[], yticks=[])
    ax.figure.colorbar(image, ax=ax, label="share switching per cell")


def plot_layers(found: xr.Dataset) -> None:
    axes = plotting.panels(3 if "moved" in found else 2, size=(11, 4))
    for ax, (name, title) in zip(axes, _NETWORKS.items(), strict=False):
        _matrix(ax, found.similarity.sel(network=name), "CKA", top=1)
        ax.set(xlabel=f"{title} layer", ylabel="trained layer")
    for ax in axes[2:]:
        least = np.sort(found.moved.values.argsort()[:_MOST_ROWS])
        _rows(ax, 100 * found.moved[least], "change (%)")


def plot_features(found: xr.Dataset) -> Iterator[pd.DataFrame]:
    if "picture" in found:
        pictures = found.picture.values.reshape(found.feature.size, -1, *found.picture.shape[3:])
        axes = _mosaic(pictures, "gray", top=255)
        for i, ax in enumerate(axes[:, 0]):
            label = f"feature {i + 1}\n{found.explained[0, i].clip(0, 1):.0%}"
            ax.set_ylabel(label, rotation=0, ha="right", va="center")
        axes[0, 0].set_title("highest", loc="left")
        axes[0, found.example.size].set_title("lowest", loc="left")
        return
    ax = _rows(plotting.panels(1)[0], found.explained.clip(0, 1), "share that the labels explain")
    ax.set_ylabel("feature")
    cells = found.label
    if "text" in found:
        cells = cells.str.cat(found.text.str.slice(0, 90), sep=": ")[..., :2]
    yield cells.str.join("example", " | ").to_pandas()


def plot_shift(found: xr.Dataset) -> None:
    both = found[["gap", "floor"]].rename(gap="to the shifted set", floor="between test samples")
    _rows(plotting.wide_panel(), both.to_dataarray("gradient gap").T, "gradient gap")


def plot_estimate(found: xr.Dataset) -> None:
    ax = plotting.panels(1, size=(6.5, 1.8))[0]
    ax.plot([found.labelled_accuracy, found.accuracy], [0, 1], "o")
    ax.hlines(1, found.low, found.high)
    ax.set_yticks([0, 1], ["labelled", "new, estimated" if found.trusted else "new, not trusted"])
    ax.set(xlabel="the checkpoints' mean accuracy", ylabel="inputs", ylim=(1.5, -0.5))


def _short(name: object) -> str:
    """A layer keeps its block's number, which alone may tell it from the others."""
    if len(text := str(name)) <= 22:
        return text
    block = re.search(r"\.(\d+\.)", text)
    head, rest = (block[1], text[block.end() :]) if block else (text[:7], text[7:])
    return head + (rest if len(head + rest) <= 22 else f"…{rest[len(head) - 21 :]}")


def _rows(ax: Axes, values: xr.DataArray, label: str) -> Axes:
    """A row for each name along the last dimension, and a mark for each network."""
    names, has_control = values[values.dims[-1]].values, "network" in values.dims
    for own, kind, face in zip(
        values if has_control else [values], _NETWORKS.values(), [None, "none"], strict=False
    ):
        ax.plot(own, range(len(names)), "o", markerfacecolor=face, label=kind, clip_on=False)
    ax.set_yticks(range(len(names)), [*map(_short, names)], parse_math=False)
    ax.set(xlabel=label, ylabel=plotting.words(values.dims[-1]), ylim=(len(names) - 0.5, -0.5))
    ax.grid(axis="y", color="0.92")
    ax.legend()
    return ax


def _matrix(ax: Axes, values: xr.DataArray, label: str, top: float | None = None) -> Axes:
    image = ax.imshow(values, "Blues", vmin=0, vmax=top, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=label)
    for axis, name, rotation in zip((ax.yaxis, ax.xaxis), values.dims, (0, 90), strict=True):
        names = values[name].values
        places = range(0, len(names), math.ceil(len(names) / (_MOST_ROWS + 1)))
        axis.set_ticks(places, [_short(names[i]) for i in places], size=8, rotation=rotation)
    return ax


def _mosaic(pictures: np.ndarray, colours: str, top: float) -> np.ndarray:
    rows, columns = pictures.shape[:2]
    side = min(1.9, 9 / columns)
    figure = plotting.new_figure((side * columns + 0.3, side * rows + 0.3))
    axes = figure.subplots(rows, columns, squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for place, ax in np.ndenumerate(axes):
        ax.imshow(pictures[place].squeeze(), colours, vmin=0, vmax=top)
        ax.spines[:].set_visible(False)
    return axes
