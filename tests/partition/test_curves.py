from itertools import combinations_with_replacement

import numpy as np
import pytest
import xarray as xr

from analysis import partition


def test_the_phases_of_a_curve_that_starts_highest_and_ends_lowest():
    curve = xr.DataArray([30, 12, 10, 25, 20, 4], {"step": [0, 1, 10, 100, 500, 1000]})
    found = {name: value.item() for name, value in partition.phases(curve[::-1]).items()}
    assert found == {
        **{"start": 30, "trough": 10, "peak": 25, "end": 4, "trough_step": 10, "peak_step": 100},
        **{"first_descent": 20, "ascent": 15, "second_descent": 21},
    }


def test_it_finds_the_largest_rise_of_every_curve_and_gives_nan_for_a_broken_one():
    values = np.random.default_rng(0).random((7, 40))
    values[:, 0], values[3, 1] = np.arange(7, 0, -1), np.nan
    found = partition.phases(xr.DataArray(values, dims=["step", "repeat"]))
    assert found.isel(repeat=1).to_dataarray().isnull().all()
    for repeat in [0, *range(2, 40)]:
        curve, pairs = values[:, repeat], combinations_with_replacement(range(7), 2)
        best = max(pairs, key=lambda pair, curve=curve: curve[pair[1]] - curve[pair[0]])
        assert (found.trough_step[repeat], found.peak_step[repeat]) == best


def test_a_curve_without_steps_is_refused():
    with pytest.raises(ValueError, match="along 'step'"):
        partition.phases(xr.DataArray([1, 2], dims="epoch"))
