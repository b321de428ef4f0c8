import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr

import analysis
from analysis import results
from analysis.cli import main, merge
from analysis.cli.execute import own_gpu, visible_gpus
from analysis.cli.plan import plan_sweep, read_grid
from analysis.notebook import claims

GRID = ["--grid", "seed", "0", "1", "--grid", "lr", "1e-2", "0.1"]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["--grid", "sede", "1"], "Did you mean 'seed'"),
        (
            ["--grid", "seed", "0", "1", "--grid", "lr", "0.1", "-1"],
            "At seed=0,lr=-1: small: lr must",
        ),
        (["--grid", "lr", "0.1", "1e-1"], "a value of lr twice"),
        (["--grid", "lr"], "has no values"),
        (["--grid", "lr", "1", "-p", "lr", "2"], "by -p and by --grid"),
        (["--grid", "lr", "1", "--jobs", "0"], "--jobs must be"),
    ],
)
def test_the_whole_grid_is_checked_before_anything_runs(small, capsys, arguments, fix):
    assert main(["sweep", small, "--out", "out", *arguments]) == 2
    assert fix in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_grid_file_reads_like_flags_and_points_get_safe_different_names(small):
    Path("grid.yaml").write_bytes(
        "\ufefflr: [1e-3, 0.1]\r\ndataset:\r\n- table.npz\r\n- ./table.npz\r\n".encode()
    )
    sweep = plan_sweep(small, Path("out"), None, {}, read_grid([["grid.yaml"]]), False)
    assert sweep.grid == {"lr": [0.001, 0.1], "dataset": ["table.npz", "./table.npz"]}
    assert len({job.name for job in sweep.jobs}) == 4
    assert {job.path(".nc").parent for job in sweep.jobs} == {Path("out/small").absolute()}


def test_merging_labels_points_fills_failures_and_keeps_unequal_shapes_apart(small):
    sweep = plan_sweep(small, Path("out"), None, {}, {"seed": [5, 3], "steps": [2, 1]}, False)
    ahead = "2999-01-01T00:00:00+00:00"  # By a worker's clock.
    for job in sweep.jobs:
        seed, steps = job.parameters["seed"], job.parameters["steps"]
        even = xr.Dataset(
            {"v": ("repeat", [10 * seed + steps] * 2)}, {"seed": ("repeat", [seed, 9])}
        )
        made = [("even", claims.greater(f"In {steps}", [seed] * (2 + steps), 0, "zero"))]
        groups = {"even": even, "curve": xr.Dataset({"v": ("step", np.ones(steps))})}
        tree = xr.DataTree.from_dict(groups | {"claims": claims.to_dataset(made)})
        tree.attrs = results.provenance(job.parameters, "cpu", 1.0) | {"created": ahead}
        analysis.save(tree, job.path(".nc"))
    analysis.save(merge.merge(sweep, {"seed=3,steps=1": "it broke"}), "merged.nc")
    merged = analysis.load("merged.nc")
    assert merged["even"].v.dims == ("seed", "steps", "repeat")
    np.testing.assert_equal(
        merged["even"].v.sel(seed=[3, 5], steps=[1, 2])[..., 0].values, [[np.nan, 32], [51, 52]]
    )
    assert merged["even"].inner_seed.sel(seed=3, steps=2).values.tolist() == [3, 9]
    assert {
        name: (node.sizes["step"], node["steps"].item())
        for name, node in merged["curve"].children.items()
    } == {
        "seed=5,steps=2": (2, 2),
        "seed=5,steps=1": (1, 1),
        "seed=3,steps=2": (2, 2),
    }
    verdicts = merged["claims"].verdict.sel(claim="In 2").values.tolist()
    assert verdicts == [["holds", "not made"], ["holds", "not run"]]
    assert json.loads(merged.attrs["failed"]) == {"seed=3,steps=1": "it broke"}
    assert merged.attrs["created"] == ahead  # Or the report would take the points for replaced.


def test_a_statement_that_is_made_twice_gets_a_number_and_no_claim_is_no_obstacle():
    made = [("fit", claims.greater(text, [4, 5, 6], 0, "zero")) for text in "aba"]
    parts = [claims.to_dataset(made), claims.to_dataset([])]
    joined = merge._claims(parts, {"seed": [0, 1]}, [False, False])
    assert joined.claim.values.tolist() == ["a", "b", "a (2)"]
    assert joined.verdict.values.tolist() == [["holds"] * 3, ["not made"] * 3]
    assert joined.difference.notnull().sum(["claim", "repeat"]).values.tolist() == [9, 0]
    assert not merge._claims(parts[1:], {"seed": [0]}, [False]).claim.size


def test_running_jobs_get_different_gpus_and_a_third_waits(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "made-up-a,made-up-b")
    gpus = visible_gpus()
    with own_gpu(gpus, None) as first, own_gpu(gpus, None) as second:
        assert {*first.values(), *second.values()} == {"made-up-a", "made-up-b"}
        with pytest.raises(ZeroDivisionError), own_gpu(gpus, waiting=lambda: 1 / 0):
            pass
        with own_gpu([], None) as none:
            assert not none


def test_two_runs_take_turns_at_a_single_gpu():
    with own_gpu(["made-up-c"], None), pytest.raises(ZeroDivisionError):
        own_gpu(["made-up-c"], waiting=lambda: 1 / 0).__enter__()
    with own_gpu(["made-up-c"], None) as environment:
        assert environment == {"CUDA_VISIBLE_DEVICES": "made-up-c"}


def test_a_job_on_the_cpu_takes_no_gpu(small):
    sweep = plan_sweep(small, Path("out"), None, {}, {"device": ["cpu", "auto"]}, elsewhere=True)
    assert [job.wants_gpu for job in sweep.jobs] == [False, True]


