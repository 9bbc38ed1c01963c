"""Give the old tasks of a recorded run new heads: `pentimento.realign`."""

from collections.abc import Sequence

import xarray as xr

from pentimento.common import InputError, Progress, notice
from pentimento.common.checks import check_integer, check_seed
from pentimento.common.results import add_metadata
from pentimento.continual.diagnose import get_stream_notices
from pentimento.continual.heads.accuracy_matrix import replace_final_scores, score_live_matrix
from pentimento.continual.heads.class_incremental import ClassIncrementalProblem, repair_all_classes
from pentimento.continual.heads.online_run import OnlineRun
from pentimento.continual.heads.score import repair_run
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.notices import Code
from pentimento.continual.runs.calls import Call
from pentimento.continual.runs.classes import has_one_head, merge_task_classes
from pentimento.continual.runs.digests import get_training_settings, identify_run
from pentimento.continual.runs.options import Onsets, ReadOptions
from pentimento.continual.runs.screening import screen_run
from pentimento.continual.runs.selection import (
    choose_objective,
    filter_by_objective,
    get_layer,
    get_stand_in_notices,
    is_shared,
    looks_shared,
    override_objective,
)
from pentimento.continual.runs.sources import Source, open_runs


def realign(
    run: Source,
    *,
    exemplars: int = 0,
    shared_head: bool | None = None,
    same_classes: bool | None = None,
    layer: str | None = None,
    objective: str | None = None,
    seed: int = 0,
    onsets: Onsets = None,
    ignore_keys: str | Sequence[str] = (),
    allow_overlap: bool = False,
    check_order: bool = True,
    resize_heads: bool = False,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Fit new heads for the old tasks of a recorded run, to suit the network as it is at the last phase.

    The repair sees each task's training features at its own onset, the current task's before and after each
    phase, and the stored examples. The new head, or the old one, then replaces the live head only if it is clearly
    better on the task's training examples at the last phase. Nothing is fitted to test examples, but the live head
    also stays if they show the other to be clearly worse.

    Args:
        run: As for `diagnose`. It needs each task's features from the phase before its onset too.
        exemplars: How many examples to store of each class, label, or quintile of a regression's targets.
        shared_head: Make one head over all classes seen, even from separate heads, and score all tasks by it, with
            no hint of an example's task. None makes a head for each old task; and if the model has one head, that too.
        same_classes: Whether a label that several tasks have is one class. It is needed if separate heads have labels
            in common.
        layer: The layer to read out; by default the one that the heads read.
        objective, seed, onsets, ignore_keys, allow_overlap, check_order, resize_heads, progress: As for `diagnose`.

    Returns:
        A dataset by task: the `weight` and `bias` to save (see `save_heads`), and which head that is, `saved_head`;
        the scores `live`, `continual`, `repaired` (within the budget), `saved` and `diagnostic`; the new head's
        share in the repair, `trust`; and `bytes_kept`, `examples_kept` and `test_examples`. One head over all
        classes is `shared_weight` and `shared_bias`, and its mean scores over the tasks are `all_classes`.
        `repaired_matrix` has the model's scores by (learned_task, phase), with the repair's at the last phase.
    """
    exemplars = check_integer("exemplars", exemplars)
    seed = check_seed(seed)
    options = ReadOptions(
        onsets=onsets,
        ignore_keys=ignore_keys,
        allow_overlap=allow_overlap,
        check_order=check_order,
        resize_heads=resize_heads,
    )
    (layers,) = open_runs([run], options)
    (full_run,) = screen_run([get_layer(layers, layer)], options)
    full_run = override_objective(full_run, objective)
    chosen_objective = choose_objective([full_run], objective)
    scored_run = filter_by_objective(full_run, chosen_objective)
    needs_shared_head = has_one_head(full_run) if shared_head is None else shared_head
    if same_classes is not None and not needs_shared_head:
        raise InputError("--same-classes (same_classes=) only applies to a shared head. Add --shared-head.")

    # Tasks with another objective are not scored, but their features still show the drift.
    online_run = OnlineRun(full_run, seed)
    classes = merge_task_classes(full_run, same_classes) if needs_shared_head else None
    tracker = online_run.follow(Tracker(exemplars), progress)
    notices = [*scored_run.notices, *get_stand_in_notices(scored_run), *get_stream_notices([full_run])]

    if scored_run.manifest:
        shared = is_shared(scored_run, None)
    else:
        shared = chosen_objective.exclusive and looks_shared(scored_run)

    result = xr.Dataset()
    if not shared_head:  # A head for each old task.
        result = repair_run(online_run, tracker, chosen_objective, seed, shared)
        final_scores = result["repaired"]
        if shared or classes is not None:
            notices.append(notice(Code.REPAIRED_WITHIN_TASKS))
    if classes is not None:  # One head over all classes.
        problem = ClassIncrementalProblem(online_run, classes)
        shared_result = repair_all_classes(problem, online_run.add_last_tasks(tracker), chosen_objective, seed)
        final_scores = shared_result["repaired"]
        if shared_head:
            result = shared_result
        else:
            result = result.assign(shared_result.drop_dims("task")).assign_attrs(shared_result.attrs)

    # A comparison sets the repaired run beside other methods.
    is_one_head = classes.one_head if classes is not None else shared
    matrix = score_live_matrix(online_run, scored_run, shared=is_one_head, all_classes=classes is not None)
    result["repaired_matrix"] = replace_final_scores(matrix, final_scores.to_series().to_dict())
    result["onset"] = ("learned_task", [task.onset for task in scored_run.learned])
    result.attrs |= identify_run(scored_run)

    n_test_examples = {task.name: len(task.targets["test"]) for task in scored_run.learned}
    result["test_examples"] = ("task", [n_test_examples[name] for name in result["task"].values])
    choices = {"shared_head": shared_head, "same_classes": same_classes, "layer": layer, "objective": objective}
    result.attrs |= Call.record([run], options, seed=seed, **choices).attributes()

    settings = {
        "run": full_run.name,
        "layer": full_run.layer,
        "exemplars": exemplars,
        "seed": seed,
        "shared_head": bool(shared_head),
        **get_training_settings(scored_run),
    }
    return add_metadata(result, "repair", settings, notices)
