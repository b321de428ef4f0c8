"""The kinds of parameter, as pydantic types. One declaration checks a value and makes its control.

papermill and the controls hand over `1e-3`, `false` and `[1,2]` as text, which means what it says.
"""

import math
import os
import re
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from analysis import checks, models
from analysis.models import factories, normalisation

_WIDEST = 16_384
# Of a whole number, by the end of its parameter's name: `cnn_steps` and `widths` have theirs too.
_LIMITS = {
    "repeats|depths?|heads": 1000,
    "members|runs|candidates|rounds|slices|checkpoints|directions|indices|k": 10_000,
    "widths?": _WIDEST,
    "epochs|lengths?|context": 100_000,
    "models|points|batch|batch_size|probe_size": 1_000_000,
    "steps?": 10_000_000,
    "seeds?": 2**63 - 1,
}
_OTHER_LIMIT = 100_000_000
_MOST_NUMBERS = 1000  # In one list. Each is a point to compute.
_LARGEST_FLOAT32 = 3.4e38
_IN_BRACKETS = re.compile(r"\[((?:[^][]|\[[^][]*\])*)\]|\(((?:[^()]|\([^()]*\))*)\)")
_ENTRY = r""""[^"]*"|'[^']*'|(?:\([^)]*\)|[^{separators}])+"""


def _kind(base: Any, phrase: str, read: Callable[[Any], Any] = lambda v: v, **limits: Any) -> Any:
    def explained(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(read(value))
        except ValidationError:
            shown = reprlib.repr(value)
            options = re.findall(r"\w+", phrase.partition(":")[2])
            close = get_close_matches(shown.strip("'"), options, n=1)
            guess = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"must be {phrase}, not {shown}.{guess}") from None

    return Annotated[base, Field(**limits), pydantic.WrapValidator(explained)]


def _number(value: Any) -> Any:
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return _number(kind(value))
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, float) and value.is_integer() else value


def whole(least: int = 1, most: int | None = None) -> Any:
    """Without `most`, its limit goes by the parameter's name."""

    def limited(value: int, about: pydantic.ValidationInfo) -> int:
        name = about.field_name or (about.context or {}).get("name", "")
        named = (limit for ends, limit in _LIMITS.items() if re.search(f"(^|_)({ends})$", name))
        return _up_to(most or next(named, _OTHER_LIMIT), value)

    kind = _kind(int, f"a whole number of at least {least}", _number, ge=least, strict=True)
    return Annotated[kind, AfterValidator(limited)]


def _up_to(most: float, value: Any) -> Any:
    if abs(value) > most:
        raise ValueError(checks.over_limit(value, most))
    return value


def real(low: float = 0, high: float = math.inf, *, closed: bool = False) -> Any:
    """A finite number between `low` and `high`, which count as inside if `closed`."""
    phrase = f"a number {checks.span(low, high, closed)}"
    limits = {"ge" if closed else "gt": low}
    if math.isfinite(high):
        limits["le" if closed else "lt"] = high
    kind = _kind(float, phrase, _number, strict=True, allow_inf_nan=False, **limits)
    return Annotated[kind, AfterValidator(lambda value: _up_to(_LARGEST_FLOAT32, value))]


def choice(options: Iterable[str]) -> Any:
    known: Any = tuple(options)
    return _kind(Literal[known], f"one of these: {', '.join(known)}")


def optional(kind: Any) -> Any:
    def read(value: Any) -> Any:
        is_none = isinstance(value, str) and value.strip().lower() in ("none", "null")
        return None if is_none else value

    return Annotated[kind | None, BeforeValidator(read)]


