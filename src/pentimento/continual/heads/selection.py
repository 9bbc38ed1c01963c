"""Select which head of a recorded run is saved.

The selection uses all old examples, so it has no part in the score that is reported for a budget of exemplars.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pentimento.common.linear import Readout, resize_columns
from pentimento.common.saved_heads import add_missing_classes
from pentimento.continual.heads.export import simulate_save_and_load
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.heads.validation import (
    NOT_STORED,
    CandidateHead,
    ExampleScores,
    ValidationSet,
    is_significantly_better,
)
from pentimento.continual.runs.run import LearnedTask, Run
from pentimento.continual.runs.screening import output_matches_head

# By how many standard errors the live head must win on the test examples, to overrule the selection.
_TEST_VETO_MARGIN = 3.0


class SelectedHead(NamedTuple):
    """The head to keep. Its `name` is "live", "old" or "new", and `head` is None if the run lacks its weights."""

    name: str
    head: Readout | None


def select_head(
    run: Run,
    tasks: Sequence[LearnedTask],
    tracker: Tracker,
    live: Readout,
    live_on_test: Sequence[ExampleScores],
    candidates: Mapping[str, CandidateHead],
    relabel: Callable[[LearnedTask, np.ndarray], np.ndarray] = lambda task, targets: targets,
) -> SelectedHead:
    """Keep the `live` head of some `tasks`, unless the best candidate is clearly better on their training examples.

    The test examples can only overrule that, so that no head is saved which they show to be clearly worse. Where
    the run has the model's output but not the head that gave it, they are all there is to check on.
    """
    last_phase = run.phases[-1]
    live_on_train = []
    candidates_on_train: dict[str, list[ExampleScores]] = {name: [] for name in candidates}
    for task in tasks:
        examples = _build_validation_set(run, task, tracker)
        examples = examples._replace(targets=relabel(task, examples.targets))
        live_on_train.append(ExampleScores.compute(live, examples))
        for name, candidate in candidates.items():
            candidates_on_train[name].append(candidate.cross_validate(examples))
    best_name = max(candidates, key=lambda name: sum(scores.signed_score for scores in candidates_on_train[name]))
    best = candidates[best_name]

    best_on_test = []
    for task in tasks:
        features = run.features(task, last_phase, "test")
        examples = ValidationSet.from_held_out(task.objective, features, relabel(task, task.targets["test"]))
        best_on_test.append(best.cross_validate(examples))

    live_head_is_known = all(output_matches_head(run, task, last_phase) for task in tasks)
    if not live_head_is_known:
        if is_significantly_better(best_on_test, live_on_test):
            return SelectedHead(best_name, best.head)
        return SelectedHead("live", None)

    wins_on_train = is_significantly_better(candidates_on_train[best_name], live_on_train)
    if wins_on_train and not is_significantly_better(live_on_test, best_on_test, _TEST_VETO_MARGIN):
        return SelectedHead(best_name, best.head)
    return SelectedHead("old" if run.head_removed else "live", live)


def select_task_head(online_run: OnlineRun, task: LearnedTask, tracker: Tracker, shared: bool) -> SelectedHead:
    """Select among a task's live, old and new head. Under a `shared` head, each predicts only the task's classes."""
    run = online_run.run
    live_head = online_run.get_live_head(task, shared)
    feature_mean = run.features(task, run.phases[-1], "train").mean(0)

    def fit_into_model(head: Readout) -> Readout:
        head = head.keep_classes(task.labels if shared else live_head.classes)
        head = Readout(resize_columns(head.weight, len(feature_mean)), head.bias, head.classes)
        return simulate_save_and_load(run, task, add_missing_classes(head, live_head.classes, task.form, feature_mean))

    get_fold_trackers = partial(online_run.follow_folds, tracker)
    candidates = {
        "old": CandidateHead(lambda _: fit_into_model(online_run.get_onset_head(task)), tracker, get_fold_trackers),
        "new": CandidateHead(
            lambda fold_tracker: fit_into_model(fold_tracker.readout(task.name)), tracker, get_fold_trackers
        ),
    }
    live_on_test = [score_live_head(online_run, task, shared)]
    return select_head(run, [task], tracker, fit_into_model(live_head), live_on_test, candidates)


def score_live_head(online_run: OnlineRun, task: LearnedTask, shared: bool) -> ExampleScores:
    """Score the model as it is on the task's test examples: by its own output, where the run has that."""
    head, inputs = online_run.get_live_readout(task, shared, online_run.run.phases[-1])
    if shared:
        head = head.keep_classes(task.labels)
    return ExampleScores.compute(head, ValidationSet.from_held_out(task.objective, inputs, task.targets["test"]))


def _build_validation_set(run: Run, task: LearnedTask, tracker: Tracker) -> ValidationSet:
    """Take the task's training examples at the last phase.

    The exemplars are left out, which saves their cross-validation, unless they are most of their group.
    """
    targets = task.targets["train"]
    folds = np.full(len(targets), NOT_STORED)
    folds[tracker.get_exemplar_rows(task.name)] = tracker.get_exemplar_folds(task.name)
    groups = task.objective.groups(targets).numbers
    unseen = folds == NOT_STORED
    mostly_stored = np.bincount(groups, unseen) < np.bincount(groups) / 2
    rows = unseen | mostly_stored[groups]
    return ValidationSet(task.objective, run.features(task, run.phases[-1], "train")[rows], targets[rows], folds[rows])
