"""Several networks of one shape as a single wide one, which trains them all in each step.

The members' examples share the first axis, so layers without weights work as they are. A linear
layer becomes a batch of products, and a convolution or batch norm has a group of channels for each.
"""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm
from torch.optim import Optimizer

from analysis import probing
from analysis.probing.torch_internals import forward_hooks, has_hooks, tensor_tables
from analysis.runtime import chunk_elements

CONVOLVING = {
    "cuda",
    "mps",
}  # On a CPU, a grouped convolution is no faster than its groups in turn.
_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d)
_VECTOR = 16  # A CPU's optimizer takes up to this many numbers at once, and rounds the rest apart.


def shape_of(model: nn.Module) -> Hashable | None:
    """What the members of a stack must have in common, or None if this one can join none."""
    device, dtype = probing.placement(model)
    known = (nn.Linear, *_NORMS, *(_CONVOLUTIONS if device.type in CONVOLVING else ()))
    for module in model.modules():
        if has_hooks(module) or "forward" in vars(module):
            return None
        counts_batches = isinstance(module, _NORMS) and module.momentum is None
        if any(tensor_tables(module)) and (type(module) not in known or counts_batches):
            return None
    weights = [(weight.shape, weight.requires_grad) for weight in model.parameters()]
    return repr(model), device, dtype, *weights, *(module.training for module in model.modules())


def capacity(model: nn.Module, x: Tensor) -> int:
    """How many such networks a stack should hold. A large one keeps the device busy by itself."""
    sizes = [weight.numel() for weight in model.parameters()]
    layers = [name for name, module in model.named_modules() if any(tensor_tables(module))]
    with probing.watching_layers(model, layers, lambda _, output: sizes.append(output.numel())):
        _trial(model, x)
    return 4 * chunk_elements(x.device) // sum(sizes)


class Stack:
    """The wide `network` and its `optimizer`, which start from the members' own."""

    def __init__(self, members: Sequence[nn.Module], optimizers: Sequence[Optimizer]) -> None:
        self._members = members
        self._columns: dict[Tensor, Sequence[Tensor]] = {}  # The members' parts of a wide tensor.
        every = zip(*([*m.parameters(), *m.buffers()] for m in members), strict=True)
        self.network = copy.deepcopy(members[0], {id(own[0]): self._joined(own) for own in every})
        self._weights = [*self.network.parameters()]
        self.optimizer = self._optimizer_like(optimizers)
        self._layers = list(zip(*(m.modules() for m in [self.network, *members]), strict=True))
        layers = [layer for layer in self.network.modules() if any(tensor_tables(layer))]
        has_channels = any(not isinstance(layer, nn.Linear) for layer in layers)
        self._layout = _Layout(len(members), int(has_channels))
        for layer in layers:
            _widen(layer, self._layout)

    def agrees_on(self, inputs: Sequence[Tensor]) -> bool:
        """Whether it computes what each member does. Their code may mix the examples, say."""
        try:
            together = self._layout.split(_trial(self.network, self._layout.stacked(inputs)))
            apart = map(_trial, self._members, inputs)
            return all(
                a.shape == b.shape and (a - b).norm() <= 0.01 * b.norm()  # TF32 has ten bits.
                for a, b in zip(together, apart, strict=True)
            )
        except Exception:
            return False

    @contextmanager
    def linked(self) -> Iterator[None]:
        """Within the block the members' tensors are parts of the wide ones, and follow them."""
        links = [(own, own.data, part) for wide in self._columns for own, part in self._parts(wide)]
        for tensor, _, part in links:
            tensor.data = part
        try:
            yield
        finally:
            for tensor, data, part in links:
                tensor.data = data.copy_(part)
            for wide in self._weights:
                for weight, slope in self._parts(wide, of_gradient=True):
                    weight.grad = slope.clone()

    def backward(self, losses: Sequence[Callable[[], Tensor]], clip: float | None) -> list[Tensor]:
        """Give the weights the gradient of each member's loss, and return those losses."""
        for wide in self._weights:
            for weight in (wide, *self._columns[wide]):
                weight.grad = None
        values: list[Tensor] = []
        self._evaluate(losses, [], values)
        torch.stack(values).sum().backward()
        for wide in self._weights:
            own = self._columns[wide]
            if any(weight.grad is not None for weight in own):  # A loss may use weights directly.
                direct = torch.cat([torch.zeros_like(w) if w.grad is None else w.grad for w in own])
                wide.grad = direct if wide.grad is None else wide.grad + direct
        if clip is not None:
            slopes = [w.grad.view(len(values), -1) for w in self._weights if w.grad is not None]
            norms = vector_norm(torch.stack([vector_norm(s, dim=1) for s in slopes], 1), dim=1)
            factors = (clip / (norms + 1e-6)).clamp(max=1)[:, None]
            for slope in slopes:
                slope.mul_(factors)
        for wide in self._weights:
            if wide not in self.optimizer.state:
                for weight, slope in self._parts(wide, of_gradient=True):
                    weight.grad = slope
        return values

    def _joined(self, column: Sequence[Tensor]) -> Tensor:
        """Along the first axis. A count of steps is the same for all."""
        first = column[0]
        wide = torch.cat([tensor.data for tensor in column]) if first.ndim else first.clone()
        if isinstance(first, nn.Parameter):
            wide = nn.Parameter(wide, first.requires_grad)
        self._columns[wide] = column
        return wide

    def _parts(self, wide: Tensor, of_gradient: bool = False) -> list[tuple[Tensor, Tensor]]:
        """Each member's tensor, with its part of the wide one or of that one's gradient."""
        whole, column = wide.grad if of_gradient else wide.data, self._columns[wide]
        if whole is None:
            return []
        parts = whole.chunk(len(column)) if whole.ndim else [whole] * len(column)
        return list(zip(column, parts, strict=True))

    def _optimizer_like(self, optimizers: Sequence[Optimizer]) -> Optimizer:
        """Weights of an odd size stay apart, so that they round as they would without a stack."""
        optimizer = copy.copy(optimizers[0])
        optimizer.state = type(optimizer.state)(dict)
        for wide in self._weights:
            column = self._columns[wide]
            states = [own.state[weight] for own, weight in zip(optimizers, column, strict=True)]
            if column[0].numel() % _VECTOR or not states[0]:
                optimizer.state.update(zip(column, states, strict=True))
            else:
                optimizer.state[wide] = {k: self._joined([s[k] for s in states]) for k in states[0]}
        optimizer.param_groups = [optimizer.param_groups[0] | {"params": [*optimizer.state]}]
        return optimizer

    def _evaluate(
        self, losses: Sequence[Callable[[], Tensor]], inputs: list[Tensor], values: list[Tensor]
    ) -> list[Tensor]:
        """Fill `values` with the losses that have given no `inputs` yet, and return all outputs.

        Each loss is ordinary code that calls its member, perhaps with a guide's hooks on it. That
        call starts the next loss before it returns, and the last runs the wide network.
        """
        if (i := len(inputs)) == len(losses):
            return self._forward(inputs)
        member, outputs = self._members[i], list[Tensor]()

        def forward(x: Tensor) -> Tensor:
            if not torch.is_grad_enabled():  # As when a network is its own guide.
                return type(member).forward(member, x)
            del vars(member)["forward"]
            outputs.extend(self._evaluate(losses, [*inputs, x], values))
            return outputs[i]

        vars(member)["forward"] = forward
        try:
            value = losses[i]()
        finally:
            vars(member).pop("forward", None)
        values.insert(0, value)  # The later losses have ended already.
        return outputs

    def _forward(self, inputs: list[Tensor]) -> list[Tensor]:
        if len({x.shape for x in inputs}) > 1:
            return [member.forward(x) for member, x in zip(self._members, inputs, strict=True)]
        with ExitStack() as hooks:
            for wide, *own in self._layers[1:]:
                if any(map(forward_hooks, own)):
                    hooks.enter_context(wide.register_forward_hook(partial(self._hand_round, own)))
            output = self.network(self._layout.stacked(inputs))
        # Copies, since a loss may write to its own, and a guide's safeguard looks through a view.
        return [part.clone() for part in self._layout.split(output).unbind()]

    def _hand_round(self, layers: list[nn.Module], wide: nn.Module, args: Any, x: Tensor) -> Any:
        """Call each member's hooks on its own part of a layer's output."""
        parts, is_changed = list(self._layout.split(x).unbind()), False
        for i, layer in enumerate(layers):
            for hook in forward_hooks(layer):
                if (changed := hook(layer, (), parts[i])) is not None:
                    parts[i], is_changed = changed, True
        return self._layout.stacked(parts) if is_changed else None


