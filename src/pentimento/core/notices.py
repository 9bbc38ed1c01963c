"""Warnings as data. A computation says what it found with a `Notice`, and only this file has the words."""

import contextlib
import inspect
import traceback
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, unique
from pathlib import Path
from typing import Any

from pentimento.core.errors import listed


@unique
class Code(Enum):
    """What a notice says.

    In the wording, `{about}` lists its subjects, and `{n:one|many}` picks the form that suits their number.
    """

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

    # Checkpoints
    LATEST_CHECKPOINT = "{name} holds a Trainer's checkpoints, and the latest was taken: {chosen}."
    BASE_NOT_FOUND = (
        "{name} is an adapter for {base!r}, which cannot be found, so it was applied to the weights of the old model. "
        "If it was trained on others, its figures are wrong."
    )
    VOCABULARY_GREW = (
        "The vocabulary grew by {count:,} tokens. Old data is cut by the old tokenizer. New data is cut by the new "
        "one, and to read it the old model borrows the new tokens' embeddings."
    )
    OTHER_CLASSES = (
        "The fine-tuned head has other classes than the old one, so on old data the old head stands in for it. "
        "On new data, 'before' is the old network under the new head."
    )
    OTHER_KIND = (
        "The {before} became a {after}, so on old data its old head is put on the fine-tuned network. "
        "On new data, 'before' is the old network under the new head."
    )
    LABELLED_BY_OLD_MODEL = (
        "{about} {n:has|have} no labels, so the old model's answers were taken as right. Scores there say how far a "
        "model agrees with the old one."
    )
    BELOW_CONSTANT = (
        "On {about} the old model does worse than a constant answer, so its scores are not on the labels' scale. "
        "For a reranker, give relevance as 0 or 1."
    )
    NEGATIVES_DRAWN = "{data!r} has no negatives, so each query got {count} of the others' documents, which is easy."
    NOTHING_TO_RANK = "{count:,} queries of {data!r} are left out, since they lack a relevant document or another."
    LONG_CLIPS = "{count:,} clips of {data!r} are left out, since they are longer than {seconds:g} seconds."
    LANGUAGE_HEARD = (
        "{about} {n:names|name} no language, and the old model hears {language!r}, so that was taken. If it is wrong, "
        "add a column language."
    )
    OWN_TRANSCRIPTS = (
        "On {about} the loss is that of the old model's own transcripts, and the word error rate is against yours."
    )
    WORSE_TEXTS = "On {about} the repair's {unit} is worse than the fine-tuned model's, though it was chosen by loss."
    KEPT_LESS_IN_TEXTS = "In {unit} the repair keeps {kept:.0%} of the gain, not {keep:.0%}. It was chosen by loss."
    CLASSES_ASSUMED = (
        "{name} brings a head of its own, and no config.json that names its classes, so they were taken to be the old "
        "ones. If they are others, save the model's config in its folder."
    )
    QUANTISED_BASE = (
        "{name} was trained on the quantised {base!r}, and is applied here to the old model's full weights, as when "
        "it is merged. Served on the quantised base, it may score a little otherwise. To stay quantised, give that "
        "base as the old model."
    )
    ON_QUANTISED = "{name} names the base {base!r}, and is applied here to the old model's quantised weights."
    ROWS_GUESSED = (
        "{name} adds tokens, and holds embeddings only for those that it trained. Any others were set to the mean."
    )
    NOT_UTF8 = (
        "{about} {n:is|are} not valid UTF-8, and {n:was|were} read as {encoding}. If that is wrong, as for a file that "
        "was cut in the middle of a letter, all letters beyond ASCII are garbled."
    )
    QUOTES_ARE_TEXT = "In {about} quotation marks were read as text, since every line has all its tabs."
    UNREAD_COLUMNS = "The {n:column|columns} {about} of {data!r} {n:is|are} not given to the model."
    OTHER_ROWS = "{count:,} rows of {data!r} are left out, since they have none of the columns read, but {about}."
    LABEL_ALONE = "Rows of {data!r} that have a label and no text are left out."
    UNDESIRABLE = "Rows of {data!r} whose answer is labelled as undesirable are left out."
    NO_ANSWER = "{count:,} of the rows drawn from {data!r} are left out, since they have no answer within the context."
    CUT_SHORT = "{count:,} of the rows drawn from {data!r} were cut short at {longest:,} tokens. See --context."
    LEFT_OUT_BY_TEMPLATE = "The model's chat template leaves out the {about} of {data!r}."
    NAMES_OR_NUMBERS = (
        "The labels of {data!r} could be the classes' names or their numbers from 0, and were taken as names. "
        "If they are numbers, replace them by the names."
    )
    END_TOKEN_LEARNED = (
        "The fine-tuned model has learned to end the rows of {about}, so their end token was kept and scored too. "
        "--no-end-token leaves it out."
    )
    POOLING_ASSUMED = "Neither checkpoint says how it pools tokens, so their mean was taken, and compared by cosine."
    LOSS_ALONE = (
        "{about} holds prompts with answers, but the old model is not a chat model, so only loss is measured. "
        "--questions scores answers too."
    )
    FEW_RIGHT = (
        "The old model gets under a tenth of {about} right, so they say little about forgetting. Of its answers, "
        "{cut:.0%} were cut short at {limit:,} tokens. See answers.csv, and --answer-tokens."
    )
    NO_ANSWER_COLUMN = (
        "None of the columns {about} of {data!r} is called answer, so answers were held against the old model's."
    )
    GAIN_UNKNOWN = "The old model lacks tokens of the new data, so the gain is given only with --old-data."
    CHAT_MODEL_ON_TEXT = (
        "The old model is a chat model, and {about} is plain text. So the repair follows loss on text, which need not "
        "restore answers. Check them with --questions, or diagnose the repaired model."
    )
    STILL_FORMED = (
        "The repaired model still gives {count} of {total} answers in the new data's form. Look at them in the report. "
        "A lower --keep (keep=) may leave fewer."
    )
    KEPT_WITHIN_NOISE = (
        "No candidate surely keeps {keep:.0%} of the gain, so one was taken that falls short by no more than noise. "
        "Test the new task on rows that training has not seen."
    )
    WORSE_ANSWERS = "On {about}, which the choice had not seen, the repair answers worse than the fine-tuned model."
    NO_ADAPTER = "The repair was saved as a merged model only, and not as an adapter. {reason}"
    LARGE_ADAPTER = (
        "The adapter holds {count:,} layers whole, since their change is not of a low rank, as after DoRA. "
        "The merged model may suit you better."
    )
    FEW_TOKENS = (
        "{about} {n:has|have} under {enough:,} scored tokens or examples, which is few to fit a map on. Some "
        "misalignment is then counted as forgotten."
    )
    FEW_PER_CLASS = "{about} {n:has|have} under 15 examples a class, so the probes are weak, and the parts uncertain."
    NOT_MEASURED = "Forgetting was not measured at step {step}. {reason}"
    SAMPLES_OF_ANOTHER_RUN = (
        "{file} was written for another model, seed or training data, and has been edited since, so it is used as it "
        "is. Move it away to have samples written for this run."
    )
    SAMPLES_CHANGED = "The samples or the old data are not those with which the checkpoint was trained."
    NO_NEAR_SAMPLES = (
        "No chat requests were found in new data, so the samples are general conversations alone. Those protect "
        "requests that look like the new data much less."
    )
    DRIFT_EXCEEDED = (
        "Drift ended at {drift:.2f}, clearly above the {allowed:g} that was allowed. Lower the learning "
        "rate, train for more steps, or repair the saved model."
    )
    NO_BLOCKS = "The view by block is left out. {reason}"
    BLOCKS_INEXACT = (
        "On {about} the blocks' shares miss the whole change by over a tenth, since the loss is not smooth between "
        "the two models or running statistics changed. Take them as a rough guide."
    )
    NOTHING_BETTER = (
        "No candidate clearly forgets less than the fine-tuned model while it keeps {keep:.0%} of the gain. "
        "A lower --keep (keep=), or more data, may find one."
    )
    WORSE_ON_OLD = (
        "On the documents of {about} that the choice had not seen, the repair is worse than the fine-tuned model."
    )
    KEPT_LESS = (
        "On documents that the choice had not seen, the repair keeps {kept:.1%} of the gain, not {keep:.1%}. "
        "Rows that it was trained on favour the fine-tuned model. More data (--max-tokens) makes the choice surer."
    )
    NO_CLEAR_GAIN = (
        "The fine-tuned model is not clearly better than the old one on the new data, so there was little to keep. "
        "Check that this is the data that it was tuned on, and that the old checkpoint comes first."
    )

    # Tables of trials
    NOT_A_NEURON = "Not used as a neuron, since it {reason}: {about}."
    DOUBTFUL_NEURON = (
        "Used as neurons, though their names suggest otherwise: {about}. "
        "Leave out any that are not, with --ignore-columns."
    )
    NO_STIMULUS = "Left out for having no stimulus: {counted_in} {about}."
    NO_RESPONSES = "Left out for having no responses: {counted_in} {about}."
    CASE_DIFFERS = "Kept apart in column {column!r}, though only their case differs: {about}."
    UNLABELLED_TRIALS = (
        "Rows with no stimulus were taken as their day's unlabelled trials: {count:,}. Delete any that are not trials."
    )
    LOOKS_LONG = (
        "Column {column!r} looks like the channel of a table in long format. If it is, give --channel-column and "
        "--response-column."
    )
    ORDER_OF_APPEARANCE = "The sessions are not numbers or dates, so they are in order of appearance: {about}."
    ORDER_IN_DOUBT = (
        "The days are in order of their values: {about}. As dates with the day or the month first they would not be. "
        "Write them as YYYY-MM-DD."
    )
    SESSIONS_APART = "The times of day show more than one session on {about}. They are kept apart."
    SESSIONS_MERGED = "The trials of {about} have long pauses between them, and were taken as one session a day."
    UNMAPPED_CELLS = "Some cells of {about} are not in the cell map, and were left out. Check that it is their map."
    CELLS_BY_NUMBER = (
        "Cells with the same number in each file were taken to be the same cell. If they were found anew each day, "
        "that is wrong: give --cell-map (cell_map=)."
    )
    FEW_TRIALS = "Left out on some days, for having under {least} trials on that day or the reference: {about}."
    FEWER_BLOCKS = "There are too few trials for {asked} blocks of time, so {blocks} were used, on day {about:3}."
    NOT_COMPARED = "Day {about} could not be compared with the reference: {reason}."
    SORTED_TRIALS = (
        "Trials of one stimulus come in long runs. If the table was sorted, restore the order of time. "
        "If they were shown so, slow changes within a day can pass for a stimulus code."
    )
    MISSING_NEURONS = (
        "Some channels are missing on some days, so each pair of days uses those that both have. If an undetected "
        "cell was silent, the loss may be far larger: give --undetected silent (undetected='silent')."
    )
    FILLED_GAPS = "Missing responses filled with that neuron's mean on that day: {gaps}."
    SILENT_NEURONS = (
        "Constant for a whole day, and taken as silent: {about}. "
        "If they were not recorded that day, leave their cells empty."
    )
    SCALING_MATTERS = (
        "The channels' spreads differ {ratio:,.0f}-fold, and that matters. With --scale-channels (scale_channels=True) "
        "the reference day scores {scaled[0]} in place of {plain[0]}, and day {day} {scaled[1]} in place of {plain[1]}."
    )
    NO_MATRIX = "The day-by-day matrix would take {fits:,} more fits, and is left out. --matrix (matrix=True) gives it."
    NEAR_CHANCE = "The reference day scores {scores[0]} and chance is {scores[1]}: there was little to lose."
    CONTROL_FAILED = (
        "Rigid change and deformation are given only as their sum on day {about:3}. These stimuli cannot part them: "
        "after a known rotation of the reference day, aligning does not win back the {needed:.0%} that is needed."
    )
    UNRELATED_LAYOUT = (
        "Rigid change and deformation are given only as their sum on day {about}, where the stimuli's layout is not "
        "shown to match the reference day's better than a shuffled one does (p > {p})."
    )
    DECODER_KEPT = "Recalibrating did not help on day {about}, so the reference day's decoder is saved in its place."
    DECODER_UNCHECKED = (
        "Day {about} has no labelled trials to spare, so its new decoder could not be scored, and may be worse than "
        "the old one. Test it before you rely on it."
    )
    DECODER_NARROWED = "The decoder of day {about} answers only with the stimuli that both it and the reference have."
    DAY_UNKNOWN = (
        "These trials do not say which day they are of, so the latest decoder was used, that of day {latest!r}. "
        "Choose with --day (day=)."
    )
    OTHER_SUBJECT = "This file is of subject {subject!r}, and the decoder was made for {known!r}."
    NOT_MAPPED = (
        "The decoder's channels are the rows of a cell map, and these trials are not known to have gone through it. "
        "If they have their day's own numbers, the answers are wrong: give the map to trial_table."
    )
    MAPPED = "These trials went through a cell map, and those of the repair did not, so their cells may differ."
    GAPS_IN_NEW = "Missing responses filled with that channel's mean on the decoder's day: {gaps:,}."
    MAP_DAYS = "The cell map has {days} days. By the counts of cells, {n:column|columns} {about} {n:was|were} taken."
    SQUARE_MATRIX = (
        "The responses of {about} are square, and no other day shows which axis has the cells. They were taken as "
        "(trials, cells). If that is wrong, transpose them."
    )
    TIME_AXIS_ASSUMED = "Each trial of {about} was taken as (cells, time), with {cells} cells, and averaged over time."
    UNFIT_SEGMENTS = "On day {day}, these segments' labels do not fit their frames, and were left out: {segments}."
    UNEVEN_FRAMES = "On day {about}, labels and frames differ in number by one or two, and are paired from the start."
    LATEST_DECODER = "There is no decoder for day {about}, so that of day {latest!r} was used."

    # Theory and studies
    UNPAIRED = "{count} {split} examples had no partner in the other data set, and were left out."
    NOTHING_LEARNED = (
        "Some networks did no better on the first task than a constant would, so they had nothing to forget. "
        "Try more epochs or another learning rate, and inputs of about unit size."
    )
    NO_IMAGES = "Figures 4 and 8 are left out, for lack of their data. {source}"
    STRENGTH_AT_EDGE = "The best strength for {strategy}, {strength:g}, is at the edge of those tried."


