import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
import xarray as xr

import analysis
from analysis.cli import main
from analysis.cli.plan import plan

pytestmark = pytest.mark.slow


def same(first, second):
    for name in ("fit", "claims"):
        xr.testing.assert_identical(analysis.load(first)[name], analysis.load(second)[name])


def test_a_run_cut_off_in_every_way_ends_as_an_uninterrupted_one(small, processes, monkeypatch):
    monkeypatch.setenv("ANALYSIS_CHECKPOINT_SECONDS", "0")  # So that kills also hit writes.
    command = ["run", small, "-p", "steps", "60", "-p", "pause", "0.02", "--out"]
    assert main([*command, "whole"]) == 0
    Path("steps-small.log").unlink()

    endings = {"Ctrl-C": 130, "SIGTERM": 130, "the run": -signal.SIGKILL, "the kernel": 1}
    for ending, status in endings.items():
        goal = len(processes.steps()) + random.randint(5, 25)
        run = processes.start("analysis", *command, "cut")
        processes.wait_until(lambda goal=goal: len(processes.steps()) >= goal)
        if ending == "the kernel":
            os.kill(int(processes.steps()[-1][0]), signal.SIGKILL)
        elif ending == "Ctrl-C":
            os.killpg(run.pid, signal.SIGINT)  # A terminal sends it to the workers too.
        else:
            run.send_signal(signal.SIGTERM if ending == "SIGTERM" else signal.SIGKILL)
        assert run.wait() == status
        processes.wait_until(processes.kernels_are_gone, 10 if ending == "the run" else 0)
        assert not Path("cut/small.nc").exists()
        assert Path("cut/small.failed.ipynb").exists() == (ending == "the kernel")

    Path("cut/small.nc").mkdir()  # The result cannot be written.
    assert main([*command, "cut"]) == 1
    Path("cut/small.nc").rmdir()
    assert main([*command, "cut"]) == 0
    same("cut/small.nc", "whole/small.nc")
    assert 180 <= len(processes.steps()) <= 180 + 20  # Each start repeats a step or two.
    assert {file.name for file in Path("cut").iterdir()} == {
        "small.nc",
        "small.ipynb",
        "small.ipynb.html",
        "index.html",
        ".resume",
    }


def test_a_kernel_ends_if_its_worker_was_killed_while_it_started(tmp_path):
    """This process adopts it, as a desktop's session does, so its parent never becomes init."""
    register = f"""
import os, pathlib, types
from analysis.cli.execute import _register_kernel
job = types.SimpleNamespace(request="any", fresh=False, threads=None, modules={{}})
_register_kernel(job, pathlib.Path({str(tmp_path)!r}), {{}})
print(os.getpid(), end="")
"""
    worker = subprocess.check_output([sys.executable, "-c", register], text=True)
    *command, _ = json.loads((tmp_path / "kernels/python3/kernel.json").read_text())["argv"]
    environment = os.environ | {"JPY_PARENT_PID": worker}
    subprocess.run([*command, tmp_path / "kernel.json"], env=environment, timeout=20, check=True)


def test_two_runs_at_one_folder_do_the_work_once_and_any_change_undoes_it(small, processes):
    runs = [processes.start("analysis", "run", small, "--out", "out") for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert len(processes.steps()) == 3 * 4
    attributes = analysis.load("out/small.nc").attrs
    assert len(attributes["data_hash"]) == len(attributes["model_hash"]) == 64

    def is_reused(**overrides):
        return plan([small], Path("out"), None, overrides)[0].finished()

    def edit_notebook():
        notebook = nbformat.read(small, 4)
        notebook.cells[-1].source += "pass"
        nbformat.write(notebook, small)

    assert is_reused() and not is_reused(lr="0.02")
    for file, change in {
        "table.npz": lambda: np.savez("table.npz", x=np.ones((60, 4)), y=np.arange(60) % 2),
        "nets.py": lambda: Path("nets.py").write_text(Path("nets.py").read_text() + "#"),
        "sizes.py": lambda: Path("sizes.py").write_text("WIDTH = 9"),
        "out/small.nc": lambda: Path("out/small.nc").write_bytes(b"cut short"),
        small: edit_notebook,
    }.items():
        before = Path(file).read_bytes()
        change()
        assert not is_reused(), file
        Path(file).write_bytes(before)
        assert is_reused()
    assert not plan([small], Path("out"), None, {}, fresh=True)[0].finished()


def test_checkpoints_are_not_used_once_the_model_has_changed(small, processes):
    command = ["run", small, "-p", "pause", "0.3", "--out", "out"]
    Path("out/small.nc").mkdir(parents=True)
    assert main(command) == 1
    Path("out/small.nc").rmdir()
    Path("sizes.py").write_text("WIDTH = 16")
    assert main(command) == 0
    assert len(processes.steps()) == 2 * 3 * 4


def test_runs_in_one_folder_share_their_work_unless_fresh(small, processes):
    assert main(["run", small, "--out", "out"]) == 0
    assert main(["run", small, "--out", "out", "-p", "repeats", "4"]) == 0
    assert len(processes.steps()) == 4 * 4
    assert main(["run", small, "--out", "out", "-p", "repeats", "4", "--fresh"]) == 0
    assert len(processes.steps()) == 2 * 4 * 4
