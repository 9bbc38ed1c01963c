"""Fitting a day's decoder, and scoring it on blocks of time that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from pentimento.common.linear import Probe, Readout, varying
from pentimento.common.objectives.base import Objective
from pentimento.recordings.pairs import Trials


@dataclass(frozen=True)
class Decoding:
    """How decoders are fitted and scored. It remembers those that it has fitted to whole days."""

    objective: Objective
    scale_channels: bool
    seed: int
    quick: bool = False
    _fitted: dict[tuple[object, ...], list[Readout]] = field(default_factory=dict, init=False, repr=False)

    def fit(self, responses: np.ndarray, targets: np.ndarray) -> Probe:
        """The objective's probe, as a readout of the channels in their own units."""
        units = self.units(responses)
        fit = self.objective.quick_probe if self.quick else self.objective.fit_probe
        probe = fit(responses / units, targets, seed=self.seed)
        return replace(probe, weight=probe.weight / units)

    def units(self, responses: np.ndarray) -> np.ndarray:
        """What each channel is divided by."""
        return spread(responses) if self.scale_channels else np.ones(responses.shape[1])

    def decoders(self, trials: Trials) -> list[Readout]:
        """For each block, one that is fitted on the others."""
        key, lively = self.key(trials), varying(trials.responses)
        if key not in self._fitted:
            rows = (trials.blocks != block for block in range(trials.count))
            self._fitted[key] = [self.fit(trials.responses[np.ix_(r, lively)], trials.targets[r]) for r in rows]
        return [widened(each, lively) for each in self._fitted[key]]

    def key(self, trials: Trials) -> tuple[object, ...]:
        """Sides with the same key have the same decoders."""
        stimuli = tuple(np.unique(trials.targets)) if self.objective.exclusive else ()
        return trials.day, trials.channels[varying(trials.responses)].tobytes(), stimuli, trials.count

    def merits(self, readout: Readout, responses: np.ndarray, targets: np.ndarray, day: np.ndarray) -> np.ndarray:
        """Each trial's score: whether it is right, or 1 − its squared error over the variance of the `day`'s targets.

        Their mean over a day is its accuracy or R².
        """
        if self.objective.exclusive:
            return (readout.predict(responses) == targets).astype(float)
        return 1 - np.mean((readout.logits(responses) - targets) ** 2 / day.var(0), axis=1)

    def scores(
        self, decoders: Sequence[Readout], trials: Trials, like: Trials, responses: np.ndarray | None = None
    ) -> np.ndarray:
        """Each block's decoder on that block, with the stimuli as frequent as they are in `like`.

        Without that, a day with more of the easy stimuli would seem to have gained. `responses` replace the trials'.
        """
        responses, merits = trials.responses if responses is None else responses, np.empty(len(trials.targets))
        for block, decoder in enumerate(decoders):
            rows = trials.blocks == block
            merits[rows] = self.merits(decoder, responses[rows], trials.targets[rows], trials.targets)
        sums, counts, mix = _by_cell(trials, merits), _by_cell(trials), _by_cell(like)
        overall = sums.sum(1, keepdims=True) / counts.sum(1, keepdims=True)
        means = np.where(counts > 0, sums / np.maximum(counts, 1), overall)
        return np.average(means, axis=0, weights=None if self.objective.balanced else mix)

    def chance(self, trials: Trials) -> float:
        """The score of the best answer that ignores the responses."""
        if not self.objective.exclusive:
            return 0.0
        counts = np.bincount(trials.strata)
        return 1 / len(counts) if self.objective.balanced else counts.max() / counts.sum()


def spread(responses: np.ndarray) -> np.ndarray:
    """Each channel's standard deviation, or 1 if it is constant."""
    return np.where(varying(responses), responses.std(0), 1)


def widened(readout: Readout, used: np.ndarray) -> Readout:
    """A readout of the channels in the mask `used`, as one of all channels."""
    weight = np.zeros((len(readout.weight), len(used)))
    weight[:, used] = readout.weight
    return Readout(weight, readout.bias, readout.classes)


def _by_cell(trials: Trials, values: np.ndarray | None = None) -> np.ndarray:
    """(strata, blocks): the sum of `values`, or the number of trials."""
    strata = trials.strata.max() + 1
    return np.bincount(trials.strata * trials.count + trials.blocks, values, strata * trials.count).reshape(strata, -1)
