"""Read a column's cells as numbers, dates or classes. What is unclear is refused with its place.

Text is parsed once for each different value, which keeps long tables quick.
"""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.tseries.api import guess_datetime_format

from analysis.data.containers import Request, listed

_GAPS = ["nan", "n/a", "#n/a", "null", "?", "#div/0!", "#value!", "#ref!"]
_MAYBE_GAPS = ["na", "none", "-", "--", ".", "–", "—"]  # Among words, they may be words.
GAP_SPELLINGS = [*_GAPS, *map(str.upper, _GAPS), "NaN", "NA"]

_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{1} '’]\d{{3}})+)(?:[{0}]\d*)?|[{0}]\d+)(?:e[+-]?\d+)?"
_WITH_MARK = {mark: re.compile(_NUMBER.format(mark, other)) for mark, other in (".,", ",.")}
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
_LARGEST = np.finfo(np.float32).max


def folded(name: object) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").split()).casefold()


def refuse(column: pd.Series, is_wrong: ArrayLike, why: str) -> NoReturn:
    at = np.argmax(is_wrong)
    cell = "empty" if pd.isna(column.iloc[at]) else repr(str(column.iloc[at]))
    raise ValueError(f"row {column.index[at]}: {column.name!r} is {cell}, {why}.")


def first(column: pd.Series, count: int = 1000) -> list[Any]:
    return column[:count].dropna().tolist() or column.dropna()[:count].tolist()


def strings(column: pd.Series) -> list[str]:
    """The cells that are text, or the categories that are."""
    values = column.cat.categories if column.dtype == "category" else column
    return [cell for cell in values.tolist() if isinstance(cell, str)]


def is_numeric(column: pd.Series) -> bool:
    """Whether it is meant to hold numbers or times, though some cells may not."""
    if column.dtype.kind in "iuf":
        return True
    counts = Counter(first(column))
    given = {cell: n for cell, n in counts.items() if _plain(cell) == "none" or not _is_gap(cell)}
    n_numbers = sum(n for cell, n in given.items() if decimal_marks(cell))
    return n_numbers > sum(given.values()) / 2 or holds_times(column)


def holds_times(column: pd.Series) -> bool:
    some = [_plain(cell) for cell in {*first(column, 100)} if not _is_gap(cell)]
    clear = [cell for cell in some if not re.fullmatch(r"[\d.]+ ?[dms]", cell)]  # Not 3D or 1980s.
    return sum(np.isfinite(_seconds(cell)) for cell in clear) > len(clear) / 2


def has_leading_zeros(column: pd.Series) -> bool:
    """As codes have. Months and hours, always written with two digits, are quantities."""
    given = [] if column.dtype.kind in "iuf" else [*map(str, _given(column))]
    is_padded = any(re.fullmatch(r"0\d+", cell) for cell in given)
    return is_padded and all(map(str.isdigit, given)) and {*map(len, given)} != {2}


def decimal_marks(cell: object) -> str:
    """Those with which it is a number: none, one or both."""
    text = _bare(str(cell)[:99])
    return "".join(mark for mark, form in _WITH_MARK.items() if form.fullmatch(text))


def decimal_mark(cells: Iterable[object]) -> str:
    """The one that some cell needs while none needs the other, or "" if there is none such."""
    needed = {*map(decimal_marks, {*cells})} & {".", ","}
    return needed.pop() if len(needed) == 1 else ""


def numbers(request: Request, column: pd.Series, table_mark: str) -> np.ndarray:
    """With NaN for gaps. Times are in seconds, of a duration or since local midnight."""
    if column.dtype.kind in "iuf":
        values = column.to_numpy(None if isinstance(column.dtype, np.dtype) else float)
    elif holds_times(column):
        values = _times(request, column)
    else:
        values = _written_numbers(request, column, table_mark)
    if max(np.fmax.reduce(values), -float(np.fmin.reduce(values))) > _LARGEST:
        refuse(column, np.abs(values) > _LARGEST, "which is not finite in float32. Correct it")
    return values


def _written_numbers(request: Request, column: pd.Series, table_mark: str) -> np.ndarray:
    """The table's decimal mark serves where the column's cells leave it open."""
    texts = [cell for cell in _given(column) if isinstance(cell, str)]
    needing = Counter(map(decimal_marks, texts))
    is_settled = needing["."] or needing[","]
    mark = max(".,", key=needing.__getitem__) if is_settled else table_mark or "."
    why = "which is no number like the others. Correct it"
    values = _parsed(column, lambda cell: _number(cell, mark), why)
    unclear = [text for text in texts if "." in text or "," in text]
    if unclear and not is_settled:
        # Where every number has a point, the other reading only multiplies the column by 1,000.
        if not table_mark and any("." not in text and _bare(text) != "0" for text in texts):
            why = "which may have decimals or a thousands separator. Save it without separators"
            refuse(column, column.isin(unclear), f"{why}, or as .xlsx")
        tell = request.note if table_mark else request.warn
        tell(f"In {column.name!r}, {unclear[0]} is read with the decimal mark {mark!r}.")
    units = {text: "".join(_UNIT.findall(_plain(text))) for text in texts}
    if example := next(filter(units.get, texts), None):
        unit = units[example]
        others = [text for text in texts if units[text] != unit]
        # A bare number may be an amount in the same currency, but only 0 is surely a percentage.
        if odd := [text for text in others if units[text] or (unit == "%" and _number(text, mark))]:
            refuse(column, column.isin(odd), f"while others are in {unit}. Give them one unit")
        request.note(f"In {column.name!r}, {example} is read as {_number(example, mark):g}.")
    return values


