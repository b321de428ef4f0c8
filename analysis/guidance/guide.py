"""Guidance: a penalty that pulls a target's representations towards a frozen guide's."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.linalg import vector_norm

from analysis import checks, probing, training
from analysis.cache import keys
from analysis.guidance.similarity import Similarity, as_metric, centred, floating
from analysis.guidance.taps import COLLISIONS, Layers, Taps, checked_pairs, default_pairs, masks
from analysis.probing.torch_internals import base_of, tree_leaves, tree_map
from analysis.runtime import CPU, derive_seed, generator, seeded, to_numpy

NOISES = ["gaussian", "uniform"]
CACHE_BYTES = 2**30
_PATIENCE = 5  # Short batches before the first guided one. A few may be the remainders of buckets.
SHARE = 0.15  # Of the task's gradient, for all guided layers together.
FAINT = 0.01  # A layer with less `variation` than this has lost its signal.
# Of the task's gradient at the output: the least that a faint layer takes its share of. With more,
# Adam remembers the push as a large gradient, and learns slowly for hundreds of steps.
LIFT = 0.01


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
        self.pairs = None if pairs is None else checked_pairs(pairs, collisions)
        self.similarity: Tensor | None = None
        self.step = 0
        self._short_batches = 0
        self._seed: int | None = None

        target_axis, guide_axis = batch_axis if isinstance(batch_axis, tuple) else [batch_axis] * 2
        guides, targets = (None, None) if pairs is None else self._paired_layers()
        self._guide_taps = Taps(guide, guides, guide_axis)
        self._target_taps = Taps(target, targets, target_axis)
        probing.refuse_opaque(self._target_taps.model)
        self._metric = as_metric(metric)
        self._metric_name = getattr(metric, "__name__", str(metric))
        self._is_caching, self._cached_bytes = cache, 0
        self._cache: dict[str, Layers] = {}  # By a batch's contents.
        # The log stays on the device, so that no step waits for a GPU.
        self._log, self._logged_steps = probing.Rows(0), list[int]()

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
                self._log.append(self.similarity[None])
                self._logged_steps.append(self.step)
        else:
            if connected and torch.is_grad_enabled():
                self._short_batches += 1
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
        guides, targets = self._paired_layers()
        values = to_numpy(self._log.joined) if self._log else np.empty((0, len(guides)))
        return xr.Dataset(
            {"similarity": (("step", "pair"), values.astype(float))},
            {
                "step": np.array(self._logged_steps, int),
                "pair": np.arange(len(guides)),
                "guide_layer": ("pair", np.array(guides, str)),
                "target_layer": ("pair", np.array(targets, str)),
            },
            {"metric": self._metric_name, "weight": self.weight, "collisions": self.collisions}
            | {"reduction": self.reduction, "safeguard": int(self.safeguard)},
        )

    def state_dict(self) -> dict[str, Any]:
        """What to save beside the target's weights, so that a resumed run counts on."""
        log = {"steps": self._logged_steps, "rows": self._log.joined if self._log else None}
        state = {"step": self.step, "disconnect": self.disconnect, "log": log}
        return state | {"safeguard": self.safeguard}  # The first loss does not tell it.

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.disconnect = state["step"], state["disconnect"]
        self._log, self._logged_steps = probing.Rows(0), list(state["log"]["steps"])
        if self._logged_steps:
            self._log.append(state["log"]["rows"].to(probing.placement(self.target)[0]))

    def _paired_layers(self) -> tuple[list[str], list[str]]:
        return [g for g, _ in self.pairs or []], [t for _, t in self.pairs or []]

    def _compare(self, x: Any, guide_input: Any) -> tuple[Any, Tensor]:
        # The guide goes first, since the target may overwrite its input.
        key = self._cache_key(guide_input) if self._is_caching else ""
        real, guide_real = masks(self._target_taps, self._guide_taps, x, guide_input)
        theirs = self._cache.get(key) or self._read_guide(guide_input, guide_real)
        safeguard = Safeguard(self._target_taps, self.weight) if self.safeguard else None
        with probing.eager():
            if safeguard:
                output, plain = safeguard.run(self.target, x, real)
                ours = {layer: self._metric.hold(rows) for layer, rows in plain.items()}
            else:
                with self._target_taps.reading(x, self._metric.hold, real) as ours:
                    output = probing.call(self.target, x)
        if self.pairs is None:
            self.pairs = default_pairs(list(theirs), list(ours), self.collisions)
            self._guide_taps.keep_only([g for g, _ in self.pairs])
            self._target_taps.keep_only([t for _, t in self.pairs])
        guides, targets = self._paired_layers()
        if key and key not in self._cache:
            self._remember(key, {g: theirs[g] for g in guides})
        similarity = self._metric.compare([ours[t] for t in targets], [theirs[g] for g in guides])
        return output, safeguard.credit(similarity, targets, plain) if safeguard else similarity

    def _read_guide(self, inputs: Any, real: Tensor | None) -> Layers:
        is_random = self.guide_mode == "train"
        with probing.borrowed(self.guide, precision=None, training=is_random), ExitStack() as stack:
            if is_random:  # Dropout needs fresh masks, not drawn from the target's stream.
                if self._seed is None:  # Later, a stack may run this under another's generator.
                    self._seed = torch.initial_seed()
                seed = derive_seed(self._seed, "guide", self.step)
                stack.enter_context(seeded(seed, probing.placement(self.guide)[0]))
            return self._guide_taps.read(inputs, self._metric.reduce, real)

    def _cache_key(self, inputs: Any) -> str:
        """The sums of the guide's tensors show if it has changed, more cheaply than a hash."""
        sums = [x.detach().sum() for x in [*self.guide.parameters(), *self.guide.buffers()]]
        return keys.of_tensors([*probing.tensors_in(inputs), *sums])

    def _remember(self, key: str, layers: Layers) -> None:
        if self._cached_bytes > CACHE_BYTES:
            return
        self._cache[key] = layers
        self._cached_bytes += sum(x.nbytes for x in layers.values())
        if self._cached_bytes > CACHE_BYTES:
            warnings.warn(
                f"The guide's cache is full after {len(self._cache):,} batches, and takes no "
                "more. If the batches are reshuffled or augmented, turn cache off.",
                stacklevel=4,
            )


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

    training.train(
        guided.target,
        (probing.Batch(probing.mapped(draw, like), first) for _ in count()),
        steps=steps,
        lr=lr,
        batch_size=probing.count_examples(like),
        loss=lambda output, y: probing.main_tensor(output).new_zeros(()),
        guided=guided,
        seed=seed,
    )
    return guided.history()


