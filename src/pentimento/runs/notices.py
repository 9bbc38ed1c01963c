"""The notices about recorded runs: their recording, diagnosis, comparison and repair."""

from enum import unique

from pentimento.core.notices import Wording


@unique
class Code(Wording):
    """What each notice says."""

    # Runs
    IGNORED_KEY = "The {n:key|keys} {about} {n:is|are} not part of the format, and {n:was|were} ignored."
    SKIPPED_PHASES = "'{key}' is missing: the task skips phases {phases}."
    ENDS_EARLY = "'{key}' is missing: the task skips phases {phases}. Its final figures are from phase {last}."
    CONSTANT_TARGETS = (
        "{n:Column|Columns} {about} of '{key}' never {n:varies|vary}, so {n:it is|they are} left out of the score."
    )
    STREAM_ONSETS = (
        "The run has only snapshots, so the {n:onset|onsets} of {about} {n:was|were} taken at {phases}: the phase in "
        "which a head did best on its training examples, or without a head the first snapshot. Repair follows the "
        "drift on these same examples, so its scores are not those of a learner without old data."
    )
    OTHER_OBJECTIVE = "{n:Task|Tasks} {about} {n:is|are} not scored by {unit}, and {n:is|are} left out of the figures."

    # Diagnosis
    NOT_CONVERGED = "The {n:probe|probes} for {about} did not converge."
    FEW_EXAMPLES = (
        "{n:Task|Tasks} {about} {n:has|have} fewer training examples ({examples}) than it takes to fix a rotation of "
        "{n:its|their} features, so the rigid share is not identified. Trust the sum of rigid and deformation."
    )
    WIDTH_CHANGES = (
        "The width of {n:task|tasks} {about} changes from {before} to {after}. {n:Its old head is|Their old heads are} "
        "applied as if units were added or removed at the end. Procrustes and diagnostic scores do not rely on that."
    )
    NO_HEADS = (
        "{n:Layer|Layers} {about} {n:has|have} no linear readout for any task, so the probe fitted at onset stands in."
    )
    SOME_HEADS = (
        "Layer '{layer}' has no linear readout for {about}, so the probe fitted at onset stands in for {n:it|them}."
    )
    LOOKS_SHARED = (
        "The tasks seem to share one head. --shared-head (shared_head=True) sets confusion between tasks apart."
    )
    SPIKES = (
        "A few training examples of {about} have far larger features than the rest, and were left out of the probes, "
        "the alignment and the measures of likeness. All test examples count."
    )
    LOUD_DIRECTIONS = (
        "The features of {about} have a few loud directions that say little about the task. "
        "The alignment was kept from following them."
    )
    MAP_FOLLOWS_LOUD = (
        "The features of {about} have a few loud directions, which this map follows. A diagnosis sets them aside, so "
        "its Procrustes score is higher than this map gives."
    )
    LEAK = (
        "{share:.0%} of the test examples of {about} are also in the training examples, to judge by their identical "
        "features. Probes then score too high, and forgetting looks too small."
    )
    OUT_OF_ORDER = (
        "The rows of {about} seem to be out of order: they do not pair with the labels or with the onset's rows, "
        "though the other split's do. Every phase needs the same examples in the same order."
    )
    HEAD_AT_FLOOR = (
        "At onset the {n:head|heads} of {about} {n:scores|score} no clearly better than chance or a constant answer, "
        "so there was little to lose. If learning did succeed, check the onset, the head and the order of its classes."
    )
    PROBE_AT_FLOOR = (
        "At the end a probe reads {about} no clearly better than a constant answer (the floor), so nothing is shown to "
        "be left in the network. Rows out of order would look the same."
    )
    IMBALANCED = (
        "In {about} the commonest class alone scores far above chance, which hides losses in the others. "
        "--objective balanced (objective='balanced') scores all classes alike."
    )
    IGNORED_LABEL = "The label -100 in {about} is taken as a class. If it marks unlabelled examples, leave them out."
    OUTPUT_DIFFERS = (
        "The model's own score on {about} is not what its recorded head gives. Live scores are the model's; the "
        "difference is counted as a change of the head."
    )

    NO_INDEX = (
        "The run does not say where its test examples were in your data, so a lost example's index is its row in the "
        "recording. The two differ if the test data was shuffled, or had more than max_examples."
    )
    UNLIKE_REPETITIONS = (
        "The runs differ in their {n:setting|settings} {about}, and were averaged as repetitions. "
        "pentimento compare sets methods side by side."
    )

    # Comparison
    OTHER_EXAMPLES = (
        "{first!r} and {second!r} were not scored on the same examples, or animals, so they are compared unpaired."
    )
    OTHER_SEEDS = "The runs of {first!r} and {second!r} do not match one to one, so they are compared unpaired."
    NOT_IDENTIFIED = (
        "{about} {n:has|have} results from an earlier release, which do not identify their test examples, so "
        "{n:it is|they are} compared unpaired. Diagnose them again to pair them."
    )
    ONE_RUN = "{about} {n:has|have} only one run, and an interval needs several seeds."
    ONE_REPETITION = (
        "The intervals of {about} are over the data of one model or animal, and do not show how another would differ."
    )
    NO_HEADS_AHEAD = "This model makes a task's head only when it comes, so there is no forward transfer to record."
    COUNTED_ONCE = "{about:3} {n:repeats|repeat} what was given already, and {n:is|are} counted once."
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
    SAME_CLASSES = (
        "Labels that several tasks have were taken as the same class. If each task numbers its own classes, give "
        "--no-same-classes (same_classes=False)."
    )
    DISTINCT_CLASSES = (
        "Each task has its own head and numbers its classes from 0, so they were taken as different classes. If equal "
        "labels are one class, give --same-classes (same_classes=True)."
    )
    SHARED_HEDGED = (
        "Some old tasks lie away from the data on which the drift was seen, so their rows of the shared head are "
        "uncertain. A few stored examples of each class (exemplars=5) usually do much better."
    )
    SHARED_DECLINED = (
        "The shared head of {about} was left as trained: without stored examples, repair cannot show that a new one "
        "is better. A few of each class (exemplars=5) let it check."
    )
    SHARED_UNCHECKED = (
        "Realigner rebuilt the shared head of {about}, and had too few stored examples to check it. "
        "Test the old tasks yourself; undo() puts the head back."
    )
    SHARED_NOT_WRITTEN = "The new shared head of {about} did no better on the stored examples, and was not written."
    SHARED_REJECTED = (
        "The new head over all classes did no better on the training examples than the model's own, which stays."
    )
    REPAIR_DECLINED = (
        "Repair kept the old {n:head|heads} of {about}: {n:its|their} features lie too far from the data on which the "
        "drift was seen to be followed. One stored example of each kind (exemplars=1) is often enough."
    )
    REPAIR_HEDGED = (
        "Repair went only part of the way for {about}, whose features lie away from the data on which the drift was "
        "seen. Stored examples would let it go further."
    )
    REPAIR_REJECTED = (
        "The new {n:head|heads} of {about} did no better on the old training examples than the live or the old head, "
        "which is saved in {n:its|their} place."
    )
    REPAIR_HARMS = (
        "The {n:head|heads} saved for {about} {n:does|do} worse on the test examples than the model as it is. "
        "Keep that, or store more examples."
    )
    REPAIR_UNCHECKED = (
        "Realigner wrote {n:a new head|new heads} for {about} that it had too few stored examples to check. "
        "Test the old tasks yourself; undo() puts the heads back."
    )
    REPAIR_NOT_WRITTEN = (
        "The new {n:head|heads} of {about} did worse on the stored examples than {n:the one|those} in the model, "
        "and {n:was|were} not written."
    )
    REPAIR_NOT_ASKED = "It was not asked for."
    REPAIR_NEEDS_DATA = "It needs the data that was fine-tuned on, as new_data."

    # While recording
    HEAD_READS_NO_LAYER = (
        "The head of {about} reads none of the layers {layers}, so a probe stands in for it. "
        "To record what it reads, name the layer '<head name>:input'."
    )
    HEAD_UNEXPLAINED = (
        "The head of {about} could not be made to give the model's own output, so a probe stands in for it. "
        "Give the module that makes the final logits, or a forward= that returns this head's."
    )
    HEAD_NOT_RUN = (
        "The model never calls the head of {about}, so it could not be checked that the head reads {layers}. "
        "That was taken from its width. To check it, give a forward= that calls the head."
    )
    HEAD_FINISHED = (
        "The model scales, shifts, masks or selects the logits of the head of {about}. The recorded head includes "
        "that, and so does one that is saved from it: undo it before loading such a head."
    )
    HEAD_NOT_READY = "{problem} Unless the head is built or grown in the task's block, that task cannot be recorded."
    HEAD_REPLACED = (
        "'after' has no head '{name}' of the old shape, so the old head stands in for it, and live scores after "
        "fine-tuning are not the model's own."
    )
    SHARED_WEIGHTS = (
        "'before' and 'after' share {share:.0%} of the trainable weights of 'before' in memory, so any change to those "
        "is in both and cannot be seen. Keep copy.deepcopy(model.state_dict()) before fine-tuning."
    )
    MOVED_SINCE = (
        "The resumed model's features of {about} differ from those recorded in phase {phase}. "
        "The difference is counted in the next phase."
    )
    UNLABELLED = "Examples with the label -100 were taken as unlabelled, and left out of {about}."
    STREAM_CUT = "Only the first {count:,} examples of {about} were sampled from, since it has no length."
    HEAD_NOT_LINEAR = (
        "The strategy's predictions do not come from a linear layer, so a probe stands in, and live accuracies "
        "differ from Avalanche's. If there is such a layer, name it with head=."
    )
    NO_STEPS = (
        "fit() took no steps, so task '{task}' is not marked as learned. A reused Trainer or a checkpoint keeps its "
        "count of epochs: raise max_epochs."
    )
