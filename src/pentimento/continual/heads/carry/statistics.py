"""What our method keeps of an old task, and how that follows the drift."""

from typing import NamedTuple

import numpy as np

from pentimento.common import InputError
from pentimento.common.linear import Readout, calm, class_means, resized, unit_rows, varying
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.carry.belief import Belief, Examples, Unused
from pentimento.continual.heads.carry.covariance import Covariance
from pentimento.continual.heads.carry.drift import Drift, is_plain, lift, widened
from pentimento.continual.heads.carry.reach import Region
from pentimento.continual.heads.carry.rectified import rectification, rooted
from pentimento.continual.heads.carry.tuning import Tuning
from pentimento.continual.heads.method import Onset, Stored

MAX_UNITS = 8192


class Statistics(NamedTuple):
    """A task's head, and the first two moments of its lifted features and of that head's logits at onset.

    Covariances are kept only for the `columns` that can vary. Where rows are not classes, each has a unit of its
    own, so the head is divided by `scale` to give all logits a variance of one. The first `used` rows answer the
    task's labels. The others are for classes or outputs that its data never showed, and are only carried along.
    """

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray
    scale: np.ndarray
    used: np.ndarray
    form: np.ndarray
    shares: np.ndarray  # (groups,): each group's share of the examples
    means: np.ndarray  # (groups, all columns)
    columns: np.ndarray
    packed: np.ndarray  # With `largest`, the covariance within groups.
    largest: np.ndarray
    cross: np.ndarray  # (columns, rows): the covariance of features and logits
    within_cross: np.ndarray  # The same within groups, for the used rows, if their logits had a variance of one there.
    logit_mean: np.ndarray
    logit_variance: np.ndarray  # summed over the used rows
    stored_logits: np.ndarray
    rectified: np.ndarray
    reach: np.ndarray  # The farthest that the task has been from the data that a drift was fitted on.
    explained: np.ndarray  # The product of the shares of the variance that each phase's map explained.

    @classmethod
    def at_onset(cls, onset: Onset, rows: np.ndarray, tuning: Tuning) -> "Statistics":
        """Measure them, without the spikes. `rows` are the examples to be stored."""
        if (units := onset.features.shape[1]) > MAX_UNITS:
            raise InputError(f"The layer has {units} units, and repair's limit is {MAX_UNITS}. Pool it.")
        groups, used = onset.objective.groups(onset.targets).numbers, len(onset.objective.labels(onset.targets))
        kept, _ = calm(onset.features, groups)
        head, scale, every = _standard_head(onset, kept)
        groups, logits, lifted = groups[kept], every[kept], lift(onset.features[kept], tuning.lift)
        columns, shares = np.flatnonzero(varying(lifted)), np.bincount(groups) / len(groups)
        values = lifted.take(columns, axis=1).astype(float)
        means = np.tile(lifted[0].astype(float), (len(shares), 1))
        means[:, columns] = class_means(values, groups)
        within = logits[:, :used] - class_means(logits[:, :used], groups)[groups]
        return cls(
            weight=head.weight,
            bias=head.bias,
            classes=head.classes,
            scale=scale,
            used=np.array(used),
            form=np.array(onset.form.name),
            shares=shares,
            means=means,
            columns=columns,
            **Covariance.of_rows((values - means[:, columns][groups]) / np.sqrt(len(values))).packed(),
            cross=values.T @ (logits - logits.mean(0)) / len(logits),
            within_cross=values.T @ within / (len(within) * (within.std() or 1.0)),
            logit_mean=logits.mean(0),
            logit_variance=np.array(logits[:, :used].var(0).sum()),
            stored_logits=every[rows, :used],
            rectified=np.array(rectification(values[:, is_plain(columns)], groups)),
            reach=np.array(1.0),
            explained=np.array(1.0),
        )

    @property
    def covariance(self) -> Covariance:
        """Of the `columns`, within groups."""
        return Covariance.unpacked(self.packed, self.largest, len(self.columns))

    @property
    def head(self) -> Readout:
        """The head at onset, divided by `scale`, for as many units as there are now."""
        return Readout(resized(self.weight, self.means.shape[1] // 2), self.bias, self.classes)

    @property
    def units(self) -> np.ndarray:
        """The units that can vary."""
        return self.columns[is_plain(self.columns)] // 2

    def within(self, units: np.ndarray) -> Covariance:
        """The covariance within groups, of some `units` that include the task's own."""
        plain = is_plain(self.columns)
        covariance = self.covariance.mapped(lambda rows: widened(rows.compress(plain, axis=1), self.units, units))
        return covariance.semidefinite()

    def carried_head(self, units: np.ndarray) -> np.ndarray:
        """(rows, units). Divided by the covariance, this is the head that best gives the old logits within groups."""
        return widened(self.within_cross[is_plain(self.columns)].T, self.units, units)

    def after(self, drift: Drift, region: Region, tuning: Tuning) -> "Statistics":
        """The statistics one phase later."""
        columns = drift.reached(self.columns)
        reach = region.reach(self.means[:, ::2], self.shares, self.units, self.within(self.units))
        residual = drift.residual.mapped(lambda rows: widened(rows, drift.targets, columns))
        carried = self.covariance.mapped(lambda rows: drift.turned(rows, self.columns))
        share = tuning.output_residual_share if self.scale.ndim else tuning.residual_share
        return self._replace(
            columns=columns,
            means=drift(self.means),
            cross=drift.turned(self.cross.T, self.columns).T,
            within_cross=drift.turned(self.within_cross.T, self.columns).T,
            reach=np.maximum(self.reach, reach),
            explained=self.explained * drift.explained,
            **carried.plus(residual, share).packed(),
        )

    def belief(self, objective: Objective, stored: Stored | None, tuning: Tuning) -> Belief:
        """What they say of the units themselves, without the lifted copies."""
        units, means, used = self.units, self.means[:, ::2], int(self.used)
        cross, within = self.cross[is_plain(self.columns)], self.within(units)
        discriminant, basis = means[:0, units], None
        if objective.exclusive:
            signs = rooted(means[:, units], within.diagonal, float(self.rectified))
            signs += tuning.carried_head * self.carried_head(units)
            strange = float(np.clip((self.reach - 1) / (tuning.unfamiliar - 1), 0.1, 1))
            shrinkage = strange * caution(stored and stored.targets) * tuning.shrinkage
            discriminant = within.dividing(signs - signs.mean(0), shrinkage)
        if within.factored:  # Every head that can be built lies in the span of these, which may be small.
            given = [means, self.head.weight[:used], *([] if stored is None else [stored.features])]
            examples = [each[:, units] for each in given]
            spanning = np.concatenate([within.values, cross.T[:used], discriminant, *examples])
            basis = _span(spanning) if len(spanning) < len(units) else None
        inside = (lambda rows: rows) if basis is None else (lambda rows: rows @ basis)
        return Belief(
            objective=objective,
            old_head=self.head.ordered(self.classes[:used]),
            means=means,
            shares=self.shares,
            units=units,
            basis=basis,
            covariance=within.mapped(inside).matrix,
            cross=inside(cross.T[:used]).T,
            logit_mean=self.logit_mean[:used],
            logit_variance=float(self.logit_variance),
            stored=None if stored is None else Examples(*stored, self.stored_logits),
            unused=Unused(self.head.ordered(self.classes[used:]), inside(cross.T[used:]).T, self.logit_mean[used:]),
            rectified=float(self.rectified),
            discriminant=inside(discriminant),
        )


def caution(stored_targets: np.ndarray | None) -> float:
    """From 1 to ½: carried means need less guarding against, the more examples of each class showed their drift."""
    each = 0.0 if stored_targets is None else len(stored_targets) / len(np.unique(stored_targets))
    return 1 - each / (2 * each + 4)


def _span(rows: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the rows."""
    rows = unit_rows(rows)
    values, vectors = np.linalg.eigh(rows @ rows.T)
    kept = values > 1e-10 * values[-1]
    return rows.T @ (vectors[:, kept] / np.sqrt(values[kept]))


def _standard_head(onset: Onset, kept: np.ndarray) -> tuple[Readout, np.ndarray, np.ndarray]:
    """The head with the task's labels first, what its rows were divided by, and the part of its logits that matters."""
    labels = onset.objective.labels(onset.targets)
    head = onset.head.ordered(np.concatenate([labels, np.setdiff1d(onset.head.classes, labels)]))
    logits = head.logits(onset.features)
    if onset.objective.exclusive:
        return head, np.array(1.0), logits - logits[:, : len(labels)].mean(1, keepdims=True)
    scale = np.where(varying(logits[kept]), logits[kept].std(0), 1.0)
    return Readout(head.weight / scale[:, None], head.bias / scale, head.classes), scale, logits / scale
