"""Every instrument gives the model back unchanged, and takes any ordinary model."""

import copy
import random
import warnings
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from analysis import (
    features,
    forecast,
    geometry,
    gradients,
    guidance,
    models,
    partition,
    probing,
    tracking,
    training,
)

SOURCE = torch.Generator().manual_seed(0)
X, Y = torch.randn(6, 6, 4, generator=SOURCE), torch.tensor([0, 1, 2, 0, 1, 2])  # As many as steps.
OTHER = nn.Sequential(nn.Flatten(), nn.Linear(24, 5), nn.Linear(5, 3))

INSTRUMENTS = {
    "average_geometry": lambda m: (
        geometry.average_geometry(lambda: m, (6, 4), n_models=12, sigma=1).G
    ),
    "top_directions": lambda m: (
        geometry.top_directions(lambda: m, (6, 4), 1, n_models=4).eigenvalue
    ),
    "geometry_evolution": lambda m: geometry.geometry_evolution(lambda: m, X, n_models=12).delta,
    "geometry_at": lambda m: geometry.geometry_at(m, (6, 4), n_probes=5).G,
    "local_complexity": lambda m: (
        partition.local_complexity(m, X, radius=2, directions=3).crossings
    ),
    "slice_partition": lambda m: np.sort(partition.slice_partition(m, *X[:3]).area),
    "count_regions": lambda m: partition.count_regions(m, X, radius=2).regions,
    "deformation": lambda m: partition.deformation(m, X, radius=2, directions=3).bending,
    "boundary_points": lambda m: partition.boundary_points(m, 9 * X).float(),
    "pgd_accuracy": lambda m: (
        partition.pgd_accuracy(m, (X, Y), epsilon=0.01, steps=2, bounds=None).robust
    ),
    "compare_layers": lambda m: guidance.compare_layers(m, OTHER, X).similarity,
    "guide": lambda m: guidance.Guidance(OTHER, m)(X)[1].item(),
    "step_bias": lambda m: gradients.step_bias(m, cross_entropy, (X, Y), (-X, Y)).gap,
    "layer_dimensions": lambda m: guidance.layer_dimensions(m, X).effective_rank,
    "read_out": lambda m: features.read_out(m, X)[0],
    "gradient_bias": lambda m: (
        gradients.gradient_bias(m, cross_entropy, (X[:3], Y[:3]), (X[3:], Y[3:])).gap
    ),
    "input_gradients": lambda m: geometry.input_gradients(m, (6, 4), n_probes=5),
    "class_visibility": lambda m: (
        geometry.class_visibility(
            lambda: m, X + 9 * Y[:, None, None], Y, k=1, n_models=4
        ).eigenvalue
    ),
    "complexity_map": lambda m: partition.complexity_map(m, *X[:3], resolution=5).crossings,
    "linear_probes": lambda m: guidance.linear_probes(m, (X, Y), (X, Y)).accuracy,
    "tensor_of_models": lambda m: (
        features.tensor_of_models([m, OTHER], X, k=2, corr_threshold=0.5).soft_overlap
    ),
    "rank_architectures": lambda m: forecast.rank_architectures({"": lambda: m}, (X, Y)).directions,
    "estimate_accuracy": lambda m: forecast.estimate_accuracy([m, OTHER], (X, Y), -X).accuracy,
    "tracker": lambda m: tracked(m),
    "evaluate": lambda m: training.evaluate(m, (X, Y))["loss"],
}
pytestmark = pytest.mark.filterwarnings("ignore:.*too few")


@pytest.fixture(autouse=True)
def factories_may_repeat(monkeypatch):
    """To see that a model comes back unchanged, every factory here gives that very model."""
    for module in ("geometry.population", "forecast.ranking"):
        monkeypatch.setattr(f"analysis.{module}.refuse_repeat", lambda *_: None)


