"""The input directions that a trained model responds to, and whether the classes lie in them."""

from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import probing
from analysis.geometry.average import class_means
from analysis.inspection.subject import BATCH, Subject, small, spelt

_SHOWN, _TOP = 4, 10
_TEXTS = 2048  # Behind the class means, which need only the embedding.


def directions(s: Subject) -> xr.Dataset:
    """The top directions of G at test examples, and the `class_share` that lies in them.

    For texts they are directions of the embedding, summed over a text.
    """
    train = s.fed(s.data.train.sample(_TEXTS, s.seed)) if s.at else s.train_points
    inputs = torch.cat([_pooled(s, x, embedded(s, s.model, x)) for x in train.x.split(4 * BATCH)])
    y = train.y
    if s.data.targets:  # Five equal groups by the first target stand in for classes.
        y = y.reshape(len(y), -1)[:, 0].argsort().argsort() * 5 // len(y)
    first, second = class_means(inputs.flatten(1).double(), y)
    k = max(1, min(_TOP, inputs[0].numel() // 4, len(s.test_points) // 2))

    def measure(model: nn.Module) -> dict[str, Any]:
        rows = torch.cat([_slopes(s, model, x) for x in s.test_points.x.split(BATCH // 4)]).flatten(
            1
        )
        values, vectors = torch.linalg.eigh((rows @ rows.T).double())
        top = nn.functional.normalize(vectors.flip(1).T[: max(k, _SHOWN)].float() @ rows).double()
        inside = ((first @ top[:k].T) * (second @ top[:k].T)).sum() / (first * second).sum()
        shown = top[: min(_SHOWN, rows.shape[1])].float().unflatten(1, inputs.shape[1:])
        return {
            "class_share": inside.item() if (first * second).sum() > 0 else np.nan,
            "participation_ratio": (values.sum() ** 2 / values.square().sum()).item(),
            **_described(s, model, shown),
        }

    groups = "the means at low and high targets" if s.data.targets else "the classes' means"
    return s.both(measure).assign(chance=k / inputs[0].numel()).assign_attrs(k=k, groups=groups)


def embedded(s: Subject, model: nn.Module, x: Tensor) -> Tensor:
    return probing.layer_output(model, x, s.at).cpu() if s.at else x


def _pooled(s: Subject, x: Tensor, moved: Tensor) -> Tensor:
    if not s.at or moved.ndim != 3:
        return moved
    real = (x != s.data.padding)[..., None]
    return (moved * real).sum(1) / real.sum(1).clamp_min(1)


def _slopes(s: Subject, model: nn.Module, x: Tensor) -> Tensor:
    """Of the predicted class's lead over the mean, or of the first target."""
    with probing.borrowed(model, grad=True) as model:
        rest, parts = probing.at_layer(model, x, s.at)
        inputs = probing.placed(next(parts).inputs, model)
        moving = (inputs[probing.MOVED] if s.at else inputs).requires_grad_()
        output = probing.run(rest, inputs)
        lead = output[:, 0] if s.data.targets else output.amax(1) - output.mean(1)
        return _pooled(s, x, torch.autograd.grad(lead.sum(), moving)[0].float().cpu())


def _described(s: Subject, model: nn.Module, top: Tensor) -> dict[str, Any]:
    if s.is_of_images:
        pictures = small(top, 112).movedim(1, -1).numpy()
        return {"picture": (("direction", "row", "column", "channel"), pictures)}
    if not s.data.vocabulary:
        names = s.data.columns or []
        names = names if len(names) == top[0].numel() else [*map(str, range(top[0].numel()))]
        return {
            "weight": xr.DataArray(top.flatten(1).numpy(), {"input": names}, ("direction", "input"))
        }
    used = s.data.train.x[:2000].unique()
    used = used[used != s.data.padding]
    along = top @ model.get_parameter(f"{s.at}.weight").detach().float().cpu()[used].T
    ends = [used[(sign * along).topk(min(5, len(used))).indices].tolist() for sign in (1, -1)]
    words = [[", ".join(spelt([s.data.vocabulary[t]]) for t in row) for row in end] for end in ends]
    return {"words": (("end", "direction"), np.array(words))}
