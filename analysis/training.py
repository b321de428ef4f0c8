"""One training loop, with measurements at chosen steps, and the batches that feed it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import DataLoader

from analysis import checks, probing
from analysis.cache import checkpoints as journals
from analysis.cache import keys
from analysis.cache.steps import Reader
from analysis.data import Split
from analysis.data.images import ImageStream
from analysis.descent import Run
from analysis.probing import UNSCORED as UNSCORED
from analysis.probing import Loss as Loss
from analysis.probing import Task
from analysis.probing.torch_internals import has_hooks
from analysis.progress import progress
from analysis.results import stack
from analysis.runtime import CPU, derive_seed, generator, keep_heap, random_state_kept, seeded

_BLOWN_UP = 100  # Times the first loss.

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}
# The share of the learning rate in use, given the share of the steps already taken.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1,
    "linear": lambda done: 1 - done,
    "trapezoid": lambda done: min(done / 0.1, 1, (1 - done) / 0.3),
    "step": lambda done: 0.1 ** int(done / 0.3),
}


def squared_error(output: Tensor, y: Tensor) -> Tensor:
    """The mean squared error against real targets, or else against one-hot ones."""
    if y.is_floating_point():
        return mse_loss(output, y.reshape(output.shape))
    return mse_loss(output, torch.zeros_like(output).scatter_(1, y.long()[:, None], 1))


LOSSES: dict[str, Loss] = {"cross_entropy": cross_entropy, "squared_error": squared_error}


def train(
    model: nn.Module,
    data: Any,
    *,
    steps: int,
    lr: float = 1e-3,
    optimizer: str = "adam",
    batch_size: int = 64,
    loss: Loss | None = None,
    task: str | Task | None = None,
    weight_decay: float = 0.0,
    schedule: str = "constant",
    clip: float | None = None,
    guided: Callable[[Any], tuple[Any, Tensor]] | None = None,
    measure: Callable[[nn.Module], Mapping[Any, Any]] | None = None,
    at: Iterable[int] | None = None,
    seed: int = 0,
    checkpoints: Reader | None = None,
) -> xr.Dataset:
    """Train the model in place, and return what `measure(model)` gave, along `step`.

    `data` is a split, a Dataset or an (x, y) tuple, reshuffled each epoch into batches of
    `batch_size`; or a loader, which keeps its own batches and starts again when it ends. The `loss`
    defaults to the task's. Step 0 is before any update; `at` defaults to the last step.
    `guided(x)` replaces the forward pass, and returns the output and a penalty to add to the loss.
    In an experiment, `checkpoints=p` lets a run that was cut off go on from its last checkpoint.
    """
    steps = checks.whole("steps", steps, least=0)
    moments = {steps} if at is None else {checks.whole("at", step, least=0) for step in at}
    if max(moments, default=0) > steps:
        raise ValueError(f"at asks for step {max(moments)} of {steps}. Raise steps or lower at.")
    target = getattr(guided, "target", None)
    if isinstance(target, nn.Module) and {*model.parameters()}.isdisjoint(target.parameters()):
        raise ValueError("guided has another target than this model. Train guided.target.")
    rate = SCHEDULES[checks.one_of("schedule", schedule, SCHEDULES)]
    device, _ = probing.placement(model)
    weights = [*model.parameters()]
    fused = not any(tensor.is_complex() for tensor in weights)
    update = OPTIMIZERS[checks.one_of("optimizer", optimizer, OPTIMIZERS)](
        weights, lr=checks.real("lr", lr), weight_decay=weight_decay, fused=fused
    )
    stream = Batches(data, model, checks.whole("batch_size", batch_size), seed)
    scoring = probing.Scoring(model, loss, task)
    channels_last = not guided and device.type == "cpu" and _takes_channels_last(model)
    records: dict[int, Mapping[Any, Any]] = {}

    def record(step: int) -> None:
        if measure is not None and step in moments:
            with random_state_kept(device):
                records[step] = measure(model)

    def next_loss() -> Tensor:
        is_first = stream.first is None
        x, y = next(stream)
        if channels_last and isinstance(x, Tensor) and x.ndim == 4:
            x = x.clone(memory_format=torch.channels_last)
        output, penalty = guided(x) if guided else (probing.call(model, x), None)
        value = scoring.loss(x, output, y)
        if is_first:
            scoring.require_same_kind(stream.labels)
        return value if penalty is None else value + penalty

    def first_step() -> Tensor:
        # Other code than a guide's may do anything with the model.
        value = run.first_step(lambda: stream.first[0] if not guided or target is model else None)
        record(1)
        return value

    plan = optimizer, lr, weight_decay, schedule, steps
    ticks = progress(range(steps), "training")
    run = Run(model, update, next_loss, lambda k: lr * rate((k - 0.5) / steps), clip, plan, ticks)
    parts = {"model": model, "optimizer": update} | ({"guided": guided} if guided else {})
    settings: dict[str, Any] = {"steps": steps, "at": measure and sorted(moments)}
    settings["update"] = optimizer, lr, weight_decay, schedule, clip, batch_size, seed, str(task)
    model.train()
    keep_heap()
    with seeded(derive_seed(seed, "training"), device), torch.enable_grad(), closing(ticks):
        record(0)
        if steps:
            journal, first = journals.start(checkpoints, parts, settings, stream, first_step)
            if resumed := journal and journal.replay(settings["at"] or [], record, stream.go_to):
                run.taken, run.last_loss = resumed
                next(islice(ticks, run.taken - 1, run.taken - 1), None)
            for stop in sorted({*(settings["at"] or []), steps}):
                while run.taken < stop:
                    run.advance(stop)
                    record(run.taken)
                    if journal:
                        journal.note(run.taken, run.last_loss, run.seconds, run.taken in records)
            _warn_if_diverged(model, first.item(), run.last_loss.item(), lr)
    return stack("step", records) if records else xr.Dataset()


def evaluate(
    model: nn.Module,
    data: Any,
    *,
    loss: Loss | None = None,
    task: str | Task | None = None,
    batch_size: int = 1024,
    top: int = 1,
) -> dict[str, float]:
    """The mean `loss`, by default the task's, and the task's score.

    That is the `accuracy`, or for a regression `r2`. Of several labels all must be right, and
    "multilabel" also has the `label_accuracy`; "next_token" also has the `perplexity`. A label is
    right if it is among the `top` predictions. Padding and labels of −100 do not count.
    """
    checks.whole("top", top)
    with probing.borrowed(model) as model:
        scoring = probing.Scoring(model, loss, task)
        for batch in probing.batches(data, batch_size, model):
            x, y = probing.placed(batch, model)
            scoring.add(x, probing.call(model, x), y, top)
    return scoring.scores()


def predict(model: nn.Module, data: Any, *, batch_size: int = 1024) -> Tensor:
    """The model's main output for every example."""
    with probing.borrowed(model) as model:
        parts = probing.at_layer(model, data, None, batch_size)[1]
        return torch.cat([probing.run(model, batch.inputs) for batch in parts])


