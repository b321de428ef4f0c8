"""Find the table in a file. pandas reads it; only the search for its header is ours."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import pandas as pd

from analysis import checks
from analysis.data import cells
from analysis.data.containers import Request, listed, reserve
from analysis.files import read_text

_WORKBOOKS, _COLUMNAR = {".xlsx", ".xlsm", ".xls", ".ods"}, {".parquet", ".feather"}
_RECORDS = {".json", ".jsonl", ".ndjson"}
SUFFIXES = {".csv", ".tsv", *_WORKBOOKS, *_COLUMNAR, *_RECORDS}
TEXT_NAMES = ["text", "review", "sentence"]
INPUT_NAMES = [*TEXT_NAMES, "image", "file", "filename", "path"]
WIDE = 2000  # From this many columns, the work for each one counts.

_LABEL_NAMES = ["label", "labels", "class", "target", "y"]
_TITLE_ROWS = 20  # At most this many may stand above the header.
_TOP_ROWS = _TITLE_ROWS + 9  # Those, the header, and a few rows to check it against.
_SAMPLE = 1000  # Rows from which the decimal mark and the memory needed are told.
_FEWER = "Keep fewer rows, or use .npz."

Rows = list[list[str]]


class Sheet(NamedTuple):
    """Rows are numbered as a spreadsheet numbers them, or in Python from 0."""

    table: pd.DataFrame
    labels: list[str]
    decimal: str = ""  # The mark that the first rows settle, if they do.


def read(request: Request, path: Path) -> Sheet:
    suffix = path.suffix.lower()
    if suffix in _COLUMNAR:
        return of_frame(request, _columnar(path))
    if suffix in _RECORDS:
        sheet = of_frame(request, _records(path))
        sheet.table.index += 1
        return sheet
    return _workbook(request, path) if suffix in _WORKBOOKS else _delimited(request, path)


def of_frame(request: Request, frame: pd.DataFrame) -> Sheet:
    if any(frame.index.names):
        request.note(f"The index {listed(frame.index.names)} is not used as an input.")
    _, _, names, labels = _header(request, {"": [[*frame.columns]]})
    return Sheet(frame.set_axis(names, axis=1).reset_index(drop=True), labels)


def _records(path: Path) -> pd.DataFrame:
    """An object on each line, a list of objects, or the object that a DataFrame writes."""
    reserve(12 * path.stat().st_size, f"Reading {path}", _FEWER)
    try:  # With commas between them, objects on lines of their own make a list.
        values = json.loads("[" + re.sub(r"\}(?=\s*\n\s*\{)", "},", read_text(path)) + "]")
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is no whole JSON ({error}). Correct that line.") from None
    found = values[0] if len(values) == 1 else values
    if isinstance(found, dict):
        lists = [v for v in found.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        if {"columns", "data"} <= found.keys() and not lists:
            return pd.DataFrame(found["data"], columns=found["columns"])
        if not lists and all(isinstance(column, list | dict) for column in found.values()):
            return pd.DataFrame(found)
        found = lists[0] if len(lists) == 1 else None
    if not isinstance(found, list) or not all(isinstance(record, dict) for record in found):
        raise ValueError("it is no single list of records. Save one JSON object for each example.")
    return pd.json_normalize(found)


def _columnar(path: Path) -> pd.DataFrame:
    kind = path.suffix.lower()[1:]
    with _library_errors(path, "pyarrow"):
        from pyarrow import dataset, ipc, parquet

        if kind == "parquet":
            file = parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
            some = next(file.iter_batches(_SAMPLE, use_threads=False))
        else:
            some = ipc.open_file(path).get_batch(0)
        n_bytes = dataset.dataset(path, format=kind).count_rows() * some.nbytes / len(some)
    reserve(2.95 * n_bytes, f"Reading {path}", _FEWER)
    with _library_errors(path, "pyarrow"):
        return pd.read_parquet(path) if kind == "parquet" else pd.read_feather(path)


def _workbook(request: Request, path: Path) -> Sheet:
    n_bytes = 10.0 * path.stat().st_size
    if zipfile.is_zipfile(path):
        with _library_errors(path, "python-calamine"), zipfile.ZipFile(path) as packed:
            n_bytes = 3.2 * sum(member.file_size for member in packed.infolist())
    reserve(n_bytes, f"Reading {path}", _FEWER)
    with _library_errors(path, "python-calamine"):
        book = pd.read_excel(
            path, None, header=None, dtype=object, keep_default_na=False, engine="calamine"
        )
    tops = {title: sheet[:_TOP_ROWS].values.tolist() for title, sheet in book.items()}
    title, above, names, labels = _header(request, tops)
    if others := [other for other in book if other != title and tops[other]]:
        request.warn(f"The sheet {title!r} is read, and not {listed(others)}.")
    table = book[title][above:].set_axis(names, axis=1)
    table.index += 1
    return Sheet(table.mask(table == "").infer_objects(), labels)


@contextmanager
def _library_errors(path: Path, package: str) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise ValueError(f"{path} needs one more package: pip install {package}") from None
    except Exception as error:  # Each format's reader has its own kinds.
        raise ValueError(
            f"{path} is empty or no whole {path.suffix} file ({error}). Save it again."
        ) from None


def _delimited(request: Request, path: Path) -> Sheet:
    opened = _opener(path)

    def top(delimiter: str, count: int) -> Rows:
        rows: Rows = []
        # The wrong delimiter, or a very long text, ends it early.
        with io.TextIOWrapper(opened(), "utf-8") as file, suppress(csv.Error):
            rows.extend(islice(csv.reader(file, delimiter=delimiter), count))
        return rows

    delimiter, above, names, labels = _header(request, {d: top(d, _TOP_ROWS) for d in ",;\t|"})
    rows = top(delimiter, above + min(_SAMPLE, 20 + 10 * _SAMPLE // len(names)))[above:]
    decimal = cells.decimal_mark(chain(*rows[:: 1 + len(rows) // 40]))
    marks = {*cells.GAP_SPELLINGS}.intersection(chain(*rows)) if request.imputes else set()
    gaps = {name: [""] if name in labels else ["", *marks] for name in names} if marks else [""]

    def parsed(**options: Any) -> pd.DataFrame:
        with opened() as file, warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", pd.errors.ParserWarning)
            try:
                return pd.read_csv(
                    file,
                    sep=delimiter,
                    skiprows=above,
                    names=names,
                    index_col=False,
                    # Until it is settled, 1.250 may be over a thousand, so no fraction is read.
                    decimal=decimal or ("." if delimiter == "," else "\x7f"),
                    keep_default_na=False,
                    na_values=gaps,
                    skip_blank_lines=False,
                    low_memory=len(names) < WIDE,
                    **options,
                )
            except pd.errors.ParserError as error:
                problem = str(error).strip()
            except pd.errors.ParserWarning:
                problem = f"row {above + 1} is too long"
        raise ValueError(f"{problem}. Check the quotes there; a cell with a comma needs them.")

    # At the peak, a number or a word is held twice in 8 bytes, and a text over three times.
    n_bytes = sum(18 if len(cell) < 25 else 3.5 * len(cell) for cell in chain(*rows))
    share = sum(len(delimiter.join(row)) + 1 for row in rows) / path.stat().st_size
    reserve(n_bytes / (share or 1), f"Reading {path}", _FEWER)
    sample = {name: {row[i] for row in rows if i < len(row)} for i, name in enumerate(names)}
    # Classes and categories keep their spelling, since 1.10 is not 1.1.
    spelt = [*request.terms.categories, *(name for name in labels if len(sample[name]) < 100)]
    # A few words that repeat are quickest as categories.
    few = [name for name in names if 0 < len(sample[name] - {"", *marks}) < len(rows) / 4]
    worded = [name for name in few if not any(map(cells.decimal_marks, sample[name]))]
    table = parsed(dtype=dict.fromkeys(spelt, "str") | dict.fromkeys(worded, "category"))
    # pandas settles a type block by block, and reads 007 as 7. Such columns are read again.
    words, numbers = table.select_dtypes(exclude="number"), table.select_dtypes("number")
    mixed = [name for name, column in words.items() if _lost_spelling(column)]
    whole = [name for name in numbers if not re.search("[.,]", "".join(sample[name]))]
    if again := mixed + (whole if whole and _has_leading_zeros(opened, delimiter) else []):
        for name, column in parsed(usecols=again, dtype=str).items():
            if name in mixed or cells.has_leading_zeros(column):
                table[name] = column
    table.index += above + 1
    if labels:
        _check_quotes(table, labels[0], delimiter)
    return Sheet(table, labels, decimal)


def _lost_spelling(column: pd.Series) -> bool:
    if column.dtype == "category":
        return len(cells.strings(column)) < len(column.cat.categories)
    return "mixed" in pd.api.types.infer_dtype(column)


def _has_leading_zeros(opened: Callable[[], IO[bytes]], delimiter: str) -> bool:
    edge = f'[{delimiter}\\s"]'
    padded = re.compile(f"0(?<={edge}0)\\d+{edge}".encode())
    with opened() as file:
        blocks = iter(lambda: file.read(2**20) + file.readline(), b"")
        return any(padded.search(b"\n" + block + b"\n") for block in blocks)


def _opener(path: Path) -> Callable[[], IO[bytes]]:
    """The file in UTF-8. Plain ASCII is that already, and so need not be held in memory."""
    with path.open("rb") as file:
        if all(b.isascii() and b"\0" not in b for b in iter(partial(file.read, 2**20), b"")):
            return lambda: path.open("rb")
    reserve(3 * path.stat().st_size, f"Decoding {path}", _FEWER)
    return partial(io.BytesIO, read_text(path).encode())


def _header(request: Request, tops: dict[str, Rows]) -> tuple[str, int, list[str], list[str]]:
    """The row that names the labels, in one of several readings of a file's first rows.

    Returns that reading, the number of rows above the data, all column names, and the labels'.
    """
    tops = {key: [[*map(cells.folded, row)] for row in rows] for key, rows in tops.items()}
    given = request.terms.labels or [*map(cells.folded, request.labels)]
    usual = [name for name in _LABEL_NAMES if name not in request.drop]
    if not (found := _naming(request, tops, [given] if given else [[name] for name in usual])):
        return _without_header(tops, given or ["label"])
    key, above, labels = found
    header, *below = tops[key][above:]
    if labels and _is_data(header, below, at := header.index(labels[0])):
        raise ValueError(f"it has no header, so give the label's place: label='column {at + 1}'.")
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(f"there is more than one column {repeated[0]!r}. Rename one.")
    # Beside an x, y is a coordinate.
    rivals = [name for name in usual if name in header and (name != "y" or "x" not in header)]
    if not given and len(rivals) > 1:
        raise ValueError(f"each of {listed(rivals)} could be the label. Pass one as `label`.")
    if above:
        request.note(f"The header is row {above + 1}. What stands above it is not read.")
    return key, above + 1, [name or f"unnamed {i + 1}" for i, name in enumerate(header)], labels


def _naming(
    request: Request, tops: dict[str, Rows], choices: list[list[str]]
) -> tuple[str, int, list[str]] | None:
    """The reading and the row with the first of these choices of labels that any row names."""
    rows = [(key, at, row) for key in tops for at, row in enumerate(tops[key][: _TITLE_ROWS + 1])]
    for labels in choices:
        for key, at, row in rows:
            # A later choice, such as y, may be a value. So no row above may be as full.
            above = tops[key][:at] if labels != choices[0] else []
            if {*labels} <= {*row} and _filled(row) > max([1, *map(_filled, above)]):
                return key, at, labels
    if request.like and rows:  # It may have no labels. Then the inputs tell the header.
        inputs = {*request.terms.inputs} or {*INPUT_NAMES}
        key, at, row = max(rows, key=lambda found: len(inputs & {*found[2]}))
        return (key, at, []) if inputs & {*row} else None
    return None


def _without_header(
    tops: dict[str, Rows], labels: list[str]
) -> tuple[str, int, list[str], list[str]]:
    """The columns are named by their places, and the labels must be so too."""
    key = max(tops, key=lambda key: sum(map(_filled, tops[key])))
    fullest = max(tops[key][:5], key=_filled, default=[])
    if not any(fullest):
        raise ValueError("it is empty. Give a table with a header and rows.")
    places = [f"column {i + 1}" for i in range(len(fullest))]
    if not {*labels} <= {*places}:
        lost = next((name for name in labels if name not in fullest), labels[0])
        raise ValueError(
            f"{checks.unknown('label column', lost, fullest)} Pass it as `label`, or to a notebook "
            f"as `labels`. In a file without a header, the last is {places[-1]!r}."
        )
    if [any(map(cells.decimal_marks, row)) for row in tops[key][:2]] == [False, True]:
        name = fullest[places.index(labels[0])]
        raise ValueError(f"row 1 is a header, so give the label by its name: label={name!r}.")
    return key, 0, places, labels


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _is_data(header: list[str], below: Rows, at: int) -> bool:
    """Numbers may be names, such as wavelengths. Then the label's name is not one of its values."""
    recurs = any(row[at : at + 1] == [header[at]] for row in below)
    if not recurs or header == [*map(str, range(len(header)))]:
        return False
    pairs = enumerate(zip(header, below[0], strict=False))
    names = [name for i, (name, cell) in pairs if i != at and name and cells.decimal_marks(cell)]
    return bool(names) and all(map(cells.decimal_marks, names))


def _check_quotes(table: pd.DataFrame, label: str, delimiter: str) -> None:
    """A stray quote swallows the rows up to the next one, into a cell whose lines hold labels."""
    for name, column in table.select_dtypes(exclude="number").items():
        long = [cell for cell in cells.strings(column) if "\n" in cell and delimiter in cell]
        known = {*table[label].dropna().astype(str)} if long else set()
        are_numbers = all(map(cells.decimal_marks, known))
        for cell in long:
            rows = [line.split(delimiter) for line in cell.splitlines() if delimiter in line]
            n_lost = cell.count("\n")
            if n_lost == 1 and cell.count(delimiter) != table.shape[1] - 1:
                continue  # Too little to go by, unless the cells make up two rows exactly.
            may_be_new = are_numbers and n_lost > 1
            n_labelled = sum(
                any(c in known or (may_be_new and re.fullmatch(r"-?[\d.,]+", c)) for c in row)
                for row in rows
            )
            if n_labelled >= n_lost:
                raise ValueError(
                    f"row {(column == cell).idxmax()}: a quote in {name!r} seems to swallow "
                    f'{n_lost} row(s). Put the cell in quotes, and write its own as "".'
                )
