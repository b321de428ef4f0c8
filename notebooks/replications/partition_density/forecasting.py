"""Early complexity as a forecast of the final robustness."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import nn

from analysis import plotting, probing, training
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds, scores
from analysis.notebook.claims import Claim, pair
from analysis.runtime import derive_seed, seeded
from replications.partition_density.arms import redesignable, runs
from replications.partition_density.base import build, inputs, study
from replications.partition_density.measures import attack, closely, count

study.parameter(
    "forecast_runs", 15, "Runs with random settings in each repeat of forecast.", kinds.whole(4)
)
study.parameter(
    "forecast_at", 0.1, "The share of the steps up to which their readings are taken.", kinds.Share
)


def progress_measures(p: Setting, network: nn.Module, points: Split, seed: int) -> dict[str, float]:
    counted = count(p, network, points.x, seed)
    with probing.borrowed(network, grad=True) as network:
        x, y = probing.placed((points.x, points.y), network)
        logits, weights = probing.run(network, x.requires_grad_()), [*network.parameters()]
        loss = training.LOSSES[p.loss](logits, y)
        others = logits.scatter(1, y[:, None], -torch.inf)
        lead = logits.gather(1, y[:, None])[:, 0] - others.amax(1)
        slope = torch.autograd.grad(lead.sum(), x, retain_graph=True)[0].flatten(1).norm(dim=1)
        gradient = torch.autograd.grad(loss, weights, materialize_grads=True)
    sizes = {
        "local complexity": (1 + counted.local_complexity.mean()) / counted.units.sum(),
        "training loss": loss,
        "weight norm": nn.utils.get_total_norm(weights),
        "gradient norm": nn.utils.get_total_norm(gradient),
    }
    found = {name: np.log(size.item() + 1e-12) for name, size in sizes.items()}
    return found | {"margin": (lead / (slope + 1e-12)).median().item()}


def held_out_errors(predictors: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Of a ridge regression that leaves out each run in turn. Both have a row for each run."""
    x = (predictors - predictors.mean(0)) / (predictors.std(0) + 1e-12)
    hat = x @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T) + 1 / len(x)
    return (target - hat @ target) / (1 - hat.diagonal())


def redesignable_classifier(p: Setting) -> None:
    redesignable(p)
    scores.needs_classes(p)


@study.experiment(
    run=lambda p: range(p.forecast_runs),
    needs=redesignable_classifier,
    cost=lambda p: runs(p, p.forecast_runs),
)
def forecast(p: Setting, seed: int, run: int) -> dict[str, Any]:
    """Does complexity early in training forecast the final robustness?

    The papers call local complexity a progress measure, and a reviewer asks how it compares with
    others. The test is ours. Many runs draw their width, depth, weight decay and initial scale at
    random. Each measure is read at four early steps, and a ridge regression on those four values
    predicts the final robust accuracy, always of a run that it was not fitted on.

    One rival is the margin: the lead of the true class, divided by the norm of that lead's input
    gradient. It would be the distance to the boundary if the network were linear.
    """
    seed = derive_seed(seed, "forecast", run)
    least, most = np.log([16, 1, 0.01, 0.5]), np.log([128, 5, 1, 4])
    logs = np.random.default_rng(seed).uniform(least, most)
    width, depth, decay, scale = np.exp(logs).tolist()
    q = p.but(width=round(width), depth=round(depth))
    with seeded(seed):
        train, network = inputs(p)[0].train.sample(p.n_examples, seed), build(q)
    for parameter in network.parameters():
        parameter.data *= scale
    early = {max(1, round(p.forecast_at * p.steps * share)) for share in (0.05, 0.15, 0.5, 1)}
    measure = partial(progress_measures, p, points=train.sample(p.n_points, seed), seed=seed)
    budget = p.pick("steps", "lr", "optimizer", "batch_size") | {"weight_decay": decay}
    budget |= {"loss": training.LOSSES[p.loss], "seed": seed}
    readings = training.train(network, train, measure=measure, at=early, checkpoints=p, **budget)
    return {
        "reading": readings.to_dataarray("measure"),
        "log_setting": xr.DataArray(logs, {"setting": ["width", "depth", "decay", "scale"]}),
        "robust_accuracy": attack(closely(p, p.steps), network, seed).robust_accuracy,
    }


@forecast.finish
def forecast_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    def rows(values: xr.DataArray) -> np.ndarray:
        return values.values.reshape(target.size, -1)

    target, settings = result.robust_accuracy, result.log_setting
    given = {name: rows(result.reading.sel(measure=name)) for name in result.measure.values}
    given |= {"settings": rows(settings), "nothing": rows(settings)[:, :0]}
    given["settings and complexity"] = np.hstack([given["settings"], given["local complexity"]])
    errors = [held_out_errors(x, target.values.ravel()) for x in given.values()]
    error = (("predictor", *target.dims), np.reshape(errors, (-1, *target.shape)))
    return result.assign(error=error).assign_coords(predictor=[*given])


@forecast.claims
def forecast_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    def better(statement: str, *compared: str) -> Claim:
        errors = pair(abs(result.error).mean("run", skipna=False), predictor=[*compared])
        return claims.less(statement, *errors, "mean error, from {} against {}".format(*compared))

    own = "local complexity"
    yield better("Early complexity tells something of the final robustness", own, "nothing")
    for rival in [*result.measure.values[1:], "settings"]:
        yield better(f"It forecasts robustness better than the {rival}", own, rival).reviewer()
    yield better("It adds to what the settings tell", "settings and complexity", "settings")


@forecast.figure
def forecast_figure(result: xr.Dataset, p: Setting) -> None:
    """The error of each forecast of the final robust accuracy, and two of those forecasts."""
    left, right = plotting.panels(2, size=(9, 3.4))
    errors = abs(result.error).mean("run").rename("mean error")
    plotting.ranked(errors, "predictor", ax=left)
    for name in ("local complexity", "margin"):
        predicted = result.robust_accuracy - result.error.sel(predictor=name)
        right.scatter(predicted, result.robust_accuracy, 14, alpha=0.7, label=name)
    right.axline(
        [result.robust_accuracy.mean().item()] * 2, slope=1, label="exact", **plotting.REFERENCE
    )
    right.set(xlabel="forecast", ylabel="final robust accuracy")
    right.legend()
