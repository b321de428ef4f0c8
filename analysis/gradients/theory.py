"""Everything about two gradients follows from their three inner products."""

from typing import Any

import numpy as np

from analysis import checks

_ROUNDING = 16 * np.finfo(float).eps


def from_products(
    products: Any, test_share: float = 0.5, *, parallel_within: float = 0.0
) -> dict[str, np.ndarray]:
    """Compare the training gradient a with c = (1 − λ) a + λ b, where b is the test gradient.

    `products` holds a·a, a·b and b·b along its last axis.

    Along u, the test loss falls at the rate d = b·u / |u|, and the training loss at `train_norm`
    along a and `delta` along c. ddr is b·u / a·u and uddr is b·u / |a·u|, with 0 / 0 = 0. Each ends
    in _train along a and in _all along c. gap is uddr_all − uddr_train, and angle lies between a
    and c. The cases: biased with delta above (1), at (2) or below (3) zero; a and c sharing a
    direction (4), to within a sine of `parallel_within` between a and b; both zero (5).
    """
    share = checks.real("test_share", test_share, 0, 1)
    aa, ab, bb = np.moveaxis(np.asarray(products, float), -1, 0)
    ac = _sum((1 - share) * aa, share * ab)
    area = np.maximum(_sum(aa * bb, -(ab**2)), 0)  # Squared, of the parallelogram of a and b.
    # From c's parts along and across a, which cannot cancel.
    cc = np.where(aa > 0, ratio(ac**2 + share**2 * area, aa), share**2 * bb)
    bc = np.where(cc > 0, (1 - share) * ab + share * bb, 0)
    uddr_train, uddr_all = ratio(ab, aa), ratio(bc, np.abs(ac))
    parallel = area <= parallel_within**2 * aa * bb
    return {
        "uddr_train": uddr_train,
        "uddr_all": uddr_all,
        "gap": np.where(ac > 0, ratio(share * area, aa * ac), uddr_all - uddr_train),
        "delta": ratio(ac, np.sqrt(cc)),
        "angle": np.where((aa > 0) & (cc > 0), np.arctan2(share * np.sqrt(area), ac), np.nan),
        "case": np.select([(ac > 0) & parallel, ac > 0, ac < 0, aa + bb > 0], [4, 1, 3, 2], 5),
        "ddr_train": uddr_train,
        "ddr_all": np.where(ac < 0, -uddr_all, uddr_all),
        "d_train": ratio(ab, np.sqrt(aa)),
        "d_all": ratio(bc, np.sqrt(cc)),
        "train_norm": np.sqrt(aa),
    }


def from_vectors(
    a: Any, b: Any, test_share: float = 0.5, *, preconditioner: Any = None
) -> dict[str, np.ndarray]:
    """`from_products` for gradients along a last axis. With a matrix P, x·y becomes xᵀ P y."""
    a, b = np.asarray(a, float), np.asarray(b, float)
    pa, pb = (v if preconditioner is None else v @ np.asarray(preconditioner) for v in (a, b))
    products = np.broadcast_arrays(np.vecdot(a, pa), np.vecdot(a, pb), np.vecdot(b, pb))
    return from_products(np.stack(products, axis=-1), test_share)


def _sum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x + y, and exactly 0 where all that is left of them is rounding."""
    return np.where(np.abs(x + y) > _ROUNDING * (np.abs(x) + np.abs(y)), x + y, 0.0)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """With 0 / 0 = 0 and x / 0 = ±∞."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, top / bottom)
