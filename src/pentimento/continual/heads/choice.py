"""Choose which head of a recorded run is saved. It uses all old examples, so it is no part of any budget's score."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from pentimento.common.linear import Readout, resized
from pentimento.common.saved_heads import with_idle_rows
from pentimento.continual.heads.budget import Budget
from pentimento.continual.heads.check import NOT_STORED, CheckSet, NewHead, Tallies, clearly_better
from pentimento.continual.heads.loadable import as_loaded
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.run import Learned, Run
from pentimento.continual.runs.screening import output_matches_head

_VETO = 3.0  # Standard errors by which the model as it is must win on the test examples, to overrule the choice.


class Choice(NamedTuple):
    """Which head is kept, `"live"`, `"old"` or `"new"`, and its weights. None if the run lacks the live head's."""

    name: str
    head: Readout | None


def choose_head(
    run: Run,
    tasks: Sequence[Learned],
    tracker: Tracker,
    live: Readout,
    live_on_test: Sequence[Tallies],
    candidates: Mapping[str, NewHead],
    relabel: Callable[[Learned, np.ndarray], np.ndarray] = lambda task, targets: targets,
) -> Choice:
    """Keep the `live` head of some `tasks`, unless the best candidate is clearly better on their training examples.

    The test examples can only overrule that, so that no head is saved which they show to be clearly worse. Where
    the run has the model's output but not the head that gave it, they are all there is to check on.
    """
    last = run.phases[-1]
    live_on_train = []
    on_train: dict[str, list[Tallies]] = {name: [] for name in candidates}
    for task in tasks:
        examples = _training_examples(run, task, tracker)
        examples = examples._replace(targets=relabel(task, examples.targets))
        live_on_train.append(Tallies.of(live, examples))
        for name, candidate in candidates.items():
            on_train[name].append(candidate.tallies(examples))
    best = max(candidates, key=lambda name: sum(tallies.merit for tallies in on_train[name]))
    challenger = Choice(best, candidates[best].head)

    on_test = []
    for task in tasks:
        features = run.features(task, last, "test")
        examples = CheckSet.unseen(task.objective, features, relabel(task, task.targets["test"]))
        on_test.append(candidates[best].tallies(examples))
    if not all(output_matches_head(run, task, last) for task in tasks):
        return challenger if clearly_better(on_test, live_on_test) else Choice("live", None)
    if clearly_better(on_train[best], live_on_train) and not clearly_better(live_on_test, on_test, _VETO):
        return challenger
    return Choice("old" if run.head_removed else "live", live)


def choose_task_head(budget: Budget, task: Learned, tracker: Tracker, shared: bool) -> Choice:
    """Choose among one task's live, old and new head. Under a `shared` head, each answers only the task's classes."""
    run = budget.run
    live = budget.live_head(task, shared)
    centre = run.features(task, run.phases[-1], "train").mean(0)

    def in_place_of_live(head: Readout) -> Readout:
        head = head.only(task.labels if shared else live.classes)
        head = Readout(resized(head.weight, len(centre)), head.bias, head.classes)
        return as_loaded(run, task, with_idle_rows(head, live.classes, task.form, centre))

    folds = partial(budget.follow_folds, tracker)
    candidates = {
        "old": NewHead(lambda _: in_place_of_live(budget.old_head(task)), tracker, folds),
        "new": NewHead(lambda fitted: in_place_of_live(fitted.readout(task.name)), tracker, folds),
    }
    live_on_test = [live_tallies(budget, task, shared)]
    return choose_head(run, [task], tracker, in_place_of_live(live), live_on_test, candidates)


def live_tallies(budget: Budget, task: Learned, shared: bool) -> Tallies:
    """Score the model as it is on the task's test examples: by its own output, where the run has that."""
    run = budget.run
    last = run.phases[-1]
    head, inputs = run.output(task, last) or (budget.live_head(task, shared), run.features(task, last, "test"))
    head = head.only(task.labels) if shared else head
    return Tallies.of(head, CheckSet.unseen(task.objective, inputs, task.targets["test"]))


def _training_examples(run: Run, task: Learned, tracker: Tracker) -> CheckSet:
    """Leave out the stored examples, which saves their cross-validation, unless they are most of their group."""
    targets = task.targets["train"]
    folds = np.full(len(targets), NOT_STORED)
    folds[tracker.rows(task.name)] = tracker.folds(task.name)
    groups = task.objective.groups(targets).numbers
    unseen = folds == NOT_STORED
    mostly_stored = np.bincount(groups, unseen) < np.bincount(groups) / 2
    rows = unseen | mostly_stored[groups]
    return CheckSet(task.objective, run.features(task, run.phases[-1], "train")[rows], targets[rows], folds[rows])
