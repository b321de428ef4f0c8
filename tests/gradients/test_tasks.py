from itertools import product

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from analysis import gradients, models
from analysis.data import Data, Split

IMAGES = Split(
    torch.arange(60.0).reshape(60, 1, 1, 1).expand(60, 1, 4, 4) / 60, torch.arange(60) // 10
)
TASK = gradients.TwoFactorImages(IMAGES, [0, 1, 2, 4, 5], noise=0.1)
SEEN, UNSEEN = gradients.diagonal_split(5)


def test_labels_describe_the_image_and_the_splits_share_no_combination():
    train, test = Split(*next(TASK.stream(SEEN, 400, 0))), TASK.sample(UNSEEN, 6, 0)
    pairs = [set(map(tuple, split.y.tolist())) for split in (train, test)]
    assert (len(pairs[0]), len(pairs[1]), len(pairs[0] | pairs[1])) == (15, 10, 25)
    source = ((test.x[:, 0, 2, 2] + 0.5) * 60).round() // 10
    assert torch.equal(source.long(), torch.tensor([0, 1, 2, 4, 5])[test.y[:, 0]])
    colours = torch.tensor(list(gradients.COLOURS.values()))
    assert torch.equal((test.x[:, :, 0].mean(2) + 0.5).round().abs(), colours[test.y[:, 1]])


@pytest.mark.parametrize(("leak", "case"), [(0, 4), (0.2, 1)])
def test_only_a_fully_decomposed_model_has_no_gap_on_paired_probes(leak, case):
    towers = [models.build("mlp", TASK.shape, 5, device="cpu") for _ in range(2)]
    model = gradients.Decomposed(towers, TASK.regions(), leak)
    probes = TASK.sample(SEEN, 12, 1), TASK.sample(UNSEEN, 12, 1)
    result = gradients.gradient_bias(model, cross_entropy, *probes, test_share=0.4)
    assert result.case == case
    assert (result.gap < 1e-12) == (leak == 0)


def test_unusable_classes_are_refused():
    with pytest.raises(ValueError, match="different classes among"):
        gradients.TwoFactorImages(IMAGES, [0, 9])


def test_the_splits_of_five_by_five():
    i, j = np.indices((5, 5))
    assert (gradients.seen_pairs("diagonal", 5) == ((j - i) % 5 < 3)).all()
    assert (gradients.seen_pairs("tile", 5) == ((i < 3) | (j < 3))).all()


@pytest.mark.parametrize("split", gradients.SPLITS)
def test_any_split_shows_every_single_value_and_holds_a_pair_out(split):
    for sizes in product(range(2, 12), repeat=2):
        seen = gradients.seen_pairs(split, *sizes)
        assert seen.shape == sizes
        assert seen.any(0).all() and seen.any(1).all() and not seen.all()


@pytest.mark.parametrize("split", gradients.SPLITS)
@pytest.mark.parametrize("task", [TASK, gradients.TwoFactorText()])
def test_streams_and_probes_cover_their_combinations_evenly(task, split):
    seen = gradients.seen_pairs(split, 5)
    samples = [Split(*next(task.stream(seen, 4000, 0))), *task.probes(seen, 84, 0)]
    for sample, flags in zip(samples, [seen, seen, ~seen, seen], strict=True):
        counts = np.histogram2d(*sample.y.T, bins=range(6))[0]
        np.testing.assert_allclose(counts / len(sample), flags / flags.sum(), rtol=0.25)
    assert not samples[1].x.equal(samples[3].x)


@pytest.mark.parametrize(("purity", "share"), [(1, 1), (0.8, 0.84)])
def test_words_come_from_their_labels_class(purity, share):
    text = gradients.TwoFactorText(purity=purity).sample(range(5), 400, 0)
    classes = (text.x.reshape(-1, 2, 6) - 1) // 10 - torch.tensor([[0], [5]])
    assert (classes == text.y[..., None]).double().mean() == pytest.approx(share, abs=0.01)
    assert classes.unique().tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("split", "no_gap"), [("diagonal", True), ("tile", False)])
def test_a_decomposed_lstm_has_no_gap_on_the_diagonal_alone(split, no_gap):
    task = gradients.TwoFactorText()
    towers = [models.LSTM(task.n_tokens, 5, width=8, padding=0) for _ in range(2)]
    train, test, _ = task.probes(gradients.seen_pairs(split, 5), 12, 0)
    result = gradients.gradient_bias(
        gradients.Decomposed(towers, task.regions()), cross_entropy, train, test
    )
    assert (result.gap < 1e-12) == no_gap
    with pytest.raises(ValueError, match="leak to 0 or 1"):
        gradients.Decomposed(towers, task.regions(), 0.5)(train.x)


def test_own_data_keeps_the_chosen_values_and_its_control_shares_no_example():
    rows = torch.arange(240)
    examples = Split(rows[:, None].float(), torch.stack([rows % 3, rows // 3 % 4], dim=1))
    data = Data("mine", [list("abc"), list("wxyz")], examples[:120], examples[120:])
    task = gradients.TwoLabelData(data, second=["z", "w", "x"])
    seen = gradients.seen_pairs("diagonal", 3)
    probes = task.probes(seen, 100, seed=0)
    for part, expected in zip(
        [Split(*next(task.stream(seen, 50, 0))), *probes], [1, 1, 0, 1], strict=True
    ):
        source = examples.y[part.x[:, 0].long()]
        assert ["wxyz"[i] for i in source[:, 1]] == [task.classes[1][i] for i in part.y[:, 1]]
        assert (seen[*part.y.T] == expected).all()
    assert len(torch.cat([part.x for part in probes]).unique()) == 90
    assert min(part.x.min() for part in probes) >= 120
    assert task.test_share(seen) == pytest.approx(1 / 3)
    with pytest.raises(ValueError, match="Unknown label value 'q'"):
        gradients.TwoLabelData(data, first=["a", "q"])
