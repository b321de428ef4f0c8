"""The arms: the ways in which a target can be helped to learn its labels.

none                 It gets no help.
trained, untrained   Guidance by that guide.
safeguarded          Guidance by the trained guide, with our safeguard on the paper's formula.
Kaiming start        No help, but weights drawn so that a signal keeps its size through the layers.
identity start       No help, but each layer between two of one size starts by passing its input on.
distillation         The softened predictions of the trained guide.
untrained teacher    Those of the untrained guide.
auxiliary            A classifier on each layer that guidance would use, and no guide.
raw input            Guidance of those layers by the pixels, or by the one-hot tokens.
other batch          Guidance by the trained guide, which is shown the batch before.
noise-fed guide      Guidance by the untrained guide, which is shown Gaussian noise.
noise start          Alignment with the untrained guide on noise, and then no help.
regulariser          A penalty that holds the dimension of each hidden layer.

Within a repeat all arms see the same batches, and all but the two starts have the same weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from analysis import guidance
from analysis.notebook import Setting, kinds, require
from replications.guidance.base import study

GUIDES = ["trained", "untrained"]
THREE = ["none", *GUIDES]
TEACHERS = ["distillation", "untrained teacher"]
BASELINES = ["distillation", "auxiliary", "raw input", "other batch", "untrained teacher"]
STARTS = ["Kaiming start", "identity start"]
UNGUIDED = ["none", *STARTS, *TEACHERS, "auxiliary", "noise start", "regulariser"]
UNTRAINED = ["untrained", "untrained teacher", "noise-fed guide", "noise start"]

Pairs = list[tuple[str, str]]  # A layer of the guide, and one of the target.

study.parameter(
    "weight",
    1.0,
    "Of the penalty, against the task's loss. The paper's is 1.",
    kinds.real(closed=True),
)
study.parameter(
    "metric",
    "cka",
    "The similarity in the penalty: cka, debiased_cka, rsa or ridge.",
    kinds.choice(guidance.METRICS),
)
study.parameter(
    "form",
    "paper",
    "Of rsa and ridge: as in the paper, or in its authors' code.",
    kinds.choice(["paper", "code"]),
)
study.parameter(
    "baselines",
    None,
    "More arms: distillation, untrained teacher, auxiliary, raw input, other batch.",
    kinds.optional(kinds.many(kinds.choice(BASELINES), spaces=False)),
)
study.parameter(
    "reverse_kl",
    True,
    "Distil by KL(target, teacher), as Eq. 8 reads. Hinton's is the other.",
    kinds.Flag,
)
study.parameter(
    "kept_dimension",
    16,
    "The intrinsic dimension that regulariser holds each layer to.",
    kinds.Whole,
)


def compared(p: Setting) -> list[str]:
    """The arms of a comparison of one target with one guide."""
    return THREE + [arm for arm in BASELINES if arm in (p.baselines or ())]


class RawInput(nn.Module):
    """A guide whose only layer is its input."""

    def __init__(self) -> None:
        super().__init__()
        self.input = nn.Identity()
        self.width = 0

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():  # Tokens absent from the batch would add only zeros.
            present, places = x.unique(return_inverse=True)
            self.width = max(self.width, len(present))  # An axis that shrinks looks like positions.
            x = nn.functional.one_hot(places, self.width).float()
        return self.input(x)


class ShownTheBatchBefore(guidance.Guidance):
    before: Tensor | None = None

    def __call__(self, x: Tensor, guide_input: None = None) -> tuple[Any, Tensor]:
        shown = x.roll(1, 0) if self.before is None else self.before
        self.before = x
        return super().__call__(x, guide_input=shown)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"before": self.before}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.before = state["before"]


class ShownNoise(guidance.Guidance):
    def __call__(self, x: Tensor, guide_input: None = None) -> tuple[Any, Tensor]:
        if x.is_floating_point():
            return super().__call__(x, guide_input=torch.randn_like(x))
        return super().__call__(x, guide_input=torch.randint_like(x, 1, max(2, int(x.max()) + 1)))


def require_large_batches(p: Setting) -> None:
    is_enough = p.batch_size >= 4 or p.metric == "cka" or (p.metric, p.form) == ("rsa", "code")
    require(is_enough, f"{p.metric} needs batches of 4 or more examples. Raise batch_size.")


def metric_of(p: Setting, arm: str) -> str | Callable[[Tensor, Tensor], Tensor]:
    """The paper's text and its authors' code define RSA and ridge differently."""
    if p.metric not in ("rsa", "ridge") or p.form == "code":
        return p.metric
    if p.metric == "rsa":
        return "triangle_rsa"
    penalty = 100 if arm in UNTRAINED else 10
    return partial(guidance.ridge_similarity, penalty=penalty, standardise=False, distortion=0.1)


def keeps_dimension(dimension: int, rows: Tensor, guide_rows: Tensor) -> Tensor:
    """The regulariser, as a similarity that ignores the guide."""
    return 1 - guidance.dimension_penalty(rows, dimension)


@torch.no_grad()
def restart(target: nn.Module, arm: str) -> nn.Module:
    """A recurrent layer's usual good start is orthogonal, which stands in for Kaiming's."""
    for layer in target.modules():
        if isinstance(layer, nn.RNNBase):
            start = nn.init.eye_ if arm == "identity start" else nn.init.orthogonal_
            for name, weight in layer.named_parameters():
                if name.startswith("weight_hh"):
                    start(weight)
        elif isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
            outputs, inputs, *kernel = layer.weight.shape
            if arm == "identity start" and outputs == inputs:
                (nn.init.dirac_ if kernel else nn.init.eye_)(layer.weight)
            else:
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
            if layer.bias is not None:
                layer.bias.zero_()
    return target


def helped(
    p: Setting,
    arm: str,
    target: nn.Module,
    guide: nn.Module,
    pairs: Pairs,
    x: Tensor,
    **options: Any,
) -> dict[str, Any]:
    """What training.train needs in order to train the target in this arm."""
    layers = [layer for _, layer in pairs]
    if arm == "none":
        return {"model": target}
    if arm in STARTS:
        return {"model": restart(target, arm)}
    if arm in TEACHERS:
        taught = guidance.Distillation(target, guide, reverse=p.reverse_kl)
        return {"model": taught, "loss": taught.loss}
    if arm == "auxiliary":
        with_heads = guidance.AuxiliaryLosses(target, layers, x)
        return {"model": with_heads, "loss": with_heads.loss}

    if arm == "regulariser":
        layers = hidden_layers(target, x)
        options |= {"metric": partial(keeps_dimension, p.kept_dimension), "reduction": "mean"}
    else:
        options |= {"metric": metric_of(p, arm), "weight": p.weight}
    if arm in ("raw input", "regulariser"):
        guide, pairs = RawInput(), [("input", layer) for layer in layers]
    special = {"other batch": ShownTheBatchBefore, "noise-fed guide": ShownNoise}
    kind = special.get(arm, guidance.Guidance)
    guided = kind(target, guide, pairs=pairs, safeguard=arm == "safeguarded", **options)
    return {"model": target, "guided": guided}


def hidden_layers(network: nn.Module, x: Tensor) -> list[str]:
    return guidance.tapped_layers(network, x)[:-1]


def paired_layers(which: str, of_guide: list[str], of_target: list[str]) -> Pairs:
    """The guide's hidden layers spread evenly over the target's, or some of those pairs."""
    if which == "last":
        return [(of_guide[-1], of_target[-1])]
    if which == "attention":
        return guidance.spread_pairs([layer for layer in of_guide if "attn" in layer], of_target)
    half = len(of_guide) // 2
    parts = {
        "all": slice(None),
        "first five": slice(5),
        "first half": slice(max(1, half)),
        "second half": slice(half, None),
    }
    return guidance.spread_pairs(of_guide, of_target)[parts[which]]
