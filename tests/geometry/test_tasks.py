import numpy as np
import pytest
import torch
from torch.testing import assert_close

from analysis import geometry


def test_the_donut_has_its_radii_in_the_plane_and_unit_noise_elsewhere():
    basis = torch.linalg.qr(torch.randn(6, 6)).Q
    task = geometry.donut(basis[:2], (1, 2, 3), 4000)
    coordinates = task.x.flatten(1) @ basis.T
    assert_close(coordinates[:, :2].norm(dim=1), 2.0 + 2 * task.y)
    assert_close(coordinates[:, 2:].std(0), torch.ones(4), atol=0.05, rtol=0)
    one_axis_accuracy = ((coordinates[:, 0].abs() > 2) == task.y).float().mean()
    assert one_axis_accuracy == pytest.approx(5 / 6, abs=0.02)


def test_the_donut_needs_two_different_axes():
    with pytest.raises(ValueError, match="orthonormal"):
        geometry.donut(torch.eye(3)[[0, 0]], (3,), 10)


def test_the_cosine_basis_is_orthonormal_waves_of_rising_frequency():
    basis = geometry.cosine_basis((2, 3, 5))
    assert_close(basis.values @ basis.values.T, np.eye(30))
    assert_close(basis.frequency.values[:8], np.repeat([0, 1 / 10, 1 / 6, np.hypot(0.1, 1 / 6)], 2))
    wave = np.cos(2 * np.pi * (np.arange(5) + 0.5) / 10) * np.sqrt(2 / 15)
    assert_close(basis.values[3].reshape(2, 3, 5), np.stack([np.zeros((3, 5)), [wave] * 3]))


def test_gaussian_inputs_have_the_asked_covariance():
    axes, variances = torch.linalg.qr(torch.randn(4, 4)).Q, torch.tensor([1, 0.5, 0.1, 0])
    x = geometry.gaussian_inputs((2, 2), 20000, variances=variances, axes=axes).flatten(1)
    assert_close(x.T @ x / len(x), axes.T * variances @ axes, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("linear", lambda z: z > 0),
        ("quadratic", lambda z: z.abs() > 0.6745),
        ("sine", lambda z: z % 2 < 1),
        ("plain sine", lambda z: 5 * z % (2 * np.pi) < np.pi),
    ],
)
def test_labels_follow_their_rule_and_are_balanced(rule, expected):
    x = torch.randn(30000, 3)
    train, test, ceiling = geometry.labelled_along(
        5 * x[:20000], 5 * x[20000:], torch.eye(3)[1], rule
    )
    assert (train.y.sum(), ceiling) == (10000, 1)
    assert (test.y == expected(x[20000:, 1])).float().mean() > 0.97


def test_label_noise_as_large_as_the_signal_leaves_a_ceiling_of_three_quarters():
    train, test = torch.randn(2, 20000, 2)
    ceiling = geometry.labelled_along(train, test, [1, 0], "linear", noise=1)[2]
    assert ceiling == pytest.approx(0.75, abs=0.01)
