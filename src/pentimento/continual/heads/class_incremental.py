"""Repair a class-incremental run: one head over all classes, with no hint at test time of an example's task."""

import json
from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from pentimento.common.linear import Readout, resize_columns
from pentimento.common.objectives.base import Objective
from pentimento.common.saved_heads import add_missing_classes
from pentimento.continual.heads.export import explain_not_saved, get_module_parameters, simulate_save_and_load
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.selection import SelectedHead, select_head
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.heads.validation import CandidateHead, ExampleScores, ValidationSet
from pentimento.continual.runs.classes import AllClasses
from pentimento.continual.runs.run import LearnedTask

# Beyond this many training examples, the probe over all classes is fitted to a sample, to bound its time.
MAX_PROBE_EXAMPLES = 60_000


class ClassIncrementalProblem:
    """A run at its last phase, as a choice among all the `classes` that it has seen."""

    def __init__(self, online_run: OnlineRun, classes: AllClasses) -> None:
        self.online_run = online_run
        self.run = online_run.run
        self.classes = classes
        self.tasks = self.run.learned
        self.last_phase = self.run.phases[-1]

    def get_live_head(self) -> Readout:
        """Return the model's own head, or its heads side by side. A class in several of them gets their mean."""
        model_head = self._get_model_head()
        if model_head is not None:
            return model_head.keep_classes(self.classes.seen)
        heads = [self.online_run.get_live_head(task).reorder_classes(task.labels) for task in self.tasks]
        n_units = heads[-1].weight.shape[1]
        weight = np.concatenate([resize_columns(head.weight, n_units) for head in heads])
        bias = np.concatenate([head.bias for head in heads])
        labels = np.concatenate(list(self.classes.labels.values()))
        return Readout(weight, bias, labels).merge_duplicate_classes()

    def build_repaired_head(self, tracker: Tracker) -> Readout:
        """Build the head of a tracker that has followed all tasks, with its rows in the order of the model's."""
        return tracker.shared_readout(self.classes.labels).reorder_classes(self.get_live_head().classes)

    def select_head(self, tracker: Tracker) -> SelectedHead:
        """Select the model's own head or the new one, in the shape of the model's own."""

        def build_head(source: Tracker) -> Readout:
            return self._simulate_save_and_load(self.build_repaired_head(source))

        get_fold_trackers = partial(self.online_run.follow_folds, tracker)
        candidates = {"new": CandidateHead(build_head, tracker, get_fold_trackers)}
        live_head = self._simulate_save_and_load(self.get_live_head())
        live_on_test = self._score_live_examples()
        return select_head(self.run, self.tasks, tracker, live_head, live_on_test, candidates, self.classes.relabel)

    def get_parameters(self, head: Readout | None) -> Readout:
        """Return what to save of a chosen head."""
        if head is not None and self._get_model_head() is None:
            return head  # It is made from separate heads, and has no module to go into.
        return get_module_parameters(self.run, self.tasks[-1], head)

    def fit_probe(self, seed: int) -> Readout:
        """Fit the upper reference: one probe on all tasks' training examples, up to `MAX_PROBE_EXAMPLES`."""
        n_examples = sum(len(task.targets["train"]) for task in self.tasks)
        n_classes = sum(len(task.labels) for task in self.tasks)
        max_per_class = n_examples if n_examples <= MAX_PROBE_EXAMPLES else MAX_PROBE_EXAMPLES // n_classes
        features = []
        targets = []
        for task in self.tasks:
            rows = task.sample(max(max_per_class, 10), seed)
            features.append(self.run.features(task, self.last_phase, "train", rows))
            targets.append(self.classes.relabel(task, task.targets["train"][rows]))
        return self.tasks[0].objective.probe(np.concatenate(features), np.concatenate(targets), seed, quick=True)

    def score_tasks(self, head: Readout) -> np.ndarray:
        """Compute each task's test score under `head`."""
        return np.array([self._score_examples(task, head).score for task in self.tasks])

    def score_live_model(self) -> np.ndarray:
        """Compute each task's test score under the model as it is: by its own output, where that covers all classes."""
        return np.array([scores.score for scores in self._score_live_examples()])

    def _score_live_examples(self) -> list[ExampleScores]:
        live_head = self.get_live_head()
        scores = []
        for task in self.tasks:
            output = self.run.output(task, self.last_phase) if self.classes.one_head else None
            if output is not None and np.isin(self.classes.seen, output[0].classes).all():
                readout, logits = output
                scores.append(self._score_examples(task, readout.keep_classes(self.classes.seen), logits))
            else:
                scores.append(self._score_examples(task, live_head))
        return scores

    def _simulate_save_and_load(self, head: Readout) -> Readout:
        """Put `head` in the place of the model's own, which may have rows for classes that are yet to come."""
        model_head = self._get_model_head()
        if model_head is None:
            return head
        task = self.tasks[-1]
        feature_mean = self.run.features(task, self.last_phase, "train").mean(0)
        return simulate_save_and_load(
            self.run, task, add_missing_classes(head, model_head.classes, task.form, feature_mean)
        )

    def _get_model_head(self) -> Readout | None:
        """Return the model's one head, if it has one with a row for every class."""
        head = self.online_run.get_live_head(self.tasks[-1])
        return head if self.classes.one_head and np.isin(self.classes.seen, head.classes).all() else None

    def _score_examples(self, task: LearnedTask, head: Readout, inputs: np.ndarray | None = None) -> ExampleScores:
        inputs = self.run.features(task, self.last_phase, "test") if inputs is None else inputs
        targets = self.classes.relabel(task, task.targets["test"])
        return ExampleScores.compute(head, ValidationSet.from_held_out(task.objective, inputs, targets))


