import pytest
import torch

from analysis.guidance import tasks


def test_copy_paste_equals_its_definition_written_out():
    x, y = tasks.copy_paste(200, 2, 5, seed=1)
    lengths = set()
    for tokens, answers in zip(x.tolist(), y.tolist(), strict=True):
        digits = tokens[: tokens.index(11)]
        zeros, padding = [0] * len(digits), [0] * (10 - 2 * len(digits))
        assert tokens == [*digits, 11, *zeros, 12, *padding]
        assert answers == [token or -100 for token in [*zeros, 0, *digits, 12, *padding]]
        lengths.add(len(digits))
    assert lengths == {2, 3, 4, 5}
    assert x.unique().tolist() == [*range(10), 11, 12]


def test_guessing_scores_what_the_papers_unguided_rnn_does():
    x, y = tasks.copy_paste(20_000, 20, 40)
    guesses = torch.where(x == 12, 12, 7)
    assert (guesses == y).sum() / (y != -100).sum() == pytest.approx(4 / 28, abs=0.002)


def test_parity_counts_the_ones_before_the_padding():
    x, y = tasks.parity(500, 2, 6, seed=1)
    texts = ["".join(map(str, row)).rstrip("2") for row in x.tolist()]
    assert y.tolist() == [text.count("1") % 2 for text in texts]
    assert {len(text) for text in texts} == {2, 3, 4, 5, 6}
    assert set("".join(texts)) == {"0", "1"}


@pytest.mark.parametrize("task", [tasks.copy_paste, tasks.parity])
def test_a_seed_repeats_a_task_and_lengths_must_be_in_order(task):
    assert task(9, 3, 8, seed=1)[0].equal(task(9, 3, 8, seed=1)[0])
    assert not task(9, 3, 8, seed=1)[0].equal(task(9, 3, 8, seed=2)[0])
    with pytest.raises(ValueError, match="longest must be a whole number of at least 8"):
        task(9, 8, 3)
