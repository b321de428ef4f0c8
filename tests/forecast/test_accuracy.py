import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from analysis.forecast import estimate_accuracy
from analysis.forecast.votes import _lost_confidence, balanced_votes


class Member(nn.Module):
    """The inputs are (example, model, class), and hold every model's logits."""

    def __init__(self, i, then=lambda logits: logits):
        super().__init__()
        self.i, self.then = i, then

    def forward(self, x):
        return self.then(x[:, self.i])


MEMBERS = [Member(i) for i in range(3)]


def drawn(n=1500, signal=2.5, bias=0.0, classes=(1, 1, 1, 1)):
    """The models share half of their noise. A `bias` draws them all to the first class."""
    y = torch.tensor(classes).float().multinomial(n, replacement=True)
    k = len(classes)
    x = signal * torch.eye(k)[y, None] + 0.7 * (torch.randn(n, 1, k) + torch.randn(n, 3, k))
    return x + bias * torch.eye(k)[0], y


def truth(x, y):
    return (x.argmax(2) == y[:, None]).float().mean().item()


def test_balanced_votes_are_the_best_assignment_with_those_shares():
    logits = torch.randn(200, 4, dtype=torch.float64) + torch.tensor([3, 0, 0, -1])
    seats = np.repeat(range(4), [20, 40, 60, 80])
    best = seats[linear_sum_assignment(logits[:, seats], maximize=True)[1]]
    found = balanced_votes(logits, torch.tensor([0.1, 0.2, 0.3, 0.4]))
    assert (found.numpy() == best).mean() > 0.95


def test_models_that_fall_for_one_class_agree_and_the_estimate_is_not_fooled():
    x, y = drawn(bias=5)
    assert (x[:, 0].argmax(1) == x[:, 1].argmax(1)).float().mean() > truth(x, y) + 0.5
    found = estimate_accuracy(MEMBERS, drawn(), x)
    assert abs(found.accuracy - truth(x, y)) < 0.03
    assert not found.trusted and "differ from the labelled" in found.reason


@pytest.mark.parametrize("members", [MEMBERS, MEMBERS[:1]])
def test_a_stronger_shift_has_a_wider_interval_and_none_is_trusted(members):
    widths = []
    for shift in ({"bias": 0.4}, {"signal": 1.2}):
        x, y = drawn(3000, **shift)
        found = estimate_accuracy(members, drawn(3000), x)
        assert found.low < truth(x[:, : len(members)], y) < found.high
        assert not found.trusted and "differ from the labelled" in found.reason
        widths.append(found.high - found.low)
    assert widths[0] < 0.12 < 0.25 < widths[1]


@pytest.mark.parametrize("shift", [{"bias": 2}, {"bias": 4}, {"signal": 1.5}])
def test_one_model_sees_most_of_its_loss(shift):
    x, y = drawn(**shift)
    found, right = estimate_accuracy(MEMBERS[0], drawn(), x), truth(x[:, :1], y)
    assert abs(found.accuracy - right) < (found.labelled_accuracy - right) / 2
    assert found.low < right < found.high


def test_a_second_opinion_sees_what_the_outputs_hide():
    """The model reads a cue that comes loose from the class. The other inputs still tell it."""
    x, y = drawn(signal=3.5)
    x[:600, 0] = drawn(600, signal=3.5)[0][:, 0]
    found = estimate_accuracy(MEMBERS[0], drawn(signal=3.5), x)
    assert not found.trusted and found.low < truth(x[:, :1], y) < found.labelled_accuracy - 0.2


def test_the_lost_confidence_is_that_of_an_exact_transport():
    """With a signal of 2 in unit noise, the calibrated logits are twice the inputs."""
    y = torch.arange(600) % 3
    known = 2 * torch.eye(3, dtype=torch.float64)[y] + torch.randn(600, 3)
    new = torch.randn(600, 3, dtype=torch.float64) + torch.tensor([1, 0, 0])
    offers = (2 * new).softmax(1)[:, known.argmax(1)]
    after = offers[linear_sum_assignment(offers.log(), maximize=True)].mean()
    expected = (2 * known).softmax(1).amax(1).mean() - after
    assert _lost_confidence(known, y, new) == pytest.approx(expected.item(), abs=0.02)


def test_one_model_knows_other_class_shares_from_a_loss():
    x, y = drawn(classes=(8, 1, 1, 0))
    found = estimate_accuracy(MEMBERS[0], drawn(), x)
    assert found.trusted and abs(found.accuracy - truth(x[:, :1], y)) < 0.03


def test_other_class_shares_are_no_loss_of_accuracy():
    x, y = drawn(classes=(8, 1, 1, 0))
    found = estimate_accuracy(MEMBERS, drawn(), x)
    assert found.kept < 0.7
    assert found.trusted and abs(found.accuracy - truth(x, y)) < 0.03


@pytest.mark.parametrize("n", [1, 3])
def test_without_a_shift_the_interval_covers_the_truth_and_is_narrow(n):
    cases = [
        (estimate_accuracy(MEMBERS[:n], drawn(400), (new := drawn(400))), new) for _ in range(40)
    ]
    assert np.mean([found.low < truth(x[:, :n], y) < found.high for found, (x, y) in cases]) >= 0.87
    assert np.mean([found.trusted for found, _ in cases]) >= 0.87
    assert np.median([found.high - found.low for found, _ in cases]) < 0.09


