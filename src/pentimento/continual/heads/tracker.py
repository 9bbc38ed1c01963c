"""Following old tasks from phase to phase. Recorded runs and `Realigner` both drive this one tracker."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pentimento.common.checks import whole_number
from pentimento.common.linear import Readout
from pentimento.common.objectives import objective_named
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.carry import Carry
from pentimento.continual.heads.herding import herd
from pentimento.continual.heads.method import Current, Method, Moved, Onset, State, Stored

FOLDS = 2
"""Into how many parts the stored examples are cut, to cross-validate a head on them."""

_FIXED = ("objective", "labels", "rows", "stored_targets")  # The tracker's own arrays that no phase changes.


@dataclass
class Tracker:
    """Keeps what `method` wants of each old task, and `exemplars` examples of each of its groups.

    `state[task]` is a dictionary of plain arrays, and is all that changes: a new tracker with the same settings
    and a copy of the state carries on exactly as this one would. Beside the method's own arrays it has
    `objective` and `labels`, and the stored examples' `rows`, `stored_targets` and latest `stored_features`.

    A tracker with a `held_out` fold never sees those of the stored examples, so its heads can be scored on them.
    """

    exemplars: int = 0
    method: Method = field(default_factory=Carry)
    state: dict[str, State] = field(default_factory=dict)
    held_out: int | None = None

    def __post_init__(self) -> None:
        self.exemplars = whole_number("exemplars", self.exemplars)

    def learn(self, name: str, onset: Onset) -> None:
        """Start to follow a task, or start again."""
        rows = herd(onset.features, onset.objective.groups(onset.targets).numbers, self.exemplars)
        if self.held_out is not None:
            rows = rows[folds_of(onset.objective, onset.targets[rows]) != self.held_out]
        own = {"objective": np.array(onset.objective.name), "rows": rows, "stored_targets": onset.targets[rows]}
        own["labels"] = onset.objective.labels(onset.targets)
        self.state[name] = self.method.learn(onset, rows) | own | _features(onset.features[rows])

    def forget(self, name: str) -> None:
        """Stop following a task, if it was followed."""
        self.state.pop(name, None)

    def advance(self, current: Current, stored: Mapping[str, np.ndarray | None]) -> None:
        """Carry every task through one phase. `stored` has the stored examples' features after it, where known."""
        kept = {name: state["stored_features"] for name, state in self.state.items() if "stored_features" in state}
        moved = [Moved(then, now) for name, then in kept.items() if (now := stored.get(name)) is not None]
        carried = self.method.advance([_of_method(state) for state in self.state.values()], current, moved)
        self.state = {
            name: new | {key: old[key] for key in _FIXED} | _features(stored.get(name))
            for (name, old), new in zip(self.state.items(), carried, strict=True)
        }

    def readouts(self) -> dict[str, Readout]:
        """Each task's head for the features as they are now."""
        return {name: self.readout(name) for name in self.state}

    def shared_readout(self, labels: Mapping[str, np.ndarray]) -> Readout:
        """One head for the tasks in `labels`, which names each one's sorted classes. Equal labels are one class."""
        states, names = [self.state[name] for name in labels], list(labels.values())
        kept = [
            (state["stored_features"], own[state["labels"].searchsorted(state["stored_targets"])])
            for state, own in zip(states, names, strict=True)
            if "stored_features" in state
        ]
        stored = Stored(*map(np.concatenate, zip(*kept, strict=True))) if kept else None
        objective = objective_named(states[-1]["objective"].item())
        return self.method.shared_readout(objective, list(map(_of_method, states)), names, stored)

    def rows(self, name: str) -> np.ndarray:
        """Which of the task's training examples are stored, in order."""
        return self.state[name]["rows"]

    def folds(self, name: str) -> np.ndarray:
        """Return the fold of each of the task's stored examples."""
        state = self.state[name]
        return folds_of(objective_named(state["objective"].item()), state["stored_targets"])

    def fold_trackers(self) -> list["Tracker"]:
        """Return a new tracker for each fold, which holds that fold out."""
        return [Tracker(self.exemplars, self.method, held_out=fold) for fold in range(FOLDS)]

    def nbytes(self, name: str) -> int:
        """The size of the task's arrays, without single numbers and without the stored examples' inputs."""
        return sum(array.nbytes for array in self.state[name].values() if array.ndim)

    def readout(self, name: str) -> Readout:
        """One task's head for the features as they are now."""
        state = self.state[name]
        return self.method.readout(objective_named(state["objective"].item()), _of_method(state), self.stored(name))

    def stored(self, name: str) -> Stored | None:
        """The task's stored examples, if their features are known now."""
        state = self.state[name]
        return Stored(state["stored_features"], state["stored_targets"]) if "stored_features" in state else None


def folds_of(objective: Objective, targets: np.ndarray) -> np.ndarray:
    """Assign a task's stored examples to folds, so that every group is spread evenly over them."""
    folds = np.zeros(len(targets), int)
    if len(targets):
        folds[np.argsort(objective.groups(targets).numbers, kind="stable")] = np.arange(len(targets)) % FOLDS
    return folds


def _features(stored: np.ndarray | None) -> State:
    return {} if stored is None or not len(stored) else {"stored_features": np.array(stored)}


def _of_method(state: State) -> State:
    return {key: array for key, array in state.items() if key not in (*_FIXED, "stored_features")}
