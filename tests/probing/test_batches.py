import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from analysis import probing
from analysis.data import Split

X, Y = torch.arange(14.0).reshape(7, 2), torch.arange(7)


@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        [X, Y],
        (X.numpy(), Y.tolist()),
        (X.numpy()[::-1].copy()[::-1], Y.numpy()),
        [(X[:5], Y[:5]), (X[5:], Y[5:])],
        ((X[:5], Y[:5]), (X[5:], Y[5:])),
        Split(X, Y),
        TensorDataset(X, Y),
        DataLoader(TensorDataset(X, Y), 4),
    ],
)
def test_every_form_of_labelled_data_reads_alike(data):
    inputs, labels = zip(*probing.batches(data, 3), strict=True)
    assert torch.equal(torch.cat(inputs), X)
    assert torch.equal(torch.cat(labels), Y)
    assert max(map(len, inputs)) == 3


def test_a_list_of_two_like_tensors_is_two_batches():
    assert [(len(x), y) for x, y in probing.batches([X[:3], X[3:6]], 9)] == [(3, None)] * 2


def test_rebatching_fills_batches_and_keeps_other_shapes_apart():
    sizes = [x.shape for x, _ in probing.rebatched([*X.split(1), X[:, :1]], 3, 2)]
    assert sizes == [(3, 2), (4, 2), (3, 1), (4, 1)]


@pytest.mark.parametrize(
    ("data", "message"),
    [((X, Y[:3]), r"lengths are \[3, 7\]"), (iter([]), "used up"), ("images", "must be a tensor")],
)
def test_bad_data_is_named(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(probing.batches(data, 3))
