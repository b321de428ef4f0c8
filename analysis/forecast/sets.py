"""A set of examples as classifiers see it, and how two such sets differ."""

from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from analysis import neighbours, probing
from analysis.partition.decisions import classifier
from analysis.progress import progress
from analysis.runtime import CPU, generator, to_float64

_WIDTH = 251  # Columns kept of each view. A prime, so that folding follows no image's rows.
_MOST_EXAMPLES = 4000
_DRAWS = 200


class Seen(NamedTuple):
    logits: Tensor  # Centred, as (model, example, class), in float32 on the CPU.
    views: dict[str, Tensor]  # What the sets are compared by, each as (example, column).
    opinion: Tensor | None = None  # Another classifier's scores, as (example, class).

    def rows(self, chosen: Tensor) -> "Seen":
        if chosen.all():
            return self
        views = {name: view[chosen] for name, view in self.views.items()}
        opinion = None if self.opinion is None else self.opinion[chosen]
        return Seen(self.logits[:, chosen], views, opinion)

    def with_opinion(self, opinion: Tensor) -> "Seen":
        agrees = opinion.argmax(1) == self.logits[0].argmax(1)
        views = self.views | {"agreement with a second opinion": agrees[:, None].float()}
        return Seen(self.logits, views, opinion)


def read(
    members: list[nn.Module], data: Any, size: int, task: Any, name: str, seed: int
) -> tuple[Seen, Tensor, list[Any], list[probing.Task]]:
    """In a random order, which is returned too and does not depend on that in which they came.

    The data is read once, since a loader may shuffle.
    """
    rows, keys, views, labels = probing.Rows(probing.known_size(data)), [], [], []
    with ExitStack() as stack:
        members = [stack.enter_context(probing.borrowed(model)) for model in members]
        for x, y in progress(probing.batches(data, size, members[0]), name):
            if not isinstance(task, list):
                task = [classifier(m, x, probing.placed(y, m), task) for m in members]
            first, origin = probing.traced(members[0], x)
            outputs = [first, *(probing.run(model, x) for model in members[1:])]
            scores = [t.logits(output).cpu() for output, t in zip(outputs, task, strict=True)]
            if len(sizes := sorted({s.shape[1] for s in scores})) > 1:
                raise ValueError(f"The models have {sizes} classes. Give models of one task.")
            logits = to_float64(torch.stack(scores))
            if not (logits := logits - logits.mean(2, keepdim=True)).isfinite().all():
                raise ValueError(
                    f"An output on the {name} data is NaN or infinite. Check inputs and models."
                )
            rows.append(logits.float().transpose(0, 1))
            keys += logits[0, :, 0].tolist()
            views.append(_views(members[0], x, origin.received, logits))
            labels.append(y)
    if len(keys) < 2:
        raise ValueError(f"The {name} data has one example. Give some hundreds.")
    shuffled = torch.randperm(len(keys), generator=generator(seed, "shuffling"), device=CPU)
    order = logits.new_tensor(keys).argsort()[shuffled]
    whole = rows.joined.transpose(0, 1)
    for own in whole:  # One model at a time, so that there is no second copy of them all.
        own.copy_(own[order])
    joined = {name: torch.cat([part[name] for part in views])[order] for name in views[0]}
    return Seen(whole, joined), order, labels, task


def _views(
    model: nn.Module, inputs: Any, features: Tensor | None, logits: Tensor
) -> dict[str, Tensor]:
    """The inputs, the model's last features, and all models' `logits`.

    The outputs alone would not do: they can look as before on inputs of quite another kind.
    """
    real = probing.real_positions(model, inputs)
    found = {"inputs": torch.cat([_columns(x, real) for x in probing.tensors_in(inputs)], dim=1)}
    if features is not None and features.shape[:-1] == logits.shape[1:2]:
        found["features"] = _folded(features)
    votes, confidence = logits.argmax(2), logits.softmax(2).amax(2).mean(0)
    agreement = (votes == votes.mode(0).values).double().mean(0)
    found["outputs"] = _folded(logits.mean(0))
    found["confidence"] = torch.stack([agreement, confidence], dim=1)
    return {name: view.float().cpu().nan_to_num(0, 0, 0) for name, view in found.items()}


def differing(first: Seen, weights: Tensor, second: Seen, source: torch.Generator) -> list[str]:
    """The views in which the weighted `first` and the `second` differ more than by chance.

    It compares the mean and the spread of each column. Neither the largest difference nor their
    sum of squares may be beyond those between samples of both sets together.
    """
    rows = weights.nonzero()[:_MOST_EXAMPLES, 0]
    others = {name: view[:_MOST_EXAMPLES] for name, view in second.views.items()}
    weights = (weights[rows] / weights[rows].sum()).float()
    m, n = round(1 / weights.square().sum().item()), len(others["inputs"])
    pooled = torch.cat([m * weights, weights.new_ones(n)]) / (m + n)

    def resampled(size: int) -> Tensor:
        drawn = pooled.multinomial(size, replacement=True, generator=source)
        return drawn.bincount(minlength=len(pooled)) / size

    observed = torch.cat([weights, weights.new_full((n,), -1 / n)])
    contrasts = torch.stack([observed, *(resampled(m) - resampled(n) for _ in range(_DRAWS))])

    def differs(name: str) -> bool:
        z = _standardised(torch.cat([first.views[name][rows], others[name]]), pooled)
        differences = contrasts @ torch.cat([z, _standardised(z.abs(), pooled)], dim=1)
        sizes = torch.stack([differences.abs().amax(1), differences.norm(dim=1)])
        return bool((sizes[:, 0] > sizes[:, 1:].amax(1)).any())

    return [*filter(differs, first.views)]


def apart(first: Seen, second: Seen) -> float:
    """From 0 to 1, how well a classifier tells the sets apart by their inputs or features.

    It is twice the area under the ROC curve, less one.
    """
    n, found = min(first.logits.shape[1], second.logits.shape[1], _MOST_EXAMPLES // 2), [0.0]
    sides = torch.tensor([-1.0, 1.0], device=CPU).repeat(n)[:, None]
    for view in first.views.keys() & {"inputs", "features"}:
        rows = torch.stack([first.views[view][:n], second.views[view][:n]], dim=1).flatten(0, 1)
        design = neighbours.similarities(neighbours.standardised(rows))
        scores = neighbours.left_out(design, sides, penalty=0.1)[0]
        found.append((scores[1::2] - scores[::2].T).sign().mean().item())
    return max(found)


def _standardised(columns: Tensor, weights: Tensor) -> Tensor:
    centred = columns - columns[0]  # A constant column becomes exactly 0.
    centred = centred - weights @ centred
    return centred / (weights @ centred.square()).sqrt().clamp_min(1e-20)


def _columns(part: Tensor, real: Tensor | None) -> Tensor:
    """Numbers as they are, and of tokens how often each occurs."""
    is_real = torch.ones_like(part, dtype=torch.bool)
    if real is not None and real.shape == part.shape[:2]:
        is_real = real.to(part.device).reshape(*real.shape, *[1] * (part.ndim - 2)).expand_as(part)
    if part.is_floating_point():
        return _folded(part.where(is_real, 0))
    tokens, counts = (x.reshape(len(part), -1) for x in (part.long() % _WIDTH, is_real.float()))
    return counts.new_zeros(len(part), _WIDTH).scatter_add(1, tokens, counts)


def _folded(values: Tensor) -> Tensor:
    rows = values.reshape(len(values), -1)
    return pad(rows, (0, -rows.shape[1] % _WIDTH)).unflatten(1, (-1, _WIDTH)).sum(1)
