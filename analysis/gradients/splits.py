"""Which combinations of two labels are seen in training. Every single label always is."""

import numpy as np

from analysis import checks

SPLITS = ["diagonal", "tile"]


def seen_pairs(split: str, n_first: int, n_second: int | None = None) -> np.ndarray:
    """seen[i, j]: a band along the diagonal, or all but a corner. At 5 × 5, 15 or 21 pairs."""
    checks.one_of("split", split, SPLITS)
    n_second = n_first if n_second is None else n_second
    k_first, k_second = _most(n_first), _most(n_second)
    if n_first > n_second:
        return seen_pairs(split, n_second, n_first).T.copy()
    i, j = np.indices((n_first, n_second))
    if split == "tile":
        return (i < k_first) | (j < k_second)
    return (j - i * n_second // n_first) % n_second < k_second


def diagonal_split(n_classes: int) -> tuple[list[int], list[int]]:
    """The offsets (j − i) mod n of the label pairs (i, j) for training, and for testing."""
    return list(range(_most(n_classes))), list(range(_most(n_classes), n_classes))


def _most(n_classes: int) -> int:
    return min(checks.whole("n_classes", n_classes, least=2) // 2 + 1, n_classes - 1)
