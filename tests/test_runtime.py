import random

import numpy as np
import pytest
import torch

from analysis import probing, progress, runtime, training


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


def test_cudnn_is_deterministic_in_our_work_and_then_as_the_user_had_it(monkeypatch):
    def look(*arguments):
        seen.append((cudnn.deterministic, cudnn.benchmark))

    cudnn, model, seen = torch.backends.cudnn, torch.nn.Linear(3, 2), []
    monkeypatch.setattr(cudnn, "benchmark", True)
    model.weight.register_hook(look)
    training.train(model, (torch.randn(4, 3), torch.arange(4) % 2), steps=1)
    with pytest.raises(KeyError), probing.borrowed(model):
        look()
        raise KeyError
    look()
    assert seen == [(True, False), (True, False), (False, True)]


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


V1 = {
    "memory/job/memory.limit_in_bytes": "1000",
    "memory/job/memory.usage_in_bytes": "700",
    "memory/job/memory.stat": "active_file 1\ntotal_active_file 20\ntotal_inactive_file 30\n",
    "memory/job/step/memory.limit_in_bytes": "9223372036854771712",
}
V2 = {
    "job/memory.max": "1000\n",
    "job/memory.current": "700\n",
    "job/memory.stat": "anon 650\nactive_file 20\ninactive_file 30\n",
    "job/step/memory.max": "max\n",
    "other/memory.max": "5\n",
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("4:memory:/job/step\n2:cpu,cpuacct:/job/step\n1:pids:/\n0::/", V1),
        ("0::/job/step", V2),
        ("0::/job", V2),
        # A container sees its own group as the root.
        ("4:memory:/a/b\n2:cpu,cpuacct:/a/b", {k.replace("job/", ""): v for k, v in V1.items()}),
        ("0::/", {k.removeprefix("job/"): v for k, v in V2.items()}),
    ],
)
def test_the_limits_of_a_control_group_and_those_above_it(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(runtime, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(runtime, "_GROUPS", tmp_path)
    assert runtime.free_memory(runtime.CPU) == 1000 - 700 + 20 + 30


@pytest.mark.parametrize("n", [65, 150])
def test_a_gram_matrix_formed_in_strips_has_the_plain_value_and_gradient(n):
    x = torch.randn(n, 4200, dtype=torch.float64, requires_grad=True)
    ours, plain, weights = runtime.row_products(x), x @ x.T, torch.randn(n, n).double()
    assert ours.grad_fn.name() != plain.grad_fn.name()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(k, x, weights) for k in (ours, plain)))
