"""The zoo does without what Apple MPS lacks, and gives the numbers of torch's own layers."""

from itertools import product

import pytest
import torch
from torch import nn

from analysis import models, training
from analysis.models import modules
from analysis.probing.torch_internals import DispatchMode, tree_leaves


class LikeMps(DispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        found, name = func(*args, **kwargs or {}), func.__name__
        results = [leaf for leaf in tree_leaves(found) if torch.is_tensor(leaf)]
        if "embedding_bag" in name or any(each.dtype == torch.float64 for each in results):
            raise NotImplementedError(name)
        # There the average refuses such sizes, and the maximum looks through other windows.
        if "adaptive" in name and "backward" not in name:
            sides = zip(args[0].shape[-2:], args[1], strict=True)
            if any(before % after for before, after in sides):
                raise NotImplementedError(name)
        return found


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (nn.EmbeddingBag(3, 2), torch.ones(1, 2).long()),
        (nn.AdaptiveAvgPool1d(4), torch.ones(1, 1, 7)),
        (nn.AdaptiveMaxPool1d(4), torch.ones(1, 1, 7)),
        (torch.Tensor.double, torch.ones(1)),
    ],
)
def test_the_imitation_refuses(layer, x):
    with pytest.raises(NotImplementedError), LikeMps():
        layer(x)


@pytest.mark.parametrize("pooling", modules.POOLS)
@pytest.mark.parametrize("name", ["cnn1d", "cnn", "resnet", "small_vit", "mlp", *models.READERS])
def test_a_model_trains_on_sizes_that_do_not_divide(name, pooling):
    reads = name == "mlp" or name in models.READERS
    x = torch.randn(4, 2, 50) if name == "cnn1d" else torch.randn(4, 1, 9, 11)
    x = torch.randint(1, 9, (4, 5)) if reads else x
    model = models.build(name, x.shape[1:], 2, vocabulary=9 * reads, pooling=pooling, device="cpu")
    before = training.predict(model, x)
    with LikeMps():
        training.train(model, (x, torch.arange(4) % 2), steps=1)
        assert not training.predict(model, x).equal(before)


@pytest.mark.parametrize(
    ("pooling", "plain"), [("average", nn.AdaptiveAvgPool1d), ("max", nn.AdaptiveMaxPool1d)]
)
def test_stretches_are_those_of_adaptive_pooling(pooling, plain):
    for count, length in product(range(1, 5), range(4, 30)):
        x = torch.randn(2, 3, length)
        torch.testing.assert_close(modules.Stretches(count, pooling)(x), plain(count)(x))


def test_the_mean_embedding_has_the_weights_values_and_gradients_of_a_bag():
    plain, ours = (kind(9, 4, padding_idx=2) for kind in (nn.EmbeddingBag, modules.MeanEmbedding))
    nn.init.normal_(plain.weight)  # Also the row of the padding.
    ours.load_state_dict(plain.state_dict())
    tokens = torch.tensor([[1, 5, 5], [0, 2, 2], [2, 2, 2]])
    torch.testing.assert_close(ours(tokens), plain(tokens))
    for bag in (plain, ours):
        bag(tokens).square().sum().backward()
    torch.testing.assert_close(ours.weight.grad, plain.weight.grad)