def tracked(model):
    result = tracking.Tracker(model, (X, Y), tracking.INSTRUMENTS, test=(-X, Y)).result
    gap, similarity = result["gradients"].gap, result["guidance"].similarity
    values = [result["geometry"].participation_ratio, result["partition"].local_complexity]
    return [value.mean().item() for value in (*values, gap, similarity)]


class Net(nn.Module):
    """A small residual network whose habits can be changed without changing its function."""

    def __init__(self, activation=None, wrap=lambda logits: logits, time_first=False):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(24, 3)
        self.norm, self.drop = nn.BatchNorm1d(24), nn.Dropout()
        self.act1, self.act2 = (activation, activation) if activation else (nn.ReLU(), nn.ReLU())
        self.wrap, self.axis = wrap, int(time_first)
        for parameter in self.parameters():
            parameter.data = parameter.data.bfloat16().float()

    def forward(self, x):
        h = self.act1(self.first(x.transpose(0, self.axis)))
        h = self.act2(h + self.second(h)).transpose(0, self.axis)
        return self.wrap(self.head(self.drop(self.norm(h.flatten(1)))))


def with_unused_parameters():
    model = Net()
    model.spare = nn.Linear(2, 2)
    return model


class Output(dict):
    """Like Hugging Face's: a mapping whose entries are also attributes."""

    __getattr__ = dict.get


def with_compiled_part():
    model = Net()
    model.second = torch.compile(model.second, backend="eager")
    return model


def with_checkpoints(reentrant):
    model = Net()
    for layer in (model.second, model.act2):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=reentrant)
    return model


class Complex(nn.Module):
    """A linear layer whose two halves are the real and imaginary parts of its weights."""

    def __init__(self, linear):
        super().__init__()
        self.weight = nn.Parameter(torch.complex(*linear.weight.detach().chunk(2)))
        self.bias = linear.bias

    def forward(self, x):
        return functional.linear(x, torch.cat([self.weight.real, self.weight.imag]), self.bias)


def with_complex_weights():
    model = Net()
    model.first = Complex(model.first)
    return model


TWINS = {
    "relu by where": lambda: Net(lambda z: torch.where(z > 0, z, 0)),
    "relu by maximum": lambda: Net(lambda z: torch.maximum(torch.zeros_like(z), z)),
    "relu by product": lambda: Net(lambda z: z * (z > 0)),
    "relu by filling": lambda: Net(lambda z: z.masked_fill(z < 0, 0)),
    "checkpointed": lambda: with_checkpoints(False),
    "checkpointed, reentrant": lambda: with_checkpoints(True),
    "complex weights": with_complex_weights,
    "in place and shared": lambda: Net(nn.ReLU(inplace=True)),
    "functional": lambda: Net(functional.relu),
    "method in place": lambda: Net(torch.Tensor.relu_),
    "tuple output": lambda: Net(wrap=lambda logits: (logits, None, logits.sum())),
    "mapping output": lambda: Net(wrap=lambda logits: {"hidden": -logits, "logits": logits}),
    "object output": lambda: Net(wrap=lambda logits: SimpleNamespace(loss=None, logits=logits)),
    "Hugging Face output": lambda: Net(
        wrap=lambda logits: Output(loss=logits.sum(), logits=logits)
    ),
    "time first": lambda: Net(time_first=True),
    "unused parameters": with_unused_parameters,
    "compiled": lambda: torch.compile(Net(), backend="eager"),
    "compiled part": with_compiled_part,
    "data parallel": lambda: nn.DataParallel(Net()),
    "float64": lambda: Net().double(),
    "bfloat16": lambda: Net().bfloat16(),
}


def state_of(model):
    """Everything that a measurement must leave alone."""
    tensors = [*model.parameters(), *model.buffers()]
    return {
        "tensors": [(id(t), t.dtype, t.requires_grad, t.tolist()) for t in tensors],
        "grads": [None if t.grad is None else t.grad.tolist() for t in tensors],
        "modules": [
            (m.training, [*m._forward_hooks], [*m._forward_pre_hooks]) for m in model.modules()
        ],
        "random": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]),  # noqa: NPY002
        "switches": (torch.is_grad_enabled(), torch.backends.mha.get_fastpath_enabled()),
        "function modes": len(torch.overrides._get_current_function_mode_stack()),
    }


