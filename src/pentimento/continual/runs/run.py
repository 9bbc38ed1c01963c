"""One layer of one run: its tasks, and their features and heads on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pentimento.common import Notice
from pentimento.common.linear import Form, Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.common.objectives.base import Objective, blaming
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.head_module import HeadModule
from pentimento.continual.runs.keys import Key, Split
from pentimento.continual.runs.manifest import Manifest

MAX_UNITS = 32_768


@dataclass(frozen=True, eq=False)
class Task:
    """A task whose features were recorded in `phases`. Unless it is `Learned`, it is only probed."""

    name: str
    objective: Objective
    targets: Mapping[Split, np.ndarray]
    phases: Sequence[int]

    @cached_property
    def labels(self) -> np.ndarray:
        """What its head needs a row for, sorted: its classes, or the numbers of its outputs."""
        return self.objective.labels(self.targets["train"])

    def sample(self, each: int, seed: int) -> np.ndarray:
        """The sorted rows of up to `each` training examples of every class."""
        order = np.random.default_rng(seed).permutation(len(self.targets["train"]))
        shuffled = self.targets["train"][order]
        return np.sort(np.concatenate([order[shuffled == label][:each] for label in self.labels]))


@dataclass(frozen=True, eq=False)
class Learned(Task):
    """A task that had just been learned at the end of the phase `onset`.

    `heads` has the key of its head's weight, for each phase that gives one, and `form` is the kind of that head.
    """

    onset: int
    heads: Mapping[int, Key]
    form: Form


class Features(NamedTuple):
    """A task's features in one phase, each (examples, units)."""

    train: np.ndarray
    test: np.ndarray


