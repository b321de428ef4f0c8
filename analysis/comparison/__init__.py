"""Which of several architectures to train, decided by a race between them."""

from analysis.comparison.racing import compare

__all__ = ["compare"]
