"""Trained models by their timm, Hugging Face or torchvision name, with what they were made for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from analysis.runtime import random_state_kept

EXAMPLE = "example"  # The zoo's `cnn`, trained on the embedded data.


@dataclass(frozen=True)
class Published:
    """Its `model` is shared, and must not be changed."""

    model: nn.Module
    labels: list[list[str]]  # The names of each output.
    prepare: Callable[[Any], Tensor] | None = None  # From an RGB image to the model's input.
    tokenizer: Any = None


def library_of(name: str) -> str | None:
    """That which knows a model by this name. None for a factory, and for the zoo's own names."""
    prefix, colon, _ = name.partition(":")
    if colon:
        return prefix if prefix in ("timm", "hf", "torchvision") else None
    if Path(name).expanduser().is_dir() or "-" in name.partition(".")[0] or "/" in name:
        return "timm" if name.startswith("timm/") else "hf"
    if "." in name:
        return "timm"
    import torchvision  # Slow to import.

    return "torchvision" if name in torchvision.models.list_models(torchvision.models) else None


def find(name: str, weights: str | None = None) -> Published | None:
    """None for a factory, which with `weights` a torchvision name is too."""
    library = library_of(name)
    return _load(name, library) if library in ("timm", "hf") or (library and not weights) else None


@lru_cache(maxsize=1)
def _load(name: str, library: str) -> Published:
    reader = {"timm": _timm, "hf": _hugging_face, "torchvision": _torchvision}[library]
    try:
        with random_state_kept():
            return reader(name.removeprefix(f"{library}:"))
    except (OSError, RuntimeError, KeyError) as error:
        raise ValueError(
            f"{name} could not be loaded: {str(error).splitlines()[0]} Check the name and the "
            "network, or give a factory and `weights`."
        ) from error


def _imported(package: str) -> Any:
    try:
        return import_module(package)
    except ImportError:
        raise ValueError(f"This model needs one more package: pip install {package}") from None


def _timm(name: str) -> Published:
    timm = _imported("timm")
    source = (
        f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}" if "/" in name else name
    )
    model = timm.create_model(source, pretrained=True)
    labels = [str(label).split(", ") for label in model.pretrained_cfg.get("label_names") or []]
    if not labels and (subset := timm.data.infer_imagenet_subset(model)):
        info = timm.data.ImageNetInfo(subset)
        described = ((info.label_name_to_description(n, True), n) for n in info.label_names())
        labels = [[*words.partition(":")[0].split(", "), synset] for words, synset in described]
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return Published(model, labels, prepare)


def _torchvision(name: str) -> Published:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    model = models.get_model(name, weights=weights, progress=False)
    return Published(model, [[label] for label in weights.meta["categories"]], weights.transforms())


def _hugging_face(name: str) -> Published:
    hf, name = _imported("transformers"), str(Path(name).expanduser())
    hf.utils.logging.disable_progress_bar()
    safely = {"trust_remote_code": False}
    config = hf.AutoConfig.from_pretrained(name, **safely)
    sees = type(config) in hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
    kind = hf.AutoModelForImageClassification if sees else hf.AutoModelForSequenceClassification
    model, report = kind.from_pretrained(name, output_loading_info=True, **safely)
    if report["missing_keys"]:
        raise ValueError(
            f"{name} has no trained {min(report['missing_keys'])}, so it is no classifier of whole "
            "images or texts. Give one that was fine-tuned as such."
        )
    labels = [str(config.id2label[i]).split(", ") for i in range(config.num_labels)]
    if not sees:
        return Published(model, labels, tokenizer=hf.AutoTokenizer.from_pretrained(name, **safely))
    processor = hf.AutoImageProcessor.from_pretrained(name, **safely)
    return Published(model, labels, lambda x: processor(x, return_tensors="pt").pixel_values[0])