def restless(calls_before_failing):
    """A model in mixed modes, mid-training, whose forward pass writes to a buffer and draws."""
    model, calls = Net(), []
    cross_entropy(model(X), Y).backward()
    model.drop.eval()
    model.first.bias.requires_grad_(False)

    def meddle(module, args):
        calls.append((torch.rand(1), random.random(), np.random.rand()))  # noqa: NPY002
        module.num_batches_tracked += 1
        if len(calls) > calls_before_failing:
            raise ZeroDivisionError

    model.norm.register_forward_pre_hook(meddle)
    return model


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_the_model_comes_back_unchanged(instrument, fails):
    model, inputs = restless(0 if fails else 10**6), X.clone()
    before = state_of(model)
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        INSTRUMENTS[instrument](model)
    assert state_of(model) == before
    assert torch.equal(X, inputs)


def test_batch_statistics_leave_no_trace():
    model = restless(10**6).eval()
    before = state_of(model)
    coupled, plain = (
        geometry.geometry_at(model, (6, 4), batch_norm=m).G for m in ("train", "eval")
    )
    assert state_of(model) == before
    assert not np.allclose(coupled, plain)


def test_training_gives_the_same_bits_with_measurements_between_forward_and_backward():
    def trained(instruments):
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            for x, y in DataLoader(TensorDataset(X, Y), 3, shuffle=True):
                loss = cross_entropy(model(x), y)
                for instrument in instruments:
                    instrument(model)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return {name: value.tolist() for name, value in model.state_dict().items()}

    def through_a_loader(model):
        training.evaluate(model, DataLoader(TensorDataset(X, Y), shuffle=True))

    assert trained([*INSTRUMENTS.values(), through_a_loader]) == trained([])


