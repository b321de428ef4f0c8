"""Rules for parameters. Each takes a name and a value, and returns the value or raises.

papermill hands over `1e-3`, `false` and `[1,2]` as text, so rules read text for what it says.
"""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from analysis import checks, models
from analysis.models import factories

Rule = Callable[[str, Any], Any]

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def whole(least: int = 1) -> Rule:
    return lambda name, value: checks.whole(name, _number(value), least)


def real(low: float = 0, high: float = float("inf"), *, closed: bool = False) -> Rule:
    return lambda name, value: checks.real(name, _number(value), low, high, closed=closed)


def choice(options: Iterable[str]) -> Rule:
    known = list(options)
    return lambda name, value: checks.one_of(name, value, known)


def optional(rule: Rule) -> Rule:
    return lambda name, value: None if str(value).lower() in ("none", "null") else rule(name, value)


def many(rule: Rule, *, spaces: bool = True) -> Rule:
    """A list, given as one, as `[1, 2]`, `1,2`, a single value, or with `spaces` as `1 2`."""

    def check(name: str, value: Any) -> list[Any]:
        if isinstance(value, str):
            entries = re.split(r"[,\s]" if spaces else ",", value.strip().strip("[]()"))
            value = [entry.strip().strip("'\"") for entry in entries if entry.strip()]
        values = [rule(name, v) for v in (value if isinstance(value, Iterable) else [value])]
        if not values or len(set(values)) < len(values):
            raise ValueError(f"{name} must list one or more different values, not {values}.")
        return values

    return check


def several(rule: Rule) -> Rule:
    """A list of two or more values to compare, in rising order."""

    def check(name: str, value: Any) -> list[Any]:
        if len(values := sorted(many(rule)(name, value))) < 2:
            raise ValueError(f"{name} must list two or more values to compare, not {values}.")
        return values

    return check


def some_of(options: Iterable[str]) -> Rule:
    """A list of the options, or `all`."""
    known = list(options)

    def check(name: str, value: Any) -> list[str]:
        chosen = many(choice([*known, "all"]))(name, value)
        return [option for option in known if option in chosen or "all" in chosen]

    return check


def flag(name: str, value: Any) -> bool:
    if str(value).lower() not in _FLAGS:
        raise ValueError(f"{name} must be true or false, not {value!r}.")
    return _FLAGS[str(value).lower()]


def text(name: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | os.PathLike) or value == "":
        raise ValueError(f"{name} must be text, not {value!r}. With papermill, pass it with -r.")
    return str(value)


def model(name: str, value: Any) -> str:
    """A model that every run uses, so the Study also checks that it takes the data."""
    return any_model(name, value)


def any_model(name: str, value: Any) -> str:
    if models.is_own(chosen := text(name, value)):
        try:
            factories.find(chosen)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return chosen


def zoo_name(name: str, value: Any) -> str:
    return checks.one_of(name, value, models.ZOO)


def image_size(name: str, value: Any) -> int | str:
    return "auto" if value == "auto" else checks.whole(f"{name}, unless auto,", _number(value))


def own_files() -> dict[str, Rule]:
    """For the parameters that describe your own model and data, which every notebook has."""
    return {
        **dict.fromkeys(["weights", "tokenizer"], optional(text)),
        "labels": optional(many(text, spaces=False)),
        "image_size": image_size,
        "text_length": whole(),
        "estimate": flag,
    }


def file_name(name: str, value: Any) -> str:
    if Path(stem := text(name, value)).name != stem:
        raise ValueError(f"{name} must be a plain name, not {value!r}. Put folders in output_dir.")
    return stem


def folder(name: str, value: Any) -> str:
    """One that can be written to, which is better learnt before the work than after it."""
    path = Path(text(name, value)).expanduser().absolute()
    existing = next(part for part in [path, *path.parents] if part.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ValueError(f"{name}: {existing} is not a folder you can write to. Choose another.")
    return str(value)


def _number(value: Any) -> Any:
    if isinstance(value, str):
        for kind in (int, float):
            with suppress(ValueError):
                return _number(kind(value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
