"""Inspect a model in memory, with one call."""

import json
import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import xarray as xr
from torch import nn

from analysis import checks, probing, results, tracking
from analysis import data as datasets
from analysis.data import Data
from analysis.inspection import examples
from analysis.inspection.directions import directions
from analysis.inspection.features import top_features
from analysis.inspection.feeding import Scale
from analysis.inspection.findings import findings
from analysis.inspection.health import health
from analysis.inspection.layers import layers
from analysis.inspection.loading import stated
from analysis.inspection.nonlinearity import nonlinearity
from analysis.inspection.preparing import all_for_testing, prepared
from analysis.inspection.readers import LAYOUTS
from analysis.inspection.scores import estimate, performance, shift
from analysis.inspection.subject import Subject
from analysis.models import normalisation, published
from analysis.tracking.readings import frozen_copy
from analysis.tracking.tracker import loaded

READINGS: dict[str, Callable[[Subject], xr.Dataset]] = {
    "performance": performance,
    "health": health,
    "directions": directions,
    "nonlinearity": nonlinearity,
    "layers": layers,
    "features": top_features,
}


def inspect(
    model: nn.Module,
    data: Any,
    *,
    train: Any = None,
    shifted: Any = None,
    checkpoints: str | os.PathLike[str] | Sequence[nn.Module] | None = None,
    label_map: Mapping[str, str] = {},
    input_scale: Scale | None = None,
    image_size: int | str = "auto",
    layout: str = "auto",
    n_test: int | None = None,
    n_points: int | None = None,
    seed: int = 0,
    **loading: Any,
) -> xr.DataTree:
    """What the notebook `inspect_model` finds, as a group for each reading and `findings`.

    `data` is a path, which is read with the `loading` options of `data.load` and fed as by the
    command. Or it is held-out examples as the model takes them, with some of its `train` examples
    to find shortcuts in; or what `data.load` returns, which has both. `shifted` is more of the same
    kind, and may lack labels. `checkpoints` is a folder of them, or the models in order.
    `reopen` draws the result. The model is neither trained nor changed.
    """
    started, is_path = time.monotonic(), isinstance(data, str | os.PathLike)
    own = published.described(model := probing.unwrap(model), with_inputs=is_path)
    if is_path:
        given = loading.get("tokens"), loading.get("text_length")
        loading |= published.reading_options(own, *given)
    elif loading and not isinstance(data, Data):
        raise TypeError(f"{min(loading)} is no argument, unless `data` is a path.")

    def read(source: Any, like: Data | None = None) -> Data:
        if isinstance(source, str | os.PathLike):
            return datasets.load(source, like=like, **loading)
        return source if isinstance(source, Data) else examples.as_data(source, model, like)

    known = whole = read(data)
    if train is not None:  # Then all of the data is held out.
        whole = replace(all_for_testing(known), train=all_for_testing(read(train, known)).test)
    options: dict[str, Any] = {
        "label_map": label_map,
        "input_scale": normalisation.parsed(input_scale or ("auto" if is_path else "raw")),
        "image_size": image_size if is_path or image_size != "auto" else None,
        "layout": checks.one_of("layout", layout, ["auto", *LAYOUTS]),
        "n_test": n_test,
        "n_points": n_points,
    }
    facts = stated(own, whole)
    if whole.name == examples.NAME:  # Their labels are the numbers of the outputs.
        facts["labels"] = [[name] for name in whole.classes]
    subject, alike = prepared(model, whole, **facts, seed=seed, **options)
    if whole.name == examples.NAME:
        subject = replace(subject, n_unread=examples.n_unread(data, known, model))
    wanted = {name: partial(reading, subject) for name, reading in READINGS.items()}
    new = None if shifted is None else alike(read(shifted, known))
    if new is not None and not (new.y == probing.UNSCORED).all():
        wanted["shift"] = partial(shift, subject, new)
    if checkpoints is not None:
        wanted["layers"] = partial(layers, subject, earliest(subject, checkpoints))
        wanted["estimate"] = partial(estimate, subject, members(subject, checkpoints), new)
    found, skipped = {}, {}
    for name, reading in wanted.items():
        try:
            found[name] = reading()
        except ValueError as error:
            if name == "performance":
                raise
            skipped[name] = str(error)
            warnings.warn(f"There is no reading of the {name}. {error}", stacklevel=2)
    tree = xr.DataTree.from_dict({"findings": findings(found), **found})
    parameters = {"model": type(model).__name__, "dataset": whole.name, "seed": seed} | options
    device = str(probing.placement(model)[0])
    tree.attrs = results.provenance(parameters, device, round(time.monotonic() - started, 1))
    tree.attrs |= {"notebook": "inspect_model", "skipped": json.dumps(skipped)}
    return tree


def members(subject: Subject, checkpoints: Any) -> list[nn.Module]:
    """Copies of the subject's model, with its hooks, and the weights of each checkpoint."""
    if isinstance(checkpoints, str | os.PathLike):
        return tracking.load_checkpoints(subject.model, checkpoints)
    copies = [frozen_copy(subject.model) for _ in checkpoints]
    for twin, own in zip(copies, checkpoints, strict=True):
        twin.load_state_dict(probing.unwrap(own).state_dict())
    return copies


def earliest(subject: Subject, checkpoints: Any) -> nn.Module | None:
    """The first checkpoint, which in a folder may lie before those that `members` takes."""
    if isinstance(checkpoints, str | os.PathLike):
        return loaded(subject.model, checkpoints, slice(1))[0]
    return members(subject, checkpoints[:1])[0] if checkpoints else None