def many(kind: Any, *, spaces: bool = True) -> Any:
    """A list, given as one, as `[1, 2]`, `1,2`, a single value, or with `spaces` as `1 2`."""
    entry = _ENTRY.format(separators=", " if spaces else ",")

    def read(value: Any) -> list[Any]:
        if not isinstance(value, str):
            return list(value) if isinstance(value, Iterable) else [value]
        enclosed = _IN_BRACKETS.fullmatch(value.strip())
        inside = enclosed[enclosed.lastindex or 0] if enclosed else value
        entries = re.findall(rf"\s*({entry})", inside)
        return [re.sub(r"""^(['"])(.*)\1$""", r"\2", e.strip()) for e in entries if e.strip()]

    def different(values: list[Any]) -> list[Any]:
        if not values or len({*values}) < len(values):
            raise ValueError(f"must list one or more different values, not {reprlib.repr(values)}.")
        if len(values) > _MOST_NUMBERS and not isinstance(values[0], str):
            raise ValueError(f"lists {len(values):,} values, over the limit of {_MOST_NUMBERS:,}.")
        return values

    return Annotated[list[kind], BeforeValidator(read), AfterValidator(different)]


def several(kind: Any) -> Any:
    """A list of two or more values to compare, which comes back in rising order."""

    def comparable(values: list[Any]) -> list[Any]:
        if len(values) < 2:
            raise ValueError(f"must list two or more values to compare, not {values}.")
        return sorted(values)

    return Annotated[many(kind), AfterValidator(comparable)]


def _as_text(value: Any) -> Any:
    return str(value) if type(value) is int or isinstance(value, os.PathLike) else value


def _model(name: str) -> str:
    if models.is_own(name):
        factories.find(name)
    return name


def _file_name(name: str) -> str:
    if Path(name).name != name:
        raise ValueError(f"must be a plain name, not {name!r}. Put folders in output_dir.")
    if sys.platform == "win32" and (found := re.search(r'[<>:"|?*]', name)):
        raise ValueError(f"holds {found[0]!r}, which Windows allows in no file's name.")
    return name


def _folder(name: str) -> str:
    """One that can be written to, which is better learnt before the work than after it."""
    path = Path(name).expanduser().absolute()
    existing = next(part for part in [path, *path.parents] if part.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise ValueError(f"lies in {existing}, which is not a folder you can write to.")
    return name


def _pairs(value: Any) -> dict[str, str]:
    """A mapping, or text such as `a=b, c=d`."""
    if isinstance(value, Mapping):
        return {str(key): str(own) for key, own in value.items()}
    entries = value.split(",") if isinstance(value, str) else [*map(str, value)]
    if not all("=" in entry for entry in entries):
        raise ValueError(f"must be pairs such as 'cat=tabby, dog=beagle', not {value!r}.")
    return {a.strip(): b.strip() for a, _, b in (entry.partition("=") for entry in entries)}


InputScale: Any = Annotated[str | list[float], BeforeValidator(normalisation.parsed)]
Whole: Any = whole()
Positive: Any = real()
Share: Any = real(0, 1)
Flag: Any = _kind(bool, "true or false")
Series: Any = _kind(
    bool | Literal["channels_first", "channels_last"],
    "true, false, channels_first or channels_last",
)
Text: Any = _kind(str, "text (with papermill, pass it with -r)", _as_text, min_length=1)
Source: Any = Annotated[Text, Field(json_schema_extra={"watched": "file"})]  # A name or a path.
Model: Any = Annotated[Text, AfterValidator(_model), Field(json_schema_extra={"watched": "model"})]
Pairs: Any = Annotated[dict[str, str], BeforeValidator(_pairs)]
TrainedModel: Any = Annotated[Text, Field(json_schema_extra={"watched": "model"})]
FileName: Any = Annotated[Text, AfterValidator(_file_name)]
Folder: Any = Annotated[Text, AfterValidator(_folder)]
ImageSize: Any = _kind(
    Literal["auto"] | whole(most=_WIDEST),
    f"auto, or a whole number from 1 to the limit of {_WIDEST:,}",
)


def problems(error: ValidationError, name: str = "") -> str:
    """A line for each, which begins with its parameter's name."""
    lines = []
    for found in error.errors():
        subject = name or next(iter(found["loc"]), "")
        text = str(found.get("ctx", {}).get("error", found["msg"]))
        if found["type"] == "missing":
            text = "is not set. Define it in the parameters cell and run that."
        lines.append(f"{subject}{'' if text[0].islower() else ':'} {text}" if subject else text)
    return "\n".join(dict.fromkeys(lines))
