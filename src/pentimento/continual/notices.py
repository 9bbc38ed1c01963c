"""The notices about recorded runs: their recording, diagnosis, comparison and repair."""

from enum import unique

from pentimento.common.notices import Wording


@unique
class Code(Wording):
    """What each notice says. Each stands beside a right result; input that would give a wrong one is refused."""

    # Runs
    CONSTANT_TARGETS = (
        "{n:Column|Columns} {about} of '{key}' never {n:varies|vary}, so {n:it is|they are} left out of the score."
    )
    OVERLAP_LEFT_OUT = (
        "{count:,} test examples of {about} have the same features as a training example, and were left out of every "
        "score. To keep them, give --allow-overlap (allow_overlap=True)."
    )
    EARLIER_RELEASE = "When an earlier release recorded {about}, {problem}."

    # Diagnosis
    NOT_CONVERGED = "The {n:probe|probes} for {about} did not converge."
    FEW_EXAMPLES = (
        "{n:Task|Tasks} {about} {n:has|have} fewer training examples ({examples}) than it takes to fix a rotation of "
        "{n:its|their} features, so the rigid share is not identified. Trust the sum of rigid and deformation."
    )
    PROBE_STANDS_IN = (
        "The run has no linear head for {about}, so the probe fitted at onset stands in for {n:it|them}, and the "
        "loss that is split is that probe's."
    )
    LOOKS_SHARED = (
        "The tasks seem to share one head. --shared-head (shared_head=True) sets confusion between tasks apart."
    )
    SPIKES = (
        "A few training examples of {about} have far larger features than the rest, and were left out of the probes, "
        "the alignment and the measures of likeness. All test examples count."
    )
    HEAD_AT_FLOOR = (
        "At onset the {n:head|heads} of {about} {n:scores|score} no clearly better than chance or a constant answer, "
        "so there was little to lose."
    )
    PROBE_AT_FLOOR = (
        "At the end a probe reads {about} no clearly better than a constant answer (the floor), so nothing is shown to "
        "be left in the network."
    )
    IMBALANCED = (
        "In {about} the commonest class alone scores far above chance, which hides losses in the others. "
        "--objective balanced (objective='balanced') scores all classes alike."
    )

    # Comparison
    OTHER_EXAMPLES = (
        "{first!r} and {second!r} were not scored on the same examples, or animals, so they are compared unpaired."
    )
    NOT_IDENTIFIED = (
        "{about} {n:has|have} results from an earlier release, which do not identify their test examples, so "
        "{n:it is|they are} compared unpaired. Diagnose them again to pair them."
    )
    ONE_REPETITION = (
        "The intervals of {about} are over the data of one model or animal, and do not show how another would differ."
    )
    MIXED_HEADS = (
        "Only {about} {n:chooses|choose} among all tasks' classes with one head. The others are told the task, or "
        "have the same classes in each, which may be far easier."
    )
    OF_METHOD = "{text}"

    # Repair
    REPAIRED_WITHIN_TASKS = (
        "The tasks share a head. The readout named after a task tells only that task's classes apart: do not load it "
        "as the shared head. --shared-head (shared_head=True) gives just the one over all classes, task by task."
    )
    REPAIR_IN_STREAM = (
        "The run has only snapshots, so repair follows the drift on the watched examples themselves. It has more to "
        "go on than a learner that stores only the stated number of old examples."
    )
    NO_STORED_EXAMPLES = (
        "{cause}, so the Realigner cannot check a new head for {tasks}, and leaves those heads as they are."
    )

    # While recording
    HEAD_NOT_READY = "{problem} Unless the head is built or grown in the task's block, it cannot be used."
    HEAD_NOT_RECORDED = "Task {about} was recorded without its head. {problem}"
    NO_STEPS = (
        "fit() took no steps, so task '{task}' is not marked as learned. A reused Trainer or a checkpoint keeps its "
        "count of epochs: raise max_epochs."
    )
