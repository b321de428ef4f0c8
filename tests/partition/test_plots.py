import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import analysis
from analysis import partition
from analysis.partition import plots
from analysis.results import stack
from tests.partition.networks import random_network


@pytest.fixture(autouse=True)
def closing_figures():
    yield
    plt.close("all")


def test_a_slice_is_redrawn_whole_from_a_saved_stack(tmp_path):
    model, square = random_network("max pool", 0)
    slices = {
        size: partition.slice_partition(model, square[0], *size * square[1:], predictions=True)
        for size in (1, 2)
    }
    analysis.save(stack("size", slices), tmp_path / "slices.nc")
    saved = analysis.load(tmp_path / "slices.nc").sel(size=1)
    (boundary,) = (ax := plots.plot_slice(saved)).collections
    starts = [patch.get_path().codes == patch.get_path().MOVETO for patch in ax.patches]
    assert np.concatenate(starts).sum() == slices[1].sizes["region"]
    assert len(boundary.get_paths()) == slices[1].sizes["segment"]
    drawn = [
        np.isnan(line.get_xdata()).sum() for line in plots.plot_slice(saved, colour="layer").lines
    ]
    assert drawn == [(slices[1].edge_layer == i).sum() for i in range(3)]


def test_a_map_has_s_across_and_t_upwards():
    grid = partition.complexity_map(
        torch.nn.ReLU(), torch.tensor([0.8, 5]), *torch.eye(2), resolution=4
    )
    assert plots.plot_map(grid).images[0].get_array().tolist() == [[1, 0, 0, 0]] * 4
