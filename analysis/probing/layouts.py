"""Find where the examples are in a layer's output, which need not be the first axis."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from analysis.probing.nested import mapped


def by_example(output: Tensor, axis: int, n_examples: int) -> Tensor:
    """(example, share, ...), where `share` is 1 unless the axis also holds positions, say."""
    return output.movedim(axis, 0).unflatten(0, (n_examples, -1))


def as_rows(output: Tensor, axis: int, n_examples: int) -> Tensor:
    """One row per example."""
    output = output.movedim(axis, 0) if axis else output
    return output if output.shape[:-1] == (n_examples,) else output.reshape(n_examples, -1)


def example_axes(record: Callable[[Any], Mapping[str, Tensor]], inputs: Any) -> dict[str, int]:
    """The example axis of each tensor that `record` takes from a forward pass in eval mode.

    Sizes alone mislead when a sequence is as long as the batch, so this runs two examples, then
    three, and sees which axis grows. Tensors that do not grow ignore the input and are left out.
    """
    two = record(mapped(lambda x: x[[0, -1]], inputs))
    three = record(mapped(lambda x: x[[0, -1, -1]], inputs))
    if list(two) != list(three):
        raise ValueError("The model calls other layers for other batches. Pass one fixed path.")
    axes = {}
    for label, output in two.items():
        sizes = list(zip(output.shape, three[label].shape, strict=True))
        grown = [axis for axis, (before, after) in enumerate(sizes) if before != after]
        if not grown:
            continue
        axis = axes[label] = grown[0]
        if not output.isfinite().all():
            raise ValueError(
                f"Layer {label!r} gives NaN or infinity. Check the inputs and weights."
            )
        in_step = len(grown) == 1 and 3 * sizes[axis][0] == 2 * sizes[axis][1]
        if not in_step or _differ(as_rows(output, axis, 2), as_rows(three[label], axis, 3)[:2]):
            raise ValueError(
                f"At layer {label!r} an example's values depend on the rest of its batch or on "
                "chance. The model must take examples on its first axis and keep them apart in "
                "eval mode; wrap a time-first model in a module that transposes its input."
            )
    return axes


def _differ(a: Tensor, b: Tensor) -> bool:
    # Rounding differs with the batch size, and a deep network amplifies it.
    return bool((a - b).abs().max() > 1e-2 * a.abs().max())