@dataclass(frozen=True)
class Notice:
    """One finding: its subjects (tasks, layers, columns), other `fields`, and the tables or animals it is from.

    Everything in it is plain data that JSON can hold.
    """

    code: Code
    about: tuple[object, ...] = ()
    fields: Mapping[str, object] = field(default_factory=dict)
    places: tuple[str, ...] = ()

    def at(self, place: str) -> "Notice":
        """The same finding, said to be from `place`."""
        return replace(self, places=(place,))

    def record(self) -> dict[str, object]:
        """The notice as a result stores it."""
        return {"code": self.code.name.lower(), "about": self.about, "places": self.places, **self.fields}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Notice":
        """The notice that `record` gave."""
        fields = {name: value for name, value in record.items() if name not in ("code", "about", "places")}
        return cls(Code[record["code"].upper()], tuple(record["about"]), fields, tuple(record["places"]))

    def __str__(self) -> str:
        text = self.code.value.format(about=_Subjects(self.about), n=_Number(len(self.about)), **self.fields)
        return f"{', '.join(self.places)}: {text}" if self.places else text


def notice(code: Code, about: Iterable[object] = (), **fields: object) -> Notice:
    """A `Notice`, from any collection of subjects."""
    return Notice(code, tuple(about), fields)


def said_once(notices: Iterable[Notice]) -> list[Notice]:
    """Join the notices that differ only in their subjects, and then those that differ only in their places."""
    return _joined(_joined(notices, "about"), "places")


def warn(finding: Notice) -> None:
    """Say something at once, where there is no result yet to carry it. It is pinned on the user's own line."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = str(Path(__file__).parents[1]), contextlib.__file__
    level = next((at for at, file in enumerate(files, 1) if not file.startswith(inside)), 1)
    warnings.warn(str(finding), stacklevel=level)


def _joined(notices: Iterable[Notice], part: str) -> list[Notice]:
    joined: dict[str, Notice] = {}
    for each in notices:
        rest = repr(each.record() | {part: ()})
        both = (*getattr(joined.get(rest, each), part), *getattr(each, part))
        changed: dict[str, Any] = {part: tuple(dict.fromkeys(both))}
        joined[rest] = replace(each, **changed)
    return list(joined.values())


@dataclass(frozen=True)
class _Subjects:
    items: tuple[object, ...]

    def __format__(self, most: str) -> str:
        return listed(self.items, int(most)) if most else listed(self.items)


class _Number(int):
    def __format__(self, forms: str) -> str:
        return forms.split("|")[self != 1] if forms else str(int(self))
