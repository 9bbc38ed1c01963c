"""`pentimento.realign`."""

from collections.abc import Sequence

import xarray as xr

from pentimento.common import InputError, Progress, notice
from pentimento.common.checks import check_seed, whole_number
from pentimento.common.results import stamp
from pentimento.continual.diagnose import stream_notices
from pentimento.continual.heads.budget import Budget
from pentimento.continual.heads.one_head import OneHead, repair_all_classes
from pentimento.continual.heads.score import repair_run
from pentimento.continual.heads.tracker import Tracker
from pentimento.continual.notices import Code
from pentimento.continual.runs.classes import all_classes, has_one_head
from pentimento.continual.runs.options import Onsets, ReadOptions
from pentimento.continual.runs.screening import screened
from pentimento.continual.runs.selection import (
    common_objective,
    is_shared,
    looks_shared,
    named_layer,
    rescored,
    scored_by,
    stand_in_notices,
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
    """New readouts for the old tasks of a recorded run, fit for the network as it is at the last phase.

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
        share in the repair, `trust`; and `bytes_kept` and `examples_kept`. One head over all classes is
        `shared_weight` and `shared_bias`, and its mean scores over the tasks are `all_classes`.
    """
    exemplars, seed = whole_number("exemplars", exemplars), check_seed(seed)
    options = ReadOptions(
        onsets=onsets,
        ignore_keys=ignore_keys,
        allow_overlap=allow_overlap,
        check_order=check_order,
        resize_heads=resize_heads,
    )
    (whole,) = screened([named_layer(open_runs([run], options)[0], layer)], options)
    whole = rescored(whole, objective)
    chosen = common_objective([whole], objective)
    scored = scored_by(whole, chosen)
    one_head = has_one_head(whole) if shared_head is None else shared_head
    if same_classes is not None and not one_head:
        raise InputError("--same-classes (same_classes=) is for one head over all tasks: add --shared-head.")
    budget, classes = Budget(whole, seed), all_classes(whole, same_classes) if one_head else None
    tracker = budget.follow(Tracker(exemplars), progress)
    notices = [*scored.notices, *stand_in_notices(scored), *stream_notices([whole])]

    result = xr.Dataset()
    if not shared_head:
        shared = is_shared(scored, None) if scored.manifest else chosen.exclusive and looks_shared(scored)
        result = repair_run(budget, tracker, chosen, seed, shared)
        if shared or classes is not None:
            notices.append(notice(Code.REPAIRED_WITHIN_TASKS))
    if classes is not None:
        joint = repair_all_classes(OneHead(budget, classes), budget.with_latest(tracker), chosen, seed)
        result = joint if shared_head else result.assign(joint.drop_dims("task")).assign_attrs(joint.attrs)
    settings = {"run": whole.name, "layer": whole.layer, "exemplars": exemplars, "seed": seed}
    return stamp(result, "repair", settings | {"shared_head": bool(shared_head)}, notices)
