"""What each model learns: under a guide, beside a twin, and from its gradient."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from torch import nn

from analysis import features, gradients, plotting, training
from analysis.notebook import Setting
from replications.compare_architectures.base import examples, held_out, names, new, unseen
from replications.compare_architectures.figures import by_model, draw
from replications.compare_architectures.instruments import beside, instrument
from replications.compare_architectures.tuned import (
    best,
    best_run,
    final_score,
    reading,
    runs,
    tuning_cost,
)


@instrument(cost=lambda p: [*tuning_cost(p), *runs(p, 2, "guided")])
def guidance_(p: Setting, seed: int, model: str) -> dict[str, Any]:
    """Does a model learn better when another one guides it?

    Each model is trained again at its best learning rate, with a penalty that draws its hidden
    representations towards those of a trained guide. The first rival guides `model`, and `model`
    guides every rival.
    """
    guide = best_run(p, names(p)[1] if model == p.model else p.model, seed)
    helped, alone = final_score(p, model, seed, guide), final_score(p, model, seed)
    return {f"test_{p.score}": beside(guided=helped, unguided=alone)}


@guidance_.figure
def guidance_figure(result: xr.Dataset, p: Setting) -> None:
    """The test score with and without guidance by the other model. This is an outcome, and
    predicts nothing beyond itself."""
    draw("guidance", result, plotting.wide_panel())


def overlap(p: Setting, seed: int, *networks: nn.Module) -> float:
    x = held_out(p, seed)[: 5 * p.n_points]
    return features.soft_overlap(*(features.read_out(n, x, batch_size=256)[0] for n in networks))


@instrument(cost=lambda p: [*tuning_cost(p), *runs(p, 1, "twin")])
def features_(p: Setting, seed: int, model: str) -> dict[str, Any]:
    """Do two copies of an architecture learn the same features?

    A network's twin has the same architecture and learning rate, and another seed. A feature is a
    principal component of its last hidden layer. We measure how far the top ten features of the two
    overlap, and the control is that overlap for an untrained network. If twins err independently
    enough, the share of test examples on which they agree also tells a classifier's accuracy,
    without any labels.
    """
    network, twin, test = best(p, model, seed), best(p, model, seed, twin=True), held_out(p, seed)
    agreed: dict[str, float] = {} if p.data.targets else {"agreement": np.nan, "accuracy": np.nan}
    if agreed and network is not None and twin is not None:
        votes = [training.predict(n, test, batch_size=256).argmax(1) for n in (network, twin)]
        found = features.agreement(votes, test.y)
        agreed = {name: found[name].item() for name in agreed}
    networks = network, new(p, model, seed, untrained=True)
    after, before = (reading(partial(overlap, p, seed), n, twin) for n in networks)
    return {"feature_overlap": beside(trained=after, untrained=before), **agreed}


@features_.figure
def features_figure(result: xr.Dataset, p: Setting) -> None:
    """The overlap with a trained twin's features, and the twins' agreement and accuracy. The
    overlap has not been shown to predict anything. Twins that share their examples agree more often
    than they are right; with some labels, forecast.estimate_accuracy corrects for that."""
    left, *right = plotting.panels(1 + ("agreement" in result))
    draw("features", result, left)
    for ax in right:
        both = result[["agreement", "accuracy"]].to_dataarray("twins", "share of the test examples")
        by_model(both.transpose(..., "twins"), ax)


@instrument(cost=lambda p: [*tuning_cost(p), *(p.work(n, 64, p.n_points / 8) for n in names(p))])
def gradients_(p: Setting, seed: int, model: str) -> dict[str, Any]:
    """Does the training gradient point the same way as the gradient on unseen data?

    The gap measures how much better a step would serve the test examples if it followed their
    gradient too. They come from the dataset `shifted`, if one is given. Any two samples have some
    gap, so the control, or floor, is the gap to a second sample of training examples.
    """
    train, network = examples(p, seed)[0], best(p, model, seed)
    if network is None:
        return {"gap": beside(measured=np.nan, floor=np.nan)}
    size = min(2 * p.n_points, len(train) // 2, len(unseen(p)))
    sets = train[:size], unseen(p).sample(size, seed)
    found = gradients.gradient_bias(
        network, None, *sets, control=train[size : 2 * size], batch_size=64
    )
    return {"gap": beside(measured=found.gap, floor=found.floor)}


@gradients_.figure
def gradients_figure(result: xr.Dataset, p: Setting) -> None:
    """The gap from the training gradient to the test gradient, and to another training sample's. It
    tells that two sets differ. Using it to adjust or stop training did not raise accuracy."""
    draw("gradients", result, plotting.wide_panel())
