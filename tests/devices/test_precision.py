"""Torch's switches for TF32, and MPS's lack of float64, neither of which needs the hardware."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from analysis import features, probing
from analysis.gradients import backward

SWITCHES = """
import torch
from torch import backends as b
from analysis.runtime import full_precision

kernels = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul
older = "b.cuda.matmul.allow_tf32", "b.cudnn.allow_tf32", "torch.get_float32_matmul_precision()"

def state():
    found = [kernel.fp32_precision for kernel in kernels]
    for switch in older:
        try:
            found.append(eval(switch))
        except RuntimeError:
            found.append("raises")
    return found

for setting in [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; assert b.cuda.matmul.fp32_precision == 'none'",
    "b.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "b.cudnn.allow_tf32 = False",
]:
    exec(setting)
    before = state()
    with full_precision(torch.device("cuda")):
        assert state() == [*["ieee"] * 4, False, False, "highest"], (setting, state())
    assert state() == before, (setting, before, state())
"""


def test_tf32_is_off_by_both_kinds_of_switch_and_comes_back():
    done = subprocess.run([sys.executable, "-c", SWITCHES], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_no_product_of_a_measurement_runs_at_the_callers_lower_precision():
    seen = []

    class Products(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ in ("matmul", "linear") and args[0].dtype == torch.float32:
                seen.append(torch.backends.mkldnn.matmul.fp32_precision)
            return func(*args, **kwargs or {})

    torch.set_float32_matmul_precision("medium")
    try:
        with Products():
            features.principal_components(torch.randn(2, 30, 6), k=2)
            with probing.borrowed(nn.Linear(3, 2)) as model:
                model(torch.ones(3))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert set(seen) == {"ieee"}


class OnMps(torch.Tensor):
    """Says that it is on MPS, and like MPS cannot become float64, even on its way to the CPU."""

    device, is_mps = torch.device("mps"), True

    def __deepcopy__(self, memo):
        return self.cpu().clone().as_subclass(OnMps)

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    def to(self, *arguments, **named):
        if (moved := self.cpu().to(*arguments, **named)).dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64")
        return moved


@pytest.mark.parametrize("on_mps", ["gradient", "exp_avg"])
def test_an_optimisers_step_leaves_mps_before_it_is_widened(on_mps):
    weight = nn.Parameter(torch.ones(3))
    adam, weight.grad = torch.optim.Adam([weight]), torch.tensor([1.0, -2, 3])
    adam.step()
    gradient, names = {"gradient": torch.tensor([2.0, 1, -1])}, {id(weight): "gradient"}
    expected = backward.next_step(adam, names, gradient)
    holder = gradient if on_mps == "gradient" else adam.state[weight]
    holder[on_mps] = holder[on_mps].as_subclass(OnMps)
    torch.testing.assert_close(backward.next_step(adam, names, gradient), expected, rtol=0, atol=0)
