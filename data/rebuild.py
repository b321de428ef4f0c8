"""Rebuild fashion_mnist_14.npz from the four idx files of Fashion-MNIST."""

import argparse
import gzip
from pathlib import Path

import numpy as np

CLASSES = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]


def read_idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)


def halved(images: np.ndarray) -> np.ndarray:
    return images.reshape(-1, 14, 2, 14, 2).mean((2, 4)).round().astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, default="/usr/share/datasets/fashion-mnist")
    source = parser.parse_args().source
    np.savez_compressed(
        Path(__file__).with_name("fashion_mnist_14.npz"),
        x_train=halved(read_idx(source / "train-images-idx3-ubyte.gz")),
        y_train=read_idx(source / "train-labels-idx1-ubyte.gz"),
        x_test=halved(read_idx(source / "t10k-images-idx3-ubyte.gz")),
        y_test=read_idx(source / "t10k-labels-idx1-ubyte.gz"),
        classes=CLASSES,
    )


if __name__ == "__main__":
    main()
