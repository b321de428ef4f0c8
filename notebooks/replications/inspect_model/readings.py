"""Each reading with its figure. The control is a re-initialised copy of the model."""

from collections.abc import Iterator, Mapping

import pandas as pd
import xarray as xr

from analysis import (
    inspection,
)
from analysis.inspection import plots
from analysis.notebook import Setting
from replications.inspect_model.base import reading, reading_or_skip, study


@study.experiment
def findings(p: Setting) -> xr.Dataset:
    """What do the readings say, in plain sentences?

    Each sentence is computed from one of the other readings. Three defects are looked for, and are
    named first if they are found: a dead layer, a shortcut in a corner of the training images, and
    inputs on the wrong scale.
    """
    found = {name: reading(p, name) for name in [*inspection.READINGS, "shift", "estimate"]}
    return inspection.findings({k: v for k, v in found.items() if not isinstance(v, str)})


@findings.figure
def findings_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    yield from result.text.values.tolist()


@study.answer
def score_and_defects(results: Mapping[str, xr.Dataset], p: Setting) -> str:
    found = inspection.findings({k: results[k] for k in ("performance", "health") if k in results})
    score = found.text.values[found.reading == "performance"][0]
    defects = found.text.values[found.defect != ""].tolist()
    if "health" in results and not defects:
        defects = ["Its health checks, which cover only a few kinds of defect, find nothing."]
    return " ".join([score, *defects])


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
def health(p: Setting) -> xr.Dataset:
    """Does the model have a dead layer, a shortcut, or inputs on the wrong scale?

    A unit is dead if no training example takes it above its bend, and a layer is dead if its output
    never changes. To find a shortcut, each corner of an image is swapped with that of an image from
    another class. A sound model does not follow the corner. To check the scale, the inputs are
    tried on other common ones.
    """
    return reading_or_skip(p, "health")


@health.figure
def health_figure(result: xr.Dataset, p: Setting) -> None:
    """The layers with the most dead units; how often the model follows a swapped corner; and its
    score on other input scales. All are on training examples."""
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
    0 to 1. If a hidden layer all but repeats the one before, the findings name it. With
    `checkpoints`, each weight matrix is also compared with its value in the first of them.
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

    From the last five `checkpoints`, `forecast.estimate_accuracy` tells their mean accuracy on the
    inputs of `shifted`, whose labels it does not read. Without `shifted`, one half of the test set
    stands in.
    """
    return reading_or_skip(p, "estimate")


@estimate.figure
def estimate_figure(result: xr.Dataset, p: Setting) -> None:
    """The checkpoints' accuracy on labelled examples, and its estimate on the new ones."""
    plots.plot_estimate(result)
