"""Times of the command line and the widgets.

python -m tests.benchmarks.batch start | workers | resume | explorers RESULT.nc ...
"""

import io
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import analysis


def seconds(*arguments):
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def sweep(out, points, *options):
    grid = ["--grid", "seed", *range(points)]
    return seconds("-m", "analysis", "sweep", "gradient_directions", "--out", out, *grid, *options)


def start():
    for arguments in (["-c", "import analysis"], ["-m", "analysis", "--help"]):
        print(f"{arguments[-1]}: {statistics.median(seconds(*arguments) for _ in range(9)):.2f} s")


def workers():
    """Two unrelated processes with half the points each show what the machine allows."""
    options = ["-p", "experiments", "bias,decomposed"]
    with tempfile.TemporaryDirectory() as out, ThreadPoolExecutor() as pool:
        one, two = (sweep(f"{out}/{n}", 8, *options, "--jobs", n) for n in (1, 2))
        apart = max(pool.map(lambda half: sweep(f"{out}/{half}", 4, *options), "ab"))
    print(f"8 points: one worker {one:.0f} s, two {two:.0f} s, {one / two:.2f} times as fast")
    print(f"Two separate runs of 4 points: {apart:.0f} s, {one / apart:.2f} times as fast")


def resume():
    options = ["-p", "experiments", "convex", "--jobs", 2]
    with tempfile.TemporaryDirectory() as out:
        first, again = (sweep(out, 100, *options) for _ in range(2))
    print(f"100 points: {first:.0f} s at first, and {again:.1f} s once finished")


def explorers(*results):
    for path in results:
        with redirect_stdout(io.StringIO()):
            found = analysis.reopen(path)
        for explorer in found:
            times = []
            for control in explorer.controls.values():
                first = control.index
                for index in range(0, len(control.options), 1 + len(control.options) // 8):
                    if index != first:  # Only pictures that it has not drawn before.
                        started = time.perf_counter()
                        control.index = index
                        times.append(1e3 * (time.perf_counter() - started))
                control.index = first
            assert not explorer.message.value
            median, name = statistics.median(times), explorer.draw.__name__
            print(f"{path}, {name}: median {median:.0f} ms, slowest {max(times):.0f}")


if __name__ == "__main__":
    {job.__name__: job for job in (start, workers, resume, explorers)}[sys.argv[1]](*sys.argv[2:])
