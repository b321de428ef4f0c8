"""Two attempts to use the gap in order to generalise better."""

from collections.abc import Iterable, Sequence
from textwrap import fill

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import cosine_similarity, cross_entropy

from analysis import gradients, plotting, probing, training
from analysis.data import Split
from analysis.notebook import Setting, claims, kinds, require
from analysis.notebook.claims import Claim, pair
from analysis.notebook.estimates import Work
from analysis.progress import progress
from analysis.results import stack
from analysis.runtime import derive_seed
from replications.gradient_directions.base import study
from replications.gradient_directions.figures import draw_grey_dots
from replications.gradient_directions.judging import each, if_fitted, late
from replications.gradient_directions.networks import network_for, task_of
from replications.gradient_directions.runs import (
    N_CHECKPOINTS,
    moments,
    passes,
    unless_overflowing,
)
from replications.gradient_directions.tasks import seen_in, source

study.parameter(
    "steering", 0.2, "The weight of the penalty on the angle θ, in remedies.", kinds.Positive
)

USES = ["unused", "trained on", "steered", "both"]

TwoBatches = Sequence[tuple[Tensor, Tensor]]  # One of seen combinations, and one of spare ones.


def halves(seen: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The unseen combinations, as flags: the spare ones, and those that are scored."""
    places = np.random.default_rng(seed).permutation(np.flatnonzero(~seen))
    spare = np.zeros_like(seen)
    spare.flat[places[: len(places) // 2]] = True
    return spare, ~seen & ~spare


def mixed_loss(network: nn.Module, batches: TwoBatches, share: float) -> Tensor:
    (x, y), (spare_x, spare_y) = batches
    output, spare_output = network(torch.cat([x, spare_x])).split([len(x), len(spare_x)])
    return torch.lerp(cross_entropy(output, y), cross_entropy(spare_output, spare_y), share)


def misalignment(network: nn.Module, batches: TwoBatches, share: float) -> Tensor:
    """1 − cos θ, to be differentiated. Fused attention has no second derivative."""

    def slope(x: Tensor, y: Tensor) -> Tensor:
        weights = [w for w in network.parameters() if w.requires_grad]
        loss = cross_entropy(network(x), y)
        parts = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    with probing.borrowed(network, grad=True), sdpa_kernel(SDPBackend.MATH):
        a, b = (slope(x, y) for x, y in batches)
    return 1 - cosine_similarity(a, a.lerp(b, share), dim=0)


def loss_with_spare(
    p: Setting, network: nn.Module, batches: TwoBatches, share: float, use: str
) -> Tensor:
    if use in ("trained on", "both"):
        loss = mixed_loss(network, batches, share)
    else:
        x, y = batches[0]
        loss = cross_entropy(network(x), y)
    if use in ("steered", "both"):
        return loss + p.steering * misalignment(network, batches, share)
    return loss


def standing(
    network: nn.Module, train: Split, spare: Split, test: Split, share: float
) -> dict[str, xr.DataArray | float]:
    found: dict[str, xr.DataArray | float] = {}
    found["train_accuracy"] = training.evaluate(network, train)["accuracy"]
    for name, other in {"spare": spare, "test": test}.items():
        with unless_overflowing("lr"):
            both = gradients.gradient_bias(network, cross_entropy, train, other, test_share=share)
        found[f"{name}_gap"], found[f"{name}_loss"] = both.gap, both.test_loss
    found["test_accuracy"] = training.evaluate(network, test)["accuracy"]
    return found


def two_unseen_pairs(p: Setting) -> None:
    unseen = ~seen_in(p, task_of(p, p.model))
    require(unseen.sum() > 1, "It needs two labels, and two or more unseen combinations of them.")


def remedy_costs(p: Setting) -> list[Work]:
    task = task_of(p, p.model)
    probed = N_CHECKPOINTS * len(USES) * 5 * p.probe_size * source(p, task).train.n_classes
    return [passes(p, p.model, task, p.batch_size, 16 * p.steps + probed / p.batch_size)]


@study.experiment(use=USES, needs=two_unseen_pairs, cost=remedy_costs)
def remedies(p: Setting, seed: int, use: str) -> xr.Dataset:
    """Can the gap be used to generalise better?

    A gap needs labelled examples of unseen combinations, so any use of it must beat the plain use
    of those examples. Each repeat deals the unseen combinations into two halves. One gives a small
    spare set, and the other is only ever scored.

    The plain use in training is to train on the spare set, so that each step follows the gradient
    on all data. To steer instead, we add `steering` × (1 − cos θ) to the loss, where θ is the angle
    between that gradient and the training gradient. This penalty vanishes where the gap does, and
    is never infinite. One more arm does both.

    The plain use in stopping is to choose the checkpoint with the least loss on the spare set, and
    we compare that with the one with the least gap. An untrained network has a small gap too, so
    both rules choose among the checkpoints within 0.1 of their run's best seen accuracy.
    """
    task = task_of(p, p.model)
    examples, held_out, _ = source(p, task)
    seen = seen_in(p, task)
    is_spare, is_scored = halves(seen, seed)
    share = float(is_spare.sum() / (seen | is_spare).sum())
    size = p.probe_size * examples.n_classes
    spare = Split(*next(examples.stream(is_spare, size, derive_seed(seed, "spare"))))
    train, _, _ = held_out.probes(seen, p.probe_size, seed)
    _, test, _ = held_out.probes(~is_scored, p.probe_size, seed)

    network = network_for(p, seed, p.model, task).train()
    update = training.OPTIMIZERS[p.optimizer](network.parameters(), lr=p.lr, weight_decay=0)
    stream = examples.stream(seen, p.batch_size, seed)
    measured_at = moments(p)
    found = {}
    for step in progress(range(1, p.steps + 1), "training"):
        few = spare.sample(p.batch_size, derive_seed(seed, "spare", step))
        batches = probing.placed((next(stream), (few.x, few.y)), network)
        update.zero_grad()
        try:
            loss_with_spare(p, network, batches, share, use).backward()
        except NotImplementedError as error:  # As for a bag of words.
            require(False, f"Steering needs second derivatives, but {error} Choose another model.")
        update.step()
        if step in measured_at:
            found[step] = standing(network, train, spare, test, share)
    return stack("step", found)


def outcomes(result: xr.Dataset) -> dict[str, xr.DataArray]:
    """Accuracy on the scored combinations: late in each arm, or where a rule stops."""
    found = dict(each(late(result.test_accuracy), "use"))
    plain = result.sel(use="unused")
    is_ready = plain.train_accuracy >= plain.train_accuracy.max("step") - 0.1
    for rule in ("loss", "gap"):
        chosen = plain[f"spare_{rule}"].where(is_ready).argmin("step")
        found[f"stopped by {rule}"] = plain.test_accuracy.isel(step=chosen)
    return found


@remedies.claims
def remedies_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    found = outcomes(result)

    def beats(statement: str, arm: str, control: str) -> Claim:
        words = f"accuracy on the scored combinations, {arm} against {control}"
        claim = claims.greater(statement, found[arm], found[control], words)
        return if_fitted(claim, result.sel(use=[arm, control] if arm in USES else "unused"))

    for statement, arm, control in [
        ("Steering by the gap beats leaving the spare set unused", "steered", "unused"),
        ("Steering by the gap beats training on the spare set", "steered", "trained on"),
        ("Steering by the gap adds to training on the spare set", "both", "trained on"),
        ("Stopping by the gap beats stopping by the loss", "stopped by gap", "stopped by loss"),
    ]:
        yield beats(statement, arm, control).reviewer("Review 1")
    statement = "Training on the spare set helps on other unseen combinations"
    yield beats(statement, "trained on", "unused")

    gaps = pair(late(result.test_gap), use=["steered", "unused"])
    statement = "Steering shrinks the gap on combinations that it never met"
    shrinks = claims.less(statement, *gaps, "late gap, steered against unused", log=True)
    yield if_fitted(shrinks, result.sel(use=["steered", "unused"]))


@remedies.figure
def remedies_figure(result: xr.Dataset, p: Setting) -> None:
    """On the combinations that no arm met, for each use of the spare set: the late gap, and the
    accuracy late in training or where it was stopped."""
    left, right = plotting.panels(2, size=(11, 3.8))
    gaps = dict(each(late(result.test_gap), "use"))
    draw_grey_dots(gaps, "use of the spare set", "late gap", left)
    left.set_yscale("log")
    ends = {fill(use, 8): accuracy for use, accuracy in outcomes(result).items()}
    draw_grey_dots(ends, "use of the spare set", "both labels right", right)
    right.set_ylim(0, 1.02)
