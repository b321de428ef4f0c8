"""Find the table in a file. pandas reads it; only the search for its header is ours."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import pandas as pd

from analysis import checks
from analysis.data import cells
from analysis.data.cells import folded
from analysis.data.request import Request, listed, reserve
from analysis.files import read_text

_WORKBOOKS, _COLUMNAR = {".xlsx", ".xlsm", ".xls", ".ods"}, {".parquet", ".feather"}
_RECORDS = {".json", ".jsonl", ".ndjson"}
SUFFIXES = {".csv", ".tsv", *_WORKBOOKS, *_COLUMNAR, *_RECORDS}
TEXT_NAMES = ["text", "review", "sentence"]
INPUT_NAMES = [*TEXT_NAMES, "image", "file", "filename", "path"]
LABEL_NAMES = ["label", "labels", "class", "target", "y"]

_TITLE_ROWS = 20  # At most this many may stand above the header.
_SAMPLE = 1000  # Rows from which the decimal mark and the memory needed are told.
_WIDE = 2000  # From this many columns, the work for each one counts.
_FEWER = "Keep fewer rows, or use .npz."

Rows = list[list[str]]


@dataclass(frozen=True)
class Sheet:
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
    header = [*map(str, frame.columns)]
    _, _, names, labels = _header(request, {"": [header]}, may_lack_one=False)
    return Sheet(_quick_to_index(frame.set_axis(names, axis=1).reset_index(drop=True)), labels)


def _records(path: Path) -> pd.DataFrame:
    """An object on each line, a list of objects, or the object that a DataFrame writes."""
    reserve(12 * path.stat().st_size, f"Reading {path}", _FEWER)
    text, decoder, values, at = read_text(path).strip(), json.JSONDecoder(), [], 0
    gap = re.compile(r"\s*")
    try:
        while at < len(text):
            value, at = decoder.raw_decode(text, at)
            values.append(value)
            at += len(gap.match(text, at)[0])  # type: ignore[index]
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
    is_parquet = path.suffix.lower() == ".parquet"
    with _library_errors(path, "pyarrow"):
        from pyarrow import dataset, ipc, parquet

        count = dataset.dataset(path, format=path.suffix.lower()[1:]).count_rows()
        if is_parquet:
            file = parquet.ParquetFile(path, buffer_size=2**16, pre_buffer=False)
            first = next(file.iter_batches(_SAMPLE, use_threads=False))
        else:
            first = ipc.open_file(path).get_batch(0)
    reserve(2.95 * count * first.nbytes / len(first), f"Reading {path}", _FEWER)
    with _library_errors(path, "pyarrow"):
        return pd.read_parquet(path) if is_parquet else pd.read_feather(path)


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
    tops = {
        title: sheet[: _TITLE_ROWS + 9].map(str).values.tolist() for title, sheet in book.items()
    }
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

    delimiter, above, names, labels = _header(
        request, {d: top(d, _TITLE_ROWS + 9) for d in ",;\t|"}
    )
    rows = top(delimiter, above + min(_SAMPLE, 20 + 10 * _SAMPLE // len(names)))[above:]
    decimal = cells.decimal_mark(cell for row in rows[:: 1 + len(rows) // 40] for cell in row)
    marks = {*cells.GAP_SPELLINGS}.intersection(chain(*rows))
    gaps = ["", *marks] if request.missing == "impute" else [""]

    def parsed(**options: Any) -> pd.DataFrame:
        with opened() as file, warnings.catch_warnings(action="ignore"):
            warnings.simplefilter("error", pd.errors.ParserWarning)
            return pd.read_csv(
                file,
                sep=delimiter,
                skiprows=above,
                names=names,
                index_col=False,
                # Until it is settled, 1.250 may be over a thousand, so no fraction is read.
                decimal=decimal or ("." if delimiter == "," else "\x7f"),
                keep_default_na=False,
                na_values={n: [""] if n in labels else gaps for n in names} if gaps[1:] else gaps,
                skip_blank_lines=False,
                low_memory=len(names) < _WIDE,
                **options,
            )

    try:
        share = sum(len(delimiter.join(row)) + 1 for row in rows) / path.stat().st_size
        spelt = {*labels, *request.terms.categories.keys() & names}
        if len(names) < _WIDE:
            types, n_bytes = _types(parsed(nrows=len(rows) or 1), spelt)
        else:
            types, n_bytes = dict.fromkeys(spelt, str), 80.0 * len(rows) * len(names)
        reserve(n_bytes / (share or 1), f"Reading {path}", _FEWER)
        table = _quick_to_index(parsed(dtype=types))
        others = table.select_dtypes(exclude="number")
        if mixed := [name for name, column in others.items() if _lost_spelling(column)]:
            table[mixed] = parsed(usecols=mixed, dtype=str)
        numbers = table.select_dtypes("number")
        whole = [*numbers.columns[~(numbers[:_SAMPLE] % 1).any()]]
        coded = [n for n in types if types[n] == "category" and not cells.strings(table[n])]
        if (whole or coded) and _has_leading_zeros(opened, delimiter):
            for name, column in parsed(usecols=[*{*whole, *coded}], dtype=str).items():
                if name in coded or cells.has_leading_zeros(column):
                    table[name] = column
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        problem = str(error).strip() if "error" in str(error) else f"row {above + 1} is too long"
        raise ValueError(
            f"{problem}. Check the quotes in that row; a cell with a comma needs them."
        ) from None
    table.index += above + 1
    if labels:
        _check_quotes(table, labels[0], delimiter)
    return Sheet(table, labels, decimal)


def _types(first: pd.DataFrame, spelt: set[str]) -> tuple[dict[str, Any], float]:
    """From the first rows: the columns to read as text, and the memory that such rows take.

    Those that are `spelt` keep their spelling, since 1.10 is not 1.1. Categories are quickest.
    """
    counts = first.nunique()
    texts = {name for name, dtype in first.dtypes.items() if dtype.kind == "O"}
    types: Any = {n: str for n in spelt if first[n].dtype.kind != "f" or counts[n] < 100}
    types |= {n: "category" for n in [*texts, *types] if 0 < counts[n] < len(first) / 4}
    sizes = first.astype(types).memory_usage(index=False, deep=True)
    n_bytes = sum(size * (2.95 if name in texts else 2) for name, size in sizes.items())
    return types, n_bytes + 24 * len(first)


def _quick_to_index(table: pd.DataFrame) -> pd.DataFrame:
    """A wide table as a few blocks. pandas spends time on each, and makes one for each column."""
    if table.shape[1] < _WIDE:
        return table
    texts = table.select_dtypes("string")
    block = pd.DataFrame(texts.to_numpy(object), table.index, texts.columns, dtype=object)
    return pd.concat([table.drop(columns=texts.columns).copy(), block], axis=1)[table.columns]


def _lost_spelling(column: pd.Series) -> bool:
    """pandas settles a type block by block, and may take categories for fractions or truths."""
    if column.dtype == "category":
        return column.cat.categories.dtype.kind in "fb"
    return "mixed" in pd.api.types.infer_dtype(column)


def _has_leading_zeros(opened: Callable[[], IO[bytes]], delimiter: str) -> bool:
    """Whether a cell is like 007, which pandas reads as 7."""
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


def _header(
    request: Request, tops: dict[str, Rows], may_lack_one: bool = True
) -> tuple[str, int, list[str], list[str]]:
    """The row that names the labels, in one of several readings of a file's first rows.

    Returns that reading, the number of rows above the data, all column names, and the labels'.
    """
    spelt = {cell: folded(cell) for cell in {*chain(*chain(*tops.values()))}}
    tops = {key: [[*map(spelt.__getitem__, row)] for row in rows] for key, rows in tops.items()}
    given = request.terms.labels or [*map(folded, request.labels)]
    wanted = (
        [given]
        if given
        else [[n] for n in LABEL_NAMES if n not in map(folded, request.drop)] or [["label"]]
    )
    found = (
        (key, above, header, labels)
        for labels in wanted
        for key, rows in tops.items()
        for above, header in enumerate(rows[: _TITLE_ROWS + 1])
        if {*labels} <= {*header} and _heads(rows[: above + 1], is_guess=labels != wanted[0])
    )
    key, above, header, labels = next(found, ("", 0, [], wanted[0]))
    if request.like and not header:  # Without labels, the inputs tell which row is the header.
        inputs = {*request.terms.inputs} or {*INPUT_NAMES}
        rows = (
            (key, at, row) for key in tops for at, row in enumerate(tops[key]) if inputs & {*row}
        )
        key, above, header = max(rows, key=lambda r: len(inputs & {*r[2]}), default=("", 0, []))
        labels = [] if header else labels
    if not header:
        key = max(tops, key=lambda key: sum(map(_filled, tops[key])))
        header = max(tops[key][:5], key=_filled, default=[])
        numbered = [f"column {i + 1}" for i in range(len(header))]
        if may_lack_one and {*labels} <= {*numbered}:
            numeric = [any(map(cells.is_number, r)) for r in tops[key][:2]]
            if numeric != [False, True]:
                return key, 0, numbered, labels
            named = [header[numbered.index(name)] for name in labels]
            return _header(replace(request, labels=named), tops, may_lack_one=False)
        if not any(header):
            raise ValueError("it is empty. Give a table with a header and rows.")
        lost = next((name for name in labels if name not in header), labels[0])
        raise ValueError(
            f"{checks.unknown('label column', lost, header)} Pass it as `label`, or to a notebook "
            "as `labels`." + f" By its place, the last is {numbered[-1]!r}." * may_lack_one
        )
    if may_lack_one and labels and _is_data(header, tops[key][above + 1 :], labels):
        place = header.index(labels[0]) + 1
        raise ValueError(
            f"it has no header, so give the label's place, as in label='column {place}'."
        )
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise ValueError(f"there is more than one column {repeated[0]!r}. Rename one.")
    if above:
        request.note(f"The header is row {above + 1}. What stands above it is not read.")
    # Beside an x, y is a coordinate.
    rivals = [n for n in LABEL_NAMES if n in header and (n != "y" or "x" not in header)]
    rivals = [name for name in rivals if name not in map(folded, request.drop)]
    if not given and len(rivals) > 1:
        raise ValueError(f"each of {listed(rivals)} could be the label. Pass one as `label`.")
    return key, above + 1, [name or f"unnamed {i + 1}" for i, name in enumerate(header)], labels


def _filled(row: Iterable[str]) -> int:
    return sum(map(bool, row))


def _heads(rows: Rows, is_guess: bool) -> bool:
    """A guessed name, such as y, may be a value. So no row above may be as full."""
    *titles, filled = map(_filled, rows)
    return filled > 1 and not (is_guess and filled <= max(titles, default=0))


def _is_data(header: list[str], below: Rows, labels: list[str]) -> bool:
    """Numbers may be names, such as wavelengths. Then the label's name is not one of its values."""
    at = header.index(labels[0])
    if header == [*map(str, range(len(header)))] or not any(
        r[at : at + 1] == labels[:1] for r in below
    ):
        return False
    pairs = enumerate(zip(header, below[0], strict=False))
    over_numbers = [name for i, (name, cell) in pairs if i != at and name and cells.is_number(cell)]
    return bool(over_numbers) and all(map(cells.is_number, over_numbers))


def _check_quotes(table: pd.DataFrame, label: str, delimiter: str) -> None:
    """A stray quote swallows the rows up to the next one, into a cell whose lines hold labels."""
    for name in table.select_dtypes(exclude="number"):
        if "\n" not in "".join(cells.strings(table[name])):
            continue
        long = table[name][table[name].str.contains("\n", regex=False, na=False)]
        known = {*table[label].dropna().astype(str)} if len(long) else set()
        are_numbers = all(map(cells.is_number, known))
        for row, cell in long.items():
            lines = [line.split(delimiter) for line in cell.splitlines()]
            with_label = sum(
                any(f in known or (are_numbers and re.fullmatch(r"-?[\d.,]+", f)) for f in fields)
                for fields in lines
                if len(fields) > 1
            )
            if len(lines) == 2:  # Too few to go by, unless their cells make up two rows exactly.
                is_whole = sum(map(len, lines)) == table.shape[1] + 1
                with_label = is_whole and any(known.intersection(f) for f in lines if len(f) > 1)
            if with_label >= max(len(lines) - 1, 1):
                raise ValueError(
                    f"row {row}: a quote in {name!r} seems to swallow {len(lines) - 1} row(s). "
                    'Put the cell in quotes, and write its own as "".'
                )
