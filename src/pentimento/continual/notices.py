"""The notices about recorded runs: their recording, diagnosis, comparison and repair."""

from enum import unique

from pentimento.common.notices import Wording

REPAIR_NOT_REQUESTED = "It was not asked for."
"""The attribute `repair_skipped` of a diagnosis with `repair=False`."""


@unique
class Code(Wording):
    """What each notice says. Each stands beside a right result; input that would give a wrong one is refused."""

    # Runs
    CONSTANT_TARGETS = (
        "{n:Column|Columns} {about} of '{key}' never {n:varies|vary}, so {n:it is|they are} left out of the score."
    )
    OVERLAP_LEFT_OUT = (
        "{count:,} test examples of {about} have the same features as a training example, and were left out of every "
        "score. To keep them, pass --allow-overlap (allow_overlap=True)."
    )
    EARLIER_RELEASE = "When an earlier release recorded {about}, {problem}."

    # Diagnosis
    NOT_CONVERGED = "The {n:probe|probes} for {about} did not converge."
    FEW_EXAMPLES = (
        "{n:Task|Tasks} {about} {n:has|have} too few training examples ({examples}) to determine a rotation of "
        "{n:its|their} features. Rigid misalignment and deformation cannot be separated reliably, so use only their "
        "sum."
    )
    PROBE_STANDS_IN = (
        "The run has no linear head for {about}, so a linear probe that was fitted at onset stands in for "
        "{n:it|them}. The decomposition describes the loss of that probe."
    )
    LOOKS_SHARED = (
        "The tasks seem to share one head. Pass --shared-head (shared_head=True) to report confusion between tasks "
        "separately."
    )
    SPIKES = (
        "A few training examples of {about} are outliers, with far larger features than the rest. They were left out "
        "of the probes, the alignment and the similarity measures. All test examples are still scored."
    )
    HEAD_AT_FLOOR = (
        "At onset the {n:head|heads} of {about} did not score clearly better than a constant prediction, so there "
        "was little to lose."
    )
    PROBE_AT_FLOOR = (
        "At the end, a linear probe for {about} does not score clearly better than a constant prediction, so there "
        "is no evidence that any information is left in the network."
    )
    IMBALANCED = (
        "In {about}, the majority class alone scores far above chance, which hides losses in the other classes. Pass "
        "--objective balanced (objective='balanced') to weight all classes equally."
    )

    # Comparison
    OTHER_EXAMPLES = (
        "{first!r} and {second!r} were not scored on the same examples or animals, so they are compared unpaired."
    )
    NOT_IDENTIFIED = (
        "{about} {n:has|have} results from an earlier release, which do not identify their test examples, so "
        "{n:it is|they are} compared unpaired. Diagnose them again to pair them."
    )
    ONE_REPETITION = (
        "The intervals of {about} come from the data of one fine-tune or recording, so they do not show how much "
        "a repetition would differ."
    )
    MIXED_HEADS = (
        "Only {about} {n:predicts|predict} among the classes of all tasks with one head. The other methods are given "
        "the task at test time, or have the same classes in every task, which may be far easier."
    )
    OF_METHOD = "{text}"

    # Repair
    REPAIRED_WITHIN_TASKS = (
        "The tasks share a head, and the new one is called 'shared'. A head that is named after a task only separates "
        "that task's classes, so do not load it as the shared head. Pass --shared-head (shared_head=True) to get only "
        "the head over all classes, with its score on each task."
    )
    REPAIR_IN_STREAM = (
        "The run has only snapshots, so repair measures the drift on the watched examples themselves. It therefore "
        "has more information than a learner that stores only the stated number of old examples."
    )
    NO_STORED_EXAMPLES = (
        "{cause}, so the Realigner cannot check a new head for {tasks}, and leaves those heads as they are."
    )

    # While recording
    HEAD_NOT_READY = "{problem} Unless the head is built or grown in the task's block, it cannot be used."
    HEAD_NOT_RECORDED = "Task {about} was recorded without its head. {problem}"
    NO_STEPS = (
        "fit() took no steps, so task '{task}' is not marked as learned. A reused Trainer or a checkpoint keeps its "
        "count of epochs, so raise max_epochs."
    )