def _number(cell: object, mark: str) -> float:
    if isinstance(cell, Real):
        return float(cell)
    text = _bare(cell)
    if not _WITH_MARK[mark].fullmatch(text):
        return np.nan
    value = float(re.sub(rf"[^-+e\d{mark}]", "", text).replace(",", "."))
    return value / 100 if "%" in _plain(cell) else value


def _times(request: Request, column: pd.Series) -> np.ndarray:
    values = _parsed(column, _seconds, "which is no time like the others. Write it like 13:05:00")
    given = _given(column)
    short = [cell for cell in given if re.fullmatch(r"\d+:\d\d", str(cell))]
    if short and any(re.fullmatch(r"\d+:\d\d:[\d.]+", str(cell)) for cell in given):
        why = "which may begin with hours or minutes. Write them all like 13:05:00"
        refuse(column, column.isin(short), why)
    request.note(f"In {column.name!r}, {given[0]} is read as {_seconds(given[0]):g} seconds.")
    return values


def _seconds(cell: object) -> float:
    if isinstance(cell, pd.Timedelta):
        return cell.total_seconds()
    text = _plain(cell)
    if clock := _CLOCK.fullmatch(text):
        hours, minutes, rest = (float(part or 0) for part in clock.groups()[:3])
        if clock[4]:
            hours = hours % 12 + (12 if clock[4] == "p" else 0)
        return 3600 * hours + 60 * minutes + rest
    if lap := re.fullmatch(r"(\d+):([0-5]\d\.\d+)", text):
        return 60 * float(lap[1]) + float(lap[2])
    if not (found := _DURATION.fullmatch(text)):
        return np.nan
    lengths = re.findall(_LENGTH, found[1])
    total = sum(float(n) * _SECONDS_IN.get(unit, _SECONDS_IN[unit[0]]) for n, unit in lengths)
    return total + (_seconds(found["clock"]) if found["clock"] else 0)


def date_formats(column: pd.Series) -> list[str]:
    """Those that fit most of its first cells. A column without any holds no dates."""
    some = [str(cell) for cell in dict.fromkeys(first(column)) if not _is_gap(cell)][:20]
    if not re.search(r"\d\d", "".join(some)):
        return []
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(c, dayfirst=d) or "" for c in some for d in (False, True)}
    forms = dict.fromkeys(
        "ISO8601" if form.startswith("%Y-%m") else form
        for form in sorted(guesses) + _SHORT_DATES
        if "%y" in form.lower() and "%d" in form and not form.startswith(("%m.", "%Y-%d", "%Y/%d"))
    )
    return [form for form in forms if np.isfinite(_days(some, form)).mean() > 0.5]


def dates(column: pd.Series) -> np.ndarray:
    """Days since 1970, with NaN for gaps."""
    if column.dtype.kind == "M":
        return _days(column, None)
    given = _given(column)
    readings = [_days([*map(str, given)], form) for form in date_formats(column) or ["ISO8601"]]
    best = max(readings, key=lambda days: np.isfinite(days).sum())
    why = "which is no date like the others. Write them all like 2024-01-31"
    values = _parsed(column, dict(zip(given, best, strict=True)).__getitem__, why)
    for other in readings:
        if np.isfinite(other).all() and (other != best).any():
            why = "a date whose day or month may come first. Write it like 2024-01-31, or `drop` it"
            refuse(column, column == given[np.argmax(other != best)], why)
    return values


