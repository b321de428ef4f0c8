import pytest

from analysis import data

TEXT = "Él dijo: “naïve café”.\nA second line.\n" * 10


def decoded(corpus, tokens):
    return [corpus.vocabulary[i] for i in tokens.flatten()]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "a text").write_text(TEXT, encoding, newline=newline)
    corpus = data.load_text(tmp_path / "a text")
    assert "".join(decoded(corpus, corpus.train)) == TEXT[:342]
    assert "".join(decoded(corpus, corpus.test)) == TEXT[342:]
    assert corpus.tokens_per_word == 38 / 7


def test_windows_are_labelled_with_the_next_token():
    corpus = data.load_text("python-help")
    for split, text in zip(corpus.windows(7), (corpus.train, corpus.test), strict=True):
        n = (len(text) - 1) // 7 * 7
        assert split.x.flatten().equal(text[:n])
        assert split.y.flatten().equal(text[1 : n + 1])
    with pytest.raises(ValueError, match="lower context"):
        corpus.windows(len(corpus.test))


def test_wikitext_is_read_from_its_files_in_cased_word_pieces(wikitext):
    corpus = data.load_text(wikitext, tokens=str(wikitext / "tokenizer.json"))
    assert decoded(corpus, corpus.train)[:8] == ["=", "Cat", "##s", "=", "The", "cat", "##s", "sat"]
    assert decoded(corpus, corpus.test)[:5] == ["The", "[UNK]", "sat", ".", "The"]
    assert corpus.tokens_per_word == 1


@pytest.mark.parametrize(
    ("contents", "message"),
    [(b"", "is empty"), (b"\x89PNG\r\n\x1a\n\0\0", "not plain text"), (None, "There is no text")],
)
def test_what_is_no_text_is_refused(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "file").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        data.load_text(tmp_path / "file")


def test_an_unclear_folder_or_vocabulary_is_refused(wikitext):
    with pytest.raises(ValueError, match="must name a tokenizer"):
        data.load_text(wikitext, tokens="words")
    with pytest.raises(ValueError, match="is no tokenizer"):
        data.load_text(wikitext, tokens=str(wikitext / "wiki.test.tokens"))
    (wikitext / "wiki.train.raw").write_text("Another")
    with pytest.raises(ValueError, match="2 files with 'train'"):
        data.load_text(wikitext)
