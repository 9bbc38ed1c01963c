"""What is fitted on one phase's training examples: the probe, and the rigid map back to onset."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pentimento.common.linear import DEAFENING, Cloud, Probe, Readout, loud_directions
from pentimento.common.linear.procrustes import Alignment, align
from pentimento.common.objectives.base import Objective

# Plain Procrustes gives way only if loud directions were there at onset, or are deafening now, or make it far worse
# than a mere shift; and then only to a map that scores clearly better on the training examples.
_LOUD_AT_ONSET, _FAR_WORSE, _CLEARLY = 8.0, 0.15, 0.02


class Realigned(NamedTuple):
    """The old head behind the best rigid map, and the `plain` map with its measures."""

    readout: Readout
    plain: Alignment


@dataclass(frozen=True)
class Examples:
    """A task's training examples in one phase. Nothing is fitted to the spikes among them."""

    objective: Objective
    features: np.ndarray
    targets: np.ndarray
    groups: np.ndarray

    @cached_property
    def calm(self) -> tuple[np.ndarray, Cloud]:
        """A mask of the examples that are not spikes, and those examples."""
        return self.objective.without_spikes(self.features, self.targets, self.groups)

    def probe(self, seed: int, strength: float | None = None) -> Probe:
        """The best linear readout, or the one with a given penalty."""
        rows, cloud = self.calm
        return self.objective.fit_probe(cloud, self.targets[rows], seed=seed, strength=strength)

    def realigned(self, onset: "Examples", head: Readout, scaling: str) -> Realigned:
        """`head`, which reads the same examples at `onset`, made to read these.

        Least squares chases loud directions. Where there are any, a map that ignores them competes, as does a shift.
        """
        rows = self.calm[0] & onset.calm[0]
        source, target = (each._cloud_of(rows) for each in (self, onset))
        plain = align(source, target, scaling=scaling)
        now, then = (loud_directions(cloud, self.groups[rows]) for cloud in (source, target))
        if not (plain.scale and (now.ratio or then.ratio)):
            return Realigned(plain.before(head), plain)
        shifted = replace(plain, scale=1.0, rotation=np.eye(len(plain.rotation)))
        quiet = _quietly(head, source, target, (now.axes, then.axes), scaling)
        readouts = [plain.before(head), quiet, shifted.before(head)]
        merits = [self.objective.merit(each, self.features[rows], self.targets[rows]) for each in readouts]
        gains = np.array(merits) - merits[0]
        misled = then.ratio > _LOUD_AT_ONSET or now.ratio > DEAFENING or gains[-1] > _FAR_WORSE
        best = int(gains.argmax()) if misled and gains.max() > _CLEARLY else 0
        return Realigned(readouts[best], plain)

    def _cloud_of(self, rows: np.ndarray) -> Cloud:
        return self.calm[1] if np.array_equal(rows, self.calm[0]) else Cloud(self.features[rows])


def _quietly(head: Readout, source: Cloud, target: Cloud, loud: tuple[np.ndarray, np.ndarray], scaling: str) -> Readout:
    """`head` behind the rigid map of the quiet directions. The loud ones are turned to where it does not read."""
    quiet, axes = [], []
    for cloud, living in zip((source, target), loud, strict=True):
        features = np.tile(cloud.mean, (cloud.examples, 1))
        features[:, cloud.alive] += cloud.centred - cloud.centred @ living @ living.T
        quiet.append(features)
        axes.append(cloud.in_units(living.T, np.zeros(1))[0])
    readout = align(*quiet, scaling=scaling).before(head)
    heard = readout.weight @ axes[0].T @ axes[0]
    return Readout(readout.weight - heard, readout.bias + heard @ source.mean, head.classes)