def _days(cells: list[str] | pd.Series, form: str | None) -> np.ndarray:
    moments = pd.to_datetime(cells, format=form, errors="coerce", utc=True)
    return ((moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)


def classes(
    request: Request, column: pd.Series, known: Sequence[str], is_label: bool = False
) -> tuple[np.ndarray, list[str]]:
    """The number of each cell's class, -1 for a gap, and the classes' names.

    A spelling that is `known` stays a class of its own.
    """
    codes, values = pd.factorize(column)
    texts, counts = [*map(str, values.tolist())], Counter[str]()
    for text, count in zip(texts, np.bincount(codes + 1)[1:].tolist(), strict=True):
        counts[text] += count
    is_stated = is_label and request.task == "classes" and not request.like
    alike = defaultdict(list)  # The spellings of each meaning, commonest first.
    for text in _without_gaps(request, column, counts, known, is_label):
        alike[_meaning(text)].append(text)
    spellings: dict[str, list[str]] = {}
    for meaning, group in alike.items():
        apart = _kept_apart(group, counts, group if is_stated else known)
        if len(apart) > 1 and is_label and isinstance(meaning, str) and not request.task:
            raise ValueError(
                f"in {column.name!r}, {listed(apart)} may be one class or several. Spell them "
                "alike, or pass task='classes' to keep them apart."
            )
        spellings |= apart
    if merged := [" = ".join(group) for group in spellings.values() if len(group) > 1]:
        request.note(f"In {column.name!r}, spellings are merged: {listed(merged, spell=str)}.")
    names = sorted(spellings)
    are_numbers = all(isinstance(meaning, Decimal) for meaning in alike)
    if are_numbers:
        names.sort(key=_meaning)
    elif getattr(column.dtype, "ordered", False):
        names = [name for name in map(str, column.cat.categories) if name in spellings]
    numbered = {text: i for i, name in enumerate(names) for text in spellings[name]}
    lookup = np.array([*(numbered.get(text, -1) for text in texts), -1], np.int32)
    if are_numbers and len(names) == len(alike) and not known:  # Then 1,0 and 1.0 are named 1.
        kind = int if all(float(meaning).is_integer() for meaning in alike) else float
        names = [n if kind is int and n.isdigit() else str(kind(_meaning(n))) for n in names]
    return lookup[codes], names


def _without_gaps(
    request: Request, column: pd.Series, counts: Counter[str], known: Sequence[str], is_label: bool
) -> list[str]:
    """The spellings that name a class, commonest first. NA does so only among other words."""
    texts = [text for text in counts if _meaning(text) not in _GAPS]
    texts.sort(key=lambda text: (-counts[text], text))
    words = {text for text in texts if isinstance(_meaning(text), str) and text not in known}
    if all(_meaning(word) in ("na", "-", "") for word in words):
        return [text for text in texts if text not in words]
    are_few = sum(counts[word] for word in words) < 0.1 * sum(counts[text] for text in texts)
    if is_label and are_few and not request.task:
        why = "which is no number like the others. Correct it, or pass task='classes'"
        refuse(column, column.astype(str).isin(words), why)
    is_open = is_label and not are_few and (request.task != "classes" or request.like)
    if is_open and "NA" in words and max(map(len, words)) > 2:
        if not request.imputes:
            why = "which may be a class or a gap. Pass task='classes' or missing='impute'"
            refuse(column, column == "NA", why)
        texts.remove("NA")
    elif "na" in map(_meaning, texts):
        request.note(f"In {column.name!r}, NA is read as a name, and not as a missing value.")
    return texts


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
    rivals = Counter(map(_meaning, [*known, *names]))
    loose = {_meaning(name): i for i, name in enumerate(known) if rivals[_meaning(name)] == 2}
    return np.array([exact.get(name, loose.get(_meaning(name), -1)) for name in names], int)


def _meaning(cell: str) -> Decimal | str:
    """The same for spellings that may mean one thing."""
    text = folded(cell).rstrip(".")
    return Decimal(text.replace(",", ".")) if _PLAIN_NUMBER.fullmatch(text) else text


def _written(cell: str) -> str:
    """Without what never tells two classes apart: spacing, a final full stop, the .0 in 1.0."""
    text = " ".join(unicodedata.normalize("NFC", cell).split())
    if _PLAIN_NUMBER.fullmatch(text):
        return re.sub(r"\.0*$", "", text.replace(",", "."))
    return text.rstrip(".")


def _parsed(column: pd.Series, parse: Callable[[Any], float], why: str) -> np.ndarray:
    """With NaN for gaps. Any other cell for which `parse` gives NaN is refused."""
    codes, distinct = pd.factorize(column)
    cells = {i: cell for i, cell in enumerate(distinct.tolist()) if not _is_gap(cell)}
    values = np.full(len(distinct) + 1, np.nan)  # The code of an empty cell is -1.
    values[[*cells]] = [*map(parse, cells.values())]
    if odd := [i for i in cells if np.isnan(values[i])]:
        refuse(column, codes == odd[0], why)
    return values[codes]


def _given(column: pd.Series) -> list[Any]:
    """The different cells that are no gaps."""
    return [cell for cell in column.dropna().unique().tolist() if not _is_gap(cell)]


def _plain(cell: object) -> str:
    return unicodedata.normalize("NFKC", str(cell)).lower().replace("−", "-").strip()


def _is_gap(cell: object) -> bool:
    return _plain(cell) in _GAPS + _MAYBE_GAPS


def _bare(cell: object) -> str:
    """Without its unit, and with a sign for an accountant's brackets."""
    text, has_unit = _UNIT.subn("", _plain(cell))
    return f"-{text[1:-1]}" if has_unit and text[:1] + text[-1:] == "()" else text
