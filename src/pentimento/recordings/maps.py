"""Maps that bring a day's responses back to the reference day's, each fitted without the block that it maps.

Trials are not paired across days, so a rotation can only match the mean responses to each stimulus. Fitted on all
stimuli, that is a new decoder in disguise: with more channels than stimuli it rescues any code, related or not.
Each stimulus is therefore mapped by a rotation fitted on the others.
"""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import pdist, squareform
from sklearn.cluster import KMeans

from pentimento.common.linear import class_means, varying
from pentimento.common.linear.procrustes import align
from pentimento.recordings.pairs import Trials

_PERMUTATIONS = 1999
_FOLDS = 10
_CELLS = 12  # Regions of a continuous target, which stand in for stimuli.


@dataclass(frozen=True)
class Side:
    """A day's responses, and each trial's block and condition."""

    responses: np.ndarray
    conditions: np.ndarray
    blocks: np.ndarray


def sides(reference: Trials, other: Trials, seed: int) -> tuple[Side, Side]:
    """Both days, with the stimuli as conditions, or else the regions in which their targets lie."""
    conditions = [reference.strata, other.strata]
    if reference.targets.ndim == 2:
        targets = np.vstack([reference.targets, other.targets])
        with warnings.catch_warnings(action="ignore"):  # About targets with fewer values than regions.
            regions = KMeans(_CELLS, n_init=3, random_state=seed % 2**32).fit_predict(targets / targets.std(0))
        conditions = np.split(regions, [len(reference.targets)])
    first, second = (Side(t.responses, c, t.blocks) for t, c in zip((reference, other), conditions, strict=True))
    return first, second


def channels_matched(source: Side, target: Side, *, gain: bool) -> np.ndarray:
    """`source` with each channel's mean, and with `gain` its spread, set to those of `target`.

    Both days are weighted to the same mix of conditions, or a change in that would pass for an offset.
    """
    mapped, size = np.empty_like(source.responses), max(source.conditions.max(), target.conditions.max()) + 1
    for block in np.unique(source.blocks):
        counts = [np.bincount(side.conditions[side.blocks != block], minlength=size) for side in (source, target)]
        shared = np.minimum(*counts) if np.minimum(*counts).any() else np.ones(size)
        (mean, spread), (wanted_mean, wanted_spread) = (
            _moments(side, block, shared / np.maximum(count, 1))
            for side, count in zip((source, target), counts, strict=True)
        )
        factor = np.divide(wanted_spread, spread, np.ones_like(mean), where=gain & (spread > 0))
        mapped[source.blocks == block] = (source.responses[source.blocks == block] - mean) * factor + wanted_mean
    return mapped


def _moments(side: Side, block: int, weight_of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = (side.blocks != block) & (weight_of[side.conditions] > 0)
    responses, weights = side.responses[rows], weight_of[side.conditions[rows]]
    mean = np.average(responses, 0, weights)
    return mean, np.sqrt(np.average((responses - mean) ** 2, 0, weights)) * varying(responses)


def turned_back(source: Side, target: Side, fitting: list[np.ndarray], seed: int) -> np.ndarray:
    """`source` shifted, turned and scaled onto `target`. Block b is mapped by the means of its `fitting[b]` rows.

    The map aims at the target's own block b, which the decoder has not seen. It would recognise the noise of its
    own trials, and so favour the stimuli that the map was fitted on over the one held out.
    """
    mapped, size = source.responses.copy(), max(source.conditions.max(), target.conditions.max()) + 1
    folds = np.random.default_rng(seed).permutation(size) % _FOLDS
    for block, rows in enumerate(fitting):
        shared, starts, ends = _paired_means(source, rows, target, target.blocks == block)
        for fold in np.unique(folds):
            moved, known = (source.blocks == block) & (folds[source.conditions] == fold), folds[shared] != fold
            if moved.any() and known.any():
                mapped[moved] = align(starts[known], ends[known])(source.responses[moved])
    return mapped


def layout_p(first: Side, second: Side, seed: int) -> float:
    """`geometry_p` of two whole days."""
    _, one, other = _paired_means(first, first.blocks >= 0, second, second.blocks >= 0)
    return geometry_p(one, other, np.random.default_rng(seed))


def geometry_p(first: np.ndarray, later: np.ndarray, rng: np.random.Generator) -> float:
    """How often shuffling which stimulus matches which makes two days' distances between means agree as well.

    This is Mantel's test. A rigid map keeps those distances, up to one scale.
    """
    one, other = squareform(pdist(first)), squareform(pdist(later))
    orders = (rng.permutation(len(one)) for _ in range(_PERMUTATIONS))
    null = np.array([np.vdot(one, other[order][:, order]) for order in orders])
    return float(1 + np.sum(null >= np.vdot(one, other) * (1 - 1e-12))) / (1 + _PERMUTATIONS)


def _paired_means(
    first: Side, first_rows: np.ndarray, second: Side, second_rows: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The conditions that both have among these rows, and each day's mean responses to them."""
    shared = np.intersect1d(first.conditions[first_rows], second.conditions[second_rows])
    means = []
    for side, rows in ((first, first_rows), (second, second_rows)):
        rows = rows & np.isin(side.conditions, shared)
        means.append(class_means(side.responses[rows], side.conditions[rows]) if rows.any() else side.responses[:1])
    return shared, means[0], means[1]
