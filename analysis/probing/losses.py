"""How much each batch weighs in a loss of your own, so that the chunking changes nothing."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from analysis.probing.calling import main_tensor, score
from analysis.probing.nested import UNSCORED, mapped

Loss = Callable[[Any, Any], Tensor]
Count = Callable[[slice], Tensor | None]  # The task's targets among some rows, if it is known.

_BY_CLASS = (functional.cross_entropy, functional.nll_loss)
_DISTANCES = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
)
_BINARY = (functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits)


class OwnLoss(TorchFunctionMode):
    """Watches which of torch's losses it calls, since those state what their mean is over.

    Any other loss must prove to be a mean, on the two halves of each batch.
    """

    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self._loss, self.ignored, self.is_distance = loss, UNSCORED, False
        self._called: tuple[Tensor, Tensor] | None = None  # The last one's result and count.
        self._way: str | None = None
        self._n_batches, self._is_mean = 0, True

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(options := kwargs or {}))
        if func in _BY_CLASS + _DISTANCES + _BINARY:
            self.is_distance, y = func in _DISTANCES, args[1]
            count = result.new_full((), y.numel())
            if func in _BY_CLASS and not y.is_floating_point():
                self.ignored, weights = options["ignore_index"], options["weight"]
                scored = y != self.ignored
                count = (scored if weights is None else scored * weights[y.long() * scored]).sum()
            self._called = (result, count) if options["reduction"] == "mean" else None
        return result

    @torch.no_grad()
    def weigh(self, output: Any, labels: Any, count: Count) -> tuple[Tensor, Tensor]:
        """The batch's loss, and how many targets that is a mean over."""
        value = self._watched(output, labels)
        if self._called and self._called[0].data_ptr() == value.data_ptr():
            return value, self._called[1]
        whole = self._counts(output, count, slice(None))
        fitting = [way for way in whole if way == (self._way or way)]
        with suppress(TypeError, AttributeError, IndexError, RuntimeError):  # It takes no halves.
            fitting = self._ways_that_add_up(fitting, value, output, labels, count)
        self._n_batches, self._is_mean = self._n_batches + 1, self._is_mean and bool(fitting)
        if not self._is_mean and self._n_batches > 1:
            raise ValueError(
                "The loss is no mean over the examples or targets, so its value would depend on "
                "the batches. Make it a mean, or pass (x, y) and a batch_size that holds it all."
            )
        self._way = next(iter(fitting), "examples")
        return value, whole[self._way]

    def _watched(self, output: Any, labels: Any) -> Tensor:
        self._called = None
        with self:
            return score(self._loss, output, labels)

    def _counts(self, output: Any, count: Count, rows: slice) -> dict[str, Tensor]:
        """What the latest value may be a mean over."""
        main = torch.atleast_1d(main_tensor(output))
        counts = {
            "stated": self._called and self._called[1],
            "targets": count(rows),
            "examples": main.new_full((), len(main[rows])),
        }
        return {way: n for way, n in counts.items() if n is not None}

    def _ways_that_add_up(
        self, ways: list[str], value: Tensor, output: Any, labels: Any, count: Count
    ) -> list[str]:
        main = torch.atleast_1d(main_tensor(output))
        if len(main) < 2 or not value.isfinite():
            return ways
        halves = []
        for rows in (slice(len(main) // 2), slice(len(main) // 2, None)):
            part = mapped(lambda x, rows=rows: x[rows] if x.ndim else x, (output, labels))
            halves.append((self._watched(*part).nan_to_num(), self._counts(output, count, rows)))
        (a, first), (b, second) = halves
        means = {w: (a * first[w] + b * second[w]) / (first[w] + second[w]) for w in ways}
        return [way for way in ways if (means[way] - value).abs() <= 1e-4 * (a.abs() + b.abs())]
