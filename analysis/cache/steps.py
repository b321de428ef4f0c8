"""Parameters that note who reads them, and steps that are kept under what they read."""

import copy
import functools
import inspect
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, Self

import numpy as np
import torch
import xarray as xr

from analysis import checks, lockstep
from analysis.cache import keys
from analysis.cache.code import Reach
from analysis.cache.store import Entry, Record, Store
from analysis.runtime import seeded

FILE = "file:"  # A file is read like a parameter of this name, whose value is its hash.

_WORTH_WRITING = 0.25  # Seconds. A quicker shared step is only held in memory.


class Reader:
    """A frozen copy of the parameters, `p`, which records each name that is read from it."""

    __hash__ = None  # type: ignore[assignment]  # A functools.cache would hide what is read.

    def __init__(self, values: Mapping[str, Any], store: Store) -> None:
        # Files and code are hashed once for this moment, and all copies share that.
        state = {"store": store, "record": Record(), "_values": dict(values), "_hashes": {}}
        vars(self).update(state, _changed=frozenset(), _has_ended=[], _work="")

    def __getattr__(self, name: str) -> Any:
        # A property may have failed, and Python would hide why.
        if name.startswith("_") or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        if name not in self._values:
            raise AttributeError(checks.unknown("parameter", name, self._values))
        self._note_reads({name: self._values[name]})
        return copy.copy(self._values[name])

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise AttributeError(f"p is frozen. Write p = p.but({name}=...).")

    def __depends_on__(self) -> NoReturn:
        raise ValueError("A `p` is captured or stands among the arguments. Pass it first instead.")

    def but(self, **changes: Any) -> Self:
        """With other values, which the work then does not count as read."""
        for name in changes:
            checks.one_of("parameter", name, self._values)
        values = self._values | {
            name: np.asarray(v, object).tolist() for name, v in changes.items()
        }
        return self._copy(_values=values, _changed=self._changed | changes.keys())

    def pick(self, *names: str) -> dict[str, Any]:
        """These values by name, to pass on as keywords."""
        return {name: getattr(self, name) for name in names}

    def note(self, text: str) -> None:
        """Tell the reader, under the figure and in the result."""
        self.record.notes[text] = text

    def doubt(self, reason: str) -> None:
        """Make all claims that rest on this work `not tested`."""
        self.record.doubts[reason] = reason

    def excuse(self, remark: str) -> bool:
        """Where failing is a result: if this work has doubts so far, note `remark` instead."""
        if had_doubts := bool(self.record.doubts):
            self.record.doubts.clear()
            self.note(remark)
        return had_doubts

    @contextmanager
    def naming(self, **parameters: str) -> Iterator[None]:
        """After a warning of the block that mentions an argument, say what stands for it here."""
        earlier = {*self.record.notes, *self.record.doubts}
        yield
        for texts in (self.record.notes, self.record.doubts):
            for key in [key for key in texts if key not in earlier]:
                text, words = texts.pop(key), re.findall(r"\w+", key)
                for argument, parameter in parameters.items():
                    if argument in words and argument != parameter:
                        text += f" Here {argument} is {parameter}."
                texts.setdefault(_without_numbers(text), text)

    def watch(self, path: str) -> None:
        """Let the work depend on what this file or folder holds."""
        self._note_reads({FILE + path: self.peek(FILE + path)})

    def notice(self, values: Iterable[Any]) -> None:
        """Watch the files behind those of a step's arguments that are values of parameters."""

    def conclude(self) -> None:
        """Called when a step has returned, for what is only known by then."""

    def peek(self, name: str) -> Any:
        """A value, which is not recorded as read."""
        if not name.startswith(FILE):
            return self._values.get(name)
        if name not in self._hashes:
            self._hashes[name] = self.store.hash_of(name.removeprefix(FILE))
            self.store.last_hashes[name] = self._hashes[name]
        return self._hashes[name]

    def differences(self, reads: Mapping[str, Any]) -> list[str]:
        return [name for name, value in reads.items() if self.peek(name) != value]

    def code_of(self, thing: Any) -> str:
        if thing not in self._hashes:
            around = keys.of_installation(), torch.get_default_dtype()
            self._hashes[thing] = keys.of_values(Reach(thing, self._values).hash, *around)
        return self._hashes[thing]

    def anew(self, work: str = "") -> Self:
        """The same values, with an empty record, for the `work` that has this key."""
        return self._copy(record=Record(), _changed=frozenset(), _has_ended=[], _work=work)

    def for_a_worker(self) -> Self:
        """Without the hashes, which would bring along all the code that they are of."""
        return self.anew()._copy(_hashes={})

    def absorb(self, record: Record) -> None:
        self._note_reads(record.reads)
        for own, other in [(self.record.notes, record.notes), (self.record.doubts, record.doubts)]:
            own |= other | own

    def _note_reads(self, reads: Mapping[str, Any]) -> None:
        if self._has_ended:
            raise RuntimeError(
                "A `p` is used after its step has returned, so it may be out of date. Read its "
                "values inside the step."
            )
        self.record.reads.update({k: v for k, v in reads.items() if k not in self._changed})

    def _copy(self, **state: Any) -> Self:
        twin = object.__new__(type(self))
        plain = {k: v for k, v in vars(self).items() if not hasattr(type(self), k)}
        vars(twin).update(plain, **state)  # Cached properties must be read again.
        return twin


