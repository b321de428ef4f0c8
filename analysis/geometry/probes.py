"""Input gradients g = ∇ₓf at probes, and whether they hold any signal."""

import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.autograd import grad

from analysis import checks
from analysis.geometry.population import BATCH_NORM_MODES, Population, Stack
from analysis.runtime import gaussian, generator, to_float64

SEVERAL_PROBES = 8
BATCH_OF_PROBES = 32
_BLOCK_ROWS, _BLOCK_ELEMENTS = 256, 2**23
BLOCK_BYTES = (4 + 4 + 8) * _BLOCK_ELEMENTS  # As parts, joined, and in float64.
_FAINT = 1e-14  # Below this mean ‖g‖², a unit step of the input is lost in float32's rounding.
UNDERFLOW = 1e-72  # Below this, float32 cannot hold the gradients themselves.
_NORM_FIX = (
    'Fresh batch norm does not normalise in evaluation mode: set batch_norm="train", to measure '
    "the network as training sees it. "
)


class NoSignalError(ValueError):
    """The input gradients are all zero, or not finite."""


class Reader:
    """Reads the output f whose gradient is taken."""

    def __init__(self, output: object, batch_norm: str, seed: int) -> None:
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
            raise ValueError("The output has no gradient. Take detach or no_grad out of the model.")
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
        self, population: Population, count: int | None, sigma: float, output: int | Sequence[int]
    ) -> None:
        self.population = population
        outputs = output if isinstance(output, Sequence) and output else [output]
        self.readers = [Reader(one, population.batch_norm, population.seed) for one in outputs]
        self.count = None if count is None else checks.whole("n_probes", count)
        if self.count is None and population.batch_norm == "train":
            self.count = BATCH_OF_PROBES
        self.sigma = checks.real("sigma", sigma, closed=True)
        self._source = generator(population.seed, "probes")

    @property
    def rows_per_model(self) -> int:
        return (self.count or SEVERAL_PROBES) * len(self.readers)

    @property
    def settings(self) -> dict[str, object]:
        outputs = [reader.output for reader in self.readers]
        return {
            "input_shape": list(self.population.shape),
            "n_probes": self.count,
            "sigma": self.sigma,
            "output": outputs if len(outputs) > 1 else outputs[0],
            "batch_norm": self.population.batch_norm,
            "seed": self.population.seed,
        } | ({} if self.population.at is None else {"at": self.population.at})

    def draw(self, stack: Stack) -> Tensor:
        """(model, probe, *input), drawn model by model so that stacking changes nothing."""
        shape = (self.count or SEVERAL_PROBES, *self.population.shape)
        x = torch.stack([gaussian(self._source, *shape) for _ in range(stack.size)])
        return self.sigma * x.to(self.population.device, stack.dtype)

    def stream(self, n_models: int, consume: Callable[[Tensor], object]) -> float:
        """Pass further models' gradients to `consume` as float64 (row, input). Returns Σ ‖g‖²."""
        block: list[Tensor] = []
        energies: list[Tensor] = []

        def flush() -> None:
            g = to_float64(torch.cat(block))
            block.clear()
            energies.append(g.norm().square())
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
        return float(sum(energies))


def check_signal(mean_square: float, fresh_norm: bool, *, refuse: bool) -> None:
    """Warn of a mean ‖g‖² that has run away. With `refuse`, zero or not finite is an error."""
    norm_fix = _NORM_FIX if fresh_norm else ""
    if _FAINT < mean_square < 1 / _FAINT:
        return
    if not math.isfinite(mean_square):
        message = (
            f"The output or its input gradients hold NaN or infinity. {norm_fix}Check the weights "
            "and sigma. If the network diverged in training, lower the learning rate."
        )
    elif mean_square < UNDERFLOW:
        message = (
            f"Every input gradient is zero, so no direction is preferred. {norm_fix}Check for "
            "dead units or a layer that starts at zero, or raise sigma."
        )
    else:
        effect = "barely depends on" if mean_square < 1 else "explodes with"
        fix = norm_fix.strip() or "Check the scale of the weights, and for a layer that saturates."
        message = f"The network's output {effect} its input: G's trace is {mean_square:.0e}. {fix}"
    if refuse and not UNDERFLOW <= mean_square < math.inf:
        raise NoSignalError(message)
    warnings.warn(message, stacklevel=2)


def _mean_cosine(gradients: Tensor) -> float:
    unit = torch.nn.functional.normalize(to_float64(gradients), dim=1, eps=1e-300)
    n = len(unit)
    return float((unit.sum(0).square().sum() - unit.square().sum()) / (n * (n - 1)))