def checkpoints(steps: int, count: int, *, log: bool = False) -> list[int]:
    """Up to `count` steps from 0 to `steps`, spaced evenly or evenly in their logarithm."""
    count = checks.whole("count", count, least=2)
    spaced = np.geomspace(steps, 1, count - 1) if log else np.linspace(0, steps, count)
    return sorted({0, *spaced.round().astype(int).tolist()})


def _takes_channels_last(model: nn.Module) -> bool:
    """A CPU convolves a fifth faster so. Code of your own may call `view`, which that breaks."""
    modules = [*model.modules()]
    return any(isinstance(module, nn.Conv2d) for module in modules) and all(
        type(module).__module__.startswith(("torch.nn.modules.", "analysis."))
        and not (has_hooks(module) or "forward" in vars(module))
        for module in modules
    )


def _warn_if_diverged(model: nn.Module, first: float, last: float, lr: float) -> None:
    """A network can also blow up to large, finite weights, or die on the way."""
    is_finite = all(parameter.isfinite().all() for parameter in model.parameters())
    if not (is_finite and last <= _BLOWN_UP * max(abs(first), 1)):
        warnings.warn(f"Training diverged at lr={lr:g}. Lower it.", checks.DivergedWarning, 3)


def epochs(n: int, size: int, seed: int) -> Iterator[Tensor]:
    """The rows (batch, example) that `train` visits in each epoch over n examples."""
    shuffler, size = generator(seed, "order"), min(size, n)
    while True:
        # Full batches only, as batch norm needs. Each epoch leaves out other examples.
        yield torch.randperm(n, generator=shuffler, device=CPU)[: n - n % size].reshape(-1, size)


class Batches:
    """Examples are reshuffled each epoch. An iterable of batches starts again when it ends."""

    def __init__(self, data: Any, model: nn.Module, size: int, seed: int) -> None:
        self._parts = probing.Parts(model)
        self._data: Any = probing.Batch(data.x, data.y) if isinstance(data, Split) else data
        self.labels = getattr(data, "y", None)  # All of them, if they are in memory.
        if probing.is_held(self._data):
            self._data = self._parts(self._data)
            self.labels = self._data.labels
        self._model, self._size, self._seed = model, size, seed
        self._stream = self._from(0)
        self.first: Any = None
        self._is_repeatable = True

    def __next__(self) -> Any:
        if self.first is not None:
            return next(self._stream)
        state, self.first = torch.get_rng_state(), next(self._stream)
        self._is_repeatable = torch.equal(state, torch.get_rng_state())
        return self.first

    @property
    def fingerprint(self) -> str | None:
        """After the first batch. None if the order comes from torch's global generator."""
        if not self._is_repeatable:
            return None
        whole = self._data if isinstance(self._data, probing.Batch) else self.labels
        return keys.of_tensors(probing.tensors_in([self.first, whole]))

    def go_to(self, taken: int) -> None:
        """After the first batch, go on as if this many had been taken."""
        if isinstance(self._data, probing.Batch | ImageStream):
            self._stream = self._from(taken)
        else:
            next(islice(self._stream, taken - 1, taken - 1), None)

    def _from(self, start: int) -> Iterator[Any]:
        data, size = self._data, self._size
        if isinstance(data, ImageStream):
            data = data.training_batches(size, self._seed, start)
        elif (dataset := probing.indexed(data)) is not None:
            shuffled = map(Tensor.tolist, chain.from_iterable(epochs(len(data), size, self._seed)))
            data = DataLoader(dataset, batch_sampler=shuffled, generator=generator(0))
        if not isinstance(data, probing.Batch):
            while True:
                own = probing.own_batches(data, size, self._parts)
                yield from (probing.placed(batch, self._model) for batch in own)
        if not (n := probing.count_examples(data)):
            raise ValueError("The training data holds no examples.")
        device, dtype = probing.placement(self._model)
        examples = probing.mapped(
            lambda t: t.to(device, dtype if t.is_floating_point() else None), data
        )
        order = (rows for epoch in epochs(n, size, self._seed) for rows in epoch.to(device))
        x, y = examples
        are_plain = isinstance(x, Tensor) and isinstance(y, Tensor)
        for rows in islice(order, start, None):
            if are_plain:  # Several times as fast, which a small network notices.
                yield x.index_select(0, rows), y.index_select(0, rows)
            else:
                yield probing.mapped(itemgetter(rows), examples)
