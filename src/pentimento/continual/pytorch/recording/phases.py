"""Write a run's folder: each task's examples, and in each phase its features, its head and the model's output."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from torch import nn

from pentimento.common import InputError, notice, warn
from pentimento.common.linear import AFFINE, Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.common.objectives.base import Objective
from pentimento.continual.notices import Code
from pentimento.continual.pytorch.reading.examples import Data, check_targets
from pentimento.continual.pytorch.reading.features import FeatureExtractor
from pentimento.continual.pytorch.reading.forward import Forward, Inputs
from pentimento.continual.pytorch.reading.head_analysis import (
    HeadAnalysis,
    analyze_head,
    find_model_output,
    output_solves_task,
)
from pentimento.continual.pytorch.reading.head_module import get_head_arrays
from pentimento.continual.pytorch.reading.heads import Classes, Head, HeadArrays, get_named_classes, resolve_head
from pentimento.continual.pytorch.reading.input_cache import (
    cache_inputs,
    compute_checksum,
    load_inputs,
    load_trial_batch,
)
from pentimento.continual.pytorch.reading.outputs import OutputReader
from pentimento.continual.pytorch.writing.writable_head import WritableHead
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.build import read_objective
from pentimento.continual.runs.head_module import HeadModule
from pentimento.continual.runs.keys import MODULE_PARTS, SPLITS, Key, Split, check_task_names
from pentimento.continual.runs.manifest import TaskEntry
from pentimento.continual.runs.options import MAX_UNITS
from pentimento.continual.runs.overlap import find_leaked_rows
from pentimento.continual.runs.store import Store

# A resumed model counts as the same if its features are within this distance of the stored ones. The distance is a
# share of how the features vary between examples.
_MAX_RESUME_DISTANCE = 0.1


@dataclass
class TaskHandles:
    """The arguments of a task that cannot be stored, and that a resumed run has to be given again."""

    head: Head | None = None
    classes: Classes | None = None
    forward: Forward | None = None


class PhaseWriter:
    """A writer of tasks and phases into `store`. Its caller opens the store's transactions."""

    def __init__(self, store: Store, extractor: FeatureExtractor, limit: int | None) -> None:
        self.store = store
        self.extractor = extractor
        self._limit = limit
        self.handles = {name: TaskHandles(task.head_name) for name, task in self.tasks.items()}
        extractor.pools = dict(store.manifest.pools)

    @property
    def tasks(self) -> dict[str, TaskEntry]:
        """The manifest's entry for each task."""
        return self.store.manifest.tasks

    def get_objective(self, name: str) -> Objective:
        """Return the objective of a task that has been added."""
        return read_objective(self._arrays, name)

    def add_task(self, name: str, train: Data | None, test: Data | None, objective: Objective) -> None:
        """Keep a new task's examples, and record it in the latest phase."""
        check_task_names([*self.tasks, name])
        self.tasks[name] = TaskEntry(number=len(self.tasks))
        cached = {}
        for split, data in zip(SPLITS, (train, test), strict=True):
            folder = self._get_inputs_folder(name, split)
            cached[split] = cache_inputs(data, f"the {split} data of task '{name}'", self._limit, objective, folder)
        check_targets(objective, cached["train"].targets, cached["test"].targets, f"task '{name}'")

        for split in SPLITS:
            self._put(Key.targets(name, split), cached[split].targets)
        self._put(Key(name, "index_test"), cached["test"].indices)
        self.tasks[name].test_digest = compute_checksum(self._get_inputs_folder(name, "test"))
        if objective is not CLASSIFICATION:
            self._put(Key(name, "objective"), objective.name)
        self._check_shared(name, objective)

        if len(self.tasks) == 1 and isinstance(self.handles[name].head, str | nn.Module):
            self._adopt_pool(name)
        self._record(name)
        self._check_overlap(name)

    def record_unlearned_heads(self, names: Iterable[str]) -> None:
        """Record the heads of the tasks that are not yet learned, and their scores on the training examples.

        The heads give forward transfer, and the scores let `onsets="best"` find the onsets of a stream.
        """
        for name in names:
            if self.handles[name].head is not None and self.tasks[name].onset is None:
                with suppress(Exception):  # Until its task comes, a head function may fail in any way.
                    self._record_unlearned_head(name)

    def advance(self, learned: Iterable[str]) -> None:
        """Record every task in a new phase, which is the onset of those just `learned`."""
        manifest = self.store.manifest
        manifest.phase = manifest.phase + 1
        manifest.training = False
        for name in learned:
            self._mark_onset(name)
        for name in self.tasks:
            self._record(name)
        self.record_unlearned_heads(self.tasks)

    def analyze_head(self, name: str, try_other_pools: bool = False) -> tuple[HeadAnalysis, np.ndarray]:
        """Analyse the task's head as the model uses it now. Return the analysis, and the class of each row."""
        handles = self.handles[name]
        assert handles.head is not None
        objective = self.get_objective(name)
        head = resolve_head(self.extractor.model, handles.head)
        batch = self._load_trial_batch(name)
        analysis = analyze_head(self.extractor, head, objective, batch, handles.forward, try_other_pools)
        named_classes = self._get_named_classes(name, head)
        return analysis, analysis.resolve_classes(name, named_classes, objective, self._load_train_targets(name))

    def check_head_ahead(self, name: str) -> InputError | None:
        """Refuse, before training, a head that exists and does not give the model's answers from a recorded layer.

        Return the problem of a head that cannot be read yet, since it may still be built or grown.
        """
        try:
            analysis, _ = self.analyze_head(name)
        except InputError as problem:
            return problem
        analysis.raise_if_unverified(name, self.extractor.layers)
        return None

    def get_head_module(self, name: str) -> nn.Module:
        """Return the task's head as a module, for repair to write to."""
        head = self.handles[name].head
        module = None if head is None else resolve_head(self.extractor.model, head)
        if not isinstance(module, nn.Module):
            raise InputError(f"Repair needs the head of task '{name}' as a module, or the name of one.")
        return module

    def get_writable_head(self, name: str, layer: str, module: nn.Module) -> tuple[WritableHead, Inputs]:
        """Wrap the `module` that holds the task's head, which reads `layer`. Also return a batch to test it on."""
        extractor = FeatureExtractor(self.extractor.model, layer, self.extractor.pool)
        extractor.pools = self.extractor.pools
        extractor.context = self.extractor.context
        batch = self._load_trial_batch(name)
        head = WritableHead.from_module(
            extractor,
            module,
            objective=self.get_objective(name),
            forward=self.handles[name].forward,
            task=name,
            batch=batch,
            targets=self._load_train_targets(name),
            named_classes=self._get_named_classes(name, module),
        )
        return head, batch

    def check_resumed(self, strictly: bool) -> None:
        """Check that the model still gives the stored features, on one batch of each task.

        A task that has lost its `forward` is always checked. The others are checked only `strictly`, which is for a
        model that should not have changed.
        """
        for name, task in self.tasks.items():
            lost_forward = task.own_forward and self.handles[name].forward is None
            if not lost_forward and not strictly:
                continue
            if self._measure_distance_from_stored(name) < _MAX_RESUME_DISTANCE:
                if lost_forward:
                    task.own_forward = False  # The model gives the same features without it.
            elif lost_forward:
                raise InputError(f"The resumed run needs forward= for task '{name}' again. Pass it to watch().")
            else:
                raise InputError(
                    f"The model does not give the features that {self.store.path} has for task '{name}' in its last "
                    "phase. Load the weights that it had then, and use the same pool= and forward=. If it was changed "
                    "on purpose, call snapshot() first."
                )

    @property
    def _arrays(self) -> Arrays:
        """The first layer's arrays, for what is the same in all layers."""
        return self.store.layer(self.extractor.layers[0])

    def _get_named_classes(self, name: str, head: nn.Module | HeadArrays) -> np.ndarray | None:
        """Return the class of each of the head's rows, if the user gave them. A resumed run remembers them."""
        task = self.tasks[name]
        classes = get_named_classes(head, self.handles[name].classes)
        if classes is None and task.named_classes and task.head_layers:
            return np.array(self.store.layer(task.head_layers[0])[Key(name, "classes")])
        return classes

    def _get_inputs_folder(self, name: str, split: Split) -> Path:
        return self.store.path / "inputs" / f"{self.tasks[name].number}-{split}"

    def _load_trial_batch(self, name: str) -> Inputs:
        return load_trial_batch(self._get_inputs_folder(name, "train"))

    def _load_train_targets(self, name: str) -> np.ndarray:
        return self._arrays[Key.targets(name, "train")]

    def _put(self, key: Key, array: ArrayLike, layers: list[str] | None = None) -> None:
        for layer in self.extractor.layers if layers is None else layers:
            self.store.put(layer, key, array)

    def _check_overlap(self, name: str) -> None:
        """Refuse now a task that a diagnosis would refuse, because its test examples are its training examples."""
        manifest = self.store.manifest
        if manifest.allow_overlap:
            return
        arrays = self.store.layer(self.extractor.layers[-1])
        train = arrays[Key(name, "train", manifest.phase)]
        test = arrays[Key(name, "test", manifest.phase)]
        find_leaked_rows(train, test, f"Task '{name}'")

    def _check_shared(self, name: str, objective: Objective) -> None:
        kinds = {self._load_train_targets(task).dtype.kind for task in self.tasks}
        if self.store.manifest.shared_head and (not objective.exclusive or len(kinds) > 1):
            raise InputError(
                f"Task '{name}' cannot share a head. A shared head needs classification tasks whose labels are all "
                "integers or all text."
            )

    def _adopt_pool(self, name: str) -> None:
        """Pool the head's layers as the head does. That can be changed only until something has been recorded."""
        with suppress(InputError):  # The head may not be built yet, and is checked again.
            analysis, _ = self.analyze_head(name, try_other_pools=True)
            if analysis.pool:
                pools = dict.fromkeys(analysis.layers, analysis.pool)
                self.extractor.pools = pools
                self.store.manifest.pools = pools

    def _mark_onset(self, name: str) -> None:
        """Make the present phase the task's onset, and note which layers its head reads."""
        manifest = self.store.manifest
        task = self.tasks[name]
        handles = self.handles[name]
        task.onset = manifest.phase
        task.named_classes = handles.classes is not None
        self._put(Key(name, "onset"), task.onset)
        if handles.head is None:
            return

        try:
            analysis, classes = self.analyze_head(name)
            analysis.raise_if_unverified(name, self.extractor.layers)
        except InputError as problem:  # Training is over, and an error would cost the user its result.
            warning = notice(Code.HEAD_NOT_RECORDED, [name], problem=str(problem))
            manifest.notice_records.append(warning.record())
            warn(warning)
            return
        task.head_layers = analysis.layers

        for earlier in manifest.learned:
            if self.tasks[earlier].onset != task.onset and self._is_replaced(earlier, name, classes):
                self.handles[earlier] = replace(self.handles[earlier], head=handles.head, classes=handles.classes)
        form = analysis.effective_map.form
        if form != AFFINE or task.merits:  # A task with scores from before its onset has a form stored, to be replaced.
            self._put(Key(name, "form"), form.name, analysis.layers)

    def _is_replaced(self, earlier: str, name: str, classes: np.ndarray) -> bool:
        """Tell whether an earlier task's module has left the model, and a head with these `classes` has taken over."""
        old_head = self.handles[earlier].head
        if not isinstance(old_head, nn.Module):
            return False
        if old_head in self.extractor.model.modules() or old_head is self.handles[name].head:
            return False
        shared_head = self.store.manifest.shared_head
        if shared_head is False or not (self.get_objective(earlier).exclusive and self.get_objective(name).exclusive):
            return False

        old_labels = set(self._load_train_targets(earlier).tolist())
        new_labels = set(self._load_train_targets(name).tolist())
        has_grown = False
        if self.tasks[earlier].head_layers:
            _, old_classes = self.analyze_head(earlier)
            has_grown = len(classes) > len(old_classes)
        if not old_labels <= set(classes.tolist()):
            return False
        return bool(shared_head) or (has_grown and old_labels.isdisjoint(new_labels))

    def _record(self, name: str) -> None:
        """Store a task's head, its features and the model's test logits for the present phase."""
        task = self.tasks[name]
        phase = self.store.manifest.phase
        reader = self._record_head(name) if task.onset is not None else None
        for split in SPLITS:
            batches = load_inputs(self._get_inputs_folder(name, split))
            features, predictions = self.extractor.extract_with_outputs(batches, self.handles[name].forward, reader)
            for layer, values in features.items():
                n_units = values.shape[1]
                if n_units > MAX_UNITS:
                    raise InputError(
                        f"Layer '{layer}' has {n_units} units, and the limit is {MAX_UNITS}. Pool the layer, or "
                        "choose a narrower one."
                    )
                self.store.put(layer, Key(name, split, phase), values)

            if reader is None or predictions is None:
                continue
            output_is_for_task = task.head_layers or task.own_output
            if split == "train" and phase == task.onset and not output_is_for_task:
                targets = np.array(self._load_train_targets(name))
                task.own_output = output_solves_task(reader.to_logits(predictions), reader.objective, targets)
            if split == "test" and output_is_for_task:
                layers = task.head_layers or self.extractor.layers[-1:]
                self._put(Key(name, "output", phase), reader.to_logits(predictions), layers)

    def _record_head(self, name: str) -> OutputReader | None:
        """Store the task's head as it is now. Return a reader of the model's own predictions, if it makes any."""
        task = self.tasks[name]
        phase = self.store.manifest.phase
        objective = self.get_objective(name)
        if task.head_layers:
            analysis, classes = self.analyze_head(name)
            self._put_head(name, analysis, classes, task.head_layers)
            return analysis.output_reader
        if phase != task.onset and not task.own_output:
            return None

        handles = self.handles[name]
        labels = objective.labels(self._load_train_targets(name))
        output_classes = get_named_classes(None, handles.classes) if handles.head is None else None
        batch = self._load_trial_batch(name)
        if output_classes is None or not np.isin(labels, output_classes).all():
            return find_model_output(self.extractor, objective, batch, handles.forward, labels)

        # The user says what the output's columns stand for, so it need not show that it solves the task.
        reader = find_model_output(self.extractor, objective, batch, handles.forward, np.arange(len(output_classes)))
        if reader is not None:
            task.own_output = True
            self._put(Key(name, "classes", phase), output_classes, self.extractor.layers[-1:])
        return reader

    def _put_head(self, name: str, analysis: HeadAnalysis, classes: np.ndarray, layers: list[str]) -> None:
        phase = self.store.manifest.phase
        head = self.handles[name].head
        assert head is not None
        # While the model answers another task, it does not show what it does to this head's logits.
        arrays = self.store.layer(layers[-1])
        earlier_module = HeadModule.load(arrays, name, phase - 1) if analysis.output_reader is None else None
        if earlier_module is not None and earlier_module.weight.shape == analysis.module_map.weight.shape:
            key = Key(name, "classes", phase - 1)
            classes = np.array(arrays[key if key in arrays else Key(name, "classes")])
        else:
            earlier_module = None
        for part, array in get_head_arrays(
            resolve_head(self.extractor.model, head), analysis, classes, earlier_module
        ).items():
            belongs_to_task = phase == self.tasks[name].onset and part not in MODULE_PARTS
            self._put(Key(name, part, None if belongs_to_task else phase), array, layers)

    def _record_unlearned_head(self, name: str) -> None:
        analysis, classes = self.analyze_head(name)
        phase = self.store.manifest.phase
        features_key = Key(name, "train", phase)
        if not analysis.layers or features_key not in self._arrays:
            return
        linear_map = analysis.effective_map
        features = self.store.layer(analysis.layers[-1])[features_key]
        self._put_head(name, analysis, classes, analysis.layers)
        self._put(Key(name, "form"), linear_map.form.name, analysis.layers)

        head = Readout.from_head(linear_map.weight, linear_map.bias, classes)
        score = self.get_objective(name).signed_score(
            head, linear_map.form.transform_features(features), self._load_train_targets(name)
        )
        self.tasks[name].merits[str(phase)] = score

    def _measure_distance_from_stored(self, name: str) -> float:
        """Measure how far one batch's features are from the stored ones, in the layer where they are farthest."""
        first_batch = islice(load_inputs(self._get_inputs_folder(name, "train")), 1)
        distances = []
        for layer, features in self.extractor.extract(first_batch, self.handles[name].forward).items():
            all_stored = self.store.layer(layer)[Key(name, "train", self.store.manifest.phase)]
            stored = np.array(all_stored[: max(len(features), 1000)], float)
            if stored.shape[1] != features.shape[1]:
                return np.inf
            # The second term keeps rounding from counting as a change, in features that hardly vary.
            variance = stored.var(0).sum() + 1e-3 * (stored**2).mean(0).sum()
            squared_distance = ((features - stored[: len(features)]) ** 2).sum(1).mean()
            distances.append(np.sqrt(squared_distance / (variance or 1.0)))
        return float(max(distances))
