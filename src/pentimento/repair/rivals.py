"""Other people's repairs of classifiers, written from their papers, for ours to be measured against."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from pentimento.linear.gaussian import class_means, padded
from pentimento.linear.readout import Readout
from pentimento.objectives import CLASSIFICATION
from pentimento.objectives.base import Objective
from pentimento.repair.method import Current, Moved, Onset, State, Stored, pooled

Compensation = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Takes class means, and other examples' features before and after a phase. Gives the means after it."""


def sdc(means: np.ndarray, before: np.ndarray, after: np.ndarray, width: float) -> np.ndarray:
    """Semantic drift compensation (Yu et al. 2020): the kernel-weighted drift of nearby examples."""
    distances = cdist(_unit(means), _unit(before), "sqeuclidean")
    weights = np.exp((distances.min(1, keepdims=True) - distances) / (2 * width**2))
    return means + weights @ (after - before) / weights.sum(1, keepdims=True)


def ldc(means: np.ndarray, before: np.ndarray, after: np.ndarray, ridge: float) -> np.ndarray:
    """Learnable drift compensation (Gomez-Villa et al. 2024): a linear map from old to new features."""
    gram = padded((before.T @ before).astype(float), ridge)
    return means + means @ np.linalg.solve(gram, before.T @ (after - before))


@dataclass(frozen=True)
class NearestMean:
    """The class whose mean is nearest, by distance or by `cosine`.

    With a `compensation`, the means from onset are moved by it, and stored examples join the data that it sees.
    Without, they are the stored examples' means, or else stay where they were.
    """

    compensation: Compensation | None = None
    cosine: bool = False

    def learn(self, onset: Onset, rows: np.ndarray) -> State:
        return {"means": class_means(onset.features, onset.targets), "classes": np.unique(onset.targets)}

    def advance(self, states: Sequence[State], current: Current, moved: Sequence[Moved]) -> list[State]:
        if self.compensation is None:
            return list(states)
        before, after = pooled(current, moved)
        means = self.compensation(np.concatenate([state["means"] for state in states]), before, after)
        parts = np.split(means, np.cumsum([len(state["means"]) for state in states])[:-1])
        return [state | {"means": part} for state, part in zip(states, parts, strict=True)]

    def readout(self, objective: Objective, state: State, stored: Stored | None) -> Readout:
        means = class_means(*stored) if stored and self.compensation is None else state["means"]
        if self.cosine:
            return Readout(_unit(means), np.zeros(len(means)), state["classes"])
        return Readout(means, -(means**2).sum(1) / 2, state["classes"])


@dataclass(frozen=True)
class StoredProbe:
    """A probe of a fixed `strength` on the stored examples alone; without any, the old head."""

    strength: float

    def learn(self, onset: Onset, rows: np.ndarray) -> State:
        return {"weight": onset.head.weight, "bias": onset.head.bias, "classes": onset.head.classes}

    def advance(self, states: Sequence[State], current: Current, moved: Sequence[Moved]) -> list[State]:
        return list(states)

    def readout(self, objective: Objective, state: State, stored: Stored | None) -> Readout:
        return CLASSIFICATION.fit_probe(*stored, strength=self.strength) if stored else Readout(**state)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
