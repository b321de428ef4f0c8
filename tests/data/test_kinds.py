"""Tables in which a column could be taken for what it is not."""

import datetime
import json

import numpy as np
import pandas as pd
import pytest
import torch

from analysis import data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

N = 600
RANDOM = np.random.default_rng(0)
MASS, KIND = RANDOM.normal(size=N).round(4), RANDOM.integers(3, size=N)
NAMES = np.array(["ant", "bee", "cat"])[KIND]


@pytest.fixture(params=["csv", "jsonl", "frame"])
def load(request, tmp_path):
    def save_and_load(columns, **options):
        table = pd.DataFrame({name: [*np.resize(cells, N)] for name, cells in columns.items()})
        table.to_csv(tmp_path / "t.csv", index=False)
        table.to_json(tmp_path / "t.jsonl", orient="records", lines=True, double_precision=15)
        source = table if request.param == "frame" else tmp_path / f"t.{request.param}"
        return data.load(source, **options)

    return save_and_load


def every(loaded, part="x"):
    return torch.cat([getattr(loaded.train, part), getattr(loaded.test, part)])


def repeated(low, high, count):
    return RANDOM.choice(RANDOM.choice(np.arange(low, high), count, replace=False), N)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("Sale price", repeated(100, 999, 60)),
        ("age", repeated(1, 80, 79)),
        ("year_built", repeated(1950, 2020, 70)),
        ("age", repeated(18, 30, 12)),
        ("visit count", RANDOM.poisson(30, N)),
        ("target", repeated(5000, 90_000, 150)),
    ],
)
def test_whole_quantities_are_a_regression(load, name, values):
    loaded = load({"mass": MASS, name: values}, label=name)
    assert loaded.targets and sorted(every(loaded, "y").tolist()) == sorted(values)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("label", np.arange(100)),
        ("y", np.arange(1, 27)),
        ("zip", np.arange(150) * 523 + 10_000),
        ("product_id", np.arange(30) * 1013),
        ("office", [f"{7 * i:04}" for i in range(40)]),
    ],
)
def test_numbered_classes_and_codes_are_classes(load, name, values):
    assert len(load({"mass": MASS, name: values}, label=name).classes) == len(values)


@pytest.mark.parametrize(
    ("name", "values"),
    [("y", repeated(18, 90, 72)), ("rings", np.arange(1, 30)), ("y", RANDOM.geometric(0.15, N))],
)
def test_whole_numbers_that_may_be_either_are_asked_about(load, name, values):
    with pytest.raises(ValueError, match="task='regression' or task='classes'"):
        load({"mass": MASS, name: values}, label=name)
    with pytest.raises(ValueError, match="task='regression' or task='classes'"):
        data.load({"x": MASS[: len(values), None], name: values}, label=name)
    assert load({"mass": MASS, name: values}, label=name, task="regression").targets == [name]


@pytest.mark.parametrize(("count", "n"), [(100, 64), (100, 300), (1000, 200), (1000, 3000)])
def test_a_sample_of_many_numbered_classes_is_classes(count, n):
    y = np.random.default_rng(n).integers(count, size=n)
    assert data.load((np.zeros((n, 1)), y)).classes == [*map(str, np.unique(y))]


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["0:05", "09:30", "23:59"], [300, 34200, 86340]),
        (["12:15 AM", "9 a.m.", "12:00 pm", "1:30:05PM"], [900, 32400, 43200, 48605]),
        (["08:30:00+01:00", "08:30:09Z"], [30600, 30609]),
        (["0:00:07.5", "125:00:00"], [7.5, 450_000]),
        (["0:59.5", "1:02.25"], [59.5, 62.25]),
        (["45s", "5m", "1h 30m", "2 hours", "1.5 days"], [45, 300, 5400, 7200, 129_600]),
        (["0 days 00:01:00", "1 day, 2:00:00"], [60, 93600]),
        (["PT45S", "PT1H5M", "P1DT1H"], [45, 3900, 90000]),
    ],
)
def test_times_and_durations_are_seconds(load, cells, seconds):
    loaded = load({"at": cells, "label": NAMES})
    assert loaded.columns == ["at"] and every(loaded).unique().tolist() == seconds


def test_many_durations_as_labels_are_a_regression(load):
    loaded = load({"mass": MASS, "took": [f"0:{i:02}:10" for i in range(50)]}, label="took")
    assert every(loaded, "y").unique().tolist() == [60 * i + 10 for i in range(50)]


