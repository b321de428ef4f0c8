"""How common the features are, among examples and among models (O.1 and O.3)."""

from collections.abc import Iterable, Iterator

import numpy as np
import xarray as xr
from scipy.stats import entropy
from torch import nn

from analysis import features, plotting, results
from analysis.features import plots
from analysis.notebook import Setting, claims, kinds, skipping
from analysis.notebook.claims import Claim, pair
from analysis.notebook.estimates import Work
from replications.feature_interaction.base import (
    base_cost,
    design,
    held_out,
    if_fitted,
    inputs,
    study,
    subset_size,
    trained_on,
)
from replications.feature_interaction.measures import (
    LONG_TAIL,
    at_highest,
    beyond_controls,
    draw_frequencies,
    draw_measures,
    observations,
    ranked,
    summaries,
)
from replications.feature_interaction.tensors import (
    SOURCES,
    components,
    of_classifiers,
    pictures_at,
    tensor_of,
    usable_k,
)

study.parameter(
    "checkpoint_epochs",
    [1, 3, 10, 30],
    "Measured in checkpoints, which trains that long.",
    kinds.several(kinds.Whole),
)


N_EXPLORED = 1000  # The explorers get this many test examples.


@study.experiment(source=SOURCES, needs=usable_k, cost=lambda p: [*base_cost(p), 2])
def interaction(p: Setting, seed: int, source: str) -> xr.Dataset:
    """Are a few features common and most rare, and do more models learn the common ones?

    A feature is a cluster of principal components, from the members' last hidden layers, that rise
    and fall together over the test examples. Its frequency is the share of examples on which it is
    active. The paper finds a long tail of rare features (O.1), and the frequent ones in more models
    (O.3). We call the tail long if the commonest tenth of the features has over 0.2 of all
    occurrences. The tail itself is the rarer half.

    A large cluster has more chances to be active, whatever the data. So we add two controls: the
    members left untrained, and Gaussian noise in place of their activations. They are compared by a
    feature's rate, which is how often one of its components is active.
    """
    return summaries(p, seed, source).drop_dims(["confidence", "answers"], errors="ignore")


@interaction.finish
def interaction_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    """Add the first repeat's tensor, and for the explorers its components on a few examples."""
    kept = ["cluster", "active", "in_example", "in_model", "n_features", "n_models", "member_rate"]
    few = components(p, p.first_seed)[0][["score", "correlation"]].head(example=N_EXPLORED)
    few["score"] = few.score.astype("float16")
    few["picture"] = pictures_at(p, slice(N_EXPLORED)).astype("float16")
    result = result.merge(tensor_of(p, p.first_seed)[kept])
    return result.merge(few.rename(example="explored"))


@interaction.claims
def interaction_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    trained = result.sel(source="trained")
    statement = "Feature frequency has a long tail"
    control = "top tenth's share, against twice an even one"
    claim = claims.greater(statement, trained.top_tenth_share, LONG_TAIL, control)
    yield if_fitted(p, claim.paper("O.1, Fig. 2b"), trained)
    yield from beyond_controls(claims.greater, statement, result.top_tenth_share, ["noise"])

    claim = claims.less(
        "Tail features are rarer in trained models than in untrained ones",
        *pair(result.tail_frequency, source=["trained", "untrained"]),
        "the tail's mean frequency, trained against untrained",
        log=True,
    )
    yield if_fitted(p, claim.paper("O.1, Fig. 2a", "much rarer"), trained)

    statement = "Frequent features are in more models"
    control = "ρ(frequency, models), against 0"
    claim = claims.greater(statement, trained.frequency_correlation, 0, control)
    yield if_fitted(p, claim.paper("O.3, Fig. 3b", "linearly or faster"), trained)
    yield from beyond_controls(claims.greater, statement, result.rate_correlation)


@interaction.figure
def interaction_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """Above: who holds which feature in the first repeat, and how frequent the features are. Below:
    two measures of the long tail, and two of whether frequent features are in more models."""
    left, right = plotting.panels(2, size=(10, 3.6))
    plots.plot_ownership(result, ax=left)
    draw_frequencies(result, "source", right)
    names = ["top_tenth_share", "tail_frequency", "frequency_correlation", "rate_correlation"]
    draw_measures(result, "source", names, plotting.panels(4, size=(11, 2.9)))
    count = result.frequency.sel(source="trained").count("rank").mean().item()
    yield f"A trained ensemble has {count:.0f} features on average, and the paper's has 680."