def variation(rows: Tensor) -> Tensor:
    """The deviation between examples, over the root mean square held between 0.1 and 1."""
    deviation, size = (_norm(x) / x.numel() ** 0.5 for x in (centred(rows), rows))
    return deviation / size.clamp(0.1, 1)


class Safeguard:
    """Keeps a penalty from spoiling the training, whatever its metric. It is not the paper's.

    It serves one forward pass of the target, and the backward passes through it.
    The output of each guided layer forks: one branch goes onward through the target, and one aside
    to the penalty. Where their gradients meet, the penalty's is cut to a share of the task's.
    """

    def __init__(self, taps: Taps, weight: float) -> None:
        self._taps, self._share = taps, weight * SHARE
        self._labels = probing.Labels()
        self._onward: Any = None
        self._is_faint: dict[str, Tensor] = {}
        self._output_norm: Tensor | None = None

    def run(self, target: nn.Module, x: Any, real: Tensor | None) -> tuple[Any, dict[str, Tensor]]:
        """The target's output, and the rows of its taps."""
        layers = {name: self._taps.model.get_submodule(name) for name in self._taps.modules}
        with ExitStack() as hooks:  # They run in this order, so the taps read the branch aside.
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_hook(partial(self._turn_aside, name)))
            rows = hooks.enter_context(self._taps.reading(x, torch.clone, real))
            for layer in layers.values():
                hooks.enter_context(layer.register_forward_hook(self._go_onward))
            output = probing.call(target, x)
        for tensor in [probing.main_tensor(output), *_learning(output)]:
            whole = base_of(tensor)  # A view can lose its hooks.
            if whole.grad_fn:
                whole.register_hook(self._note_task)
        return output, rows

    def credit(
        self, similarity: Tensor, layers: Sequence[str], rows: Mapping[str, Tensor]
    ) -> Tensor:
        """Each pair's similarity, or the variation of its target layer where that is faint."""
        variations = {layer: variation(rows[layer]) for layer in dict.fromkeys(layers)}
        self._is_faint = {layer: value < FAINT for layer, value in variations.items()}
        paired = torch.stack([variations[layer] for layer in layers])
        return paired.where(paired < FAINT, similarity)

    def factor(self, label: str, task_norm: Tensor, penalty_norm: Tensor) -> Tensor | float:
        """What the penalty's gradient is multiplied by at this layer."""
        if self._output_norm is None:  # The penalty goes backward alone.
            return 1.0
        lifted = task_norm.maximum(LIFT * self._output_norm.to(penalty_norm))
        task_norm = lifted.where(self._is_faint[self._taps.asked[label]], task_norm)
        # Gradients from different layers are nearly orthogonal, so it is their squares that add.
        allowed = self._share / len(self._is_faint) ** 0.5 * task_norm
        return torch.where(penalty_norm <= allowed, 1, allowed / penalty_norm)

    def _turn_aside(self, name: str, module: nn.Module, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        label, tensors = self._labels.next(name), _learning(output)
        branches = _Fork.apply(self, label, *tensors) if tensors else ()
        self._onward = _replaced(output, tensors, branches[: len(tensors)])
        return _replaced(output, tensors, branches[len(tensors) :])

    def _go_onward(self, module: nn.Module, args: Any, output: Any) -> Any:
        onward, self._onward = self._onward, None
        return onward

    def _note_task(self, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        norm = _norm(gradient.detach())
        if not gradient.ndim:  # A loss that the model computed itself is in other units.
            norm = torch.zeros_like(norm)
        self._output_norm = norm if self._output_norm is None else norm.maximum(self._output_norm)


class _Fork(torch.autograd.Function):
    """A layer's outputs twice: first those that go onward, then those that go aside."""

    @staticmethod
    def forward(ctx: Any, safeguard: Safeguard, label: str, *outputs: Tensor) -> Any:
        ctx.safeguard, ctx.label, ctx.task_norm = safeguard, label, outputs[0].real.new_zeros(())
        ctx.set_materialize_grads(False)
        return *(x.clone() for x in outputs), *(x.view_as(x) for x in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        onward, aside = [*gradients[: len(gradients) // 2]], gradients[len(gradients) // 2 :]
        for task in onward:  # The largest so far: the task may go backward before the penalty.
            if task is not None:
                ctx.task_norm = _norm(task.detach()).maximum(ctx.task_norm)
        for i, (task, penalty) in enumerate(zip(onward, aside, strict=True)):
            if penalty is not None:
                factor = ctx.safeguard.factor(ctx.label, ctx.task_norm, _norm(penalty.detach()))
                onward[i] = penalty * factor if task is None else task + penalty * factor
        return None, None, *onward


def _norm(x: Tensor) -> Tensor:
    return vector_norm(x if x.is_complex() else floating(x))


def _learning(nested: Any) -> list[Tensor]:
    return [x for x in tree_leaves(nested) if isinstance(x, Tensor) and x.requires_grad]


def _replaced(nested: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    by_identity = dict(zip(map(id, old), new, strict=True))
    return tree_map(lambda leaf: by_identity.get(id(leaf), leaf), nested)