def repair_all_classes(
    problem: ClassIncrementalProblem, tracker: Tracker, objective: Objective, seed: int
) -> xr.Dataset:
    """Select the head to save, and score every task under each candidate. `tracker` has followed all tasks."""
    task_names = [task.name for task in problem.tasks]
    new_head = problem.build_repaired_head(tracker)
    selected = problem.select_head(tracker)
    parameters = problem.get_parameters(selected.head)

    live_scores = problem.score_live_model()
    scores = {
        "live": live_scores,
        "continual": live_scores,  # No old head covers all classes.
        "repaired": problem.score_tasks(new_head),
        "saved": live_scores if selected.head is None else problem.score_tasks(selected.head),
        "diagnostic": problem.score_tasks(problem.fit_probe(seed)),
    }
    columns: dict[str, Sequence[object] | np.ndarray] = {
        **scores,
        "saved_head": [selected.name] * len(task_names),
        "bytes_kept": [tracker.nbytes(name) for name in task_names],
        "examples_kept": [len(tracker.get_exemplar_rows(name)) for name in task_names],
        "trust": [getattr(new_head, "trust", 1.0)] * len(task_names),
    }
    result = xr.Dataset({name: ("task", values) for name, values in columns.items()}, {"task": task_names})
    result["all_classes"] = xr.DataArray(np.mean(list(scores.values()), axis=1), {"score": list(scores)})
    result["shared_weight"] = (("shared_row", "unit"), parameters.weight)
    result["shared_bias"] = ("shared_row", parameters.bias)

    if problem.classes.renumbered:
        row_classes = [[task.name, label] for task in problem.tasks for label in task.labels.tolist()]
    else:
        row_classes = parameters.classes.tolist()
    result.attrs = {
        **objective.terms.attributes(),
        "exemplars": tracker.exemplars,
        "shared_classes": json.dumps(row_classes),
        "classes_seen": len(new_head.classes),
    }
    if np.isnan(parameters.bias).any():
        result.attrs["not_saved"] = explain_not_saved(problem.run, problem.tasks[-1:])
    return result
