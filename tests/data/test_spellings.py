"""A random table, in every format and spelling, gives the same tensors or names what is unclear."""

import numpy as np
import pandas as pd
import pytest
import torch

from analysis import data

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def random_table(random):
    n = random.integers(30, 90)
    makers = {
        "size": lambda: random.normal(0, 10.0 ** random.integers(5), n).round(
            random.integers(1, 5)
        ),
        "count": lambda: random.integers(-50, 10 ** random.integers(2, 7), n),
        "share": lambda: random.integers(1000, size=n) / 1000,
        "price": lambda: random.integers(-9000, 900_000, n) / 100,
        "site": lambda: random.choice(["Café", "a, b", 'the "dock"', "x;y"], n),
        "day": lambda: (
            pd.Timestamp(2021, 1, 1) + pd.to_timedelta(random.integers(900, size=n), "D")
        ),
    }
    names = ["size", *random.permutation([*makers][1:])[: random.integers(1, 6)]]
    table = pd.DataFrame({str(name): makers[name]() for name in names})
    table = table.mask(random.random(table.shape) < random.choice([0, 0.1]))
    labels = [
        random.choice(["cat", "big dog"], n),
        random.integers(3, size=n),
        random.normal(size=n),
    ]
    table.insert(random.integers(len(names) + 1), "label", labels[random.integers(3)].tolist())
    return table


def typed(table, random):
    """Every cell as text, in one locale's way."""
    marks = str.maketrans(",.", [",.", ".,", " ,", "'."][random.integers(4)])
    group, currency = random.choice(["", ","]), random.choice(["{}", "${}", "{} €"])
    day = random.choice(["%Y-%m-%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y", "%d %b %Y", "%Y/%m/%d"])
    gap = random.choice(["", "NA", "n/a", "?", "NULL"])

    def spelt(name, value):
        if pd.isna(value) or isinstance(value, str):
            return gap if pd.isna(value) else value
        if name == "day":
            return value.strftime(day)
        if name == "share":
            return f"{100 * value:.1f}%".translate(marks)
        if name == "price":
            return currency.format(f"{value:{group}.2f}".translate(marks))
        return f"{value:{group}.12g}".translate(marks)

    return pd.DataFrame({f" {n.title()}": [spelt(n, v) for v in table[n]] for n in table})


def saved(table, random, folder):
    yield table
    table.to_parquet(folder / "t.parquet")
    table.to_feather(folder / "t.feather")
    table.to_excel(folder / "t.xlsx", index=False, startrow=random.integers(3), startcol=1)
    table.to_csv(folder / "t.csv")
    yield from (folder / f"t.{suffix}" for suffix in ("parquet", "feather", "xlsx", "csv"))
    for delimiter in ",;\t|":
        yield (cells := typed(table, random))
        text = cells.to_csv(sep=delimiter, index=False, quoting=int(random.integers(2)))
        title, end = random.choice(["", "Survey of May\n\n"]), random.choice(["\n", "\r\n", "\r"])
        encoding = random.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        (folder / "t.csv").write_text(title + text, encoding, newline=end)
        yield folder / "t.csv"


@pytest.mark.parametrize("seed", range(12))
def test_every_format_and_spelling_gives_the_same_tensors(tmp_path, seed):
    random = np.random.default_rng(seed)
    table = random_table(random)
    expected, unclear = data.load(table, missing="impute"), 0
    sizes = torch.cat([expected.train.x, expected.test.x])[:, expected.columns.index("size")]
    assert {*table["size"].dropna().astype(np.float32)} <= {*sizes.numpy()}
    for source in saved(table, random, tmp_path):
        try:
            found = data.load(source, missing="impute")
        except ValueError as error:
            assert "thousands separator" in str(error)
            unclear += 1
            continue
        assert (found.classes, found.columns) == (expected.classes, expected.columns)
        for ours, theirs in [(found.train, expected.train), (found.test, expected.test)]:
            torch.testing.assert_close([ours.x, ours.y], [theirs.x, theirs.y])
    assert unclear < 4
