"""A small notebook with its data and model. It logs its training steps, and can misbehave."""

from pathlib import Path

import nbformat
import numpy as np
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

PARAMETERS = """
seed = 0
repeats = 3
device = "cpu"
dataset = "table.npz"
model = "nets.py:make"
experiments = ["fit"]
optimizer = "adam"
lr = 0.01  # The size of a step.
steps = 4
batch_size = 8
pause = 0.0
scale = 1.0
weights = labels = tokenizer = None
task, series, input_scale = None, False, "auto"
image_size, text_length, estimate = "auto", 8, False
output_dir = "results"
result_name = "small"
"""
CHECK = """
import pathlib, time, torch
from analysis import plotting, training
from analysis.notebook import Common, begin, claims, kinds, require

class Parameters(Common):
    pause: kinds.real(closed=True)
    scale: kinds.Positive

study = begin(globals(), Parameters)
study.check()
"""
DEFINITIONS = """
import os

@study.shared
def trained(p, seed):
    def loss(output, y):
        with open(f"steps-{p.peek('result_name')}.log", "a") as log:
            print(os.getpid(), torch.get_num_threads(), os.getenv("CUDA_VISIBLE_DEVICES"), file=log)
        time.sleep(p.pause)
        return torch.nn.functional.cross_entropy(output, y)

    def measure(network):
        return training.evaluate(network, p.data.test)

    network, budget = p.build(p.model), p.pick("steps", "lr", "batch_size")
    budget |= {"at": [0, p.steps // 2, p.steps], "loss": loss, "measure": measure, "seed": seed}
    return network, training.train(network, p.data.train, checkpoints=p, **budget)
"""
FIT = '''
@study.experiment(cost=lambda p: [p.work(p.model, p.batch_size, p.steps)])
def fit(p, seed):
    return trained(p, seed)[1]

@fit.claims
def _(result, p):
    yield claims.less(f"The loss falls at {p.lr}", result.loss[:, -1], result.loss[:, 0], "start")

@fit.figure
def _(result, p):
    """The <test> loss."""
    plotting.curves(result.loss, "step")

fit.show()
'''
SIZE = """
@study.experiment(
    power=[1, 2], needs=lambda p: require(p.scale < 100, "Lower <scale>."), cost=lambda p: [100]
)
def size(p, seed, power):
    weights = torch.nn.utils.parameters_to_vector(trained(p, seed)[0].parameters())
    return {"norm": p.scale * weights.norm(power).item(), "drawn": torch.rand(()).item()}

size.show()
"""
CLAIMS = """
if pathlib.Path(f"fail-{result_name}").exists():
    raise RuntimeError("<b>planted</b>")
study.save()
"""
CELLS = {"parameters": PARAMETERS, "check": CHECK, "definitions": DEFINITIONS}
CELLS |= {"experiment:fit": FIT, "experiment:size": SIZE, "claims": CLAIMS}
NETS = """
from torch import nn
from sizes import WIDTH

def make():
    layers = nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(WIDTH, 2))
"""


def write(cells, name="small.ipynb"):
    """From (tag, source) pairs, into the working folder, with its data and its model."""
    x = np.random.default_rng(0).normal(size=(60, 4))
    np.savez("table.npz", x=x, y=x[:, 0] > 0)
    Path("nets.py").write_text(NETS)
    Path("sizes.py").write_text("WIDTH = 8")
    code = [new_code_cell(source, metadata={"tags": tag.split()}) for tag, source in cells]
    nbformat.write(new_notebook(cells=[new_markdown_cell("# A small study"), *code]), name)
    return name
