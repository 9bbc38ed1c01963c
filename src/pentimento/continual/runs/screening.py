"""Read all of a run's features once, and refuse those from which a diagnosis or a repair would be wrong."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from pentimento.common import InputError, notice
from pentimento.common.objectives.base import convert_target_errors
from pentimento.continual.notices import Code
from pentimento.continual.runs.keys import Key
from pentimento.continual.runs.options import ReadOptions
from pentimento.continual.runs.order import OrderCheck
from pentimento.continual.runs.overlap import find_leaked_rows
from pentimento.continual.runs.run import Features, LearnedTask, Run
from pentimento.continual.runs.selection import get_readout_layer

_SCORE_TOLERANCE = 0.02  # Half precision alone moves a score by less.
_MAX_MATCHED_CLASSES = 1000


def screen_run(layers: Sequence[Run], options: ReadOptions) -> list[Run]:
    """Check the layers of one run, and return them without the test examples that are also training examples."""
    for run in layers:
        _check_features(run, options)
    readout_run = get_readout_layer(layers)
    if options.allow_overlap or (readout_run.manifest and readout_run.manifest.allow_overlap):
        return list(layers)
    for task in readout_run.learned:
        leaked = find_leaked_rows(*readout_run.load_splits(task, task.onset), f"{readout_run.name}, task '{task.name}'")
        if leaked.any():
            layers = [_drop_test_rows(run, task.name, leaked) for run in layers]
    return list(layers)


def output_matches_head(run: Run, task: LearnedTask, phase: int) -> bool:
    """Tell whether the model's own output, if the run has it, scores what the task's head scores in that phase."""
    output = run.output(task, phase)
    if output is None:
        return True
    head = run.live_head(task, phase)
    if head is None:
        return False
    targets = task.targets["test"]
    by_model = task.objective.score(*output, targets)
    by_head = task.objective.score(head, run.features(task, phase, "test"), targets)
    return bool(np.isclose(by_model, by_head, _SCORE_TOLERANCE, max(_SCORE_TOLERANCE, 2 / len(targets))))


def _check_features(run: Run, options: ReadOptions) -> None:
    for task in run.tasks:
        run.test_index(task)
        if not isinstance(task, LearnedTask):
            for phase in task.phases:
                run.load_splits(task, phase)
            continue
        # A recorder replays stored inputs, so its rows are always in order.
        order = OrderCheck(run, task) if options.check_order and run.manifest is None else None
        onset_units = 0
        for phase in task.phases:
            features = run.load_splits(task, phase)
            run.output(task, phase)
            if order is not None:
                order.add(phase, features)
            units = features.train.shape[1]
            if phase == task.onset:
                onset_units = units
                _check_head_at_onset(run, task, features)
            elif phase > task.onset and units != onset_units and not options.resize_heads:
                raise InputError(
                    f"{run.name}: in layer '{run.layer}', '{Key(task.name, 'train', phase)}' has {units} units and "
                    f"the onset had {onset_units}, so the old head cannot read it. If units were only added or "
                    "removed at the end, give --resize-heads (resize_heads=True). Otherwise, record pruned units as "
                    "zeros, or record a layer whose width does not change."
                )


def _check_head_at_onset(run: Run, task: LearnedTask, features: Features) -> None:
    """Refuse a head that is not the model's, or whose rows answer other classes than they are taken to."""
    head = run.head(task, task.onset)
    if head is None:
        return
    key = task.heads[task.onset]
    if not output_matches_head(run, task, task.onset):
        raise InputError(
            f"{run.name}: at onset, '{key}' does not give the score of '{Key(task.name, 'output', task.onset)}'. "
            "Check that both come from the model, with the same examples and classes in the same order, or leave the "
            "wrong one out with --ignore-keys (ignore_keys=)."
        )
    targets = task.targets["train"]
    named = key.sibling("classes") in run.arrays or Key(task.name, "classes") in run.arrays
    if named or not task.objective.exclusive or len(task.labels) > min(len(targets) / 10, _MAX_MATCHED_CLASSES):
        return
    counts = np.zeros((len(task.labels), len(task.labels)))  # (rows of the head, labels)
    np.add.at(counts, (head.predict(features.train), targets), 1 / len(targets))
    rows, labels = linear_sum_assignment(counts, maximize=True)
    as_given = np.trace(counts)
    reordered = counts[rows, labels].sum()
    baseline = max(as_given, counts.sum(0).max())  # Or the commonest class, if that scores more.
    if reordered - baseline > max(0.15, (1 - baseline) / 2):
        raise InputError(
            f"{run.name}: at onset, '{key}' gets {as_given:.0%} of the training examples right, and {reordered:.0%} "
            f"if its rows stand for the labels {labels[:12].tolist()}. Give the label of each row as "
            f"'{Key(task.name, 'classes')}'."
        )


def _drop_test_rows(run: Run, name: str, leaked: np.ndarray) -> Run:
    tasks = list(run.tasks)
    task_index = [task.name for task in tasks].index(name)
    task = tasks[task_index]
    targets = {**task.targets, "test": task.targets["test"][~leaked]}
    with convert_target_errors(
        f"{run.name}: the test data of '{name}', without the examples that are also training examples,"
    ):
        task.objective.check(targets["test"], targets["train"])
    tasks[task_index] = replace(task, targets=targets)
    left_out = notice(Code.OVERLAP_LEFT_OUT, [name], count=int(leaked.sum()))
    arrays = run.arrays.select_rows(name, "test", ~leaked)
    return replace(run, arrays=arrays, tasks=tasks, notices=[*run.notices, left_out])
