"""The phases in self-supervised learning."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import models, training
from analysis.data import Split
from analysis.notebook import (
    Setting,
    claims,
    scores,
)
from analysis.notebook.claims import Claim, pair
from replications.partition_density.arms import runs, versus
from replications.partition_density.base import build, inputs, landmarks, moments, snapshots, study
from replications.partition_density.curves import over_training, panels, shown_by, three_phases
from replications.partition_density.measures import count, points_of


def view_of(x: Tensor) -> Tensor:
    if x.ndim == 4:
        x = x.roll(torch.randint(-1, 2, (2,)).tolist(), dims=(2, 3))
    return x + 0.1 * torch.randn_like(x)


class Pupil(nn.Module):
    """Its output is its loss. The teacher follows the student before each step."""

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        teacher = copy.deepcopy(student).requires_grad_(False)
        self.encoders = nn.ModuleDict({"student": student, "teacher": teacher})
        predictor = models.build("mlp", (32,), 32, width=64, depth=1, normalised=True, device="cpu")
        self.predictor = predictor.to(next(teacher.parameters()))

    def forward(self, x: Tensor) -> Tensor:
        student, teacher = self.encoders.values()
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.01)
        guess = self.predictor(student(view_of(x)))
        return -torch.cosine_similarity(guess, teacher(view_of(x))).mean()


class Twins(nn.Module):
    """The control. One encoder embeds both views, and learns from both."""

    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoders = nn.ModuleDict({"control": encoder})

    def forward(self, x: Tensor) -> Tensor:
        encoder = self.encoders["control"]
        return -torch.cosine_similarity(encoder(view_of(x)), encoder(view_of(x))).mean()


@study.shared
def unlabelled_run(p: Setting, seed: int, is_control: bool) -> tuple[Split, dict[int, Any]]:
    train = inputs(p)[0].train.sample(p.n_examples, seed)
    learner, until = (Twins, landmarks(p)[2]) if is_control else (Pupil, p.side_steps)
    return train, snapshots(p, learner(build(p, 32)), train, seed, lambda own, _: own, until)


@study.experiment(
    step=lambda p: moments(p, p.side_steps),
    encoder=["student", "teacher", "control"],
    needs=scores.needs_classes,
    cost=lambda p: runs(p, 3),
)
def byol(p: Setting, seed: int, step: int, encoder: str) -> dict[str, Any]:
    """Do the three phases appear in learning without labels?

    A reviewer asked this. Neither paper tried it, so the protocol is ours. As in BYOL, a student
    network predicts how a teacher embeds another view of the same example, and the teacher is a
    moving average of the student. Views are shifted by up to a pixel and given noise.

    The control has neither teacher nor predictor, so it can match its views by ignoring them. It
    runs until the expected peak. Spread is the mean squared distance of the normalised embeddings
    from their centre, and 0 means that they have collapsed. The phases are tested at the steps of
    the base run, so a later rise is missed.
    """
    train, learners = unlabelled_run(p, seed, encoder == "control")
    if step not in learners:
        return {}
    network, test = learners[step].encoders[encoder], inputs(p)[0].test.sample(p.n_points, seed)
    counted = count(p, network, points_of(p, "train", train, seed), seed)
    keys, queries = (nn.functional.normalize(training.predict(network, s)) for s in (train, test))
    right = train.y[torch.cdist(queries - keys[0], keys - keys[0]).argmin(1).cpu()] == test.y
    return {
        "local_complexity": counted.local_complexity.mean(),
        "neighbour_accuracy": right.float().mean().item(),
        "spread": keys.var(0, correction=0).sum().item(),
    }


@byol.claims
def byol_claims(result: xr.Dataset, p: Setting) -> Iterable[Claim]:
    _, trough, peak, _ = landmarks(p)
    student, control = pair(result, encoder=["student", "control"])
    # An untrained encoder has little spread too, so a collapse must go below that.
    after, before = pair(control.spread.clip(min=1e-12), step=[peak, 0])
    collapses = claims.less(
        "Without teacher and predictor the embedding collapses",
        after,
        before / 10,
        f"spread at step {peak:,}, against a tenth of that at step 0",
        log=True,
    )
    yield collapses
    at_peak = result.local_complexity.sel(step=peak).rename(f"complexity at step {peak:,}")
    statement = "A collapsed encoder has a lower complexity than BYOL's student"
    lower = versus(claims.less, statement, at_peak, encoder=["control", "student"])
    yield lower.given(*shown_by(collapses))
    alive = student.spread.isel(step=-1) > student.spread.sel(step=0), "BYOL collapsed. Lower lr."
    ran_on = result.step[-1] == p.steps, "The run ends too soon. Set side_steps to None."
    made = three_phases(p, student.local_complexity, ", in BYOL's student", ran_on)
    yield from (claim.given(*alive).reviewer("The reviews") for claim in made)
    at_trough = result.local_complexity.sel(step=trough).rename(f"complexity at step {trough:,}")
    statement = "BYOL's teacher lags behind in the first descent"
    lags = versus(claims.greater, statement, at_trough, encoder=["teacher", "student"])
    yield lags.given(*shown_by(made[0])).identity()


@byol.figure
def byol_figure(result: xr.Dataset, p: Setting) -> None:
    """Each encoder's complexity, how often a test example's nearest training example has its
    label, and the spread."""
    names = [
        name for name in ("local_complexity", "neighbour_accuracy", "spread") if name in result
    ]
    for ax, name in zip(panels(len(names)), names, strict=True):
        over_training(p, result[name], "encoder", ax)
        ax.set_yscale("log" if name == "spread" else "linear")
