"""Train MLPs of one shape as one model, with a batched product for each layer."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from analysis import probing, training
from analysis.data import Split
from analysis.probing import torch_internals

_ELEMENTWISE = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Identity)
# Other options, such as a clipped norm, would tie the members together.
_SEPARABLE = {"checkpoints", "steps", "batch_size", "lr", "optimizer", "weight_decay", "schedule"}
_MOST_WEIGHTS = 2**20  # Of one member. A larger one keeps the processor busy by itself.


def shape_of(model: nn.Module, data: Split, options: Mapping[str, Any]) -> Hashable | None:
    """What members must have in common to be stacked, or None if this one cannot be."""
    if type(model) is not nn.Sequential or options.keys() - _SEPARABLE or data.y.ndim != 1:
        return None
    layers = _after_flattening(model)
    weights = [p for layer in layers for p in layer.parameters()]
    plain = (
        (data.x.ndim == 2 or len(layers) < len(model))
        and data.x.is_floating_point()
        and not data.y.is_floating_point()
        and [m.out_features for m in layers if type(m) is nn.Linear][-1:] != [1]
        and all(
            type(m) in _ELEMENTWISE or (type(m) is nn.Linear and m.bias is not None) for m in layers
        )
        and not any(map(torch_internals.has_hooks, model.modules()))
        and all(p.requires_grad for p in weights)
        and len(weights) == len(list(model.parameters()))  # None is tied.
        and 0 < sum(p.numel() for p in weights) <= _MOST_WEIGHTS
    )
    return (tuple(map(repr, layers)), probing.placement(model)) if plain else None


def train(
    members: Sequence[Any], data: Split, rows: Tensor, seeds: list[int], options: Mapping[str, Any]
) -> None:
    """As `training.train` would train member i on data[rows[i]] with seeds[i]."""
    device, dtype = probing.placement(members[0])
    used, rows = rows.unique(return_inverse=True)
    stack = _Stack(members, data.x[used].flatten(1).to(device, dtype))
    labels = data.y[used].to(device)

    def batches() -> Iterator[tuple[Tensor, Tensor]]:
        orders = [training.epochs(rows.shape[1], options["batch_size"], seed) for seed in seeds]
        for epoch in zip(*orders, strict=True):
            visited = torch.stack([own[order] for own, order in zip(rows, epoch, strict=True)], 2)
            for batch in visited.to(device):
                yield batch, labels[batch]

    def stacked_loss(logits: Tensor, y: Tensor) -> Tensor:
        """With the sum's gradient and the worst member's value, which shows if one diverges."""
        each = cross_entropy(logits, y.T, reduction="none").mean(1)
        return (each - each.detach()).sum() + each.detach().amax()

    training.train(stack, batches(), loss=stacked_loss, **options)
    stack.write_back()


class _Stack(nn.Module):
    """Takes the rows (example, member) of its inputs, and gives (member, class, example).

    With the examples last, no product has only a few columns, which is several times as slow.
    """

    def __init__(self, members: Sequence[nn.Sequential], inputs: Tensor) -> None:
        super().__init__()
        self.inputs = inputs
        self.columns = list(zip(*map(_after_flattening, members), strict=True))
        self.weights, self.biases = nn.ParameterDict(), nn.ParameterDict()
        for i, column in enumerate(self.columns):
            if isinstance(column[0], nn.Linear):
                self.weights[str(i)] = nn.Parameter(torch.stack([m.weight for m in column]))
                self.biases[str(i)] = nn.Parameter(torch.stack([m.bias[:, None] for m in column]))

    def forward(self, rows: Tensor) -> Tensor:
        x = self.inputs.index_select(0, rows.T.flatten()).unflatten(0, rows.T.shape).mT
        for i, column in enumerate(self.columns):
            if str(i) in self.weights:
                x = torch.baddbmm(self.biases[str(i)], self.weights[str(i)], x)
            else:
                x = column[0](x)
        return x

    @torch.no_grad()
    def write_back(self) -> None:
        for i in self.weights:
            for member, layer in enumerate(self.columns[int(i)]):
                layer.weight.copy_(self.weights[i][member])
                layer.bias.copy_(self.biases[i][member, :, 0])


def _after_flattening(model: nn.Sequential) -> list[Any]:
    layers = list(model)
    return layers[1:] if layers and repr(layers[0]) == repr(nn.Flatten()) else layers
