"""Move a finished figure's legends clear of its data."""

from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

# An artist with one of these as its gid gets a line in the legend, in a neutral colour.
RANGE, MEAN = "range of the repeats", "mean of the repeats"


def move_out(figure: Figure, width: float | None = None) -> None:
    """One legend under the figure; or one under each panel, if their colours differ in meaning."""
    width = width or figure.get_size_inches()[0]
    titles = {
        ax: legend.get_title().get_text() for ax in figure.axes if (legend := ax.get_legend())
    }
    entries = {ax: found for ax in figure.axes if (found := _entries(ax))}
    for ax in [ax for ax in entries if ax in titles]:
        ax.get_legend().remove()  # type: ignore[union-attr]
    shared = {label: handle for found in entries.values() for label, handle in found.items()}
    title, *others = {title for title in titles.values() if title} or {""}
    if others:
        for ax in [ax for ax in entries if ax in titles]:
            own = {k: v for k, v in entries[ax].items() if not _is_reference(v)}
            if not own:
                continue
            shared = {k: v for k, v in shared.items() if k not in own}
            settings = _settings(own, titles[ax], width * ax.get_position().width)
            ax.legend(**settings, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    marks = {artist.get_gid() for ax in figure.axes for artist in ax.collections}
    neutral = {
        RANGE: Patch(color="0.85", linewidth=0),
        MEAN: Line2D([], [], color="black", linestyle="", marker="_", ms=9),
    }
    shared = dict(sorted(shared.items(), key=lambda entry: _is_reference(entry[1])))
    if shared := shared | {label: handle for label, handle in neutral.items() if label in marks}:
        figure.legend(
            **_settings(shared, "" if others else title, width), loc="outside lower center"
        )


def _is_reference(handle: object) -> bool:
    return isinstance(handle, Artist) and handle.get_gid() == "reference"  # Bars are no artist.


def _entries(ax: Axes) -> dict[str, Any]:
    handles, labels = ax.get_legend_handles_labels()
    return dict(zip(labels, handles, strict=True))


def _settings(entries: dict[str, Any], title: str, inches: float) -> dict[str, Any]:
    """In as few rows as fit. If one row holds the title too, it costs no height."""
    if title and _inches([title, *entries], 1) <= inches:
        entries, title = {f"{title}:": Patch(visible=False)} | entries, ""
    rows = next(
        (n for n in range(1, len(entries)) if _inches([*entries], n) <= inches), len(entries)
    )
    style: Any = {"ncols": -(-len(entries) // rows), "columnspacing": 1.2, "handletextpad": 0.5}
    style |= {"frameon": False, "title": title, "title_fontsize": 9}
    return {"handles": [*entries.values()], "labels": [*entries]} | style


def _inches(labels: list[str], rows: int) -> float:
    columns = (labels[i : i + rows] for i in range(0, len(labels), rows))
    return sum(0.5 + 0.068 * max(map(len, column)) for column in columns)