def test_the_interval_allows_for_the_error_of_the_class_shares():
    """Weak models that favour one class tell the shares badly, and the accuracy rests on them."""
    options, covered = {"n": 1000, "signal": 1.0, "bias": 1.5}, []
    for _ in range(30):
        new = drawn(**options, classes=(1, 1))
        found = estimate_accuracy(MEMBERS, drawn(**options, classes=(3, 1)), new[0])
        covered.append(found.low < truth(*new) < found.high)
    assert np.mean(covered) >= 0.85


def test_other_inputs_behind_the_same_outputs_are_not_trusted():
    labelled, (x, y) = drawn(), drawn()
    unread = [0.05 * torch.randn(1500, 1, 4), 0.07 * torch.randn(1500, 1, 4)]
    before, after = (torch.cat(parts, 1) for parts in zip([labelled[0], x], unread, strict=True))
    found = estimate_accuracy(MEMBERS, (before, labelled[1]), after)
    assert not found.trusted and "in their inputs." in found.reason
    assert abs(found.accuracy - truth(x, y)) < 0.03


def test_other_words_are_a_shift_and_other_padding_is_none():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(40, 2, padding_idx=0)

        def forward(self, tokens):
            return self.embedding(tokens[:, 0])

    reader, (old, new) = Reader(), torch.randint(1, 30, (2, 800, 6))
    labelled = old, reader(old).argmax(1)
    assert estimate_accuracy(reader, labelled, nn.functional.pad(new, (0, 5))).trusted
    new[::4, 3] += 10
    assert "differ from the labelled" in estimate_accuracy(reader, labelled, new).reason


@pytest.mark.parametrize("lacking", [(1, 1, 1, 0), (0, 1, 1, 0)])
def test_a_class_without_labelled_examples_is_named_and_is_no_shift(lacking):
    x, y = drawn(signal=3.5)
    found = estimate_accuracy(MEMBERS, drawn(signal=3.5, classes=lacking), x)
    assert abs(found.accuracy - truth(x, y)) < 0.03
    assert not found.trusted and "have no labelled example" in found.reason
    assert 0 <= found.low < 0.8 and found.high <= 1


def test_a_lacking_class_is_noticed_where_it_is_too_rare_to_show_as_a_shift():
    for _ in range(5):
        labelled, new = (drawn(600, 4.5, classes=[1] * 30 + [share]) for share in (0, 1))
        assert "have no labelled example" in estimate_accuracy(MEMBERS, labelled, new[0]).reason


def test_a_lacking_class_that_the_models_miss_is_named_as_a_possible_cause():
    (x, y), new = drawn(bias=-9), drawn(bias=-9)[0]
    found = estimate_accuracy(MEMBERS, (x[y > 0], y[y > 0]), new)
    assert not found.trusted and "a class without labels" in found.reason


def test_classes_that_lack_labelled_examples_by_chance_do_no_harm():
    labelled, (x, y) = (drawn(600, signal=4.5, classes=[1] * 200) for _ in range(2))
    found = estimate_accuracy(MEMBERS, labelled, x)
    assert len(labelled[1].unique()) < 200
    assert found.trusted and found.low < truth(x, y) < found.high


@pytest.mark.parametrize("n", [2, 5, 40])
@pytest.mark.parametrize("signal", [-9, 0, 9])
@pytest.mark.parametrize("bias", [0, 30])
@pytest.mark.parametrize("members", [MEMBERS, MEMBERS[0]])
def test_the_interval_stays_between_0_and_1(members, n, signal, bias):
    x, y = drawn(n, signal)
    y[:2] = torch.arange(2)
    found = estimate_accuracy(members, (x, y), drawn(n, signal, bias)[0])
    assert 0 <= found.low <= found.accuracy <= found.high <= 1


@pytest.mark.parametrize("count", [1, 3])
def test_probabilities_one_logit_and_a_shuffling_loader_give_the_same(count):
    labelled, (x, y) = drawn(600, classes=(1, 1)), drawn(600, bias=1.5, classes=(1, 1))
    expected = estimate_accuracy(MEMBERS[:count], labelled, x).accuracy.item()
    for then in (lambda z: z.softmax(1), lambda z: z[:, 1] - z[:, 0]):
        loader = DataLoader(TensorDataset(x, y), 50, shuffle=True)
        found = estimate_accuracy([Member(i, then) for i in range(count)], labelled, loader)
        assert found.accuracy.item() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("members", "options", "words"),
    [
        ([Member(0)] * 2, {}, "never differ"),
        (MEMBERS, {"signal": 0}, "hardly beats guessing"),
        (MEMBERS, {"n": 30}, "chance alone"),
    ],
)
def test_what_cannot_be_trusted_says_why(members, options, words):
    found = estimate_accuracy(members, drawn(**options), drawn(**options, bias=1)[0])
    assert not found.trusted and words in found.reason


X, Y = drawn(20)


@pytest.mark.parametrize(
    ("members", "labelled", "new", "message"),
    [
        ([], (X, Y), X, "There is no model"),
        (MEMBERS, X, X, "has no labels"),
        (MEMBERS, (X, Y + 3), X, "models have 4 classes"),
        (MEMBERS, (X, Y * 0 + 2), X, "Every labelled example is of class 2"),
        (MEMBERS, (X, X[:, 0]), X, "the task is regression"),
        (MEMBERS, (X, Y), X * torch.nan, "unlabelled data is NaN"),
        ([Member(0), Member(1, lambda z: z.repeat(1, 2))], (X, Y), X, "models of one task"),
    ],
)
def test_a_wrong_request_says_what_to_give(members, labelled, new, message):
    with pytest.raises(ValueError, match=message):
        estimate_accuracy(members, labelled, new)
