import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Tests run in the background ignore it.


class Processes:
    """Starts commands as a user would, and ends whatever they leave."""

    def __init__(self):
        self.seen = []

    def start(self, *arguments):
        self.seen.append(
            psutil.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                stderr=subprocess.DEVNULL,
                preexec_fn=hear_ctrl_c,
                process_group=0,  # As a shell does, so that a signal can go to the whole command.
            )
        )
        return self.seen[-1]

    @staticmethod
    def wait_until(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return found

    @staticmethod
    def steps(name="*"):
        """The kernel's process number, its threads and its GPU, at each training step so far."""
        logs = sorted(Path().glob(f"steps-{name}.log"))
        return [line.split() for log in logs for line in log.read_text().splitlines()]

    def kernels_are_gone(self):
        def is_alive(pid):
            try:
                return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        return not any(is_alive(int(pid)) for pid in {step[0] for step in self.steps()})


@pytest.fixture
def processes():
    yield (started := Processes())
    for process in started.seen:
        if process.poll() is None:
            for child in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.wait()
