"""The comparison of a new decoder with the old one, on trials whose labels the new one has not seen."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pentimento.recordings.recalibration.folds import Folds
from pentimento.recordings.recalibration.problem import Decoder, Problem
from pentimento.recordings.training import DecoderTrainer

# A gain is significant beyond this many standard errors.
_STANDARD_ERRORS = 2
# With fewer trials than this, a gain that is not significant says nothing, and the user is told to label more.
_FEW_TRIALS = 10
# The user is also told so if the trials cannot rule out a gain of this size.
_LARGE_GAIN = 0.1
# The folds in which the calibration's own trials are cross-validated.
_CALIBRATION_FOLDS = 5


class Comparison(NamedTuple):
    """Whether the new decoder `is_better` on `n_trials`; and if not, whether they are `too_few` to tell."""

    n_trials: int
    is_better: bool
    too_few: bool


def check_decoder(
    folds: Folds, old: Decoder, new: Decoder, recalibrate: Callable[[Problem], Decoder], trainer: DecoderTrainer
) -> Comparison:
    """Test whether `new` beats `old` by more than chance. For accuracy this is McNemar's test.

    The scored trials are used. If they are fewer than the calibration's, those are cross-validated and used too.
    """
    checked = folds.scored.copy()
    scores = np.zeros(len(folds.targets))
    scores[checked] = _score_trials(new, folds, checked, trainer)
    if checked.sum() < (~checked).sum():
        for hidden in _split_calibration_trials(folds):
            decoder = recalibrate(folds.problem_without(hidden))
            scores[hidden] = _score_trials(decoder, folds, hidden, trainer)
            checked |= hidden
    n_trials = int(checked.sum())
    if not n_trials:
        return Comparison(0, is_better=False, too_few=True)

    targets = folds.targets[checked]
    gains = scores[checked] - _score_trials(old, folds, checked, trainer)
    if trainer.objective.balanced:
        _, stimuli, counts = np.unique(targets, return_inverse=True, return_counts=True)
        gains *= counts.mean() / counts[stimuli]
    margin = _STANDARD_ERRORS * np.linalg.norm(gains)
    significant = gains.sum() > margin
    # Of a stimulus that no trial here has, the new decoder might lose every trial. The gain must outweigh that.
    unseen = np.mean(~np.isin(folds.reference.targets, targets)) if trainer.objective.exclusive else 0
    outweighs = (1 - unseen) * gains.mean() > unseen
    if significant:
        return Comparison(n_trials, is_better=bool(outweighs), too_few=not outweighs)
    may_be_large = (gains.sum() + margin) / n_trials > _LARGE_GAIN
    # Cross-validation hides a stimulus's only label from the new decoder, so by itself it rules out no gain.
    too_few = n_trials < _FEW_TRIALS or may_be_large or not folds.scored.any()
    return Comparison(n_trials, is_better=False, too_few=bool(too_few))


def _score_trials(decoder: Decoder, folds: Folds, rows: np.ndarray, trainer: DecoderTrainer) -> np.ndarray:
    features = decoder.transform(folds.responses[rows])
    return trainer.score_trials(decoder.readout, features, folds.targets[rows], folds.reference.targets)


def _split_calibration_trials(folds: Folds) -> list[np.ndarray]:
    """Deal the calibration's trials into masks, so that those with like targets fall into different ones."""
    rows = np.flatnonzero(~folds.scored)
    if len(rows) < 2:
        return []
    first_target = folds.targets[rows].reshape(len(rows), -1)[:, 0]
    rows = rows[np.argsort(first_target, kind="stable")]
    n_folds = min(_CALIBRATION_FOLDS, len(rows))
    return [np.isin(np.arange(len(folds.targets)), rows[fold::n_folds]) for fold in range(n_folds)]
