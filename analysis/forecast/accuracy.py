"""The accuracy of classifiers on inputs that have no labels. The method is ours."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import xarray as xr
from torch import Tensor, nn
from torch.nn.functional import one_hot, pad

from analysis import probing
from analysis.partition.decisions import classifier
from analysis.progress import progress
from analysis.runtime import CPU, generator, to_float64

# Set on noise, translation, contrast, blur, rotation, occlusion and brightness.
_UNSEEN = 2 / 3  # The error beyond sampling is this share of the estimated loss, and a point.
_WIDEST = 0.06  # Half of the widest interval that is trusted.

# Of the two-sample test.
_WIDTH = 251  # Columns kept of each view. A prime, so that folding follows no image's rows.
_MOST_EXAMPLES = 4000
_DRAWS = 200


class _Seen(NamedTuple):
    logits: Tensor  # Centred, as (model, example, class), in float64 on the CPU.
    views: dict[str, Tensor]  # What the two-sample test compares, each as (example, column).

    def rows(self, chosen: Tensor) -> "_Seen":
        return _Seen(self.logits[:, chosen], {n: view[chosen] for n, view in self.views.items()})


def estimate_accuracy(
    models: Iterable[nn.Module],
    labelled: Any,
    unlabelled: Any,
    *,
    batch_size: int = 256,
    task: str | probing.Task | None = None,
    seed: int = 0,
) -> xr.Dataset:
    """The models' mean `accuracy` on new inputs, from `low` to `high`, and whether it is `trusted`.

    `models` are two or more classifiers: an ensemble, or checkpoints of one run. `labelled` is
    held-out (x, y) like their training data. It is trusted only if a two-sample test finds the
    new inputs like the labelled ones, but for the classes' shares, and it is then the labelled
    accuracy at those shares. The attribute `reason` says why it is trusted or not. No test can
    see a change in what the labels mean while the inputs stay as they were.

    Under any other shift it is a rough guide. If the outputs have changed, the models tend to fall
    for the same few classes, so they agree and are wrong. Each is therefore compared with the
    others' votes after those are balanced to the usual class shares. The estimate is then the
    `labelled_accuracy` times the share of that agreement which is `kept`.
    """
    if isinstance(models, nn.Module) and not isinstance(models, nn.ModuleList):
        models = [models]
    members = list(models.values() if isinstance(models, Mapping) else models)
    if len(members) < 2:
        raise ValueError(
            f"It takes two or more models, not {len(members)}. Give an ensemble, or checkpoints "
            "of one run."
        )
    source = generator(seed, "shares")
    known, labels, tasks = _read(members, labelled, batch_size, task, "labelled")
    new = _read(members, unlabelled, batch_size, tasks, "unlabelled")[0]
    y, n_new = _classes(labels, known.logits.shape[2]), new.logits.shape[1]
    right = (known.logits.argmax(2) == y).double().mean(0)
    labelled_accuracy, guessing = right.mean().item(), y.bincount().max().item() / len(y)
    is_guessing = labelled_accuracy < guessing + 2 * math.sqrt(guessing * (1 - guessing) / len(y))

    weights, residuals, unknown = torch.full_like(right, 1 / len(y)), right - right.mean(), 0.0
    lacks_classes = len(y.unique()) < known.logits.shape[2]
    # Where some classes have just one labelled example, others have none by chance alone.
    is_sparse = lacks_classes and 1 in y.bincount()
    if not is_sparse or _differing(known, weights, new, source):
        # Nothing tells how often such a class is right, so its examples are set aside.
        stay, new_stay = (torch.isin(seen.logits.mean(0).argmax(1), y) for seen in (known, new))
        unknown = max((stay.double().mean() - new_stay.double().mean()).item(), 0)
        if min(int(stay.sum()), int(new_stay.sum())) > 1:
            known, new, y = known.rows(stay), new.rows(new_stay), y[stay]
            right = right[stay] * labelled_accuracy / right[stay].mean().clamp_min(1e-9)
        weights, residuals = _reweighting(known.logits, y, right, new.logits)
    differing = _differing(known, weights, new, source)

    usual = _vote_shares(known.logits)
    before, after = (_balanced_agreement(seen.logits, usual) for seen in (known, new))
    kept, n = (after.mean() / before.mean().clamp_min(1e-9)).item(), len(after)
    if is_explained := not {"outputs", "confidence"} & {*differing}:
        accuracy = min((weights @ right).item(), 1)
        noise = (weights.square() + weights / n) @ residuals.square()
        fewest = min(n, 1 / weights.square().sum().item())
    else:
        accuracy, ratio = min(labelled_accuracy * kept, 1), labelled_accuracy / before.mean()
        noise = (right - before * ratio).var() * kept**2 / len(y) + after.var() * ratio**2 / n
        noise, fewest = noise.nan_to_num(1), min(n, len(y))
    unseen = 0.01 + _UNSEEN * abs(labelled_accuracy - accuracy) if differing else 0.0
    sampling = 1.96 * math.sqrt(noise + 2 / fewest**2)  # Not 0 if all are right.

    never_differ = all((z.argmax(2) == z[0].argmax(1)).all() for z in (known.logits, new.logits))
    cause = ", perhaps only through a class without labels" if lacks_classes else ""
    doubts = {
        f"The new examples differ from the labelled ones in their {', '.join(differing)}{cause}. "
        "Under a shift, small or large, the true accuracy can lie far outside the interval. Label "
        "some of them.": differing,
        "The models never differ, so their agreement tells nothing. Give other seeds or steps.": (
            never_differ and not is_explained
        ),
        f"{unknown:.0%} of the new inputs go to classes that have no labelled example. Label "
        "some of each class.": unknown > 0.01,
        "The models hardly beat guessing on the labelled examples. Train them further.": (
            is_guessing
        ),
        f"With {len(y):,} labelled and {n:,} new examples, chance alone moves it by "
        f"{sampling:.0%}. Give more of both, and of each class.": sampling > _WIDEST,
    }
    found = [doubt for doubt, applies in doubts.items() if applies]
    alike = "A test finds the new inputs like the labelled ones, but for the classes' shares."
    return xr.Dataset(
        {
            "accuracy": accuracy,
            "low": (1 - unknown) * max(accuracy - sampling - unseen, 0.0),
            "high": 1 - (1 - unknown) * max(1 - accuracy - sampling - unseen, 0.0),
            "trusted": not found,
            "labelled_accuracy": labelled_accuracy,
            "kept": kept,
        },
        attrs={"reason": " ".join(found) or alike, "n_models": len(members), "n_examples": n_new},
    )


def _balanced_agreement(logits: Tensor, usual: Tensor) -> Tensor:
    """For each example, how often one model's vote is another's balanced vote."""
    votes = logits.argmax(2)
    balanced = torch.stack([balanced_votes(own, usual) for own in logits])
    counts = one_hot(balanced, len(usual)).sum(0)
    others = counts.gather(1, votes.T).T - (votes == balanced).long()
    return others.double().mean(0) / (len(votes) - 1)


def _read(
    members: list[nn.Module], data: Any, size: int, task: Any, name: str
) -> tuple[_Seen, list[Any], list[probing.Task]]:
    """The data is read once, since a loader may shuffle."""
    parts, views, labels = [], [], []
    with ExitStack() as stack:
        members = [stack.enter_context(probing.borrowed(model)) for model in members]
        for x, y in progress(probing.batches(data, size, members[0]), name):
            if not isinstance(task, list):
                task = [classifier(m, x, probing.placed(y, m), task) for m in members]
            scores = [t.logits(probing.run(m, x)).cpu() for m, t in zip(members, task, strict=True)]
            if len(sizes := sorted({s.shape[1] for s in scores})) > 1:
                raise ValueError(f"The models have {sizes} classes. Give models of one task.")
            logits = to_float64(torch.stack(scores))
            parts.append(logits - logits.mean(2, keepdim=True))
            views.append(_views(members[0], x, parts[-1]))
            labels.append(y)
    logits = torch.cat(parts, dim=1)
    if not logits.isfinite().all():
        raise ValueError(
            f"An output on the {name} data is NaN or infinite. Check inputs and models."
        )
    if logits.shape[1] < 2:
        raise ValueError(f"The {name} data has one example. Give some hundreds.")
    joined = {name: torch.cat([part[name] for part in views]) for name in views[0]}
    return _Seen(logits, joined), labels, task


def _classes(labels: list[Any], n_classes: int) -> Tensor:
    if not all(isinstance(part, Tensor) for part in labels):
        raise ValueError("`labelled` has no labels. Give held-out (x, y), and then the new inputs.")
    y = torch.cat([part.cpu().reshape(len(part), -1) for part in labels])
    y = y[:, 0].long() if y.shape[1] == 1 else y.argmax(1)
    if y.min() < 0 or y.max() >= n_classes:
        raise ValueError(
            f"The labels run from {y.min()} to {y.max()}, and the models have {n_classes} classes. "
            "Number them from 0, and leave out examples that have none."
        )
    if y.min() == y.max():
        raise ValueError(f"Every labelled example is of class {y[0]}. Label some of each class.")
    return y


def _views(model: nn.Module, inputs: Any, logits: Tensor) -> dict[str, Tensor]:
    """The inputs, the model's last features, and all models' `logits`.

    The outputs alone would not do: they can look as before on inputs of quite another kind.
    """
    real = probing.real_positions(model, inputs)
    found = {"inputs": torch.cat([_columns(x, real) for x in probing.tensors_in(inputs)], dim=1)}
    features = probing.traced(model, inputs)[1].received
    if features is not None and features.shape[:-1] == logits.shape[1:2]:
        found["features"] = _folded(features)
    votes, confidence = logits.argmax(2), logits.softmax(2).amax(2).mean(0)
    agreement = (votes == votes.mode(0).values).double().mean(0)
    found["outputs"] = _folded(logits.mean(0))
    found["confidence"] = torch.stack([agreement, confidence], dim=1)
    return {name: view.float().cpu().nan_to_num(0, 0, 0) for name, view in found.items()}


def _differing(first: _Seen, weights: Tensor, second: _Seen, source: torch.Generator) -> list[str]:
    """The views in which the weighted `first` and the `second` differ more than by chance.

    It compares the mean and the spread of each column. Neither the largest difference nor their
    sum of squares may be beyond those between samples of both sets together.
    """
    rows = weights.nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=source, device=CPU)[:_MOST_EXAMPLES]]
    others = torch.randperm(second.logits.shape[1], generator=source, device=CPU)[:_MOST_EXAMPLES]
    weights = (weights[rows] / weights[rows].sum()).float()
    m, n = round(1 / weights.square().sum().item()), len(others)
    pooled = torch.cat([m * weights, weights.new_ones(n)]) / (m + n)

    def resampled(size: int) -> Tensor:
        drawn = pooled.multinomial(size, replacement=True, generator=source)
        return drawn.bincount(minlength=len(pooled)) / size

    observed = torch.cat([weights, weights.new_full((n,), -1 / n)])
    contrasts = torch.stack([observed, *(resampled(m) - resampled(n) for _ in range(_DRAWS))])

    def differs(name: str) -> bool:
        z = _standardised(torch.cat([first.views[name][rows], second.views[name][others]]), pooled)
        differences = contrasts @ torch.cat([z, _standardised(z.abs(), pooled)], dim=1)
        sizes = torch.stack([differences.abs().amax(1), differences.norm(dim=1)])
        return bool((sizes[:, 0] > sizes[:, 1:].amax(1)).any())

    return [*filter(differs, first.views)]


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


def _vote_shares(logits: Tensor) -> Tensor:
    votes = logits.argmax(-1).flatten()
    return votes.bincount(minlength=logits.shape[-1]).double() / len(votes)


def balanced_votes(logits: Tensor, shares: Tensor) -> Tensor:
    """Each example's class, once a bias for each class gives the votes these shares.

    That is the assignment with the highest sum of logits, by Sinkhorn's iteration as it cools.
    """
    scores = logits - logits.mean(0)
    scores = scores / scores.std().clamp_min(1e-300)
    for temperature in [0.3] * 15 + [0.1] * 15 + [0.03] * 15:
        found = (scores / temperature).softmax(1).mean(0)
        scores += temperature * ((shares + 1e-9) / (found + 1e-9)).log()
    return scores.argmax(1)


def _reweighting(known: Tensor, y: Tensor, right: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Weights for the labelled examples that give their classes the shares of the new inputs.

    The shares come from the confusion matrix (Lipton et al. 2018). The accuracy at those shares
    is linear in the votes, and the second result is each example's residual under that line. Its
    spread gives the sampling error, with that of the shares.
    """
    from scipy.optimize import nnls

    members = one_hot(y.unique(return_inverse=True)[1]).double()
    members /= members.sum(0)
    votes = one_hot(known.argmax(2), known.shape[2]).sum(0).double() / len(known)
    confusion = members.T @ votes
    weights = members @ torch.from_numpy(nnls(confusion.T.numpy(), _vote_shares(new).numpy())[0])
    weights = weights / weights.sum() if weights.any() else weights + 1 / len(y)
    centred = right - weights @ right
    return weights, centred - votes @ (confusion.pinverse() @ (members.T @ centred))
