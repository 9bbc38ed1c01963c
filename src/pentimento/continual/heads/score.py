"""Score finished repairs on test data, which the repair itself never sees."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from pentimento.common.linear import Readout
from pentimento.common.objectives.base import Objective
from pentimento.common.saved_heads import heads_dataset
from pentimento.continual.heads.class_incremental import ClassIncrementalProblem
from pentimento.continual.heads.export import explain_not_saved, get_module_parameters
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.selection import score_live_head, select_task_head
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.runs.classes import merge_task_classes
from pentimento.continual.runs.run import LearnedTask, Run
from pentimento.continual.runs.selection import filter_by_objective

# The numbers of exemplars per class for which a diagnosis reports what repair recovers.
BUDGETS = (0, 1, 5, 20)
# In a wider layer the statistics are so large that only those of one budget are kept in memory at a time.
_MAX_UNITS_TO_SHARE_WORK = 2048


def score_at_last_phase(run: Run, task: LearnedTask, readout: Readout, shared: bool = False) -> float:
    """Compute the task's test score at the last phase. A `shared` head chooses among the task's own classes."""
    features = run.features(task, run.phases[-1], "test")
    if shared:
        readout = readout.keep_classes(task.labels)
    return task.objective.score(readout, features, task.targets["test"])


def fit_final_probe(run: Run, task: LearnedTask, seed: int) -> Readout:
    """Fit the upper reference: a probe on all of the task's training examples at the last phase."""
    return task.objective.probe(run.load_splits(task, run.phases[-1]).train, task.targets["train"], seed)


def repair_run(
    online_run: OnlineRun, tracker: Tracker, objective: Objective, seed: int, shared: bool = False
) -> xr.Dataset:
    """Choose the head to save for each old task that has `objective`, and score every candidate at the last phase."""
    run = filter_by_objective(online_run.run, objective)
    heads = {}
    rows = []
    for task in run.old_tasks:
        new_head = tracker.readout(task.name)
        selected = select_task_head(online_run, task, tracker, shared)
        heads[task.name] = get_module_parameters(run, task, selected.head)
        live_score = score_live_head(online_run, task, shared).score
        rows.append(
            {
                "live": live_score,
                "continual": score_at_last_phase(run, task, online_run.get_onset_head(task), shared),
                "repaired": score_at_last_phase(run, task, new_head, shared),
                "saved": live_score if selected.head is None else score_at_last_phase(run, task, selected.head),
                "diagnostic": score_at_last_phase(run, task, fit_final_probe(run, task, seed)),
                "saved_head": selected.name,
                "trust": getattr(new_head, "trust", 1.0),
                "bytes_kept": tracker.nbytes(task.name),
                "examples_kept": len(tracker.get_exemplar_rows(task.name)),
            }
        )
    columns = {name: ("task", [row[name] for row in rows]) for name in rows[0]}
    result = heads_dataset(heads).assign(columns)
    if result["bias"].isnull().all("row").any():
        result.attrs["not_saved"] = explain_not_saved(run, run.old_tasks)
    return result.assign_attrs(objective.terms.attributes(), exemplars=tracker.exemplars)


def score_exemplar_budgets(online_runs: Sequence[OnlineRun], objective: Objective, shared: bool = False) -> xr.Dataset:
    """Repair some repetitions with each number of exemplars in `BUDGETS`. No head is checked on old examples.

    Returns:
        By the number of exemplars: the mean score after repair, the least gain of any task over the live model, and the
        mean bytes of a task's statistics. With a `shared` head, also the mean score of all tasks among all classes,
        before and after repair.
    """
    tables: dict[int, list[np.ndarray]] = {n_exemplars: [] for n_exemplars in BUDGETS}
    all_class_scores: dict[int, list[float]] = {n_exemplars: [] for n_exemplars in BUDGETS}
    live_scores = []
    for online_run in online_runs:
        problem = None
        if shared:
            problem = ClassIncrementalProblem(online_run, merge_task_classes(online_run.run, same=True))
            live_scores.append(problem.score_live_model().mean())
        for tracker in _follow_budgets(online_run):
            tables[tracker.exemplars].append(_score_repaired_tasks(online_run, tracker, objective, shared))
            if problem is not None:
                head = problem.build_repaired_head(online_run.add_last_tasks(tracker))
                all_class_scores[tracker.exemplars].append(problem.score_tasks(head).mean())

    summaries = []
    for budget_tables in tables.values():
        mean_score, _, mean_bytes = np.mean([table.mean(0) for table in budget_tables], axis=0)
        least_gain = min(table[:, 1].min() for table in budget_tables)
        summaries.append({"repaired": mean_score, "repair_least_gain": least_gain, "repair_bytes": mean_bytes})

    variables = {name: ("exemplars", [summary[name] for summary in summaries]) for name in summaries[0]}
    result = xr.Dataset(variables, {"exemplars": list(BUDGETS)})
    if shared:
        result["repaired_all_classes"] = ("exemplars", np.mean(list(all_class_scores.values()), axis=1))
        result["live_all_classes"] = np.mean(live_scores)
    return result


def _follow_budgets(online_run: OnlineRun) -> Iterator[Tracker]:
    """Yield a tracker that is up to date for each of the `BUDGETS`."""
    run = online_run.run
    n_units = run.features(run.old_tasks[0], run.phases[-1], "test").shape[1]
    if n_units > _MAX_UNITS_TO_SHARE_WORK:
        for n_exemplars in BUDGETS:
            yield online_run.follow(Tracker(n_exemplars))
        return
    trackers = [Tracker(n_exemplars) for n_exemplars in BUDGETS]
    online_run.follow_together(trackers)
    yield from trackers


def _score_repaired_tasks(online_run: OnlineRun, tracker: Tracker, objective: Objective, shared: bool) -> np.ndarray:
    """Return (old tasks, 3): each task's score after repair, its gain over the live model, and its bytes."""
    run = filter_by_objective(online_run.run, objective)
    readouts = tracker.readouts()
    rows = []
    for task in run.old_tasks:
        score = score_at_last_phase(run, task, readouts[task.name], shared)
        gain = objective.terms.sign * (score - score_live_head(online_run, task, shared).score)
        rows.append((score, gain, tracker.nbytes(task.name)))
    return np.array(rows)
