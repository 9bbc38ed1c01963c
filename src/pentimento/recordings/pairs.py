"""Two days with the channels and stimuli that both have, cut into blocks of time. No other day has a say."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pentimento.common.linear import varying
from pentimento.recordings.layout import Layout
from pentimento.recordings.trials import Day

FEWEST_TRIALS = 2
"""Of a stimulus on each day: one to fit on, and one to test."""
FEWEST_SAMPLES = 10
"""Of a regression on each day."""


class UnpairedError(ValueError):
    """Why two days cannot be compared, in words that follow a colon."""


@dataclass(frozen=True, eq=False)
class Trials:
    """One day's side of a pair. `strata` numbers each trial's stimulus, and is all 0 in a regression."""

    day: Day
    channels: np.ndarray  # Their places in the recording.
    responses: np.ndarray
    targets: np.ndarray
    strata: np.ndarray
    blocks: np.ndarray

    @property
    def count(self) -> int:
        """Of blocks."""
        return int(self.blocks.max()) + 1


def pair(first: Day, second: Day, layout: Layout, blocks: int) -> tuple[Trials, Trials]:
    """Both days' trials, in at most so many `blocks`. Raises `UnpairedError`."""
    channels = shared_channels(first, second, layout)
    if layout.objective.exclusive:
        stimuli, counts = _shared_stimuli(first.targets, second.targets)
        blocks = min(blocks, int(np.median(counts)))
    else:
        stimuli = None
        for day in (first, second):
            check_regression(day.targets)
        blocks = min(blocks, len(first.targets) // 2, len(second.targets) // 2)
    return side(first, channels, stimuli, blocks), side(second, channels, stimuli, blocks)


def shared_channels(first: Day, second: Day, layout: Layout) -> np.ndarray:
    """Those that both days detected, or that either did if the others were silent. Each must vary on one of them."""
    shared = first.detected | second.detected if layout.undetected == "silent" else first.detected & second.detected
    lively = [varying(np.vstack([day.responses, day.unlabelled])) for day in (first, second)]
    if not (shared & lively[0]).any():
        raise UnpairedError("no channel that varies was recorded on both")
    return np.flatnonzero(shared & (lively[0] | lively[1]))


def check_regression(targets: np.ndarray) -> None:
    """Raise `UnpairedError` unless R² can be measured on these."""
    if len(targets) < FEWEST_SAMPLES or not varying(targets).all():
        raise UnpairedError(f"each day needs {FEWEST_SAMPLES} trials or more, and targets that vary")


def side(day: Day, channels: np.ndarray, stimuli: np.ndarray | None, blocks: int) -> Trials:
    """A day's trials of these sorted `stimuli`. Each stimulus's trials are cut into consecutive blocks."""
    rows = np.ones(len(day.targets), bool) if stimuli is None else np.isin(day.targets, stimuli)
    strata = np.zeros(rows.sum(), int) if stimuli is None else stimuli.searchsorted(day.targets[rows])
    return Trials(day, channels, day.responses[np.ix_(rows, channels)], day.targets[rows], strata, cut(strata, blocks))


def cut(strata: np.ndarray, blocks: int) -> np.ndarray:
    """The block of each trial. A stimulus with fewer trials than blocks is absent from some."""
    return turns(strata) * blocks // np.bincount(strata)[strata]


def turns(strata: np.ndarray) -> np.ndarray:
    """How many trials of its own stratum come before each."""
    return pd.Series(strata).groupby(strata).cumcount().to_numpy()


def _shared_stimuli(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sorted, with the fewer of their two counts."""
    counts = pd.concat([pd.Series(day).value_counts() for day in (first, second)], axis=1).fillna(0).min(axis=1)
    counts = counts[counts >= FEWEST_TRIALS]
    if len(counts) < 2:
        raise UnpairedError(f"two stimuli must have at least {FEWEST_TRIALS} trials on both days")
    return np.sort(counts.index.to_numpy(str)), counts.to_numpy()
