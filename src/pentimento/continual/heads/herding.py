"""Select which examples to store, by kernel herding."""

import numpy as np

SHARPNESS = 10.0
"""How fast the kernel falls with the angle between two examples. It was tuned together with `CompensationConfig`."""

# A group is thinned to about this many examples, because the kernel grows with their square.
_MAX_CANDIDATES = 2000


def select_exemplars(features: np.ndarray, groups: np.ndarray, count: int, sharpness: float = SHARPNESS) -> np.ndarray:
    """Select up to `count` examples of each group, greedily, to cover its distribution. Return their sorted indices.

    This is kernel herding (Chen, Welling and Smola 2010). It works on the directions of the features' square roots, so
    that a few large units do not decide alone.
    """
    if not count:
        return np.zeros(0, int)
    selected = []
    for group in np.unique(groups):
        candidates = np.flatnonzero(groups == group)
        stride = 1 + len(candidates) // max(_MAX_CANDIDATES, 2 * count)
        candidates = candidates[::stride]
        directions = np.sign(features[candidates]) * np.sqrt(np.abs(features[candidates]), dtype=float)
        directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(min=1e-300)
        kernel = np.exp(sharpness * (directions @ directions.T - 1))

        density = kernel.mean(1)
        coverage = np.zeros(len(candidates))
        for n_selected in range(min(count, len(candidates))):
            best = np.argmax(density - coverage / (n_selected + 1))
            coverage += kernel[best]
            density[best] = -np.inf  # so that it is not selected again
            selected.append(candidates[best])
    return np.sort(np.array(selected, int))
