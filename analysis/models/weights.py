"""Read saved weights as people save them, without running anything from the file."""

import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from analysis import probing
from analysis.runtime import random_state_kept

SUFFIXES = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar"}

_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "weights")
_IN_FOLDERS = ("model.safetensors", "model-*-of-*.safetensors", "pytorch_model*.bin")
_SAVE = "Save the weights with torch.save(model.state_dict(), path), or as safetensors."


def load_weights(
    model: nn.Module, path: str | os.PathLike[str], *, resized: Collection[str] = ()
) -> list[str]:
    """Load a safetensors file, a state dict, a checkpoint with one, or a Hugging Face folder.

    Prefixes such as `module.` are found and dropped. Every tensor must match, except that those
    named in `resized` are left as they are, and returned, if their shapes differ.
    """
    model, path = probing.unwrap(model), Path(path).expanduser()
    own = model.state_dict(keep_vars=True)
    names = {_plain(name): name for name in own}
    state = _without_prefix(state_at(path), names)
    if path.is_dir() and hasattr(model, "base_model_prefix") and state.keys() - names.keys():
        state = _renamed_by_transformers(model, path)
    # safetensors keeps one of several tied tensors, and older files count no batches.
    given = {id(own[names[name]]) for name in state if name in names}
    missing = [n for n in names if id(own[names[n]]) not in given and "num_batches_tr" not in n]
    extra = [name for name in state if name not in names]
    unlike = [n for n in state if n in names and state[n].shape != own[names[n]].shape]
    problems = [f"lacks {name!r}" for name in missing]
    problems += [f"has {name!r}, which the model has not" for name in extra]
    problems += [
        f"has {n!r} as {[*state[n].shape]}, not {[*own[names[n]].shape]}"
        for n in unlike
        if n not in resized
    ]
    if problems:
        raise ValueError(
            f"{path} does not fit the model in {len(problems)} place(s): it "
            f"{'; it '.join(problems[:3])}. Give the model that it was saved from."
        )
    model.load_state_dict({names[n]: t for n, t in state.items() if n not in unlike}, strict=False)
    return unlike


def files_at(path: Path) -> list[Path]:
    """The file itself, or the weights in a folder that Hugging Face saved, perhaps in shards."""
    if path.is_file():
        return [path]
    return next(filter(None, (sorted(path.glob(pattern)) for pattern in _IN_FOLDERS)), [])


def state_at(path: Path) -> dict[str, Tensor]:
    if not (files := files_at(path)):
        raise ValueError(f"There is no weights file at {path.absolute()}. Check the path.")
    return {n: t for file in files for n, t in _state_in(read_checkpoint(file), file).items()}


def read_checkpoint(path: Path) -> Any:
    return _read(path.resolve(), path.stat().st_mtime_ns)


class _Blank:
    """Stands in for a Python object in a file, such as a path among the hyperparameters."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _BlankDict:
    """Torch's reader puts entries only into the standard dictionaries."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


@lru_cache(maxsize=1)  # A notebook starts many networks from one file.
def _read(path: Path, modified: int) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load

            return load(path.read_bytes())
        # Nothing that the file names is imported or called: the reader is handed blanks instead.
        names = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        blanks: Any = [(_BlankDict if n.lower().endswith("dict") else _Blank, n) for n in names]
        with safe_globals(blanks):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} is damaged or holds Python objects, which are never unpickled. {_SAVE}"
        ) from None
    except Exception as error:  # Both readers raise many kinds for a file that is cut short.
        raise ValueError(f"{path} is not a whole file of weights ({error}). {_SAVE}") from None


def _renamed_by_transformers(model: Any, folder: Path) -> dict[str, Tensor]:
    """It saves some models, such as ViT, under other names than their tensors have."""
    options = {"local_files_only": True, "use_safetensors": True, "output_loading_info": True}
    with random_state_kept():
        twin, report = model.from_pretrained(folder, config=model.config, **options)
    found = {n: t for n, t in twin.state_dict().items() if n not in report["missing_keys"]}
    return found | dict.fromkeys(report["unexpected_keys"], Tensor())


def _state_in(saved: Any, path: Path) -> Mapping[str, Tensor]:
    if _is_state(saved):
        return saved
    if isinstance(saved, Mapping):
        inner = [key for key in _WRAPPERS if isinstance(saved.get(key), Mapping)][:1]
        inner = inner or [key for key, value in saved.items() if _is_state(value)]
        if len(inner) == 1:
            return _state_in(saved[inner[0]], path)
        if inner:
            raise ValueError(f"{path} holds several sets of weights, {inner}. Save one alone.")
    raise ValueError(f"{path} holds no state dict, and Python objects are never unpickled. {_SAVE}")


def _is_state(saved: Any) -> bool:
    entries = saved.values() if isinstance(saved, Mapping) else ()
    return bool(entries) and all(isinstance(entry, Tensor) for entry in entries)


def _without_prefix(state: Mapping[str, Tensor], names: Collection[str]) -> dict[str, Tensor]:
    """The part under the prefix that fits best. The rest is its wrapper's, such as a loss's."""
    state = {_plain(name): tensor for name, tensor in state.items()}
    parts = [name.split(".") for name in state]
    prefixes = sorted({"".join(f"{p}." for p in part[:n]) for part in parts for n in range(4)})
    fitting = [p for p in prefixes if all(p + name in state for name in list(names)[:1])]
    best = max(fitting, key=lambda p: sum(p + name in state for name in names), default="")
    return {name.removeprefix(best): t for name, t in state.items() if name.startswith(best)}


def _plain(name: str) -> str:
    """Without the mark of compiling, and with one spelling for both kinds of weight norm."""
    name = re.sub(r"parametrizations\.(\w+)\.original0$", r"\1_g", name)
    return re.sub(r"parametrizations\.(\w+)\.original1$", r"\1_v", name).replace("_orig_mod.", "")
