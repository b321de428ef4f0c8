"""All readings side by side, and what they say of each model."""

from collections.abc import Iterator, Mapping

import xarray as xr
from matplotlib.figure import Figure

from analysis import plotting
from analysis.notebook import Setting, require, scores, widgets
from replications.compare_architectures.base import study
from replications.compare_architectures.figures import PANELS, draw


def of_fit(own: xr.Dataset) -> Iterator[str]:
    if lost := scores.of(own, "test").isnull().sum().item():
        yield f"It DIVERGED at its chosen rate in {lost} of {own.repeat.size} repeats. Lower lr."
        return
    highest, on_test = scores.of(own, "train").max("lr").mean(), scores.of(own, "test").mean()
    word, form = scores.word(own), ".3f" if "test_r2" in own else ".1%"
    rate = own.chosen_lr.quantile(0.5, method="nearest")
    verb = "is at most" if (scores.of(own, "test") <= -1).any() else "is"
    yield f"Its test {word} {verb} {on_test:{form}}, at a rate of {rate:.2g}."
    if own.never_fits:
        yield f"It NEVER FITS: its best training {word} is {highest:{form}}."
    elif highest - on_test > 0.2:
        yield f"It memorises: its training {word} reaches {highest:{form}}."
    if own.lr.size > 1 and rate in (own.lr[0], own.lr[-1]):
        yield "That rate is at the end of those tried, so a better one may lie beyond."


def of_geometry(p: Setting, own: xr.Dataset) -> Iterator[str]:
    if (own := own.mean("repeat")).response.isnull():
        yield "Geometry has no reading: the class means differ too little, or it refused the model."
        return
    if own.response < p.blind_below:
        yield "It is BLIND to the directions that separate the classes:"
        yield f"its response is {max(own.response, 0):.3g}, where 1 is no preference."
    else:
        yield "It sees the directions that separate the classes."


def finished(results: Mapping[str, xr.Dataset]) -> list[str]:
    found = [name for name in PANELS if name in results]
    require(found, "Run fit or one of the five instruments, and then this cell.")
    return found


@study.view
def side_by_side(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[str]:
    """The main reading of each experiment, for every model."""
    shown = finished(results)
    for name, ax in zip(shown, plotting.panels(len(shown), across=3), strict=True):
        draw(name, results[name], ax).set_title(name.capitalize())
    for name in max((results[key].model.values.tolist() for key in shown), key=len):
        said: list[str] = []
        if "fit" in results:
            said += of_fit(results["fit"].sel(model=name))
        if "geometry" in results:
            said += of_geometry(p, results["geometry"].sel(model=name))
        yield f"{name}: {' '.join(said) or 'Its diagnosis needs fit or geometry.'}"


@study.view
def each_repeat(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[widgets.Explorer]:
    """One experiment's main reading in all repeats, and in one alone."""

    def show(figure: Figure, instrument: str, repeat: int) -> None:
        left, right = plotting.panels(2, figure, sharey=True)
        draw(instrument, results[instrument], left).set_title("all repeats")
        draw(instrument, results[instrument].isel(repeat=[repeat]), right)
        right.set(title=f"repeat {repeat} alone", ylabel="")

    yield widgets.Explorer(show, instrument=finished(results), repeat=range(p.repeats))
