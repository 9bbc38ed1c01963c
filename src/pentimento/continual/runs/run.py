"""One layer of one run: its tasks, and their features and heads on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pentimento.common import Notice
from pentimento.common.linear import HeadForm, Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.common.objectives.base import Objective, convert_target_errors
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.head_module import HeadModule
from pentimento.continual.runs.keys import Key, Split
from pentimento.continual.runs.manifest import Manifest
from pentimento.continual.runs.options import MAX_UNITS


@dataclass(frozen=True, eq=False)
class Task:
    """A task whose features were recorded in `phases`. Unless it is `LearnedTask`, it is only probed."""

    name: str
    objective: Objective
    targets: Mapping[Split, np.ndarray]
    phases: Sequence[int]

    @cached_property
    def labels(self) -> np.ndarray:
        """What its head needs a row for, sorted: its classes, or the numbers of its outputs."""
        return self.objective.labels(self.targets["train"])

    def sample(self, max_per_class: int, seed: int) -> np.ndarray:
        """Sample up to `max_per_class` training examples of every class, and return their sorted indices."""
        order = np.random.default_rng(seed).permutation(len(self.targets["train"]))
        shuffled = self.targets["train"][order]
        return np.sort(np.concatenate([order[shuffled == label][:max_per_class] for label in self.labels]))


@dataclass(frozen=True, eq=False)
class LearnedTask(Task):
    """A task that had just been learned at the end of the phase `onset`.

    `heads` has the key of its head's weight, for each phase that gives one, and `form` is the kind of that head.
    """

    onset: int
    heads: Mapping[int, Key]
    form: HeadForm


class Features(NamedTuple):
    """A task's features in one phase, each (examples, units)."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class Run:
    """One layer of one run, as `build_run` makes it. Features and heads are read when asked for, and not kept.

    Attributes:
        tasks: In order of onset, with the tasks that are only probed last.
        manifest: What the recorder noted, if it made this run.
        head_removed: Whether the model has lost its heads since their onsets, so that it has no score of its own.
    """

    arrays: Arrays
    layer: str
    tasks: Sequence[Task]
    phases: Sequence[int]
    notices: Sequence[Notice]
    manifest: Manifest | None
    head_removed: bool = False

    @property
    def name(self) -> str:
        """Where the run is from, as errors and results call it."""
        return self.arrays.source

    @cached_property
    def learned(self) -> list[LearnedTask]:
        """The tasks that have an onset, in that order."""
        return [task for task in self.tasks if isinstance(task, LearnedTask)]

    @cached_property
    def old_tasks(self) -> list[LearnedTask]:
        """The tasks that could be forgotten: those learned before the last phase."""
        return [task for task in self.learned if task.onset != self.phases[-1]]

    @cached_property
    def headless(self) -> list[LearnedTask]:
        """The learned tasks that give no head at their onset, so that a probe has to stand in."""
        return [task for task in self.learned if task.onset not in task.heads]

    def features(self, task: Task, phase: int, split: Split, rows: np.ndarray | None = None) -> np.ndarray:
        """Load a split's features, (examples, units), or just some `rows` of them, as the task's head reads them."""
        key = Key(task.name, split, phase)
        n_examples = len(task.targets[split])
        features = self.arrays[key]
        if features.ndim != 2 or len(features) != n_examples or not features.shape[1]:
            wanted = f"({n_examples}, units) to match its labels"
            raise self.arrays.error(key, f"has shape {features.shape}, but must be {wanted}")
        if features.shape[1] > MAX_UNITS:
            raise self.arrays.error(key, f"has {features.shape[1]} units, and the limit is {MAX_UNITS}. Pool the layer")
        features = self.arrays.check_finite(key, features, rows)
        return task.form.transform_features(features) if isinstance(task, LearnedTask) else features

    def load_splits(self, task: Task, phase: int) -> Features:
        """Load the training and test features, and check them against each other and against this phase's head."""
        train = self.features(task, phase, "train")
        test = self.features(task, phase, "test")
        key = Key(task.name, "train", phase)
        n_units = train.shape[1]
        if test.shape[1] != n_units:
            raise self.arrays.error(key.sibling("test"), f"has {test.shape[1]} units, but '{key}' has {n_units}")
        if isinstance(task, LearnedTask):
            self.check_head(task, phase, n_units)
        return Features(train, test)

    def check_head(self, task: LearnedTask, phase: int, n_units: int) -> None:
        """Refuse a head, if this phase gives one, that does not read `n_units` features."""
        head = self.head(task, phase)
        if head is not None and head.weight.shape[1] != n_units:
            problem = f"has {head.weight.shape[1]} columns, but '{Key(task.name, 'train', phase)}' has {n_units} units"
            raise self.arrays.error(task.heads[phase], problem)

    def head(self, task: LearnedTask, phase: int) -> Readout | None:
        """Load the head that is given for exactly this phase, if any."""
        key = task.heads.get(phase)
        if key is None:
            return None
        weight = np.atleast_2d(self.arrays.read_numbers(key))
        if weight.ndim != 2 or not weight.size:
            raise self.arrays.error(key, f"has shape {weight.shape}, but must be (rows, units)")
        bias_key = key.sibling("bias")
        bias = np.atleast_1d(self.arrays.read_numbers(bias_key)) if bias_key in self.arrays else np.zeros(len(weight))
        if bias.shape != (len(weight),):
            raise self.arrays.error(bias_key, f"has shape {bias.shape}, but '{key}' has {len(weight)} rows")
        classes = self._row_labels(task, key, task.objective.count_labels(len(weight)))
        return Readout.from_head(task.form.weight(weight), bias, classes)

    def live_head(self, task: LearnedTask, phase: int) -> Readout | None:
        """Load the latest head that is given from the task's onset up to this phase, if any."""
        head_phases = [head_phase for head_phase in task.heads if task.onset <= head_phase <= phase]
        return self.head(task, max(head_phases, default=task.onset))

    def head_module(self, task: LearnedTask) -> HeadModule | None:
        """Return how the task's latest head follows from its module's parameters, if it is not simply those."""
        return HeadModule.load(self.arrays, task.name, max(task.heads, default=task.onset))

    def find_successor_head(self, task: LearnedTask, phase: int) -> Readout | None:
        """Find the latest task's head, if the tasks share one and the run's head for `task` is outdated."""
        latest_task = [other for other in self.learned if other.onset <= phase][-1]
        own_head = self.head(task, phase)
        latest_head = self.live_head(latest_task, phase)
        if latest_head is None or not np.isin(task.labels, latest_head.classes).all():
            return None
        if own_head is None:
            is_outdated = _get_last_head_phase(task, phase) < _get_last_head_phase(latest_task, phase)
        else:
            is_outdated = not np.isin(latest_task.labels, own_head.classes).all()
        return latest_head if is_outdated else None

    def output(self, task: LearnedTask, phase: int) -> tuple[Readout, np.ndarray] | None:
        """Load the model's own test logits, if they are given. They come second, after the readout that scores them."""
        key = Key(task.name, "output", phase)
        if key not in self.arrays:
            return None
        output = self.arrays.read_numbers(key)
        count = len(task.targets["test"])
        if output.ndim not in (1, 2) or len(output) != count or not output.size:
            raise self.arrays.error(key, f"has shape {output.shape}, but must be ({count}, rows) to match its labels")
        output = output.reshape(count, -1)
        classes = self._row_labels(task, key, task.objective.count_labels(output.shape[1]))
        return Readout.identity(output.shape[1], classes), output

    def test_index(self, task: Task) -> np.ndarray:
        """Return each test example's index in the user's data: as given, or else its row.

        It is −1 for the folders of early releases, which shuffled and sampled examples without noting their places.
        """
        key = Key(task.name, "index_test")
        count = len(task.targets["test"])
        if key not in self.arrays:
            return np.full(count, -1) if self.manifest else np.arange(count)
        index = self.arrays[key]
        if index.shape != (count,) or index.dtype.kind not in "iu":
            raise self.arrays.error(key, f"must hold {count} integers, one for each test label")
        return index

    def head_rows(self, task: LearnedTask) -> int | None:
        """Count the rows that the task's head was given with at onset: 1 for a single logit, None without a head."""
        key = task.heads.get(task.onset)
        return len(np.atleast_2d(self.arrays[key])) if key else None

    def _row_labels(self, task: Task, weight_key: Key, count: int) -> np.ndarray:
        """Return the label of each of a head's `count` outputs: as that phase says, or the task, or else 0, 1, 2, …"""
        keys = [key for key in (weight_key.sibling("classes"), Key(task.name, "classes")) if key in self.arrays]
        if not keys:
            if task.labels.tolist() != list(range(count)):
                raise self.arrays.error(Key(task.name, "classes"), _why_classes_are_needed(task, weight_key, count))
            return np.arange(count)
        with convert_target_errors(self.arrays.describe(keys[0])):
            classes = CLASSIFICATION.read(np.atleast_1d(self.arrays[keys[0]]))
        if len(classes) != count or len(np.unique(classes)) != count:
            raise self.arrays.error(keys[0], f"must list {count} different labels to match '{weight_key}'")
        missing_labels = set(task.labels.tolist()) - set(classes.tolist())
        if missing_labels:
            kind = "label" if task.objective.exclusive else "column"
            labels = Key.targets(task.name, "train")
            raise self.arrays.error(keys[0], f"lacks the {kind} {min(missing_labels)!r}, which '{labels}' has")
        return classes


def _get_last_head_phase(task: LearnedTask, phase: int) -> float:
    """Return the last phase up to `phase` that gives a head for the task, or −∞."""
    return max((head_phase for head_phase in task.heads if head_phase <= phase), default=-np.inf)


def _why_classes_are_needed(task: Task, weight_key: Key, count: int) -> str:
    if task.objective.exclusive:
        return (
            f"is needed to give the label of each row of '{weight_key}', "
            f"because the labels {task.labels[:12].tolist()} are not exactly 0 to {count - 1}"
        )
    return (
        f"is needed to give the column that each row of '{weight_key}' predicts, because it has {count} rows and the "
        f"targets have {len(task.labels)} columns"
    )
