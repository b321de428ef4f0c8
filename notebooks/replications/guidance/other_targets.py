"""The paper's two other targets on images: a wide fully connected network, and a deep ConvNet."""

from collections.abc import Iterable, Iterator

import xarray as xr

from analysis.notebook import Setting, kinds
from analysis.notebook.claims import Claim
from replications.guidance.arms import compared
from replications.guidance.base import study
from replications.guidance.costs import cost_of, costing
from replications.guidance.figures import draw_comparison
from replications.guidance.images import MAIN, guide_budget, image_budget, named, usable
from replications.guidance.judging import Row, matched_sooner, usual_claims
from replications.guidance.runs import run
from replications.guidance.tasks import Learner

study.parameter("wide_model", "wide_fcn", "The target in the experiment wide_fcn.", kinds.Model)
study.parameter(
    "wide_lr",
    0.001,
    "The wide target's learning rate. None takes lr.",
    kinds.optional(kinds.Positive),
)
study.parameter(
    "wide_guide_steps",
    1200,
    "Training steps of the guide in wide_fcn, which has to be the better model.",
    kinds.Whole,
)
study.parameter(
    "wide_examples",
    None,
    "Size of the wide target's training set. None takes n_examples.",
    kinds.optional(kinds.whole(4)),
)
study.parameter(
    "long_steps",
    None,
    "The budget in wide_fcn, overfitting and noise. None takes twice steps.",
    kinds.optional(kinds.Whole),
)
study.parameter("plain_model", "plain_cnn", "The target in deep_convnet.", kinds.Model)
study.parameter("plain_steps", 72, "Training steps of the target in deep_convnet.", kinds.Whole)
study.parameter(
    "plain_lr",
    0.003,
    "The learning rate in deep_convnet. None takes lr.",
    kinds.optional(kinds.Positive),
)
study.parameter("plain_guide_model", "resnet", "The guide in deep_convnet.", kinds.Model)

WIDE_FCN = Row("Wide FCN", "Table 3", 34.09, 43.01, 39.47, "wide_guide_steps")
DEEP_CONVNET = Row("Deep ConvNet", "Table 3", 70.02, 78.91, 68.17, "guide_steps")


def long_budget(p: Setting) -> int:
    return p.long_steps or 2 * p.steps


def ample(p: Setting) -> Setting:
    return p.but(n_examples=p.wide_examples) if p.wide_examples else p


WIDE = MAIN._replace(
    name="wide",
    target=Learner(
        lambda p: named(p, p.wide_model),
        lambda p: image_budget(p, long_budget(p), p.wide_lr),
        "wide_lr",
    ),
    guide=MAIN.guide._replace(
        budget=lambda p: guide_budget(p, p.guide_lr, p.wide_guide_steps), trained_once=True
    ),
    batches=lambda p, seed: MAIN.batches(ample(p), seed),
    examples=lambda p, seed: MAIN.examples(ample(p), seed),
    guided_lr=lambda p: None,
    kept=(),
)
PLAIN = MAIN._replace(
    name="plain",
    target=Learner(
        lambda p: named(p, p.plain_model),
        lambda p: image_budget(p, p.plain_steps, p.plain_lr),
        "plain_lr",
    ),
    guided_lr=lambda p: None,
    kept=(),
)


@study.experiment(
    guide=compared, needs=lambda p: usable(p, p.wide_model), cost=costing(WIDE, compared)
)
def wide_fcn(p: Setting, seed: int, guide: str) -> xr.Dataset:
    """Does a guide help a wide fully connected network?

    The paper says that both guides do. The wide network fits its training set easily and then
    overfits, so it gets the long budget. Its trained guide has to be the better model, so that is
    trained for longer too, once for all repeats.
    """
    return run(p, seed, WIDE, guide)


@wide_fcn.claims
def wide_fcn_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield from usual_claims(result, WIDE_FCN)
    yield matched_sooner(result, WIDE_FCN, "Fig. 8")


@wide_fcn.figure
def wide_fcn_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The wide target in each arm. The guide that is matched sooner has the lower dissimilarity."""
    yield draw_comparison(result)


@study.experiment(
    guide=compared,
    needs=lambda p: usable(p, p.plain_model, p.plain_guide_model, images=True),
    cost=lambda p: cost_of(p.but(guide_model=p.plain_guide_model), PLAIN, compared(p)),
)
def deep_convnet(p: Setting, seed: int, guide: str) -> xr.Dataset:
    """Does a ResNet help a deep convolutional network that has no shortcuts?

    A ResNet's shortcuts, which skip over layers, are what makes its depth trainable. In the paper a
    trained ResNet helps the network that lacks them, and an untrained one does not.
    """
    return run(p.but(guide_model=p.plain_guide_model), seed, PLAIN, guide)


@deep_convnet.claims
def deep_convnet_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield from usual_claims(result, DEEP_CONVNET)
    yield matched_sooner(result, DEEP_CONVNET, "Fig. 8")


@deep_convnet.figure
def deep_convnet_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The ConvNet without shortcuts in each arm. The guide that is matched sooner has the lower
    dissimilarity."""
    yield draw_comparison(result)
