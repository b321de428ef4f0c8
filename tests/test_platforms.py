"""What Windows and macOS do otherwise, imitated so that it is tested everywhere."""

import os
import subprocess
import sys
import time
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
from pydantic import TypeAdapter, ValidationError

import analysis
from analysis import data, files
from analysis.cache.store import Store
from analysis.models import published
from analysis.notebook import kinds
from tests.data.test_pictures import fill


class OnWindows(PureWindowsPath):
    def expanduser(self):
        return self

    def is_dir(self):
        return self == PureWindowsPath("C:/nets/mine")


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("org/name", "org/name"),
        ("hf:org/name", "org/name"),
        ("timm/net.in1k", "hf-hub:timm/net.in1k"),
        ("hf-hub:org/net", "hf-hub:org/net"),
        (r"C:\nets\mine", r"C:\nets\mine"),
        (r"timm:C:\nets\mine", r"local-dir:C:\nets\mine"),
    ],
)
def test_a_hub_name_keeps_its_slash_and_a_folder_its_drive(monkeypatch, name, asked):
    def load(name, **options):
        raise OSError(f"<{name}>")

    monkeypatch.setattr(published, "Path", OnWindows)
    monkeypatch.setattr(published, "_hugging_face", load)
    monkeypatch.setattr(published, "_imported", lambda _: SimpleNamespace(create_model=load))
    with pytest.raises(ValueError) as caught:
        published.find(name)
    assert f"<{asked}>" in str(caught.value)


def test_a_folder_has_one_order_and_one_hash_on_every_system(tmp_path, monkeypatch):
    def read():
        stream = data.load(tmp_path, image_size=4, stream="always").train
        return [*stream.paths], files.digest(tmp_path)

    fill(tmp_path, ["ant", "Bee"])
    expected, relative_to = read(), Path.relative_to
    (tmp_path / "ant" / "Thumbs.db").write_text("left by Explorer")
    with monkeypatch.context() as windows:
        windows.setattr(Path, "__lt__", lambda a, b: PureWindowsPath(a) < PureWindowsPath(b))
        windows.setattr(Path, "relative_to", lambda *paths: PureWindowsPath(relative_to(*paths)))
        assert read() == expected


def test_two_edits_within_a_tick_are_told_apart_where_ctime_is_the_creation(tmp_path, monkeypatch):
    def stat(path, **options):
        facts, times = plain(path, **options), {"st_mtime": now, "st_mtime_ns": 1}
        kept = {name: getattr(facts, name) for name in ("st_mode", "st_ino", "st_size")}
        return SimpleNamespace(**kept, **times, st_ctime=0, st_ctime_ns=0)

    plain, now, found = Path.stat, time.time() + 60, set()
    with monkeypatch.context() as windows:
        windows.setattr(Path, "stat", stat)
        for text in ("one", "two"):
            (tmp_path / "net.py").write_text(text)
            found.add(files.digest(tmp_path / "net.py"))
    assert len(found) == 2


def held_open(monkeypatch, method, times):
    """Windows refuses to replace or delete a file while any program has it open."""

    def refusing(*arguments, **options):
        if next(refusals, False):
            raise PermissionError(13, "Access is denied")
        return plain(*arguments, **options)

    plain, refusals = getattr(Path, method), iter([True] * times)
    monkeypatch.setattr(Path, method, refusing)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_a_write_waits_for_a_reader_and_names_a_file_that_stays_open(tmp_path, monkeypatch):
    def write(text):
        with files.replacing(tmp_path / "claims.csv") as temporary:
            temporary.write_text(text)

    held_open(monkeypatch, "replace", 2)
    write("first")
    held_open(monkeypatch, "replace", 100)
    with pytest.raises(PermissionError, match=r"claims\.csv cannot be replaced.*close"):
        write("second")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]


def test_the_store_is_pruned_around_a_file_that_is_being_read(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    for name in ("a.pt", "b.npz"):
        (tmp_path / "code" / name).write_bytes(bytes(1000))
    monkeypatch.setenv("ANALYSIS_STORE_GB", "1.5e-6")
    held_open(monkeypatch, "unlink", 1)
    Store(tmp_path).prune()
    assert [file.name for file in tmp_path.glob("*/*")] == ["a.pt"]


def test_a_name_that_windows_forbids_is_refused_there_before_the_work(monkeypatch):
    check = TypeAdapter(kinds.FileName).validate_python
    with monkeypatch.context() as system:
        system.setattr(sys, "platform", "linux")
        assert check("run 12:30") == "run 12:30"
        system.setattr(sys, "platform", "win32")
        with pytest.raises(ValidationError, match="':', which Windows allows in no"):
            check("run 12:30")


# A spawned child would run it again from the top. A forked one would inherit the state of CUDA.
PLAIN_SCRIPT = """
import multiprocessing, os, sys
print("started", flush=True)
multiprocessing.set_start_method("spawn")
os.fork = None

import torch
from analysis import data, models, training
from analysis.cache import workers

images = data.load(sys.argv[1], image_size=8, stream="always")
model = models.build("mlp", images.shape, 2, device="cpu")
for source in (images.train, torch.utils.data.TensorDataset(images.test.x, images.test.y)):
    training.train(model, source, steps=2)
    training.evaluate(model, source)

with workers.pool(1) as pool:
    assert not pool.submit(eval, "'torch' in __import__('sys').modules").result()
    print(type(pool.submit(eval, "1 / 0").exception()).__name__)
    print(type(pool.submit(os._exit, 1).exception()).__name__)
"""


def test_a_script_needs_no_guard_and_no_fork_and_hears_of_a_failed_worker(imagenet, tmp_path):
    (script := tmp_path / "script.py").write_text(PLAIN_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(analysis.__file__).parents[1])}
    command = [sys.executable, script, imagenet]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    expected = ["started", "ZeroDivisionError", "TerminatedWorkerError"]
    assert done.stdout.split() == expected, done.stderr
