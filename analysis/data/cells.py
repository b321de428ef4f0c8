"""Read a column's cells as numbers, dates or classes. What is unclear is refused with its place.

Text is parsed once for each different value, which keeps long tables quick.
"""

import unicodedata
import warnings
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from analysis.data.request import Request, listed

_GAPS = ["nan", "n/a", "#n/a", "null", "?", "#div/0!", "#value!", "#ref!"]
_MAYBE_GAPS = ["na", "none", "-", "--", ".", "–", "—"]  # Among words, they may be words.
GAP_SPELLINGS = [*_GAPS, *map(str.upper, _GAPS), "NaN", "NA"]

_NUMBER = r"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{1} '’]\d{{3}})+)(?:[{0}]\d*)?|[{0}]\d+)(?:e[+-]?\d+)?"
_WITH_MARK = {".": _NUMBER.format(".", ","), ",": _NUMBER.format(",", ".")}
_UNIT = r"\s*(%|[$€£¥₹₩₽]|usd|eur|gbp|chf|jpy)\s*"
_SHORT_DATES = ["%d/%m/%y", "%m/%d/%y", "%d.%m.%y", "%d-%b-%y"]  # pandas guesses none of these.
_SAMPLE = 1000


def folded(name: Any) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").split()).casefold()


def is_number(cells: pd.Series) -> pd.Series:
    return _bare(cells).str.fullmatch("|".join(_WITH_MARK.values()))


def is_numeric(column: pd.Series) -> bool:
    """Whether it is meant to hold numbers, though some cells may not."""
    if column.dtype.kind in "iuf":
        return True
    cells = column.dropna()[:_SAMPLE]
    return bool(is_number(cells[~_plain(cells).isin(_GAPS + _MAYBE_GAPS)]).mean() > 0.5)


def decimal_mark(column: pd.Series) -> str:
    """The one that some cell needs while none needs the other, or "" if there is none such."""
    if column.dtype.kind in "iuf":
        return "." * bool((column % 1 > 0).any())
    point, comma = map(_bare(column.dropna().drop_duplicates()).str.fullmatch, _WITH_MARK.values())
    needed = "." * bool((point & ~comma).any()) + "," * bool((comma & ~point).any())
    return needed if len(needed) == 1 else ""


def numbers(request: Request, column: pd.Series, table_mark: str) -> np.ndarray:
    """With NaN for gaps. The table's decimal mark serves where the column's cells leave it open."""
    if column.dtype.kind in "iuf":
        values = column.to_numpy(None if isinstance(column.dtype, np.dtype) else float)
    else:
        codes, cells = _distinct(column)
        is_text = cells.map(type).eq(str) if cells.dtype == object else cells.notna()
        parsed = pd.to_numeric(cells[~is_text], errors="coerce").reindex(cells.index)
        texts = cells[parsed.isna() & ~_plain(cells).isin(_GAPS + _MAYBE_GAPS)]
        parsed = parsed.astype(float).fillna(_parsed(request, texts, table_mark))
        values = np.append(parsed, np.nan)[codes]
    if (huge := np.abs(values) > np.finfo(np.float32).max).any():
        refuse(column, huge, "which is not finite in float32. Correct it")
    return values


def _parsed(request: Request, texts: pd.Series, table_mark: str) -> pd.Series:
    cells = _bare(texts)
    fits = {mark: cells.str.fullmatch(form) for mark, form in _WITH_MARK.items()}
    if not (marks := [mark for mark in fits if fits[mark].all()]):
        refuse(
            texts, ~max(fits.values(), key=np.sum), "which is no number like the others. Correct it"
        )
    mark = table_mark if table_mark in marks else marks[0]
    if len(marks) > 1 and (unclear := cells.str.contains("[.,]")).any():
        # Who writes 990 without decimals would not write 1.25 as 1.250.
        is_padded = cells[unclear].str.endswith("0").any() and not unclear.all()
        if not table_mark and (is_padded or cells.str.contains(",").any()):
            why = "which may have decimals or a thousands separator. Save it without separators"
            refuse(texts, unclear, f"{why}, or as .xlsx")
        (request.note if table_mark else request.warn)(
            f"In {texts.name!r}, {texts[unclear].iloc[0]} is read with the decimal mark {mark!r}."
        )
    cells = cells.str.replace("[, '’]" if mark == "." else "[. '’]", "", regex=True)
    values = cells.str.replace(",", ".").astype(float)
    if not (has_unit := (plain := _plain(texts)).str.count(_UNIT) > 0).any():
        return values
    unit = plain[has_unit][:1].str.extract(_UNIT).iloc[0, 0]
    needs_it = has_unit | ((unit == "%") & (values != 0))
    if (other := needs_it & ~plain.str.contains(unit, regex=False)).any():
        refuse(texts, other, f"while others are in {unit}. Give the column one unit")
    example, values = texts[has_unit].iloc[-1], values / (100 if unit == "%" else 1)
    request.note(f"In {texts.name!r}, {example} is read as {values[has_unit].iloc[-1]:g}.")
    return values


