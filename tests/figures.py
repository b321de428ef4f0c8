"""What every figure of a notebook must have."""

from itertools import combinations

from matplotlib.patches import Rectangle

from analysis.plotting import crowded, shown_ticks


def faults(drawing):
    if drawing.figures and not drawing.caption:
        yield "no caption"
    for figure in drawing.figures:
        figure.draw_without_rendering()
        panels = [ax for ax in figure.axes if ax.get_label() != "<colorbar>"]
        boxes = [*figure.legends, *filter(None, (ax.get_legend() for ax in panels))]
        for box in boxes:
            extent = box.get_window_extent()
            if box.get_visible() and any(extent.overlaps(ax.bbox) for ax in panels):
                yield "a legend covers a panel"
        for ax in panels:
            for axis, twins in [("x", ax.get_shared_x_axes()), ("y", ax.get_shared_y_axes())]:
                named = (getattr(twin, f"get_{axis}label")() for twin in twins.get_siblings(ax))
                ticks = getattr(ax, f"get_{axis}ticklabels")()
                if ax.axison and any(tick.get_text() for tick in ticks) and not any(named):
                    yield f"an unnamed {axis} axis"
            dotted = [line for line in ax.lines if line.get_linestyle() == ":"]
            bands = [p for p in ax.patches if isinstance(p, Rectangle) and p.zorder == 0]
            for mark in dotted + [band for band in bands if band.get_gid() != "stripe"]:
                if not mark.get_label() or mark.get_label().startswith("_"):
                    yield "a dotted line or band without a label"
        plots = [ax for ax in panels if ax.lines and (len(ax.get_xticks()) or not ax.get_xlabel())]
        alike = [(ax.get_title(), ax.get_xlabel(), ax.get_ylabel()) for ax in plots]
        if len({*alike}) < len(alike):
            yield "twin panels without titles"


def overprints(figure):
    """Text that lies over other text, or beyond the figure's edge."""
    figure.draw_without_rendering()
    texts = [*figure.texts]
    for legend in [*figure.legends, *filter(None, (ax.get_legend() for ax in figure.axes))]:
        texts += [*legend.get_texts(), legend.get_title()] * legend.get_visible()
    for ax in figure.axes:
        texts += [ax.title, *[ax.xaxis.label, ax.yaxis.label] * ax.axison]
        for labels in map(shown_ticks, (ax.xaxis, ax.yaxis)):
            if crowded(labels):
                yield f"crowded ticks at {labels[0].get_text()!r}"
            texts += [label for label in labels if not label.get_rotation() % 90]
    boxes = [(t.get_text(), t.get_window_extent().padded(-1)) for t in texts if t.get_text()]
    for (a, first), (b, second) in combinations(boxes, 2):
        if first.overlaps(second):
            yield f"{a!r} lies over {b!r}"
    for text, box in boxes:
        if not all(figure.bbox.contains(*corner) for corner in box.corners()):
            yield f"{text!r} is cut off"
