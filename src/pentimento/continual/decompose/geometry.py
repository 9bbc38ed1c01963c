"""Project the group means of many phases to one plane."""

from collections.abc import Sequence

import numpy as np


def project_to_shared_plane(means: Sequence[np.ndarray]) -> np.ndarray:
    """Apply classical MDS (Torgerson) to all phases' means together, giving (phases, groups, 2).

    On Euclidean distances it equals the points' first two principal components, which avoids the distance matrix.
    """
    n_units = max(2, *(phase_means.shape[1] for phase_means in means))
    points = np.concatenate(
        [np.pad(phase_means, [(0, 0), (0, n_units - phase_means.shape[1])]) for phase_means in means]
    )
    left, values, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    plane = left[:, :2] * values[:2]
    plane *= np.sign(plane[np.abs(plane).argmax(0), [0, 1]])  # The SVD's signs are arbitrary.
    return plane.reshape(len(means), -1, 2)
