"""Find the table in a CSV or TSV file, however a spreadsheet saved it."""

import csv
import io
import unicodedata
import warnings
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from analysis import checks
from analysis.files import read_text
from analysis.runtime import CPU, require_memory

_LABEL_NAMES = ["label", "labels", "class", "target", "y"]
_TITLE_ROWS = 20  # At most this many may stand above the header.


def read(path: Path, labels: Sequence[str] | None) -> tuple[pd.DataFrame, list[str]]:
    """The rows, numbered as a spreadsheet numbers them, and the names of the label columns.

    Empty cells are NaN. A column is text, or numbers if it can only have a decimal point.
    """
    require_memory(
        16 * path.stat().st_size, CPU, f"Reading {path}", "Keep fewer rows, or use .npz."
    )
    text = read_text(path)
    wanted = [[*map(folded, labels)]] if labels else [[name] for name in _LABEL_NAMES]
    tops = {delimiter: _top_rows(text, delimiter) for delimiter in ",;\t|"}
    found = [
        (names, delimiter, above, header)
        for names in wanted
        for delimiter, rows in tops.items()
        for above, header in enumerate(rows)
        if {*names} <= {*header} and _heads(rows, above, is_guess=names != wanted[0])
    ]
    if not found:
        columns = max((row for rows in tops.values() for row in rows[:5]), key=len, default=[])
        missing = next((name for name in wanted[0] if name not in columns), wanted[0][0])
        unknown = checks.unknown("label column", missing, columns)
        raise ValueError(f"{path}: {unknown} Pass it as `label`, or to a notebook as `labels`.")
    names, delimiter, above, header = found[0]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"{path} has more than one column {repeated[0]!r}. Rename one.")
    return _below(path, text, delimiter, above, header, names), names


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", str(name)).replace("_", " ").split()).casefold()


def _top_rows(text: str, delimiter: str) -> list[list[str]]:
    rows = []
    try:
        for row in csv.reader(io.StringIO(text), delimiter=delimiter):
            rows.append([*map(folded, row)])
            if len(rows) > _TITLE_ROWS:
                break
    except csv.Error:  # The wrong delimiter, or a very long text.
        pass
    return rows


def _heads(rows: list[list[str]], above: int, is_guess: bool) -> bool:
    """A guessed name, such as y, may be a value. So no row above may be as full."""
    *titles, filled = (len([*filter(None, row)]) for row in rows[: above + 1])
    return filled > 1 and not (is_guess and filled <= max(titles, default=0))


def _below(
    path: Path, text: str, delimiter: str, above: int, header: list[str], labels: list[str]
) -> pd.DataFrame:
    names = [name or f"unnamed {i + 1}" for i, name in enumerate(header)]
    try:
        with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
            table = pd.read_csv(
                io.StringIO(text),
                sep=delimiter,
                skiprows=above + 1,
                names=names,
                index_col=False,
                dtype=dict.fromkeys(labels, str),
                # Beside semicolons 1.250 may be over a thousand, so no fraction is read yet.
                decimal="\x7f" if delimiter == ";" else ".",
                keep_default_na=False,
                na_values=[""],
                skip_blank_lines=False,
                low_memory=False,
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        problem = str(error).strip() if "line" in str(error) else f"row {above + 2} is too long"
        raise ValueError(
            f"{path}: {problem}. Check the quotes in that row; a cell with a comma needs them."
        ) from None
    table.index += above + 2
    for name in table.select_dtypes(exclude="number"):
        cells = table[name].astype("string").str.strip()
        table[name] = cells.mask(cells == "")
    table = table.dropna(how="all")
    if table.empty:
        raise ValueError(f"{path} has no rows below its header.")
    blank = [
        n for n, given in zip(names, header, strict=True) if not given and table[n].isna().all()
    ]
    return table.drop(columns=blank)
