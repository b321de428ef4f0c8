"""The trained model, the way in which it is fed, and its readings."""

from typing import Any

import xarray as xr

from analysis import inspection
from analysis.inspection.subject import Subject
from analysis.notebook import Replication, Setting, kinds, require
from analysis.notebook.experiments import SkippedError
from replications.common import add_common_parameters

study = Replication(
    "inspect_model", key="findings", takes=["texts", "real targets", "published models"]
)
add_common_parameters(study)
study.parameter("experiments", ["all"], "Or the names of some readings.")
study.parameter(
    "model",
    "example",
    "A class or function; a timm, Hugging Face or torchvision name; file.py:factory.",
    kinds.TrainedModel,
)
study.parameter("dataset", "fashion-mnist-14", "A folder of images, a table or an .npz file.")
study.parameter("weights", None, "A safetensors or state dict file, unless `model` comes trained.")
study.parameter(
    "shifted",
    None,
    "A second dataset, from another distribution. It may lack labels.",
    kinds.optional(kinds.Source),
)
study.parameter(
    "checkpoints",
    None,
    "A folder with two or more sets of weights from the model's training.",
    kinds.optional(kinds.Source),
)
study.parameter(
    "label_map",
    None,
    "Which of the model's labels each class is. See the manual's page on inspecting.",
    kinds.optional(kinds.Pairs),
)
study.parameter(
    "input_scale",
    "auto",
    "raw, half, imagenet, standardised, or means and deviations. auto finds it.",
)
study.parameter(
    "image_size", "auto", "The side to which images were resized in training. auto finds it."
)
study.parameter(
    "layout",
    "auto",
    "Images were stretched, cropped or zoomed. A table is categories-last or loaded.",
    kinds.choice(["auto", *inspection.LAYOUTS]),
)
study.parameter(
    "n_test",
    None,
    "Test examples behind the score. None takes all.",
    kinds.optional(kinds.whole(8)),
)
study.parameter(
    "n_train",
    None,
    "Training examples searched for copies and wrong labels. None takes 100,000.",
    kinds.optional(kinds.whole(20)),
)
study.parameter(
    "n_points",
    None,
    "Examples behind each other reading. None takes 32 to 512, by the model's cost.",
    kinds.optional(kinds.whole(8)),
)
study.parameter(
    "text_length",
    None,
    "Tokens kept of each text. None takes as many as the model states.",
    kinds.optional(kinds.Whole),
)
study.parameter(
    "tokenizer", None, "A tokenizer.json. None takes the model's own, or splits texts into words."
)


@study.shared
def prepared(p: Setting) -> tuple[Subject, Any]:
    """The model with its data, and the shifted examples."""
    options = p.pick("input_scale", "image_size", "layout", "seed", "n_test", "n_train", "n_points")
    options["label_map"] = p.label_map or {}
    network, own = inspection.trained(p.model, p.loaded, p.weights, p.device, p.image_size)
    subject, alike = inspection.prepared(network, p.loaded, **own, **options)
    return subject, p.shifted and alike(p.load_alike(p.shifted))


@study.requires
def check_parameters(p: Setting) -> None:
    subject = prepared(p)[0]
    require(len(subject.test) >= 8, "There are under 8 test examples. Add more.")


@study.shared
def reading(p: Setting, name: str) -> xr.Dataset | str:
    """The reading of this name, or else the reason why there is none."""
    subject, new = prepared(p)
    try:
        if name == "shift":
            require(p.shifted, "Give a second dataset as `shifted`.")
            return inspection.shift(subject, new)
        if name == "estimate":
            require(p.shifted or p.checkpoints, "Give a second dataset as `shifted`.")
            members = p.checkpoints and inspection.members(subject, p.checkpoints)
            return inspection.estimate(subject, members or [subject.model], new)
        if name == "layers" and p.checkpoints:
            return inspection.layers(subject, inspection.earliest(subject, p.checkpoints))
        return inspection.READINGS[name](subject)
    except ValueError as error:
        if name == "performance":
            raise
        return str(error)


def reading_or_skip(p: Setting, name: str) -> xr.Dataset:
    found = reading(p, name)
    if isinstance(found, str):
        raise SkippedError(found)
    return found
