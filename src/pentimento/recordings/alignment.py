"""Maps that bring a day's responses back to the reference day's, each fitted without the block that it maps.

Trials are not paired across days, so a rotation can only match the mean responses to each stimulus. Fitted on all
stimuli, that is a new decoder in disguise: with more channels than stimuli it rescues any code, related or not.
Each stimulus is therefore mapped by a rotation fitted on the others.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist, squareform

from pentimento.common.linear import class_means, find_varying_columns
from pentimento.common.linear.procrustes import align
from pentimento.recordings.pairs import Trials

# With the observed order these make 2,000, so the smallest p-value is 0.0005.
_N_PERMUTATIONS = 1999
# Stimuli are held out of the rotation in this many groups, which bounds the number of fits.
_N_STIMULUS_FOLDS = 10
# A continuous target is clustered into this many regions, which stand in for stimuli.
_N_REGIONS = 12
# With fewer points, the general Procrustes solver takes no time either.
_MIN_POINTS_FOR_SUBSPACES = 16
# Below this relative singular value, the points leave the map open, which only the general solver handles.
_RANK_TOLERANCE = 1e-8


@dataclass(frozen=True)
class ConditionedTrials:
    """A day's responses, with each trial's condition and block of time."""

    responses: np.ndarray
    conditions: np.ndarray
    blocks: np.ndarray


def assign_conditions(reference: Trials, other: Trials, seed: int) -> tuple[ConditionedTrials, ConditionedTrials]:
    """Give both days' trials a condition: their stimulus, or the region in which their continuous target lies."""
    reference_conditions = reference.strata
    other_conditions = other.strata
    if reference.targets.ndim == 2:
        from sklearn.cluster import KMeans  # It is slow to import, and only a regression needs it.

        targets = np.vstack([reference.targets, other.targets])
        with warnings.catch_warnings(action="ignore"):  # About targets with fewer values than regions.
            regions = KMeans(_N_REGIONS, n_init=3, random_state=seed % 2**32).fit_predict(targets / targets.std(0))
        reference_conditions, other_conditions = np.split(regions, [len(reference.targets)])
    return (
        ConditionedTrials(reference.responses, reference_conditions, reference.blocks),
        ConditionedTrials(other.responses, other_conditions, other.blocks),
    )


def match_channel_statistics(source: ConditionedTrials, target: ConditionedTrials, *, gain: bool) -> np.ndarray:
    """Map the responses of `source` to each channel's mean in `target`, and with `gain` to its standard deviation.

    Both days are weighted to the same mix of conditions, or a change in that would pass for an offset.
    """
    n_conditions = _count_conditions(source, target)
    mapped = np.empty_like(source.responses)
    for block in np.unique(source.blocks):
        source_counts = np.bincount(source.conditions[source.blocks != block], minlength=n_conditions)
        target_counts = np.bincount(target.conditions[target.blocks != block], minlength=n_conditions)
        shared_counts = np.minimum(source_counts, target_counts)
        if not shared_counts.any():
            shared_counts = np.ones(n_conditions)
        source_mean, source_std = _compute_moments(source, block, shared_counts / np.maximum(source_counts, 1))
        target_mean, target_std = _compute_moments(target, block, shared_counts / np.maximum(target_counts, 1))

        gains = np.ones_like(source_mean)
        if gain:
            np.divide(target_std, source_std, out=gains, where=source_std > 0)
        rows = source.blocks == block
        mapped[rows] = (source.responses[rows] - source_mean) * gains + target_mean
    return mapped


