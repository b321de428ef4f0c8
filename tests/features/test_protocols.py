"""The replication's own statistics, on cases that can be counted out."""

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

from analysis import catalogue, features
from analysis.data import Split
from analysis.notebook import definitions
from replications.feature_interaction.changed_data import blueness
from replications.feature_interaction.measures import at_highest
from replications.feature_interaction.mistakes import floors


@pytest.fixture
def smoke(tmp_path):
    def study(**changes):
        path = catalogue.find(name := "feature_interaction")
        given = catalogue.preset(path, "smoke", name) | {"output_dir": tmp_path} | changes
        return definitions.load(path, catalogue.cells(path), given)

    return study


def test_fifths_follow_the_share_of_blue_and_not_its_amount(smoke, tmp_path):
    colours = np.array([[250, 250, 200], [10, 10, 30], [0, 0, 0], [0, 90, 0]], np.uint8)
    images = np.tile(colours[:, None, None], (50, 4, 4, 1))
    np.savez(tmp_path / "colours.npz", x=images, y=np.arange(200) % 4)
    study = smoke(dataset=tmp_path / "colours.npz", margin=1, repeats=1)
    raw = Split(torch.tensor(images[:4]).permute(0, 3, 1, 2) / 255, torch.arange(4))
    assert_allclose(blueness(study.now(), raw), [2 / 7, 3 / 5, 1 / 3, 0], 1e-6)
    for tried, verdict in [(study, "inconclusive"), (smoke(margin=1, repeats=1), "not tested")]:
        claim = tried.outcome("repartition", tried.now(), compute=True).claims[0]
        assert (claim.origin, claim.verdict) == ("paper", verdict)
    assert "no colour" in claim.reason


def test_the_floor_is_the_least_error_at_each_number_of_shared_features():
    errors = np.array([[0.5, 0.2, 0.4, 0.3, 0.9], [0.1, 0.6, 0.7, 0.8, 0.2]])
    levels, least = floors(np.array([7, 3, 7, 3, 5]), errors)
    assert (levels.tolist(), least.tolist()) == ([3, 5, 7], [[0.2, 0.9, 0.4], [0.6, 0.2, 0.1]])


def test_a_repeat_does_not_choose_its_own_peak():
    values = xr.DataArray([[1, 4], [3, 1], [3, 1]], dims=["repeat", "arm"])
    assert at_highest(values, "arm").values.tolist() == [1, 1, 1]


def test_the_last_checkpoint_is_the_trained_ensemble_and_the_first_the_untrained(smoke):
    study = smoke(repeats=1)
    along, ends = (study.experiments[name].run() for name in ("checkpoints", "interaction"))
    assert along.epoch.values.tolist() == [0, 1, 4]
    for name in ("head_frequency", "tail_frequency"):
        expected = ends[name].sel(source=["untrained", "trained"])
        assert_allclose(along[name].isel(epoch=[0, -1]), expected, rtol=0.01)
    assert study.experiments["checkpoints"].run(steps=2).equals(along)  # It outlasts `steps`.


def test_a_pool_is_also_tested_at_a_size_that_disjoint_sets_cannot_have(smoke, monkeypatch):
    asked, train = [], features.train_ensemble

    def noted(*arguments, **options):
        asked.append((options["subsets"], options["n_examples"]))
        return train(*arguments, **options)

    monkeypatch.setattr(features, "train_ensemble", noted)
    smoke(repeats=1, members=2, n_examples=31000).experiments["agreement"].run()
    assert asked == [*((name, 30000) for name in features.SUBSETS), ("pooled", 31000)]
