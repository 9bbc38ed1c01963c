"""The day-by-day matrix: each day's decoder on every day."""

from collections.abc import Callable
from itertools import product

import numpy as np

from pentimento.recordings.layout import Layout
from pentimento.recordings.pairs import UnpairedError, pair_days
from pentimento.recordings.recording import Day
from pentimento.recordings.training import DecoderTrainer

# A matrix that takes more fits than this for one animal must be asked for.
_MAX_EXTRA_FITS = 500


def compute_transfer_matrix(
    days: list[Day], layout: Layout, max_blocks: int, trainer: DecoderTrainer, advance: Callable[[], None]
) -> np.ndarray:
    """Compute scores by (day trained on, day tested on), as `continual` would be with the first as the reference."""
    scores = np.full((len(days), len(days)), np.nan)
    for row, train_day in enumerate(days):
        for column, test_day in enumerate(days):
            try:
                train, test = pair_days(train_day, test_day, layout, max_blocks)
            except UnpairedError:
                continue
            scores[row, column] = trainer.score_blocks(trainer.fit_per_block(train), test, weighted_as=test).mean()
        advance()
    return scores


def takes_too_many_fits(days: list[Day], layout: Layout, max_blocks: int) -> bool:
    """Tell whether the matrix takes over `_MAX_EXTRA_FITS` fits beyond each day's own.

    A day needs a new decoder for each set of channels and stimuli that it shares with another.
    """
    stimuli = {day: frozenset(day.targets if layout.objective.exclusive else ()) for day in days}
    decoders = set()
    for train_day, test_day in product(days, repeat=2):
        # Silent channels are kept, so the test day does not change which channels a decoder reads.
        channels = None if layout.undetected == "silent" else (train_day.detected & test_day.detected).tobytes()
        decoders.add((train_day, stimuli[train_day] & stimuli[test_day], channels))
    return (len(decoders) - len(days)) * max_blocks > _MAX_EXTRA_FITS
