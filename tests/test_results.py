import os
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr

import analysis
from analysis import results


def example():
    attributes = {"flag": True, "none": None, "one": [1], "names": ["a"], "nested": {"k": [1.5]}}
    return xr.Dataset(
        {
            "on": (("layer", "example"), np.eye(2, 3000, dtype=bool), {"exact": False}),
            "verdict": ("layer", ["holds", "fails"]),
            "gap": np.inf,
        },
        {"layer": ["block.0.relu()#2", "σ"]},
        attributes | {"n": 3, "lr": 0.1, "torch": torch.__version__, "empty": ""},
    )


@pytest.mark.parametrize(
    "result",
    [
        example(),
        xr.Dataset(),
        xr.DataTree(example()),
        xr.DataTree.from_dict({"a": example(), "b/c": example().isel(example=[0])}),
        xr.DataTree.from_dict({"/": example(), "child": xr.Dataset({"v": ("layer", [1, 2])})}),
    ],
)
def test_a_result_comes_back_as_it_went_in(tmp_path, result):
    original = result.copy(deep=True)
    analysis.save(result, tmp_path / "new folder" / "result.nc")
    loaded = analysis.load(str(tmp_path / "new folder" / "result.nc"))
    assert type(loaded) is type(original)
    xr.testing.assert_identical(loaded, original)
    xr.testing.assert_identical(result, original)
    assert loaded.attrs == original.attrs


def test_longer_text_is_not_cut_after_a_round_trip(tmp_path):
    xr.Dataset(coords={"name": ["ab"]}).to_netcdf(tmp_path / "short.nc", engine="h5netcdf")
    short = xr.load_dataset(tmp_path / "short.nc", engine="h5netcdf")
    analysis.save(
        xr.concat([short, xr.Dataset(coords={"name": ["longer"]})], "name"), tmp_path / "a.nc"
    )
    assert analysis.load(tmp_path / "a.nc").name.values.tolist() == ["ab", "longer"]


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    analysis.save(example(), tmp_path / "result.nc")
    with pytest.raises((ValueError, TypeError)):
        analysis.save(xr.Dataset({"bad": ("x", [object(), 1])}), tmp_path / "result.nc")
    xr.testing.assert_identical(analysis.load(tmp_path / "result.nc"), example())
    assert [path.name for path in tmp_path.iterdir()] == ["result.nc"]


@pytest.mark.skipif(os.name == "nt", reason="Windows replaces no file that is open.")
def test_a_file_that_is_open_elsewhere_can_be_replaced(tmp_path):
    analysis.save(example(), tmp_path / "result.nc")
    with xr.open_dataset(tmp_path / "result.nc", engine="h5netcdf") as reader:
        analysis.save(xr.Dataset({"gap": 1}), tmp_path / "result.nc")
        assert reader.attrs["format_version"] == 1
    assert analysis.load(tmp_path / "result.nc").gap == 1


def test_newer_and_foreign_files_are_explained(tmp_path):
    analysis.save(xr.Dataset(attrs={"format_version": 99}), tmp_path / "future.nc")
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        analysis.load(tmp_path / "future.nc")
    with pytest.raises(ValueError, match="not a whole netCDF"):
        analysis.load(__file__)


def test_a_file_of_format_version_1_opens_whole():
    tree = analysis.load(Path(__file__).with_name("format_version_1.nc"))
    assert tree.attrs["format_version"] == 1
    xr.testing.assert_identical(tree["experiment"].to_dataset(), example().assign_attrs(torch="2"))
    assert tree["claims"].verdict.values.tolist() == ["holds"]


def test_stacking_fills_missing_labels_and_keeps_shared_settings():
    def part(layers, seed):
        return xr.Dataset(
            {"v": ("layer", [1] * len(layers))}, {"layer": layers}, {"r": 2, "seed": seed}
        )

    joined = results.stack("model", {"z": part(["a"], 0), "y": part(["a", "b"], 1)})
    np.testing.assert_array_equal(joined.v, [[1, np.nan], [1, 1]])
    assert (joined.model.values.tolist(), joined.attrs) == (["z", "y"], {"r": 2})


def test_a_loaded_result_needs_its_file_no_more_though_a_variable_is_named_like_a_group(tmp_path):
    tree = xr.DataTree.from_dict({"agreement": xr.Dataset({"agreement": ("repeat", [0.5, 0.7])})})
    analysis.save(tree, tmp_path / "result.nc")
    loaded = analysis.load(tmp_path / "result.nc")
    (tmp_path / "result.nc").unlink()
    assert loaded["agreement"]["agreement"].values.tolist() == [0.5, 0.7]
