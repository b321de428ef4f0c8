"""Working in a layer's output space equals working on the rest of the model, written by hand."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from analysis import geometry, partition, probing

TOKENS = torch.tensor([[1, 2, 3], [4, 5, 0], [6, 0, 0], [2, 2, 1]])
pytestmark = pytest.mark.filterwarnings("ignore:.*too few", "ignore:Δ is mostly noise")


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.before = nn.Embedding(7, 4), nn.ReLU()
        self.spare = nn.Identity()
        self.rest = nn.Sequential(nn.Flatten(), nn.Linear(12, 9), nn.ReLU(), nn.Linear(9, 2))

    def forward(self, input_ids, attention_mask=None):
        embedded = self.before(self.words(input_ids))
        return self.rest(
            embedded if attention_mask is None else embedded * attention_mask[..., None]
        )


def numbered(part):
    seeds = iter(range(-1 if part == "" else 0, 1000))  # `at` builds one model to find the shape.

    def make():
        torch.manual_seed(next(seeds) % 1000)
        return Reader().get_submodule(part)

    return make


@pytest.mark.parametrize(
    "measure",
    [
        lambda make, shape, **at: geometry.average_geometry(make, shape, n_models=30, **at).G,
        lambda make, shape, **at: (
            geometry.top_directions(make, shape, 3, n_models=30, **at).eigenvalue
        ),
    ],
)
def test_g_at_a_layer(measure):
    expected = measure(numbered("rest"), (3, 4))
    assert_allclose(measure(numbered(""), (3,), at="before"), expected, rtol=1e-4, atol=1e-9)


def test_one_network_at_a_layer():
    model = Reader()
    z, at = model.before(model.words(TOKENS)).detach(), {"at": "before"}
    assert torch.equal(probing.layer_output(model, TOKENS, "before"), z)
    assert_allclose(
        geometry.geometry_at(model, (3,), **at).G, geometry.geometry_at(model.rest, (3, 4)).G
    )
    assert_allclose(
        geometry.geometry_at(model, probes=TOKENS, batch_size=3, **at).G,
        geometry.geometry_at(model.rest, probes=z).G,
        atol=1e-8,
    )
    counted = partition.local_complexity(model, TOKENS, radius=2, **at)
    assert counted.layer.values.tolist() == ["rest.2"]
    assert_allclose(
        counted.crossings, partition.local_complexity(model.rest, z, radius=2).crossings
    )
    assert counted.crossings.sum() > 0
    for draw, name in [
        (partition.slice_partition, "area"),
        (partition.complexity_map, "crossings"),
    ]:
        found, expected = draw(model, *z[:3], **at), draw(model.rest, *z[:3])
        assert_allclose(
            sorted(found[name].values.flat), sorted(expected[name].values.flat), atol=1e-9
        )
        assert found.layer.values.tolist() == ["rest.2"]
    assert not any(module._forward_hooks for module in model.modules())


def test_each_example_keeps_its_mask():
    batch = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}
    g = geometry.input_gradients(Reader(), probes=batch, at="before").reshape(4, 3, 4)
    assert torch.equal(g.any(2), TOKENS > 0)


def test_delta_of_a_token_model_is_that_of_its_frozen_embeddings():
    table = torch.randn(7, 4)

    def make():
        return nn.Sequential(
            nn.Embedding.from_pretrained(table), nn.Flatten(), nn.Linear(12, 1, False)
        )

    delta = geometry.geometry_evolution(make, TOKENS, n_models=3000, n_probes=1, at="0").delta
    exact = -2 / (3 * 12) * len(TOKENS) * geometry.data_matrix(table[TOKENS])
    assert float(((delta - exact) ** 2).sum() / (exact**2).sum()) < 0.02


def test_a_layer_that_cannot_stand_in_is_refused():
    with pytest.raises(ValueError, match="never calls layer 'spare'"):
        partition.local_complexity(Reader(), TOKENS, radius=1, at="spare")
    with pytest.raises(ValueError, match="Did you mean 'words'"):
        geometry.average_geometry(Reader, (3,), n_models=2, at="word")
    with pytest.raises(TypeError, match="name the embedding layer in `at`"):
        partition.local_complexity(Reader(), TOKENS, radius=1)
    with pytest.raises(ValueError, match="bypasses layer 'linear1'"):
        probing.from_layer(
            nn.TransformerEncoderLayer(4, 1, 8, norm_first=True, batch_first=True),
            "linear1",
            (3, 4),
        )
