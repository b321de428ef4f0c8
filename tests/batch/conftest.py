"""A small notebook, which logs its training steps and can be made to misbehave."""

import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import numpy as np
import psutil
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

PARAMETERS = """
seed = 0
repeats = 3
device = "cpu"
dataset = "table.npz"
model = "nets.py:make"
experiments = "all"
optimizer = "adam"
lr = 0.01
steps = 4
batch_size = 8
pause = 0.0
output_dir = "results"
result_name = "small"
"""
CHECK = """
from analysis.notebook import Study, claims, rules
study = Study(globals(), ["fit"], pause=rules.real(closed=True))
"""
BODY = """
import os, pathlib, time, torch
from analysis import training

def loss(output, y):
    with open(f"steps-{result_name}.log", "a") as log:
        print(os.getpid(), torch.get_num_threads(), os.getenv("CUDA_VISIBLE_DEVICES"), file=log)
    time.sleep(pause)
    return torch.nn.functional.cross_entropy(output, y)

def fit(seed):
    measure = lambda network: training.evaluate(network, study.data.test)
    budget = {"steps": steps, "lr": lr, "batch_size": batch_size, "at": [0, steps // 2, steps]}
    budget |= {"loss": loss, "measure": measure, "seed": seed}
    return training.train(study.build(model), study.data.train, **budget)

if pathlib.Path(f"fail-{result_name}").exists():
    raise RuntimeError("<b>planted</b>")
fits = study.sweep(fit)
claim = claims.less(f"The loss falls at {lr}", fits.loss[:, -1], fits.loss[:, 0], "start")
study.record("fit", fits, claim)
study.save()
"""
NETS = """
from torch import nn
from sizes import WIDTH

def make():
    layers = nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(WIDTH, 2))
"""


@pytest.fixture
def small(tmp_path, monkeypatch):
    """Moves into a folder with small.ipynb, its data, and its model in two files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    x = np.random.default_rng(0).normal(size=(60, 4))
    np.savez("table.npz", x=x, y=x[:, 0] > 0)
    Path("nets.py").write_text(NETS)
    Path("sizes.py").write_text("WIDTH = 8")
    cells = [new_markdown_cell("# A small study")]
    for source, tags in [(PARAMETERS, ["parameters"]), (CHECK, ["check"]), (BODY, [])]:
        cells.append(new_code_cell(source, metadata={"tags": tags}))
    nbformat.write(new_notebook(cells=cells), "small.ipynb")
    return "small.ipynb"


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Tests run in the background ignore it.


class Processes:
    """Starts commands as a user would, and ends whatever they leave."""

    def __init__(self):
        self.seen = []

    def start(self, *arguments):
        self.seen.append(
            psutil.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                stderr=subprocess.DEVNULL,
                preexec_fn=hear_ctrl_c,
            )
        )
        return self.seen[-1]

    @staticmethod
    def wait_until(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return found

    @staticmethod
    def steps(name="*"):
        """The kernel's process number, its threads and its GPU, at each training step so far."""
        logs = sorted(Path().glob(f"steps-{name}.log"))
        return [line.split() for log in logs for line in log.read_text().splitlines()]

    def kernels_are_gone(self):
        def is_alive(pid):
            try:
                return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        return not any(is_alive(int(pid)) for pid in {step[0] for step in self.steps()})


@pytest.fixture
def processes():
    yield (started := Processes())
    for process in started.seen:
        if process.poll() is None:
            for child in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.wait()
