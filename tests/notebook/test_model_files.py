"""An edit of anything that a factory loads gives a new result."""

import os
import py_compile
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from analysis import files
from analysis.cache import watching

FACTORY = """
import glob, json, os, pathlib, runpy
import h5py, numpy, safetensors, torch, yaml
{outside}
class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * {in_forward}

def make():
    with open("builds.log", "a") as log:
        print("built", file=log)
    {inside}
    net = Net(4, 2)
    net.gain = gain
    return torch.nn.Sequential(net)
"""


def module(gain):
    """With bytecode that Python takes for fresh, since size and time stay the same."""
    is_first = not (path := Path("knob.py")).exists()
    path.write_text(f"gain = {gain}")
    os.utime(path, (1e9, 1e9))
    if is_first:
        py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)


def text(gain):
    Path("knob.txt").write_text(str(gain))


def behind_a_module(gain):
    text(gain)
    if not Path("knob.py").exists():
        Path("knob.py").write_text("gain = int(open('knob.txt').read())")


def hdf5(gain):
    with h5py.File("knob.h5", "w") as file:
        file["gain"] = gain


def newest(gain):
    Path("runs").mkdir(exist_ok=True)
    Path(f"runs/{gain}").touch()


FORMS = {
    "import": ("from knob import gain", module),
    "run_path": ("gain = runpy.run_path('knob.py')['gain']", module),
    "json": ("gain = json.loads(pathlib.Path('knob.txt').read_text())", text),
    "a module's file": ("from knob import gain", behind_a_module),
    "torch": ("gain = torch.load('knob.pt')", lambda gain: torch.save(gain, "knob.pt")),
    "numpy": ("gain = numpy.load('knob.npy').item()", lambda gain: np.save("knob.npy", gain)),
    "safetensors": (
        "gain = safetensors.safe_open('knob.st', 'pt').get_tensor('gain').item()",
        lambda gain: save_file({"gain": torch.tensor([gain])}, "knob.st"),
    ),
    "hdf5": ("gain = int(h5py.File('knob.h5')['gain'][()])", hdf5),
    "newest": ("gain = int(max(glob.glob('runs/*'))[-1])", newest),
    "if it exists": ("gain = 5 if os.path.exists('runs/5') else 1", newest),
}


@pytest.fixture(autouse=True)
def unloaded():
    yield
    for name in ("knob", "knob.inner", "nets"):
        sys.modules.pop(name, None)


def start(kernel, outside="", inside="", in_forward="self.gain"):
    Path("nets.py").write_text(
        FACTORY.format(outside=outside, inside=inside, in_forward=in_forward)
    )
    kernel.run("parameters", "check")
    kernel.run(
        "@study.experiment\ndef gain(p):\n"
        "    net = p.build(p.model)\n"
        "    return {'gain': (net(torch.zeros(1, 4)) / net[0].bias).mean().round().item()}"
    )
    return lambda: kernel.gain.run().gain.item()


@pytest.mark.parametrize("place", ["inside", "outside"])
@pytest.mark.parametrize("form", FORMS)
def test_an_edit_of_what_the_factory_loads_is_noticed_and_nothing_else_is(kernel, form, place):
    line, set_gain = FORMS[form]
    set_gain(1)
    gain = start(kernel, **{place: line})
    assert gain() == 1
    builds = files.digest("builds.log")
    Path("unrelated.txt").touch()
    assert gain() == 1 and files.digest("builds.log") == builds
    set_gain(5)
    assert gain() == 5


def test_an_edit_of_a_module_that_only_the_forward_pass_imports_is_noticed(kernel):
    module(1)
    gain = start(kernel, "gain = None", in_forward="__import__('knob').gain")
    assert gain() == 1
    module(5)
    assert gain() == 5


def test_a_module_that_a_cell_imported_before_its_edit_is_imported_again(kernel):
    Path("knob.py").write_text("gain = 1")
    kernel.run("import sys; sys.path.append(__import__('os').getcwd()); import knob")
    Path("knob.py").write_text("gain = 5")
    assert start(kernel, inside="from knob import gain")() == 5


def test_a_file_that_changes_during_a_step_leaves_no_result(kernel):
    text(1)
    start(kernel, inside=FORMS["json"][0])
    kernel.run(
        "@study.experiment\ndef slow(p):\n    p.build(p.model)\n"
        "    return {'n': pathlib.Path('knob.txt').write_text('5')}"
    )
    with pytest.raises(ValueError, match=r"knob\.txt changed during the run"):
        kernel.slow.run()