def test_a_worker_imports_no_torch():
    code = "import sys, analysis.cli.execute, analysis.cache.workers; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_schedulers_workers_may_have_a_gpu_that_this_machine_lacks(small):
    def plan(device, elsewhere):
        return plan_sweep(
            small, Path("o"), None, {"device": device}, {"seed": [0]}, True, elsewhere
        )

    assert plan("cuda:99", elsewhere=True).jobs[0].parameters["device"] == "cuda:99"
    with pytest.raises(ValueError, match="not available"):
        plan("cuda:99", elsewhere=False)
    with pytest.raises(ValueError, match="Unknown device 'gpu'"):
        plan("gpu", elsewhere=True)


def without_times(path):
    tree = analysis.load(path)
    tree.attrs = {}
    return tree


def start_cluster(processes):
    """Of two workers. The second is the daemon child of a nanny, as is dask's default."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    processes.start("dask", "scheduler", "--port", port, *local)
    address = f"tcp://127.0.0.1:{port}"
    return address, [
        processes.start("dask", "worker", address, "--nthreads", 1, nanny, *local)
        for nanny in ("--no-nanny", "--nanny")
    ]


@pytest.mark.slow
def test_a_serial_run_local_workers_and_a_scheduler_that_loses_one_agree(
    small, processes, monkeypatch, capsys
):
    distributed = pytest.importorskip("distributed")
    Path("fail-seed=1,lr=0.1").touch()
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "distributed", None)
        assert main(["sweep", small, *GRID, "--out", "serial", "--scheduler", "any.json"]) == 2
        assert "pip install distributed" in capsys.readouterr().err
        assert main(["sweep", small, *GRID, "--out", "serial"]) == 1
    assert analysis.load("serial/small.nc")["fit"].loss.notnull().all(["repeat", "step"]).sum() == 3
    page = Path("serial/index.html").read_text("utf-8")
    assert "&lt;b&gt;planted" in page and "<b>" not in page and "http" not in page
    Path("fail-seed=1,lr=0.1").unlink()
    assert main(["sweep", small, *GRID, "--out", "serial"]) == 0
    assert len(processes.steps()) == 4 * 3 * 4  # The three finished points did not run again.
    written = Path("serial/small.nc").stat().st_mtime_ns
    assert main(["sweep", small, *GRID, "--out", "serial"]) == 0
    assert Path("serial/small.nc").stat().st_mtime_ns == written  # Nor is it merged again.
    serial = without_times("serial/small.nc")
    assert serial["fit"].loss.dims == ("seed", "lr", "repeat", "step")
    assert len(pd.read_csv("serial/small.claims.csv").query("verdict != 'not made'")) == 4

    local = processes.start("analysis", "sweep", small, *GRID, "--out", "local", "--jobs", 2)
    processes.wait_until(lambda: len(processes.steps()) > 48)
    listening = set()
    for process in [local, *local.children(recursive=True)]:
        with suppress(psutil.Error):  # A kernel may just have ended.
            listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
    assert local.wait() == 0
    assert listening <= {"127.0.0.1"}  # A kernel has one such port, while it runs.
    assert {step[1] for step in processes.steps()} == {"1"}
    xr.testing.assert_identical(without_times("local/small.nc"), serial)

    address, workers = start_cluster(processes)
    with distributed.Client(address, timeout=60) as client:
        client.wait_for_workers(2)
    remote = processes.start(
        "analysis",
        "sweep",
        small,
        *GRID,
        "--out",
        "remote",
        "--scheduler",
        address,
        "-p",
        "pause",
        0.1,
    )
    processes.wait_until(lambda: len(processes.steps()) > 98 and workers[0].children())
    workers[0].kill()
    assert remote.wait() == 0
    xr.testing.assert_identical(without_times("remote/small.nc"), serial)

    before = len(processes.steps())
    slow = processes.start(
        "analysis",
        "sweep",
        small,
        *GRID,
        "--out",
        "slow",
        "--scheduler",
        address,
        "-p",
        "pause",
        100,
    )
    processes.wait_until(lambda: len(processes.steps()) > before)
    slow.kill()
    processes.wait_until(processes.kernels_are_gone, 20)


def test_a_worker_that_cannot_see_the_folder_says_so_at_the_start(
    small, monkeypatch, capsys, processes
):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(Path, "touch", lambda path: None)  # The workers then miss the token.
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with distributed.LocalCluster(n_workers=1, processes=False, **options) as local:
        assert (
            main(["sweep", small, *GRID, "--out", "out", "--scheduler", local.scheduler_address])
            == 2
        )
    assert f"cannot see {Path('out').absolute()}. Give --out a folder" in capsys.readouterr().err
    assert not processes.steps()


@pytest.mark.slow
def test_an_adaptive_cluster_gets_a_worker_and_a_retiring_one_hands_its_point_on(small, processes):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with distributed.LocalCluster(0, threads_per_worker=1, processes=False, **options) as local:
        point = ["--grid", "seed", 0, "-p", "pause", 0.5, "--out", "out"]
        sweep = processes.start(
            "analysis", "sweep", small, *point, "--scheduler", local.scheduler_address
        )
        processes.wait_until(lambda: local.scheduler.tasks)  # What an adaptive cluster waits for.
        local.scale(1)
        processes.wait_until(processes.steps)
        (first,) = local.workers.values()
        local.scale(2)
        retiring = distributed.Status.closing_gracefully  # As at the end of its --lifetime.
        first.loop.add_callback(setattr, first, "status", retiring)
        assert sweep.wait(240) == 0
    assert len({pid for pid, *_ in processes.steps()}) == 2
