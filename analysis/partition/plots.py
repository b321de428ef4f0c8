"""Figures of local complexity and of exact slices."""

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.lines import Line2D
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from analysis import checks, plotting

_LEGEND_ROWS = 8


def plot_over_training(
    values: xr.DataArray, hue: str | None = None, *, ax: Axes | None = None
) -> Axes:
    """Curves against a logarithmic step axis that includes step 0."""
    ax = plotting.curves(values, "step", hue, ax=ax)
    ax.set_xscale("symlog", linthresh=1, linscale=0.7)
    ax.set_xlim(0, int(values.step.max()))
    return ax


def plot_slice(partition: xr.Dataset, *, colour: str = "class", ax: Axes | None = None) -> Axes:
    """One slice, with regions tinted by predicted `class` or edges coloured by their `layer`.

    Points anchor(example, axis), if added, are marked, by their picture(example, ...) if that is.
    """
    checks.one_of("colour", colour, ["class", "layer"])
    ax = ax or plotting.panels(1)[0]
    partition = partition.isel(region=partition.area.notnull())
    vertices = partition.vertices.transpose("region", "vertex", "axis").values
    count = len(np.unique(partition.cell)) if "cell" in partition else len(vertices)
    thickness = float(np.clip(7 * _inches(ax) / np.sqrt(count), 0.08, 0.6))
    if colour == "layer":
        _edges_by_layer(ax, partition, vertices, thickness)
    else:
        _regions_by_class(ax, partition, vertices, thickness)
    if "boundary" in partition:
        segments = list(partition.boundary.dropna("segment").values)
        ink = "white" if colour == "class" else "black"
        ax.add_collection(LineCollection(segments, colors=ink, linewidths=1.4, capstyle="round"))
    ax.set_title(f"{count:,} regions")
    return _framed(ax, partition)


def plot_map(grid: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """One `complexity_map`, summed over the layers."""
    ax = ax or plotting.panels(1)[0]
    crossings = grid.crossings.sum("layer").transpose("t", "s")
    top = max(1, float(crossings.quantile(0.995)))
    image = ax.imshow(
        crossings, "gist_heat_r", vmin=0, vmax=top, origin="lower", extent=(-1, 1, -1, 1)
    )
    ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label="units switching")
    ax.set_title("local complexity")
    return _framed(ax, grid)


def _regions_by_class(ax: Axes, partition: xr.Dataset, vertices: np.ndarray, width: float) -> None:
    unknown = np.full(len(vertices), -1)
    classes = partition.prediction.values if "prediction" in partition else unknown
    for label in np.unique(classes).astype(int):
        tint = 0.5 * np.array(plt.get_cmap("tab10")(label % 10)) + 0.5 if label >= 0 else "white"
        # One path for each class draws far faster than one for each region.
        path = Path.make_compound_path_from_polys(vertices[classes == label])
        points, codes = np.asarray(path.vertices), np.asarray(path.codes)
        is_real = ~np.isnan(points[:, 0])  # Most are padding.
        path = Path(points.compress(is_real, 0), codes[is_real])
        patch = PathPatch(path, fc=tint, ec="0.12", linewidth=width, joinstyle="round")
        ax.add_artist(patch).set_in_layout(False)


def _edges_by_layer(ax: Axes, partition: xr.Dataset, vertices: np.ndarray, width: float) -> None:
    n_corners = np.isfinite(vertices[..., 0]).sum(1)
    makers = partition.edge_layer.transpose("region", "vertex").values
    names = partition.layer.values[:-1] if "boundary" in partition else partition.layer.values
    colours = plotting.COLOURS[: len(names)]
    if len(colours) < len(names):
        colours = list(plt.get_cmap("viridis")(np.linspace(0, 0.9, len(names))))
    for i, ink in enumerate(colours):
        region, corner = np.nonzero(makers == i)
        starts, ends = vertices[region, corner], vertices[region, (corner + 1) % n_corners[region]]
        # One broken line draws far faster than a collection of segments.
        line = np.hstack([starts, ends, np.full_like(ends, np.nan)]).reshape(-1, 2)
        ax.plot(*line.T, color=ink, linewidth=width, zorder=1)
    shown = np.unique(np.linspace(0, len(names) - 1, min(len(names), _LEGEND_ROWS)).astype(int))
    handles = [Line2D([], [], color=colours[i], label=plotting.literal(names[i])) for i in shown]
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1)


def _inches(ax: Axes) -> float:
    return ax.get_position().width * ax.figure.bbox.width / ax.figure.dpi


def _framed(ax: Axes, result: xr.Dataset) -> Axes:
    anchors = result.anchor.transpose(..., "axis").values if "anchor" in result else []
    for i, anchor in enumerate(anchors):
        ax.scatter(anchor[0], anchor[1], 30, color="white", edgecolors="black", zorder=4)
        if "picture" in result:
            picture = result.picture.transpose("example", "row", "col", "channel").values[i]
            picture = (picture - picture.min()) / (np.ptp(picture) or 1)
            picture = picture if picture.shape[2] == 3 else picture.mean(2)
            size = min(22, 11.5 * _inches(ax))  # In points.
            image = OffsetImage(picture, zoom=size / max(picture.shape[:2]), cmap="gray")
            # Beside the dot and towards the edge, so as to hide neither it nor the boundary.
            step = size / 2 + 8
            offset = (step if anchor[0] > 0 else -step, 0) if abs(anchor[0]) < 0.6 else (0, step)
            box = AnnotationBbox(image, anchor, offset, boxcoords="offset points", pad=0.1)
            ax.add_artist(box).set_in_layout(False)
    ax.set(xlim=(-1, 1), ylim=(-1, 1), xticks=[], yticks=[], aspect="equal")
    ax.spines[:].set_visible(True)
    return ax
