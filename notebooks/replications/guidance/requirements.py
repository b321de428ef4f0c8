"""The values that do not go together, which are refused before any experiment starts."""

from analysis import models
from analysis.notebook import Setting, require
from replications.guidance.arms import require_large_batches
from replications.guidance.base import study
from replications.guidance.penalties import dropped_after
from replications.guidance.texts import corpus


@study.requires
def check_parameters(p: Setting) -> None:
    p.check_model(p.model)
    p.check_model(p.guide_model)
    require_large_batches(p)
    classes = len(p.data.classes) or p.top
    require(p.top <= classes, f"top is {p.top}, but there are only {classes} classes. Lower top.")
    require_whole_heads(p)
    if p.disconnect_step or {"disconnect", "all"} & {*p.experiments}:
        dropped_after(p)
    if {"language", "large_language", "all"} & {*p.experiments}:
        corpus(p).windows(max(p.context, p.large_context or 0, p.language_guide_context or 0))
    if models.is_own(p.model) and (p.width, p.depth) != (None, None):
        p.note(f"width and depth apply to zoo models, and change nothing in {p.model}.")


def require_whole_heads(p: Setting) -> None:
    heads_at = {
        "transformer_width": p.heads,
        "parity_width": p.parity_heads,
        "language_guide_width": p.language_heads,
        "large_guide_width": p.language_heads,
    }
    for name, heads in heads_at.items():
        width, unit = getattr(p, name) or p.transformer_width, 2 * (heads or p.heads)
        require(width % unit == 0, f"Make {name} a multiple of {unit}, which is twice the heads.")
