"""Times of the command line and the widgets.

python -m tests.benchmarks.batch start | workers | resume | explorers [RESULT.nc ...]
"""

import ast
import io
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from matplotlib.figure import Figure

from analysis import catalogue, plotting
from analysis.report.saved import Saved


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
    """Every playground, and the explorers of these results, or else of a new default run."""
    with tempfile.TemporaryDirectory() as out:
        if not results:
            seconds("-m", "analysis", "run", *catalogue.EVERY_NOTEBOOK, "--out", out)
        found = dict([*playgrounds(), *views(results or sorted(Path(out).glob("*.nc")))])
    print("| Explorer | Median, ms | Slowest control | Its median | Slowest move | Plain figure |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name, explorer in found.items():
        times = {label: [*redraws(explorer, own)] for label, own in explorer.controls.items()}
        medians = {label: statistics.median(own) for label, own in times.items() if own}
        slowest, every = max(medians, key=medians.get), [*chain(*times.values())]
        row = f"{statistics.median(every):.0f} | {slowest} | {medians[slowest]:.0f}"
        plain = statistics.median(plain_figure() for _ in range(3))
        print(f"| {name} | {row} | {max(every):.0f} | {plain:.0f} |", flush=True)


def plain_figure():
    """The milliseconds that matplotlib takes for two empty panels, as a measure of the machine."""
    started, figure = time.perf_counter(), Figure((9, 3.4), layout="constrained")
    figure.subplots(1, 2)
    figure.savefig(io.BytesIO(), format="png")
    return 1e3 * (time.perf_counter() - started)


def playgrounds():
    """As each notebook's own cell makes it."""
    for name in catalogue.EVERY_NOTEBOOK:
        code = [own for own in catalogue.cells(catalogue.find(name)) if own["cell_type"] == "code"]
        toys, names = catalogue.tagged(code, catalogue.TOY), {}
        for node in ast.parse("\n".join(toys)).body:
            source = ast.unparse(node)
            if isinstance(node, ast.Import | ast.ImportFrom):
                exec(source, names)
            elif source.startswith("Playground("):
                plotting.use_style()
                yield f"{name}, playground", eval(source.removesuffix(".show()"), names)


def views(results):
    for path in results:
        saved = Saved(path, None)
        for name, made in saved.drawings(only=[*saved.study.views] or ["none"]):
            for explorer in made.explorers:
                yield f"{Path(path).stem}, {name}", explorer


def redraws(explorer, control):
    """The milliseconds of up to eight moves, each to a picture that it has not drawn before."""
    first = control.index
    for index in range(0, len(control.options), 1 + len(control.options) // 9):
        if index != first:
            started = time.perf_counter()
            control.index = index
            yield 1e3 * (time.perf_counter() - started)
            assert not explorer.message.value
    control.index = first


if __name__ == "__main__":
    {job.__name__: job for job in (start, workers, resume, explorers)}[sys.argv[1]](*sys.argv[2:])