@dataclass(frozen=True, eq=False)
class Run:
    """Made by `checks.checked_run`. Features and heads are read when asked for, and not kept.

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
    def learned(self) -> list[Learned]:
        """The tasks that have an onset, in that order."""
        return [task for task in self.tasks if isinstance(task, Learned)]

    @cached_property
    def old_tasks(self) -> list[Learned]:
        """The tasks that could be forgotten: those learned before the last phase."""
        return [task for task in self.learned if task.onset != self.phases[-1]]

    @cached_property
    def headless(self) -> list[Learned]:
        """The learned tasks that give no head at their onset, so that a probe has to stand in."""
        return [task for task in self.learned if task.onset not in task.heads]

    def features(self, task: Task, phase: int, split: Split, rows: np.ndarray | None = None) -> np.ndarray:
        """(examples, units), or just the given `rows` of that, as the task's head reads them."""
        key, count = Key(task.name, split, phase), len(task.targets[split])
        features = self.arrays[key]
        if features.ndim != 2 or len(features) != count or not features.shape[1]:
            wanted = f"({count}, units) to match its labels"
            raise self.arrays.error(key, f"has shape {features.shape}, but must be {wanted}")
        if features.shape[1] > MAX_UNITS:
            raise self.arrays.error(key, f"has {features.shape[1]} units, and the limit is {MAX_UNITS}. Pool the layer")
        features = self.arrays.finite(key, features, rows)
        return task.form.reads(features) if isinstance(task, Learned) else features

    def both_splits(self, task: Task, phase: int) -> Features:
        """Training and test features, checked against each other and against a head given for this phase."""
        train, test = self.features(task, phase, "train"), self.features(task, phase, "test")
        key, units = Key(task.name, "train", phase), train.shape[1]
        if test.shape[1] != units:
            raise self.arrays.error(key.sibling("test"), f"has {test.shape[1]} units, but '{key}' has {units}")
        if isinstance(task, Learned):
            self.check_head(task, phase, units)
        return Features(train, test)

    def check_head(self, task: Learned, phase: int, units: int) -> None:
        """Refuse a head, if this phase gives one, that does not read `units` features."""
        if (head := self.head(task, phase)) and (columns := head.weight.shape[1]) != units:
            problem = f"has {columns} columns, but '{Key(task.name, 'train', phase)}' has {units} units"
            raise self.arrays.error(task.heads[phase], problem)

    def head(self, task: Learned, phase: int) -> Readout | None:
        """The readout given for exactly this phase, if any."""
        if (key := task.heads.get(phase)) is None:
            return None
        weight = np.atleast_2d(self.arrays.numbers(key))
        if weight.ndim != 2 or not weight.size:
            raise self.arrays.error(key, f"has shape {weight.shape}, but must be (rows, units)")
        bias_key = key.sibling("bias")
        bias = np.atleast_1d(self.arrays.numbers(bias_key)) if bias_key in self.arrays else np.zeros(len(weight))
        if bias.shape != (len(weight),):
            raise self.arrays.error(bias_key, f"has shape {bias.shape}, but '{key}' has {len(weight)} rows")
        classes = self._row_labels(task, key, task.objective.answers(len(weight)))
        return Readout.from_head(task.form.weight(weight), bias, classes)

    def live_head(self, task: Learned, phase: int) -> Readout | None:
        """The latest readout given by this phase, if any."""
        return self.head(task, max((at for at in task.heads if task.onset <= at <= phase), default=task.onset))

    def head_module(self, task: Learned) -> HeadModule | None:
        """Return how the task's latest head follows from its module's parameters, if it is not simply those."""
        return HeadModule.stored(self.arrays, task.name, max(task.heads, default=task.onset))

    def successor(self, task: Learned, phase: int) -> Readout | None:
        """If the tasks share a head: that of the latest task, where the run has only an outdated one for `task`."""
        latest = [each for each in self.learned if each.onset <= phase][-1]
        own, head = self.head(task, phase), self.live_head(latest, phase)
        if head is None or not np.isin(task.labels, head.classes).all():
            return None
        given = [max((at for at in each.heads if at <= phase), default=-np.inf) for each in (task, latest)]
        outdated = given[0] < given[1] if own is None else not np.isin(latest.labels, own.classes).all()
        return head if outdated else None

    def output(self, task: Learned, phase: int) -> tuple[Readout, np.ndarray] | None:
        """What the model itself answered on the test examples, if that is given: a readout, and what it reads."""
        if (key := Key(task.name, "output", phase)) not in self.arrays:
            return None
        output, count = self.arrays.numbers(key), len(task.targets["test"])
        if output.ndim not in (1, 2) or len(output) != count or not output.size:
            raise self.arrays.error(key, f"has shape {output.shape}, but must be ({count}, rows) to match its labels")
        output = output.reshape(count, -1)
        classes = self._row_labels(task, key, task.objective.answers(output.shape[1]))
        return Readout.of_outputs(output.shape[1], classes), output

    def test_index(self, task: Task) -> np.ndarray:
        """Each test example's place in the user's data: as given, or else its row.

        It is −1 for the folders of early releases, which shuffled and sampled examples without noting their places.
        """
        key, count = Key(task.name, "index_test"), len(task.targets["test"])
        if key not in self.arrays:
            return np.full(count, -1) if self.manifest else np.arange(count)
        index = self.arrays[key]
        if index.shape != (count,) or index.dtype.kind not in "iu":
            raise self.arrays.error(key, f"must hold {count} integers, one for each test label")
        return index

    def head_rows(self, task: Learned) -> int | None:
        """How many rows the task's head was given with at onset: 1 for a single logit, None without a head."""
        key = task.heads.get(task.onset)
        return len(np.atleast_2d(self.arrays[key])) if key else None

    def _row_labels(self, task: Task, weight_key: Key, count: int) -> np.ndarray:
        """What each of a head's `count` answers stands for: as that phase says, or the task, or else 0, 1, 2, …"""
        keys = [key for key in (weight_key.sibling("classes"), Key(task.name, "classes")) if key in self.arrays]
        if not keys:
            if task.labels.tolist() != list(range(count)):
                raise self.arrays.error(Key(task.name, "classes"), _why_classes_are_needed(task, weight_key, count))
            return np.arange(count)
        with blaming(self.arrays.describe(keys[0])):
            classes = CLASSIFICATION.read(np.atleast_1d(self.arrays[keys[0]]))
        if len(classes) != count or len(np.unique(classes)) != count:
            raise self.arrays.error(keys[0], f"must list {count} different labels to match '{weight_key}'")
        if strays := set(task.labels.tolist()) - set(classes.tolist()):
            kind = "label" if task.objective.exclusive else "column"
            labels = Key.targets(task.name, "train")
            raise self.arrays.error(keys[0], f"lacks the {kind} {min(strays)!r}, which '{labels}' has")
        return classes


def _why_classes_are_needed(task: Task, weight_key: Key, count: int) -> str:
    if task.objective.exclusive:
        return (
            f"is needed to give the label of each row of '{weight_key}', "
            f"because the labels {task.labels[:12].tolist()} are not exactly 0 to {count - 1}"
        )
    return (
        f"is needed to give the column that each row of '{weight_key}' answers, "
        f"because it has {count} rows and the targets have {len(task.labels)} columns"
    )
