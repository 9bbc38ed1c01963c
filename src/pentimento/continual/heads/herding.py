"""Choosing which examples to store."""

import numpy as np

SHARPNESS = 10.0
"""How fast the kernel falls with the angle between two examples. Chosen with `carry.Tuning`."""

_CANDIDATES = 2000


def herd(features: np.ndarray, groups: np.ndarray, count: int, sharpness: float = SHARPNESS) -> np.ndarray:
    """The sorted rows of up to `count` examples of each group, picked greedily to cover its distribution.

    This is kernel herding (Chen, Welling and Smola 2010), on the directions of the features' roots, so that
    a few high units do not decide alone.
    """
    rows = []
    for group in np.unique(groups) if count else ():
        members = np.flatnonzero(groups == group)
        members = members[:: 1 + len(members) // max(_CANDIDATES, 2 * count)]
        vectors = np.sign(features[members]) * np.sqrt(np.abs(features[members]), dtype=float)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-300)
        kernel = np.exp(sharpness * (vectors @ vectors.T - 1))
        density, covered = kernel.mean(1), np.zeros(len(members))
        for picked in range(min(count, len(members))):
            best = np.argmax(density - covered / (picked + 1))
            covered += kernel[best]
            density[best] = -np.inf
            rows.append(members[best])
    return np.sort(np.array(rows, int))
