"""A recurrent language model under a transformer."""

from collections.abc import Iterable, Iterator

import numpy as np
import xarray as xr
from torch import nn

from analysis import models
from analysis.data import Corpus, load_text
from analysis.notebook import Setting, claims, kinds
from analysis.notebook.claims import Claim
from analysis.notebook.estimates import Work
from replications.guidance.arms import TEACHERS, THREE, compared
from replications.guidance.base import study
from replications.guidance.costs import cost_of, costing
from replications.guidance.figures import draw_comparison
from replications.guidance.judging import (
    Row,
    chosen,
    if_guide_is_better,
    matched_sooner,
    usual_claims,
)
from replications.guidance.runs import run, scored
from replications.guidance.sequences import sequence_budget, transformer
from replications.guidance.tasks import Examples, Learner, Task

study.parameter(
    "text",
    "python-help",
    "For language: Python's help pages, a text file, or WikiText's folder.",
    kinds.Source,
)
study.parameter(
    "tokens", "characters", "Or the path of a Hugging Face tokenizer.json.", kinds.Source
)
study.parameter("context", 16, "Tokens in a window of the text.", kinds.Whole)
study.parameter("language_width", 64, "Units in each layer of the RNN in language.", kinds.Whole)
study.parameter("language_depth", 4, "Layers of the RNN in language.", kinds.Whole)
study.parameter(
    "language_activation",
    "tanh",
    "Of the RNN in language: tanh or relu.",
    kinds.choice(["tanh", "relu"]),
)
study.parameter(
    "language_clip",
    None,
    "The largest gradient norm in language. None takes clip.",
    kinds.optional(kinds.Positive),
)
study.parameter(
    "language_lr",
    0.005,
    "The RNN's learning rate in language. The guide takes sequence_lr.",
    kinds.Positive,
)
study.parameter("language_steps", 240, "Training steps of the RNN in language.", kinds.Whole)
study.parameter("language_guide_width", 64, "Of the transformer in language.", kinds.Whole)
study.parameter(
    "language_guide_steps",
    1000,
    "Training steps of the guide in language, which has to be the better model.",
    kinds.Whole,
)
study.parameter(
    "language_guide_context",
    None,
    "Tokens in the windows that the guide in language is trained on. None takes context.",
    kinds.optional(kinds.Whole),
)
study.parameter(
    "language_heads",
    None,
    "Attention heads of the guide in language. None takes heads.",
    kinds.optional(kinds.Whole),
)
study.parameter("large_width", 96, "Units in each layer of the RNN in large_language.", kinds.Whole)
study.parameter("large_depth", 6, "Layers of the RNN in large_language.", kinds.Whole)
study.parameter("large_guide_width", 96, "Of the transformer in large_language.", kinds.Whole)
study.parameter(
    "large_context",
    None,
    "The context in large_language. None takes context.",
    kinds.optional(kinds.Whole),
)
study.parameter(
    "large_steps",
    150,
    "Training steps of the RNN in large_language. None takes language_steps.",
    kinds.optional(kinds.Whole),
)

LANGUAGE = Row("Language", "Table 2", 69.19, 40.01, 59.61, "language_guide_steps", "test_loss")
LARGE_LANGUAGE = LANGUAGE._replace(
    subject="Large language", none=89.13, trained=36.91, untrained=47.17
)


@study.shared
def corpus(p: Setting) -> Corpus:
    return load_text(p.text, tokens=p.tokens)


def language_target(p: Setting) -> nn.Module:
    size = len(corpus(p).vocabulary)
    design = {"width": p.language_width, "depth": p.language_depth}
    return models.Recurrent(size, size, activation=p.language_activation, **design)


def language_guide(p: Setting) -> nn.Module:
    size, width = len(corpus(p).vocabulary), p.language_guide_width
    design = {"heads": p.language_heads, "feedforward": 4 * width, "causal": True}
    return transformer(p, size, size, width=width, **design)


def passages(p: Setting, context: int) -> Examples:
    """All windows of the text. The last twentieth of the training text validates."""
    train, test = corpus(p).windows(context)
    cut = 19 * len(train) // 20
    return Examples(train[:cut], test, train[cut:])


def language_examples(p: Setting, seed: int) -> Examples:
    train, test, validation = passages(p, p.context)
    return Examples(
        train.sample(p.n_test, seed),
        test.sample(p.n_test, seed),
        validation.sample(p.n_validation, seed),
    )


