import random

import numpy as np
import pytest
import torch

from analysis import progress, runtime


@pytest.mark.parametrize(
    ("device", "message"),
    [
        ("cuda", "Set device to 'cpu' or 'auto'"),
        ("gpu", "Choose from: auto"),
        ("cuda:x", "Unknown"),
    ],
)
def test_a_missing_device_names_the_fix(monkeypatch, device, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ValueError, match=message):
        runtime.resolve_device(device)


def test_auto_prefers_cuda_and_an_index_must_exist(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert runtime.resolve_device().type == "cuda"
    with pytest.raises(ValueError, match="finds 2 CUDA"):
        runtime.resolve_device("cuda:2")


def test_a_seeded_block_repeats_and_leaves_the_global_streams_alone():
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()  # noqa: NPY002

    with runtime.seeded(5):
        expected = draws(), draws()
    with runtime.seeded(5):
        first = draws()
        with runtime.seeded(6):
            assert set(draws()).isdisjoint(first)
        assert (first, draws()) == expected


def test_neighbouring_seeds_share_no_repeat():
    assert len({runtime.derive_seed(s, "repeat", r) for s in range(20) for r in range(20)}) == 400


@pytest.mark.parametrize(
    ("patience", "setting", "shown"), [(0, "1", True), (0, "0", False), (1e9, "1", False)]
)
def test_progress_shows_only_for_long_work(monkeypatch, capsys, patience, setting, shown):
    monkeypatch.setattr(progress, "PATIENCE", patience - 1)
    monkeypatch.setenv("ANALYSIS_PROGRESS", setting)
    assert list(progress.progress(range(5), "counting")) == [0, 1, 2, 3, 4]
    assert ("counting" in capsys.readouterr().err) == shown
