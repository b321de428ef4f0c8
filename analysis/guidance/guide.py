"""Guidance: a penalty that pulls a target's representations towards a frozen guide's."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import checks, probing, training
from analysis.cache import keys
from analysis.guidance.safeguard import Safeguard
from analysis.guidance.similarity import Similarity, resolve
from analysis.guidance.taps import (
    COLLISIONS,
    Pairs,
    Taps,
    checked_pairs,
    default_pairs,
    masks,
    resolved,
)
from analysis.runtime import CPU, derive_seed, generator, seeded, to_float64, to_numpy

_PATIENCE = 5  # Short batches before the first guided one. A few may be the remainders of buckets.


class Guidance:
    """In your own loop: `output, penalty = guided(x)`, then add the penalty to the task loss.

    penalty = weight × Σ over pairs of (1 − similarity). The target runs once, in its own mode. The
    guide is never changed. Padding does not count. A batch too short for the metric has no penalty.

    metric      one of METRICS, or a differentiable function of (target rows, guide rows).
    pairs       [(guide layer, target layer)]. By default the guide's weighted layers are spread
                evenly over the target's, without either's last.
    collisions  where guide layers share a target layer, "sum" counts all and "last" only the last.
    reduction   "mean" divides that sum by the number of pairs.
    guide_mode  "eval", or "train" for dropout and batch statistics.
    batch_axis  the input's axis of examples, or a tuple of the target's and the guide's. Each
                layer's own axis is found by running the model.
    disconnect  the number of steps after which the guide is dropped and the penalty is 0.
    cache       remember the guide's side of each batch, for batches that return unchanged.
    safeguard   False gives the paper's formula, which can keep a deep network at chance. If True,
                the penalty's gradient at a layer is at most a share of the task's, and a layer
                that barely differs between examples scores near 0 until it differs more.

    `pairs` holds the pairs in use, and `similarity` their latest values, detached. `step` counts
    the calls made with gradients on, and `history()` gives the values at each.
    """

    def __init__(
        self,
        target: nn.Module,
        guide: nn.Module,
        *,
        metric: str | Similarity = "cka",
        pairs: Sequence[tuple[str, str]] | None = None,
        weight: float = 1.0,
        collisions: str = "sum",
        reduction: str = "sum",
        guide_mode: str = "eval",
        batch_axis: int | tuple[int, int] = 0,
        disconnect: int | None = None,
        cache: bool = False,
        safeguard: bool = True,
    ) -> None:
        self.target, self.guide = probing.unwrap(target, keep_distributed=True), guide
        self.weight = checks.real("weight", weight, closed=True)
        self.collisions = checks.one_of("collisions", collisions, COLLISIONS)
        self.safeguard = safeguard
        self.reduction = checks.one_of("reduction", reduction, ["sum", "mean"])
        self.guide_mode = checks.one_of("guide_mode", guide_mode, ["eval", "train"])
        self.disconnect = None if disconnect is None else checks.whole("disconnect", disconnect, 0)
        if cache and guide_mode == "train":
            raise ValueError("A guide in training mode is random. Turn cache off, or use 'eval'.")
        self.pairs = None if pairs is None else resolved(checked_pairs(pairs), collisions)
        self.similarity: Tensor | None = None
        self.step = 0
        self._short_batches = 0

        target_axis, guide_axis = batch_axis if isinstance(batch_axis, tuple) else [batch_axis] * 2
        named = self.pairs is not None
        guides, targets = ([pair[side] for pair in self.pairs or []] for side in (0, 1))
        self._guide_taps = Taps(guide, guides if named else None, guide_axis)
        self._target_taps = Taps(target, targets if named else None, target_axis)
        probing.refuse_opaque(self._target_taps.model)
        self._metric = resolve(metric)
        self._metric_name = getattr(metric, "__name__", str(metric))
        self._cache = BatchCache() if cache else None
        self._log = Log()

    def __call__(self, x: Any, guide_input: Any = None) -> tuple[Any, Tensor]:
        """`guide_input` is the same examples as the guide needs them, if that differs from x."""
        if isinstance(x, np.ndarray):
            x = probing.placed(x, self.target)
        guide_input = x if guide_input is None else guide_input
        n = self._target_taps.count(x)
        if (n_guide := self._guide_taps.count(guide_input)) != n:
            raise ValueError(f"x has {n} examples and guide_input {n_guide}. Give both the same.")
        connected = self.disconnect is None or self.step < self.disconnect
        # Any two examples are arranged alike in any two layers.
        fewest = max(self._metric.fewest_examples, 3 if self.safeguard else 2)
        if connected and n >= fewest:
            output, similarity = self._compare(x, guide_input)
            penalty = self.weight * getattr(1 - similarity, self.reduction)()
            self.similarity = similarity.detach()
            if torch.is_grad_enabled():
                self._log.append(self.step, self.similarity)
        else:
            self._short_batches += connected and torch.is_grad_enabled()
            if self.similarity is None and self._short_batches >= _PATIENCE:
                raise ValueError(
                    f"No batch has been guided, since the metric needs {fewest} examples and this "
                    f"one has {n}. Raise the batch size: accumulating gradients does not help."
                )
            output = probing.call(self.target, x)
            penalty = probing.main_tensor(output).new_zeros(())
        self.step += torch.is_grad_enabled()
        return output, penalty

    def history(self) -> xr.Dataset:
        """similarity(step, pair) at each guided step so far, before that step's update."""
        guides, targets = ([pair[side] for pair in self.pairs or []] for side in (0, 1))
        steps, values = self._log.read(len(guides))
        return xr.Dataset(
            {"similarity": (("step", "pair"), values)},
            {
                "step": steps,
                "pair": np.arange(len(guides)),
                "guide_layer": ("pair", np.array(guides, str)),
                "target_layer": ("pair", np.array(targets, str)),
            },
            {"metric": self._metric_name, "weight": self.weight, "collisions": self.collisions}
            | {"reduction": self.reduction, "safeguard": int(self.safeguard)},
        )

    def state_dict(self) -> dict[str, Any]:
        """What to save beside the target's weights, so that a resumed run counts on."""
        state = {"step": self.step, "disconnect": self.disconnect, "log": self._log.state()}
        return state | {"safeguard": self.safeguard}  # The first loss does not tell it.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.disconnect = state["step"], state["disconnect"]
        self._log.restore(state["log"], probing.placement(self.target)[0])

    def _compare(self, x: Any, guide_input: Any) -> tuple[Any, Tensor]:
        # The guide goes first, since the target may overwrite its input.
        key = self._cache.key(guide_input, self.guide) if self._cache else ""
        theirs = self._cache.get(key) if self._cache else None
        real, guide_real = masks(self._target_taps, self._guide_taps, x, guide_input)
        guide_layers = self._read_guide(guide_input, guide_real) if theirs is None else {}
        safeguard = Safeguard(self._target_taps, self.weight) if self.safeguard else None
        with probing.eager():
            if safeguard:
                output, plain = safeguard.run(self.target, x, real)
                rows = {layer: self._metric.hold(values) for layer, values in plain.items()}
            else:
                with self._target_taps.reading(x, self._metric.hold, real) as rows:
                    output = probing.call(self.target, x)
        pairs = self.pairs or self._settle_pairs(list(guide_layers), list(rows))
        if theirs is None:
            theirs = self._metric.gather([guide_layers[g] for g, _ in pairs])
            if self._cache:
                self._cache.put(key, theirs)
        layers = [t for _, t in pairs]
        similarity = self._metric.compare([rows[layer] for layer in layers], theirs)
        return output, safeguard.credit(similarity, layers, plain) if safeguard else similarity

    def _read_guide(self, inputs: Any, real: Tensor | None) -> dict[str, Tensor]:
        training = self.guide_mode == "train"
        with probing.borrowed(self.guide, precision=None, training=training), self._chance():
            return self._guide_taps.read(inputs, self._metric.reduce, real)

    def _chance(self) -> AbstractContextManager[None]:
        """A guide's dropout needs fresh masks at each step, not drawn from the target's stream."""
        if self.guide_mode == "eval":
            return nullcontext()
        seed = derive_seed(torch.initial_seed(), "guide", self.step)
        return seeded(seed, probing.placement(self.guide)[0])

    def _settle_pairs(self, guide_layers: list[str], target_layers: list[str]) -> Pairs:
        self.pairs = default_pairs(guide_layers, target_layers, self.collisions)
        self._guide_taps.keep_only([g for g, _ in self.pairs])
        self._target_taps.keep_only([t for _, t in self.pairs])
        return self.pairs


