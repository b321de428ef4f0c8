"""Finished work, in memory and on disk, each within a limit."""

import json
import os
import uuid
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor, nn

from analysis import files
from analysis.cache import keys
from analysis.files import replacing
from analysis.runtime import CPU, free_memory

_ALWAYS_HELD = 16  # The entries last used stay in the host's memory, whatever their size.


@dataclass
class Record:
    """What a piece of work read and said. `doubts` are reasons not to trust its numbers."""

    reads: dict[str, Any] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    doubts: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0


Entry = tuple[Record, Any]


class Store:
    """An entry is known by its code, its arguments, and the values that it read.

    Which names it reads shows only once it has run. So the store lists the sets of names that each
    code has read, and looks each set up with today's values. If `fresh`, it ignores earlier runs.
    """

    def __init__(
        self,
        folder: Path | None = None,
        *,
        fresh: bool = False,
        hash_of: Callable[[Any], str | None] = files.digest,
    ) -> None:
        self.folder, self.fresh, self.hash_of = folder, fresh, hash_of
        self._names: dict[str, set[tuple[str, ...]]] = defaultdict(set)
        self._held: OrderedDict[str, tuple[Entry, Counter[torch.device]]] = OrderedDict()
        self.written: set[Path] = set()
        self.last_hashes: dict[str, str | None] = {}  # Of each file that has been read.
        self._name = uuid.uuid4()
        self._used = Counter[torch.device]()
        self._room = cache(lambda device: free_memory(device) // 4)

    def __reduce__(self) -> tuple[object, ...]:
        """A worker gets a store of its own on the same folder, and keeps it between its tasks."""
        return _twin, (self._name, self.folder, self.fresh)

    def find(self, code: str, arguments: str, value_of: Callable[[str], Any]) -> Entry | None:
        def key(names: Any) -> str:
            return _key(code, arguments, {name: value_of(name) for name in names})

        for known in map(key, self._names[code]):
            if known in self._held:
                self._held.move_to_end(known)
                return self._held[known][0]
        for file in self.folder.glob(f"{code[:24]}/*.json") if self.folder else ():
            # Another process may have cleared it away, and damage shows as an error of any kind.
            with suppress(Exception):
                path = file.with_name(f"{key(json.loads(file.read_bytes()))}.npz")
                if path in self.written or not self.fresh:
                    self.hold(code, arguments, entry := _read(path))
                    path.touch()
                    return entry
        return None

    def hold(self, code: str, arguments: str, entry: Entry) -> None:
        self._names[code].add(tuple(sorted(entry[0].reads)))
        key, sizes = _key(code, arguments, entry[0].reads), Counter[torch.device]()
        for array in _arrays_in(entry[1], set()):
            is_on_card = isinstance(array, Tensor) and array.is_cuda  # MPS shares the host's.
            sizes[array.device if is_on_card else CPU] += array.nbytes
        self._drop(key)
        self._held[key] = entry, sizes
        self._used += sizes
        for device in filter(self._is_full, sizes):
            for oldest in [*self._held][: -_ALWAYS_HELD if device == CPU else -1]:
                if self._held[oldest][1][device] and self._is_full(device):
                    self._drop(oldest)

    def _is_full(self, device: torch.device) -> bool:
        return self._used[device] > self._room(device)

    def _drop(self, key: str) -> None:
        if key in self._held:
            self._used -= self._held.pop(key)[1]

    def write(self, code: str, arguments: str, entry: Entry) -> None:
        if self.folder is None:
            return
        folder, names = self.folder / code[:24], sorted(entry[0].reads)
        listing, listed = folder / f"{keys.of_values(names)[:16]}.json", json.dumps(names)
        if not listing.exists() or listing.read_bytes() != listed.encode():
            with replacing(listing) as temporary:
                temporary.write_text(listed, encoding="utf-8")
        _write(path := folder / f"{_key(code, arguments, entry[0].reads)}.npz", entry)
        self.written.add(path)

    def prune(self) -> None:
        """Delete down to ANALYSIS_STORE_GB: checkpoints before results, the oldest first."""
        files, limit = [], float(os.environ.get("ANALYSIS_STORE_GB", 5)) * 1e9
        for file in self.folder.glob("*/*") if self.folder else ():
            with suppress(OSError):
                facts = file.stat()
                files += [(file.suffix == ".npz", facts.st_mtime, facts.st_size, file)]
        excess = sum(size for *_, size, _ in files) - limit
        for *_, size, file in sorted(files):
            if excess > 0 and file.suffix in (".npz", ".pt", ".partial"):
                with suppress(PermissionError):  # Windows deletes no file that is being read.
                    file.unlink(missing_ok=True)
                    excess -= size


@lru_cache(maxsize=1)
def _twin(name: uuid.UUID, folder: Path | None, fresh: bool) -> Store:
    return Store(folder, fresh=fresh)


def _key(code: str, arguments: str, reads: Mapping[str, Any]) -> str:
    return keys.of_values(code, arguments, reads)[:32]


def _write(path: Path, entry: Entry) -> None:
    """As arrays, since netCDF takes longer to write than many a point does to compute."""
    record, result = entry
    layout = [
        (name, v.dims, v.attrs, name in result.coords) for name, v in result.variables.items()
    ]
    about = json.dumps([asdict(record), result.attrs, layout], default=lambda v: v.tolist())
    arrays = [np.asarray(v.values) for v in result.variables.values()]
    arrays = [np.array(a.tolist()) if a.dtype == object else a for a in arrays]
    with replacing(path) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, *arrays, about=np.frombuffer(about.encode(), np.uint8))


def _read(path: Path) -> Entry:
    with np.load(path, allow_pickle=False) as arrays:
        record, attributes, layout = json.loads(arrays["about"].tobytes())
        variables = {n: (d, arrays[f"arr_{i}"], a) for i, (n, d, a, _) in enumerate(layout)}
    coordinates = [name for name, *_, is_coordinate in layout if is_coordinate]
    return Record(**record), xr.Dataset(variables, attrs=attributes).set_coords(coordinates)


def _arrays_in(thing: Any, seen: set[int]) -> Iterator[Any]:
    """And its tensors, with the gradients that training leaves in a network."""
    if id(thing) in seen or (callable(thing) and not isinstance(thing, nn.Module)):
        return
    seen.add(id(thing))
    if isinstance(getattr(thing, "nbytes", None), int):
        yield thing
    elif isinstance(thing, nn.Module):
        trained = (weight for weight in thing.parameters() if weight.grad is not None)
        yield from (*thing.parameters(), *thing.buffers(), *trained)
    else:
        own = thing if isinstance(thing, Mapping | list | tuple) else getattr(thing, "__dict__", ())
        for part in own.values() if isinstance(own, Mapping) else own:
            yield from _arrays_in(part, seen)
