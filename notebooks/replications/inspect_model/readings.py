"""Each reading with its figure. The control is a re-initialised copy of the model."""

from collections.abc import Iterator, Mapping
from html import escape

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from analysis import inspection
from analysis.inspection import gallery, plots
from analysis.notebook import Setting, tables, turns, widgets
from analysis.notebook.experiments import SkippedError
from replications.inspect_model.base import reading, reading_or_skip, study

Shown = Iterator[pd.DataFrame | str]


@study.experiment
def findings(p: Setting) -> xr.Dataset:
    """How good is the model, what is wrong with it, and what should you do?

    Each sentence is computed from one of the other readings. Six defects are looked for: a
    shortcut, test examples that repeat training examples, wrong labels, a weak group, a dead layer,
    and inputs on the wrong scale.
    """
    found = {"performance": reading(p, "performance")}
    score = inspection.findings(found).text.values[0]
    turns.announce("news", score)
    names = [*inspection.CHECKS, "shift", "estimate", *["layers"] * bool(p.checkpoints)]
    with turns.passing_line() as tell:
        if not turns.in_batch():
            tell(escape(score))
        found |= {name: reading(p, name) for name in names}
    skipped = {name: own for name, own in found.items() if isinstance(own, str)}
    return inspection.findings({k: v for k, v in found.items() if k not in skipped}, skipped)


@findings.figure
def findings_figure(result: xr.Dataset, p: Setting) -> Iterator[tables.Card | str]:
    # An older result has only its sentences.
    yield from cards(result) if "status" in result else result.text.values.tolist()


def cards(result: xr.Dataset) -> Iterator[tables.Card]:
    def said(status: str) -> list[str]:
        return result.text.values[result.status == status].tolist()

    yield tables.Card("The score", said("score"))
    for defect, text, advice in zip(
        result.defect.values, said("defect"), result.advice.values, strict=False
    ):
        lines, picture = [text, f"What to do: {advice}"], plots.evidence(result, defect)
        yield tables.Card(f"Defect: {defect}", lines, tables.COLOURS["fails"], picture)
    for title, status, verdict in [
        ("Checked, and found healthy", "healthy", "holds"),
        ("Not checked", "not checked", "not tested"),
        ("Also measured", "note", "not tested"),
    ]:
        if lines := said(status):
            yield tables.Card(title, lines, tables.COLOURS[verdict])


@study.answer
def score_and_defects(results: Mapping[str, xr.Dataset], p: Setting) -> str:
    found = results["findings"]
    score = found.text.values[found.reading == "performance"][0].partition(". ")[0]
    if "performance" in results and "matched_accuracy" in (scores := results["performance"]):
        score += f", or {scores.matched_accuracy:.1%} among your classes alone"
    if defects := found.defect.values[found.defect != ""].tolist():
        return f"{score}. The checks find: {', '.join(defects)}."
    return f"{score}. The checks find no defect."


@study.experiment
def performance(p: Setting) -> xr.Dataset:
    """Which classes does the model get wrong, and what does it take them for?

    The model chooses among all its outputs, and any that is no class of the data counts as another
    label. For a regression, the predictions of the first target stand against its values.
    """
    return reading_or_skip(p, "performance")


@performance.figure
def performance_figure(result: xr.Dataset, p: Setting) -> None:
    """The test accuracy of each class, or of the worst sixteen, and what they are taken for."""
    plots.plot_performance(result)


@study.experiment
def shortcuts(p: Setting) -> xr.Dataset:
    """Does one small part of an example decide the answer?

    The model's input gradients propose a part of each kind, such as a place, a column or a word. An
    example then gets that part from a donor of another class. A part is a shortcut if the answer
    follows it far more than it follows the next best part, or far more when the donor is a training
    example than when it is a test example.
    """
    return reading_or_skip(p, "shortcuts")


@shortcuts.figure
def shortcuts_figure(result: xr.Dataset, p: Setting) -> Shown:
    """Every part that was tried, and then the first of them being swapped. Only a part that is
    followed gets the two comparisons."""
    yield from plots.plot_shortcuts(result)


@study.experiment
def duplicates(p: Setting) -> xr.Dataset:
    """Do test examples repeat training examples?

    A test example is a copy if its nearest training example is far nearer than its eighth nearest.
    Images are compared whatever their brightness, and also when moved a little or mirrored.
    """
    return reading_or_skip(p, "duplicates")


@duplicates.figure
def duplicates_figure(result: xr.Dataset, p: Setting) -> Shown:
    """How near each test example is to the training set, and some of the nearest pairs."""
    yield from plots.plot_duplicates(result)


@study.experiment
def labels_(p: Setting) -> xr.Dataset:
    """Which training labels are likeliest to be wrong?

    The model votes on each label, and so do the example's neighbours, among the inputs and in three
    layers. A label is suspect if they all vote against it. Nothing is trained again.
    """
    return reading_or_skip(p, "labels")


@labels_.figure
def labels_figure(result: xr.Dataset, p: Setting) -> Shown:
    """The suspicion of all labels, and the most suspect, with the label that gets most votes."""
    yield from plots.plot_labels(result)


@study.experiment
def groups(p: Setting) -> xr.Dataset:
    """On which kinds of example does the model fail?

    Half of the test examples show where in the model's layers its failures gather. The other half
    give each group its score, beside that of other examples of the same classes.
    """
    return reading_or_skip(p, "groups")


