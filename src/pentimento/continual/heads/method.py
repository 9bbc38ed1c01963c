"""The interface of a realignment method, which the baselines in `benchmarks/` also implement."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from pentimento.common.linear import AFFINE, HeadForm, Readout
from pentimento.common.objectives.base import Objective

State = dict[str, np.ndarray]
"""All that a method keeps of one task. The arrays hold numbers or text, never objects."""


@dataclass(frozen=True, eq=False)
class OnsetData:
    """A task that has just been learned, while its training data is still at hand.

    Trackers with different exemplars are given the same object. In `cache`, under itself as the key, a method can keep
    what it has computed from the data alone.
    """

    objective: Objective
    features: np.ndarray
    targets: np.ndarray
    head: Readout
    form: HeadForm = AFFINE
    cache: dict[object, Any] = field(default_factory=dict, init=False, repr=False)


@dataclass(frozen=True, eq=False)
class CurrentData:
    """The data being learned: its features (examples, units) before and after the phase, and any class labels.

    `cache` is as in `OnsetData`.
    """

    before: np.ndarray
    after: np.ndarray
    classes: np.ndarray | None = None
    cache: dict[object, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def from_task(
        cls, objective: Objective, before: np.ndarray, after: np.ndarray, targets: np.ndarray
    ) -> "CurrentData":
        """Wrap a task's data. Its targets are kept only if they are classes."""
        return cls(before, after, targets if objective.exclusive else None)

    @property
    def groups(self) -> np.ndarray:
        """The classes, numbered from 0; all 0 if there are none."""
        if self.classes is None:
            return np.zeros(len(self.before), int)
        return np.unique(self.classes, return_inverse=True)[1]

    def select(self, rows: np.ndarray) -> "CurrentData":
        """Keep the examples in a mask."""
        return CurrentData(self.before[rows], self.after[rows], None if self.classes is None else self.classes[rows])


@dataclass(frozen=True)
class RepairedHead(Readout):
    """A head with its method's `trust` in it. Below 1 it is partly the old head, and at 0 wholly."""

    trust: float = 1.0


class FeaturePair(NamedTuple):
    """Some examples' features before and after the phase."""

    before: np.ndarray
    after: np.ndarray


class Exemplars(NamedTuple):
    """One task's stored examples: their present features, and their targets."""

    features: np.ndarray
    targets: np.ndarray


def stack_feature_pairs(current: CurrentData, exemplar_pairs: Sequence[FeaturePair]) -> FeaturePair:
    """Stack all examples that show a phase's drift: the current ones, and then the exemplars."""
    before = [current.before] + [pair.before for pair in exemplar_pairs]
    after = [current.after] + [pair.after for pair in exemplar_pairs]
    return FeaturePair(np.concatenate(before), np.concatenate(after))


class RealignmentMethod(Protocol):
    """A way to keep old heads aligned with the features. It holds only its settings, and changes only caches."""

    def learn(self, onset: OnsetData, rows: np.ndarray) -> State:
        """Return what to keep of a task. `rows` are the indices of the examples that become exemplars."""

    def advance(self, states: Sequence[State], current: CurrentData, moved: Sequence[FeaturePair]) -> list[State]:
        """Return all old tasks' states after one more phase. `moved` has an entry for each task with exemplars."""

    def readout(self, objective: Objective, state: State, exemplars: Exemplars | None) -> Readout:
        """Build a head for the present features, with at least a row for each of the task's labels."""

    def shared_readout(
        self, objective: Objective, states: Sequence[State], labels: Sequence[np.ndarray], exemplars: Exemplars | None
    ) -> Readout:
        """Build one head over all tasks' classes, with its rows sorted.

        `labels` has, for each task, what its sorted classes are called in that head; equal labels are one class.
        `exemplars` has all tasks' exemplars, under those labels.
        """
