import functools
import gc
import gzip
import json
import os
import shutil
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

from analysis import stacking
from tests.small import CELLS, write

matplotlib.use("agg")
if os.environ.get("ANALYSIS_WITHOUT_MPS"):  # A virtual Mac can report a GPU that it cannot use.
    torch.backends.mps.is_available = functools.cache(lambda: False)


def pytest_collectstart():
    torch.manual_seed(0)  # Some files draw their tensors and networks as they are imported.


def pytest_collection_finish():
    """Figures make so many objects that Python would keep searching all libraries for garbage."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setenv("ANALYSIS_PROGRESS", "0")
    torch.manual_seed(0)


@pytest.fixture
def small(tmp_path, monkeypatch):
    """Moves into a folder with small.ipynb, its data, and its model in two files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield write(CELLS.items())
    sys.modules.pop("sizes", None)


@pytest.fixture
def tiny_imagenet(tmp_path):
    """A folder in Tiny ImageNet's layout: two classes, one dark and one light, some images grey."""
    folder, lines = tmp_path / "tiny-imagenet-200", []
    for i, noise in enumerate(
        np.random.default_rng(0).integers(40, size=(20, 8, 8, 3), dtype=np.uint8)
    ):
        name, image = (
            f"n0{i % 2}",
            Image.fromarray(noise + 200 * (i % 2)).convert("RGB" if i % 3 else "L"),
        )
        path = folder / (f"train/{name}" if i < 16 else "val") / "images" / f"{i}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        lines += [f"{path.name}\t{name}\t0\t0\t7\t7\r\n"] * (i >= 16)
    (folder / "val" / "val_annotations.txt").write_text("".join(lines[::-1]))
    (folder / "train" / "n00" / "images" / "._0.JPEG").write_text("left by macOS")
    return folder


@pytest.fixture
def imagenet(tmp_path):
    """A folder in ImageNet's layout: a dark and a light class, in mixed sizes and colour modes."""
    folder, random = tmp_path / "image net [2012]", np.random.default_rng(0)
    for i in range(24):
        noise = random.integers(40, size=(20 + i, 40 - i, 3), dtype=np.uint8)
        mode, suffix = [("RGB", "JPEG"), ("L", "jpg"), ("RGBA", "png")][i % 3]
        path = folder / ("train" if i < 16 else "val") / f"n0{i % 2}" / f"{i}.{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise + 200 * (i % 2)).convert(mode).save(path)
    (folder / "train" / ".ipynb_checkpoints").mkdir()
    (folder / "train" / "n00" / "._0.JPEG").write_text("left by macOS")
    (folder / "train" / "n00" / "Thumbs.db").write_text("left by Windows")
    return folder


@pytest.fixture
def wikitext(tmp_path):
    """A folder in WikiText's layout, and in it a tokenizer of word pieces."""
    folder = tmp_path / "wikitext-103"
    folder.mkdir()
    (folder / "wiki.train.tokens").write_text(" \n = Cats = \n \n The cats sat . \n" * 100)
    (folder / "wiki.valid.tokens").write_text(" The cat . \n")
    (folder / "wiki.test.tokens").write_text(" The dog sat . \n" * 100)
    pieces = ["[UNK]", "=", ".", "The", "Cat", "cat", "##s", "sat"]
    model = {"type": "WordPiece", "vocab": {piece: i for i, piece in enumerate(pieces)}}
    model |= {
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 9,
    }
    tokenizer = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    tokenizer["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


@pytest.fixture
def nico(tmp_path):
    """A folder in NICO++'s layout. An image's red gives its class, and its green its context."""
    folder = tmp_path / "NICO_DG"
    for green, context in enumerate(["autumn", "dim", "grass", "rock", "water"]):
        for red, name in enumerate(["bird", "bus", "cat", "flower", "tent"]):
            (folder / context / name).mkdir(parents=True)
            for i in range(3):
                image = Image.new("RGB", (9 + i, 12), (50 * red, 50 * green, 60 * i))
                image.save(folder / context / name / f"{i}.jpg")
    return folder


@pytest.fixture
def amazon(tmp_path):
    """A folder of Amazon's review files, one of them compressed."""
    reviews = [{"reviewText": "Too long. " * 60, "overall": 3.0}, {"overall": 2.0}]
    reviews += [{"reviewText": t, "overall": r} for t, r in [("Bad.", 1.0), ("Good!", 5.0)]] * 20
    lines = "".join(f"{json.dumps(review)}\n" for review in reviews).encode()
    folder = tmp_path / "amazon_reviews"
    folder.mkdir()
    (folder / "reviews_Books_5.json.gz").write_bytes(gzip.compress(lines))
    (folder / "Movies_and_TV_5.json").write_bytes(lines)
    return folder


@pytest.fixture
def links(tmp_path_factory):
    try:
        (tmp_path_factory.mktemp("links") / "link").symlink_to(".")
    except OSError:
        pytest.skip("Windows makes links only for an administrator or in developer mode.")


def without_a_browser(reason):
    (pytest.fail if os.environ.get("ANALYSIS_NEEDS_BROWSER") else pytest.skip)(reason)


@pytest.fixture(scope="module")
def browser():
    try:
        from playwright.sync_api import sync_playwright
    except ImportError:
        without_a_browser("Playwright is missing: pip install playwright")
    with sync_playwright() as playwright:
        path = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(path).exists():
            without_a_browser("There is no Chromium: playwright install chromium")
        quiet = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
        with playwright.chromium.launch(executable_path=path, args=quiet) as chromium:
            yield chromium


@pytest.fixture
def stacks(monkeypatch):
    """The number of members in each step that a stack takes."""
    sizes, backward = [], stacking.Stack.backward

    def counted(stack, losses, clip):
        sizes.append(len(losses))
        return backward(stack, losses, clip)

    monkeypatch.setattr(stacking.Stack, "backward", counted)
    return sizes
