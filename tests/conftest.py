import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    monkeypatch.setenv("ANALYSIS_PROGRESS", "0")
    torch.manual_seed(0)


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