def test_an_edit_of_a_factory_in_a_cell_is_noticed(kernel, monkeypatch):
    gain = start(kernel, "gain = 1")
    for value in (2, 5):
        kernel.run(FACTORY.format(outside="", inside=f"gain = {value}", in_forward="self.gain"))
        monkeypatch.setattr(sys.modules["__main__"], "make", kernel.make, raising=False)
        kernel.run("model = '__main__:make'")
        assert gain() == value


def test_an_edit_reloads_the_models_own_modules_and_no_other(kernel, tmp_path_factory, monkeypatch):
    """Torch makes a module in a temporary folder, which must reach no key either."""
    (folder := tmp_path_factory.mktemp("temporary")).joinpath("bystander.py").write_text("x = []")
    monkeypatch.syspath_prepend(folder)
    bystander = __import__("bystander").x
    module(1)
    gain = start(kernel, inside="from knob import gain")
    assert gain() == 1
    before = dict(sys.modules)
    module(5)
    assert gain() == 5 and sys.modules.pop("bystander").x is bystander
    assert sys.modules["knob"] is before["knob"]
    assert "bystander" not in str(kernel.study.now().record.reads)


def test_a_module_whose_edit_is_broken_is_refused_until_it_is_mended(kernel):
    module(1)
    gain = start(kernel, inside="from knob import gain")
    module("1 +")
    for _ in range(2):
        with pytest.raises(ValueError, match=r"knob\.py again fails with SyntaxError"):
            gain()
    module(5)
    assert gain() == 5


def test_a_module_that_a_factory_in_a_cell_imports_is_watched(kernel):
    module(1)
    gain = start(kernel, inside="from knob import gain")
    kernel.run(FACTORY.format(outside="", inside="from knob import gain", in_forward="self.gain"))
    watching.as_read.clear()  # As if a cell had imported it.
    kernel.run("model = make")
    assert gain() == 1
    module(5)
    assert gain() == 5


def test_the_standard_library_is_not_your_own_behind_a_link(tmp_path, links):
    (tmp_path / "lib").symlink_to(Path(os.__file__).parent, target_is_directory=True)
    assert not watching.is_own(str(tmp_path / "lib" / "os.py"))
    assert watching.is_own(str(tmp_path / "os.py"))


def test_a_package_and_its_module_that_import_each_other_are_both_renewed(kernel):
    def write(outer, inner):
        Path("knob/__init__.py").write_text(f"OUTER = {outer}\nfrom .inner import gain")
        Path("knob/inner.py").write_text(f"from . import OUTER\ngain = OUTER * {inner}")

    Path("knob").mkdir()
    write(1, 1)
    gain = start(kernel, "from knob import gain")
    assert gain() == 1
    for outer, inner in [(1, 5), (3, 5), (2, 2)]:
        write(outer, inner)
        assert gain() == outer * inner


def test_a_module_that_an_older_file_has_replaced_is_imported_again(kernel):
    module(1)
    kernel.run("import sys; sys.path.append(__import__('os').getcwd()); import knob")
    module(5)
    assert start(kernel, inside="from knob import gain")() == 5


def test_a_file_that_an_unchecked_model_from_a_cell_reads_is_watched(kernel):
    text(1)
    start(kernel, "gain = 1")
    kernel.run(FACTORY.format(outside="", inside=FORMS["json"][0], in_forward="self.gain"))
    kernel.run("study.requires(lambda p: None)", "model = make")
    watching.as_read.clear()
    assert kernel.gain.run().gain == 1
    text(5)
    kernel.study.now()
    assert kernel.study.experiments["gain"].run().gain == 5


def test_a_module_that_is_edited_before_its_first_hash_leaves_no_result(kernel):
    module(1)
    start(kernel, inside="from knob import gain")
    p = kernel.study.unchecked()
    module(5)
    with pytest.raises(ValueError, match=r"knob\.py changed during the run"):
        kernel.gain.of(p)


def test_a_file_that_is_both_a_model_and_a_module_is_renewed_as_both(kernel):
    def write(gain):
        Path("knob.py").write_text(f"from nets import make\ngain = {gain}")

    write(1)
    gain = start(kernel, inside="from knob import gain")
    kernel.run("model = 'knob.py:make'")
    assert gain() == 1
    write(5)
    assert gain() == 5


@pytest.mark.parametrize("name", ["exists", "isfile"])
def test_a_look_for_a_file_is_noticed_where_it_calls_no_stat(kernel, monkeypatch, name):
    """As on Windows, from Python 3.12 on."""
    with monkeypatch.context() as windows:
        windows.setattr(os.path, name, lambda path: os.access(path, os.F_OK))
        gain = start(kernel, inside=f"gain = 5 if os.path.{name}('runs/5') else 1")
        assert gain() == 1
        newest(5)
        assert gain() == 5
