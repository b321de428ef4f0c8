"""A class or a function from a cell serves as a model, and its code is part of the key."""

import json
from pathlib import Path

import pytest

import analysis
from analysis.cli import main
from tests.small import CELLS, PARAMETERS, write

NET = """
from torch import nn
HIDDEN = 8

class Block(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, outputs), nn.ReLU())

class Net(nn.Module):
    def __init__(self, scale=1):
        super().__init__()
        self.scale, self.block, self.head = scale, Block(4, HIDDEN), nn.Linear(HIDDEN, 2)

    @staticmethod
    def squash(x):
        return x.tanh()

    def forward(self, x):
        return self.scale * self.head(self.squash(self.block(x)))

def make():
    return Net()
"""
EDITS = [("HIDDEN = 8", "HIDDEN = 9"), ("nn.ReLU()", "nn.GELU()"), ("x.tanh()", "x.sin()")]
EDITS += [("scale=1", "scale=2")]


def loss_of(kernel, source, model):
    kernel.run(source, "parameters", f"model = {model}", *[*CELLS][1:])
    return analysis.load("results/small.nc")["fit"].loss


@pytest.mark.parametrize("model", ["Net", "make", "lambda: Net()", "'__main__:Net'"])
def test_an_edit_gives_new_numbers_and_undoing_it_the_old_ones_without_training(kernel, model):
    first = loss_of(kernel, NET, model)
    for edit in EDITS:
        kernel.restart()
        assert not loss_of(kernel, NET.replace(*edit), model).equals(first), edit
    trained = kernel.steps_taken
    kernel.restart()
    assert loss_of(kernel, NET, model).equals(first) and kernel.steps_taken == trained


def test_running_the_edited_cell_alone_is_enough(kernel, capsys):
    first = loss_of(kernel, NET, "Net")
    hashed = analysis.load("results/small.nc").attrs["model_hash"]
    assert kernel.saved[0]["model"] == "notebook:Net"
    kernel.run(NET.replace(*EDITS[2]), "claims")
    assert "Left out fit" in capsys.readouterr().out
    kernel.run("experiment:fit", "claims")
    saved = analysis.load("results/small.nc")
    assert not saved["fit"].loss.equals(first) and saved.attrs["model_hash"] != hashed


def test_a_trial_takes_a_class_a_partial_or_the_name_that_a_control_shows(kernel):
    kernel.run()
    kernel.run(NET, "from functools import partial\nloud = partial(Net, scale=5)")
    plain, loud = (kernel.fit.run(model=model).loss for model in (kernel.Net, kernel.loud))
    assert plain.equals(kernel.fit.run(model="notebook:Net").loss) and not plain.equals(loud)
    assert loud.equals(kernel.fit.run(model=kernel.partial(kernel.Net, scale=5)).loss)


@pytest.mark.parametrize(
    ("model", "message"),
    [("Net()", "without calling it: model = Net"), ("'notebook:Nett'", "Did you mean 'Net'")],
)
def test_a_mistake_names_its_fix(kernel, model, message):
    with pytest.raises(ValueError, match=message):
        loss_of(kernel, NET, model)


def test_models_that_share_a_name_are_refused(kernel):
    rivals = "    rivals: kinds.many(kinds.Model)\n    scale:"
    kernel.run(NET, "parameters", "rivals = [lambda: Net(2), lambda: Net(3)]")
    with pytest.raises(ValueError, match="Assign each to its own variable"):
        kernel.run(CELLS["check"].replace("    scale:", rivals))


@pytest.mark.slow
def test_a_batch_run_finds_the_class_in_its_cell_and_notices_an_edit(small):
    def run(source):
        cells = CELLS | {"parameters": PARAMETERS.replace('"nets.py:make"', "Net")}
        assert main(["run", write([("", source), *cells.items()]), "--out", "out"]) == 0
        return analysis.load("out/small.nc")

    first, second = run(NET), run(NET.replace(*EDITS[2]))
    assert json.loads(first.attrs["parameters"])["model"] == "notebook:Net"
    assert not first["fit"].loss.equals(second["fit"].loss)
    assert "<img" in Path("out/index.html").read_text("utf-8")
