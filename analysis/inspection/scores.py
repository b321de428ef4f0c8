"""A trained model's score: on the test set, on a shifted set, and estimated without labels."""

from collections.abc import Sequence
from typing import Any

import torch
import xarray as xr
from scipy.stats import binomtest
from torch import Tensor, nn

from analysis import forecast, gradients, probing
from analysis.inspection.labels import OTHER
from analysis.inspection.subject import BATCH, Subject


def performance(s: Subject) -> xr.Dataset:
    """The `test_accuracy` or `test_r2`, that of the control, and the same by class.

    The model chooses among all its outputs. With outputs that stand for no class, the
    `matched_accuracy` is that of a choice among the others.
    """
    output, y, points = s.outputs[0], s.test.y, s.test_points
    if not output.isfinite().all():
        raise ValueError("The model's output is NaN or infinite. Check its weights and the inputs.")
    fresh = s.predict(s.networks["control"], s.test[: len(points)])
    found = _scored(s, "test", output, y)
    found[f"control_{s.score_name}"] = s.score(fresh, points.y)
    found["n_control"] = len(fresh)
    found.attrs = {"n_available": len(s.data.test) + s.n_unread, "notes": " ".join(s.notes)}
    if s.data.targets:
        pairs = {"target": y.reshape(len(y), -1), "prediction": output, "control": fresh}
        return found.assign({k: ("example", v[: len(fresh), 0].numpy()) for k, v in pairs.items()})
    n, width = len(s.data.classes), output.shape[1]
    if width > n:
        found["matched_accuracy"] = s.score(output[:, :n], y)
    confusion, by_chance = (
        (width * truth + z.argmax(1)).bincount(minlength=n * width).reshape(n, width)
        for z, truth in [(output, y), (fresh, points.y)]
    )
    rates = torch.stack([counts.diagonal() / counts.sum(1) for counts in (confusion, by_chance)])
    predicted = [*s.data.classes, OTHER][:width]
    return found.assign(
        class_accuracy=(("network", "label"), rates.numpy()),
        confusion=(("label", "predicted"), confusion.numpy()),
    ).assign_coords(network=[*s.networks], label=s.data.classes, predicted=predicted)


def _scored(s: Subject, name: str, output: Tensor, y: Tensor) -> xr.Dataset:
    """The score, and for an accuracy Clopper and Pearson's 95% interval from `low` to `high`."""
    score = s.score(output, y)
    found = xr.Dataset({f"{name}_{s.score_name}": score, "n_examples": len(y)})
    if s.data.targets:
        return found
    low, high = binomtest(round(score * len(y)), len(y)).proportion_ci()
    return found.assign(low=low, high=high)


def shift(s: Subject, shifted: Any) -> xr.Dataset:
    """The gradient `gap` between test and shifted examples, its `floor`, and the score there."""
    if (shifted.y == probing.UNSCORED).all():
        raise ValueError("The shifted examples have no labels, which a score and a gradient need.")
    n = min(s.size // 2, len(s.test_points) // 2, len(shifted))
    own, other = s.test_points, s.fed(shifted.sample(n, s.seed))
    task = "regression" if s.data.targets else "classes"

    def measure(model: nn.Module) -> xr.Dataset:
        found = gradients.gradient_bias(
            model, None, own[:n], other, control=own[n : 2 * n], batch_size=BATCH // 4, task=task
        )
        return found[["gap", "floor"]]

    scored = shifted.sample(s.n_test or len(shifted), s.seed)
    return s.both(measure).assign(_scored(s, "shifted", s.predict(s.model, scored), scored.y))


def estimate(s: Subject, members: Sequence[nn.Module], new: Any) -> xr.Dataset:
    """`forecast.estimate_accuracy` on the `new` examples, or else on one half of the test set."""
    if s.data.targets:
        raise ValueError("It needs classes, and this is a regression.")
    n = 4 * s.size
    labelled, new = (s.test[1::2], s.test[::2]) if new is None else (s.test, new.sample(n, s.seed))
    labelled, new = s.fed(labelled[:n]), s.fed(new[:n])
    return forecast.estimate_accuracy(members, labelled, new.x, batch_size=BATCH, seed=s.seed)
