"""Read a column's cells as numbers, dates or classes. What is unclear is refused with its place.

Text is parsed once for each different value, which keeps long tables quick.
"""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from numbers import Number
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format
from PIL import Image

from analysis.data.request import Request, listed

_GAPS = ["nan", "n/a", "#n/a", "null", "?", "#div/0!", "#value!", "#ref!"]
_MAYBE_GAPS = ["na", "none", "-", "--", ".", "–", "—"]  # Among words, they may be words.
GAP_SPELLINGS = [*_GAPS, *map(str.upper, _GAPS), "NaN", "NA"]

_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{1} '’]\d{{3}})+)(?:[{0}]\d*)?|[{0}]\d+)(?:e[+-]?\d+)?"
_WITH_MARK = {a: re.compile(_NUMBER.format(a, b)) for a, b in (".,", ",.")}
_UNIT = re.compile(r" ?(%|[$€£¥₹₩₽]|usd|eur|gbp|chf|jpy) ?")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d\d?)?")
_CLOCK = re.compile(
    r"(\d+)(?:[:h]([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?|(?= ?[ap]))"
    r"(?: ?([ap])\.?m\.?|z|(?<=:\d\d:\d\d)[+-]\d\d:\d\d)?"
)
_SECONDS_IN = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_LENGTH = r"(\d+(?:\.\d+)?) ?(ms|d(?:ays?)?|h(?:(?:ou)?rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)"
_DURATION = re.compile(rf"(?:pt?)?((?:{_LENGTH}[, t]*)+)(?P<clock>\d+:.*)?")
_SHORT_DATES = ["%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y"]  # pandas guesses none of these.
_SAMPLE = 1000
_LARGEST = np.finfo(np.float32).max


