import pytest
import torch

from analysis.probing import Rows


@pytest.mark.parametrize("expected", [0, 5, 23, 100])
def test_rows_equal_their_concatenation_whatever_was_expected(expected):
    whole, rows = torch.randn(23, 2, 3), Rows(expected)
    for part in whole.split(4):
        rows.append(part := part.clone())
        part.zero_()  # As a later layer may do in place.
    assert torch.equal(rows.joined, whole)


def test_a_narrower_batch_is_refused_and_not_broadcast():
    (rows := Rows(4)).append(torch.ones(2, 3))
    with pytest.raises(ValueError, match="sizes differ"):
        rows.append(torch.ones(2, 1))
