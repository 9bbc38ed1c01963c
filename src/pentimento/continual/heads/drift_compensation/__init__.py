"""Realign old heads by compensating for the drift of their features.

At a task's onset, `statistics` records the means and covariances of its features. After each later phase, `fit` finds
an affine map (`drift`) from the current data's features before the phase to those after it, and the statistics go
through that map. `rebuild` then makes a head from them by discriminant analysis, and `refine` fits it to any exemplars.
Where the map had to extrapolate (`extrapolation`), the new head is blended with the old one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pentimento.common.linear import FORMS, Readout, remove_outliers
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.drift_compensation.config import CompensationConfig
from pentimento.continual.heads.drift_compensation.constraints import append_unused_rows, project_to_form
from pentimento.continual.heads.drift_compensation.drift import RestrictedDrift
from pentimento.continual.heads.drift_compensation.extrapolation import FitRegion, compute_trust
from pentimento.continual.heads.drift_compensation.fit import DriftFitter
from pentimento.continual.heads.drift_compensation.rebuild import blend_with_old_head, rebuild_head
from pentimento.continual.heads.drift_compensation.shared_head import build_shared_head
from pentimento.continual.heads.drift_compensation.statistics import TaskStatistics
from pentimento.continual.heads.method import CurrentData, Exemplars, FeaturePair, OnsetData, RepairedHead, State


@dataclass(frozen=True)
class DriftCompensation:
    """The `RealignmentMethod` that `realign` and `Realigner` use."""

    config: CompensationConfig = field(default_factory=CompensationConfig)

    def learn(self, onset: OnsetData, rows: np.ndarray) -> State:
        if self not in onset.cache:
            onset.cache[self] = TaskStatistics.from_onset(onset, self.config)
        return onset.cache[self].keep_exemplars(rows)._asdict()

    def advance(self, states: Sequence[State], current: CurrentData, moved: Sequence[FeaturePair]) -> list[State]:
        if self not in current.cache:
            inliers = _select_inliers(current)
            current.cache[self] = (DriftFitter(inliers, self.config), FitRegion(inliers, self.config))
        fitter, region = current.cache[self]
        drift = fitter.fit(moved)

        new_states = []
        restricted = None
        for state in states:
            task = TaskStatistics(**state)
            if restricted is None or not np.array_equal(restricted.columns, task.columns):
                restricted = RestrictedDrift(drift, task.columns)
            new_states.append(task.apply_drift(restricted, region, self.config)._asdict())
        return new_states

    def readout(self, objective: Objective, state: State, exemplars: Exemplars | None) -> RepairedHead:
        statistics = TaskStatistics(**state)
        estimate = statistics.estimate_features(objective, exemplars, self.config)
        old_head = _scale_rows(statistics.head, statistics.scale)
        new_head = rebuild_head(estimate, self.config)
        if new_head is estimate.old_head:
            return RepairedHead(**vars(old_head))

        n_exemplars = len(exemplars.targets) if exemplars else 0
        trust = compute_trust(float(statistics.reach), n_exemplars, objective.exclusive, self.config)
        if not trust:
            return RepairedHead(**vars(old_head), trust=0.0)

        new_head = blend_with_old_head(new_head, estimate, trust)
        new_head = append_unused_rows(new_head, estimate, trust)
        new_head = _scale_rows(new_head, statistics.scale)
        new_head = project_to_form(new_head, old_head, FORMS[statistics.form.item()], estimate)
        return RepairedHead(**vars(new_head), trust=trust)

    def shared_readout(
        self, objective: Objective, states: Sequence[State], labels: Sequence[np.ndarray], exemplars: Exemplars | None
    ) -> RepairedHead:
        tasks = [TaskStatistics(**state) for state in states]
        largest_distance = max(float(task.reach) for task in tasks)
        n_exemplars = len(exemplars.targets) if exemplars else 0
        trust = compute_trust(largest_distance, n_exemplars, is_classifier=True, config=self.config)
        head = build_shared_head(objective, tasks, labels, exemplars, self.config)
        return RepairedHead(**vars(head), trust=trust)


def _select_inliers(current: CurrentData) -> CurrentData:
    """Leave out the few examples with huge features, which would decide a least-squares fit alone."""
    groups = current.groups
    inliers_before, _ = remove_outliers(current.before, groups)
    inliers_after, _ = remove_outliers(current.after, groups)
    return current.select(inliers_before & inliers_after)


def _scale_rows(head: Readout, scale: np.ndarray) -> Readout:
    """Multiply each row by its scale, which undoes the standardisation in `TaskStatistics`."""
    return Readout(head.weight * scale.reshape(-1, 1), head.bias * scale, head.classes)
