from functools import partial

from analysis import models
from analysis.notebook.estimates import Work, estimate
from analysis.runtime import CPU


def test_an_lstm_that_reads_padded_texts_both_ways_costs_more_than_one_way():
    make = partial(models.build, "lstm", (5,), 3, vocabulary=7, device="cpu")
    one, both = (
        estimate([Work(partial(make, bidirectional=flag), (5,), 4, 10, tokens=True)], CPU)
        for flag in (False, True)
    )
    assert both[0] > one[0] and both[1] > 1.5 * one[1]
