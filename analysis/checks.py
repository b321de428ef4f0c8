"""Argument checks whose errors name the cause and the fix."""

import math
import reprlib
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any


class DivergedWarning(RuntimeWarning):
    """Training blew up, so no claim can rest on that network."""


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among the known ones."""
    names = list(known)
    close = get_close_matches(str(name), names, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return f"Unknown {kind} {name!r}.{guess} Choose from: {listed}."


def one_of(kind: str, name: Any, known: Iterable[str]) -> str:
    names = list(known)
    if name not in names:
        raise ValueError(unknown(kind, name, names))
    return name


def whole(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise ValueError(f"{name} {over_limit(int(value), most)}")
    return int(value)


def over_limit(value: float, most: float) -> str:
    shown = f"{value:,}" if abs(value) < 1e20 else reprlib.repr(value)
    return f"is {shown}, over the limit of {most:,}. Lower it."


def shape(name: str, value: Any) -> tuple[int, ...]:
    sizes = value if isinstance(value, Iterable) else [value]
    return tuple(whole(f"Each size in {name}", size) for size in sizes)


def real(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, closed: bool = False
) -> float:
    """A finite number between `low` and `high`, which count as inside if `closed`."""
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        number = float(value)
        if low < number < high or (closed and number in (low, high)):
            return number
    raise ValueError(f"{name} must be a number {span(low, high, closed)}, not {value!r}.")


def span(low: float, high: float, closed: bool) -> str:
    above, below = ("at least", "at most") if closed else ("above", "below")
    return f"{above} {low:g}" + (f" and {below} {high:g}" if math.isfinite(high) else "")