def kept(
    p: Reader, code: str, arguments: str, compute: Callable[[Any], Any], cheap: float = 0
) -> Any:
    """compute(p), unless that is done. A Dataset goes to disk if it took over `cheap` seconds."""
    found = p.store.find(code, arguments, p.peek)
    record, value = found or computed(p, code, arguments, compute, cheap)
    p.absorb(record)
    return value


def computed(
    p: Reader, code: str, arguments: str, compute: Callable[[Any], Any], cheap: float = 0
) -> Entry:
    own, started = p.anew(code + arguments), time.monotonic()
    try:
        with warnings_noted(own.record):
            entry = own.record, compute(own)
            own.conclude()
    except Exception:
        p.absorb(own.record)  # The caller may go on, and then depends on why this failed.
        raise
    finally:
        own._has_ended.append(True)
    own.record.seconds = time.monotonic() - started
    p.store.hold(code, arguments, entry)
    if isinstance(entry[1], xr.Dataset) and own.record.seconds >= cheap:
        try:
            p.store.write(code, arguments, entry)
        except (OSError, AttributeError) as error:
            warnings.warn(f"Finished work could not be kept on disk: {error}", ResourceWarning, 1)
    return entry


@contextmanager
def warnings_noted(record: Record) -> Iterator[None]:
    """A warning belongs with the work, so that it shows again when that is reused."""
    passed_on = warnings.showwarning

    def show(message: Any, category: type[Warning], *place: Any) -> None:
        if not issubclass(category, UserWarning | RuntimeWarning):
            return passed_on(message, category, *place)
        texts = record.doubts if issubclass(category, checks.DivergedWarning) else record.notes
        texts.setdefault(_without_numbers(str(message)), str(message))
        return None

    with warnings.catch_warnings():
        for category in (UserWarning, RuntimeWarning, ResourceWarning):
            warnings.filterwarnings("always", category=category, module="analysis|__main__")
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _without_numbers(text: str) -> str:
    """One warning stands for all that differ from it only in a figure."""
    return re.sub(r"-?\d[\d.,e+-]*", "", text)


class Shared:
    """A function of `p` and plain arguments that is computed once for all who need it.

    The global generators are seeded with its `seed`, so that it does not matter who asks first.
    What it returns is shared, and must not be changed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)

    def __depends_on__(self) -> list[Any]:
        return [self._function]

    def __call__(self, p: Reader, /, *arguments: Any, **named: Any) -> Any:
        bound = self._signature.bind(None, *arguments, **named)
        bound.apply_defaults()

        def compute(p: Reader) -> Any:
            p.notice([*arguments, *named.values()])
            with seeded(bound.arguments.get("seed", 0), p.peek("device")):
                return self._function(p, *arguments, **named)

        given = Reach(bound.arguments, p._values).hash
        with lockstep.one_at_a_time(p.code_of(self) + given):
            return kept(p, p.code_of(self), given, compute, _WORTH_WRITING)
