"""A figure for each reading of a trained model. Some yield a table too."""

import math
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from analysis import plotting
from analysis.inspection import gallery

_MOST_ROWS = 16
_ACROSS = 6  # Examples.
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


def plot_examples(found: xr.Dataset, figure: Figure | None = None) -> None:
    """A line for each shelf, or several for a long one. A `mask` is marked on every example."""
    figure = figure or plotting.new_figure(examples_size(found))
    if "words" in found:
        style: dict[str, Any] = {"va": "top", "size": 8, "parse_math": False}
        for i, (caption, text) in enumerate(examples_table(found).values):
            height = 0.99 - 0.93 * i / gallery.PAGE
            figure.text(0.01, height, textwrap.fill(caption, 38, max_lines=2), **style)
            figure.text(0.28, height, textwrap.fill(text, 110, max_lines=2), **style)
        return
    examples = found.picture if "picture" in found else found.curve
    shelves = [np.flatnonzero(found.shelf == name) for name in dict.fromkeys(found.shelf.values)]
    lines = [own[i : i + _ACROSS] for own in shelves for i in range(0, len(own), _ACROSS)]
    ax, pitch = figure.add_subplot(), _pitch(found)  # One panel is drawn far sooner than twelve.
    style = {"ha": "center", "parse_math": False, "in_layout": False}
    for i, line in enumerate(lines):
        for j, place in enumerate(line):
            _example(ax, examples.values[place], found.get("mask"), j + 0.5, i * pitch + 0.45)
            caption = _caption(found.caption.values[place])
            ax.text(j + 0.5, i * pitch + 0.92, caption, size=8, va="top", **style)
        if shelves[1:]:
            title = textwrap.fill(found.shelf.values[line[0]], 12)
            ax.text(-0.1, i * pitch + 0.45, title, size=9, va="center", rotation=90, **style)
    ax.set(xlim=(-0.25, _ACROSS), ylim=(len(lines) * pitch, 0), aspect=1, xticks=[], yticks=[])
    ax.set_axis_off()


def _pitch(found: xr.Dataset) -> float:
    """The height of a line of examples with its captions, in widths of one example."""
    return 1 + 0.11 * max(caption.count("\n") + 1 for caption in found.caption.values)


def examples_size(found: xr.Dataset) -> tuple[float, float]:
    return 1.3 * _ACROSS + 0.4, 1.3 * math.ceil(found.sizes["shown"] / _ACROSS) * _pitch(found)


def examples_table(found: xr.Dataset) -> pd.DataFrame:
    """For texts and rows, which read better outside a figure."""
    captions = [_caption(caption, " · ") for caption in found.caption.values]
    texts = [textwrap.shorten(text, 200, placeholder=" …") for text in found.words.values]
    table = pd.DataFrame({"label": captions, "example": texts}, found.shelf.values)
    # A pair stands together.
    return table.iloc[np.argsort(table.groupby(level=0).cumcount().to_numpy(), kind="stable")]


def _shelves(found: xr.Dataset, titles: list[str], n: int) -> Iterator[pd.DataFrame]:
    shown = gallery.on(found, titles, n)
    if "words" in shown:
        yield examples_table(shown)
    else:
        plot_examples(shown.assign({"mask": found["mask"]} if "mask" in found else {}))


def _caption(text: str, between: str = "\n") -> str:
    """A file is known by the end of its path."""
    lines = (line if len(line) <= 20 else f"…{line[-19:]}" for line in text.split("\n"))
    return between.join(lines)


