"""Group means from many phases in one plane."""

from collections.abc import Sequence

import numpy as np


def shared_plane(means: Sequence[np.ndarray]) -> np.ndarray:
    """Classical MDS (Torgerson) of all phases' means together: (phases, groups, 2).

    On Euclidean distances it equals the points' first two principal components, which avoids the distance matrix.
    """
    units = max(2, *(each.shape[1] for each in means))
    points = np.concatenate([np.pad(each, [(0, 0), (0, units - each.shape[1])]) for each in means])
    left, values, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    plane = left[:, :2] * values[:2]
    plane *= np.sign(plane[np.abs(plane).argmax(0), [0, 1]])  # The SVD's signs are arbitrary.
    return plane.reshape(len(means), -1, 2)
