"""Trained models by their timm, Hugging Face or torchvision name, with what they were made for."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from analysis.runtime import random_state_kept

EXAMPLE = "example"  # The zoo's `cnn`, trained on the embedded data.

_PREFIXES = dict.fromkeys(["timm", "hf-hub", "hf_hub", "local-dir"], "timm")
_PREFIXES |= {"hf": "hf", "torchvision": "torchvision"}
_TOKENIZER_FILES = ["tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json"]
_SAFELY = {"trust_remote_code": False}


@dataclass(frozen=True)
class Published:
    """Its `model` is shared, and must not be changed."""

    model: nn.Module
    labels: Sequence[Sequence[str]] = ()  # The names of each output.
    prepare: Callable[[Image], Tensor] | None = None  # From an opened file to the model's input.
    tokenizer: Any = None

    @property
    def facts(self) -> dict[str, Any]:
        return {"labels": self.labels, "prepare": self.prepare, "tokenizer": self.tokenizer}


def library_of(name: str) -> str | None:
    """That which knows a model by this name. None for a factory, and for the zoo's own names."""
    prefix, colon, _ = name.partition(":")
    if colon and prefix in _PREFIXES:
        return _PREFIXES[prefix]
    if Path(name).expanduser().is_dir():
        return "hf"
    if colon:
        return None
    if "-" in name.partition(".")[0] or "/" in name:
        return "timm" if name.startswith("timm/") else "hf"
    if "." in name:
        return "timm"
    import torchvision  # Slow to import.

    return "torchvision" if name in torchvision.models.list_models(torchvision.models) else None


def folder_of(name: str) -> Path | None:
    """Where a model with this name lies, if that is on disk."""
    prefix, _, rest = name.partition(":")
    path = Path(rest if prefix in _PREFIXES else name).expanduser()
    return path if path.is_dir() else None


def find(name: str, weights: str | None = None) -> Published | None:
    """None for a factory, which with `weights` a torchvision name is too."""
    library = library_of(name)
    return _load(name, library) if library in ("timm", "hf") or (library and not weights) else None


def described(model: Any, with_inputs: bool) -> Published:
    """What a model in memory states, and `with_inputs` the place that it was loaded from too."""
    found, stated = Published(model), getattr(model, "pretrained_cfg", None) or {}
    if hasattr(getattr(model, "config", None), "id2label"):
        found = Published(model, _labels_of(model))
        with suppress(OSError, ValueError):  # It may be built from a config, or its source gone.
            if with_inputs and (source := getattr(model, "name_or_path", "")):
                found = _of_hugging_face(model, [source])
    elif stated.get("num_classes", -1) == getattr(model, "num_classes", None):
        found = _of_timm(model)  # With another head, it was trained on inputs of someone's own.
    return found if with_inputs else Published(model, found.labels)


def reading_options(own: Published | None, tokens: Any, text_length: int | None) -> dict[str, Any]:
    """For `data.load`: images stay on disk, where the model reads them at its own size."""
    tokens = tokens or (own and own.tokenizer)
    limits = [100 if tokens is None else 512]  # The first is that of `data.load`.
    if own and own.tokenizer:
        stated = getattr(own.model.config, "max_position_embeddings", None) or 0
        limits = [n for n in (own.tokenizer.model_max_length, stated) if 0 < n < 10**9] or limits
        text_length = text_length and min(text_length, *limits)
    length = text_length or min(limits)
    return {"tokens": tokens, "text_length": length, "stream": "always", "image_size": 64}


@lru_cache(maxsize=1)
def _load(name: str, library: str) -> Published:
    reader = {"timm": _timm, "hf": _hugging_face, "torchvision": _torchvision}[library]
    try:
        with random_state_kept():
            return reader(str(folder_of(name) or name.removeprefix(f"{library}:")))
    except (OSError, RuntimeError, KeyError) as error:
        raise ValueError(
            f"{name} could not be loaded: {str(error).splitlines()[0]} Check the name and the "
            "network, or give a factory and `weights`."
        ) from error


def _imported(package: str) -> ModuleType:
    try:
        return import_module(package)
    except ImportError:
        raise ValueError(f"This model needs one more package: pip install {package}") from None


def _timm(name: str) -> Published:
    if Path(name).is_dir():
        name = f"local-dir:{name}"
    elif "/" in name and ":" not in name:
        name = f"hf-hub:{name}"
    return _of_timm(_imported("timm").create_model(name, pretrained=True))