def steps_per_epoch(p: Setting) -> int:
    return max(1, subset_size(p, p.data) // p.batch_size)


def checkpoints_cost(p: Setting) -> list[Work | float]:
    steps = max(p.steps, p.checkpoint_epochs[-1] * steps_per_epoch(p))
    steps += (len(p.checkpoint_epochs) + 1) * p.n_test / p.batch_size / 3
    return [p.work(p.model, p.batch_size, p.members * steps, **design(p)), len(p.checkpoint_epochs)]


@study.experiment(needs=of_classifiers, cost=checkpoints_cost)
def checkpoints(p: Setting, seed: int) -> xr.Dataset:
    """How do the features' frequencies change during training?

    The paper finds that the tail, the rarer half of the features, becomes rarer within one epoch.
    The head, the commonest tenth, first grows and is then pruned (O.1). Our members start
    untrained, and train for `steps` or to the last of `checkpoint_epochs`, whichever is later. The
    effective number of features is the exponential of the entropy of their frequencies.
    """
    test = held_out(p, seed)
    epochs = [0, *p.checkpoint_epochs]
    at = [epoch * steps_per_epoch(p) for epoch in epochs]
    p = p.but(steps=max(p.steps, at[-1]))
    seen, found = [], {}

    def look(network: nn.Module) -> dict[str, float]:
        activations, predicted = (part.cpu() for part in features.read_out(network, test))
        seen.append((activations, (predicted == test.y).numpy().mean()))
        return {}

    with skipping():  # A diverged member has no features.
        fit = trained_on(p, inputs(p), seed, untrained=True, measure=look, at=at)[1]
        for i, epoch in enumerate(epochs):
            activations, accuracies = zip(*seen[i :: len(at)], strict=True)  # They train in turn.
            percentiles = p.pick("corr_percentile", "data_percentile")
            tensor = features.interaction_tensor(activations, k=usable_k(p), **percentiles)
            found[epoch] = observations(tensor).assign(
                frequency=ranked(tensor),
                effective=np.exp(entropy(tensor.frequency)),
                accuracy=np.mean(accuracies),
            )
    return results.stack("epoch", found).assign(train_accuracy=fit)


@checkpoints.claims
def checkpoints_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    start, early, end = (result.isel(epoch=i) for i in (0, 1, -1))
    sooner = claims.less(
        "Tail features become rarer within one epoch",
        early.tail_frequency,
        start.tail_frequency,
        "the tail's mean frequency, against the start",
        log=True,
    )
    sooner = sooner.given(early.epoch <= 1, "Add 1 to checkpoint_epochs.")
    sooner = sooner.given(
        2 * early.accuracy >= start.accuracy + end.accuracy,
        "The first epoch brings under half of the gain in accuracy. Raise n_examples or lr.",
    )
    yield if_fitted(p, sooner.paper("O.1, Fig. 2a"), result)

    pruned = claims.greater(
        "The head of the frequencies first grows, and is then pruned",
        at_highest(result.head_frequency.isel(epoch=slice(1, -1)), "epoch"),
        np.maximum(start.head_frequency.values, end.head_frequency.values),
        "its peak, against the higher of start and end",
    )
    fewer = claims.less(
        "Training leaves fewer effective features than there were at the start",
        end.effective,
        start.effective,
        "their number, against the start",
    )
    reason = "The paper looks over 30 epochs. Add 30 to checkpoint_epochs."
    for claim in (pruned, fewer):
        yield if_fitted(p, claim.given(end.epoch >= 30, reason).paper("O.1, Fig. 2a"), result)


@checkpoints.figure
def checkpoints_figure(result: xr.Dataset, p: Setting) -> None:
    """The features' frequencies at each checkpoint, their mean in the head and in the tail, and
    their effective number."""
    first, *others = plotting.panels(4)
    draw_frequencies(result, "epoch", first)
    draw_measures(result, "epoch", ["head_frequency", "tail_frequency", "effective"], others)
