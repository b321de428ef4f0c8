"""The gap under the update rules that real training uses."""

from collections.abc import Iterable
from functools import partial
from textwrap import fill

import torch
import xarray as xr
from torch import nn

from analysis import gradients, plotting, probing, training
from analysis.data import Split
from analysis.notebook import Setting, claims
from analysis.notebook.claims import Claim
from analysis.notebook.estimates import Work
from analysis.progress import progress
from analysis.results import stack
from replications.gradient_directions.base import study
from replications.gradient_directions.judging import each
from replications.gradient_directions.networks import network_for, task_of
from replications.gradient_directions.runs import moments, passes, unless_overflowing
from replications.gradient_directions.tasks import loss_for, seen_in, source

COVERED_BY_THEOREM = ["plain", "Adam's diagonal", "minibatch on itself"]


def gaps_by_rule(
    network: nn.Module,
    loss: training.Loss,
    adam: torch.optim.Adam,
    train: Split,
    test: Split,
    share: float,
    seed: int,
) -> xr.DataArray:
    step_bias = partial(gradients.step_bias, network, loss, test_share=share)
    stepped = partial(step_bias, train, test)
    scale = gradients.adam_diagonal(network, adam)
    few = {n: (train.sample(n, seed), test.sample(n, seed)) for n in (8, 64)}
    past = {
        name: adam.state.get(weight, {}).get("exp_avg", torch.zeros_like(weight))
        for name, weight in network.named_parameters()
    }
    found = {
        "plain": stepped(),
        "Adam's diagonal": stepped(rule=lambda g: {name: g[name] * scale[name] for name in g}),
        "minibatch on itself": step_bias(*few[8]),
        "sign": stepped(rule=lambda g: {name: g[name].sign() for name in g}),
        "minibatches of 64": stepped(batches=few[64]),
        "minibatches of 8": stepped(batches=few[8]),
        "momentum": stepped(rule=lambda g: {name: g[name].lerp(past[name], 0.9) for name in g}),
        "Adam's step": stepped(rule=adam),
    }
    return xr.DataArray([result.gap.item() for result in found.values()], {"rule": list(found)})


def always_adam(p: Setting) -> None:
    if p.optimizer != "adam":
        p.note(f"The rules of variants need Adam's state, so it ignores optimizer {p.optimizer}.")


def variant_costs(p: Setting) -> list[Work | float]:
    task = task_of(p, p.model)
    size = 4 * p.probe_size * source(p, task).train.n_classes
    measuring = passes(p, p.model, task, min(size, 512), 15 * 14 * max(1, size / 512))
    return [passes(p, p.model, task, p.batch_size, p.steps), measuring, 1]


@study.experiment(needs=always_adam, cost=variant_costs)
def variants(p: Setting, seed: int) -> xr.Dataset:
    """Does the theorem survive minibatches, momentum and Adam?

    The theorem says that the gap is never negative, but real training does not follow the plain
    gradient. At checkpoints of a run with Adam we form both directions by other rules, and score
    them on held-out samples four times as large as usual.

    The theorem covers three rules: the plain gradient, the gradient scaled by Adam's diagonal, and
    a minibatch that is scored on itself. For the others the gap may be negative, and we count how
    often it is.
    """
    task = task_of(p, p.model)
    examples, held_out, _ = source(p, task)
    seen, loss = seen_in(p, task), loss_for(p, task)
    network = network_for(p, seed, p.model, task).train()
    batches = examples.stream(seen, p.batch_size, seed)
    train, test, _ = held_out.probes(seen, 4 * p.probe_size, seed)
    share = examples.test_share(seen)
    adam = torch.optim.Adam(network.parameters(), p.lr)
    measured_at = moments(p)
    gaps, losses = {}, []
    for step in progress(range(1, p.steps + 1), "training"):
        x, y = probing.placed(next(batches), network)
        adam.zero_grad()
        value = loss(network(x), y)
        value.backward()
        adam.step()
        losses.append(value.detach())
        if step in measured_at:
            with unless_overflowing("lr"):
                found = gaps_by_rule(network, loss, adam, train, test, share, seed + step)
            gaps[step] = {"gap": found}
    if losses[-1] > 100 * max(losses[0].item(), 1):
        p.doubt(f"Training diverged at lr={p.lr:g}. Lower lr.")
    return stack("step", gaps)


def negative_share(result: xr.Dataset) -> xr.DataArray:
    return (result.gap < 0).mean("step").rename("share of negative gaps")


@variants.claims
def variants_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    for rule, share in each(negative_share(result), "rule"):
        statement = f"The gap is never negative: {rule}"
        claim = claims.exact(statement, share.mean(), 0, "share of all checkpoints", tolerance=0)
        yield claim if rule in COVERED_BY_THEOREM else claim.reviewer("Review 2")


@variants.figure
def variants_figure(result: xr.Dataset, p: Setting) -> None:
    """How often each rule's gap is negative, over the checkpoints of each repeat."""
    ax = plotting.dots(negative_share(result), "rule", ax=plotting.wide_panel(9))
    ax.set_xticklabels([fill(rule, 12) for rule in result.rule.values])
    edge = len(COVERED_BY_THEOREM) - 0.5
    ax.axvspan(-0.5, edge, label="covered by the theorem", **plotting.MARGIN)