def _example(ax: Axes, values: np.ndarray, mask: xr.DataArray | None, x: float, y: float) -> None:
    """Within a square around (x, y), whose side is just under 1."""
    if values.ndim == 2:
        heights = (values.T - values.min()) / (np.ptp(values) or 1)
        ax.set_prop_cycle(None)
        ax.plot(x + np.linspace(-0.43, 0.43, len(heights)), y + 0.4 - 0.8 * heights, linewidth=0.8)
        if mask is not None and not (steps := mask.values.any(0).ravel()).all():
            places = x + np.linspace(-0.43, 0.43, len(steps))[steps]
            ax.vlines(places, y - 0.43, y + 0.43, "#F6E8C3", linewidth=2, zorder=0)
        return
    down, across = 0.43 * np.array(values.shape[:2]) / max(values.shape[:2])
    extent = x - across, x + across, y + down, y - down
    pixels = values[..., 0] if values.shape[2] == 1 else values
    ax.imshow(pixels, "gray", vmin=0, vmax=255, extent=extent)
    if mask is not None:
        shape = mask.shape[-2:] if mask.ndim > 1 else [math.isqrt(mask.size)] * 2
        plane = mask.values.reshape(-1, *shape)[0]
        fine = np.pad(np.kron(plane, np.ones([1 + 128 // len(plane)] * 2)), 1)
        ax.contour(fine, [0.5], colors="#FF7F0E", linewidths=1, origin="upper", extent=extent)


def plot_shortcuts(found: xr.Dataset) -> Iterator[pd.DataFrame]:
    ax, places = plotting.panels(1, size=(9, 1.3 + 0.22 * found.part.size))[0], found.part.values
    for name, label, marker, face in [
        ("follows", "the part", "o", None),
        ("follows_control", "the next best part", "o", "none"),
        ("follows_in_test", "the part, from a test example", "|", None),
    ]:
        ax.plot(found[name], places, marker, markerfacecolor=face, label=label, clip_on=False)
    pairs = zip(found["name"].values, found.donor_class.values, strict=True)
    names = [f"{name}, from class {label}" if label else name for name, label in pairs]
    ax.set_yticks(places, [textwrap.shorten(name, 64) for name in names], size=8, parse_math=False)
    ax.set(xlabel="how much more often the answer follows", ylabel="part")
    ax.set(xlim=(min(found.follows.min().item(), 0) - 0.03, 1.03), ylim=(len(places) - 0.5, -0.5))
    ax.grid(axis="y", color="0.92")
    ax.legend()
    yield from _shelves(found, [*dict.fromkeys(found.shelf.values)], 6)


def plot_duplicates(found: xr.Dataset) -> Iterator[pd.DataFrame]:
    ax = plotting.panels(1, size=(6.5, 2))[0]
    parts = [found.nearness.values[found.is_copy == is_copy] for is_copy in (False, True)]
    ax.hist(parts, np.linspace(0, 1, 41), stacked=True, log=True, label=["others", "copies"])
    ax.set(xlabel="distance to the nearest training example, over that to the eighth")
    ax.set_ylabel("test examples")
    ax.legend()
    yield from _shelves(found, [*dict.fromkeys(found.shelf.values)], 6)


def plot_labels(found: xr.Dataset) -> Iterator[pd.DataFrame]:
    ax = plotting.panels(1, size=(6.5, 2))[0]
    ax.hist(found.suspicion, np.linspace(0, 1, 41), log=True)
    ax.set(xlabel="suspicion", ylabel="labels")
    yield from _shelves(found, ["suspect labels"], gallery.PAGE)


def plot_groups(found: xr.Dataset) -> Iterator[pd.DataFrame | str]:
    if not found.group.size:
        yield "No group does worse than its classes."
        return
    scores = found[["accuracy", "expected"]].to_dataarray("network")
    ax = plotting.panels(1, size=(6.5, 1.2 + 0.3 * found.group.size))[0]
    _rows(ax, scores, "share right", ["the group", "comparable others"]).set_xlim(-0.03, 1.03)
    yield from _shelves(found, [f"group {i}" for i in found.group.values], 6)


def plot_health(found: xr.Dataset) -> None:
    shown = _health(found)
    for ax, (values, label) in zip(plotting.panels(len(shown)), shown.values(), strict=True):
        _rows(ax, values, label).set_xlim(min(values.min().item(), 0) - 0.05, 1.05)


def _health(found: xr.Dataset) -> dict[str, tuple[xr.DataArray, str]]:
    worst = np.sort((-found.dead_share[0]).argsort().values[:10])
    shown = {"dead layer": (found.dead_share.isel(layer=worst), "share of dead units")}
    for name in found.keys() & {"train_accuracy", "train_r2"}:
        shown["input scale"] = found[name].clip(min=-1), plotting.words(name)
    return shown


def evidence(findings: xr.Dataset, defect: str) -> Figure | pd.DataFrame:
    """The picture of one defect, which belongs to no open figure."""
    if "illustrates" not in findings or defect not in findings.illustrates:
        figure = Figure((7, 2.2), layout="constrained")
        _rows(figure.subplots(), *_health(findings)[defect])
        plotting.finish(figure)
        return figure
    shown = findings.isel(shown=findings.illustrates == defect)
    if "words" in shown:
        return examples_table(shown).head(4)
    if defect != "shortcut":
        shown = shown.drop_vars("mask", errors="ignore")
    plot_examples(shown, figure := Figure(examples_size(shown), layout="constrained"))
    return figure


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
    across = "the checkpoints' mean accuracy" if found.n_models > 1 else "accuracy"
    ax.set(xlabel=across, ylabel="inputs", ylim=(1.5, -0.5))


def _short(name: object) -> str:
    """A layer keeps its block's number, which alone may tell it from the others."""
    if len(text := str(name)) <= 22:
        return text
    block = re.search(r"\.(\d+\.)", text)
    head, rest = (block[1], text[block.end() :]) if block else (text[:7], text[7:])
    return head + (rest if len(head + rest) <= 22 else f"…{rest[len(head) - 21 :]}")


def _rows(
    ax: Axes, values: xr.DataArray, label: str, kinds: Iterable[str] = _NETWORKS.values()
) -> Axes:
    """A row for each name along the last dimension, and a mark for each network."""
    names, has_control = gallery.names_along(values, values.dims[-1]), "network" in values.dims
    each = values if has_control else [values]
    for own, kind, face in zip(each, kinds, [None, "none"], strict=False):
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
        names = gallery.names_along(values, name)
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
