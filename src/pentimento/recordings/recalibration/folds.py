"""Which of a later day's trials calibrate, and which are scored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pentimento.recordings import pairs
from pentimento.recordings.decode import Decoding
from pentimento.recordings.layout import Layout
from pentimento.recordings.pairs import Trials, UnpairedError, check_regression, cut, shared_channels, side, turns
from pentimento.recordings.recalibration.problem import Decoder, Problem
from pentimento.recordings.trials import Day

CALIBRATION = -1


@dataclass(frozen=True)
class Folds:
    """A later day against the reference. `blocks` has each labelled trial's block of time, or `CALIBRATION`."""

    reference: Trials
    responses: np.ndarray
    targets: np.ndarray
    blocks: np.ndarray
    unlabelled: np.ndarray

    @property
    def scored(self) -> np.ndarray:
        """A mask of the labelled trials."""
        return self.blocks != CALIBRATION

    def problem(self, hidden: int | None = None) -> Problem:
        """Return all that recalibration may know: the calibration's labels, and the responses outside one block."""
        return self.problem_without(self.blocks == hidden)

    def problem_without(self, hidden: np.ndarray) -> Problem:
        """Return the problem without the labelled trials in the mask `hidden`."""
        given = ~self.scored & ~hidden
        later = np.vstack([self.responses[given], self.responses[self.scored & ~hidden], self.unlabelled])
        return Problem(self.reference.responses, self.reference.targets, later, self.targets[given])

    def score(self, decoder_without: Callable[[int], Decoder], decoding: Decoding) -> float:
        """The score on all but the calibration's trials, each by the decoder that was made without its block."""
        targets = self.targets[self.scored]
        if not len(targets):
            return np.nan
        merits = np.empty(len(self.targets))
        for block in np.unique(self.blocks[self.scored]):
            decoder, rows = decoder_without(block), self.blocks == block
            features = decoder.features(self.responses[rows])
            merits[rows] = decoding.merits(decoder.readout, features, self.targets[rows], targets)
        if decoding.objective.balanced:
            return float(np.mean([merits[self.scored][targets == each].mean() for each in np.unique(targets)]))
        return float(merits[self.scored].mean())


def folds_of(reference: Day, later: Day, layout: Layout, exemplars: int, blocks: int) -> Folds:
    """The first `exemplars` trials of each stimulus, or quintile, calibrate. Raises `UnpairedError`."""
    channels, rows, stimuli = shared_channels(reference, later, layout), np.ones(len(later.targets), bool), None
    if layout.objective.exclusive:
        stimuli, counts = np.unique(reference.targets, return_counts=True)
        stimuli = stimuli[counts >= pairs.FEWEST_TRIALS]  # New trials may have those that this day lacks.
        possible = stimuli if len(later.unlabelled) else np.intersect1d(stimuli, later.targets)
        if len(possible) < 2:
            raise UnpairedError(f"two stimuli must be on both days, with {pairs.FEWEST_TRIALS} trials on the reference")
        rows = np.isin(later.targets, stimuli)
    else:
        check_regression(reference.targets)
    targets = later.targets[rows]
    groups = layout.objective.groups(targets).numbers if len(targets) else np.zeros(0, int)
    scored, block = turns(groups) >= exemplars, np.full(len(targets), CALIBRATION)
    responses, unlabelled = later.responses[np.ix_(rows, channels)], later.unlabelled[:, channels]
    if stimuli is None and (scored.sum() < pairs.FEWEST_SAMPLES or not np.ptp(targets[scored], axis=0).all()):
        unlabelled = np.vstack([responses[scored], unlabelled])  # They are too few, or too alike, for an R².
        responses, targets, block = responses[~scored], targets[~scored], block[~scored]
    elif scored.any():
        strata = groups[scored] * (stimuli is not None)
        block[scored] = cut(strata, min(blocks, int(np.median(np.unique(strata, return_counts=True)[1]))))
    return Folds(side(reference, channels, stimuli, 1), responses, targets, block, unlabelled)
