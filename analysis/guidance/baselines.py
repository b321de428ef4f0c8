"""Two other ways to help a target, which a gain from guidance has to be weighed against.

Each wraps the target. Train the wrapper with its own `loss`, and evaluate the target.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div

from analysis import checks, probing
from analysis.probing import Task


class _Wrapper(nn.Module):
    """It remembers its last inputs, from which its loss learns the task and the padding."""

    def __init__(self, target: nn.Module, task: str | Task | None) -> None:
        super().__init__()
        self.target, self._scoring = target, probing.Scoring(target, None, task)
        self._inputs: Any = None

    def _targets(self, output: Tensor, labels: Any) -> tuple[Task, Tensor]:
        y = self._scoring.targets(self._inputs, output, labels)
        assert self._scoring.task is not None
        return self._scoring.task, y


class Distillation(_Wrapper):
    """½ cross-entropy + ½ τ² KL(teacher ‖ target) at temperature τ (Hinton et al. 2015).

    `reverse` takes KL(target ‖ teacher), as the guidance paper's Eq. 8 is written. For a
    regression, ½ the squared error against the targets + ½ that against the teacher.
    """

    def __init__(
        self,
        target: nn.Module,
        teacher: nn.Module,
        *,
        temperature: float = 2.0,
        reverse: bool = False,
        task: str | Task | None = None,
    ) -> None:
        super().__init__(target, task)
        self.temperature, self.reverse = checks.real("temperature", temperature), reverse
        self._teacher = [teacher]  # In a list, so that it is no submodule and is never trained.
        self._teachers_task: Task | None = None

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        with probing.borrowed(self._teacher[0], precision=None) as teacher:
            taught = probing.run(teacher, x)
        self._inputs = x
        logits = probing.main_tensor(probing.call(self.target, x))
        return logits, taught.to(logits)

    def loss(self, output: tuple[Tensor, Tensor], y: Tensor) -> Tensor:
        task, targets = self._targets(output[0], y)
        own = task.loss(output[0], targets)
        if task.kind == "regression":
            taught = output[1].reshape(targets.shape).where(~targets.isnan(), torch.nan)
            return (own + task.loss(output[0], taught)) / 2
        self._teachers_task = self._teachers_task or probing.infer_task(
            self._teacher[0], self._inputs, output[1], y, task.kind
        )
        ours, theirs = (
            (t.logits(scores) / self.temperature).log_softmax(1)
            for t, scores in zip([task, self._teachers_task], output, strict=True)
        )
        if self.reverse:
            ours, theirs = theirs, ours
        theirs = theirs.clamp_min(torch.finfo(theirs.dtype).min)  # It may rule a class out.
        divergences = kl_div(ours.clamp_min(-1e4), theirs, reduction="none", log_target=True).sum(1)
        if targets.is_floating_point():
            return (own + self.temperature**2 * divergences.mean()) / 2
        scored = targets != probing.UNSCORED
        return (own + self.temperature**2 * (divergences.where(scored, 0).sum() / scored.sum())) / 2


class AuxiliaryLosses(_Wrapper):
    """A linear head on each of `layers`, each adding `weight` × the task's loss.

    `x` is a batch, which gives the layers' sizes. A head reads the spatial mean of a convolution's
    map. It reads (example, position, unit) at each position if the target answers at each, and
    otherwise their mean over the real positions.
    """

    def __init__(
        self,
        target: nn.Module,
        layers: Sequence[str],
        x: Any,
        *,
        weight: float = 0.3,
        task: str | Task | None = None,
    ) -> None:
        super().__init__(probing.unwrap(target), task)
        self.layers = list(dict.fromkeys(layers))
        self.weight = checks.real("weight", weight, closed=True)
        probing.check_layer_names(self.target, self.layers)
        with probing.borrowed(target):
            x = probing.placed(x, target)
            logits, features = self._read(x)
        self._axis = probing.infer_task(self.target, x, logits, None, task).class_axis or 1
        device, dtype = probing.placement(target)
        size = logits.shape[self._axis] if logits.ndim > 1 else 1
        self.heads = nn.ModuleList(nn.Linear(f.shape[-1], size) for f in features).to(device, dtype)

    def forward(self, x: Any) -> tuple[Tensor, ...]:
        self._inputs = x
        logits, features = self._read(x)
        guesses = (head(f) for head, f in zip(self.heads, features, strict=True))
        return logits, *(g.movedim(-1, self._axis).reshape(logits.shape) for g in guesses)

    def loss(self, output: Sequence[Tensor], y: Tensor) -> Tensor:
        task, targets = self._targets(output[0], y)
        others = [replace(task, probabilities=False).loss(guess, targets) for guess in output[1:]]
        return task.loss(output[0], targets) + self.weight * torch.stack(others).sum()

    def _read(self, x: Any) -> tuple[Tensor, list[Tensor]]:
        seen: dict[str, Tensor] = {}
        modules = {label.partition("#")[0] for label in self.layers}

        def keep(label: str, output: Tensor) -> None:
            layer = self.target.get_submodule(label.partition("#")[0])
            is_map = output.ndim > 3 or isinstance(layer, nn.Conv1d)
            seen[label] = output.flatten(2).mean(2) if is_map else output.clone()

        with probing.eager(), probing.watching_layers(self.target, modules, keep):
            logits = probing.main_tensor(probing.call(self.target, x))
        if missing := [label for label in self.layers if label not in seen]:
            raise ValueError(f"Layer {missing[0]!r} was not called. Name one that the model calls.")
        features = [seen[label] for label in self.layers]
        real = probing.real_positions(self.target, x)
        return logits, [_mean(f, real) if f.ndim > max(2, logits.ndim) else f for f in features]


def _mean(states: Tensor, real: Tensor | None) -> Tensor:
    if real is None or real.shape != states.shape[:2]:
        return states.mean(1)
    return states.where(real[..., None], 0).sum(1) / real.sum(1, keepdim=True).clamp_min(1)
