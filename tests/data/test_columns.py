"""What a table's columns and rows are taken for, and that the user is told."""

import numpy as np
import pandas as pd
import pytest
import torch

from analysis import data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

N = 40
X, AB = [i * 7 % 11 + 0.5 for i in range(N)], ["a", "b"] * (N // 2)


@pytest.fixture
def load(tmp_path):
    def write_and_load(contents, sep=",", **options):
        if isinstance(contents, dict):
            columns = {name: np.resize(np.array(c, object), N) for name, c in contents.items()}
            contents = pd.DataFrame(columns).to_csv(index=False, sep=sep)
        (tmp_path / "t.csv").write_text(contents, "utf-8")
        return data.load(tmp_path / "t.csv", **options)

    return write_and_load


def rows(loaded):
    return torch.cat([loaded.train.x, loaded.test.x])


def told(loaded):
    return " ".join(loaded.notes)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["15%", "0", "2.5 %"], [0, 0.025, 0.15]),
        (["$1,200.50", "-$3.00", "($4.25)"], [-4.25, -3, 1200.5]),
        (["1.200,50 €", "3"], [3, 1200.5]),
        (["1970-01-03", "1971-01-01"], [2, 365]),
        (["03.01.1970", "01.02.1970"], [2, 31]),
        (["1/13/1970", "2/1/1970"], [12, 31]),
        (["Jan 3, 1970", "Feb 1, 1970"], [2, 31]),
    ],
)
def test_percentages_prices_and_dates_are_numbers(load, cells, values):
    loaded = load({"v": cells, "label": AB})
    assert rows(loaded).unique().tolist() == pytest.approx(values)
    assert "'v'" in told(loaded)


def test_a_time_of_day_gets_a_column(load):
    loaded = load({"at": ["2024-01-01 06:30:00", "2024-01-02 18:00:09"], "label": AB})
    assert rows(loaded).unique(dim=0).flatten().tolist() == pytest.approx(
        [19723, 6.5, 19724, 18.0025]
    )


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["01/02/2024", "03/04/2024"], "day or month may come first"),
        (
            ["2024-01-05", "2024-01-06", "2024-01-07", "soon"],
            "row 5: 'v' is 'soon', which is no date",
        ),
        (["$3", "4 €"], "row 3: 'v' is '4 €', while others are in"),
        (["3%", "4"], "row 3: 'v' is '4', while others are in %"),
        (["990", "1.250"], "row 3: 'v' is '1.250', which may have"),
        (["850", "612.345"], "row 3: 'v' is '612.345', which may have"),
    ],
)
def test_an_unclear_cell_is_refused(load, cells, message):
    with pytest.raises(ValueError, match=message):
        load({"v": cells, "label": AB}, sep=";")


@pytest.mark.parametrize("sep", ";\t")
@pytest.mark.parametrize(("other", "value"), [("0,5", 1250), ("0.5", 1.25)])
def test_another_column_settles_the_decimal_mark(load, sep, other, value):
    loaded = load({"v": ["1.250", "1"], "w": [other], "label": AB}, sep=sep)
    assert rows(loaded)[:, 0].max() == value


def test_a_column_reads_alike_beyond_the_block_that_pandas_reads_at_once(load):
    lines = ["v;w;label", *["1,125;0,5;a", "2;0,5;b"] * 150_000, "1.250,5;0,5;a"]
    assert rows(load("\n".join(lines)))[:, 0].unique().tolist() == [1.125, 2, 1250.5]


def test_gaps_are_filled_from_the_training_split_alone():
    train = pd.DataFrame({"v": [1, 2, 9, None], "c": ["p", "q", "q", None], "label": AB[:4]})
    test = pd.DataFrame({"v": [70, 80, None, 5], "c": ["p"] * 4, "label": ["a", "b", "a", None]})
    loaded = data.load((train, test), missing="impute")
    assert loaded.train.x[3].tolist() == [2, 0, 1]
    assert loaded.test.x[:, 0].tolist() == [70, 80, 2]
    assert "1 in 'c' with 'q'" in told(loaded) and "Rows without 'label'" in told(loaded)
    with pytest.raises(ValueError, match="missing value"):
        data.load((train, test))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("No.", range(1, N + 1)),
        ("obs", range(N)),
        ("PassengerId", np.random.default_rng(0).permutation(N) + 892),
        ("customer_id", [i * i + 5 for i in range(N)]),
        ("name", [f"person {i}" for i in range(N)]),
    ],
)
def test_identifiers_are_left_out_with_a_warning(load, name, cells):
    with pytest.warns(UserWarning, match="not used"):
        assert load({name: [*cells], "x": X, "label": AB}).columns == ["x"]


