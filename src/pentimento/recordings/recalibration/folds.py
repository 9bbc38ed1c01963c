"""Which of a later day's trials calibrate, and which are scored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pentimento.recordings.layout import Layout
from pentimento.recordings.pairs import (
    MIN_REGRESSION_TRIALS,
    MIN_TRIALS_PER_STIMULUS,
    Trials,
    UnpairedError,
    assign_blocks,
    check_regression,
    find_shared_channels,
    rank_within_strata,
    select_trials,
)
from pentimento.recordings.recalibration.problem import Decoder, Problem
from pentimento.recordings.recording import Day
from pentimento.recordings.training import DecoderTrainer

# The block of the trials that give their labels to recalibration, and so are never scored.
CALIBRATION = -1


@dataclass(frozen=True)
class Folds:
    """The reference day's trials, and a later day's split into calibration and blocks to score."""

    reference: Trials
    responses: np.ndarray  # Of the later day's labelled trials.
    targets: np.ndarray
    blocks: np.ndarray  # Each of those trials' block of time, or `CALIBRATION`.
    unlabelled: np.ndarray  # The responses of its other trials.

    @property
    def scored(self) -> np.ndarray:
        """A mask of the labelled trials that are scored."""
        return self.blocks != CALIBRATION

    def problem(self, test_block: int | None = None) -> Problem:
        """Return all that recalibration may know: the calibration's labels, and the responses outside one block."""
        return self.problem_without(self.blocks == test_block)

    def problem_without(self, hidden: np.ndarray) -> Problem:
        """Return the problem without the labelled trials in the mask `hidden`."""
        calibration = ~self.scored & ~hidden
        later = np.vstack([self.responses[calibration], self.responses[self.scored & ~hidden], self.unlabelled])
        return Problem(self.reference.responses, self.reference.targets, later, self.targets[calibration])

    def score(self, get_decoder: Callable[[int], Decoder], trainer: DecoderTrainer) -> float:
        """Score all but the calibration's trials, each by the decoder that `get_decoder` returns for its block."""
        targets = self.targets[self.scored]
        if not len(targets):
            return np.nan
        trial_scores = np.empty(len(self.targets))
        for block in np.unique(self.blocks[self.scored]):
            decoder = get_decoder(block)
            test = self.blocks == block
            features = decoder.transform(self.responses[test])
            trial_scores[test] = trainer.score_trials(decoder.readout, features, self.targets[test], targets)
        trial_scores = trial_scores[self.scored]
        if trainer.objective.balanced:
            return float(np.mean([trial_scores[targets == stimulus].mean() for stimulus in np.unique(targets)]))
        return float(trial_scores.mean())


def make_folds(reference: Day, later: Day, layout: Layout, exemplars: int, max_blocks: int) -> Folds:
    """Split a later day. The first `exemplars` trials of each stimulus, or quintile, calibrate.

    Raises `UnpairedError`.
    """
    channels = find_shared_channels(reference, later, layout)
    is_regression = not layout.objective.exclusive
    if is_regression:
        check_regression(reference.targets)
        stimuli = None
        rows = np.ones(len(later.targets), bool)
    else:
        stimuli = _select_stimuli(reference, later)
        rows = np.isin(later.targets, stimuli)
    reference_trials = select_trials(reference, channels, stimuli, n_blocks=1)
    responses = later.responses[np.ix_(rows, channels)]
    targets = later.targets[rows]
    unlabelled = later.unlabelled[:, channels]

    groups = layout.objective.groups(targets).numbers if len(targets) else np.zeros(0, int)
    scored = rank_within_strata(groups) >= exemplars
    blocks = np.full(len(targets), CALIBRATION)
    if is_regression and not _can_measure_r2(targets[scored]):
        unlabelled = np.vstack([responses[scored], unlabelled])
        return Folds(reference_trials, responses[~scored], targets[~scored], blocks[~scored], unlabelled)
    if scored.any():
        strata = np.zeros_like(groups[scored]) if is_regression else groups[scored]
        _, stratum_sizes = np.unique(strata, return_counts=True)
        blocks[scored] = assign_blocks(strata, min(max_blocks, int(np.median(stratum_sizes))))
    return Folds(reference_trials, responses, targets, blocks, unlabelled)


def _select_stimuli(reference: Day, later: Day) -> np.ndarray:
    """Return the stimuli with enough trials on the reference day. New trials may have those that `later` lacks."""
    stimuli, counts = np.unique(reference.targets, return_counts=True)
    stimuli = stimuli[counts >= MIN_TRIALS_PER_STIMULUS]
    possible = stimuli if len(later.unlabelled) else np.intersect1d(stimuli, later.targets)
    if len(possible) < 2:
        raise UnpairedError(
            f"two stimuli must occur on both days, with at least {MIN_TRIALS_PER_STIMULUS} trials on the reference day"
        )
    return stimuli


def _can_measure_r2(targets: np.ndarray) -> bool:
    return len(targets) >= MIN_REGRESSION_TRIALS and bool(np.ptp(targets, axis=0).all())
