import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn
from torch.nn import functional

from analysis import models, partition


def frame_of(count, size):
    return torch.linalg.qr(torch.randn(size, count, dtype=torch.float64)).Q.T


def by_storing_signs(model, x, radius, frame):
    """Each example on its own, through the layers of a Sequential."""
    counts = []
    for point in x:
        z, row = point + radius * torch.cat([frame, -frame]).reshape(-1, *point.shape), []
        for layer in model:
            if isinstance(layer, nn.ReLU | nn.GELU | nn.LeakyReLU | nn.SiLU):
                row.append(int(((z > 0).any(0) & (z <= 0).any(0)).sum()))
            z = layer(z)
        counts.append(row)
    return counts


def test_a_first_layer_unit_counts_when_its_hyperplane_is_within_reach():
    model = nn.Sequential(nn.Linear(12, 50), nn.ReLU()).double()
    x, frame = torch.randn(40, 12).double(), frame_of(5, 12)
    reach = 0.7 * (model[0].weight @ frame.T).abs().amax(1)
    result = partition.local_complexity(model, x, radius=0.7, directions=frame)
    assert_array_equal(result.crossings[:, 0], (model[0](x).abs() < reach).sum(1))
    assert result.units.values.tolist() == [50]


@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_counts_equal_stored_signs_in_a_cnn_for_any_chunking(batch_size):
    model = nn.Sequential(
        *(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.LeakyReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(18, 9), nn.GELU(), nn.Linear(9, 7), nn.SiLU(), nn.Linear(7, 2)),
    ).double()
    x, frame = torch.randn(11, 2, 6, 8).double(), frame_of(4, 96)
    model(x)
    result = partition.local_complexity(model, x, radius=6, directions=frame, batch_size=batch_size)
    assert result.crossings.values.tolist() == by_storing_signs(model.eval(), x, 6, frame)
    assert (result.crossings.sum("example") > 0).all()
    assert result.layer.values.tolist() == ["2", "6", "8"]
    assert result.units.values.tolist() == [72, 9, 7]
    assert result.attrs["uncounted"] == ["max_pool2d"]


def test_more_directions_never_lower_a_count_nor_a_larger_radius_the_first():
    model, x, frame = (
        models.build("mlp", (10,), 2, device="cpu"),
        torch.randn(30, 10),
        frame_of(8, 10),
    )

    def count(radius, n):
        return partition.local_complexity(model, x, radius=radius, directions=frame[:n]).crossings

    assert (count(0.3, 8) >= count(0.3, 3)).all()
    assert (count(0.6, 3)[:, 0] >= count(0.3, 3)[:, 0]).all()
    assert count(0.3, 8).sum() > count(0.3, 3).sum()


def test_a_linear_network_without_biases_counts_every_unit_at_the_origin():
    def crossings(slope):
        layers = [[nn.Linear(20, 20, bias=False), nn.LeakyReLU(slope)] for _ in range(6)]
        model = nn.Sequential(*(layer for pair in layers for layer in pair))
        return partition.local_complexity(model, torch.zeros(1, 20), radius=0.01, directions=2)

    assert (crossings(1.0).crossings == 20).all()
    assert crossings(0.0).crossings.sum() < 100


def test_the_centre_can_add_a_unit_that_is_on_only_there():
    class Abs(nn.Module):
        def forward(self, x):
            return x.abs()

    model = nn.Sequential(Abs(), nn.Linear(1, 1), nn.ReLU())
    model[1].weight.data, model[1].bias.data = -torch.ones(1, 1), torch.tensor([0.5])
    without, with_centre = (
        partition.local_complexity(model, torch.zeros(1, 1), radius=1, centre=centre).crossings
        for centre in (False, True)
    )
    assert (without.values.tolist(), with_centre.values.tolist()) == ([[1, 0]], [[1, 1]])


def test_a_swiglu_gate_is_counted_and_its_linear_half_is_not():
    class SwiGLU(nn.Linear):
        def forward(self, x):
            gate, value = super().forward(x).chunk(2, dim=-1)
            return functional.silu(gate, inplace=True) * value

    model, x, frame = SwiGLU(5, 14).double(), torch.randn(9, 3, 5).double(), frame_of(4, 15)
    result = partition.local_complexity(model, x, radius=2, directions=frame)
    reach = 2 * (frame.reshape(4, 3, 5) @ model.weight[:7].T).abs().amax(0)
    gate = x @ model.weight[:7].T + model.bias[:7]
    assert_array_equal(result.crossings[:, 0], (gate.abs() < reach).sum((1, 2)))
    assert result.units.values.tolist() == [21]


def test_the_papers_resnet_has_16_sites():
    model = models.build("preact_resnet18", (3, 8, 8), 10, device="cpu")
    result = partition.local_complexity(model, torch.rand(1, 3, 8, 8), radius=0.1, directions=1)
    assert result.sizes["layer"] == 16


def test_a_map_marks_the_pixels_that_a_bend_passes_through():
    model = nn.Sequential(nn.Linear(3, 2), nn.GELU())
    model[0].weight.data, model[0].bias.data = torch.eye(3)[:2], torch.tensor([-1.3, 1.7])
    u, v = 2 * torch.eye(3)[:2]  # So the bends lie at s = 0.15 and t = −0.85.
    grid = partition.complexity_map(model, torch.tensor([1.0, 0, 5]), u, v, resolution=10)
    expected = 1 * (abs(grid.s - 0.1) < 0.01) + 1 * (abs(grid.t + 0.9) < 0.01)
    assert_array_equal(grid.crossings.sum("layer"), expected)


