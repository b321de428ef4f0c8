"""What keeps a penalty from spoiling the training, whatever its metric. It is not the paper's."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from analysis import probing
from analysis.guidance.similarity import centred, floating
from analysis.guidance.taps import Taps
from analysis.probing.torch_internals import base_of, tree_leaves, tree_map

SHARE = 0.15  # Of the task's gradient, for all guided layers together.
FAINT = 0.01  # A layer with less `variation` than this has lost its signal.
# Of the task's gradient at the output: the least that a faint layer takes its share of. With more,
# Adam remembers the push as a large gradient, and learns slowly for hundreds of steps.
LIFT = 0.01


def variation(rows: Tensor) -> Tensor:
    """The deviation between examples, over the root mean square held between 0.1 and 1."""
    deviation, size = (_norm(x) / x.numel() ** 0.5 for x in (centred(rows), rows))
    return deviation / size.clamp(0.1, 1)


class Safeguard:
    """For one forward pass of the target, and the backward passes through it.

    The output of each guided layer forks: one branch goes onward through the target, and one aside
    to the penalty. Where their gradients meet, the penalty's is cut to a share of the task's.
    """

    def __init__(self, taps: Taps, weight: float) -> None:
        self._taps, self._share = taps, weight * SHARE
        self._labels = probing.Labels()
        self._onward: Any = None
        self._is_faint: dict[str, Tensor] = {}
        self._output_norm: Tensor | None = None

    def run(self, target: nn.Module, x: Any, real: Tensor | None) -> tuple[Any, dict[str, Tensor]]:
        """The target's output, and the rows of its taps."""
        layers = {name: self._taps.model.get_submodule(name) for name in self._taps.modules}
        with ExitStack() as hooks:  # They run in this order, so the taps read the branch aside.
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._turn_aside, name)))
            rows = hooks.enter_context(self._taps.reading(x, torch.clone, real))
            for layer in layers.values():
                hooks.enter_context(layer.register_forward_hook(self._go_onward))
            output = probing.call(target, x)
        for tensor in [probing.main_tensor(output), *_learning(output)]:
            whole = base_of(tensor)  # A view can lose its hooks.
            if whole.grad_fn:
                whole.register_hook(self._note_task)
        return output, rows

    def credit(
        self, similarity: Tensor, layers: Sequence[str], rows: Mapping[str, Tensor]
    ) -> Tensor:
        """Each pair's similarity, or the variation of its target layer where that is faint."""
        variations = {layer: variation(rows[layer]) for layer in dict.fromkeys(layers)}
        self._is_faint = {layer: value < FAINT for layer, value in variations.items()}
        paired = torch.stack([variations[layer] for layer in layers])
        return paired.where(paired < FAINT, similarity)

    def factor(self, label: str, task_norm: Tensor, penalty_norm: Tensor) -> Tensor | float:
        """What the penalty's gradient is multiplied by at this layer."""
        if self._output_norm is None:  # The penalty goes backward alone.
            return 1.0
        lifted = task_norm.maximum(LIFT * self._output_norm.to(penalty_norm))
        task_norm = lifted.where(self._is_faint[self._taps.asked[label]], task_norm)
        # Gradients from different layers are nearly orthogonal, so it is their squares that add.
        allowed = self._share / len(self._is_faint) ** 0.5 * task_norm
        return torch.where(penalty_norm <= allowed, 1, allowed / penalty_norm)

    def _turn_aside(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        label, tensors = self._labels.next(name), _learning(output)
        branches = _Fork.apply(self, label, *tensors) if tensors else ()
        self._onward = _replaced(output, tensors, branches[: len(tensors)])
        return _replaced(output, tensors, branches[len(tensors) :])

    def _go_onward(self, module: nn.Module, args: Any, output: Any) -> Any:
        onward, self._onward = self._onward, None
        return onward

    def _note_task(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        norm = _norm(gradient.detach())
        if not gradient.ndim:  # A loss that the model computed itself is in other units.
            norm = torch.zeros_like(norm)
        self._output_norm = norm if self._output_norm is None else norm.maximum(self._output_norm)


class _Fork(torch.autograd.Function):
    """A layer's outputs twice: first those that go onward, then those that go aside."""

    @staticmethod
    def forward(ctx: Any, safeguard: Safeguard, label: str, *outputs: Tensor) -> Any:
        ctx.safeguard, ctx.label, ctx.task_norm = safeguard, label, outputs[0].real.new_zeros(())
        ctx.set_materialize_grads(False)
        return *(x.clone() for x in outputs), *(x.view_as(x) for x in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        onward, aside = [*gradients[: len(gradients) // 2]], gradients[len(gradients) // 2 :]
        for task in onward:  # The largest so far: the task may go backward before the penalty.
            if task is not None:
                ctx.task_norm = _norm(task.detach()).maximum(ctx.task_norm)
        for i, (task, penalty) in enumerate(zip(onward, aside, strict=True)):
            if penalty is not None:
                factor = ctx.safeguard.factor(ctx.label, ctx.task_norm, _norm(penalty.detach()))
                onward[i] = penalty * factor if task is None else task + penalty * factor
        return None, None, *onward


def _norm(x: Tensor) -> Tensor:
    return vector_norm(x if x.is_complex() else floating(x))


def _learning(nested: Any) -> list[Tensor]:
    return [x for x in tree_leaves(nested) if isinstance(x, Tensor) and x.requires_grad]


def _replaced(nested: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    by_identity = dict(zip(map(id, old), new, strict=True))
    return tree_map(lambda leaf: by_identity.get(id(leaf), leaf), nested)
