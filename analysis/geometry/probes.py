"""Input gradients g = ∇ₓf at probes, and whether they hold any signal."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import grad

from analysis import checks
from analysis.geometry.population import BATCH_NORM_MODES, Population, Stack
from analysis.runtime import gaussian, generator, to_float64

# Below this mean ‖g‖², a unit step of the input is lost in float32's rounding of the output.
_FAINT = 1e-14
UNDERFLOW = 1e-72  # Below this, float32 cannot hold the gradients themselves.
_NORM_FIX = (
    'Fresh batch norm does not normalise in evaluation mode: set batch_norm="train", to measure '
    "the network as training sees it. "
)


class NoSignalError(ValueError):
    """The input gradients are all zero, or not finite."""


def require_signal(mean_square: float, fresh_norm: bool) -> None:
    """Refuse a mean ‖g‖² that is zero or not finite, and warn of one that has run away."""
    fix = "Check the scale of the weights, and for a layer that saturates."
    norm_fix = _NORM_FIX if fresh_norm else ""
    if not math.isfinite(mean_square):
        raise NoSignalError(
            f"The output or its input gradients hold NaN or infinity. {norm_fix}Check the weights "
            "and sigma. If the network diverged in training, lower the learning rate."
        )
    if mean_square < UNDERFLOW:
        raise NoSignalError(
            f"Every input gradient is zero, so no direction is preferred. {norm_fix}Check for "
            "dead units or a layer that starts at zero, or raise sigma."
        )
    if not _FAINT < mean_square < 1 / _FAINT:
        effect = "barely depends on" if mean_square < 1 else "explodes with"
        warnings.warn(
            f"The network's output {effect} its input: G's trace is {mean_square:.0e}. "
            f"{norm_fix.strip() or fix}",
            stacklevel=2,
        )


def warn_of_silence(mean_square: float, fresh_norm: bool) -> None:
    """The same with no refusal, for readings that can be given as zero or NaN."""
    try:
        require_signal(mean_square, fresh_norm)
    except NoSignalError as error:
        warnings.warn(str(error), stacklevel=2)


SEVERAL_PROBES = 8
BATCH_OF_PROBES = 32
_BLOCK_ROWS, _BLOCK_ELEMENTS = 256, 2**23
BLOCK_BYTES = (4 + 4 + 8) * _BLOCK_ELEMENTS  # As parts, joined, and in float64.


class Reader:
    """Reads the output f whose gradient is taken."""

    def __init__(self, output: int, batch_norm: str, seed: int) -> None:
        self.output = checks.whole("output", output, least=0)
        self.coupled = checks.one_of("batch_norm", batch_norm, BATCH_NORM_MODES) == "train"
        self._source = generator(seed, "signs")

    def select(self, outputs: Tensor) -> Tensor:
        if self.output >= outputs.shape[-1]:
            raise ValueError(
                f"output={self.output}, but the model has {outputs.shape[-1]} output(s). "
                "They are counted from 0."
            )
        if outputs.is_complex():
            raise ValueError("The model's output is complex. Return its real part or its modulus.")
        if not outputs.requires_grad:
            raise ValueError(
                "The model's output has no gradient. Take detach or no_grad out of it."
            )
        return outputs[..., self.output]

    def total(self, outputs: Tensor) -> Tensor:
        """The sum of f over (model, probe), whose gradient holds each probe's own.

        Batch statistics couple the probes and make a plain sum nearly constant. With random signs,
        g gᵀ at a probe has as its mean the sum of what every probe's output contributes there.
        """
        f = self.select(outputs)
        if not self.coupled:
            return f.sum()
        if f.shape[1] < 2:
            raise ValueError("batch_norm='train' needs at least two probes. Raise n_probes.")
        signs = torch.stack([gaussian(self._source, len(row)).sign() for row in f])
        return (f * signs.to(f)).sum()


def input_gradient(readers: Sequence[Reader], stack: Stack, x: Tensor) -> Tensor:
    """(model, probe, reader, input), flattened, at probes (model, probe, *input)."""
    x = x.detach().requires_grad_()
    outputs, parts = stack.call(x), []
    for reader in readers:
        is_needed_again = reader is not readers[-1]
        (g,) = grad(reader.total(outputs), x, retain_graph=is_needed_again, materialize_grads=True)
        # A NaN bias leaves the gradient finite, so the output has to pass its NaN on.
        parts.append(g.reshape(*g.shape[:2], -1) + 0 * reader.select(outputs).detach()[..., None])
    return torch.stack(parts, dim=2)


class Probes:
    """Draws x ~ N(0, σ²I) for a population's models."""

    def __init__(
        self,
        population: Population,
        n_probes: int | None,
        sigma: float,
        output: int | Sequence[int],
    ) -> None:
        self.population = population
        outputs: list[Any] = [*output] if isinstance(output, Sequence) and output else [output]
        self.readers = [Reader(o, population.batch_norm, population.seed) for o in outputs]
        self.count = None if n_probes is None else checks.whole("n_probes", n_probes)
        if self.count is None and self.readers[0].coupled:
            self.count = BATCH_OF_PROBES
        self.sigma = checks.real("sigma", sigma, closed=True)
        self._source = generator(population.seed, "probes")
        self._energy: Tensor | float = 0.0
        self._rows = 0

    @property
    def rows_per_model(self) -> int:
        return (self.count or SEVERAL_PROBES) * len(self.readers)

    @property
    def settings(self) -> dict[str, Any]:
        outputs = [reader.output for reader in self.readers]
        return {
            "input_shape": list(self.population.shape),
            "n_probes": self.count,
            "sigma": self.sigma,
            "output": outputs if outputs[1:] else outputs[0],
            "batch_norm": self.population.batch_norm,
            "seed": self.population.seed,
        } | ({} if self.population.at is None else {"at": self.population.at})

    def draw(self, stack: Stack) -> Tensor:
        """(model, probe, *input), drawn model by model so that stacking changes nothing."""
        shape = (self.count or SEVERAL_PROBES, *self.population.shape)
        x = torch.stack([gaussian(self._source, *shape) for _ in range(stack.size)])
        return self.sigma * x.to(self.population.device, stack.dtype)

    def stream(self, n_models: int, consume: Callable[[Tensor], Any]) -> None:
        """Pass the gradients of further models to `consume`, as float64 blocks of (row, input)."""
        block: list[Tensor] = []

        def flush() -> None:
            g = to_float64(torch.cat(block))
            block.clear()
            self._energy, self._rows = self._energy + g.norm().square(), self._rows + len(g)
            consume(g)

        def measure(stack: Stack) -> None:
            g = input_gradient(self.readers, stack, self.draw(stack))
            if self.count is None:
                self.count = 1 if _mean_cosine(g[0, :, 0]) > 0.95 else SEVERAL_PROBES
            block.append(g[:, : self.count].flatten(0, 2))
            rows = sum(map(len, block))
            if rows >= _BLOCK_ROWS or rows * g.shape[-1] >= _BLOCK_ELEMENTS:
                flush()

        self.population.visit(n_models, self.count or SEVERAL_PROBES, measure)
        if block:
            flush()

    def require_signal(self) -> None:
        """Of all the gradients streamed so far."""
        require_signal(float(self._energy) / self._rows, self.population.has_fresh_norm)


def _mean_cosine(gradients: Tensor) -> float:
    unit = torch.nn.functional.normalize(to_float64(gradients), dim=1, eps=1e-300)
    n = len(unit)
    return float((unit.sum(0).square().sum() - unit.square().sum()) / (n * (n - 1)))
