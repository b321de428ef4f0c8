"""Where a model's output came from: which linear layer, and if through a sigmoid or softmax."""

from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from analysis.probing.calling import run


class Origin(NamedTuple):
    order: int = 0
    received: Tensor | None = None  # By the last linear layer on the way to the output.
    weight: Tensor | None = None  # That layer's.
    is_squashed: bool = False


def traced(model: nn.Module, inputs: Any) -> tuple[Tensor, Origin]:
    """The main output of a borrowed model, and its origin."""
    with _Tracing() as tracing:
        output = run(model, inputs)
    return output, tracing.origins.get(output, Origin())


class _Tracing(TorchFunctionMode):
    """Each result inherits the latest origin among its arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.origins, self.count = WeakIdKeyDictionary(), 0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if made := _tensors([result]):
            name, given = getattr(func, "__name__", ""), _tensors([*args, *(kwargs or {}).values()])
            self.count += 1
            if name == "linear":
                origin = Origin(self.count, given[0], given[1])
            else:
                earlier = (self.origins.get(tensor, Origin()) for tensor in given)
                origin = max(earlier, key=lambda o: (o.order, o.is_squashed), default=Origin())
                if name.strip("_") in ("sigmoid", "softmax", "special_expit"):
                    origin = origin._replace(is_squashed=True)
                elif any(isinstance(tensor, nn.Parameter) for tensor in given):
                    origin = origin._replace(is_squashed=False)
            for tensor in made:
                self.origins[tensor] = origin
        return result


def _tensors(values: list[Any]) -> list[Tensor]:
    flat = (x for v in values for x in (v if isinstance(v, tuple | list) else [v]))
    return [x for x in flat if isinstance(x, Tensor)]
