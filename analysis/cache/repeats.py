"""Compute an experiment's repeats ahead in workers, so that the caller finds them in the store.

Nothing depends on them. Whatever a worker fails at, the caller meets when it does the work itself.
"""

import io
import os
import pickle
import signal
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, Future
from functools import partial
from importlib import import_module
from itertools import zip_longest
from pathlib import Path
from types import CodeType, ModuleType
from unittest.mock import patch

import cloudpickle
import torch
from loky import ProcessPoolExecutor

from analysis import lockstep
from analysis.cache import code, watching, workers
from analysis.cache.steps import Reader
from analysis.progress import report
from analysis.runtime import CPU

Step = Callable[..., object]  # It is given `p`.

_ALONE = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "ANALYSIS_WORKERS"], "1")
# A repeat always goes to the same worker, which still holds the networks that it has trained.
_lanes: list[ProcessPoolExecutor] = []


def ahead(p: Reader, repeats: Sequence[Sequence[Step]], cores: int, name: str) -> None:
    """Share the repeats among workers of one thread, each of which runs its own in lockstep."""
    try:
        futures = _submitted(p, repeats, cores)
    except (TypeError, pickle.PicklingError):  # The work uses something like an open file.
        return

    def waiting() -> None:
        report(name, sum(future.done() for future in futures), len(futures))

    try:
        for future in workers.completed(futures, _lanes, waiting):
            if future.cancelled():
                continue
            if isinstance(future.exception(), BrokenExecutor):
                warnings.warn("A worker died, so the repeats run here.", ResourceWarning, 1)
                stop()
                return
            if future.exception():
                for later in futures:
                    later.cancel()
            else:
                p.store.written |= future.result()
    except BaseException:
        stop()
        raise


def stop() -> None:
    """End the workers. The next experiment starts new ones."""
    while _lanes:
        _lanes.pop().shutdown(kill_workers=True)


def packed(thing: object) -> bytes:
    _Pickler(file := io.BytesIO()).dump(thing)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, thing: object) -> object:
        """A function takes along the modules it may use, and torch.classes is no plain module."""
        if isinstance(thing, ModuleType) and type(thing) is not ModuleType:
            return import_module, (thing.__name__,)
        return super().reducer_override(thing)


def _submitted(p: Reader, repeats: Sequence[Sequence[Step]], cores: int) -> list[Future[set[Path]]]:
    # Five repeats on two cores end sooner in three processes than in two.
    count = -(-len(repeats) // max(1, len(repeats) // cores))
    shares = [zip_longest(*repeats[i::count]) for i in range(count)]
    tasks = [[packed((steps, p.for_a_worker())) for steps in share] for share in shares]
    while len(_lanes) < count:
        _lanes.append(workers.pool(1, _ALONE | {"ANALYSIS_PROGRESS": "0"}))
    sources = code.Reach(repeats).sources
    kernel = Path.cwd(), sources, torch.get_default_dtype()
    # A worker must import the very packages that run here, whatever lies in the working folder.
    packages = filter(None, map(sys.modules.get, ["replications", "analysis"]))
    homes = [str(Path(package.__path__[0]).parent) for package in packages]
    with patch.object(sys, "path", [*homes, *sys.path]):
        return [
            lane.submit(_in_worker, task, *kernel)
            for lane, own in zip(_lanes, tasks, strict=False)
            for task in own
        ]


def _in_worker(
    task: bytes, folder: Path, sources: dict[CodeType, str | None], dtype: torch.dtype
) -> set[Path]:
    """Take on the kernel's state, and return the files of the store that this worker wrote."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # An interrupt is the kernel's to act on.
    os.chdir(folder)
    code.known_sources.update(sources)
    torch.set_default_dtype(dtype)
    watching.refresh()
    steps, p = pickle.loads(task)  # The kernel has just made it.
    lockstep.run([partial(step, p) for step in steps if step], CPU)
    return p.store.written
