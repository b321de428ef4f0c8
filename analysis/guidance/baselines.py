"""Two other ways to help a target, which a gain from guidance has to be weighed against.

Each wraps the target. Train the wrapper with its own `loss`, and evaluate the target.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, kl_div

from analysis import checks, probing
from analysis.training import UNSCORED


class Distillation(nn.Module):
    """½ cross-entropy + ½ τ² KL(teacher ‖ target) at temperature τ (Hinton et al. 2015)."""

    def __init__(self, target: nn.Module, teacher: nn.Module, *, temperature: float = 2.0) -> None:
        super().__init__()
        self.target, self.temperature = target, checks.real("temperature", temperature)
        self._teacher = [teacher]  # In a list, so that it is no submodule and is never trained.

    def forward(self, x: Any) -> tuple[Tensor, Tensor]:
        with probing.borrowed(self._teacher[0], precision=None) as teacher:
            taught = probing.run(teacher, x)
        logits = probing.main_tensor(probing.call(self.target, x))
        return logits, taught.to(logits)

    def loss(self, output: tuple[Tensor, Tensor], y: Tensor) -> Tensor:
        ours, theirs = ((logits / self.temperature).log_softmax(1) for logits in output)
        divergences = kl_div(ours, theirs, reduction="none", log_target=True).sum(1)
        scored = y != UNSCORED
        divergence = (divergences * scored).sum() / scored.sum()
        return (cross_entropy(output[0], y) + self.temperature**2 * divergence) / 2


class AuxiliaryLosses(nn.Module):
    """A linear classifier on each of `layers`, each adding `weight` × its cross-entropy.

    `x` is a batch, which gives the layers' sizes. A head reads the spatial mean of a convolution's
    map. It reads (example, position, unit) at each position if the target answers at each, and
    otherwise their mean.
    """

    def __init__(
        self, target: nn.Module, layers: Sequence[str], x: Any, *, weight: float = 0.3
    ) -> None:
        super().__init__()
        self.target, self.layers = probing.unwrap(target), list(dict.fromkeys(layers))
        self.weight = checks.real("weight", weight, closed=True)
        probing.check_layer_names(self.target, self.layers)
        with probing.borrowed(target):
            logits, features = self._read(probing.placed(x, target))
        device, dtype = probing.placement(target)
        heads = (nn.Linear(f.shape[-1], logits.shape[1]) for f in features)
        self.heads = nn.ModuleList(heads).to(device, dtype)

    def forward(self, x: Any) -> tuple[Tensor, ...]:
        logits, features = self._read(x)
        guesses = (head(f).movedim(-1, 1) for head, f in zip(self.heads, features, strict=True))
        return logits, *guesses

    def loss(self, output: Sequence[Tensor], y: Tensor) -> Tensor:
        main, *others = (cross_entropy(logits, y) for logits in output)
        return main + self.weight * torch.stack(others).sum()

    def _read(self, x: Any) -> tuple[Tensor, list[Tensor]]:
        seen: dict[str, Tensor] = {}
        modules = {label.partition("#")[0] for label in self.layers}

        def keep(label: str, output: Tensor) -> None:
            seen[label] = output.flatten(2).mean(2) if output.ndim > 3 else output.clone()

        with probing.eager(), probing.watching_layers(self.target, modules, keep):
            logits = probing.main_tensor(probing.call(self.target, x))
        if missing := [label for label in self.layers if label not in seen]:
            raise ValueError(f"Layer {missing[0]!r} was not called. Name one that the model calls.")
        features = [seen[label] for label in self.layers]
        return logits, [f.mean(1) if f.ndim > logits.ndim else f for f in features]
