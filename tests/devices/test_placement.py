"""Without a GPU, catch the tensors that would land on the CPU beside a model that is elsewhere."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

import analysis
from analysis import catalogue
from tests.devices.__main__ import rows_of
from tests.devices.cases import CASES, measured
from tests.devices.parts import between

PACKAGE = Path(analysis.__file__).parent


class NamedDevices(TorchFunctionMode):
    """Notes each tensor that the package makes without a device. Weights start where they are."""

    def __init__(self):
        super().__init__()
        self.faults = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in _device_constructors() and (kwargs or {}).get("device") is None:
            caller = sys._getframe(1)
            while caller.f_code.co_name == "__torch_function__":  # Of another mode, above this.
                caller = caller.f_back
            file = Path(caller.f_code.co_filename)
            if file.is_relative_to(PACKAGE) and caller.f_code.co_qualname != "Tokens.__init__":
                self.faults.add(f"{file.name}:{caller.f_lineno}")
        return func(*args, **kwargs or {})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("instrument", "model"), CASES)
def test_the_package_names_the_device_of_every_tensor_it_makes(instrument, model):
    with NamedDevices() as mode:
        found = measured(instrument, model, "cpu")
    assert not mode.faults
    assert np.isfinite(found).all() and found.any()  # So the accelerators have something to match.


def test_a_planted_fault_is_caught():
    code = compile("eye(2, device='cpu')\neye(2)", PACKAGE / "planted.py", "exec")
    with NamedDevices() as mode:
        exec(code, {"eye": torch.eye})
    assert mode.faults == {"planted.py:2"}


def test_no_line_makes_a_tensor_without_a_device():
    """Also the lines that the cases above do not reach."""
    names = {f"torch.{function.__name__}" for function in _device_constructors()}
    faults = [
        f"{file.name}:{node.lineno}"
        for file in PACKAGE.rglob("*.py")
        for tree in [ast.parse(file.read_bytes())]
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in names
        and "device" not in [keyword.arg for keyword in node.keywords]
        and not (file.name == "modules.py" and ast.unparse(node.func) == "torch.randn")
    ]
    assert not faults


@pytest.mark.slow
def test_the_gpu_command_writes_its_table_without_a_kernel(tmp_path):
    absent = ["jupyterlab", "jupyter_client", "ipykernel", "papermill", "nbconvert"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules |= dict.fromkeys({absent})"
    )
    command = [sys.executable, "-m", "tests.devices", "--tiny", "--out", tmp_path / "table.md"]
    paths = {"PYTHONPATH": str(tmp_path)}
    subprocess.run(command, cwd=PACKAGE.parent, env=os.environ | paths, check=True)
    _, _, tests, benchmark, *headlines = (tmp_path / "table.md").read_text("utf-8").splitlines()
    assert "0 failed" in tests and "times its floor" in benchmark
    for name, row in zip(catalogue.NOTEBOOKS, headlines, strict=True):
        assert row.startswith(f"| {name}: ") and "of the way to the paper's sizes" in row


def test_a_part_of_the_gpu_command_that_overruns_is_ended_and_named():
    rows, has_failed = rows_of("benchmarks", "cpu", 0.1, [])
    assert has_failed and rows == ["| The rest of the benchmarks | | It ran out of time. |"]


def test_sizes_grow_towards_the_papers_by_equal_factors():
    ours = {"steps": 100, "lr": 0.1, "repeats": 5, "width": None, "float64": False}
    paper = {"steps": 10_000, "lr": 0.001, "repeats": 3, "width": 8, "float64": True}
    assert between(ours, paper, 0.5) == {"steps": 1000, "lr": 0.01}
