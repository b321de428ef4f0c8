"""The panels that several experiments draw. An arm has one colour in all of a figure's panels."""

from collections.abc import Mapping, Sequence
from itertools import cycle

import xarray as xr
from matplotlib.axes import Axes

from analysis import plotting
from analysis.guidance import plots
from analysis.notebook.claims import pair
from replications.guidance.arms import GUIDES
from replications.guidance.judging import chosen, variable

ARM_COLOURS = {"none": "#8A8A8A", "trained": plotting.COLOURS[0], "untrained": plotting.COLOURS[1]}
SPARE_COLOURS = [*plotting.COLOURS[2:6], "#7B3294", "#8C510A"]


def colours_of(arms: xr.DataArray) -> list[str]:
    """The three usual arms have their own colours, and the others take the spare ones in turn."""
    spare = cycle(SPARE_COLOURS)
    return [ARM_COLOURS.get(arm) or next(spare) for arm in arms.values]


def arm_curves(values: xr.DataArray, x: str, hue: str, ax: Axes) -> Axes:
    for arm, colour in zip(values[hue].values, colours_of(values[hue]), strict=True):
        plotting.curves(values.sel({hue: arm}), x, ax=ax, color=colour, label=arm)
    return ax


def arm_dots(values: xr.DataArray, hue: str, ax: Axes) -> Axes:
    plotting.dots(values, hue, ax=ax, colours=colours_of(values[hue]))
    if values.sizes[hue] > 3:
        for label in ax.get_xticklabels():
            label.set(rotation=30, ha="right", rotation_mode="anchor")
    return ax


def draw_arms(result: xr.Dataset, count: int = 2, after: int = 0) -> Sequence[Axes]:
    """Test scores through training, and at the checkpoint chosen among those `after` a step."""
    axes = plotting.panels(count, size=(6.5 + count, 3.6))
    through_training = variable(result, "test_accuracy").mean("repeat")
    arm_curves(through_training, "step", "arm", axes[0]).set_title("through training")
    ends = arm_dots(chosen(result.sel(step=result.step > after)), "arm", axes[1])
    ends.set(title="at the chosen checkpoint", xlabel="kind of help")
    return axes


def draw_comparison(
    result: xr.Dataset,
    measure: str = "test_accuracy",
    *,
    matching: bool = True,
    extra: Mapping[str, xr.DataArray] = {},
) -> str:
    """One target in each arm. The `extra` scores stand beside those of the arms.

    With `matching`, a third panel shows how far the target stayed from each guide.
    """
    count = 3 if matching and "dissimilarity" in result else 2
    axes = plotting.panels(count, size=(6.5 + count, 3.6))
    through_training = variable(result, measure).mean("repeat")
    arm_curves(through_training, "step", "guide", axes[0]).set_title("through training")
    ends = [chosen(result, measure), *(v.expand_dims(guide=[k]) for k, v in extra.items())]
    every_arm = xr.concat([end.reset_coords(drop=True) for end in ends], "guide")
    arm_dots(every_arm, "guide", axes[1]).set_title("at the chosen checkpoint")
    if count == 3:
        draw_matching(result, axes[2])
    own = variable(result, measure.replace("test", "guide")).mean("repeat")
    trained, untrained = pair(own, guide=GUIDES)
    words = plotting.words(through_training.name)
    return f"The guide's own {words} is {trained:.3f}, and {untrained:.3f} untrained."


def draw_matching(result: xr.Dataset, ax: Axes) -> None:
    arm_dots(result.dissimilarity.sel(guide=GUIDES), "guide", ax)
    ax.set(title="distance from the guide", ylabel="mean dissimilarity")


def draw_losses(result: xr.Dataset, hue: str, axes: Sequence[Axes]) -> None:
    for ax, part in zip(axes, ["train", "validation"], strict=True):
        name = f"{part}_loss" if f"{part}_loss" in result else "test_loss"
        arm_curves(result[name].mean("repeat"), "step", hue, ax)


def draw_similarity(similarity: xr.DataArray, ax: Axes, colorbar: bool = True) -> None:
    plots.plot_similarity(similarity.mean("repeat"), ax=ax, colorbar=colorbar)
    arm = similarity.guide.item()
    other = "alone" if arm == "none" else arm
    title = f"under the {arm} guide" if arm in GUIDES else f"{other}, beside the trained guide"
    ax.set(title=title, xlabel="target layer", ylabel="guide layer")
