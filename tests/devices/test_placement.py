"""Without a GPU, catch the tensors that would land on the CPU beside a model that is elsewhere."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import _device_constructors

import analysis
from tests.devices.cases import CASES, measured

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
def test_the_gpu_command_needs_little_more_than_torch():
    absent = "scipy tqdm yaml bs4 h5netcdf h5py safetensors papermill ipywidgets dask"
    code = f"""
import sys, runpy
sys.modules.update(dict.fromkeys({absent.split()}))
from tests.devices.cases import INSTRUMENTS, measured
for instrument in INSTRUMENTS:
    measured(instrument, "mlp", "cpu")
sys.argv = ["", "--even-on-cpu", "--only", "20 × cnn, 1,000"]
runpy.run_module("tests.devices", run_name="__main__")
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| Interaction tensor, 20 × cnn" in done.stdout
