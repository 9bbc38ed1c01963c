"""Two days with the channels and stimuli that both have, cut into blocks of time. No other day has a say."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pentimento.common.linear import find_varying_columns
from pentimento.recordings.layout import Layout
from pentimento.recordings.recording import Day

# On each day, a stimulus needs one trial to train on and one to test.
MIN_TRIALS_PER_STIMULUS = 2
# With fewer trials on a day, an R² means little.
MIN_REGRESSION_TRIALS = 10


class UnpairedError(ValueError):
    """Why two days cannot be compared, in words that follow a colon."""


@dataclass(frozen=True, eq=False)
class Trials:
    """The part of one day that is compared with another day."""

    day: Day
    channels: np.ndarray  # Indices into the recording's channels.
    responses: np.ndarray  # (n_trials, n_channels)
    targets: np.ndarray  # (n_trials,) stimuli, or (n_trials, n_outputs) for a regression.
    strata: np.ndarray  # Each trial's stimulus, numbered from 0. All 0 for a regression.
    blocks: np.ndarray  # Each trial's block of time, which is its fold in cross-validation.

    @property
    def n_blocks(self) -> int:
        return int(self.blocks.max()) + 1


def pair_days(first: Day, second: Day, layout: Layout, max_blocks: int) -> tuple[Trials, Trials]:
    """Select the channels and stimuli that both days have, and cut the trials into blocks. Raises `UnpairedError`."""
    channels = find_shared_channels(first, second, layout)
    if layout.objective.exclusive:
        stimuli, counts = _find_shared_stimuli(first.targets, second.targets)
        n_blocks = min(max_blocks, int(np.median(counts)))
    else:
        check_regression(first.targets)
        check_regression(second.targets)
        stimuli = None
        n_blocks = min(max_blocks, len(first.targets) // 2, len(second.targets) // 2)
    return select_trials(first, channels, stimuli, n_blocks), select_trials(second, channels, stimuli, n_blocks)


def find_shared_channels(first: Day, second: Day, layout: Layout) -> np.ndarray:
    """Find the channels that both days detected, or that either did if undetected ones are silent.

    Those that are constant on both days are left out.
    """
    shared = first.detected | second.detected if layout.undetected == "silent" else first.detected & second.detected
    varies_on_first = first.find_varying_channels()
    if not (shared & varies_on_first).any():
        raise UnpairedError("the two days have no channel in common whose response varies")
    return np.flatnonzero(shared & (varies_on_first | second.find_varying_channels()))


def check_regression(targets: np.ndarray) -> None:
    """Raise `UnpairedError` unless R² can be measured on these targets."""
    if len(targets) < MIN_REGRESSION_TRIALS or not find_varying_columns(targets).all():
        raise UnpairedError(f"each day needs {MIN_REGRESSION_TRIALS} trials or more, and targets that vary")


def select_trials(day: Day, channels: np.ndarray, stimuli: np.ndarray | None, n_blocks: int) -> Trials:
    """Select a day's trials of these sorted `stimuli`, or all trials of a regression, and assign them to blocks."""
    if stimuli is None:
        rows = np.ones(len(day.targets), bool)
        strata = np.zeros(len(day.targets), int)
    else:
        rows = np.isin(day.targets, stimuli)
        strata = stimuli.searchsorted(day.targets[rows])
    responses = day.responses[np.ix_(rows, channels)]
    return Trials(day, channels, responses, day.targets[rows], strata, assign_blocks(strata, n_blocks))


def assign_blocks(strata: np.ndarray, n_blocks: int) -> np.ndarray:
    """Cut each stratum's trials into consecutive blocks. One with fewer trials than blocks is absent from some."""
    stratum_sizes = np.bincount(strata)
    return rank_within_strata(strata) * n_blocks // stratum_sizes[strata]


def rank_within_strata(strata: np.ndarray) -> np.ndarray:
    """Count, for each trial, the earlier trials of its own stratum."""
    return pd.Series(strata).groupby(strata).cumcount().to_numpy()


def _find_shared_stimuli(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the stimuli that have enough trials on both days, sorted; and the smaller of their two counts."""
    counts_by_day = pd.concat([pd.Series(first).value_counts(), pd.Series(second).value_counts()], axis=1)
    counts = counts_by_day.fillna(0).min(axis=1)
    counts = counts[counts >= MIN_TRIALS_PER_STIMULUS]
    if len(counts) < 2:
        raise UnpairedError(f"two stimuli must have at least {MIN_TRIALS_PER_STIMULUS} trials on both days")
    return np.sort(counts.index.to_numpy(str)), counts.to_numpy()