NOISES = ["gaussian", "uniform"]


def align_on_noise(
    guided: Guidance,
    like: Any,
    *,
    steps: int = 300,
    lr: float = 1e-3,
    noise: str = "gaussian",
    seed: int = 0,
) -> xr.Dataset:
    """Train the target in place on the penalty alone, both models fed the same fresh noise.

    The noise has the shape of the batch `like`. It is standard normal, or uniform over that batch's
    range; tokens are always drawn uniformly from their range, and a mask stays as it is. Returns
    `guided.history()`.
    """
    checks.one_of("noise", noise, NOISES)
    if guided.disconnect is not None:
        raise ValueError("On noise the guide is all there is. Use a Guidance without disconnect.")
    source = generator(seed, "noise")
    like = probing.mapped(lambda x: x.detach().to(CPU), like)

    first, real = probing.tensors_in(like)[0], probing.real_positions(None, like)

    def draw(x: Tensor) -> Tensor:
        if real is not None and x is not first and x.ndim < 3:
            return x
        low, high = x.min().item(), x.max().item()
        if not x.is_floating_point():
            return torch.empty_like(x).random_(int(low), int(high) + 1, generator=source)
        if noise == "uniform":
            return torch.empty_like(x).uniform_(low, high, generator=source)
        return torch.empty_like(x).normal_(generator=source)

    def batches() -> Iterator[probing.Batch]:
        while True:
            yield probing.Batch(probing.mapped(draw, like), first)

    training.train(
        guided.target,
        batches(),
        steps=steps,
        lr=lr,
        batch_size=probing.count_examples(like),
        loss=lambda output, y: probing.main_tensor(output).new_zeros(()),
        guided=guided,
        seed=seed,
    )
    return guided.history()


