"""A model's weights: read as people save them, without running the file's code, or drawn anew."""

import os
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from analysis import probing
from analysis.cache import keys
from analysis.probing import torch_internals
from analysis.runtime import random_state_kept

SUFFIXES = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".tar"}

_WRAPPERS = ("state_dict", "model_state_dict", "model", "model_state", "module", "net", "weights")
_IN_FOLDERS = (
    "model.safetensors",
    "model-*-of-*.safetensors",
    "pytorch_model.bin",
    "pytorch_model*.bin",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
_UNUSED = re.compile(r"masked_bias$|\bpooler\.")  # In old files. The library only reports them.
_SCALING = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")  # No shape shows these.
_ITS_OWN = "Give the model that it was saved from."
_SAVE = "Save the weights with torch.save(model.state_dict(), path), or as safetensors."


def load_weights(
    model: nn.Module, path: str | os.PathLike[str], *, resized: Collection[str] = ()
) -> list[str]:
    """Load a safetensors file, a state dict, a checkpoint with one, or a Hugging Face folder.

    Prefixes such as `module.` are found and dropped. Every tensor must match, except that those
    named in `resized` are left as they are, and returned, if their shapes differ. A PEFT adapter
    goes into the model's own adapter, or else is added to the model, which must be its base.
    """
    model, path = probing.unwrap(model), Path(path).expanduser()
    state, first = state_at(path), files_at(path)[0]
    if first.stem == "adapter_model":
        _load_adapter(model, state, first.parent)
        return []
    own = model.state_dict(keep_vars=True)
    names = {_plain(name): name for name in own}
    state = _without_prefix(state, {plain: own[name] for plain, name in names.items()}, path)
    unlike = [n for n in state if n in names and state[n].shape != own[names[n]].shape]
    if hasattr(type(model), "base_model_prefix") and state.keys() - names.keys():
        fitting = {name: tensor for name, tensor in state.items() if name not in unlike}
        state = _read_by_transformers(model, fitting, path) | {n: state[n] for n in unlike}
    # safetensors keeps one of several tied tensors, and older files count no batches.
    given = {id(own[names[name]]) for name in state if name in names}
    missing = [n for n in names if id(own[names[n]]) not in given and "num_batches_tr" not in n]
    problems = [f"lacks {name!r}" for name in missing]
    problems += [f"has {name!r}, which the model has not" for name in state if name not in names]
    problems += [
        f"has {n!r} as {[*state[n].shape]}, not {[*own[names[n]].shape]}"
        for n in unlike
        if n not in resized
    ]
    _require_fit(path, problems)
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
    shards = [_state_in(read_checkpoint(file)) for file in files]
    state = {name: tensor for shard in shards for name, tensor in shard.items()}
    if not state:
        raise ValueError(f"{path} holds no state dict, and objects are never unpickled. {_SAVE}")
    if len(state) < sum(map(len, shards)):
        raise ValueError(f"{path} holds the shards of several models. Move all but one away.")
    return state


def read_checkpoint(path: Path) -> Any:
    return _read(path.resolve(), max(path.stat().st_mtime_ns, path.stat().st_ctime_ns))


class _Blank(list[object]):
    """Stands in for a Python object in a file, such as a path or a deque of losses."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...

    def __setitem__(self, key: object, value: object) -> None: ...


def _blank_as(kind: type) -> type:
    """By its version, torch's reader puts entries only into standard dictionaries or lists."""
    return type("Blank", (), {"__new__": lambda *arguments: kind()})


@lru_cache(maxsize=1)  # A notebook starts many networks from one file.
def _read(path: Path, modified: int) -> Any:
    try:
        if path.suffix.lower() == ".safetensors":
            from safetensors.torch import load

            return load(path.read_bytes())
        return _with_blanks(path)
    except pickle.UnpicklingError:
        raise ValueError(
            f"{path} is damaged or holds Python objects, which are never unpickled. {_SAVE}"
        ) from None
    except Exception as error:  # Both readers raise many kinds for a file that is cut short.
        raise ValueError(f"{path} is not a whole file of weights ({error}). {_SAVE}") from None


def _with_blanks(path: Path) -> Any:
    """Nothing that the file names is imported or called: the reader is handed blanks instead."""
    names = get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    blanks: dict[str, type] = {name: type(name, (_Blank,), {}) for name in names}
    while True:
        try:
            with safe_globals([(blank, name) for name, blank in blanks.items()]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # Only the reader's complaint tells which of the objects have entries.
            refused = [name for name in names if repr(blanks[name]) in str(error)]
            if not refused or not issubclass(blanks[refused[0]], _Blank):
                raise
            blanks[refused[0]] = _blank_as(list if "lists, but" in str(error) else OrderedDict)


def _require_fit(path: Path, problems: list[str]) -> None:
    if problems:
        raise ValueError(
            f"{path} does not fit the model in {len(problems)} place(s): it "
            f"{'; it '.join(problems[:3])}. {_ITS_OWN}"
        )


def _read_by_transformers(model: Any, state: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """It knows which tensors it saves under other names, and which older versions saved in vain."""
    options = {"dtype": model.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with random_state_kept():
        twin, report = model.from_pretrained(None, config=model.config, state_dict=state, **options)
    _require_fit(path, [f"has other sizes: {unlike}" for unlike in report["mismatched_keys"]])
    found = {_plain(n): t for n, t in twin.state_dict().items() if n not in report["missing_keys"]}
    return found | {n: Tensor() for n in report["unexpected_keys"] if not _UNUSED.search(n)}


def _load_adapter(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    try:
        import peft
    except ImportError:
        raise ValueError(f"{folder} needs one more package: pip install peft") from None
    if not (folder / "adapter_config.json").is_file():
        raise ValueError(f"{folder} lacks adapter_config.json. Give the folder that PEFT saved.")
    saved = peft.PeftConfig.from_pretrained(str(folder))
    if not isinstance(model, peft.PeftModel):
        state = {name.removeprefix("base_model.model."): t for name, t in state.items()}
    if not hasattr(model, "peft_config"):
        saved.inference_mode = False
        with random_state_kept():
            peft.inject_adapter_in_model(saved, model)
    if len(model.peft_config) > 1:
        raise ValueError(f"The model has the adapters {[*model.peft_config]}. Give it only one.")
    ((adapter, config),) = model.peft_config.items()
    unlike = [key for key in _SCALING if getattr(saved, key, None) != getattr(config, key, None)]
    _require_fit(folder, [f"has another {key}" for key in unlike])
    try:
        report: Any = peft.set_peft_model_state_dict(model, state, adapter)
    except (KeyError, RuntimeError) as error:
        raise ValueError(f"{folder} does not fit the model: {error}. {_ITS_OWN}") from None
    problems = [f"lacks {name!r}" for name in report.missing_keys if adapter in name.split(".")]
    problems += [f"has {name!r}, which the model has not" for name in report.unexpected_keys]
    _require_fit(folder, [] if config.is_prompt_learning else problems)  # It is loaded apart.


def _state_in(saved: object) -> dict[str, Tensor]:
    """Its tensors by dotted names, or if it has a usual key for the weights, only those."""
    if not isinstance(saved, Mapping):
        return {}
    for key in _WRAPPERS:
        if isinstance(saved.get(key), Mapping):
            return _state_in(saved[key])
    state = {str(key): entry for key, entry in saved.items() if isinstance(entry, Tensor)}
    for key, entry in saved.items():
        state |= {f"{key}.{name}": tensor for name, tensor in _state_in(entry).items()}
    return state


def _without_prefix(
    state: Mapping[str, Tensor], own: Mapping[str, Tensor], path: Path
) -> dict[str, Tensor]:
    """The part under the prefix that fits best. The rest is its wrapper's, such as a loss's."""

    def fit(prefix: str) -> tuple[int, int]:
        named = [name for name in own if prefix + name in state]
        return len(named), sum(state[prefix + name].shape == own[name].shape for name in named)

    state = {_plain(name): tensor for name, tensor in state.items()}
    parts = [name.split(".") for name in state]
    prefixes = sorted({"".join(f"{p}." for p in part[:n]) for part in parts for n in range(4)})
    fitting = [p for p in prefixes if all(p + name in state for name in list(own)[:1])]
    best = max(fitting, key=fit, default="")
    for rival in (p for p in fitting if p != best and fit(p) == fit(best)):
        shared = [name for name in own if best + name in state and rival + name in state]
        if not all(state[best + name].equal(state[rival + name]) for name in shared):
            raise ValueError(f"{path} holds several sets of weights, {[best, rival]}. Save one.")
    return {name.removeprefix(best): t for name, t in state.items() if name.startswith(best)}


def _plain(name: str) -> str:
    """Without the mark of compiling, and with one spelling for both kinds of weight norm."""
    name = re.sub(r"parametrizations\.(\w+)\.original0$", r"\1_g", name)
    name = re.sub(r"parametrizations\.(\w+)\.original1$", r"\1_v", name)
    return name.replace(torch_internals.COMPILED_PREFIX, "")


def refuse_repeat(seen: set[str], model: nn.Module, *outputs: Tensor) -> None:
    """Add a factory's model to those `seen`. `outputs` tell apart models with the same tensors."""
    tensors = [*model.parameters(), *model.buffers(), *outputs]
    if (digest := keys.of_tensors(t.to_dense() for t in tensors)) in seen:
        raise ValueError(
            "The factory gave the same network twice, and this averages over initialisations. Let "
            "it build a new model at each call, and set no seed and load no weights in it. "
            "To measure one network, use geometry_at or inspect."
        )
    seen.add(digest)


class SeedWatch(TorchFunctionMode):
    """Notes whether the code within it computes under a seed or a generator of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._seed, self.has_own_seed = torch.initial_seed(), False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.initial_seed() != self._seed or kwargs.get("generator") is not None:
            self.has_own_seed = True
        return func(*args, **kwargs)


def untrained(model: nn.Module) -> nn.Module:
    """A model that was just built, reinitialised if its factory loaded its weights."""
    return reinitialise(model) if vars(model).pop("came_pretrained", False) else model


def reinitialise(model: nn.Module) -> nn.Module:
    """Draw all its weights anew, in place, and forget its running statistics.

    A layer uses its own `reset_parameters`. Any other matrix, such as a position embedding, is
    drawn from N(0, 0.02²), and any other vector becomes ones if it is a scale, or else zeros.
    A Hugging Face model gets the weights that its library draws.
    """
    for module in reversed([*model.modules()]):  # An attention layer resets its children's too.
        before = [(weight, weight.detach().clone()) for weight in module.parameters(recurse=False)]
        reset = torch_internals.resetter(module)
        if reset:
            reset()
        for weight, old in before:
            if torch.equal(weight, old) and old.unique().numel() > 1:
                if weight.ndim > 1:
                    nn.init.normal_(weight, std=0.02)
                else:
                    nn.init.constant_(weight, float(old.mean() > 0.5))
    _draw_as_its_library(model)
    return model


def _draw_as_its_library(model: Any) -> None:
    if not hasattr(type(model), "_from_config"):
        for child in model.children():
            _draw_as_its_library(child)
        return
    own, drawn = model.state_dict(), type(model)._from_config(model.config).state_dict()
    fitting = {key: new for key, new in drawn.items() if key in own and own[key].shape == new.shape}
    model.load_state_dict(fitting, strict=False)


def share_weights(a: nn.Module, b: nn.Module) -> bool:
    """Whether two calls of a factory gave mostly the same matrices, as when it loads them."""
    pairs = zip(a.parameters(), b.parameters(), strict=False)
    matrices = [(x, y) for x, y in pairs if x.ndim > 1 and x.any()]
    same = sum(x.numel() for x, y in matrices if torch.equal(x, y))
    return 2 * same > sum(x.numel() for x, _ in matrices)
