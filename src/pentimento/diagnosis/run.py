"""One layer of one run, checked: its tasks, their labels and heads, and their features on demand."""

import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pentimento.core.errors import InputError
from pentimento.core.results import check_version
from pentimento.diagnosis.readout import Readout

FORMAT_VERSION = 1
MAX_UNITS = 32_768

_TASK_KEY = re.compile(r"(.*)/(onset|labels_train|labels_test|weight|bias|classes)", re.DOTALL)
_PHASE_KEY = re.compile(r"(.*)/(-?\d+)/(train|test|weight|bias|classes)", re.DOTALL)


@dataclass
class Task:
    """`keys[phase, part]` is the key of an array; the phase is None for the task's own keys."""

    name: str
    keys: dict[tuple[int | None, str], str] = field(default_factory=dict)
    labels: dict[str, np.ndarray] = field(default_factory=dict)
    onset: int | None = None

    @property
    def phases(self) -> list[int]:
        """The phases with features, in order."""
        return sorted({phase for phase, part in self.keys if phase is not None and part in ("train", "test")})

    @property
    def classes(self) -> np.ndarray:
        """The task's own labels, sorted."""
        return np.unique(self.labels["train"])


class Run:
    """Arrays under the keys of the `.npz` format. Features are read when asked for and not kept.

    `tasks` is in order of onset, with the tasks that are only probed last.
    """

    def __init__(
        self,
        arrays: Mapping[str, Any],
        name: str = "run",
        layer: str = "features",
        notes: Mapping[str, Any] | None = None,
    ) -> None:
        self._arrays, self.name, self.layer, self.notes = arrays, name, layer, notes or {}
        self.warnings: list[str] = []
        if "format_version" in arrays:
            check_version(name, self._integer("format_version"), FORMAT_VERSION)
        tasks = self._sort_keys()
        for task in tasks:
            self._check_task(task)
        self.tasks = sorted(tasks, key=lambda task: np.inf if task.onset is None else task.onset)
        self.learned = [task for task in self.tasks if task.onset is not None]
        self.phases = sorted({phase for task in tasks for phase in task.phases})
        self._check_phases()
        for task in self.learned:
            for phase in task.phases:
                self.head(task, phase)

    def features(self, task: Task, phase: int, split: str, rows: np.ndarray | None = None) -> np.ndarray:
        """(examples, units) for `split`, "train" or "test"; or just the given `rows` of that."""
        key = task.keys[phase, split]
        features, count = self._read(key), len(task.labels[split])
        if features.ndim != 2 or len(features) != count or not features.shape[1]:
            raise self._error(key, f"has shape {features.shape}, but must be ({count}, units) to match its labels")
        if features.shape[1] > MAX_UNITS:
            raise self._error(key, f"has {features.shape[1]} units, and the limit is {MAX_UNITS}. Pool the layer")
        return self._finite(key, features if rows is None else features[rows])

    def both_splits(self, task: Task, phase: int) -> tuple[np.ndarray, np.ndarray]:
        """Training and test features, checked against each other and against a head given for this phase."""
        train, test = self.features(task, phase, "train"), self.features(task, phase, "test")
        key = task.keys[phase, "train"]
        if test.shape[1] != train.shape[1]:
            raise self._error(task.keys[phase, "test"], f"has {test.shape[1]} units, but '{key}' has {train.shape[1]}")
        head = self.head(task, phase)
        if head is not None and head.weight.shape[1] != train.shape[1]:
            weight_key = task.keys[self._head_place(task, phase), "weight"]
            raise self._error(weight_key, f"has {head.weight.shape[1]} columns, but '{key}' has {train.shape[1]} units")
        return train, test

    def head(self, task: Task, phase: int) -> Readout | None:
        """The readout given for exactly this phase, if any."""
        place = self._head_place(task, phase)
        if (place, "weight") not in task.keys:
            return None
        key = task.keys[place, "weight"]
        weight = np.atleast_2d(self._numbers(key))
        if weight.ndim != 2 or not weight.size:
            raise self._error(key, f"has shape {weight.shape}, but must be (classes, units)")
        bias = np.zeros(len(weight))
        if bias_key := task.keys.get((place, "bias")):
            bias = np.atleast_1d(self._numbers(bias_key))
            if bias.shape != (len(weight),):
                raise self._error(bias_key, f"has shape {bias.shape}, but '{key}' has {len(weight)} rows")
        return Readout.from_head(weight, bias, self._row_labels(task, place, key, max(len(weight), 2)))

    def logit_rows(self, task: Task) -> int | None:
        """How many rows the task's head had as it was given: 1 for a single logit, None without a head."""
        key = task.keys.get((self._head_place(task, task.onset), "weight"))
        return len(np.atleast_2d(self._read(key))) if key else None

    def looks_shared(self) -> bool:
        """Whether tasks have different classes, and each head has rows for the earlier tasks' classes too."""
        seen: set[Any] = set()
        for task in self.learned:
            own, head = set(task.classes.tolist()), self.head(task, task.onset)  # type: ignore[arg-type]
            if head is None or own & seen or not seen <= set(head.classes.tolist()):
                return False
            seen |= own
        return len(self.learned) > 1

    def _head_place(self, task: Task, phase: int | None) -> int | None:
        return None if phase == task.onset and (None, "weight") in task.keys else phase

    def _row_labels(self, task: Task, place: int | None, weight_key: str, rows: int) -> np.ndarray:
        key = task.keys.get((place, "classes")) or task.keys.get((None, "classes"))
        if key is None:
            if task.classes.tolist() != list(range(rows)):
                raise self._error(
                    f"{task.name}/classes",
                    f"is needed to give the label of each row of '{weight_key}', "
                    f"because the labels {task.classes[:12].tolist()} are not exactly 0 to {rows - 1}",
                )
            return np.arange(rows)
        classes = self._labels(key)
        if len(classes) != rows or len(np.unique(classes)) != rows:
            raise self._error(key, f"must list {rows} different labels to match '{weight_key}'")
        if strays := set(task.classes.tolist()) - set(classes.tolist()):
            raise self._error(key, f"lacks the label {min(strays)!r}, which '{task.name}/labels_train' has")
        return classes

    def _sort_keys(self) -> list[Task]:
        keys = [str(key) for key in self._arrays if key != "format_version"]
        tasks = {key[:-13]: Task(key[:-13]) for key in keys if key.endswith("/labels_train")}
        for key in keys:
            own, phased = _TASK_KEY.fullmatch(key), _PHASE_KEY.fullmatch(key)
            if own and own[1] in tasks:
                tasks[own[1]].keys[None, own[2]] = key
            elif phased and phased[1] in tasks:
                if (other := tasks[phased[1]].keys.setdefault((int(phased[2]), phased[3]), key)) != key:
                    raise self._error(key, f"and '{other}' name the same phase")
            elif match := phased or own:
                raise self._error(f"{match[1]}/labels_train", f"is missing, though '{key}' is there")
            else:
                self.warnings.append(f"The key '{key}' is not part of the format, and was ignored.")
        if not tasks:
            raise InputError(f"{self.name} has no task: no key ends in '/labels_train'. Its keys begin {keys[:5]}.")
        return list(tasks.values())

    def _check_task(self, task: Task) -> None:
        def need(phase: int | None, part: str, why: str = "") -> None:
            if (phase, part) not in task.keys:
                raise self._error(f"{task.name}/{'' if phase is None else f'{phase}/'}{part}", f"is missing{why}")

        need(None, "labels_test")
        task.labels = {split: self._labels(task.keys[None, f"labels_{split}"]) for split in ("train", "test")}
        if len(task.classes) < 2:
            raise self._error(task.keys[None, "labels_train"], "has only one class, so there is nothing to tell apart")
        if unseen := set(task.labels["test"].tolist()) - set(task.classes.tolist()):
            raise self._error(task.keys[None, "labels_test"], f"has the label {min(unseen)!r}, unseen in training")
        if (None, "onset") in task.keys:
            task.onset = self._integer(task.keys[None, "onset"])
            need(task.onset, "train", f": the task's onset is phase {task.onset}")
        for (phase, part), key in list(task.keys.items()):
            if part == "bias":
                need(phase, "weight", f", though '{key}' is there")
            if phase is not None:
                need(phase, "train", f", though '{key}' is there")
                need(phase, "test", f", though '{key}' is there")

    def _check_phases(self) -> None:
        if not self.learned:
            raise self._error(f"{self.tasks[0].name}/onset", "is missing, and no other task has an onset either")
        if all(task.onset == self.phases[-1] for task in self.learned):
            raise InputError(
                f"{self.name}: '{self.learned[0].name}/onset' is {self.phases[-1]}, the last phase. "
                "Forgetting can be measured only with features from a later phase."
            )
        for task in self.learned:
            later = [phase for phase in self.phases if phase > task.onset]  # type: ignore[operator]
            missing = [phase for phase in later if phase not in task.phases]
            if missing and missing == later:
                raise self._error(f"{task.name}/{later[-1]}/train", "is missing: a task needs a phase after its onset")
            if missing:
                ending = f" Its final figures are from phase {task.phases[-1]}." if later[-1] in missing else ""
                self.warnings.append(
                    f"'{task.name}/{missing[0]}/train' is missing: the task skips phases {missing}.{ending}"
                )

    def _read(self, key: str) -> np.ndarray:
        try:
            return np.asarray(self._arrays[key])
        except (
            ValueError,
            TypeError,
            RuntimeError,
            OSError,
            EOFError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            if "pickle" in str(error) or "Python objects" in str(error):
                raise self._error(key, "holds pickled objects, which are never loaded. Save numbers or text") from None
            raise self._error(key, f"is truncated or cannot be read as an array ({error})") from error

    def _numbers(self, key: str) -> np.ndarray:
        return self._finite(key, self._read(key))

    def _finite(self, key: str, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind not in "biuf":
            raise self._error(key, f"must hold real numbers, not {array.dtype}")
        if not np.isfinite(array).all():
            place = np.argwhere(~np.isfinite(np.atleast_1d(array)))[0].tolist()
            raise self._error(key, f"has NaN or infinite values, first at index {place}")
        return array.astype(np.float32) if array.dtype == np.float16 else array

    def _integer(self, key: str) -> int:
        array = self._numbers(key)
        if array.size != 1 or array.item() != int(array.item()):
            raise self._error(key, f"must be one integer, not {array.tolist()!s:.40}")
        return int(array.item())

    def _labels(self, key: str) -> np.ndarray:
        labels = self._read(key)
        labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
        if labels.ndim != 1 or not labels.size:
            raise self._error(key, f"has shape {labels.shape}, but must hold one label for each example")
        labels = np.array(labels.tolist()) if labels.dtype == object else labels
        if labels.dtype.kind in "SU":
            return np.char.decode(labels, "utf-8", "replace") if labels.dtype.kind == "S" else labels
        if labels.dtype.kind not in "biuf" or not np.isfinite(labels).all() or (labels != labels // 1).any():
            raise self._error(key, "must hold integers or text, with no NaN")
        return labels.astype(np.int64)

    def _error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self.name}: '{key}' {problem}.")
