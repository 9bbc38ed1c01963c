"""Whether to divide each channel by its standard deviation. Without that, the largest ones dominate."""

from dataclasses import replace

import numpy as np

from pentimento.common import Notice, notice
from pentimento.common.linear import find_varying_columns
from pentimento.recordings.layout import Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.pairs import Trials, UnpairedError, pair_days
from pentimento.recordings.recording import Day
from pentimento.recordings.training import DecoderTrainer

# Scaling is tried only if the channels' standard deviations differ by this factor.
_MIN_STD_RATIO = 10
# It is used if it raises the reference day's score by more than this.
_MIN_GAIN = 0.05
# If it is not used, the user is told when it would move a score by this much.
_MIN_CHANGE_TO_REPORT = 0.02


def select_scaling(trainer: DecoderTrainer, reference: Day, layout: Layout, max_blocks: int) -> DecoderTrainer:
    """Turn scaling on if it clearly raises the reference day's own cross-validated score. No other day has a say."""
    try:
        trials, _ = pair_days(reference, reference, layout, max_blocks)
    except UnpairedError:
        return trainer
    if _compute_std_ratio(trials) < _MIN_STD_RATIO:
        return trainer
    scaled_trainer = replace(trainer, scale_channels=True)
    gain = _score(scaled_trainer, trials, trials, trials) - _score(trainer, trials, trials, trials)
    return scaled_trainer if gain > _MIN_GAIN else trainer


def check_scaling(reference: Trials, other: Trials, trainer: DecoderTrainer) -> list[Notice]:
    """Try scaling channels whose standard deviations are unequal, and return a notice if the scores move."""
    ratio = _compute_std_ratio(reference)
    if trainer.scale_channels or ratio < _MIN_STD_RATIO:
        return []
    scaled_trainer = replace(trainer, scale_channels=True)
    unscaled = [_score(trainer, reference, test, other) for test in (reference, other)]
    scaled = [_score(scaled_trainer, reference, test, other) for test in (reference, other)]
    if np.abs(np.subtract(unscaled, scaled)).max() < _MIN_CHANGE_TO_REPORT:
        return []
    terms = trainer.objective.terms
    scores = {
        "plain": [terms.format_score(score) for score in unscaled],
        "scaled": [terms.format_score(score) for score in scaled],
    }
    return [notice(Code.SCALING_MATTERS, [], ratio=ratio, day=other.day.name, **scores)]


def _compute_std_ratio(trials: Trials) -> float:
    """Divide the 90th percentile of the channels' standard deviations by the 10th."""
    stds = trials.responses.std(0)[find_varying_columns(trials.responses)]
    if not stds.size:
        return 1.0
    low, high = np.quantile(stds, [0.1, 0.9], method="nearest")
    return float(high / low)


def _score(trainer: DecoderTrainer, train: Trials, test: Trials, weighted_as: Trials) -> float:
    return float(trainer.score_blocks(trainer.fit_per_block(train), test, weighted_as=weighted_as).mean())
