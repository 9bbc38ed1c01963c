"""Fitting a day's decoder, and scoring it on blocks of time that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pentimento.common.linear import Probe, Readout, find_varying_columns
from pentimento.common.objectives.base import Objective
from pentimento.recordings.pairs import Trials


@dataclass(frozen=True)
class DecoderTrainer:
    """The settings with which decoders are fitted and scored, and a cache of the cross-validated decoders.

    Attributes:
        scale_channels: Whether each channel is divided by its standard deviation before fitting.
        approximate: Whether an approximate fit may stand in for one that would take minutes.
    """

    objective: Objective
    scale_channels: bool
    seed: int
    approximate: bool = False
    _cache: dict[tuple[object, ...], list[Readout]] = field(default_factory=dict, init=False, repr=False)

    def fit(self, responses: np.ndarray, targets: np.ndarray) -> Probe:
        """Fit the objective's probe, and return it as a readout of the unscaled channels."""
        scales = self.compute_scales(responses)
        fit = self.objective.fit_approximate_probe if self.approximate else self.objective.fit_probe
        probe = fit(responses / scales, targets, seed=self.seed)
        return replace(probe, weight=probe.weight / scales)

    def compute_scales(self, responses: np.ndarray) -> np.ndarray:
        """Compute what each channel is divided by."""
        return compute_channel_std(responses) if self.scale_channels else np.ones(responses.shape[1])

    def fit_per_block(self, trials: Trials) -> list[Readout]:
        """Fit a decoder for each block of time, on the trials of the other blocks."""
        varies = find_varying_columns(trials.responses)
        stimuli = tuple(np.unique(trials.targets)) if self.objective.exclusive else ()
        key = (trials.day, trials.channels[varies].tobytes(), stimuli, trials.n_blocks)
        if key not in self._cache:
            decoders: list[Readout] = []
            for block in range(trials.n_blocks):
                train = trials.blocks != block
                decoders.append(self.fit(trials.responses[np.ix_(train, varies)], trials.targets[train]))
            self._cache[key] = decoders
        return [expand_to_all_channels(decoder, varies) for decoder in self._cache[key]]

    def score_trials(
        self, readout: Readout, responses: np.ndarray, targets: np.ndarray, day_targets: np.ndarray
    ) -> np.ndarray:
        """Score each trial: 1 if it is correct, or for a regression 1 − its squared error over the day's variance.

        The mean over a day is its accuracy or R².
        """
        if self.objective.exclusive:
            return (readout.predict(responses) == targets).astype(float)
        squared_errors = (readout.logits(responses) - targets) ** 2
        return 1 - np.mean(squared_errors / day_targets.var(0), axis=1)

    def score_blocks(
        self, decoders: Sequence[Readout], trials: Trials, *, weighted_as: Trials, responses: np.ndarray | None = None
    ) -> np.ndarray:
        """Score each block's decoder on that block.

        Args:
            decoders: One for each block.
            trials: The test trials.
            weighted_as: The stimuli are weighted by their frequency in these trials. Without that, a day with more of
                the easy stimuli would seem to have gained.
            responses: What to decode in place of the trials' own responses, such as those after an alignment.
        """
        if responses is None:
            responses = trials.responses
        trial_scores = np.empty(len(trials.targets))
        for block, decoder in enumerate(decoders):
            test = trials.blocks == block
            trial_scores[test] = self.score_trials(decoder, responses[test], trials.targets[test], trials.targets)

        sums = _sum_by_stratum_and_block(trials, trial_scores)
        counts = _sum_by_stratum_and_block(trials)
        # A stimulus that is absent from a block gets its mean over all blocks there.
        stratum_means = sums.sum(1, keepdims=True) / counts.sum(1, keepdims=True)
        means = np.where(counts > 0, sums / np.maximum(counts, 1), stratum_means)
        weights = None if self.objective.balanced else _sum_by_stratum_and_block(weighted_as)
        return np.average(means, axis=0, weights=weights)

    def score_chance(self, trials: Trials) -> float:
        """Return the score of the best prediction that ignores the responses."""
        if not self.objective.exclusive:
            return 0.0
        counts = np.bincount(trials.strata)
        return 1 / len(counts) if self.objective.balanced else counts.max() / counts.sum()


def compute_channel_std(responses: np.ndarray) -> np.ndarray:
    """Compute each channel's standard deviation, or 1 if it is constant."""
    return np.where(find_varying_columns(responses), responses.std(0), 1)


def expand_to_all_channels(readout: Readout, used: np.ndarray) -> Readout:
    """Convert a readout of the channels in the mask `used` to one of all channels, with zero weights for the rest."""
    weight = np.zeros((len(readout.weight), len(used)))
    weight[:, used] = readout.weight
    return Readout(weight, readout.bias, readout.classes)


def _sum_by_stratum_and_block(trials: Trials, values: np.ndarray | None = None) -> np.ndarray:
    """Sum `values`, or else count the trials, into an array of shape (n_strata, n_blocks)."""
    n_strata = trials.strata.max() + 1
    flat_indices = trials.strata * trials.n_blocks + trials.blocks
    return np.bincount(flat_indices, values, minlength=n_strata * trials.n_blocks).reshape(n_strata, -1)