@pytest.mark.parametrize("twin", TWINS)
@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_an_awkward_model_equals_its_plain_twin(instrument, twin):
    expected = np.asarray(INSTRUMENTS[instrument](Net()))
    # A guide alone keeps its own precision, for speed.
    tolerance = 0.03 if (instrument, twin) == ("guide", "bfloat16") else 1e-4
    found = INSTRUMENTS[instrument](TWINS[twin]())
    assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    assert expected.any()


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("kind", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_weight_norm_changes_only_the_gradients_of_weights(instrument, kind):
    model, expected = Net(), np.asarray(INSTRUMENTS[instrument](Net()))
    kind(model.second)
    found = np.asarray(INSTRUMENTS[instrument](model))
    if instrument in ("geometry_evolution", "gradient_bias", "step_bias", "tracker"):
        assert np.isfinite(found).all() and found.shape == expected.shape
    else:
        assert_allclose(found, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("twin", [twin for twin in TWINS if "reentrant" not in twin])
def test_an_awkward_target_is_guided_like_its_plain_twin(twin):
    model = TWINS[twin]().eval()
    penalty = guidance.Guidance(model, OTHER)(X.to(probing.placement(model)[1]))[1]
    penalty.backward()
    expected = guidance.Guidance(Net().eval(), OTHER)(X)[1].item()
    assert penalty.item() == pytest.approx(expected, rel=0.03 if twin == "bfloat16" else 1e-4)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("instrument", [name for name in INSTRUMENTS if name != "guide"])
def test_the_callers_context_changes_nothing(instrument, context):
    model = Net()
    with context():
        found = INSTRUMENTS[instrument](model)
    assert_allclose(found, INSTRUMENTS[instrument](model), rtol=1e-6)


class Sequence(nn.Module):
    def __init__(self, kind, batch_first):
        super().__init__()
        torch.manual_seed(2)
        if kind == "attention":
            self.body = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)
        else:
            self.body = getattr(nn, kind)(4, 4, batch_first=batch_first)
        self.head, self.axis = nn.Linear(4, 3, bias=False), int(not batch_first)

    def forward(self, x):
        h = self.body(x.transpose(0, self.axis))
        h = h[0] if isinstance(h, tuple) else h
        return self.head((h.relu() - 2 * h).mean(1 - self.axis))


@pytest.mark.parametrize("kind", ["attention", "LSTM", "GRU"])
@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_attention_and_recurrence_in_either_layout(instrument, kind):
    measure, pair = INSTRUMENTS[instrument], (Sequence(kind, True), Sequence(kind, False))
    if instrument in ("slice_partition", "count_regions"):
        with pytest.raises(ValueError, match=f"not affine.*{kind.lower()}"):
            measure(pair[0])
    else:
        expected = np.asarray(measure(pair[0]))
        assert_allclose(measure(pair[1]), expected, rtol=0, atol=1e-4 * np.abs(expected).max())
        assert expected.any()


@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_a_frozen_model_equals_its_twin_unless_its_weights_must_move(instrument):
    measure, frozen = INSTRUMENTS[instrument], Net().requires_grad_(False)
    moving = ("geometry_evolution", "gradient_bias", "step_bias", "tracker")
    if instrument in moving:
        with pytest.raises(ValueError, match=r"no trainable parameter|Every parameter is frozen"):
            measure(frozen)
    else:
        assert_allclose(measure(frozen), measure(Net()), rtol=1e-5)


def test_a_frozen_layer_drops_out_of_the_gradients():
    partly, sets = Net(), ((X[:3], Y[:3]), (X[3:], Y[3:]))
    partly.first.requires_grad_(False)
    found, whole = (gradients.gradient_bias(m, cross_entropy, *sets) for m in (partly, Net()))
    assert_allclose(found.products, whole.products.drop_sel(layer="first"))


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return nn.Sequential(torch.jit.trace(OTHER, X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (scripted, "Layer '0' is scripted"),
        (lambda: torch.export.export(copy.deepcopy(OTHER), (X,)).module(), "exported"),
        (lambda: nn.Sequential(nn.LazyLinear(3)), "Layer '0' is lazy"),
        (
            lambda: nn.Sequential(nn.BatchNorm1d(6, track_running_stats=False), OTHER),
            "running statistics",
        ),
        (lambda: torch.relu, "must be a torch.nn.Module"),
    ],
)
def test_what_cannot_be_measured_is_refused_by_name(make, message):
    model = make()
    for name, instrument in INSTRUMENTS.items():
        if (name, message) == ("rank_architectures", "running statistics"):
            assert (instrument(model) >= 1).all()  # It uses the batch's statistics anyway.
            continue
        with pytest.raises((ValueError, TypeError), match=message):
            instrument(model)


def test_an_embedding_that_renormalises_itself_keeps_its_weights():
    model = nn.Sequential(nn.Embedding(5, 4, max_norm=0.1), nn.Flatten(), nn.Linear(8, 3))
    before, data = state_of(model), (torch.tensor([[0, 1], [2, 3]]), Y[:2])
    assert gradients.gradient_bias(model, cross_entropy, data, data).case == 4
    assert state_of(model) == before


def test_mapping_batches_reach_a_model_by_keyword():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = models.build("mlp", (6, 4), 3, width=5, device="cpu")

        def forward(self, inputs_embeds, attention_mask=None, labels=None):
            assert labels is None
            return {"logits": self.net(inputs_embeds * attention_mask[..., None])}

    model, mask = Masked(), torch.ones(6, 6, dtype=torch.long)
    rows = [
        {"inputs_embeds": x, "attention_mask": m, "labels": y, "id": "text"}
        for x, m, y in zip(X, mask, Y, strict=True)
    ]
    for measure in [
        lambda m, data: partition.local_complexity(m, data, radius=3).crossings,
        lambda m, data: guidance.compare_layers(m, m, data).similarity,
        lambda m, data: gradients.gradient_bias(m, cross_entropy, data, data).products,
    ]:
        assert_allclose(measure(model, DataLoader(rows, 4)), measure(model.net, (X, Y)), rtol=1e-4)
