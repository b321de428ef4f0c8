"""Views with sliders, which move through finished results."""

from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from analysis import plotting
from analysis.gradients import plots
from analysis.notebook import Setting, require
from analysis.notebook.widgets import Explorer
from replications.gradient_directions.base import study
from replications.gradient_directions.runs import moments


@study.view
def plane(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[Explorer]:
    """The two gradients of a model with two weights, and their mixture c."""

    def draw(
        figure: Figure, a_x: float, a_y: float, b_x: float, b_y: float, test_share: float
    ) -> None:
        plots.plot_vectors((a_x, a_y), (b_x, b_y), test_share, ax=figure.subplots())

    start = {"a_x": 2, "a_y": 0, "b_x": 1, "b_y": 2}
    sliders = {name: (np.arange(-12, 13) / 4, value) for name, value in start.items()}
    yield Explorer(draw, (5.4, 4.4), live=True, **sliders, test_share=(np.arange(1, 10) / 10, 0.5))


@study.view
def by_layer(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[Explorer]:
    """The gap through training, and that of each layer at the step which the black line marks. A
    layer's gap is that of updating it alone, and these do not add up to the whole."""
    names = {"ordinary": "bias", "decomposed": "decomposed", "decomposed text": "decomposed_text"}
    runs = {label: results[name] for label, name in names.items() if name in results}
    require(runs, "Run bias, decomposed or decomposed_text, and then this cell.")

    def draw(figure: Figure, network: str, step: int) -> None:
        left, right = plotting.panels(2, figure)
        plots.plot_gap(runs[network], ax=left).axvline(step, color="black", linewidth=1)
        now = runs[network].sel(step=step)
        plots.plot_layer_gap(now.layer_gap, now.layer_floor, ax=right)
        right.set_ylim(top=max(left.get_ylim()[1], right.get_ylim()[1]))

    yield Explorer(draw, (10, 4.4), network=list(runs), step=(moments(p), p.steps))
