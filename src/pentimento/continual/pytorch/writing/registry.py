"""Keep track of a `Realigner`'s heads: which tasks each one serves, and whether a new one is written into it."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import nn

from pentimento.common import InputError
from pentimento.common.linear import Readout
from pentimento.common.saved_heads import add_missing_classes
from pentimento.continual.heads.method import Exemplars
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.heads.validation import CandidateHead, ExampleScores, ValidationSet, is_significantly_better
from pentimento.continual.pytorch.reading.forward import Forward, Inputs
from pentimento.continual.pytorch.writing.backup import ParameterBackup
from pentimento.continual.pytorch.writing.writable_head import WritableHead, copy_parameters, restore_parameters


@dataclass(eq=False)
class RegisteredHead:
    """A head, the `tasks` that it serves in the order of their learning, and a `backup` of what repair replaced."""

    writable: WritableHead
    tasks: list[str]
    backup: ParameterBackup = field(default_factory=ParameterBackup)


@dataclass
class TaskInputs:
    """What the tracker cannot hold of a task: the way to run the model on it, and its stored examples' inputs."""

    forward: Forward | None
    examples: list[Inputs]


class HeadRegistry:
    """All of a `Realigner`'s heads and tasks.

    `shared` is as the `Realigner` was told: whether one head serves all tasks, or None to find out.

    `fold_trackers` follow the same tasks as `tracker`, each without one fold of the exemplars.
    """

    def __init__(self, model: nn.Module, tracker: Tracker, fold_trackers: list[Tracker], shared: bool | None) -> None:
        self._fold_trackers = fold_trackers
        self._model = model
        self._tracker = tracker
        self.shared = shared
        self.heads: list[RegisteredHead] = []
        self.tasks: dict[str, TaskInputs] = {}

    def find_served_tasks(self, name: str, head: WritableHead, labels: np.ndarray) -> list[str]:
        """List the other tasks that the head of task `name` serves. Raise `InputError` if it should, but cannot."""
        served_tasks = []
        for entry in self.heads:
            other_tasks = [task for task in entry.tasks if task != name]
            if not other_tasks or not self._replaces(head, entry, labels):
                continue
            pair = f"Tasks '{other_tasks[-1]}' and '{name}'"
            if self.shared is False:
                raise InputError(f"{pair} share a head. With shared_head=False repair needs one for each task.")
            if not (head.objective.exclusive and entry.writable.objective.exclusive):
                raise InputError(f"{pair} share a head, which repair can rebuild only for classification tasks.")
            if self._is_in_model(entry) and not _share_weights(entry.writable.module, head.module):
                raise InputError(
                    f"{pair} have separate heads. With shared_head=True, pass one module that returns all their "
                    "logits, or make one head from a recorded run with realign(shared_head=True)."
                )
            missing_labels = self._collect_labels(other_tasks) - set(head.classes.tolist())
            if missing_labels:
                raise InputError(
                    f"{pair} share a head, but it has no row for the earlier label {min(missing_labels)!r}. "
                    "Pass classes= with the label of each row."
                )
            served_tasks += other_tasks
        return served_tasks

    def add(self, name: str, task: TaskInputs, head: WritableHead, served_tasks: list[str]) -> None:
        """Register a task that has just been learned. Its head takes over the `served_tasks`."""
        new_entry = RegisteredHead(head, [*served_tasks, name])
        remaining_heads = []
        for entry in self.heads:
            remaining_tasks = [task_name for task_name in entry.tasks if task_name not in new_entry.tasks]
            if remaining_tasks:
                remaining_heads.append(replace(entry, tasks=remaining_tasks))
        self.heads = [*remaining_heads, new_entry]
        self.tasks.pop(name, None)  # A task that comes round again moves to the end.
        self.tasks[name] = task

    def repair(self, batch: Inputs, latest: Exemplars) -> None:
        """Check and repair every head that serves an earlier task. `batch` and `latest` are of the last task."""
        for entry in self.heads:
            if entry is self.heads[-1] and len(entry.tasks) == 1:
                continue
            validation_sets = self._build_validation_sets(entry, latest)
            if validation_sets is not None:
                examples = self.tasks[entry.tasks[-1]].examples
                self._repair_head(entry, validation_sets, examples[0] if examples else batch, latest.features.mean(0))

    def list_repaired_tasks(self) -> list[str]:
        """List the tasks whose head now holds a repair."""
        return [name for entry in self.heads if entry.backup.is_applied(entry.writable.module) for name in entry.tasks]

    def undo(self) -> None:
        """Put back all that `repair` replaced."""
        for entry in self.heads:
            entry.backup.restore(entry.writable.module)

    def resume_training(self, head: nn.Module | None) -> None:
        """Give a shared head its trained weights back, and likewise a `head` that was grown from it.

        Gradients pass through a shared head, so a repair left in it would change what the backbone learns.
        """
        for entry in self.heads:
            for module in (entry.writable.module, head):
                if module is not None and len(entry.tasks) > 1:
                    entry.backup.restore(module)

    def _build_validation_sets(self, entry: RegisteredHead, latest: Exemplars) -> list[ValidationSet] | None:
        """Gather the examples of each task that the head serves, or return None if some task has none."""
        objective = entry.writable.objective
        validation_sets = []
        for name in entry.tasks:
            exemplars = self._tracker.get_exemplars(name)
            if exemplars is None:
                return None
            if name == self.heads[-1].tasks[-1]:
                validation_sets.append(ValidationSet.from_held_out(objective, *latest))
            else:
                validation_sets.append(ValidationSet(objective, *exemplars, self._tracker.get_exemplar_folds(name)))
        return validation_sets

    def _repair_head(
        self, entry: RegisteredHead, validation_sets: list[ValidationSet], batch: Inputs, feature_mean: np.ndarray
    ) -> None:
        """Leave in the module the head that training left, unless a repair is clearly better.

        The module may hold an earlier repair. That is checked again like the new one, since the features have moved.
        """
        module = entry.writable.module

        def score(head: Readout) -> list[ExampleScores]:
            return [ExampleScores.compute(head, examples) for examples in validation_sets]

        present_parameters = copy_parameters(module)
        present_scores = score(entry.writable.read(batch))
        entry.backup.restore(module)
        trained_head = entry.writable.read(batch)
        trained_scores = score(trained_head)

        build_head = partial(self._build_new_head, entry, trained_head.classes, feature_mean)
        candidate = CandidateHead(build_head, self._tracker, lambda: self._fold_trackers)
        cross_validated_scores = [candidate.cross_validate(examples) for examples in validation_sets]
        beats_trained_head = is_significantly_better(cross_validated_scores, trained_scores)
        # An earlier repair was fitted to the exemplars, so the new head meets it without cross-validation.
        if beats_trained_head and not is_significantly_better(present_scores, score(candidate.head)):
            entry.backup = ParameterBackup()
            with entry.backup.track(module, module):
                entry.writable.write(candidate.head, batch)
        elif is_significantly_better(present_scores, trained_scores):
            restore_parameters(module, present_parameters)

    def _build_new_head(
        self, entry: RegisteredHead, classes: np.ndarray, feature_mean: np.ndarray, tracker: Tracker
    ) -> Readout:
        if len(entry.tasks) == 1:
            return tracker.readout(entry.tasks[0])
        head = tracker.shared_readout({name: tracker.state[name]["labels"] for name in entry.tasks})
        return add_missing_classes(head, classes, entry.writable.form, feature_mean)

    def _replaces(self, head: WritableHead, entry: RegisteredHead, labels: np.ndarray) -> bool:
        """Tell whether `head` is that of `entry`, or has taken its place with more rows, for new classes only."""
        if self.shared or _share_weights(entry.writable.module, head.module):
            return True
        if self.shared is not None or not head.objective.exclusive:
            return False
        has_more_rows = set(head.classes.tolist()) > set(entry.writable.classes.tolist())
        has_new_classes = len(entry.tasks) > 1 or self._collect_labels(entry.tasks).isdisjoint(labels.tolist())
        return has_more_rows and has_new_classes and not self._is_in_model(entry)

    def _collect_labels(self, tasks: list[str]) -> set[int | str]:
        return {label for name in tasks for label in self._tracker.state[name]["labels"].tolist()}

    def _is_in_model(self, entry: RegisteredHead) -> bool:
        return _share_weights(entry.writable.module, self._model)


def _share_weights(first: nn.Module, second: nn.Module) -> bool:
    """Tell whether two modules have a weight matrix in common."""
    first_ids = {id(parameter) for parameter in first.parameters() if parameter.ndim > 1}
    return any(id(parameter) in first_ids for parameter in second.parameters())