@groups.figure
def groups_figure(result: xr.Dataset, p: Setting) -> Shown:
    """Each group's score on examples that played no part in finding it, and a random few of it."""
    yield from plots.plot_groups(result)


@study.view
def examples(results: Mapping[str, xr.Dataset], p: Setting) -> Iterator[widgets.Explorer]:
    """The suspect labels, the groups, and each class with its most suspect examples first."""
    shelves = {
        title: results[name]
        for name in ("labels", "groups")
        if name in results
        for title in results[name].shelf.values.tolist()
    }
    if not shelves:
        raise SkippedError("Run labels or groups, to have examples to explore.")

    def draw(figure: Figure, show: str, page: int) -> None:
        n = int((shelves[show].shelf == show).sum())
        start = min(page - 1, (n - 1) // gallery.PAGE) * gallery.PAGE
        plots.plot_examples(gallery.on(shelves[show], [show], gallery.PAGE, start), figure)
        figure.supxlabel(f"{start + 1} to {min(start + gallery.PAGE, n)} of the first {n}", size=9)

    yield widgets.Explorer(draw, (9.5, 4.2), show=[*shelves], page=range(1, 9))


@study.experiment
def health(p: Setting) -> xr.Dataset:
    """Does the model have a dead layer, or inputs on the wrong scale?

    A unit is dead if no training example takes it above its bend, and a layer is dead if its output
    never changes. To check the scale, the inputs are tried on other common ones.
    """
    return reading_or_skip(p, "health")


@health.figure
def health_figure(result: xr.Dataset, p: Setting) -> None:
    """The layers with the most dead units, and the score on other input scales. Both are on
    training examples."""
    plots.plot_health(result)


@study.experiment
def directions(p: Setting) -> xr.Dataset:
    """Which changes of the input does the model respond to most?

    These directions are the top eigenvectors of G, the mean outer product of the input gradients at
    test examples. The classes lie in them as far as they hold the scatter of the class means. For
    texts they are directions of the embedding, shown by the words at their two ends.
    """
    return reading_or_skip(p, "directions")


@directions.figure
def directions_figure(result: xr.Dataset, p: Setting) -> Iterator[pd.DataFrame]:
    """The input directions that move the output most, trained and re-initialised."""
    yield from plots.plot_directions(result)


@study.experiment
def nonlinearity(p: Setting) -> xr.Dataset:
    """In which layers, and where among the inputs, is the model nonlinear?

    A ReLU switches when its input changes sign. We count the units that switch within a tenth of
    the usual distance between examples. The two maps show blends of three test examples.
    """
    return reading_or_skip(p, "nonlinearity")


@nonlinearity.figure
def nonlinearity_figure(result: xr.Dataset, p: Setting) -> None:
    """By layer, the share of units that switch near an example. On the maps, dark cells hold many
    switches, and blue lines mark where the predicted class changes."""
    plots.plot_nonlinearity(result)


@study.experiment
def layers(p: Setting) -> xr.Dataset:
    """Does a layer repeat another, or did it not change in training?

    Centred kernel alignment, or CKA, measures how alike two layers arrange the same examples, from
    0 to 1. With `checkpoints`, each weight matrix is also compared with its value in the first of
    them.
    """
    return reading_or_skip(p, "layers")


@layers.figure
def layers_figure(result: xr.Dataset, p: Setting) -> None:
    """The CKA between layers, within the model and with its re-initialised copy. If there are
    checkpoints, a third panel has the weight matrices that changed least."""
    plots.plot_layers(result)


@study.experiment
def features(p: Setting) -> xr.Dataset:
    """Which features does the model decide by?

    They are the principal components of what the last layer receives. Each is shown by the test
    examples at its two ends.
    """
    return reading_or_skip(p, "features")


@features.figure
def features_figure(result: xr.Dataset, p: Setting) -> Iterator[pd.DataFrame]:
    """The four strongest features, each with the test examples at its two ends, and the share of
    its variance that the labels explain."""
    yield from plots.plot_features(result)


@study.experiment
def shift(p: Setting) -> xr.Dataset:
    """Does a second dataset look different to the model?

    We measure the gap between the model's gradients on the test set and on `shifted`. If the two
    look alike to the model, this gap is about as small as that between two samples of the test set.
    A gap tells that they differ, and not what that costs. For that, read the shifted set's score.
    """
    return reading_or_skip(p, "shift")


@shift.figure
def shift_figure(result: xr.Dataset, p: Setting) -> None:
    """The gradient gap to the shifted set, and between two samples of the test set."""
    plots.plot_shift(result)


@study.experiment
def estimate(p: Setting) -> xr.Dataset:
    """How accurate is the model on new inputs that have no labels?

    `forecast.estimate_accuracy` tells its accuracy on the inputs of `shifted`, and does not read
    their labels. With `checkpoints`, it is the mean accuracy of the last five, and without
    `shifted`, one half of the test set then stands in.
    """
    return reading_or_skip(p, "estimate")


@estimate.figure
def estimate_figure(result: xr.Dataset, p: Setting) -> None:
    """The accuracy on labelled examples, and its estimate on the new ones."""
    plots.plot_estimate(result)
