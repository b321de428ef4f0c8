"""On a machine with a GPU, from a clone: python -m tests.devices

Within eight minutes it compares each instrument with the CPU, runs the benchmarks, and runs each
paper's headline experiment at the largest size that fits. It starts no kernel, and writes a table.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile

import torch

from analysis.runtime import resolve_device

# By when each part must have ended, as a share of the time. What one leaves over goes to the next.
ENDS = {"tests": 0.25, "benchmarks": 0.5, "experiments": 0.97}


def rows_of(part, device, seconds, options):
    """Each part has a process of its own, so that a hang or a crash costs only its last row."""
    command = [sys.executable, "-u", "-m", "tests.devices.parts", part, str(device)]
    with TemporaryFile("w+", encoding="utf-8") as output:
        try:
            command += [str(time.time() + 0.9 * seconds), *options]
            status = subprocess.run(command, stdout=output, timeout=seconds).returncode
            problem = status and "It failed. See the terminal."
        except subprocess.TimeoutExpired:
            problem = "It ran out of time."
        output.seek(0)
        lines = output.read().splitlines()
    print(*lines, sep="\n", flush=True)
    rows = [line for line in lines if line.startswith("| ")]
    return [*rows, f"| The rest of the {part} | | {problem} |"] if problem else rows, bool(problem)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--out", type=Path, default=Path("build/devices.md"))
    parser.add_argument("--tiny", action="store_true", help="only try the command, also on a CPU")
    given, device, started = parser.parse_args(), resolve_device(), time.monotonic()
    if device.type == "cpu" and not given.tiny:
        parser.error("torch finds neither CUDA nor MPS here, so nothing would be tested.")
    os.environ |= {"ANALYSIS_PROGRESS": "0", "PYTHONUTF8": "1"}
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    name = torch.cuda.get_device_name() if device.type == "cuda" else device.type.upper()
    table = [f"| {name}, torch {torch.__version__} | Seconds | Result |", "| --- | --- | --- |"]
    given.out.parent.mkdir(parents=True, exist_ok=True)
    has_failed = False
    for part, end in ENDS.items():
        seconds = started + 60 * given.minutes * end - time.monotonic()
        rows, failed = rows_of(part, device, seconds, ["tiny"] if given.tiny else [])
        table, has_failed = table + rows, has_failed or failed
        given.out.write_text("\n".join(table) + "\n", encoding="utf-8")
    print(f"The table is in {given.out}.")
    raise SystemExit(has_failed)
