"""No reading depends on how long the padding is, or on what stands in it."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from analysis import features, geometry, gradients, guidance, models, partition, tracking, training

WIDTH = 8  # As long as one of the paddings, so that sizes mislead.


class Reader(nn.Module):
    """Its layers have positions in every layout, and one more or two fewer than the text."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embedding, self.marker = nn.Embedding(20, WIDTH), nn.Parameter(torch.randn(WIDTH))
        self.attention = nn.TransformerEncoderLayer(WIDTH, 2, 6, dropout=0)  # Time first.
        self.flat, self.window = nn.Linear(WIDTH, WIDTH), nn.Conv1d(WIDTH, 5, 4)
        self.rnn, self.head = nn.GRU(5, 4, batch_first=True), nn.Linear(4, 3)
        self.double()

    def read(self, tokens, real):
        n, lengths = len(tokens), real.sum(1)
        h = torch.cat([self.marker.expand(n, 1, -1), self.embedding(tokens)], 1)
        padded = torch.arange(h.shape[1]) > lengths[:, None]
        h = self.attention(h.transpose(0, 1), src_key_padding_mask=padded).transpose(0, 1)
        h = self.flat(h.flatten(0, 1)).relu().unflatten(0, (n, -1))
        h = self.window(h.mT).relu().mT
        packed = pack_padded_sequence(h, lengths - 2, True, enforce_sorted=False)
        h = pad_packed_sequence(self.rnn(packed)[0], True)[0]
        return self.head(h.sum(1) / (lengths[:, None] - 2))


class Masked(Reader):
    def forward(self, input_ids, token_type_ids=None, attention_mask=None):
        return self.read(input_ids, attention_mask > 0)

    given = staticmethod(lambda x, real: {"input_ids": x, "attention_mask": real.long()})


class Inverted(Reader):
    def forward(self, x, src_key_padding_mask):
        return self.read(x, ~src_key_padding_mask)

    given = staticmethod(lambda x, real: (x, ~real))


class Counted(Reader):
    def forward(self, x, lengths):
        return self.read(x, torch.arange(x.shape[1]) < lengths[:, None])

    given = staticmethod(lambda x, real: (x, real.sum(1)))


class Marked(Reader):
    def __init__(self, seed):
        super().__init__(seed)
        self.embedding.padding_idx = 0

    def forward(self, x):
        return self.read(x, x != 0)

    given = staticmethod(lambda x, real: x * real)


def texts(seed, length, n=24):
    """The same texts for a seed, before padding that differs with its length."""
    source = torch.Generator().manual_seed(seed)
    lengths, y = torch.randint(4, 9, (n, 1), generator=source), torch.arange(n) % 3
    words, real = torch.randint(1, 20, (n, 8), generator=source), torch.arange(length) < lengths
    junk = torch.randint(20, (n, length), generator=source.manual_seed(length))
    return nn.functional.pad(words, (0, length - 8)).where(real, junk), real, y


def penalty(metric):
    def read(a, b, data):
        value = guidance.Guidance(a, b, metric=metric)(data[0])[1]
        return [value.item(), *torch.autograd.grad(value, a.flat.bias)[0]]

    return read


def tracked(a, b, data):
    result = tracking.Tracker(a, data, ["performance", "partition", "guidance"]).result
    values = result["performance"].train_loss, result["partition"].local_complexity
    return [value.sum().item() for value in (*values, result["guidance"].similarity)]


def auxiliary(a, b, data):
    torch.manual_seed(0)
    helped = guidance.AuxiliaryLosses(a, ["embedding"], data[0])
    return helped.loss(helped(data[0]), data[1]).item()


AROUND = {"radius": 2, "directions": 5, "at": "embedding"}
READINGS = {
    "layer matrix": lambda a, b, d: guidance.compare_layers(a, b, d, batch_size=10).similarity,
    **{f"{metric} penalty": penalty(metric) for metric in guidance.METRICS},
    "dimensions": lambda a, b, d: guidance.layer_dimensions(a, d, batch_size=5).to_dataarray(),
    "probes": lambda a, b, d: guidance.linear_probes(a, d, d, n_examples=20, penalty=99).accuracy,
    "crossings": lambda a, b, d: partition.local_complexity(a, d, **AROUND).crossings,
    "units": lambda a, b, d: partition.local_complexity(a, d, **AROUND)[
        ["units", "dead"]
    ].to_dataarray(),
    "deformation": lambda a, b, d: partition.deformation(a, d, **AROUND).diameter,
    "radius": lambda a, b, d: partition.usual_radius(a, d, at="embedding"),
    "read-out": lambda a, b, d: features.read_out(a, d)[0],
    "gradient": lambda a, b, d: gradients.gradient_bias(a, None, d, d).train_norm,
    "auxiliary losses": auxiliary,
    "tracker": tracked,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("seed", "kind"), [*enumerate([Masked, Inverted, Counted, Marked])])
