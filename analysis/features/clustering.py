"""Greedy clustering of components into features."""

import numpy as np


def greedy_clusters(similarity: np.ndarray, threshold: float) -> np.ndarray:
    """A cluster number for each row of a symmetric matrix, visited in order.

    A row that no earlier leader matches above `threshold` becomes a leader. Every other row joins
    the leader it matches best. This equals relabelling one row at a time, in two passes.
    """
    taken = np.zeros(len(similarity), bool)
    leaders = []
    for row, matches in enumerate(similarity):
        if not taken[row]:
            leaders.append(row)
            taken |= matches > threshold
    clusters = similarity[leaders].argmax(0)
    clusters[leaders] = range(len(leaders))
    return clusters