def folded(name: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").split()).casefold()


def is_number(cell: Any) -> bool:
    return bool(_marks(cell))


def is_numeric(column: pd.Series) -> bool:
    """Whether it is meant to hold numbers, though some cells may not."""
    if column.dtype.kind in "iuf":
        return True
    counts = Counter(first(column, _SAMPLE))
    given = {cell: n for cell, n in counts.items() if _plain(cell) == "none" or not _is_gap(cell)}
    return sum(n for cell, n in given.items() if is_number(cell)) > sum(given.values()) / 2


def holds_objects(column: pd.Series) -> bool:
    """Arrays or images, rather than single values."""
    kinds = np.ndarray | list | dict | Image.Image
    return column.dtype == object and any(isinstance(cell, kinds) for cell in first(column, 1))


def stacked(column: pd.Series) -> np.ndarray:
    def plain(cell: Any) -> Any:  # Arrow gives nested lists as arrays of arrays.
        return [*map(plain, cell)] if getattr(cell, "dtype", None) == np.dtype(object) else cell

    try:
        return np.array([*map(plain, column)])
    except ValueError:
        raise ValueError(f"the arrays in {column.name!r} differ in shape. Pad them.") from None


def has_leading_zeros(column: pd.Series) -> bool:
    """As codes have. Months and hours, always written with two digits, are quantities."""
    if column.dtype.kind in "iuf":
        return False
    given = [cell for cell in map(str, column.dropna().unique()) if not _is_gap(cell)]
    is_padded = any(re.fullmatch(r"0\d+", cell) for cell in given)
    return is_padded and all(map(str.isdigit, given)) and {*map(len, given)} != {2}


def strings(column: pd.Series) -> list[str]:
    """The cells of a column of text, or its categories; of any other column, none."""
    values = column.cat.categories if column.dtype == "category" else column
    is_text = pd.api.types.infer_dtype(values) == "string"
    return [cell for cell in values.tolist() if isinstance(cell, str)] if is_text else []


def decimal_mark(cells: Iterable[Any]) -> str:
    """The one that some cell needs while none needs the other, or "" if there is none such."""
    needed = {*map(_marks, {*cells})} & {".", ","}
    return needed.pop() if len(needed) == 1 else ""


def numbers(request: Request, column: pd.Series, table_mark: str) -> np.ndarray:
    """With NaN for gaps. The table's decimal mark serves where the column's cells leave it open."""
    if column.dtype.kind in "iuf":
        values = column.to_numpy(None if isinstance(column.dtype, np.dtype) else float)
    else:
        codes, cells = _distinct(column)
        given = cells[[not _is_gap(cell) for cell in cells.tolist()]]
        is_text = np.array([not isinstance(cell, Number) for cell in given.tolist()], bool)
        parsed = pd.Series(np.nan, cells.index)
        parsed[given.index[~is_text]] = given[~is_text].astype(float)
        parsed[given.index[is_text]] = _parsed(request, given[is_text].astype(str), table_mark)
        values = np.append(parsed, np.nan)[codes]
    if max(np.fmax.reduce(values), -float(np.fmin.reduce(values))) > _LARGEST:
        refuse(column, np.abs(values) > _LARGEST, "which is not finite in float32. Correct it")
    return values


def _parsed(request: Request, texts: pd.Series, table_mark: str) -> np.ndarray:
    bare = [*map(_bare, texts.tolist())]
    fits = {mark: [bool(form.fullmatch(c)) for c in bare] for mark, form in _WITH_MARK.items()}
    if not (marks := [mark for mark in fits if all(fits[mark])]):
        odd = np.logical_not(max(fits.values(), key=sum))
        refuse(texts, odd, "which is no number like the others. Correct it")
    mark = table_mark if table_mark in marks else marks[0]
    if len(marks) > 1 and any(unclear := ["." in c or "," in c for c in bare]):
        # Where every number has a point, the other reading only multiplies the column by 1,000.
        if not table_mark and any("." not in c and c != "0" for c in bare):
            why = "which may have decimals or a thousands separator. Save it without separators"
            refuse(texts, unclear, f"{why}, or as .xlsx")
        (request.note if table_mark else request.warn)(
            f"In {texts.name!r}, {texts[unclear].iloc[0]} is read with the decimal mark {mark!r}."
        )
    as_python = str.maketrans(mark, ".", " '’" + ",.".replace(mark, ""))
    values = np.array([float(cell.translate(as_python)) for cell in bare])
    units = np.array(["".join(_UNIT.findall(_plain(cell))) for cell in texts.tolist()])
    if not (has_unit := units != "").any():
        return values
    unit = units[at := has_unit.argmax()]
    if (other := (units != unit) & (has_unit | ((unit == "%") & (values != 0)))).any():
        refuse(texts, other, f"while others are in {unit}. Give the column one unit")
    values /= 100 if unit == "%" else 1
    request.note(f"In {texts.name!r}, {texts.iloc[at]} is read as {values[at]:g}.")
    return values


def dates(column: pd.Series) -> np.ndarray | None:
    """Days since 1970 with NaN for gaps, or None if it holds no dates."""
    if column.dtype.kind == "M":
        return _days(pd.to_datetime(column, utc=True))
    given = (str(cell) for cell in dict.fromkeys(first(column, _SAMPLE)) if not _is_gap(cell))
    some = pd.Series([*given][:20], dtype=str)
    if not re.search(r"\d\d", "".join(some)):
        return None
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(c, dayfirst=d) or "" for c in some for d in (False, True)}
    forms = [
        "ISO8601" if form.startswith("%Y-%m") else form
        for form in sorted(guesses) + _SHORT_DATES
        if "%y" in form.lower() and "%d" in form and not form.startswith(("%m.", "%Y-%d", "%Y/%d"))
    ]

    def read(cells: pd.Series, form: str) -> np.ndarray:
        return _days(pd.to_datetime(cells, format=form, errors="coerce", utc=True))

    if not (forms := [f for f in dict.fromkeys(forms) if np.isfinite(read(some, f)).mean() > 0.5]):
        return None
    codes, cells = _distinct(column)
    is_gap = np.array([*map(_is_gap, cells.tolist())])
    readings = [read(cells.astype(str), form) for form in forms]
    best = max(readings, key=lambda days: np.isfinite(days).sum())
    if (odd := np.isnan(best) & ~is_gap).any():
        refuse(cells, odd, "which is no date like the others. Write them all like 2024-01-31")
    for other in readings:
        if np.isfinite(other[~is_gap]).all() and (differs := (other != best) & ~is_gap).any():
            why = "a date whose day or month may come first. Write it like 2024-01-31, or `drop` it"
            refuse(cells, differs, why)
    return np.append(best, np.nan)[codes]