@pytest.mark.parametrize(("name", "step"), [("year", 1), ("paid", 17), ("price index", 3)])
def test_a_quantity_that_never_repeats_stays(load, name, step):
    cells = [1950 + step * i for i in range(N)]
    assert load({name: cells, "x": X, "label": AB}).columns == [name, "x"]


def test_dropped_columns_may_hold_anything(load):
    table = {"Bad_One": ["1", "", "oops"], "x": X, "label": AB}
    assert load(table, drop="bad one").columns == ["x"]
    with pytest.raises(ValueError, match="Did you mean 'bad one'"):
        load(table, drop=["bad on"])


@pytest.mark.parametrize("last", ["Total,99,1", f",{sum(X)},{2 * N}"])
def test_a_row_of_totals_is_left_out(load, last):
    loaded = load(
        "\n".join(["label,x,z", *(f"{y},{x},2" for x, y in zip(X, AB, strict=True)), last])
    )
    assert len(rows(loaded)) == N and "Row 42 is left out" in told(loaded)


@pytest.mark.parametrize(("header", "label"), [("", "column 2"), ("0,1\n", 1)])
def test_the_first_row_is_kept_unless_it_is_a_header(load, header, label):
    lines = [f"{x},{1 - i % 2}" for i, x in enumerate(X)]
    assert sorted(rows(load(header + "\n".join(lines), label=label)).flatten()) == sorted(X)


def test_common_spellings_of_a_label_are_never_merged(load):
    assert load({"x": X, "label": ["1.1", "1.10", "1.2"]}).classes == ["1.1", "1.10", "1.2"]
    genes = {"x": X, "label": ["AA", "Aa", "aa", "other"]}
    with pytest.raises(ValueError, match=r"'AA', 'Aa', 'aa' may be one class.*task='classes'"):
        load(genes)
    assert load(genes, task="classes").classes == ["AA", "Aa", "aa", "other"]


def test_na_is_missing_among_numbers_and_a_name_among_names(load):
    with pytest.raises(ValueError, match="row 4: 'label' is 'NA', a missing value"):
        load({"x": X, "label": ["0", "1", "NA"]})
    loaded = load({"x": X, "label": ["EU", "NA"]})
    assert loaded.classes == ["EU", "NA"] and "NA is read as a name" in told(loaded)


def test_a_stray_quote_is_found(load):
    lines = ["text,label", *(f"some words {i},{y}" for i, y in enumerate(AB))]
    lines[4], lines[9] = '"best buy,a', 'it is 15",b'
    with pytest.raises(ValueError, match="row 5: a quote in 'text' seems to swallow 5"):
        load("\n".join(lines))


@pytest.mark.parametrize("start", ["这个东西很", "ACGT"])
def test_text_without_spaces_is_read_by_characters(load, start):
    loaded = load({"text": [f"{start}{AB[i]}{i}" for i in range(N)], "label": AB})
    assert [loaded.vocabulary[i] for i in loaded.test.x[0, :4]] == [*start.lower()[:4]]


def test_many_categories_are_refused_by_what_they_take(monkeypatch):
    table = pd.DataFrame(
        {"site": [f"s{i % 900}" for i in range(20_000)], "x": 0.5, "label": AB * 500}
    )
    monkeypatch.setattr("analysis.runtime.free_memory", lambda device: 4 * 900 * 20_000)
    with pytest.raises(ValueError, match="'site' takes 900"):
        data.load(table)


def test_the_sheet_with_the_label_is_read(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame({"About": ["A survey"]}).to_excel(book, sheet_name="Read me")
        pd.DataFrame({"x": X, "label": AB}).to_excel(book, sheet_name="May", index=False)
    with pytest.warns(UserWarning, match="'May' is read, and not 'Read me'"):
        assert len(rows(data.load(tmp_path / "t.xlsx"))) == N


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "feather", "csv"])
def test_an_empty_file_is_named(tmp_path, suffix):
    (tmp_path / f"t.{suffix}").touch()
    with pytest.raises(ValueError, match=rf"t\.{suffix}.* is empty"):
        data.load(tmp_path / f"t.{suffix}")


def test_a_header_may_hold_a_number_and_a_column_mostly_none(load):
    loaded = load({"x": X, "2020": X, "dose": ["none", "none", "5"], "y": ["y", "n"]})
    assert loaded.columns == ["x", "2020", "dose = 5", "dose = none"]