@pytest.mark.parametrize("reading", READINGS)
def test_a_reading_ignores_the_padding(reading, seed, kind):
    found = []
    for length in (8, 9, 13):
        x, real, y = texts(seed, length)
        found.append(np.asarray(READINGS[reading](kind(1), kind(2), (kind.given(x, real), y))))
    assert np.isfinite(found[0]).all() and found[0].any()
    assert_allclose(found[1:], [found[0]] * 2, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("reading", [r for r in READINGS if "penalty" not in r and "aux" not in r])
def test_a_loader_may_pad_each_batch_to_its_own_length(reading):
    def collate(rows):
        x = pad_sequence([x[real] for x, real, _ in rows], batch_first=True)
        return x, (x > 0).long(), torch.stack([y for *_, y in rows])

    x, real, y = texts(0, 8)
    loader = DataLoader([*zip(x, real, y, strict=True)], 3, collate_fn=collate)
    found, whole = (
        READINGS[reading](Masked(1), Masked(2), data)
        for data in (loader, (Masked.given(x, real), y))
    )
    assert_allclose(found, whole, rtol=1e-6, atol=1e-9)


def test_a_padded_text_has_the_complexity_that_it_has_alone():
    x, real, _ = texts(0, 13, n=5)
    together = partition.local_complexity(Marked(1), x * real, **AROUND)
    alone = [
        partition.local_complexity(Marked(1), t[r][None], **AROUND)
        for t, r in zip(x, real, strict=True)
    ]
    assert (together.crossings.values == np.concatenate([a.crossings for a in alone])).all()
    assert_allclose(together.units, np.mean([a.units for a in alone], 0))


def test_cka_is_that_of_centred_real_positions():
    (x, real, _), a, b = texts(0, 13), Marked(1), Marked(2)
    grams = []
    for model in (a, b):
        h = model.embedding(x).detach()
        gram = torch.zeros(len(x), len(x), dtype=torch.float64)
        for t in range(8):
            own = h[real[:, t], t] - h[real[:, t], t].mean(0)
            gram[real[:, t, None] & real[:, t]] += (own @ own.T).flatten()
        grams.append(gram / gram.norm())
    layers = {"layers_a": ["embedding"], "layers_b": ["embedding"], "debiased": False}
    found = guidance.compare_layers(a, b, x * real, **layers).similarity.item()
    assert found == pytest.approx((grams[0] * grams[1]).sum().item())


class Stepwise(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(20, 4), nn.Linear(4, outputs)

    def forward(self, x, attention_mask):
        return self.head(self.embedding(x)).squeeze(2)


@pytest.mark.parametrize(
    ("outputs", "labels", "task"),
    [
        (3, lambda x: x % 3, None),
        (1, lambda x: x % 2, None),
        (1, lambda x: x / 7, None),
        (20, lambda x: x, "next_token"),
    ],
)
def test_a_score_at_each_position_leaves_the_padding_out(outputs, labels, task):
    model, (x, real, _) = Stepwise(outputs), texts(0, 13)
    found = training.evaluate(model, ((x, real), labels(x)), task=task)
    singles = [t[r][None] for t, r in zip(x, real, strict=True)]
    alone = [((t, torch.ones_like(t)), labels(t)) for t in singles]
    task = task or ("tokens" if "accuracy" in found else None)
    assert found == pytest.approx(training.evaluate(model, alone, task=task), rel=1e-5)


def test_a_head_at_each_position_is_read_without_the_padding():
    class Pooled(Stepwise):
        def forward(self, x, attention_mask):
            return (super().forward(x, None) * attention_mask[..., None]).sum(1)

    short, long = (features.read_out(Pooled(3), [(texts(0, n)[:2], None)])[0] for n in (8, 13))
    torch.testing.assert_close(short, long)


def test_an_attack_leaves_the_padding_alone():
    class Mean(nn.Linear):
        def forward(self, x, mask):
            return super().forward((x * mask[..., None]).sum(1))

    found, model = [], Mean(4, 3)
    for x, real, _ in (texts(0, 8), texts(0, 13)):
        vectors = (x[..., None] * torch.arange(1, 5)).sin().where(real[..., None], 9)
        data = (vectors, real), model(vectors, real).argmax(1)
        found.append(
            partition.pgd_accuracy(
                model, data, epsilon=0.1, steps=1, step_size=0.01, bounds=(-1, 1)
            )
        )
    assert found[0].equals(found[1])


@pytest.mark.parametrize("design", [{}, {"bidirectional": True}])
def test_the_zoos_lstm_does_not_read_its_padding(design):
    model = models.build("lstm", (8,), 3, vocabulary=20, device="cpu", **design)
    short, long = (model(x * real) for x, real, _ in (texts(0, 8), texts(0, 13)))
    torch.testing.assert_close(short, long)


def test_the_class_directions_leave_the_padding_out():
    def visibility(length):
        x, real, y = texts(0, length)
        make, tokens = (
            lambda: models.Transformer(20, 2, width=8, padding=0),
            (1 + y[:, None] + x % 2) * real,
        )
        return geometry.class_visibility(make, tokens, y, k=2, n_models=8, at="embedding")

    assert visibility(8).equals(visibility(13)) and visibility(8).response.notnull()


class Resampling(nn.Module):
    def __init__(self, layer):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.layer = nn.Embedding(20, 4, 0), layer
        self.after = nn.Conv1d(4, 16, 1)
        self.double()

    def forward(self, x):
        return self.after(self.layer(self.embedding(x).mT)).relu().amax(2)


LONG = [
    torch.randint(1, 20, (n,), generator=torch.Generator().manual_seed(n)) for n in range(9, 33)
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool1d(2),
        nn.AvgPool1d(8),
        nn.Conv1d(4, 4, 3, stride=2, padding=1),
        nn.Sequential(nn.Conv1d(4, 4, 2, stride=2), nn.MaxPool1d(3)),
        nn.Upsample(scale_factor=2),
    ],
)
def test_padding_is_followed_through_pooling_and_strides(layer):
    model, x = Resampling(layer), pad_sequence(LONG, batch_first=True)
    together = partition.local_complexity(model, x, **AROUND)
    alone = [partition.local_complexity(model, text[None], **AROUND) for text in LONG]
    assert (together.crossings.values == np.concatenate([a.crossings for a in alone])).all()
    assert_allclose(together.units, np.mean([a.units for a in alone], 0))
    short, long = (
        guidance.layer_dimensions(model, padded, layers=["after"]).effective_rank
        for padded in (x, nn.functional.pad(x, (0, 11)))
    )
    assert_allclose(short, long)


@pytest.mark.parametrize(
    ("layer", "side"),
    [
        (nn.MaxPool1d(2), "left"),
        (nn.Upsample(scale_factor=0.7), "right"),
        (nn.Linear(32, 32), "left"),
    ],
)
def test_a_layer_whose_padding_cannot_be_told_is_refused(layer, side):
    model = Resampling(layer)
    if isinstance(layer, nn.Linear):  # It takes one length, which is also the number of channels.
        model.after = nn.Conv1d(4, 32, 1).double()
    with pytest.raises(ValueError, match="entries of layer 'after' are padding"):
        guidance.layer_dimensions(model, pad_sequence(LONG, True, 0, side), layers=["after"])
    assert guidance.layer_dimensions(model, torch.randint(1, 20, (9, 32))).effective_rank.min() > 1


def test_a_plain_mask_may_mark_the_padding():
    class Tagger(Stepwise):
        def forward(self, x, mask):
            return super().forward(x, None)

    model, (x, real, _) = Tagger(3), texts(0, 13)
    x = x * real
    y = model(x, None).argmax(2).where(real, (model(x, None).argmax(2) + 1) % 3)
    for mask in (real, ~real):
        assert training.evaluate(model, ((x, mask), y))["accuracy"] == 1
