"""Fit a probe, and the rigid map back to onset, on one phase's training examples."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pentimento.common.linear import EXTREME_VARIANCE_RATIO, PreparedFeatures, Probe, Readout, find_dominant_directions
from pentimento.common.linear.procrustes import Alignment, align
from pentimento.common.objectives.base import Objective

# Ordinary Procrustes is suspect if some directions dominated the features by more than this ratio at onset,
_MAX_ONSET_DOMINANCE = 8.0
# or if a mere shift scores this much better than it on the training examples.
_MAX_LOSS_TO_SHIFT = 0.15
# Even then, it gives way only to a map that scores this much better.
_MIN_GAIN_TO_REPLACE = 0.02


class RealignedHead(NamedTuple):
    """The old head behind the best rigid map, and the ordinary Procrustes `alignment` with its measures."""

    readout: Readout
    alignment: Alignment


@dataclass(frozen=True)
class TrainingSet:
    """A task's training examples in one phase. Nothing is fitted to outliers, whose features are far larger."""

    objective: Objective
    features: np.ndarray
    targets: np.ndarray
    groups: np.ndarray

    @cached_property
    def inliers(self) -> tuple[np.ndarray, PreparedFeatures]:
        """A mask of the examples that are not outliers, and those examples."""
        return self.objective.drop_harmful_outliers(self.features, self.targets, self.groups)

    @property
    def inlier_mask(self) -> np.ndarray:
        """Which examples are not outliers."""
        return self.inliers[0]

    @property
    def is_underdetermined(self) -> bool:
        """Whether there are too few examples to determine a rotation of the features."""
        return self.inliers[1].is_wide

    def fit_probe(self, seed: int, strength: float | None = None) -> Probe:
        """Fit the best linear readout, or the one with the penalty `strength`."""
        rows, cloud = self.inliers
        return self.objective.fit_probe(cloud, self.targets[rows], seed=seed, strength=strength)

    def realign_head(self, onset: "TrainingSet", head: Readout, scaling: str) -> RealignedHead:
        """Make `head`, which reads the same examples at `onset`, read these.

        Least squares chases directions of far larger variance than the rest. Where there are any, a map that ignores
        them competes, as does a mere shift.
        """
        rows = self.inlier_mask & onset.inlier_mask
        source = self._get_cloud(rows)
        target = onset._get_cloud(rows)
        alignment = align(source, target, scaling=scaling)
        ordinary_head = alignment.compose_with_head(head)
        dominant_now = find_dominant_directions(source, self.groups[rows])
        dominant_at_onset = find_dominant_directions(target, self.groups[rows])
        if not alignment.scale or not (dominant_now.ratio or dominant_at_onset.ratio):
            return RealignedHead(ordinary_head, alignment)

        dominant_axes = (dominant_now.axes, dominant_at_onset.axes)
        robust_head = _align_without_dominant_directions(head, source, target, dominant_axes, scaling)
        shift = replace(alignment, scale=1.0, rotation=np.eye(len(alignment.rotation)))
        candidates = [ordinary_head, robust_head, shift.compose_with_head(head)]
        scores = [
            self.objective.signed_score(candidate, self.features[rows], self.targets[rows]) for candidate in candidates
        ]
        gains = np.array(scores) - scores[0]

        is_suspect = (
            dominant_at_onset.ratio > _MAX_ONSET_DOMINANCE
            or dominant_now.ratio > EXTREME_VARIANCE_RATIO
            or gains[-1] > _MAX_LOSS_TO_SHIFT
        )
        if is_suspect and gains.max() > _MIN_GAIN_TO_REPLACE:
            return RealignedHead(candidates[int(gains.argmax())], alignment)
        return RealignedHead(ordinary_head, alignment)

    def _get_cloud(self, rows: np.ndarray) -> PreparedFeatures:
        inlier_mask, cloud = self.inliers
        return cloud if np.array_equal(rows, inlier_mask) else PreparedFeatures(self.features[rows])


def _align_without_dominant_directions(
    head: Readout,
    source: PreparedFeatures,
    target: PreparedFeatures,
    dominant_axes: tuple[np.ndarray, np.ndarray],
    scaling: str,
) -> Readout:
    """Put `head` behind the rigid map of the other directions, and make it ignore the dominant ones."""
    source_axes, target_axes = dominant_axes
    alignment = align(_project_out(source, source_axes), _project_out(target, target_axes), scaling=scaling)
    readout = alignment.compose_with_head(head)
    axes_in_all_units = source.to_original_features(source_axes.T, np.zeros(1))[0]
    dominant_weight = readout.weight @ axes_in_all_units.T @ axes_in_all_units
    return Readout(readout.weight - dominant_weight, readout.bias + dominant_weight @ source.mean, head.classes)


def _project_out(cloud: PreparedFeatures, axes: np.ndarray) -> np.ndarray:
    """Return the features, (examples, all units), without their variation along `axes` (varying units, axes)."""
    features = np.tile(cloud.mean, (cloud.n_examples, 1))
    features[:, cloud.varying_columns] += cloud.centred - cloud.centred @ axes @ axes.T
    return features
