"""Outlying examples, and directions of far more variance than the rest. Either would dominate a least-squares fit."""

from typing import NamedTuple

import numpy as np

from pentimento.common.linear.features import PreparedFeatures
from pentimento.common.linear.gaussian import class_means

# Ordinary training makes a new task's direction dominant too, but not by this ratio of variances.
EXTREME_VARIANCE_RATIO = 150.0
# An example is an outlier if it is this many times as far from the centre as the 90th percentile.
_OUTLIER_DISTANCE = 4.0
# Directions are dominant if the variance of each is this many times that of any other.
_SPECTRAL_GAP = 5.0
# Such a gap is looked for among this many principal components at most.
_MAX_DOMINANT_DIRECTIONS = 32
# A large outlier hides smaller ones, so outliers are removed in rounds.
_MAX_ROUNDS = 4


def remove_outliers(features: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, PreparedFeatures]:
    """Remove outlying examples. A group, such as a class, that lies far out as a whole is kept.

    Args:
        features: Of shape (n_examples, n_features).
        groups: Each example's group, numbered from 0.

    Returns:
        A mask of the examples that are kept, and their features.
    """
    kept = np.ones(len(features), bool)
    prepared = PreparedFeatures(features)
    for _ in range(_MAX_ROUNDS):
        outliers = _find_outliers(prepared, groups[kept])
        if not outliers.any():
            break
        kept[np.flatnonzero(kept)[outliers]] = False
        prepared = PreparedFeatures(features[kept])
    return kept, prepared


def _find_outliers(prepared: PreparedFeatures, groups: np.ndarray) -> np.ndarray:
    """Return a mask of the examples that are far from the centre, unless half of their group is."""
    squared_norms = np.einsum("ij,ij->i", prepared.centred, prepared.centred)
    far = _is_far(squared_norms)
    if not far.any():
        dominant = find_dominant_directions(prepared, groups)
        if dominant.ratio > EXTREME_VARIANCE_RATIO:
            # Such directions swamp the norms, so look along each of them, and in the rest of the space, separately.
            along = (prepared.centred @ dominant.axes) ** 2
            remainder = squared_norms - along.sum(1)
            far = _is_far(np.column_stack([along, remainder])).max(1)
    far_are_minority = np.bincount(groups, far) < np.bincount(groups) / 2
    return far & far_are_minority[groups]


def _is_far(squared_distances: np.ndarray) -> np.ndarray:
    typical = np.quantile(squared_distances, 0.9, axis=0)
    return (squared_distances > _OUTLIER_DISTANCE**2 * typical) & (typical > 0)


class DominantDirections(NamedTuple):
    """Orthonormal `axes` (n_varying, n_directions), and the `ratio` of their largest variance to any other's."""

    axes: np.ndarray
    ratio: float


def find_dominant_directions(prepared: PreparedFeatures, groups: np.ndarray) -> DominantDirections:
    """Find the directions that have far more variance than the rest, and say little about the groups."""
    variances = prepared.spectrum[0][::-1]  # Descending.
    axes = prepared.spectrum[1][:, ::-1]
    n_candidates = min(_MAX_DOMINANT_DIRECTIONS, len(variances) // 3)
    leading = variances[:n_candidates]
    far_above_next = leading > _SPECTRAL_GAP * variances[1 : n_candidates + 1]
    above_all_later = leading > (variances.sum() - variances.cumsum())[:n_candidates]
    gaps = np.flatnonzero(far_above_next | above_all_later)
    if not gaps.size:
        return DominantDirections(axes[:, :0], 0.0)

    top_axes = axes[:, : gaps[-1] + 1]
    projections = prepared.centred @ top_axes.astype(prepared.centred.dtype)
    _, group_sizes = np.unique(groups, return_counts=True)
    explained_by_groups = group_sizes @ class_means(projections, groups) ** 2 / (projections**2).sum(0)
    dominant = np.flatnonzero(explained_by_groups < 0.1 + 2 * len(group_sizes) / prepared.n_examples)
    ratio = variances[dominant].max(initial=0) / np.delete(variances, dominant).max()
    return DominantDirections(top_axes[:, dominant], float(ratio))


def compute_damping_factors(stds: np.ndarray) -> np.ndarray:
    """Return a factor for each feature: 1, or what brings an outlying standard deviation down to a typical one."""
    typical = np.quantile(stds, 0.8) if stds.size else 0.0
    is_outlier = (stds > 2 * _OUTLIER_DISTANCE * typical) & (typical > 0)
    return np.divide(typical, stds, out=np.ones(len(stds)), where=is_outlier)
