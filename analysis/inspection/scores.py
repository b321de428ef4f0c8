"""A trained model's score: on the test set, on a shifted set, and estimated without labels."""

from collections.abc import Sequence
from typing import Any

import torch
import xarray as xr
from torch import Tensor, nn

from analysis import forecast, gradients, probing, training
from analysis.inspection.subject import BATCH, Subject


def performance(s: Subject) -> xr.Dataset:
    """The `test_accuracy` or `test_r2`, that of the control, and the same by class."""
    output, y, points = s.outputs[0], s.test.y, s.test_points
    if not output.isfinite().all():
        raise ValueError("The model's output is NaN or infinite. Check its weights and the inputs.")
    fresh = training.predict(s.networks["control"], points, batch_size=BATCH).cpu()
    task = probing.Task("regression" if s.data.targets else "classes")

    def score(output: Tensor, y: Tensor) -> float:
        return task.scores(task.tally(output, task.targets(output, y, None), 1))[s.score_name]

    found = xr.Dataset({f"test_{s.score_name}": score(output, y), "n_examples": len(y)})
    found[f"control_{s.score_name}"] = score(fresh, points.y)
    found["n_control"] = len(fresh)
    found.attrs = {"n_available": len(s.data.test), "notes": " ".join(s.notes)}
    if s.data.targets:
        pairs = {"target": y.reshape(len(y), -1), "prediction": output, "control": fresh}
        return found.assign({k: ("example", v[: len(fresh), 0].numpy()) for k, v in pairs.items()})
    n = len(s.data.classes)
    confusion, by_chance = (
        (n * truth + z.argmax(1)).bincount(minlength=n * n).reshape(n, n)
        for z, truth in [(output, y), (fresh, points.y)]
    )
    rates = torch.stack([counts.diagonal() / counts.sum(1) for counts in (confusion, by_chance)])
    return found.assign(
        class_accuracy=(("network", "label"), rates.numpy()),
        confusion=(("label", "predicted"), confusion.numpy()),
    ).assign_coords(network=[*s.networks], label=s.data.classes, predicted=s.data.classes)


def shift(s: Subject, shifted: Any) -> xr.Dataset:
    """The gradient `gap` between test and shifted examples, its `floor`, and the score there."""
    n = min(s.size // 2, len(s.test_points) // 2, len(shifted))
    own, other = s.test_points, s.fed(shifted.sample(n, s.seed))
    task = "regression" if s.data.targets else "classes"

    def measure(model: nn.Module) -> xr.Dataset:
        found = gradients.gradient_bias(
            model, None, own[:n], other, control=own[n : 2 * n], batch_size=BATCH // 4, task=task
        )
        return found[["gap", "floor"]]

    scores = s.scores(s.model, s.fed(shifted.sample(4 * s.size, s.seed)))
    return s.both(measure).assign({f"shifted_{s.score_name}": scores[s.score_name]})


def estimate(s: Subject, members: Sequence[nn.Module], new: Any) -> xr.Dataset:
    """`forecast.estimate_accuracy` on the `new` examples, or else on one half of the test set."""
    if s.data.targets:
        raise ValueError("It needs classes, and this is a regression.")
    n = 4 * s.size
    labelled, new = (s.test[1::2], s.test[::2]) if new is None else (s.test, new.sample(n, s.seed))
    labelled, new = s.fed(labelled[:n]), s.fed(new[:n])
    return forecast.estimate_accuracy(members, labelled, new.x, batch_size=BATCH, seed=s.seed)