def _compute_moments(
    trials: ConditionedTrials, test_block: int, condition_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Compute each channel's weighted mean and standard deviation outside the test block."""
    rows = (trials.blocks != test_block) & (condition_weights[trials.conditions] > 0)
    responses = trials.responses[rows]
    weights = condition_weights[trials.conditions[rows]]
    mean = np.average(responses, axis=0, weights=weights)
    std = np.sqrt(np.average((responses - mean) ** 2, axis=0, weights=weights))
    # Rounding gives a constant channel a tiny standard deviation.
    return mean, np.where(find_varying_columns(responses), std, 0)


def align_rigidly(
    source: ConditionedTrials, target: ConditionedTrials, train_masks: list[np.ndarray], seed: int
) -> np.ndarray:
    """Shift, rotate and scale the responses of `source` onto `target`. Block b is mapped by the means of its mask b.

    The map aims at the target's own block b, which the decoder has not seen. It would recognise the noise of its
    own trials, and so favour the stimuli that the map was fitted on over the one held out.
    """
    mapped = source.responses.copy()
    condition_folds = np.random.default_rng(seed).permutation(_count_conditions(source, target)) % _N_STIMULUS_FOLDS
    for block, train in enumerate(train_masks):
        conditions, source_means, target_means = _compute_paired_means(source, train, target, target.blocks == block)
        for fold in np.unique(condition_folds):
            test = (source.blocks == block) & (condition_folds[source.conditions] == fold)
            train_conditions = condition_folds[conditions] != fold
            if test.any() and train_conditions.any():
                mapped[test] = apply_procrustes(
                    source_means[train_conditions], target_means[train_conditions], source.responses[test]
                )
    return mapped


def apply_procrustes(source: np.ndarray, target: np.ndarray, responses: np.ndarray) -> np.ndarray:
    """Compute `align(source, target)(responses)`, in less time if there are many more channels than points.

    The points then span two small subspaces, and the map has a closed form in matrices of their size.
    """
    n_points, n_channels = source.shape
    if not _MIN_POINTS_FOR_SUBSPACES <= n_points < n_channels / 2:
        return align(source, target)(responses)
    source_centred = source - source.mean(0)
    target_centred = target - target.mean(0)
    # Centred points sum to zero, so the last adds no dimension. Each basis is (n_channels, n_points - 1).
    source_basis = np.linalg.qr(source_centred[:-1].T).Q
    target_basis = np.linalg.qr(target_centred[:-1].T).Q
    left, singular_values, right = np.linalg.svd((source_centred @ source_basis).T @ (target_centred @ target_basis))
    source_axes, cosines, target_axes = np.linalg.svd(source_basis.T @ target_basis)  # The principal angles.
    if singular_values[-1] <= _RANK_TOLERANCE * singular_values[0] or cosines[-1] <= _RANK_TOLERANCE:
        return align(source, target)(responses)

    # The points decide where their own subspace goes.
    centred = responses - source.mean(0)
    coordinates = centred @ source_basis
    inside = coordinates @ left @ right @ target_basis.T
    # The rest of the space moves as little as it can: by each principal angle, in that angle's plane.
    outside = centred - coordinates @ source_basis.T
    shifts = outside @ target_basis @ target_axes.T / (1 + cosines)
    outside -= shifts @ source_axes.T @ source_basis.T + shifts @ target_axes @ target_basis.T
    scale = singular_values.sum() / np.vdot(source_centred, source_centred)
    return scale * (inside + outside) + target.mean(0)


def compute_geometry_p(first: ConditionedTrials, second: ConditionedTrials, seed: int) -> float:
    """Run Mantel's test on the mean responses of two whole days."""
    all_of_first = np.ones(len(first.blocks), bool)
    all_of_second = np.ones(len(second.blocks), bool)
    _, first_means, second_means = _compute_paired_means(first, all_of_first, second, all_of_second)
    return run_mantel_test(first_means, second_means, np.random.default_rng(seed))


def run_mantel_test(first_means: np.ndarray, second_means: np.ndarray, rng: np.random.Generator) -> float:
    """Return how often shuffling which stimulus matches which makes the two days' distances agree as well.

    A rigid map keeps the distances between the stimuli's means, up to one scale.
    """
    first_distances = squareform(pdist(first_means))
    second_distances = squareform(pdist(second_means))
    observed = np.vdot(first_distances, second_distances)
    null = np.empty(_N_PERMUTATIONS)
    for draw in range(_N_PERMUTATIONS):
        order = rng.permutation(len(first_distances))
        null[draw] = np.vdot(first_distances, second_distances.take(order, 0).take(order, 1))
    n_as_large = np.sum(null >= observed * (1 - 1e-12))  # Ties count, even after rounding.
    return float(1 + n_as_large) / (1 + _N_PERMUTATIONS)


def _count_conditions(first: ConditionedTrials, second: ConditionedTrials) -> int:
    return max(first.conditions.max(), second.conditions.max()) + 1


def _compute_paired_means(
    first: ConditionedTrials, first_rows: np.ndarray, second: ConditionedTrials, second_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the conditions that both days have among these rows, and each day's mean responses to them."""
    shared = np.intersect1d(first.conditions[first_rows], second.conditions[second_rows])

    def compute_means(trials: ConditionedTrials, rows: np.ndarray) -> np.ndarray:
        rows = rows & np.isin(trials.conditions, shared)
        if not rows.any():
            return trials.responses[:1]  # A single point, which has no geometry to match.
        return class_means(trials.responses[rows], trials.conditions[rows])

    return shared, compute_means(first, first_rows), compute_means(second, second_rows)
