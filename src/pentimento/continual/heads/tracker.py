"""Follow old tasks from phase to phase. Recorded runs and `Realigner` both drive this one tracker."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from pentimento.common.checks import check_integer
from pentimento.common.linear import Readout
from pentimento.common.objectives import get_objective
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.drift_compensation import DriftCompensation
from pentimento.continual.heads.herding import select_exemplars
from pentimento.continual.heads.method import CurrentData, Exemplars, FeaturePair, OnsetData, RealignmentMethod, State

N_FOLDS = 2
"""Into how many parts the stored examples are cut, to cross-validate a head on them."""

_CONSTANT_KEYS = ("objective", "labels", "rows", "stored_targets")  # The tracker's own arrays that no phase changes.


@dataclass
class Tracker:
    """The state that `method` keeps of each old task, with `exemplars` stored examples of each of its groups.

    `state[task]` is a dictionary of plain arrays, and is all that changes: a new tracker with the same settings
    and a copy of the state carries on exactly as this one would. Beside the method's own arrays it has
    `objective` and `labels`, and the stored examples' `rows`, `stored_targets` and latest `stored_features`.

    A tracker with a `held_out` fold never sees those of the stored examples, so its heads can be scored on them.
    """

    exemplars: int = 0
    method: RealignmentMethod = field(default_factory=DriftCompensation)
    state: dict[str, State] = field(default_factory=dict)
    held_out: int | None = None

    def __post_init__(self) -> None:
        self.exemplars = check_integer("exemplars", self.exemplars)

    def learn(self, name: str, onset: OnsetData) -> None:
        """Start to follow a task, or start again."""
        groups = onset.objective.groups(onset.targets).numbers
        rows = select_exemplars(onset.features, groups, self.exemplars)
        if self.held_out is not None:
            rows = rows[assign_folds(onset.objective, onset.targets[rows]) != self.held_out]
        self.state[name] = {
            **self.method.learn(onset, rows),
            "objective": np.array(onset.objective.name),
            "rows": rows,
            "stored_targets": onset.targets[rows],
            "labels": onset.objective.labels(onset.targets),
            **_copy_exemplar_features(onset.features[rows]),
        }

    def forget(self, name: str) -> None:
        """Stop following a task, if it was followed."""
        self.state.pop(name, None)

    def advance(self, current: CurrentData, exemplar_features: Mapping[str, np.ndarray | None]) -> None:
        """Take every task through one phase. `exemplar_features` has each task's after it, where they are known."""
        exemplar_pairs = []
        for name, state in self.state.items():
            after = exemplar_features.get(name)
            if "stored_features" in state and after is not None:
                exemplar_pairs.append(FeaturePair(state["stored_features"], after))

        method_states = [_get_method_state(state) for state in self.state.values()]
        method_states = self.method.advance(method_states, current, exemplar_pairs)

        new_states = {}
        for (name, state), method_state in zip(self.state.items(), method_states, strict=True):
            constants = {key: state[key] for key in _CONSTANT_KEYS}
            new_states[name] = method_state | constants | _copy_exemplar_features(exemplar_features.get(name))
        self.state = new_states

    def readouts(self) -> dict[str, Readout]:
        """Build each task's head for the present features."""
        return {name: self.readout(name) for name in self.state}

    def shared_readout(self, labels: Mapping[str, np.ndarray]) -> Readout:
        """Build one head for the tasks in `labels`, which names their sorted classes. Equal labels are one class."""
        states = [self.state[name] for name in labels]
        features = []
        targets = []
        for state, task_labels in zip(states, labels.values(), strict=True):
            if "stored_features" in state:
                class_indices = state["labels"].searchsorted(state["stored_targets"])
                features.append(state["stored_features"])
                targets.append(task_labels[class_indices])
        exemplars = Exemplars(np.concatenate(features), np.concatenate(targets)) if features else None

        objective = get_objective(states[-1]["objective"].item())
        method_states = [_get_method_state(state) for state in states]
        return self.method.shared_readout(objective, method_states, list(labels.values()), exemplars)

    def get_exemplar_rows(self, name: str) -> np.ndarray:
        """Return the sorted indices of the task's exemplars among its training examples."""
        return self.state[name]["rows"]

    def get_exemplar_folds(self, name: str) -> np.ndarray:
        """Return the fold of each of the task's stored examples."""
        state = self.state[name]
        return assign_folds(get_objective(state["objective"].item()), state["stored_targets"])

    def make_fold_trackers(self) -> list["Tracker"]:
        """Return a new tracker for each fold, which holds that fold out."""
        return [Tracker(self.exemplars, self.method, held_out=fold) for fold in range(N_FOLDS)]

    def nbytes(self, name: str) -> int:
        """Count the bytes of the task's arrays, without scalars and without the exemplars' inputs."""
        return sum(array.nbytes for array in self.state[name].values() if array.ndim)

    def readout(self, name: str) -> Readout:
        """Build one task's head for the present features."""
        state = self.state[name]
        return self.method.readout(
            get_objective(state["objective"].item()), _get_method_state(state), self.get_exemplars(name)
        )

    def get_exemplars(self, name: str) -> Exemplars | None:
        """Return the task's exemplars, if their present features are known."""
        state = self.state[name]
        return Exemplars(state["stored_features"], state["stored_targets"]) if "stored_features" in state else None


def assign_folds(objective: Objective, targets: np.ndarray) -> np.ndarray:
    """Assign a task's stored examples to folds, so that every group is spread evenly over them."""
    folds = np.zeros(len(targets), int)
    if len(targets):
        folds[np.argsort(objective.groups(targets).numbers, kind="stable")] = np.arange(len(targets)) % N_FOLDS
    return folds


def _copy_exemplar_features(features: np.ndarray | None) -> State:
    return {} if features is None or not len(features) else {"stored_features": np.array(features)}


def _get_method_state(state: State) -> State:
    return {key: array for key, array in state.items() if key not in (*_CONSTANT_KEYS, "stored_features")}
