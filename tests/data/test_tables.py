import csv
import gzip
import io

import pytest

from analysis import data

HEADER = ["text", "category", "rating"]
ROWS = [
    [f'A {word} café; "really", {word}\nno. {i}', category, rating]
    for i in range(5)
    for word, rating in [("poor", 1), ("fine", 10)]
    for category in ["Long dress", "Top"]
]


def written(rows, delimiter=",", newline="\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=newline).writerows(rows)
    return text.getvalue()


def loaded(tmp_path, contents, **options):
    path = tmp_path / "my reviews.CSV"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return data.load(path, **{"label": ["category", "rating"]} | options)


def test_texts_become_the_numbers_of_words_seen_twice_in_training(tmp_path):
    rows = [HEADER, *ROWS, ["Unique!", "Top", 1]]
    reviews = loaded(tmp_path, written(rows), text_length=3)
    assert reviews.classes == [["Long dress", "Top"], ["1", "10"]]
    found = {
        (" ".join(reviews.vocabulary[i] for i in x), y[1].item())
        for split in (reviews.train, reviews.test)
        for x, y in zip(split.x, split.y, strict=True)
    }
    assert found == {("a poor café", 0), ("a fine café", 1), ("<unknown> <unknown> <padding>", 0)}


SAVED_AS = {
    "semicolons and Windows": written([HEADER, *ROWS], ";", "\r\n").encode("cp1252"),
    "tabs in UTF-16": written([HEADER, *ROWS], "\t").encode("utf-16"),
    "a byte-order mark": written([HEADER, *ROWS]).encode("utf-8-sig"),
    "a title and empty rows": written([["Reviews, 2024"], [], HEADER, [], *ROWS, ["", "", ""]]),
    "other case and spacing": written(
        [[" Text", "CATEGORY ", "Rating"], [ROWS[0][0], " long  DRESS", "1.0"], *ROWS[1:]]
    ),
    "decimal commas": written([HEADER, *([t, c, f"{r},0"] for t, c, r in ROWS)], ";"),
    "typed on a Mac": written(
        [HEADER, *([t.replace("é", "e\u0301").replace('"', "”"), c, r] for t, c, r in ROWS)]
    ),
    "more columns": written([["", "id", *HEADER], *([i, -i, *row] for i, row in enumerate(ROWS))]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, form):
    clean, other = (loaded(tmp_path, text) for text in (written([HEADER, *ROWS]), SAVED_AS[form]))
    assert (other.classes, other.vocabulary) == (clean.classes, clean.vocabulary)
    assert other.train.x.equal(clean.train.x)
    assert other.test.y.equal(clean.test.y)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([HEADER, *ROWS[:3], ["Good", " ", 1], *ROWS], "row 5: 'category' is empty"),
        ([["text", "catgory", "rating"], *ROWS], "Did you mean 'catgory'"),
        ([HEADER, *ROWS, ["Too", "many", "fields", 1]], "Check the quotes"),
        ([[*HEADER, "Rating"], *ROWS], "more than one column 'rating'"),
        ([HEADER], "no rows"),
        ([HEADER, ["Good", "#N/A", 1], *ROWS], "row 2: 'category' is '#N/A'"),
        ([HEADER, *ROWS, ["Good", "Top", "#DIV/0!"]], "row 22: 'rating' is '#DIV/0!'"),
    ],
)
def test_a_broken_table_is_refused_with_its_place(tmp_path, rows, message):
    with pytest.raises(ValueError, match=message):
        loaded(tmp_path, written(rows))


def test_a_table_of_image_files_reads_like_their_folder(nico):
    files = sorted(nico.glob("*/*/*.jpg"))
    rows = [["\\".join(file.parts[-4:]), file.parts[-2], file.parts[-3]] for file in files]
    table = loaded(nico.parent, written([["image", "category", "rating"], *rows]), image_size=6)
    folder = data.load(nico, image_size=6)
    assert folder.classes == [sorted(["cat", "bird", "bus", "flower", "tent"]), table.classes[1]]
    assert table.train.x.equal(folder.train.x)
    assert table.train.y.equal(folder.train.y)
    assert (folder.train.x.mean((2, 3))[:, :2] * 255 / 50).round().equal(folder.train.y.float())


def test_amazons_files_give_their_short_reviews(amazon):
    reviews = data.load(amazon, text_length=8)
    assert reviews.classes == [["Books", "Movies_and_TV"], ["1", "5"]]
    assert len(reviews.train) + len(reviews.test) == 80
    (amazon / "Cut_5.json.gz").write_bytes(gzip.compress(b'{"overall": 1}' * 99)[:-9])
    with pytest.raises(ValueError, match=r"Cut_5\.json\.gz is not a whole file"):
        data.load(amazon)