class _Layout(NamedTuple):
    """The first axis is (member, example) if `axis` is 0, and (example, member) if it is 1.

    Products need no copy in the first, and channels none in the second.
    """

    members: int
    axis: int

    def stacked(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack([*parts], self.axis).flatten(0, 1)

    def split(self, x: Tensor) -> Tensor:
        """As (member, example, ...)."""
        if self.axis:
            return x.reshape(-1, self.members, *x.shape[1:]).transpose(0, 1)
        return x.reshape(self.members, -1, *x.shape[1:])

    def merged(self, rows: Tensor, like: Tensor) -> Tensor:
        """From (member, row, unit) to the leading axes of `like`."""
        if self.axis:
            rows = rows.view(self.members, len(like) // self.members, -1).transpose(0, 1)
        return rows.reshape(*like.shape[:-1], -1)


def _widen(layer: Any, layout: _Layout) -> None:
    own, layer = type(layer).forward, weakref.proxy(layer)  # Or it would keep itself alive.

    def by_channel(x: Tensor) -> Tensor:
        found = own(layer, x.reshape(len(x) // layout.members, -1, *x.shape[2:]))
        return found.reshape(len(x), -1, *found.shape[2:])

    def linear(x: Tensor) -> Tensor:
        return _Products.apply(x, layer.weight, layer.bias, layout)

    if isinstance(layer, _CONVOLUTIONS):
        layer.groups *= layout.members
    layer.forward = linear if isinstance(layer, nn.Linear) else by_channel


class _Products(torch.autograd.Function):
    """Each member's linear layer. Autograd's own way would transpose every weight's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layout: _Layout) -> Any:
        ctx.layout, rows = layout, layout.split(x).flatten(1, -2)
        weights = weight.view(len(rows), -1, x.shape[-1])
        ctx.save_for_backward(rows, weights)
        if bias is None:
            return layout.merged(rows @ weights.mT, x).detach()
        return layout.merged(bias.view(len(rows), 1, -1).baddbmm(rows, weights.mT), x).detach()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weights), slopes = ctx.saved_tensors, ctx.layout.split(slope).flatten(1, -2)
        of_x = ctx.layout.merged(slopes @ weights, slope) if ctx.needs_input_grad[0] else None
        # Interleaved rows would be summed in another order than a network's own.
        of_bias = slopes.contiguous().sum(1).flatten() if ctx.needs_input_grad[2] else None
        return of_x, (slopes.mT @ rows).flatten(0, 1), of_bias, None


def _trial(model: nn.Module, x: Tensor) -> Tensor:
    with probing.borrowed(model, precision=None, batch_statistics=True):
        return model(x.clone())
