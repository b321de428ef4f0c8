"""Two tasks that one architecture finds hard and another easy: copying digits, and parity."""

from collections.abc import Iterable, Iterator

import xarray as xr
from torch import nn

from analysis import models
from analysis.guidance.tasks import COPY_TOKENS, PARITY_PADDING, PARITY_TOKENS
from analysis.guidance.tasks import copy_paste as digits_to_copy
from analysis.guidance.tasks import parity as bits_to_count
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim
from replications.guidance.arms import compared
from replications.guidance.base import study
from replications.guidance.costs import costing
from replications.guidance.figures import draw_comparison
from replications.guidance.judging import (
    Row,
    chosen,
    if_guide_learned,
    matched_sooner,
    usual_claims,
)
from replications.guidance.runs import run, scored
from replications.guidance.sequences import (
    encoder,
    sequence_budget,
    synthetic_batches,
    synthetic_examples,
)
from replications.guidance.tasks import Budget, Learner, Task

study.parameter("rnn_depth", 2, "Layers of the RNN in copy_paste.", kinds.Whole)
study.parameter(
    "copy_layers",
    "all",
    "The guide's layers that copy_paste pairs: all, or attention.",
    kinds.choice(["all", "attention"]),
)
study.parameter(
    "copy_lengths",
    [8],
    "The number of digits, or the fewest and the most.",
    kinds.many(kinds.Whole),
)
study.parameter("copy_steps", 360, "The budget of both models in copy_paste.", kinds.Whole)
study.parameter(
    "parity_lengths",
    [2, 10],
    "The number of bits, or the fewest and the most.",
    kinds.many(kinds.Whole),
)
study.parameter("parity_steps", 360, "The budget of both models in parity.", kinds.Whole)
study.parameter(
    "parity_examples",
    None,
    "Size of a fixed training set in parity. None takes sequence_examples.",
    kinds.optional(kinds.whole(4)),
)
study.parameter("parity_depth", 1, "Layers of the transformer in parity.", kinds.Whole)
study.parameter(
    "parity_width",
    None,
    "Of both models in parity. None takes transformer_width and rnn_width.",
    kinds.optional(kinds.Whole),
)
study.parameter(
    "parity_heads",
    None,
    "Attention heads in parity. None takes heads.",
    kinds.optional(kinds.Whole),
)
study.parameter(
    "parity_lr",
    None,
    "The transformer's learning rate in parity. None takes sequence_lr.",
    kinds.optional(kinds.Positive),
)
study.parameter(
    "parity_guide_lr",
    0.01,
    "The RNN's learning rate in parity. None takes sequence_lr.",
    kinds.optional(kinds.Positive),
)

COPY_PASTE = Row("Copy-paste", "Table 2", 14.35, 23.27, 42.56, "copy_steps")
PARITY = Row("Parity", "Table 2", 71.98, 78.49, 70.38, "parity_steps")
DIGITS = COPY_TOKENS, COPY_TOKENS  # The sizes of the vocabulary and of the output.
BITS = PARITY_TOKENS, 2


def copy_target(p: Setting) -> nn.Module:
    return models.Recurrent(*DIGITS, width=p.rnn_width, depth=p.rnn_depth)


def copy_budget(p: Setting) -> Budget:
    return sequence_budget(p, p.copy_steps)


def parity_target(p: Setting) -> nn.Module:
    design = {"width": p.parity_width, "depth": p.parity_depth, "heads": p.parity_heads}
    return encoder(p, *BITS, padding=PARITY_PADDING, **design)


def parity_guide(p: Setting) -> nn.Module:
    width = p.parity_width or p.rnn_width
    return models.Recurrent(*BITS, padding=PARITY_PADDING, width=width, depth=1)


def own_size(p: Setting) -> Setting:
    return p.but(sequence_examples=p.parity_examples) if p.parity_examples else p


COPYING = Task(
    "copying",
    target=Learner(copy_target, copy_budget, "sequence_lr"),
    guide=Learner(lambda p: encoder(p, *DIGITS), copy_budget, "sequence_lr"),
    batches=lambda p, seed: synthetic_batches(p, seed, digits_to_copy, p.copy_lengths),
    examples=lambda p, seed: synthetic_examples(p, seed, digits_to_copy, p.copy_lengths),
    shape=lambda p: (2 * max(p.copy_lengths),),
    layers=lambda p: p.copy_layers,
)
COUNTING = Task(
    "counting",
    target=Learner(
        parity_target, lambda p: sequence_budget(p, p.parity_steps, p.parity_lr), "parity_lr"
    ),
    guide=Learner(
        parity_guide,
        lambda p: sequence_budget(p, p.parity_steps, p.parity_guide_lr),
        "parity_guide_lr",
    ),
    batches=lambda p, seed: synthetic_batches(own_size(p), seed, bits_to_count, p.parity_lengths),
    examples=lambda p, seed: synthetic_examples(own_size(p), seed, bits_to_count, p.parity_lengths),
    shape=lambda p: (max(p.parity_lengths),),
    scoring=lambda p: {},
)


@study.experiment(guide=compared, cost=costing(COPYING, compared))
def copy_paste(p: Setting, seed: int, guide: str) -> xr.Dataset:
    """Does a transformer help a recurrent network to repeat a list of digits?

    The recurrent network (RNN) reads the digits and must then write them out, so it has to hold
    them all in its state, whereas a transformer can look back at them. The paper finds that both
    guides help, and the untrained one more.

    Each of the RNN's layers is paired with several of the guide's, and `collisions` tries fewer.
    Unless `sequence_examples` is set, every batch is new, so any gain is one of optimisation.
    """
    return run(p, seed, COPYING, guide)


@copy_paste.claims
def copy_paste_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield from usual_claims(result, COPY_PASTE)
    yield matched_sooner(result, COPY_PASTE, "Fig. 7")


@copy_paste.figure
def copy_paste_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The RNN on copy-paste, in each arm. Accuracy is per token. The guide that is matched sooner
    has the lower dissimilarity."""
    yield draw_comparison(result)


@study.experiment(guide=compared, cost=costing(COUNTING, lambda p: [*compared(p), "last layer"]))
def parity(p: Setting, seed: int, guide: str) -> xr.Dataset:
    """Does a recurrent network help a transformer to tell whether the number of ones is odd?

    The guide has a single hidden layer, which the paper's rule pairs with the target's first. We
    also try it on the target's last. The published gain from a trained guide is weak: its 6.5
    points are 1.7 standard errors of the difference.

    Unless `sequence_examples` is set, every batch is new, so any gain is one of optimisation.
    """
    return run(p, seed, COUNTING, guide)


@parity.finish
def parity_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    moved = [scored(p, seed, COUNTING, "trained", layers="last") for seed in p.seeds]
    return result.assign(last_layer_accuracy=chosen(xr.concat(moved, "repeat")).variable)


@parity.claims
def parity_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield from usual_claims(result, PARITY)
    yield matched_sooner(result, PARITY, "Fig. 7", "trained", "untrained")
    made = claims.greater(
        "Parity: a trained guide helps at the last layer",
        result.last_layer_accuracy,
        chosen(result).sel(guide="none"),
        "test accuracy, against none",
    )
    yield if_guide_learned(made, result, PARITY)


@parity.figure
def parity_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The transformer on parity, in each arm. Guessing scores a half. The guide that is matched
    sooner has the lower dissimilarity."""
    yield draw_comparison(result, extra={"trained, last layer": result.last_layer_accuracy})
    yield f"Guided at its last layer, the target scores {result.last_layer_accuracy.mean():.1%}."