def seconds(column: pd.Series) -> np.ndarray | None:
    """Of durations, or since local midnight, with NaN for gaps. None if it holds no times."""
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy()
    some = [_plain(cell) for cell in {*first(column, 100)} if not _is_gap(cell)]
    # 3D, 5m and 1980s are no times.
    clear = [cell for cell in some if not re.fullmatch(r"[\d.]+ ?[dms]", cell)]
    if sum(np.isfinite(_in_seconds(cell)) for cell in clear) <= len(clear) / 2:
        return None
    codes, cells = _distinct(column)
    texts = [*map(_plain, cells.tolist())]
    values = np.array([*map(_in_seconds, texts)])
    if (odd := np.isnan(values) & [not _is_gap(text) for text in texts]).any():
        refuse(cells, odd, "which is no time like the others. Write them all like 13:05:00")
    short = [bool(re.fullmatch(r"\d+:\d\d", text)) for text in texts]
    if any(short) and any(re.fullmatch(r"\d+:\d\d:[\d.]+", text) for text in texts):
        refuse(cells, short, "which may begin with hours or minutes. Write them all like 13:05:00")
    return np.append(values, np.nan)[codes]


def _in_seconds(text: str) -> float:
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, rest = (float(part or 0) for part in clock.groups()[:3])
        hours = hours % 12 + (12 if clock[4] == "p" else 0) if clock[4] else hours
        return 3600 * hours + 60 * minutes + rest
    if lap := re.fullmatch(r"(\d+):([0-5]\d\.\d+)", text):
        return 60 * float(lap[1]) + float(lap[2])
    if not (found := _DURATION.fullmatch(text)):
        return np.nan
    lengths = re.findall(_LENGTH, found[1])
    total = sum(float(n) * _SECONDS_IN.get(unit, _SECONDS_IN[unit[0]]) for n, unit in lengths)
    return total + (_in_seconds(found["clock"]) if found["clock"] else 0)