def test_a_workbooks_times_and_durations_are_seconds(tmp_path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["at", "took", "label"])
    for i in range(6):
        book.active.append([datetime.time(i, 30), datetime.timedelta(hours=9 * i), "ab"[i % 2]])
    book.save(tmp_path / "t.xlsx")
    rows = sorted(every(data.load(tmp_path / "t.xlsx")).tolist())
    assert rows == [[3600 * i + 1800, 32400 * i] for i in range(6)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["59:30", "1:02:10"], "hours or minutes"), (["8:00", "9:00", "late"], "'late', which is no")],
)
def test_an_unclear_time_is_refused(load, cells, message):
    with pytest.raises(ValueError, match=message):
        load({"at": cells, "label": NAMES})


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("branch", ["007", "07", "12", "7"]),
        ("area", ["02134", "10001", "94110"]),
        ("zip code", [10001, 60601, 94110]),
        ("store_id", [1, 2, 3]),
        ("gene", ["AA", "Aa", "aa"]),
        ("shift", ["09:00-12:00", "09:00-17:00"]),
        ("film", ["2D", "3D"]),
    ],
)
def test_codes_are_categories_as_they_are_written(load, name, cells):
    columns = load({name: cells, "mass": MASS, "label": NAMES}).columns[:-1]
    written = [str(cell) if name == "gene" else str(cell).lower() for cell in cells]
    assert columns == [f"{name.replace('_', ' ')} = {cell}" for cell in written]


def test_padded_months_are_numbers_and_padded_labels_are_classes(load):
    loaded = load({"month": ["01", "02", "11", "12"], "label": ["07", "7", "12"]})
    assert every(loaded).unique().tolist() == [1, 2, 11, 12]
    assert loaded.classes == ["07", "7", "12"]


def test_a_leading_zero_is_found_in_the_last_rows(tmp_path):
    (tmp_path / "t.csv").write_text("code,label\n" + "7,1\n7,2\n" * 2000 + "07,01\n" * 9)
    loaded = data.load(tmp_path / "t.csv")
    assert (loaded.columns, loaded.classes) == (["code = 07", "code = 7"], ["01", "1", "2"])


def test_na_among_longer_names_is_asked_about(load):
    table = {"mass": MASS, "label": ["cat", "dog", "NA"]}
    with pytest.raises(ValueError, match="'NA', which may be a class or a gap"):
        load(table)
    assert load(table, task="classes").classes == ["NA", "cat", "dog"]
    assert load(table, missing="impute").classes == ["cat", "dog"]


def test_two_columns_named_like_labels_are_asked_about(load):
    table = {"mass": MASS, "class": ["first", "second"], "target": KIND}
    with pytest.raises(ValueError, match="each of 'class', 'target' could be the label"):
        load(table)
    assert len(load(table, label="target").columns) == 3
    assert load(table, drop="class").classes == ["0", "1", "2"]
    assert load({"x": MASS, "y": MASS[::-1], "label": KIND}).columns == ["x", "y"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("animal", NAMES),
        ("number", 10 - 3 * KIND),
        ("animal", np.where(np.arange(N) % 200 == 7, "ant", NAMES)),
        ("class", np.where(np.arange(N) % 25 == 0, 0, KIND)),
        ("label fine", 2 * KIND + np.arange(N) % 2),
        ("label_is_cat", KIND == 2),
        ("patient id", 20 * KIND + np.arange(N) % 20),
    ],
)
def test_the_label_under_another_name_is_no_input(load, name, cells):
    table = {"mass": MASS, name: cells, "label": KIND}
    with pytest.warns(UserWarning, match="give the label away"):
        assert load(table, label="label").columns == ["mass"]
    assert len(load(table, label="label", keep=name).columns) > 1


def test_a_target_in_another_unit_is_no_input(load):
    table = {"size": MASS[::-1], "copy": MASS, "log_price": np.exp(MASS), "price": MASS}
    assert load(table, label="price").columns == ["size"]


def test_a_good_predictor_stays(load):
    noisy = np.where(np.arange(N) % 10 == 0, 0, KIND)
    table = {"mass": MASS + 9 * KIND, "legs": noisy, "wings": KIND == 1, "label": NAMES}
    assert {name.split()[0] for name in load(table).columns} == {"mass", "legs", "wings"}