WRITING = Task(
    "writing",
    target=Learner(
        language_target,
        lambda p: sequence_budget(p, p.language_steps, p.language_lr, p.language_clip),
        "language_lr",
    ),
    guide=Learner(
        language_guide,
        lambda p: sequence_budget(p, p.language_guide_steps, clip=p.language_clip),
        "sequence_lr",
        trained_once=True,
        batches=lambda p, seed: passages(p, p.language_guide_context or p.context).seen,
    ),
    batches=lambda p, seed: passages(p, p.context).seen,
    examples=language_examples,
    shape=lambda p: (p.context,),
)


def with_perplexity(result: xr.Dataset, p: Setting) -> xr.Dataset:
    return result.assign(word_perplexity=np.exp(result.test_loss * corpus(p).tokens_per_word))


@study.experiment(guide=compared, cost=costing(WRITING, compared))
def language(p: Setting, seed: int, guide: str) -> xr.Dataset:
    """Does a transformer help a recurrent network to predict text?

    Both predict the next token from those before it. The paper finds that both guides help, and the
    trained one more. A small transformer is easily the worse model, so ours is trained for longer,
    once for all repeats.

    The loss is in nats per token, and the result also has the perplexity per word. The last
    twentieth of the training text is the validation set.
    """
    return with_perplexity(run(p, seed, WRITING, guide), p)


@language.claims
def language_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield claims.less(
        "Language: the guide is the better model",
        result.guide_loss.sel(guide="trained"),
        chosen(result, "test_loss").sel(guide="none"),
        "test loss, the trained guide against the unguided target",
    )
    yield from usual_claims(result, LANGUAGE)
    yield matched_sooner(result, LANGUAGE, "Fig. 7")


@language.figure
def language_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The RNN's loss in each arm, in nats per token. Lower is better. The guide that is matched
    sooner has the lower dissimilarity."""
    own = result.guide_loss.sel(guide="trained", drop=True)
    yield draw_comparison(result, "test_loss", extra={"the guide itself": own})


def enlarged(p: Setting) -> Setting:
    return p.but(
        language_width=p.large_width,
        language_depth=p.large_depth,
        language_guide_width=p.large_guide_width,
        context=p.large_context or p.context,
        language_steps=p.large_steps or p.language_steps,
    )


def of_the_paper(p: Setting) -> list[str]:
    return [arm for arm in compared(p) if arm in THREE + TEACHERS]


def large_cost(p: Setting) -> list[Work]:
    large = cost_of(enlarged(p), WRITING._replace(name="large"), of_the_paper(p))
    return large + cost_of(p, WRITING, ["trained"])


@study.experiment(guide=of_the_paper, cost=large_cost)
def large_language(p: Setting, seed: int, guide: str) -> xr.Dataset:
    """Does guidance let a larger recurrent language model beat a small one?

    In the paper the larger network is worse than the small one when both train alone, and better
    when both have a guide. Of the `baselines`, this experiment runs only the paper's own:
    distillation from the trained guide and from the untrained one.
    """
    return with_perplexity(run(enlarged(p), seed, WRITING, guide), p)


@large_language.finish
def large_language_finish(result: xr.Dataset, p: Setting) -> xr.Dataset:
    small = xr.concat([scored(p, seed, WRITING, "trained") for seed in p.seeds], "repeat")
    return result.assign(small_loss=chosen(small, "test_loss").variable)


@large_language.claims
def large_language_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    yield from usual_claims(result, LARGE_LANGUAGE)
    large, small = chosen(result, "test_loss").sel(guide="trained"), result.small_loss
    statement = "Under a trained guide, the large RNN beats the small one"
    made = claims.less(statement, large, small, "test loss, large against small")
    made = if_guide_is_better(made, result, LARGE_LANGUAGE, large, small)
    yield made.paper("Table 2", "perplexity 36.91 against 40.01")


@large_language.figure
def large_language_figure(result: xr.Dataset, p: Setting) -> Iterator[str]:
    """The larger RNN's loss in each arm, in nats per token, beside the small one's under its
    trained guide. Lower is better."""
    extra = {"small, trained": result.small_loss}
    yield draw_comparison(result, "test_loss", matching=False, extra=extra)
    yield f"Under its trained guide the small RNN reaches {result.small_loss.mean():.3f}."
