"""Three checks for defects: a dead layer, a shortcut in a corner, inputs on the wrong scale."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor, nn

from analysis import probing, training
from analysis.guidance.taps import Taps
from analysis.inspection.subject import BATCH, Subject
from analysis.models.normalisation import standardising
from analysis.partition import nonlinearities

CORNERS = {"top left": (0, 0), "top right": (0, 1), "bottom left": (1, 0), "bottom right": (1, 1)}


def health(s: Subject) -> xr.Dataset:
    """dead_share(layer); for images follows_corner(corner); for numbers the score on each scale."""
    found = s.both(lambda model: {"dead_share": _dead_shares(s, model)})
    if s.is_of_images and not s.data.targets:
        found = found.assign(follows_corner=_following(s))
    if not s.data.vocabulary:
        found = found.assign(_on_other_scales(s))
    return found.assign_attrs(n_examples=len(s.train_points), n_classes=len(s.data.classes))


def _dead_shares(s: Subject, model: nn.Module) -> xr.DataArray:
    """Of a nonlinearity's inputs, those never above its bend; 1 for a layer of fixed output."""
    shares: dict[str, float] = {}
    highest: dict[str, Tensor] = {}
    taps = Taps(model, None)

    def see(found: nonlinearities.Nonlinearity) -> None:
        if found.bends and found.call.function != "abs":
            top = (found.input - found.bends[0]).amax(0)
            highest[found.label] = top.maximum(highest.get(found.label, top))
            shares[found.label] = (highest[found.label] <= 0).float().mean().item()

    def is_fixed(label: str, output: Tensor) -> None:
        if len(output) == len(x):
            shares[label] = min(shares.get(label, 1), float((output == output[:1]).all()))

    with probing.borrowed(model) as model:
        for x in s.train_points.x.tensor_split(-(-len(s.train_points) // BATCH)):
            with (
                nonlinearities.watching(model, see),
                probing.watching_layers(model, taps.modules, is_fixed),
            ):
                probing.run(model, x)
    return xr.DataArray([*shares.values()], {"layer": [*shares]})


def _following(s: Subject) -> xr.DataArray:
    """How much more often the model names another image's class, once it has that one's corner."""
    x, y = s.train_points.x, s.train_points.y
    donors = y.argsort(stable=True)
    donors = donors.roll(len(y) // 2)[donors.argsort()]
    differs = y[donors] != y

    def following(images: Tensor) -> float:
        predicted = training.predict(s.model, images, batch_size=BATCH).argmax(1).cpu()
        return (predicted == y[donors])[differs].float().mean().item()

    def swapped(corner: tuple[int, int]) -> Tensor:
        sides = (math.ceil(size / 4) for size in x.shape[2:])
        rows, columns = (
            slice(-n, None) if far else slice(n) for n, far in zip(sides, corner, strict=True)
        )
        mixed = x.clone()
        mixed[..., rows, columns] = x[donors][..., rows, columns]
        return mixed

    gains = np.array([following(swapped(corner)) for corner in CORNERS.values()]) - following(x)
    return xr.DataArray(gains, {"corner": [*CORNERS]})


def _on_other_scales(s: Subject) -> dict[str, Any]:
    points = s.train_points
    low, high = points.x.min(), points.x.max()
    changes: dict[str, Callable[[Tensor], Tensor]] = {
        "as fed": lambda x: x,
        "times 255": lambda x: x * 255,
        "over 255": lambda x: x / 255,
        "standardised": standardising(points.x).apply,
        "from 0 to 1": lambda x: (x - low) / (high - low),
        "from −1 to 1": lambda x: 2 * (x - low) / (high - low) - 1,
    }
    if not s.is_of_images:
        changes["as in the file"] = lambda x: s.data.train.sample(len(x), s.seed).x
    found = [s.scores(s.model, points.transformed(change)) for change in changes.values()]
    return {
        f"train_{name}": xr.DataArray([own[name] for own in found], {"scale": [*changes]})
        for name in (s.score_name, "loss")
    }