def test_a_counter_anywhere_in_a_sorted_table_is_no_input(load):
    table = {"mass": MASS, "record": np.arange(N) + 1001, "label": np.sort(KIND)}
    assert load(table).columns == ["mass"]
    assert load({"day": table["record"], "mass": MASS, "label": KIND}).columns == ["day", "mass"]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("review", ["done", "still open"]),
        ("text", ["call me back later", "no answer at all"]),
        ("review", [f"Reviewer {i}" for i in range(40)]),
        ("filename", [f"clip{i}.wav" for i in range(N)]),
        ("path", ["north/east", "south"]),
    ],
)
def test_a_name_alone_does_not_make_a_column_the_texts(load, name, cells):
    assert "mass" in load({name: cells, "mass": MASS, "label": KIND}).columns


def test_prose_is_the_input(load):
    texts = [f"the {i}th soup was {name}" for i, name in enumerate(NAMES)]
    assert "soup" in load({"review": texts, "stars": MASS, "label": KIND}).vocabulary


def test_a_column_may_state_the_split(load):
    loaded = load({"mass": MASS, "split": ["test", "train", "Train"], "label": KIND})
    assert loaded.has_test_split and loaded.columns == ["mass"]
    assert loaded.test.y.tolist() == KIND[::3].tolist() and len(loaded.train) == 400


FRAME = pd.DataFrame({"site": ["é", "b", "b"] * 10, "size.mass": MASS[:30], "label": NAMES[:30]})
RECORDS = [{"site": s, "size": {"mass": m}, "label": y} for s, m, y in FRAME.to_numpy().tolist()]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("ndjson", "\r\n\r\n".join(map(json.dumps, RECORDS))),
        ("json", "\n".join(map(json.dumps, RECORDS))),
        ("json", "\ufeff" + json.dumps(RECORDS, indent=2, ensure_ascii=False)),
        ("json", json.dumps({"version": 2, "rows": RECORDS})),
        ("json", json.dumps(FRAME.to_dict("list"))),
        *(("json", FRAME.to_json(orient=form)) for form in ("columns", "split")),
    ],
    ids=range(7),
)
def test_json_reads_like_its_table(tmp_path, suffix, text):
    (tmp_path / f"t.{suffix}").write_text(text, "utf-8")
    found, expected = data.load(tmp_path / f"t.{suffix}"), data.load(FRAME)
    assert found.columns == expected.columns and every(found).equal(every(expected))
    assert every(found, "y").equal(every(expected, "y"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "label": 0}\n{"a": 2, "lab', "no whole JSON.*line 2"),
        ("[1, 2]", "list of records"),
        ('{"a": 1, "label": 0}\n{"label": 1}\n' * 2, "row 2: 'a' is empty"),
        ('{"a": 1, "label": [0]}\n{"a": 2, "label": [1]}', "'label' holds lists"),
        ('{"a": 1, "b": ["x"], "label": 0}\n{"a": 2, "b": [], "label": 1}', "'b' holds lists"),
    ],
)
def test_broken_json_is_refused_with_its_place(tmp_path, text, message):
    (tmp_path / "t.jsonl").write_text(text)
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path / "t.jsonl")


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        ("1,0.5,1\n" + "0,1.5,0\n1,2.5,1\n" * 9, "1", "it has no header"),
        ("x,kind\n" + "0.5,1\n1.5,0\n" * 9, "column 2", "row 1 is a header.*label='kind'"),
        ("colour,kind\n" + "red,a\nblue,b\n" * 9, "column 2", "row 1: .*If it is a header"),
        ("text,label\nso good,a\nso bad,b\n" * 9, None, "row 4: .*second header"),
        ('text,label\n"best buy,a\nit is 15",b\n' + "ok,a\nno,b\n" * 9, None, "swallow 1 row"),
        ("v;label\n" + "990;a\n1.255;b\n" * 9, None, "thousands separator"),
    ],
)
def test_what_would_add_or_lose_rows_or_change_them_is_refused(tmp_path, text, label, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        data.load(tmp_path / "t.csv", label=label)


def test_a_wide_table_reads_like_a_narrow_one(load, monkeypatch):
    table = {"mass": MASS, "site": ["a ", "b", ""], "code": ["07", "7"], "twin": NAMES}
    table |= {"at": ["9:00", "10:30"], "label": KIND}
    narrow = load(table, missing="impute")
    monkeypatch.setattr("analysis.data.sheets.WIDE", 2)
    monkeypatch.setattr("analysis.data.tables.WIDE", 2)
    wide = load(table, missing="impute")
    assert wide.columns == narrow.columns and every(wide).equal(every(narrow))
