"""What a repair method is given, and what it must do. Ours and its rivals share this interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from pentimento.common.linear import AFFINE, Form, Readout
from pentimento.common.objectives.base import Objective

State = dict[str, np.ndarray]
"""All that a method keeps of one task. The arrays hold numbers or text, never objects."""


class Onset(NamedTuple):
    """A task that has just been learned, while its training data is still at hand."""

    objective: Objective
    features: np.ndarray
    targets: np.ndarray
    head: Readout
    form: Form = AFFINE


class Current(NamedTuple):
    """The data being learned: its features (examples, units) before and after the phase, and any class labels."""

    before: np.ndarray
    after: np.ndarray
    classes: np.ndarray | None = None

    @classmethod
    def of(cls, objective: Objective, before: np.ndarray, after: np.ndarray, targets: np.ndarray) -> "Current":
        """A task's data, whose targets count only if they are classes."""
        return cls(before, after, targets if objective.exclusive else None)

    @property
    def groups(self) -> np.ndarray:
        """The classes, numbered from 0; all 0 if there are none."""
        if self.classes is None:
            return np.zeros(len(self.before), int)
        return np.unique(self.classes, return_inverse=True)[1]

    def only(self, rows: np.ndarray) -> "Current":
        """The examples in a mask."""
        return Current(self.before[rows], self.after[rows], None if self.classes is None else self.classes[rows])


@dataclass(frozen=True)
class Repaired(Readout):
    """A head from a method that judges itself. Below a `trust` of 1 it is partly the old head, and at 0 wholly."""

    trust: float = 1.0


class Moved(NamedTuple):
    """Some examples' features before and after the phase."""

    before: np.ndarray
    after: np.ndarray


class Stored(NamedTuple):
    """One task's stored examples: their features now, and their targets."""

    features: np.ndarray
    targets: np.ndarray


def pooled(current: Current, moved: Sequence[Moved]) -> Moved:
    """All the examples that show a phase's drift: the current ones, and then the stored."""
    everything: list[Current | Moved] = [current, *moved]
    before, after = [each.before for each in everything], [each.after for each in everything]
    return Moved(np.concatenate(before), np.concatenate(after))


class Method(Protocol):
    """A way to keep old readouts right. It holds only its settings, and changes none of its arguments."""

    def learn(self, onset: Onset, rows: np.ndarray) -> State:
        """What to keep of a task. `rows` are the examples that will be stored."""

    def advance(self, states: Sequence[State], current: Current, moved: Sequence[Moved]) -> list[State]:
        """All old tasks' states after one more phase. `moved` has an entry for each task with stored examples."""

    def readout(self, objective: Objective, state: State, stored: Stored | None) -> Readout:
        """A head for the features as they are now, with a row for each of the task's labels at least."""

    def shared_readout(
        self, objective: Objective, states: Sequence[State], labels: Sequence[np.ndarray], stored: Stored | None
    ) -> Readout:
        """One head over all tasks' classes, with its rows sorted.

        `labels` has, for each task, what its sorted classes are called in that head; equal labels are one class.
        `stored` has all tasks' stored examples, under those labels.
        """
