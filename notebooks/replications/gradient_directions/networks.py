"""The networks, and which task each of them learns.

An ordinary network gives both labels at once. A decomposed one has a smaller network for each
label, its tower, which sees that label's part of the input and `leak` times the rest.
"""

from typing import Any

from torch import nn

from analysis import gradients, models
from analysis.notebook import Setting, kinds, require
from analysis.runtime import seeded
from replications.gradient_directions.base import study
from replications.gradient_directions.tasks import (
    has_two_labels,
    is_framed,
    seen_in,
    sizes,
    source,
)

study.parameter(
    "width",
    64,
    "Units in each dense hidden layer. A decomposed model divides them in two.",
    kinds.whole(2),
)
study.parameter("depth", 3, "Dense hidden layers.", kinds.whole(0))
study.parameter("text_width", 32, "The width of the LSTM and of the transformer.", kinds.Whole)
study.parameter("text_depth", 1, "Layers of the LSTM and of the transformer.", kinds.Whole)
study.parameter("bidirectional", False, "Whether the LSTM reads both ways.", kinds.Flag)

READER_NAMES = {"lstm": "LSTM", "transformer": "transformer"}


def design(p: Setting, name: str, tower: bool = False) -> dict[str, Any]:
    if name in models.READERS:
        both_ways = name == "lstm" and p.bidirectional
        return {"width": p.text_width, "depth": p.text_depth, "bidirectional": both_ways}
    if models.is_own(name):
        return {}
    return {"width": p.width // 2 if tower else p.width, "depth": p.depth}


def build(
    p: Setting, name: str, task: str, start: str | None = None, tower: bool = False
) -> nn.Module:
    shape, outputs = sizes(p, task)
    examples = source(p, task).train
    network = models.build(
        name,
        shape,
        (examples.n_classes,) if tower else outputs,
        **design(p, name, tower),
        padding=p.data.padding if task == "own" else 0,
        vocabulary=getattr(examples, "n_tokens", None) or None,
        weights=start,
        device="cpu",
    )
    if task == "own":
        return p.rescaled(network, name, outputs, 0 if has_two_labels(p) else None)
    if task == "framed" and is_framed(p):
        return p.rescaled(network, name, outputs, 0.5, shape)
    return network


def network_for(
    p: Setting, seed: int, name: str, task: str, leak: float | None = None
) -> nn.Module:
    """An ordinary network, or with a `leak`, even of 0, a decomposed one."""
    with seeded(seed):
        if leak is None:
            is_started = p.weights and name == p.model and task == task_of(p, name)
            return build(p, name, task, p.weights if is_started else None).to(p.device)
        towers = [build(p, name, task, tower=True) for _ in range(2)]
    return gradients.Decomposed(towers, source(p, task).train.regions(), leak).to(p.device)


@study.shared
def refusal(p: Setting, name: str, task: str) -> str | None:
    """Why the named model cannot learn the task, if it cannot."""
    source(p, task)  # A fault in the data is no fault of the model.
    try:
        build(p, name, task, p.weights if p.weights and name == p.model else None)
    except ValueError as error:
        return str(error)
    return None


def image_model(p: Setting) -> str:
    if p.model == "mlp" or not refusal(p, p.model, "framed"):
        return p.model
    p.note(f"{p.model} does not take framed images, so the made-up images go to mlp.")
    return "mlp"


def text_model(p: Setting) -> str:
    if p.model in models.READERS:
        return p.model
    p.note(f"The made-up texts go to lstm, not {p.model}, unless model is transformer.")
    return "lstm"


def task_of(p: Setting, name: str) -> str:
    if p.data.vocabulary:
        return "own" if name in models.READERS or name == p.model else "framed"
    if name in models.READERS:
        return "noisy"
    is_made_up = is_framed(p) and (p.model in models.READERS or image_model(p) == p.model)
    return "framed" if is_made_up else "own"


@study.requires
def check_parameters(p: Setting) -> None:
    require(
        p.text_width % 4 == 0, "The transformer has two heads. Make text_width a multiple of 4."
    )
    if has_two_labels(p):
        require(
            not p.shifted, "Two labels make their own test set. Leave out shifted, or one label."
        )
        source(p, "own").held_out.probes(seen_in(p, "own"), p.probe_size, p.seed)
    source(p, "framed")
    task = task_of(p, p.model)
    if task != "noisy":  # Its words are not the dataset's.
        p.check_model(p.model, *sizes(p, task), **design(p, p.model))
    if reason := refusal(p, p.model, task):
        require(False, reason)