def _of_timm(model: Any) -> Published:
    timm = _imported("timm")
    labels = [str(label).split(", ") for label in model.pretrained_cfg.get("label_names") or []]
    if not labels and (subset := timm.data.infer_imagenet_subset(model)):
        info = timm.data.ImageNetInfo(subset)
        described = ((info.label_name_to_description(n, True), n) for n in info.label_names())
        labels = [[*words.partition(":")[0].split(", "), synset] for words, synset in described]
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return Published(model, labels, lambda image: prepare(image.convert("RGB")))


def _torchvision(name: str) -> Published:
    from torchvision import models

    weights = models.get_model_weights(name).DEFAULT
    model = models.get_model(name, weights=weights, progress=False)
    labels, prepare = [[label] for label in weights.meta["categories"]], weights.transforms()
    return Published(model, labels, lambda image: prepare(image.convert("RGB")))


def _hugging_face(name: str) -> Published:
    hf = _imported("transformers")
    hf.utils.logging.disable_progress_bar()
    if hf.utils.find_adapter_config_file(name):
        return _with_adapter(name)
    config = hf.AutoConfig.from_pretrained(name, **_SAFELY)
    return _of_hugging_face(_classifier(name, config), [name])


def _with_adapter(name: str) -> Published:
    """A PEFT adapter, merged into the model that it names. Its own head gives the outputs."""
    hf, peft = _imported("transformers"), _imported("peft")
    base = peft.PeftConfig.from_pretrained(name).base_model_name_or_path
    source = name if Path(name, "config.json").is_file() else base
    config = hf.AutoConfig.from_pretrained(source, **_SAFELY)
    saved = peft.load_peft_weights(name, device="cpu")
    saved = {key.removeprefix("base_model.model."): tensor for key, tensor in saved.items()}
    with torch.device("meta"):
        head = [*dict(_kind(config).from_config(config).named_parameters())][-1]
    if head in saved and len(saved[head]) != config.num_labels:
        config.num_labels = len(saved[head])
    model = peft.PeftModel.from_pretrained(_classifier(base, config, saved), name)
    if model.active_peft_config.is_prompt_learning:
        raise ValueError(f"{name} adds tokens to each input. Give an adapter that can be merged.")
    return _of_hugging_face(model.merge_and_unload(), [name, base])


def _kind(config: Any) -> Any:
    hf = _imported("transformers")
    if type(config) in hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return hf.AutoModelForImageClassification
    return hf.AutoModelForSequenceClassification


def _classifier(name: str, config: Any, coming: Collection[str] = ()) -> Any:
    """Every weight must be in its files, or among those that are `coming`."""
    model, report = _kind(config).from_pretrained(
        name, config=config, output_loading_info=True, ignore_mismatched_sizes=True, **_SAFELY
    )
    fresh = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
    if fresh := fresh.difference(coming):
        raise ValueError(
            f"{name} has no trained {min(fresh)}, so it is no classifier of whole images or "
            "texts. Give one that was fine-tuned as such."
        )
    return model


def _labels_of(model: Any) -> list[list[str]]:
    names = {int(number): str(name) for number, name in model.config.id2label.items()}
    return [names[number].split(", ") for number in sorted(names)]


def _of_hugging_face(model: Any, sources: list[str]) -> Published:
    """With the tokenizer or the image processor of the first source that has one."""
    hf, sees = _imported("transformers"), model.main_input_name == "pixel_values"
    files = ["preprocessor_config.json"] if sees else _TOKENIZER_FILES
    # Without its files, the library would make up a tokenizer that knows no word.
    # A model on the hub is left to it.
    for source in sources:
        if not Path(source).is_dir() or any(Path(source, file).is_file() for file in files):
            break
    else:
        return Published(model, _labels_of(model))
    if not sees:
        tokenizer = hf.AutoTokenizer.from_pretrained(source, **_SAFELY)
        return Published(model, _labels_of(model), tokenizer=tokenizer)
    processor = hf.AutoImageProcessor.from_pretrained(source, **_SAFELY)

    def prepare(image: Image) -> Tensor:
        return processor(hf.image_utils.load_image(image), return_tensors="pt").pixel_values[0]

    return Published(model, _labels_of(model), prepare)
