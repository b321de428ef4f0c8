"""Tables of numbers and categories."""

import csv
import io

import pytest
import torch

from analysis import data

HEADER = ["Length", "Mass", "Site", "Label"]
ROWS = [
    [f"{i - 3}.25", str(990 + 5 * i), ["Café", "Dock"][i % 2], ["cat", "big dog"][i // 5]]
    for i in range(10)
]


def written(rows, delimiter=",", newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows(rows)
    return text.getvalue()


def loaded(tmp_path, contents, **options):
    (tmp_path / "mine.csv").write_bytes(
        contents if isinstance(contents, bytes) else contents.encode()
    )
    return data.load(tmp_path / "mine.csv", **options)


def test_numbers_stay_and_categories_become_columns(tmp_path):
    table = loaded(tmp_path, written([HEADER, *ROWS]))
    assert table.columns == ["length", "mass", "site = café", "site = dock"]
    assert table.classes == ["big dog", "cat"]
    rows = torch.cat([torch.column_stack([s.x, s.y]) for s in (table.train, table.test)]).tolist()
    expected = [[float(a), float(b), c == "Café", c == "Dock", y == "cat"] for a, b, c, y in ROWS]
    assert sorted(rows) == sorted(expected)


GERMAN = [[a.replace(".", ","), f"{int(b):,}".replace(",", "."), *rest] for a, b, *rest in ROWS]
SAVED_AS = {
    "decimal commas and Windows": written([HEADER, *GERMAN], ";", "\r\n").encode("cp1252"),
    "quoted decimal commas": written([HEADER, *([a.replace(".", ","), *r] for a, *r in ROWS)]),
    "thousands": written([HEADER, *([a, f"{int(b):,}", *r] for a, b, *r in ROWS)]),
    "tabs in UTF-16": written([HEADER, *ROWS], "\t").encode("utf-16"),
    "a byte-order mark": written([HEADER, *ROWS]).encode("utf-8-sig"),
    "a title and empty rows": written(
        [["Label", "", "", ""], ["Exported", "today"], [], HEADER, [], *ROWS, [" "] * 4]
    ),
    "an empty column": written([[*row, ""] for row in [HEADER, *ROWS]], ";"),
    "case and spacing": written(
        [
            [" LENGTH", "mass ", "site", "label"],
            [f" {ROWS[0][0]} ", "990", "CAFÉ", " Cat"],
            *ROWS[1:],
        ]
    ),
    "a real minus sign": written([HEADER, *([a.replace("-", "−"), *r] for a, *r in ROWS)]),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    clean, other = (loaded(tmp_path, text) for text in (written([HEADER, *ROWS]), SAVED_AS[form]))
    assert (other.classes, other.columns) == (clean.classes, clean.columns)
    assert other.train.x.equal(clean.train.x) and other.test.y.equal(clean.test.y)


def test_row_numbers_are_left_out_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match=r"columns \['unnamed 1'\] are not used"):
        table = loaded(tmp_path, written([["", *HEADER], *([i, *r] for i, r in enumerate(ROWS))]))
    assert table.shape == (4,)


@pytest.mark.parametrize("delimiter", [",", ";"])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([HEADER, [], *ROWS, ["1", "", "Dock", "cat"]], "row 13: 'mass' is empty"),
        ([HEADER, *ROWS, ["1", "2", "Dock"]], "row 12: 'label' is empty"),
        ([HEADER, ["NA", *ROWS[0][1:]], *ROWS], "row 2: 'length' is 'NA', a missing value"),
        ([HEADER, ["1,5", *ROWS[0][1:]], *ROWS], "row 2: 'length' is '1,5', which is no number"),
        ([HEADER, ["1e99", *ROWS[0][1:]], *ROWS], "row 2: 'length' is .* not finite"),
        ([HEADER, [*ROWS[0], "more"], *ROWS], "row 2 is too long"),
        (
            [["a", "label"], ["1,250", "x"], *[["980", "y"]] * 2],
            "row 2: 'a' is '1,250', which may have",
        ),
        ([["a", "sold"], [1, "y"], [2, "n"], [3, "y"]], "Unknown label column"),
        ([HEADER, *ROWS[:5]], "every label is 'cat'"),
        ([["a", "label"], *([i, f"n{i}"] for i in range(30))], "holds no classes"),
    ],
)
def test_what_is_broken_or_unclear_is_refused_with_its_place(tmp_path, rows, message, delimiter):
    with pytest.raises(ValueError, match=rf"mine\.csv.*{message}"):
        loaded(tmp_path, written(rows, delimiter))


def test_a_table_too_large_for_memory_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("analysis.runtime.free_memory", lambda device: 1000)
    with pytest.raises(ValueError, match=r"needs about .* use \.npz"):
        loaded(tmp_path, b"\0" * 1000)
