"""A real kernel, used at random: edits, reruns, interrupts and restarts of a shipped notebook."""

import json
import os
import random
import threading
from functools import cache
from pathlib import Path

import pytest
import torch
import xarray as xr
from jupyter_client.manager import start_new_kernel

import analysis
from analysis import catalogue
from analysis.notebook import definitions

pytestmark = pytest.mark.slow

NAME, EXPERIMENTS = "partition_density", ["phases", "robustness", "slice"]
# Values that some of those read, and others do not.
CHOICES = {"radius": [0.5, 2], "model": ["mlp", "cnn"], "epsilon": [0.03, 0.1], "steps": [20, 10]}
ACTIONS = ["edit"] * 4 + ["show"] * 5 + ["save"] * 4 + ["interrupt"] * 2 + ["opening", "restart"]
ELSEWHERE = {"output_dir": "fresh", "experiments": "all"}


@cache
def fresh_outcome(notebook, parameters, name):
    study = definitions.load(notebook, catalogue.cells(notebook), json.loads(parameters))
    study.store.fresh = True
    return study.experiments[name].outcome(study.now(), compute=True)


class Explorer:
    def __init__(self, seed, name=NAME):
        self.random, self.notebook = random.Random(seed), catalogue.find(name)
        self.cells, self.names, self.choices = catalogue.cells(self.notebook), EXPERIMENTS, CHOICES
        self.values = catalogue.preset(self.notebook, "smoke", name) | {"experiments": self.names}
        self.values |= {key: values[0] for key, values in self.choices.items()}
        self.path, self.finished = Path(f"results/{name}.nc"), []
        threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        self.manager, self.client = start_new_kernel(env=os.environ | threads)
        self.opening()

    def execute(self, *tags, source="", must_succeed=True):
        for cell in catalogue.tagged(self.cells, *tags) or [source]:
            options = {"output_hook": lambda message: None, "stop_on_error": False, "timeout": 300}
            reply = self.client.execute_interactive(cell, **options)["content"]
            assert reply["status"] == "ok" or not must_succeed, reply

    def set_values(self):
        (cell,) = catalogue.tagged(self.cells, "parameters")
        self.execute(source=cell + "".join(f"\n{k} = {v!r}" for k, v in self.values.items()))

    def opening(self):
        self.set_values()
        self.execute("check")

    def restart(self):
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(120)
        self.opening()

    def edit(self):
        name = self.random.choice([*self.choices])
        self.values |= {name: next(v for v in self.choices[name] if v != self.values[name])}
        self.set_values()

    def show(self, name=None):
        work, before = (name or self.random.choice(self.names), dict(self.values)), self.store()
        self.execute(f"experiment:{work[0]}")
        assert work not in self.finished or self.store() == before, "Finished work was done again."
        self.finished.append(work)

    def interrupt(self):
        self.edit()
        # An import that is cut off can leave a library broken, which no notebook could mend.
        self.execute(source="import torch._dynamo")
        timer = threading.Timer(self.random.uniform(0.05, 0.6), self.manager.interrupt_kernel)
        timer.start()
        # The sleep is there for an interrupt that comes late.
        cells = catalogue.tagged(self.cells, f"experiment:{self.random.choice(self.names)}")
        self.execute(source="\n".join([*cells, "__import__('time').sleep(9)"]), must_succeed=False)
        timer.join()

    def save(self):
        held, before = self.saved()
        self.execute("claims")
        groups, parameters = self.saved()
        is_alike = all(before.get(name) == self.values[name] for name in self.choices)
        assert not is_alike or held.keys() <= groups.keys(), "The file lost a result."
        assert {n for n in self.names if (n, self.values) in self.finished} <= groups.keys()
        for name, found in groups.items():
            fresh = fresh_outcome(self.notebook, json.dumps(parameters | ELSEWHERE), name)
            xr.testing.assert_equal(found, fresh.result)
            claims = analysis.load(self.path)["claims"].to_dataset()
            claims = claims.isel(claim=claims.experiment == name)
            assert claims.verdict.values.tolist() == [claim.verdict for claim in fresh.claims]
            assert claims.region.values.tolist() == [claim.region for claim in fresh.claims]
        return groups

    def saved(self):
        if not self.path.exists():
            return {}, {}
        tree = analysis.load(self.path)
        groups = {
            name: node.to_dataset() for name, node in tree.children.items() if name != "claims"
        }
        return groups, json.loads(tree.attrs["parameters"])

    @staticmethod
    def store():
        return {(file, file.stat().st_ino) for file in Path("results/.resume").rglob("*.npz")}


def test_whatever_is_saved_equals_a_fresh_run_and_nothing_finished_is_lost(tmp_path, monkeypatch):
    """EXPLORING_SEED tries another sequence."""
    monkeypatch.chdir(tmp_path)
    user = Explorer(os.environ.get("EXPLORING_SEED", "0"))
    try:
        for action in ["show", "save", *user.random.sample(ACTIONS, len(ACTIONS))]:
            getattr(user, action)()
        user.restart()
        user.save()
        for experiment, user.values in user.finished.copy():  # noqa: B020
            user.set_values()
            user.show(experiment)
        assert user.save()
    finally:
        user.client.stop_channels()
        user.manager.shutdown_kernel(now=True)
