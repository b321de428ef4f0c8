"""Execute a notebook with papermill, in a kernel that can be stopped from another thread."""

import logging
import os
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import papermill
import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from traitlets.config import Config

# This very package and the job's replications, before the kernel puts the working folder on its
# path, and with it any analysis.py or other copy.
_LAUNCH = """
import os, sys
sys.path.insert(0, os.environ.pop("ANALYSIS_HOME"))
import analysis
sys.path[0] = os.environ.pop("ANALYSIS_JOB")
if os.path.isdir(os.path.join(sys.path[0], "replications")):
    import replications
del sys.path[0]
from ipykernel.kernelapp import launch_new_instance
launch_new_instance()
"""


def run(
    source: Path,
    executed: Path,
    parameters: Mapping[str, Any],
    folder: Path,
    environment: Mapping[str, str],
    should_stop: Callable[[], bool],
) -> str | None:
    """Returns what went wrong, or None. `should_stop` is asked five times a second."""
    managers: list[Any] = []
    ended = threading.Event()
    # Dask sets this for its workers. It makes each large tensor fault its pages in afresh.
    inherited = {k: v for k, v in os.environ.items() if k != "MALLOC_TRIM_THRESHOLD_"}
    inherited["ANALYSIS_HOME"] = str(Path(__file__).parents[2])
    inherited["ANALYSIS_JOB"] = str(source.parent)

    class OwnKernel(AsyncKernelManager):
        """This very interpreter, whatever else on the machine is registered as `python3`."""

        @property
        def kernel_spec(self) -> KernelSpec:
            command = [sys.executable, "-P", "-c", _LAUNCH, "-f", "{connection_file}"]
            return KernelSpec(argv=command, language="python")

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            managers.append(self)
            # papermill's own `cwd` would move this whole process, and every other thread in it.
            place = {"cwd": str(folder), "env": {**inherited, **environment}}
            await super().start_kernel(**options | place)

    def watch() -> None:
        while not ended.wait(0.2):
            if should_stop():
                for manager in managers:
                    _kill(getattr(manager.provisioner, "pid", None))

    logging.getLogger("papermill").setLevel(logging.CRITICAL)  # What it warns of is reported here.
    sockets: dict[str, Any] = {"transport": "ipc", "ip": str(source.with_name("kernel"))}
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        papermill.execute_notebook(
            source,
            executed,
            dict(parameters),
            kernel_name="python3",
            kernel_manager_class=OwnKernel,
            config=Config({"KernelManager": sockets if os.name == "posix" else {}}),
            progress_bar=False,
            request_save_on_cell_execute=False,
            start_timeout=180,
            shutdown_kernel="immediate",  # Everything is saved, and unloading torch takes a second.
        )
    except papermill.PapermillExecutionError as error:
        return f"{error.ename} in cell {error.exec_count}: {error.evalue}"
    except RuntimeError as error:
        return f"The kernel died or did not start ({error}). If memory ran out, lower the sizes."
    finally:
        ended.set()
        watcher.join()
    return None


def _kill(pid: int | None) -> None:
    with suppress(psutil.Error):
        if pid is not None:
            kernel = psutil.Process(pid)
            for process in [*kernel.children(recursive=True), kernel]:
                process.kill()
