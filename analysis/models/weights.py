"""Read saved weights as people save them, without running anything from the file."""

import os
import pickle
from collections.abc import Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from analysis import probing

SUFFIXES = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar"}

_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "weights")
_SAVE = "Save the weights with torch.save(model.state_dict(), path), or as safetensors."


def load_weights(
    model: nn.Module, path: str | os.PathLike[str], *, resized: Collection[str] = ()
) -> list[str]:
    """Load a safetensors file, a state dict, or a checkpoint that holds one, into the model.

    Prefixes such as `module.` are found and dropped. Every tensor must match, except that those
    named in `resized` are left as they are, and returned, if their shapes differ.
    """
    model, path = probing.unwrap(model), Path(path).expanduser()
    own = model.state_dict(keep_vars=True)
    names = {_plain(name): name for name in own}
    state = _without_prefix(_state_in(read_checkpoint(path), path), names)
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


def read_checkpoint(path: Path) -> Any:
    if not path.is_file():
        raise ValueError(f"There is no weights file at {path.absolute()}. Check the path.")
    return _read(path.resolve(), path.stat().st_mtime_ns)


@lru_cache(maxsize=1)  # A notebook starts many networks from one file.
def _read(path: Path, modified: int) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load

            return load(path.read_bytes())
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} is damaged or holds Python objects, which are never unpickled. {_SAVE}"
        ) from None
    except Exception as error:  # Both readers raise many kinds for a file that is cut short.
        raise ValueError(f"{path} is not a whole file of weights ({error}). {_SAVE}") from None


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
    raise ValueError(f"{path} holds no state dict. {_SAVE}")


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
    return name.replace("_orig_mod.", "")
