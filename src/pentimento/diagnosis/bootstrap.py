"""Scores on resamples of a task's test examples."""

from collections.abc import Mapping

import numpy as np

from pentimento.diagnosis.measure import Cell
from pentimento.objectives.base import Objective

_BLOCK = 2**20  # How many weights are held at a time.


def resampled_scores(
    objective: Objective, tallies: Mapping[Cell, np.ndarray], count: int, rng: np.random.Generator
) -> dict[Cell, np.ndarray]:
    """Each cell's score on `count` resamples. All cells share each resample, so their differences are paired."""
    examples = len(next(iter(tallies.values())))
    step = max(_BLOCK // examples, 16)
    blocks = []
    for start in range(0, count, step):
        weights = _weights(min(step, count - start), examples, rng)
        sums = (np.tensordot(weights, each.astype(np.float32, copy=False), 1) for each in tallies.values())
        blocks.append([objective.summarise(each.astype(float) / examples) for each in sums])
    scores = np.concatenate(blocks, axis=1)  # (cells, resamples)
    # A resample whose targets are all alike has no score, so the others stand in for it.
    defined = np.flatnonzero(~np.isnan(scores).any(0))
    return dict(zip(tallies, scores[:, np.resize(defined, count)], strict=True))


def _weights(count: int, examples: int, rng: np.random.Generator) -> np.ndarray:
    """How often each example is drawn: (count, examples)."""
    drawn = (rng.integers(examples, size=examples) for _ in range(count))
    return np.array([np.bincount(rows, minlength=examples) for rows in drawn], np.float32)
