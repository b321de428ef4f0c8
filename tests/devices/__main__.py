"""On a machine with a GPU, from a clone: python -m tests.devices

Compares each instrument with the CPU, then prints the benchmark table. It needs only torch,
torchvision, xarray, matplotlib and pytest, and not even this package installed.
"""

import argparse
import os
from pathlib import Path

import pytest

from analysis.runtime import resolve_device
from tests.benchmarks.__main__ import table

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--only", default="", help="the benchmarks whose task contains this")
parser.add_argument("--even-on-cpu", action="store_true")
given, device = parser.parse_args(), resolve_device()
if device.type == "cpu" and not given.even_on_cpu:
    parser.error("torch finds neither CUDA nor MPS here, so nothing would be tested.")
os.environ |= {"ANALYSIS_PROGRESS": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
status = pytest.main(["-q", str(Path(__file__).with_name("test_accelerators.py"))])
table(device, given.only)
raise SystemExit(status)
