"""How far an old task lies from the data on which a phase's drift was seen, and so how far to trust the map."""

from functools import cached_property

import numpy as np

from pentimento.common.linear import Cloud, fit_ridge, quietened
from pentimento.continual.heads.carry.covariance import Covariance
from pentimento.continual.heads.carry.drift import widened
from pentimento.continual.heads.carry.tuning import Tuning
from pentimento.continual.heads.method import Current

_PADDING = 0.01  # Of the current data's mean variance, added in every direction.
_STRAIGHT = 1.25  # How much worse a map may do on the far side of the data, if the drift is to count as affine.


class Region:
    """Where the current data lay before the phase."""

    def __init__(self, current: Current, tuning: Tuning) -> None:
        self._current, self._near = current, tuning.near
        self._volume = quietened(current.before.std(0))
        self._cloud = Cloud(current.before * self._volume)

    def reach(self, means: np.ndarray, shares: np.ndarray, units: np.ndarray, within: Covariance) -> float:
        """The mean squared Mahalanobis distance of a task's features, over that of the current data itself.

        An affine map holds far beyond its data. So for such drift, little counts but directions that it lacks.
        """
        cloud = self._cloud
        if not cloud.alive.size:
            return 1.0  # The map is then a shift.
        variances, axes = cloud.spectrum[0] / cloud.examples, self._axes
        offsets = np.sqrt(shares)[:, None] * (means * self._volume - cloud.mean)
        within = within.mapped(lambda rows: rows * self._volume[units])
        along = np.diag(within.mapped(lambda rows: rows @ axes[:, units].T).matrix) + ((offsets @ axes.T) ** 2).sum(0)
        outside = max(within.trace + np.vdot(offsets, offsets) - along.sum(), 0)

        def ratio(share: float) -> float:
            padding = share * variances.sum() / cloud.units
            own = (variances / (variances + padding)).sum()
            return float(((along / (variances + padding)).sum() + outside / padding) / own)

        reach = ratio(_PADDING)
        return min(reach, 1 + ratio(1e-6) / 1000) if reach > self._near and self._is_affine else reach

    @cached_property
    def _axes(self) -> np.ndarray:
        """The principal axes, (axes, all units). Every old task is measured along them."""
        return widened(self._cloud.principal_axes().T, self._cloud.alive, np.arange(self._cloud.units))

    @cached_property
    def _is_affine(self) -> bool:
        """Whether a map from one side of the current data does about as well on the other as on its own kind."""
        before, after = self._cloud.coordinates(), Cloud(self._current.after).coordinates()
        exact = 1e-8 * after.var(0).sum()
        if len(before) < 4 * before.shape[1]:  # Half of these would not fix a map.
            return _error(before, after, np.arange(len(before)) % 10 > 0) <= exact
        position = before[:, -1]
        mixed = _error(before, after, np.argsort(np.argsort(position)) % 2 == 0)
        far = max(_error(before, after, side * (position - np.median(position)) > 0) for side in (1, -1))
        return far <= _STRAIGHT * mixed + exact


def _error(before: np.ndarray, after: np.ndarray, fitted: np.ndarray) -> float:
    """The mean squared error on the other examples, of a map that is fitted to these."""
    if not fitted.any() or fitted.all() or not after.size:
        return np.inf if after.size else 0.0
    missed = fit_ridge(Cloud(before[fitted]), after[fitted], 1e-10).logits(before[~fitted]) - after[~fitted]
    return float(np.vdot(missed, missed) / len(missed))


def trust(reach: float, stored: int, exclusive: bool, tuning: Tuning) -> float:
    """The new head's share in the repair; the old head has the rest. `stored` examples show the drift on the spot."""
    alone = 0.0 if reach > tuning.far else max(min(1.0, tuning.near / reach) ** 2, tuning.least_trust)
    shown = float(stored > 0) if exclusive else stored**2 / (stored**2 + tuning.enough_stored**2)
    return alone + (1 - alone) * shown
