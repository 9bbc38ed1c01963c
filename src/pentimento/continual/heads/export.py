"""Turn a readout of a recorded run into the parameters of the head's module, and back."""

from collections.abc import Sequence

import numpy as np

from pentimento.common.linear import Readout, fold_bias_into_weight
from pentimento.common.saved_heads import reshape_for_saving
from pentimento.continual.runs.head_module import MIN_GAIN, HeadModule
from pentimento.continual.runs.run import LearnedTask, Run


def simulate_save_and_load(run: Run, task: LearnedTask, head: Readout) -> Readout:
    """Return what the model computes once `head` has been saved and loaded, which its module may not hold exactly."""
    module = _load_into_module(run, task, head)
    return head if module is None else Readout.from_head(*module.compute_effective_head(), head.classes)


def get_module_parameters(run: Run, task: LearnedTask, head: Readout | None) -> Readout:
    """Return the weight and bias to load into the task's module, so that the model answers as `head` does.

    They are NaN if there is no such head, or the run does not say what the model does to the module's logits.
    """
    if head is None or _lacks_module(run, task):
        return Readout(np.full((1, 1), np.nan), np.full(1, np.nan), task.labels[:0])
    module = _load_into_module(run, task, head)
    if module is None:
        return _to_saved_shape(run, task, head)
    if len(module.rows) != len(head.classes):  # One logit tells two classes apart.
        return Readout(module.weight, module.bias, head.classes)
    classes = np.full(len(module.bias), None, object)  # The model may use only some of the rows.
    classes[module.rows] = head.classes.tolist()
    return Readout(module.weight, module.bias, classes)


def explain_not_saved(run: Run, tasks: Sequence[LearnedTask]) -> str:
    """Explain why `get_module_parameters` has nothing for some of these tasks."""
    if any(_lacks_module(run, task) for task in tasks):
        return (
            "The model transforms its head's logits, and the release that recorded this run did not store the "
            "transformation, so it would be applied twice to a saved head. Resume the run with "
            "Recorder(resume=True), call snapshot(), and repair again."
        )
    return "No new head is clearly better than the model's own output, so the model's head should stay as it is."


def _lacks_module(run: Run, task: LearnedTask) -> bool:
    """Tell whether an earlier release saw the model change this head's logits, and did not record how."""
    records = run.manifest.notice_records if run.manifest else []
    changed = any(record["code"] == "head_finished" and task.name in record["about"] for record in records)
    return changed and run.head_module(task) is None


def _to_saved_shape(run: Run, task: LearnedTask, head: Readout) -> Readout:
    units = run.features(task, run.phases[-1], "test").shape[1]
    single_logit = task.objective.exclusive and run.head_rows(task) == 1 and len(head.classes) == 2
    return reshape_for_saving(head, units, single_logit=single_logit)


def _load_into_module(run: Run, task: LearnedTask, head: Readout) -> HeadModule | None:
    """Return the task's module with the parameters that come nearest to `head`, if the run describes it."""
    module = run.head_module(task)
    if module is None:
        return None
    head = _to_saved_shape(run, task, head)
    if not module.bias_gain.any():  # Move what the module cannot add into its weight, as far as the features allow.
        features = run.features(task, run.phases[-1], "train")
        constant_direction = np.linalg.lstsq(features, np.ones(len(features)), rcond=1e-4)[0]
        missing_bias = np.where(np.abs(module.weight_gain) > MIN_GAIN, head.bias - module.offset, 0)
        head = fold_bias_into_weight(Readout(head.weight, missing_bias, head.classes), constant_direction)
    return module.with_effective_head(head.weight, head.bias)
