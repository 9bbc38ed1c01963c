"""What our method keeps of an old task, and how that follows the drift."""

from typing import NamedTuple

import numpy as np

from pentimento.core.errors import InputError
from pentimento.linear.cloud import varying
from pentimento.linear.gaussian import class_statistics
from pentimento.linear.readout import Readout, resized
from pentimento.repair.carry.belief import Belief, Examples, contrasts
from pentimento.repair.carry.drift import Drift, is_plain, lift
from pentimento.repair.carry.tuning import Tuning
from pentimento.repair.method import Onset, Stored

MAX_UNITS = 8192


class Statistics(NamedTuple):
    """A task's head, and the first two moments of its lifted features and of that head's logits at onset.

    Covariances are kept only for the `columns` that can vary. Where rows are not classes, each has a unit of its
    own, so the head is divided by `scale` to give all logits a variance of one.
    """

    weight: np.ndarray
    bias: np.ndarray
    classes: np.ndarray
    scale: np.ndarray
    shares: np.ndarray  # (groups,): each group's share of the examples
    means: np.ndarray  # (groups, all columns)
    columns: np.ndarray
    triangle: np.ndarray  # Half of the covariance within groups, in float32 and in units of `largest`.
    largest: np.ndarray
    cross: np.ndarray  # (columns, rows): the covariance of features and logits
    logit_mean: np.ndarray
    logit_variance: np.ndarray  # summed over rows
    stored_logits: np.ndarray

    @classmethod
    def at_onset(cls, onset: Onset, rows: np.ndarray, tuning: Tuning) -> "Statistics":
        """Measure them. `rows` are the examples to be stored."""
        if (units := onset.features.shape[1]) > MAX_UNITS:
            raise InputError(f"The layer has {units} units, and repair's limit is {MAX_UNITS}. Pool it.")
        head, scale, logits = _standard_head(onset)
        groups, lifted = onset.objective.groups(onset.targets).numbers, lift(onset.features, tuning.lift)
        columns, shares = np.flatnonzero(varying(lifted)), np.bincount(groups) / len(groups)
        values = lifted.take(columns, axis=1).astype(float)
        means = np.tile(lifted[0].astype(float), (len(shares), 1))
        means[:, columns], covariance = class_statistics(values, groups)
        return cls(
            weight=head.weight,
            bias=head.bias,
            classes=head.classes,
            scale=scale,
            shares=shares,
            means=means,
            columns=columns,
            **_packed(covariance),
            cross=values.T @ (logits - logits.mean(0)) / len(logits),
            logit_mean=logits.mean(0),
            logit_variance=np.array(logits.var(0).sum()),
            stored_logits=logits[rows],
        )

    @property
    def covariance(self) -> np.ndarray:
        """(columns, columns), within groups."""
        lower = np.zeros((len(self.columns), len(self.columns)))
        lower[np.tri(len(lower), dtype=bool)] = self.triangle
        return self.largest * (lower + np.tril(lower, -1).T)

    def after(self, drift: Drift, tuning: Tuning) -> "Statistics":
        """The statistics one phase later."""
        columns, matrix, residual = drift.restricted(self.columns)
        covariance = matrix.T @ self.covariance @ matrix + tuning.residual_share * residual
        return self._replace(
            columns=columns, means=drift(self.means), cross=matrix.T @ self.cross, **_packed(covariance)
        )

    def belief(self, exclusive: bool, stored: Stored | None) -> Belief:
        """What they say of the units themselves, without the lifted copies."""
        plain, means = is_plain(self.columns), self.means[:, ::2]
        return Belief(
            exclusive=exclusive,
            old_head=Readout(resized(self.weight, means.shape[1]), self.bias, self.classes),
            means=means,
            shares=self.shares,
            units=self.columns[plain] // 2,
            covariance=self.covariance[np.ix_(plain, plain)],
            cross=self.cross[plain],
            logit_mean=self.logit_mean,
            logit_variance=float(self.logit_variance),
            stored=None if stored is None else Examples(*stored, self.stored_logits),
        )


def _standard_head(onset: Onset) -> tuple[Readout, np.ndarray, np.ndarray]:
    """The head's rows for the task's labels, what they were divided by, and the part of their logits that matters."""
    head = onset.head.ordered(onset.objective.labels(onset.targets))
    logits = head.logits(onset.features)
    if onset.objective.exclusive:
        return head, np.array(1.0), contrasts(logits)
    scale = np.where(varying(logits), logits.std(0), 1.0)
    return Readout(head.weight / scale[:, None], head.bias / scale, head.classes), scale, logits / scale


def _packed(covariance: np.ndarray) -> dict[str, np.ndarray]:
    largest = float(covariance.max(initial=0)) or 1.0
    triangle = (covariance[np.tri(len(covariance), dtype=bool)] / largest).astype(np.float32)
    return {"triangle": triangle, "largest": np.array(largest)}
