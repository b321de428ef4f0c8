"""The three parts of `python -m tests.devices`. Each prints its rows, and ends by its deadline."""

import sys
import time
from collections import Counter
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch

from analysis import catalogue
from analysis.notebook import claims, definitions, estimates
from analysis.progress import followed_by
from tests.benchmarks.__main__ import INSTRUMENTS, measured

KEPT = ["repeats", "sigma", "radius", "top", "image_size"]  # The data stays the built-in one.


class OutOfTime(BaseException):
    """No handler of ordinary errors may take it for one."""


def row(task, seconds, result):
    print(f"\n| {task} | {f'{seconds:.3g}' if seconds else ''} | {result} |")


def shared_out(items, deadline):
    """Each with its own deadline, which gives it an equal share of the time that is left."""
    for i, item in enumerate(items):
        yield item, time.time() + (deadline - time.time()) / (len(items) - i)


def tests(device, deadline, is_tiny):
    class Tally(Counter):
        __hash__ = object.__hash__

        def pytest_runtest_logreport(self, report):
            self[report.outcome] += report.when == "call" or not report.passed

    tally, started = Tally(), time.time()
    file = Path(__file__).with_name("test_accelerators.py")
    status = pytest.main(["-q", str(file), "-k", device.type], [tally])
    result = ", ".join(f"{tally[kind]} {kind}" for kind in ("passed", "failed", "skipped"))
    row("Each instrument against the CPU", time.time() - started, result)
    return status


def benchmarks(device, deadline, is_tiny):
    for module, end in shared_out(INSTRUMENTS[-1:] if is_tiny else INSTRUMENTS, deadline):
        for case, ours, floor, baseline, _ in measured(module, device):
            ratios = [floor and f"{ours / floor:.2f} times its floor"]
            ratios.append(baseline and f"{baseline / ours:.1f} times as fast as: {case.baseline}")
            row(case.label, ours, "; ".join(filter(None, ratios)))
            if is_tiny or time.time() > end:
                break


def between(default, paper, share):
    """The numbers that lie this share of the way to the paper's, on a logarithmic scale."""
    sizes = {}
    for name, theirs in paper.items():
        ours = default[name]
        if name not in KEPT and {type(ours), type(theirs)} <= {int, float} and ours * theirs > 0:
            value = float(ours * (theirs / ours) ** share)
            sizes[name] = round(value) if isinstance(ours, int) else float(f"{value:.3g}")
    return sizes


def ladder(default, paper):
    """Ever larger sizes, by name: the default's with fewer steps, and then up to the paper's."""
    rungs = {
        f"1/{part} of the default steps": {"steps": max(2, default["steps"] // part)}
        for part in (16, 4, 2)
    }
    for share in np.linspace(0, 1, 21):
        rungs[f"{share:.0%} of the way to the paper's sizes"] = between(default, paper, share)
    return rungs


def headline(name, device, deadline, is_tiny):
    """At the smallest size, and then at the largest that the last one's time says will fit."""

    def stop_when_due(*progress):
        if time.time() > deadline:
            raise OutOfTime

    notebook = catalogue.find(name)
    given = catalogue.preset(notebook, "smoke", name) if is_tiny else {}
    study = definitions.load(notebook, catalogue.cells(notebook), given | {"device": str(device)})
    experiment, paper = study.experiments[study.key], catalogue.preset(notebook, "paper", name)
    found = f"{name}: {study.key}", None, "Not even its smallest size fitted."
    fitting = [*ladder(study.values(), paper).items()][:1]
    while fitting:
        (label, sizes), started = fitting[-1], time.time()
        try:
            with TemporaryDirectory() as folder, followed_by(stop_when_due):
                outcome = experiment.outcome(study.now(**sizes, output_dir=folder), compute=True)
        except (OutOfTime, torch.OutOfMemoryError):
            break
        assert not outcome.skipped, outcome.skipped
        seconds, listed = time.time() - started, ", ".join(f"{k} {v:g}" for k, v in sizes.items())
        found = f"{name}: {study.key}, at {label} ({listed})", seconds, verdicts(outcome.claims)
        read = {key: value for key, value in paper.items() if key in outcome.record.reads}
        rungs = ladder(study.values(), read)
        larger = [*rungs.items()][[*rungs].index(label) + 1 : 5 if is_tiny else None]
        allowed = 0.7 * (deadline - time.time()) / seconds * expected(study, experiment, sizes)
        fitting = [*takewhile(lambda r, t=allowed: expected(study, experiment, r[1]) < t, larger)]
    row(*found)


def verdicts(made):
    counts = Counter(claims.to_dataset(("", claim) for claim in made).verdict.values)
    return ", ".join(f"{verdict}: {count}" for verdict, count in sorted(counts.items()))


def expected(study, experiment, sizes):
    p = study.unchecked(**sizes)
    return estimates.estimate(experiment.works(p), torch.device(p.device))[0]


def experiments(device, deadline, is_tiny):
    for name, end in shared_out(catalogue.NOTEBOOKS, deadline):
        headline(name, device, end, is_tiny)


if __name__ == "__main__":
    _, part, device, deadline, *tiny = sys.argv
    run = {"tests": tests, "benchmarks": benchmarks, "experiments": experiments}[part]
    raise SystemExit(run(torch.device(device), float(deadline), bool(tiny)))
