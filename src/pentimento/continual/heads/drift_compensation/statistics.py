"""The statistics that are kept of an old task, and how they follow the drift."""

from typing import NamedTuple

import numpy as np

from pentimento.common import InputError
from pentimento.common.linear import (
    Readout,
    class_means,
    find_varying_columns,
    normalise_rows,
    remove_outliers,
    resize_columns,
)
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.drift_compensation.config import CompensationConfig
from pentimento.continual.heads.drift_compensation.covariance import Covariance, scatter_columns, unpack_triangle
from pentimento.continual.heads.drift_compensation.drift import RestrictedDrift, expand_features, is_original_column
from pentimento.continual.heads.drift_compensation.estimate import ExemplarData, FeatureEstimate, UnusedRows
from pentimento.continual.heads.drift_compensation.extrapolation import FitRegion
from pentimento.continual.heads.drift_compensation.rectified import measure_rectification, stabilize_variance
from pentimento.continual.heads.method import Exemplars, OnsetData

# The covariances grow with the square of the number of units.
MAX_UNITS = 8192


class TaskStatistics(NamedTuple):
    """A task's head, and the first two moments of its expanded features and of that head's logits at onset.

    The fields' names are part of the file that `Realigner.save` writes.

    Attributes:
        weight, bias, classes: The head at onset, with the rows for the task's labels first.
        scale: What the head was divided by. Where rows are not classes, each has a unit of measurement of its own, so
            all logits are given a variance of one.
        used: The number of rows for the task's labels. The others are for classes or outputs that its data never
            showed.
        form: The name of the head's form.
        shares: Each group's share of the examples, (groups,).
        means: Each group's mean, (groups, all columns).
        columns: The columns that can vary. Covariances are kept only for these.
        packed, largest: Their covariance within groups, as `Covariance.pack` returns it.
        cross: Their covariance with the logits, (columns, rows).
        within_cross: The same within groups, for the used rows, if their logits had a variance of one there.
        logit_mean: The logits' mean, (rows,).
        logit_variance: Their variance, summed over the used rows.
        stored_logits: The exemplars' logits, (exemplars, used rows).
        rectified: From 0 to 1, how much the features behave like those after a ReLU.
        reach: The largest distance that the task has had from the data that a drift map was fitted on.
        explained: The product of the shares of the variance that each phase's map explained.
    """

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray
    scale: np.ndarray
    used: np.ndarray
    form: np.ndarray
    shares: np.ndarray
    means: np.ndarray
    columns: np.ndarray
    packed: np.ndarray
    largest: np.ndarray
    cross: np.ndarray
    within_cross: np.ndarray
    logit_mean: np.ndarray
    logit_variance: np.ndarray
    stored_logits: np.ndarray
    rectified: np.ndarray
    reach: np.ndarray
    explained: np.ndarray

    @classmethod
    def from_onset(cls, onset: OnsetData, config: CompensationConfig) -> "TaskStatistics":
        """Measure the statistics, leaving out examples with huge features. Every example's logits are stored."""
        n_units = onset.features.shape[1]
        if n_units > MAX_UNITS:
            raise InputError(
                f"The layer has {n_units} units, and repair's limit is {MAX_UNITS}. Pool the layer, or choose a "
                "narrower one."
            )
        groups = onset.objective.groups(onset.targets).numbers
        n_used = len(onset.objective.labels(onset.targets))
        is_inlier, _ = remove_outliers(onset.features, groups)
        head, scale, all_logits = _standardize_head(onset, is_inlier)
        groups = groups[is_inlier]
        logits = all_logits[is_inlier]
        n_examples = len(groups)

        expanded = expand_features(onset.features[is_inlier], config.sqrt_feature_scale)
        columns = np.flatnonzero(find_varying_columns(expanded))
        values = expanded.take(columns, axis=1).astype(float)
        shares = np.bincount(groups) / n_examples
        means = np.tile(expanded[0].astype(float), (len(shares), 1))  # Any example gives the constant columns.
        means[:, columns] = class_means(values, groups)
        covariance = Covariance.from_rows((values - means[:, columns][groups]) / np.sqrt(n_examples))

        used_logits = logits[:, :n_used]
        logits_within_groups = used_logits - class_means(used_logits, groups)[groups]
        return cls(
            weight=head.weight,
            bias=head.bias,
            classes=head.classes,
            scale=scale,
            used=np.array(n_used),
            form=np.array(onset.form.name),
            shares=shares,
            means=means,
            columns=columns,
            **covariance.pack(),
            cross=values.T @ (logits - logits.mean(0)) / n_examples,
            within_cross=values.T @ logits_within_groups / (n_examples * (logits_within_groups.std() or 1.0)),
            logit_mean=logits.mean(0),
            logit_variance=np.array(used_logits.var(0).sum()),
            stored_logits=all_logits[:, :n_used],
            rectified=np.array(measure_rectification(values[:, is_original_column(columns)], groups)),
            reach=np.array(1.0),
            explained=np.array(1.0),
        )

    def keep_exemplars(self, rows: np.ndarray) -> "TaskStatistics":
        """Keep the stored logits of only these examples."""
        return self._replace(stored_logits=self.stored_logits[rows])

    @property
    def head(self) -> Readout:
        """The head at onset, divided by `scale`, for as many units as there are now."""
        return Readout(resize_columns(self.weight, self.means.shape[1] // 2), self.bias, self.classes)

    @property
    def units(self) -> np.ndarray:
        """The units that can vary."""
        return self.columns[is_original_column(self.columns)] // 2

    @property
    def unit_means(self) -> np.ndarray:
        """The groups' means without the square-root features, (groups, all units)."""
        return self.means[:, ::2]

    def get_within_covariance(self, units: np.ndarray) -> Covariance:
        """Return the covariance within groups of some `units`, which must include the task's own."""
        is_original = is_original_column(self.columns)
        is_factored = self.packed.ndim == 2
        if is_factored:
            values = self.packed.compress(is_original, axis=1)
        else:
            values = unpack_triangle(self.packed, len(self.columns))[is_original].compress(is_original, axis=1)
        covariance = Covariance(self.largest * values.astype(float), is_factored)
        return covariance.embed(self.units, units).clip_to_semidefinite()

    def get_within_cross_covariance(self, units: np.ndarray) -> np.ndarray:
        """Return the covariance within groups of the logits at onset with some `units`, (rows, units).

        Divided by the units' covariance, it is the head that best reproduces those logits within groups.
        """
        return scatter_columns(self.within_cross[is_original_column(self.columns)].T, self.units, units)

    def apply_drift(self, drift: RestrictedDrift, region: FitRegion, config: CompensationConfig) -> "TaskStatistics":
        """Return the statistics one phase later. The drift must be restricted to this task's columns."""
        distance = region.compute_distance(
            self.unit_means, self.shares, self.units, self.get_within_covariance(self.units)
        )
        rows_are_classes = self.scale.ndim == 0
        residual_share = config.residual_share if rows_are_classes else config.output_residual_share
        return self._replace(
            columns=drift.output_columns,
            means=drift.drift(self.means),
            cross=drift.apply_linear_part(self.cross.T).T,
            within_cross=drift.apply_linear_part(self.within_cross.T).T,
            reach=np.maximum(self.reach, distance),
            explained=self.explained * drift.drift.explained,
            **drift.move_covariance(self.packed, self.largest, residual_share),
        )

    def estimate_features(
        self, objective: Objective, exemplars: Exemplars | None, config: CompensationConfig
    ) -> FeatureEstimate:
        """Estimate the moments of the units themselves, without the square-root features."""
        units = self.units
        n_used = int(self.used)
        cross_covariance = self.cross[is_original_column(self.columns)].T  # (rows, units)
        within = self.get_within_covariance(units)
        if objective.exclusive:
            discriminant = self._fit_discriminant(within, exemplars, config)
        else:
            discriminant = np.zeros((0, len(units)))

        basis = None
        if within.factored:  # Every head that can be built lies in the span of these vectors, which may be small.
            vectors = [within.values, cross_covariance[:n_used], discriminant]
            vectors += [self.unit_means[:, units], self.head.weight[:n_used][:, units]]
            if exemplars is not None:
                vectors.append(exemplars.features[:, units])
            spanning = np.concatenate(vectors)
            if len(spanning) < len(units):
                basis = _compute_orthonormal_span(spanning)

        def project(rows: np.ndarray) -> np.ndarray:
            return rows if basis is None else rows @ basis

        unused_head = self.head.reorder_classes(self.classes[n_used:])
        return FeatureEstimate(
            objective=objective,
            old_head=self.head.reorder_classes(self.classes[:n_used]),
            means=self.unit_means,
            shares=self.shares,
            units=units,
            basis=basis,
            covariance=within.transform(project).matrix,
            cross_covariance=project(cross_covariance[:n_used]).T,
            logit_mean=self.logit_mean[:n_used],
            logit_variance=float(self.logit_variance),
            exemplars=None if exemplars is None else ExemplarData(*exemplars, self.stored_logits),
            unused=UnusedRows(unused_head, project(cross_covariance[n_used:]).T, self.logit_mean[n_used:]),
            rectified=float(self.rectified),
            discriminant=project(discriminant),
        )

    def _fit_discriminant(
        self, within: Covariance, exemplars: Exemplars | None, config: CompensationConfig
    ) -> np.ndarray:
        """Find each class's direction by linear discriminant analysis, (classes, units)."""
        prototypes = stabilize_variance(self.unit_means[:, self.units], within.diagonal, float(self.rectified))
        prototypes += config.logit_covariance_weight * self.get_within_cross_covariance(self.units)
        # The farther the drift maps had to extrapolate, the less the class means can be relied on.
        extrapolation = float(np.clip((self.reach - 1) / (config.full_shrinkage_distance - 1), 0.1, 1))
        discount = compute_exemplar_discount(exemplars.targets if exemplars else None)
        return within.solve(prototypes - prototypes.mean(0), extrapolation * discount * config.shrinkage)


def compute_exemplar_discount(exemplar_targets: np.ndarray | None) -> float:
    """Compute a factor from 1 to ½ for regularisation. The more exemplars showed a class's drift, the less it needs."""
    if exemplar_targets is None:
        return 1.0
    n_per_class = len(exemplar_targets) / len(np.unique(exemplar_targets))
    return 1 - n_per_class / (2 * n_per_class + 4)


def _compute_orthonormal_span(rows: np.ndarray) -> np.ndarray:
    """Compute orthonormal columns that span the rows."""
    rows = normalise_rows(rows)
    values, vectors = np.linalg.eigh(rows @ rows.T)
    kept = values > 1e-10 * values[-1]
    return rows.T @ (vectors[:, kept] / np.sqrt(values[kept]))


def _standardize_head(onset: OnsetData, is_inlier: np.ndarray) -> tuple[Readout, np.ndarray, np.ndarray]:
    """Put the task's labels first in the head, and give outputs that are not classes a variance of one.

    Return the head, what its rows were divided by, and the part of its logits that predictions depend on.
    """
    labels = onset.objective.labels(onset.targets)
    head = onset.head.reorder_classes(np.concatenate([labels, np.setdiff1d(onset.head.classes, labels)]))
    logits = head.logits(onset.features)
    if onset.objective.exclusive:
        return head, np.array(1.0), logits - logits[:, : len(labels)].mean(1, keepdims=True)
    scale = np.where(find_varying_columns(logits[is_inlier]), logits[is_inlier].std(0), 1.0)
    return Readout(head.weight / scale[:, None], head.bias / scale, head.classes), scale, logits / scale