def test_a_seeds_longer_frames_extend_its_shorter_ones():
    short, long = partition.random_frame(2, 7, seed=3), partition.random_frame(5, 7, seed=3)
    torch.testing.assert_close(long[:2], short)
    torch.testing.assert_close(long @ long.T, torch.eye(5).double())


def test_a_model_that_calls_view_is_counted_like_one_that_flattens():
    class View(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    first, last = [nn.Conv2d(2, 3, 2), nn.ReLU()], [nn.Linear(36, 5), nn.ReLU()]
    x = torch.randn(7, 2, 4, 5)
    viewed, flattened = (
        partition.local_complexity(nn.Sequential(*first, flat, *last).double(), x, radius=3)
        for flat in (View(), nn.Flatten())
    )
    assert viewed.identical(flattened)


def test_a_nonlinearity_that_only_some_inputs_reach_is_refused():
    class Branching(nn.Module):
        def forward(self, x):
            return x.relu().abs() if x.max() > 5 else x.relu()

    with pytest.raises(ValueError, match="one fixed path"):
        partition.local_complexity(Branching(), torch.tensor([[0.0], [9], [0]]), radius=1)


def test_dead_units_are_those_positive_nowhere():
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU())
    model[0].bias.data = torch.tensor([-99.0, -99, 99, 0, 0])
    assert partition.local_complexity(model, torch.randn(50, 3), radius=0.1).dead.item() == 2


def test_repeated_functional_and_hand_written_calls_get_labels_in_call_order():
    class NewGELUActivation(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(1.7 * x)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense, self.act, self.own = nn.Linear(4, 4), nn.ReLU(), NewGELUActivation()
            self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

        def forward(self, x):
            x = self.act(self.dense(self.act(x)))
            x = functional.relu6(self.dense(x).relu_() - 0.1).clamp(min=0)
            return self.own(self.block(x))

    result = partition.local_complexity(Net(), torch.randn(5, 3, 4), radius=1.0)
    labels = ["act", "act#2", "relu()", "relu6()", "clamp()", "block.relu()", "own"]
    assert result.layer.values.tolist() == labels
    assert result.units.sel(layer="block.relu()") == 24


def test_torchvisions_resnet18_has_17_sites():
    from torchvision.models import resnet18

    result = partition.local_complexity(
        resnet18(), torch.rand(1, 3, 32, 32), radius=0.1, directions=1
    )
    assert result.sizes["layer"] == 17


def test_the_random_frame_is_orthonormal_and_follows_the_seed():
    model, x = nn.ReLU(), torch.full((1, 6), 0.99)  # No unit vector of a random frame gets there.

    def count(radius, seed=0):
        result = partition.local_complexity(model, x, radius=radius, directions=6, seed=seed)
        return result.crossings.item()

    assert (count(1), count(6**0.5)) == (0, 6)
    assert count(1.4) == count(1.4)
    assert len({count(1.4, seed) for seed in range(8)}) > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": nn.Sequential(nn.Linear(4, 4), nn.Tanh())}, "no nonlinearity"),
        ({"model": nn.RNN(4, 4, nonlinearity="relu")}, "fused ReLU RNN"),
        ({"model": nn.Sequential(nn.Softmax(0), nn.ReLU())}, "rest of its batch"),
        ({"x": torch.ones(3, 4).long()}, "name the embedding layer in `at`"),
        ({"x": torch.tensor([[0.0], [torch.nan], [1]])}, "NaN"),
        ({"x": torch.ones(0, 4)}, "no examples"),
        ({"directions": 5}, "Ask for fewer"),
        ({"directions": torch.ones(2, 3)}, r"shape \(P, 4\)"),
        ({"radius": 0}, "radius"),
    ],
)
def test_what_cannot_be_counted_is_refused(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        partition.local_complexity(
            **{"model": nn.ReLU(), "x": torch.randn(3, 4), "radius": 1, **arguments}
        )


def test_a_switch_away_from_zero_is_named_and_a_mask_is_no_layer():
    class Own(nn.Linear):
        def forward(self, x):
            z = super().forward(x).relu() * (torch.ones_like(x[:, :1]) > 0)
            return torch.where(z > 0.5, z, 0)

    counted = partition.local_complexity(Own(3, 4), torch.randn(5, 3), radius=1)
    assert counted.units.values.tolist() == [4] and counted.uncounted == ["gt"]


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_nonlinearity_hidden_in_a_scripted_function_is_refused():
    class Net(nn.Linear):
        def forward(self, x):
            return self.end(super().forward(x).relu() - 1)

    model, x = Net(4, 9), torch.randn(5, 4)
    model.end = torch.jit.trace(lambda z: 2 * z, x)
    assert partition.local_complexity(model, x, radius=1).units.item() == 9
    model.end = torch.jit.trace(lambda z: z.relu(), x)
    with pytest.raises(ValueError, match="hides its relu"):
        partition.local_complexity(model, x, radius=1)
    assert model(x).shape == (5, 9)


def test_a_change_in_place_before_the_first_nonlinearity_is_seen():
    class Shift(nn.Module):
        def forward(self, x):
            return x.sub_(5)

    model, x = nn.Sequential(Shift(), nn.ReLU()), torch.tensor([[0.0], [5]])
    assert partition.local_complexity(model, x, radius=1).crossings.values.tolist() == [[0], [1]]
