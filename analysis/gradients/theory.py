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
    UDDR along u is b·u / |a·u|, the test loss removed per unit of training loss spent, with
    0 / 0 = 0. gap is UDDR along c minus UDDR along a, delta is a·c / |c|, and angle lies between
    a and c. The cases: biased with delta above (1), at (2) or below (3) zero; a and c sharing a
    direction (4), to within a sine of `parallel_within` between a and b; both zero (5).
    """
    share = checks.real("test_share", test_share, 0, 1)
    aa, ab, bb = np.moveaxis(np.asarray(products, float), -1, 0)
    ac = _sum((1 - share) * aa, share * ab)
    area = np.maximum(_sum(aa * bb, -(ab**2)), 0)  # Squared, of the parallelogram of a and b.
    # From c's parts along and across a, which cannot cancel.
    cc = np.where(aa > 0, _ratio(ac**2 + share**2 * area, aa), share**2 * bb)
    bc = np.where(cc > 0, (1 - share) * ab + share * bb, 0)
    uddr_train, uddr_all = _ratio(ab, aa), _ratio(bc, np.abs(ac))
    parallel = area <= parallel_within**2 * aa * bb
    return {
        "uddr_train": uddr_train,
        "uddr_all": uddr_all,
        "gap": np.where(ac > 0, _ratio(share * area, aa * ac), uddr_all - uddr_train),
        "delta": _ratio(ac, np.sqrt(cc)),
        "angle": np.where((aa > 0) & (cc > 0), np.arctan2(share * np.sqrt(area), ac), np.nan),
        "case": np.select([(ac > 0) & parallel, ac > 0, ac < 0, aa + bb > 0], [4, 1, 3, 2], 5),
    }


def _sum(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """x + y, and exactly 0 where all that is left of them is rounding."""
    return np.where(np.abs(x + y) > _ROUNDING * (np.abs(x) + np.abs(y)), x + y, 0.0)


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(top == 0, 0.0, top / bottom)
