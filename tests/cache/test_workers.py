"""Repeats side by side in workers."""

import os
import pickle
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from analysis import catalogue
from analysis.cache import code, repeats, workers
from analysis.progress import followed_by
from tests.notebook.conftest import Kernel

pytestmark = pytest.mark.slow


@pytest.fixture
def kernel(small, monkeypatch):
    monkeypatch.setenv("ANALYSIS_WORKERS", "2")
    monkeypatch.setenv("ANALYSIS_FRESH", "1")  # So that the second half of a test trains again.
    (kernel := Kernel()).run("parameters", "experiments = ['size']", "check", "definitions")
    yield kernel
    repeats.stop()


def trainers():
    return [line.split()[0] for line in Path("steps-small.log").read_text().splitlines()]


def test_workers_give_the_same_bits_and_keep_their_shared_steps(kernel, monkeypatch):
    kernel.run("experiment:size", "experiment:fit")
    together = kernel.size.run(), kernel.fit.run()
    assert len(trainers()) == 3 * 4 and len({*trainers()} - {str(os.getpid())}) == 3
    monkeypatch.setenv("ANALYSIS_WORKERS", "1")
    kernel.restart()
    kernel.run()
    assert together[0].identical(kernel.size.run()) and together[1].identical(kernel.fit.run())


def test_an_error_in_a_worker_is_raised_here(kernel):
    kernel.run("@study.experiment\ndef broken(p, seed):\n    return {'x': 1 / 0}")
    with pytest.raises(ZeroDivisionError):
        kernel.broken.run()


def test_the_work_of_a_killed_worker_is_done_here(kernel):
    kernel.run(
        "@study.experiment\ndef fatal(p, seed):\n"
        f"    os.getpid() == {os.getpid()} or os.kill(os.getpid(), 9)\n    return {{'x': 2}}"
    )
    with pytest.warns(ResourceWarning, match="A worker died"):
        assert kernel.fatal.run().x.values.tolist() == [2, 2, 2]


def test_stopping_ends_the_workers(kernel):
    def stop(description, done, total):
        if Path("steps-small.log").exists():
            raise KeyboardInterrupt

    kernel.run("experiment:fit")
    with pytest.raises(KeyboardInterrupt), followed_by(stop):
        kernel.fit.run(pause=1000.0)
    assert not any(psutil.pid_exists(int(pid)) for pid in trainers())


def test_every_shipped_protocol_reaches_a_worker_and_has_the_same_key_there():
    """Or the caller would do all the work again, and nothing would show it but the time."""

    def hashes(task, sources):
        code.known_sources.update(sources)
        return [code.Reach(protocol).hash for protocol in pickle.loads(task)]

    studies = [import_module(f"replications.{name}").study for name in catalogue.STUDIES]
    protocols = [each._protocol for study in studies for each in study.experiments.values()]
    with workers.pool(1) as pool:
        there = pool.submit(hashes, repeats.packed(protocols), code.Reach(protocols).sources)
        assert there.result() == [code.Reach(protocol).hash for protocol in protocols]
