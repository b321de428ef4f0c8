"""What one forward and backward pass shows of an untrained network. The formulas are ours."""

import math
from contextlib import ExitStack, suppress
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from analysis import probing
from analysis.partition.nonlinearities import PIECEWISE_LINEAR, SMOOTH
from analysis.probing.padding import cut
from analysis.runtime import to_float64

# The layers that count are those of the first kind that the model has.
_KINDS = [PIECEWISE_LINEAR | SMOOTH | {"relu6", "hardtanh"}, {"tanh", "sigmoid"}, {"linear"}]
_ROWS = 1024  # Places in the batch, behind a layer's rank.
_ROUNDING = 16 * torch.finfo(torch.float32).eps  # Also for float64, so that both score alike.


class FirstPass(NamedTuple):
    """All are NaN if the pass is not finite.

    capacity    Σ r² / R over the nonlinearities. The channels that one receives have an effective
                rank r by their variances, of a possible R.
    features    the effective rank of a typical layer's channels (Roy and Vetterli 2007).
    directions  the participation ratio of G, from the examples' input gradients.
    weights     the effective number of weights that the gradient reaches, ‖g‖₁² / ‖g‖₂².
    varying     the share of the outputs' energy that differs between examples. It vanishes if the
                signal fades on its way.
    chaos       the squared nonlinearity coefficient (Philipp and Carbonell 2018) over the units in
                a typical layer. It explodes if the layers scramble the signal.
    depth       the number of nonlinearities.
    """

    capacity: float
    features: float
    directions: float
    weights: float
    varying: float
    chaos: float
    depth: float

    @property
    def signal(self) -> float:
        """From 0 to 1: how well the differences between examples reach the outputs."""
        return 1 / ((1 + self.chaos / 2) * math.sqrt(1 + 0.01 / self.varying))


def first_pass(
    model: nn.Module, batch: probing.Batch, task: str | probing.Task | None, device: torch.device
) -> FirstPass:
    with probing.borrowed(model, grad=True, device=device, batch_statistics=True) as model:
        x, y = probing.placed(batch, model)
        layers = _Layers(probing.real_positions(model, x), probing.count_examples(batch))
        with ExitStack() as stack:
            moving = _moving(model, x, stack)
            stack.enter_context(probing.watching_functions(model, layers.see))
            output = probing.run(model, probing.mapped(Tensor.clone, x))
        scoring = probing.Scoring(model, None, task)
        loss = scoring.loss(x, output, y)
        matrices = [w for w in model.parameters() if w.requires_grad and w.ndim > 1]
        asked, *rest = torch.autograd.grad(
            loss, [output, *moving, *matrices], materialize_grads=True
        )
    slopes, by_weight = rest[: len(moving)], [g.to_dense().flatten() for g in rest[len(moving) :]]
    if not all(tensor.isfinite().all() for tensor in (loss, *slopes, *by_weight)):
        return FirstPass(*[math.nan] * 7)

    capacities, ranks, units = zip(*layers.found(), strict=True)
    rows = torch.cat([to_float64(slope).reshape(layers.n_examples, -1) for slope in slopes], dim=1)
    directions = _participation(torch.linalg.eigvalsh(rows @ rows.T))
    weights = _participation(to_float64(torch.cat(by_weight)).abs()) if by_weight else 1
    found = FirstPass(sum(capacities), geometric_mean(ranks), directions, weights, 1, 0, len(ranks))
    if not output.any():  # A last layer that starts at zero hides what reaches it.
        return found
    assert scoring.task is not None
    scores = output
    if scoring.task.kind != "regression":
        logits = scoring.task.logits(output)
        scores = logits - logits.mean(1, keepdim=True)
    scores = to_float64(scores.detach())
    varying = (_centred(scores).square().sum() / scores.square().sum()).nan_to_num(1).item()
    if varying < _ROUNDING**2:
        return found._replace(varying=_ROUNDING**2)
    # A linear network's slopes explain all the variation of its outputs, and no more.
    pairs = zip(slopes, moving, strict=True)
    by_slopes = sum((to_float64(slope) * _centred(part)).square().sum() for slope, part in pairs)
    asked = to_float64(asked)
    actual = asked.square().sum() * _centred(output)[asked != 0].square().mean()
    chaos = (by_slopes / actual).nan_to_num(0).item() / geometric_mean(units)
    return found._replace(varying=varying, chaos=chaos)