CACHE_BYTES = 2**30


class BatchCache:
    """Keyed by a batch's contents, so a reshuffled or augmented batch is never mistaken."""

    def __init__(self) -> None:
        self._entries: dict[str, Any] = {}
        self._bytes = 0

    @staticmethod
    def key(batch: Any, guide: nn.Module) -> str:
        """The sums of the guide's tensors show if it has changed, more cheaply than a hash."""
        sums = [tensor.detach().sum() for tensor in [*guide.parameters(), *guide.buffers()]]
        return keys.of_tensors([*probing.tensors_in(batch), *sums])

    def get(self, key: str) -> Any:
        return self._entries.get(key)

    def put(self, key: str, value: Any) -> None:
        if self._bytes > CACHE_BYTES:
            return
        self._bytes += sum(tensor.nbytes for tensor in probing.tensors_in(value))
        self._entries[key] = value
        if self._bytes > CACHE_BYTES:
            warnings.warn(
                f"The guide's cache is full after {len(self._entries):,} batches, and takes no "
                "more. If the batches are reshuffled or augmented, turn cache off.",
                stacklevel=4,
            )


class Log:
    """A row for each step, left on its device so that logging never waits for a GPU."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._rows: Tensor | None = None  # One block: many small tensors would fragment the heap.

    def append(self, step: int, row: Tensor) -> None:
        if self._rows is None:
            self._rows = row.new_empty(256, len(row))
        if len(self._steps) == len(self._rows):
            self._rows = self._rows.repeat(2, 1)
        self._rows[len(self._steps)] = row
        self._steps.append(step)

    def read(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        steps = np.array(self._steps, int)
        if self._rows is None:
            return steps, np.empty((0, width))
        return steps, to_numpy(to_float64(self._rows[: len(steps)])).copy()

    def state(self) -> dict[str, Any]:
        return {"steps": self._steps, "rows": self._rows}

    def restore(self, state: dict[str, Any], device: Any) -> None:
        self._steps = list(state["steps"])
        self._rows = None if state["rows"] is None else state["rows"].to(device, copy=True)
