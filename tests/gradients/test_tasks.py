import pytest
import torch
from torch.nn.functional import cross_entropy

from analysis import gradients, models
from analysis.data import Split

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
