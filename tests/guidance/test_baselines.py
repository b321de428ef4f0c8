import copy

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from analysis import guidance, models, training


def resnet():
    return models.build("resnet", (1, 6, 6), 3, device="cpu").double()


def test_distillation_is_half_the_task_and_half_the_softened_divergence_on_scored_tokens():
    target, teacher = (make(6, 4).double() for make in (models.Recurrent, models.Transformer))
    x, y = torch.randint(6, (3, 5)), torch.randint(4, (3, 5))
    y[:, :2] = -100
    p, q = ((model(x)[..., 2:] / 3).softmax(1) for model in (teacher, target))
    expected = cross_entropy(target(x), y) / 2 + 9 * (p * (p / q).log()).sum(1).mean() / 2
    distilled = guidance.Distillation(target, teacher, temperature=3)
    assert_close(distilled.loss(distilled(x), y), expected)
    expected = cross_entropy(target(x), y) / 2 + 9 * (q * (q / p).log()).sum(1).mean() / 2
    distilled = guidance.Distillation(target, teacher, temperature=3, reverse=True)
    losses = distilled.loss(distilled(x), y), expected
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(value, target.head.weight) for value in losses))


def test_training_a_distillation_changes_the_target_and_not_the_teacher():
    target, teacher = resnet(), resnet()
    before = copy.deepcopy([target.state_dict(), teacher.state_dict()])
    distilled = guidance.Distillation(target, teacher)
    data = torch.randn(8, 1, 6, 6), torch.arange(8) % 3
    training.train(distilled, data, steps=2, loss=distilled.loss)
    assert not target.head.weight.equal(before[0]["head.weight"])
    assert_close(teacher.state_dict(), before[1], rtol=0, atol=0)


def test_auxiliary_heads_read_spatial_means_and_their_losses_reach_the_target():
    target, x, y = resnet(), torch.randn(8, 1, 6, 6).double(), torch.arange(8) % 3
    helped = guidance.AuxiliaryLosses(target, ["stem", "pool", "stem"], x)
    assert target.stem_norm.num_batches_tracked == 0
    first, second = helped.heads
    extra = [first(target.stem(x).mean((2, 3))), second(target[:-1](x))]
    expected = cross_entropy(target(x), y) + 0.3 * sum(cross_entropy(z, y) for z in extra)
    loss = helped.loss(helped(x), y)
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(value, target.stem.weight) for value in (loss, expected)))


@pytest.mark.parametrize(("padding", "shape"), [(None, (3, 4, 5)), (9, (3, 4))])
def test_auxiliary_heads_answer_where_a_sequence_model_does(padding, shape):
    target, x = models.Recurrent(6, 4, padding=padding), torch.randint(6, (3, 5))
    outputs = guidance.AuxiliaryLosses(target, ["rnn.0"], x)(x)
    assert [output.shape for output in outputs] == [shape, shape]