def _days(moments: pd.Series) -> np.ndarray:
    return ((moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)


def classes(
    request: Request, column: pd.Series, known: Sequence[str] = (), is_label: bool = False
) -> tuple[np.ndarray, list[str]]:
    """The number of each cell's class, -1 for a gap, and the classes' names.

    A spelling that is `known` stays a class of its own.
    """
    codes, cells = _distinct(column)
    counts = Counter[str]()
    for cell, count in zip(cells.tolist(), np.bincount(codes + 1)[1:], strict=True):
        counts[str(cell)] += int(count)
    keys = {cell: _meaning(cell) for cell in sorted(counts, key=lambda c: (-counts[c], c))}
    keys = {cell: key for cell, key in keys.items() if key not in _GAPS}
    words = {cell for cell, key in keys.items() if isinstance(key, str) and cell not in known}
    is_stated = is_label and request.task == "classes" and not request.like
    if all(keys[cell] in ("na", "-", "") for cell in words):
        keys = {cell: key for cell, key in keys.items() if cell not in words}
    elif is_label and sum(counts[c] for c in words) < 0.1 * sum(counts[c] for c in keys):
        if not request.task:
            why = "which is no number like the others. Correct it, or pass task='classes'"
            refuse(cells, cells.astype(str).isin(words), why)
    elif is_label and "NA" in words and not is_stated and any(len(cell) > 2 for cell in words):
        if request.missing == "refuse":
            why = "which may be a class or a gap. Pass task='classes' or missing='impute'"
            refuse(cells, cells.astype(str) == "NA", why)
        del keys["NA"]
    elif "na" in keys.values():
        request.note(f"In {column.name!r}, NA is read as a name, and not as a missing value.")
    alike = defaultdict(list)
    for cell, key in keys.items():
        alike[key].append(cell)
    spellings: dict[str, list[str]] = {}
    for key, group in alike.items():
        apart = _kept_apart(group, counts, group if is_stated else known)
        if len(apart) > 1 and is_label and isinstance(key, str) and not request.task:
            raise ValueError(
                f"in {column.name!r}, {listed(apart)} may be one class or several. Spell them "
                "alike, or pass task='classes' to keep them apart."
            )
        spellings |= apart
    if merged := [" = ".join(group) for group in spellings.values() if len(group) > 1]:
        request.note(f"In {column.name!r}, spellings are merged: {listed(merged, spell=str)}.")
    are_numbers = all(isinstance(key, Decimal) for key in alike)
    found = sorted(spellings, key=lambda name: (keys[name] if are_numbers else 0, name))
    if getattr(column.dtype, "ordered", False) and not are_numbers:
        found = [name for name in map(str, column.cat.categories) if name in spellings]
    numbered = {cell: i for i, name in enumerate(found) for cell in spellings[name]}
    lookup = np.array([*(numbered.get(str(cell), -1) for cell in cells.tolist()), -1], np.int32)
    if are_numbers and len(found) == len(alike) and not known:
        kind = int if all(float(key).is_integer() for key in alike) else float
        found = [n if kind is int and n.isdigit() else str(kind(keys[n])) for n in found]
    return lookup[codes], found


def _kept_apart(group: list[str], counts: Counter[str], own: Sequence[str]) -> dict[str, list[str]]:
    """The classes among spellings that may mean one thing, given commonest first.

    A spelling used once or twice beside a much commoner one is a slip, unless it is one's `own`.
    """
    found: dict[str, list[str]] = {}
    for cell in group:
        is_slip = counts[cell] <= 2 and counts[group[0]] > 2 * counts[cell] and cell not in own
        same = [name for name in found if is_slip or _written(name) == _written(cell)]
        found.setdefault(same[0] if same else cell, []).append(cell)
    return found


def places(names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """Where each name is among the known ones, or else its one other spelling; -1 if nowhere."""
    exact = {name: i for i, name in enumerate(known)}
    keys = [*map(_meaning, known)]
    rivals = Counter([*keys, *map(_meaning, names)])
    loose = {key: i for i, key in enumerate(keys) if rivals[key] == 2}
    return np.array([exact.get(name, loose.get(_meaning(name), -1)) for name in names], int)


def _meaning(cell: str) -> Any:
    """The same for spellings that may mean one thing: a Decimal, or else the folded text."""
    text = folded(cell).rstrip(".")
    return Decimal(text.replace(",", ".")) if _PLAIN_NUMBER.fullmatch(text) else text


def _written(cell: str) -> str:
    """Without what never tells two classes apart: spacing, a final full stop, the .0 in 1.0."""
    text = " ".join(unicodedata.normalize("NFC", cell).split())
    if _PLAIN_NUMBER.fullmatch(text):
        return re.sub(r"\.0*$", "", text.replace(",", "."))
    return text.rstrip(".")


def refuse(column: pd.Series, wrong: Any, why: str) -> NoReturn:
    at = np.argmax(wrong)
    cell = "empty" if pd.isna(column.iloc[at]) else repr(str(column.iloc[at]))
    raise ValueError(f"row {column.index[at]}: {column.name!r} is {cell}, {why}.")


def _distinct(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each cell's place among the different values, -1 if empty; and those, at their first rows."""
    codes, values = pd.factorize(column.array)
    cells = column.take(np.maximum.accumulate(codes).searchsorted(np.arange(len(values))))
    return codes, cells.astype(object) if cells.dtype == "category" else cells


def first(column: pd.Series, count: int) -> list[Any]:
    given = column.array[:count]
    given = np.asarray(given) if column.dtype == object else given  # Quicker.
    return given[~pd.isna(given)].tolist() or column.dropna().iloc[:count].tolist()


def _plain(cell: Any) -> str:
    return unicodedata.normalize("NFKC", str(cell)).lower().replace("−", "-").strip()


def _is_gap(cell: Any) -> bool:
    return _plain(cell) in _GAPS + _MAYBE_GAPS


def _bare(cell: Any) -> str:
    """Without its unit, and with a sign for an accountant's brackets."""
    text, has_unit = _UNIT.subn("", _plain(cell))
    return f"-{text[1:-1]}" if has_unit and text[:1] + text[-1:] == "()" else text


def _marks(cell: Any) -> str:
    """The decimal marks with which it is a number."""
    text = _bare(str(cell)[:99])
    return "".join(mark for mark, form in _WITH_MARK.items() if form.fullmatch(text))
