"""The day-by-day matrix: each day's decoder on every day."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import product

import numpy as np

from pentimento.recordings.decode import Decoding
from pentimento.recordings.layout import Layout
from pentimento.recordings.pairs import Trials, UnpairedError, pair
from pentimento.recordings.trials import Day

MOST_FITS = 500
"""A matrix that takes more of one animal must be asked for."""


def transfer(
    days: list[Day], layout: Layout, blocks: int, decoding: Decoding, advance: Callable[[], None]
) -> np.ndarray:
    """(day trained on, day tested on), as `continual` would be with the first as the reference."""
    scores = np.full((len(days), len(days)), np.nan)
    for row, trained in enumerate(days):
        for column, first, second in _pairs(trained, days, layout, blocks):
            scores[row, column] = decoding.scores(decoding.decoders(first), second, like=second).mean()
        advance()
    return scores


def too_many_fits(days: list[Day], layout: Layout, blocks: int) -> bool:
    """Tell whether the matrix takes over `MOST_FITS` fits beyond each day's own.

    A day needs a new decoder for each set of channels and stimuli that it shares with another.
    """
    stimuli = [frozenset(day.targets) if layout.objective.exclusive else frozenset() for day in days]
    kinds = {
        (first, stimuli[first] & stimuli[second], (days[first].detected & days[second].detected).tobytes())
        for first, second in product(range(len(days)), repeat=2)
    }
    count = len({kind[:2] for kind in kinds} if layout.undetected == "silent" else kinds)
    return (count - len(days)) * blocks > MOST_FITS


def _pairs(trained: Day, days: list[Day], layout: Layout, blocks: int) -> Iterator[tuple[int, Trials, Trials]]:
    for column, tested in enumerate(days):
        with suppress(UnpairedError):
            yield column, *pair(trained, tested, layout, blocks)