def count_operations(model: nn.Module, batch: probing.Batch) -> float:
    """Those of the matrix products and convolutions in a forward pass, for one example."""
    # Torch's fused kernels for recurrent layers, and for attention without gradients, go uncounted.
    with probing.borrowed(model, grad=True, batch_statistics=True) as model, ExitStack() as stack:
        stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        x = probing.placed(probing.rows_of(batch, slice(4)), model)[0]
        if (real := probing.real_positions(model, x)) is not None:
            with suppress(RuntimeError):  # A model may need its one length.
                shorter = cut(model, x, real.shape[1], real.any(0).nonzero()[:, 0].tolist())
                probing.call(model, shorter)
                x = shorter
        with FlopCounterMode(display=False) as counter:
            probing.call(model, x)
    return counter.get_total_flops() / min(probing.count_examples(batch), 4)


def _participation(sizes: Tensor) -> float:
    """(Σ s)² / Σ s²: n for n equal sizes, and 1 if one holds all."""
    sizes = sizes / sizes.max()
    return (sizes.sum().square() / sizes.square().sum()).nan_to_num(1).item()


def _centred(values: Tensor) -> Tensor:
    values = to_float64(values.detach())
    return values - values.mean(0)


def _moving(model: nn.Module, x: Any, stack: ExitStack) -> list[Tensor]:
    """The real inputs, or else the embedded tokens, once the forward pass has made them."""
    found = [part.requires_grad_() for part in probing.tensors_in(x) if part.is_floating_point()]
    if found:
        return found
    if (layer := probing.first_embedding(model)) is None:
        raise ValueError("The inputs are whole numbers, and no embedding reads them. Give floats.")

    def keep(module: nn.Module, args: object, output: Tensor) -> Tensor:
        found.append(output.requires_grad_())
        return output.clone()

    stack.enter_context(model.get_submodule(layer).register_forward_hook(keep))
    return found


class _Layers:
    """The capacity, rank and units at each nonlinearity. Every place of an example is a row."""

    def __init__(self, real: Tensor | None, n_examples: int) -> None:
        self._real, self.n_examples, self._axis = real, n_examples, 1
        self._seen: list[list[tuple[float, float, float]]] = [[] for _ in _KINDS]

    def see(self, call: probing.FunctionCall) -> None:
        if call.function.startswith("conv") or call.function in ("linear", "addmm", "embedding"):
            self._axis = 1 if call.function.startswith("conv") else -1
        z = call.argument(0, "input")
        for i, kind in enumerate(_KINDS):
            is_wanted = call.function in kind and not any(self._seen[:i])
            if is_wanted and z.is_floating_point() and z.ndim > 1:
                z = z.detach().movedim(self._axis, -1)
                if self._real is not None and z.ndim == 3 and z.shape[:2] == self._real.shape:
                    z = z[self._real]
                self._seen[i].append((*_ranks(z.flatten(0, -2)), z.numel() / self.n_examples))

    def found(self) -> list[tuple[float, float, float]]:
        return self._seen[0] or self._seen[1] or self._seen[2][-1:] or [(1.0, 1.0, 1.0)]


def _ranks(rows: Tensor) -> tuple[float, float]:
    """A layer's capacity and effective rank, from the variances that are above rounding."""
    rows = rows[:: len(rows) // _ROWS | 1]  # An odd stride visits every column of an image.
    rows = to_float64(rows).nan_to_num(0, 0, 0)  # Such a model gets no score anyway.
    floor, rows = (_ROUNDING * rows.norm()).square(), rows - rows.mean(0)
    gram = rows.T @ rows if rows.shape[1] <= len(rows) else rows @ rows.T
    variances = torch.linalg.eigvalsh(gram)
    variances = variances[variances > floor]
    by_variance, by_deviation = (
        torch.special.entr(sizes / sizes.sum()).sum().exp().item()
        for sizes in (variances, variances.sqrt())
    )
    return by_variance**2 / max(min(rows.shape[1], len(rows) - 1, _ROWS), 1), by_deviation