def dates(column: pd.Series) -> np.ndarray | None:
    """Days since 1970 with NaN for gaps, or None if it holds no dates."""
    if column.dtype.kind == "M":
        return _days(pd.to_datetime(column, utc=True))
    first = column.dropna()[:_SAMPLE].drop_duplicates().astype(str)[:20]
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(c, dayfirst=d) or "" for c in first for d in (False, True)}
    forms = [
        "ISO8601" if form.startswith("%Y-%m") else form
        for form in sorted(guesses) + _SHORT_DATES
        if "%y" in form.lower() and "%d" in form and not form.startswith(("%m.", "%Y-%d", "%Y/%d"))
    ]

    def read(cells: pd.Series, form: str) -> np.ndarray:
        return _days(pd.to_datetime(cells, format=form, errors="coerce", utc=True))

    if not (forms := [f for f in dict.fromkeys(forms) if np.isfinite(read(first, f)).mean() > 0.5]):
        return None
    codes, cells = _distinct(column)
    is_gap = _plain(cells).isin(_GAPS + _MAYBE_GAPS).to_numpy()
    readings = [read(cells.astype(str), form) for form in forms]
    best = max(readings, key=lambda days: np.isfinite(days).sum())
    if (odd := np.isnan(best) & ~is_gap).any():
        refuse(cells, odd, "which is no date like the others. Write them all like 2024-01-31")
    for other in readings:
        if np.isfinite(other[~is_gap]).all() and (differs := (other != best) & ~is_gap).any():
            why = "a date whose day or month may come first. Write it like 2024-01-31, or `drop` it"
            refuse(cells, differs, why)
    return np.append(best, np.nan)[codes]


def _days(moments: pd.Series) -> np.ndarray:
    return ((moments - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)


def classes(
    request: Request, column: pd.Series, exact: bool = False
) -> tuple[np.ndarray, list[str]]:
    """The number of each cell's class, -1 for a gap, and the classes' names.

    Unless `exact`, values that differ only in case and spacing are one, in its commonest spelling.
    """
    codes, cells = _distinct(column)
    cells, counts = cells.astype(str), np.bincount(codes + 1)[1:]
    plain = cells.map(folded).str.rstrip(".")
    values = pd.to_numeric(plain.str.replace(",", "."), errors="coerce")
    is_gap = plain.isin(_GAPS)
    if np.isfinite(values[~is_gap & ~plain.isin([*_MAYBE_GAPS, ""])]).all():
        is_gap |= plain.isin(["na", "-", ""])
    is_word = ~np.isfinite(values) & ~is_gap
    if is_word.any() and counts[is_word].sum() < 0.1 * counts[~is_gap].sum():
        refuse(cells, is_word, "which is no class. Correct it")
    if (plain[~is_gap] == "na").any():
        request.warn(f"In {column.name!r}, NA is read as a name, and not as a missing value.")
    kept = pd.DataFrame({"cell": cells, "count": counts, "key": plain})[~is_gap]
    kept = kept.sort_values(["count", "cell"], ascending=[False, True])
    if is_word.any():
        names = kept.cell if exact else kept.cell.groupby(kept.key).transform("first")
    elif (values[~is_gap] % 1 == 0).all():
        names = values[kept.index].astype(np.int64)
    else:
        names, written = values[kept.index].astype(str), kept.key.str.replace(",", ".")
        # 1.10 once beside 1.1 is a slip. Often, it is another class.
        is_second = names.duplicated() & ~written.duplicated()
        if (kept["count"][is_second] > (0 if exact else 2)).any():
            names = written
            request.warn(f"In {column.name!r}, {listed(sorted({*names}))} are classes as written.")
    groups = kept.cell[names.duplicated(keep=False)].groupby(names).agg(" = ".join)
    if len(groups):
        say = request.note if names.dtype.kind == "i" else request.warn
        say(
            f"In {column.name!r}, spellings are merged: {listed(groups, spell=str)}. If they "
            "differ, rename them, or for a label pass task='classes'."
        )
    if getattr(column.dtype, "ordered", False) and is_word.any():
        names = names.astype(pd.CategoricalDtype(column.cat.categories.astype(str)))
    numbered, found = pd.factorize(names.reindex(cells.index[~is_gap]), sort=True)
    lookup = np.full(len(cells) + 1, -1, np.int32)
    lookup[np.flatnonzero(~is_gap)] = numbered
    return lookup[codes], [*map(str, found)]


def refuse(column: pd.Series, wrong: Any, why: str) -> NoReturn:
    at = np.argmax(wrong)
    cell = "empty" if pd.isna(column.iloc[at]) else repr(str(column.iloc[at]))
    raise ValueError(f"row {column.index[at]}: {column.name!r} is {cell}, {why}.")


def _distinct(column: pd.Series) -> tuple[np.ndarray, pd.Series]:
    """Each cell's place among the different values, -1 if empty; and those, at their first rows."""
    codes, values = pd.factorize(column)
    firsts = np.maximum.accumulate(codes).searchsorted(np.arange(len(values)))
    cells = column.iloc[firsts]
    return codes, cells.astype(object) if cells.dtype == "category" else cells


def _plain(cells: pd.Series) -> pd.Series:
    return cells.astype(str).str.normalize("NFKC").str.lower().str.replace("−", "-").str.strip()


def _bare(cells: pd.Series) -> pd.Series:
    """Without a unit, and with a sign for an accountant's brackets."""
    cells = _plain(cells).str.replace(r"^\((.*[$€£¥].*)\)$", r"-\1", regex=True)
    return cells.str.replace(_UNIT, "", regex=True)
