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
