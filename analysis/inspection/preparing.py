"""Settle how a trained model is fed, and what its outputs mean for this data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing
from analysis.data import Data, Split, images
from analysis.data.streams import ImageStream
from analysis.inspection.labels import Matching, match
from analysis.inspection.subject import Subject
from analysis.models import scaling
from analysis.models.adapting import Feed, Logits
from analysis.models.scaling import RAW, Normalisation, Rescale
from analysis.tracking.copying import frozen_copy


def prepared(
    model: nn.Module,
    data: Data,
    *,
    labels: Sequence[Sequence[str]] = (),
    label_map: Mapping[str, str] = {},
    prepare: Callable[[Any], Tensor] | None = None,
    input_scale: Any = "auto",
    **sizes: Any,
) -> tuple[Subject, Callable[[Data], Any]]:
    """The subject, and a function that gives other data's test split with the same class numbers.

    `prepare` is the model's own preprocessing of an image, which leaves no scale to choose.
    """
    if data.train.y.ndim > 1 and not data.targets:
        raise ValueError(f"{data.name} has several labels. Name one.")
    if prepare and len(data.shape) != 3:
        raise ValueError(
            f"The model takes images, and {data.name} has none. Give a folder of them."
        )
    model = frozen_copy(probing.unwrap(model)).requires_grad_().eval()
    if data.vocabulary:
        vars(model)["padding_token"] = data.padding
        if "attention_mask" in probing.calling.arguments(model):
            model.register_forward_pre_hook(Feed(padding=data.padding), with_kwargs=True)
    feed = (lambda split: split.x) if prepare is None else _through(prepare)
    x = feed(data.train[[0, -1]])
    matching = _interpret(model, x, data, labels, label_map)
    notes = [matching.note] if matching and matching.note else []
    notes += [f"Its own preprocessing gives it images of {tuple(x.shape[1:])}."] * bool(prepare)

    def alike(other: Data, part: str = "test") -> Any:
        if (other.columns, other.targets, other.vocabulary) != (
            data.columns,
            data.targets,
            data.vocabulary,
        ):
            raise ValueError(f"{other.name} must have the columns of {data.name}. Save both alike.")
        if not (prepare or data.vocabulary) and other.shape != data.shape:
            raise ValueError(
                f"{other.name} has examples of {other.shape}, not {data.shape}. Save both alike."
            )
        if strangers := {*other.classes} - {*data.classes}:
            raise ValueError(
                f"{other.name} has the class {min(strangers)!r}, and {data.name} has not."
            )
        return _renumbered(getattr(other, part), other.classes, matching)

    own = replace(
        data,
        train=alike(data, "train"),
        test=alike(data),
        classes=matching.names if matching else [],
    )
    subject = Subject(model, own, feed, notes=notes, **sizes)
    is_settled = data.vocabulary or (prepare and input_scale == "auto")
    if prepare and not is_settled:
        raise ValueError("This model brings its own preprocessing. Set input_scale to auto.")
    return subject if is_settled else _scaled(subject, input_scale), alike


def _through(prepare: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    def feed(split: Any) -> Tensor:
        from torchvision.transforms.functional import to_pil_image  # Slow to import.

        if isinstance(split, ImageStream):
            found = (images.opened(path, split.deep or (0, 65535)) for path in split.paths)
        else:
            found = (to_pil_image((255 * x).round().byte()) for x in split.x)
        return torch.stack([prepare(image.convert("RGB")) for image in found])

    return feed


def _interpret(
    model: nn.Module, x: Tensor, data: Data, labels: Any, label_map: Mapping[str, str]
) -> Matching | None:
    """Hook the model so that it gives (example, class) logits, or the targets."""
    with probing.borrowed(model):
        try:
            output = probing.run(model, x)
        except (RuntimeError, TypeError, IndexError) as error:
            raise ValueError(
                f"The model fails on the examples of {data.name}, of shape {tuple(x.shape[1:])}: "
                f"{error} Give data like that which it was trained on."
            ) from error
        if output.ndim > 2 or (data.targets and output[0].numel() != data.outputs):
            raise ValueError(
                f"The model gives {tuple(output.shape[1:])} for an example, and {data.name} needs "
                f"{data.outputs} numbers. Check `labels` and `task`."
            )
        task = None if data.targets else probing.infer_task(model, x, output, None)
    if task is None:
        model.register_forward_hook(Logits((data.outputs,)))
        return None
    matching = match(data.classes, labels, task.logits(output).shape[1], label_map, task)
    model.register_forward_hook(matching)
    return matching


def _renumbered(split: Any, classes: list[str], matching: Matching | None) -> Any:
    if matching is None:
        return split
    y = split.y.new_tensor([matching.numbers.get(name, -1) for name in classes])[split.y]
    split = replace(split, y=y)
    return split if (y >= 0).all() else split[(y >= 0).nonzero()[:, 0].tolist()]


def _scaled(subject: Subject, choice: Any) -> Subject:
    """With `auto`, the scale on which the model does best on training examples."""
    data, points = subject.data, subject.train_points
    whole = data.train if isinstance(data.train, Split) else points
    options: dict[str, Normalisation] = {"raw": RAW, "standardised": scaling.of_values(whole.x)}
    if subject.is_of_images and (stated := scaling.stated_normalisation(subject.model)):
        is_grey = len(stated[0]) != data.shape[0]
        options["normalised as its library states"] = (
            tuple((sum(v) / len(v),) for v in stated) if is_grey else stated  # type: ignore[assignment]
        )
    if not isinstance(choice, str):
        half = len(choice) // 2
        if half not in (1, data.shape[0]):
            raise ValueError(f"input_scale has {half} means. Give one, or {data.shape[0]}.")
        options = {"normalised as given": (tuple(choice[:half]), tuple(choice[half:]))}
    elif choice != "auto":
        options = {choice: options[choice]}
    targets = [RAW, scaling.of_values(data.train.y)] if data.targets else [RAW]

    def loss(pair: tuple[str, Normalisation]) -> float:
        with subject.model.register_forward_hook(Rescale(pair[1], RAW).of_output):
            fed = points.transformed(Rescale(RAW, options[pair[0]]))
            found = subject.scores(subject.model, fed)
        # By score, and between scores that are alike, by loss.
        value = found["loss"] if data.targets else 0.01 * min(found["loss"], 3) - found["accuracy"]
        return value if value == value else torch.inf

    name, outputs = min(((name, own) for name in options for own in targets), key=loss)
    notes = [*subject.notes, f"The inputs are fed {name}."]
    if choice == "auto":
        notes[-1] = f"The inputs are fed {name}, on which it does best of: {', '.join(options)}."
    if outputs != RAW:
        subject.model.register_forward_hook(Rescale(outputs, RAW).of_output)
        notes.append("Its outputs are read as standardised targets.")
    rescale = Rescale(RAW, options[name])
    return replace(subject, feed=lambda split: rescale(subject.feed(split)), notes=notes)
