"""The comparison of a new decoder with the old one, on trials whose labels the new one has not seen."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pentimento.recordings.decode import Decoding
from pentimento.recordings.recalibration.folds import Folds
from pentimento.recordings.recalibration.problem import Decoder, Problem

_STANDARD_ERRORS = 2
_FEW_TRIALS = 10
_CALIBRATION_FOLDS = 5


class Check(NamedTuple):
    """Whether the new decoder `is_better` on `n_trials`; and if not, whether they are `too_few` to tell."""

    n_trials: int
    is_better: bool
    too_few: bool


def check_decoder(
    folds: Folds, old: Decoder, new: Decoder, recalibrate: Callable[[Problem], Decoder], decoding: Decoding
) -> Check:
    """Test whether `new` beats `old` by more than chance. For accuracy this is McNemar's test.

    The scored trials are used. If they are fewer than the calibration's, those are cross-validated and used too.
    """
    checked = folds.scored.copy()
    merits = np.zeros(len(folds.targets))
    merits[checked] = _merits(new, folds, checked, decoding)
    if checked.sum() < (~checked).sum():
        for hidden in _calibration_folds(folds):
            decoder = recalibrate(folds.problem_without(hidden))
            merits[hidden] = _merits(decoder, folds, hidden, decoding)
            checked |= hidden
    n_trials = int(checked.sum())
    if not n_trials:
        return Check(0, is_better=False, too_few=True)

    targets = folds.targets[checked]
    gains = merits[checked] - _merits(old, folds, checked, decoding)
    if decoding.objective.balanced:
        _, stimuli, counts = np.unique(targets, return_inverse=True, return_counts=True)
        gains *= counts.mean() / counts[stimuli]
    significant = gains.sum() > _STANDARD_ERRORS * np.linalg.norm(gains)
    # Of a stimulus that no trial here has, the new decoder might lose every trial. The gain must outweigh that.
    unseen = np.mean(~np.isin(folds.reference.targets, targets)) if decoding.objective.exclusive else 0
    outweighs = (1 - unseen) * gains.mean() > unseen
    if significant:
        return Check(n_trials, is_better=bool(outweighs), too_few=not outweighs)
    return Check(n_trials, is_better=False, too_few=n_trials < _FEW_TRIALS)


def _merits(decoder: Decoder, folds: Folds, rows: np.ndarray, decoding: Decoding) -> np.ndarray:
    features = decoder.features(folds.responses[rows])
    return decoding.merits(decoder.readout, features, folds.targets[rows], folds.reference.targets)


def _calibration_folds(folds: Folds) -> list[np.ndarray]:
    """Deal the calibration's trials into masks, so that those with like targets fall into different ones."""
    rows = np.flatnonzero(~folds.scored)
    if len(rows) < 2:
        return []
    first_target = folds.targets[rows].reshape(len(rows), -1)[:, 0]
    rows = rows[np.argsort(first_target, kind="stable")]
    n_folds = min(_CALIBRATION_FOLDS, len(rows))
    return [np.isin(np.arange(len(folds.targets)), rows[fold::n_folds]) for fold in range(n_folds)]
