"""Reading a user's evaluation questions, which may have reference answers, choices, or neither."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from pentimento.common import InputError, format_list
from pentimento.finetuning.data import answers as reference_answers
from pentimento.finetuning.data import choices as multiple_choice
from pentimento.finetuning.data.cells import parse_items, parse_record
from pentimento.finetuning.data.conversations import (
    CHAT_IMAGE_COLUMNS,
    INSTRUCTION_INPUT_COLUMNS,
    Conversation,
    RowParser,
    make_single_turn,
)
from pentimento.finetuning.data.formats import open_stream
from pentimento.finetuning.data.records import CHAT_COLUMNS, PROMPT_PART_COLUMNS, Records, cell_to_text
from pentimento.finetuning.data.sources import Row, Source, get_base_folder

# Questions are not sampled: every one is held in memory and put to each model, so their number is limited.
MAX_QUESTIONS = 20_000

# What GSM8K puts before the result of a worked answer.
RESULT_MARKER = "####"

# The usual names of the columns, in lower case and in order of preference.
_QUESTION_COLUMNS = ("question", "question_stem", "prompt", "instruction", "input", "query", *CHAT_COLUMNS, "text")
_ANSWER_COLUMNS = (
    *("answer", "answers", "answerkey", "answer_key", "correct_answer", "correct answer", "ground_truth"),
    *("completion", "response", "output", "target", "label"),
    *("final_decision", "cop", "correct"),  # These are PubMedQA's, MedMCQA's and AQuA's.
)
_ALIAS_COLUMNS = ("aliases", "answer_aliases", "possible_answers")
_CHOICES_COLUMNS = ("choices", "options")

# These columns are shown to the model before the question.
_PASSAGE_COLUMNS = ("context", "contexts", "passage", "paragraph", "article", "story", "document", "premise")

# Beside a question, one of these may be its passage, or a copy of the row that gives the answer away.
_UNCLEAR_TEXT_COLUMNS = ("text", "content", "sentence", "evidence")

# These columns go to the chat template together with the question.
_TEMPLATE_COLUMNS = ("system", "tools", "chat_template_kwargs", *CHAT_IMAGE_COLUMNS)


class Question(NamedTuple):
    """One question for a chat model.

    Attributes:
        conversation: The prompt.
        answers: The reference answers, of which any one is correct. With choices, these are the correct choices' texts.
        choices: The texts to choose from, if it is a multiple-choice question.
        row: The row as the user gave it, for the user's own scorer.
    """

    conversation: Conversation
    answers: list[str]
    choices: list[str]
    row: Row

    @property
    def is_worked(self) -> bool:
        """Whether the answer is worked out, as GSM8K's are, so that a response needs room to work it out too."""
        return any(RESULT_MARKER in answer for answer in self.answers)

    @property
    def final_answers(self) -> list[str]:
        """The answers, without the working that leads to any of them."""
        return [answer.rpartition(RESULT_MARKER)[2].strip() for answer in self.answers]

    @property
    def text(self) -> str:
        """The text of the prompt's last message."""
        return self.conversation.messages[-1]["content"]


@dataclass(frozen=True)
class QuestionSet:
    """The questions of one data set, with its name."""

    name: str
    questions: Sequence[Question]


class _Columns(NamedTuple):
    """The columns of a data set of questions, as it spells them.

    Attributes:
        choices: The column that holds a list of choices.
        single_choices: The columns that hold one choice each, such as A to D.
        distractors: The columns that hold one wrong choice each.
    """

    question: str
    passages: list[str]
    answer: str | None
    aliases: str | None
    choices: str | None
    single_choices: list[str]
    distractors: list[str]

    @property
    def question_inputs(self) -> tuple[str, ...]:
        """The names, in lower case, of the columns that are appended to the question."""
        return INSTRUCTION_INPUT_COLUMNS if self.question.casefold() == "instruction" else ()


def read_questions(source: Source, name: str, ignored: Sequence[str] = (), *, has_scorer: bool = False) -> QuestionSet:
    """Read every question of a source, in its stored order.

    Args:
        source: The file or the rows.
        name: The name of the data set in results and messages.
        ignored: The columns that the user has allowed to be left out.
        has_scorer: Whether the user gave a scorer, which may find the answer in any column and in any form.

    Raises:
        InputError: If there is no scorer, and the answers have a form that no rule can judge.
    """
    records = Records(open_stream(source, [*_QUESTION_COLUMNS, *_ANSWER_COLUMNS, *_CHOICES_COLUMNS]), name)
    n_questions = sum(1 for _, row in records.iter_rows() if row)
    if n_questions > MAX_QUESTIONS:
        raise InputError(f"It has {n_questions:,} rows, but the limit is {MAX_QUESTIONS:,}. Give a sample of them.")
    ignored_names = {column.casefold() for column in ignored}
    columns = _find_columns(records, ignored_names)

    folder = get_base_folder(source)
    rows = [(location, row) for location, row in records.iter_rows() if row]
    questions = {location: _parse_question(row, location, columns, folder) for location, row in rows}
    unread_columns = _find_unread_columns(records, columns)
    unclear_columns = () if columns.question.casefold() in CHAT_COLUMNS else _UNCLEAR_TEXT_COLUMNS
    records.check_unread_columns(unread_columns, ignored, {*PROMPT_PART_COLUMNS, *unclear_columns})
    suspects = sorted(column for column in unread_columns if column.casefold() not in ignored_names)
    _check_no_answer_is_missing(questions, columns, suspects, has_scorer)

    if any(question.choices for question in questions.values()):
        questions = _resolve_choices(questions, columns)
    else:
        questions = _name_classes(questions, _get_class_names(records, columns))
    if not has_scorer:
        _check_answers_can_be_judged(questions, columns)
        questions = _ask_for_verdicts(questions)
    return QuestionSet(name, list(questions.values()))


# Columns


def _find_columns(records: Records, ignored_names: Collection[str]) -> _Columns:
    """Find the columns of the questions, and of any passages, answers and choices."""
    question_column = records.find_column(_QUESTION_COLUMNS)
    if question_column is None:
        raise InputError(
            f"None of its columns, {format_list(records.columns)}, is called question, prompt or messages."
        )
    optional_columns = [column for column in records.columns if column.casefold() not in ignored_names]
    choices_column = records.find_column(_CHOICES_COLUMNS)
    columns = _Columns(
        question=question_column,
        passages=[],
        answer=records.find_column(_ANSWER_COLUMNS),
        aliases=records.find_column([name for name in _ALIAS_COLUMNS if name not in ignored_names]),
        choices=choices_column,
        single_choices=[] if choices_column else multiple_choice.find_choice_columns(optional_columns),
        distractors=[] if choices_column else multiple_choice.find_distractor_columns(optional_columns),
    )
    passage_names = set(_PASSAGE_COLUMNS) - set(columns.question_inputs)
    return columns._replace(passages=[column for column in optional_columns if column.casefold() in passage_names])


def _find_unread_columns(records: Records, columns: _Columns) -> list[str]:
    """Return the columns that are part of neither the prompt, the answers nor the choices."""
    read_columns = [columns.question, columns.answer, columns.aliases, columns.choices]
    read_columns += [*columns.passages, *columns.single_choices, *columns.distractors]
    prompt_columns = (*columns.question_inputs, *_TEMPLATE_COLUMNS)
    return [name for name in records.columns if name not in read_columns and name.casefold() not in prompt_columns]


def _get_class_names(records: Records, columns: _Columns) -> Sequence[str]:
    """Return the names that the `datasets` library stored for the numbers in the column of answers, if any."""
    feature = records.stream.features.get(columns.answer or "")
    return feature.get("names", ()) if isinstance(feature, Mapping) else ()


# Rows


def _parse_question(row: Row, location: str, columns: _Columns, folder: Path) -> Question:
    """Parse one row. Its answers are still as the user wrote them, which may be the letters of choices."""
    if columns.question not in row:
        raise InputError(f"There is no {columns.question} at {location}.")
    question_cell = row[columns.question]
    choices_cell = row.get(columns.choices or "")
    if isinstance(question_cell, dict) and "stem" in question_cell:  # As ARC and CommonsenseQA were released.
        choices_cell = question_cell.get("choices", choices_cell)
        question_cell = question_cell["stem"]
    conversation = _parse_conversation(question_cell, row, location, columns, folder)

    answers = []
    for column in (columns.answer, columns.aliases):
        if column is not None and column in row:
            answers += reference_answers.parse_answers(row[column], location)

    # A final turn of the assistant is not part of the prompt. It is the answer, unless a column gives another.
    *earlier_messages, last_message = conversation.messages
    if earlier_messages and last_message["role"] == "assistant":
        answers = answers or reference_answers.parse_answers([last_message], location)
        conversation = Conversation(earlier_messages, template_kwargs=conversation.template_kwargs)

    if columns.single_choices:
        choices_cell = [row.get(column) for column in columns.single_choices]
    choices = multiple_choice.parse_choices(choices_cell, location)
    distractors = [cell_to_text(row[column], location).strip() for column in columns.distractors if column in row]
    if distractors and not choices:
        choices = sorted({*answers, *distractors})  # Otherwise a tie would favour the right one.
    return Question(conversation, list(dict.fromkeys(answers)), choices, row)


def _parse_conversation(question_cell: Any, row: Row, location: str, columns: _Columns, folder: Path) -> Conversation:
    """Parse a question, which is a text or a list of messages, with its passage, system prompt, tools and images."""
    cells = {column.casefold(): cell for column, cell in row.items()}
    passages = [_parse_passage(row[column], location) for column in columns.passages if column in row]
    if columns.question.casefold() in CHAT_COLUMNS or isinstance(question_cell, list):
        if passages:
            raise InputError(
                f"The model would not be given {format_list(columns.passages)}, since the prompt at {location} is a "
                "list of messages. Put the passage in a message, or name it in --ignore-columns (ignore_columns=)."
            )
        messages = question_cell
    else:
        input_cells = [cells[column] for column in columns.question_inputs if column in cells]
        texts = [cell_to_text(cell, location).strip() for cell in [question_cell, *input_cells]]
        messages = make_single_turn("\n\n".join([*passages, "\n".join(texts)])).messages

    chat_row = {"messages": messages} | {column: cells[column] for column in _TEMPLATE_COLUMNS if column in cells}
    conversation = RowParser(chat_row, location, chat_template="", folder=folder).parse(dataset_columns=set())
    assert isinstance(conversation, Conversation)  # A row with messages is never a completion.
    return conversation


def _parse_passage(cell: Any, location: str) -> str:
    """Parse a passage: a text, a list of paragraphs, or such a list under the key `contexts`, as in PubMedQA."""
    record = parse_record(cell)
    if record is not None and "contexts" in record:
        cell = record["contexts"]
    return "\n".join(cell_to_text(paragraph, location).strip() for paragraph in parse_items(cell) or [cell])


def _append_to_prompt(question: Question, line: str) -> Question:
    """Return the question with a further line in its last message."""
    *earlier_messages, last_message = question.conversation.messages
    messages = [*earlier_messages, last_message | {"content": f"{question.text}\n{line}"}]
    return question._replace(conversation=replace(question.conversation, messages=messages))


# The whole data set, with its questions by their locations


def _check_no_answer_is_missing(
    questions: Mapping[str, Question], columns: _Columns, suspects: Sequence[str], has_scorer: bool
) -> None:
    """Raise an `InputError` unless every question has an answer, or none is meant to.

    Args:
        suspects: The columns that are not read, which might hold the answers under another name.
    """
    has_answers = any(question.answers for question in questions.values())
    has_choices = any(question.choices for question in questions.values())
    if not has_answers and has_scorer and not has_choices:
        return
    if not has_answers and columns.answer is None and suspects:
        raise InputError(
            f"It has no column called answer, and may have its answers in {format_list(suspects)}. Rename that column, "
            "or run a standard benchmark with --tasks. To compare with the base model's responses instead, give "
            f"--ignore-columns {','.join(suspects)} (ignore_columns=)."
        )
    if has_answers or has_choices or columns.answer is not None:
        for location, question in questions.items():
            if not question.answers:
                raise InputError(
                    f"The question at {location} has no answer. If it is meant to be unanswerable, as some of SQuAD "
                    "2.0 are, remove it, or run the benchmark with --tasks."
                )


def _resolve_choices(questions: Mapping[str, Question], columns: _Columns) -> dict[str, Question]:
    """Replace the answers of multiple-choice questions with the texts of the choices that they name."""
    resolved = dict(questions)
    if columns.distractors and not columns.single_choices:
        return resolved  # The answers are texts already.

    rows = {location: (question.answers, question.choices) for location, question in questions.items()}
    counts_from_one = bool(columns.single_choices) and columns.single_choices[0].endswith("1")
    for location, correct_choices in multiple_choice.find_correct_choices(rows, counts_from_one).items():
        question = questions[location]._replace(answers=correct_choices)
        if multiple_choice.refer_to_each_other(question.choices):
            question = _append_to_prompt(question, multiple_choice.format_choices(question.choices))
        resolved[location] = question
    return resolved


def _name_classes(questions: Mapping[str, Question], class_names: Sequence[str]) -> dict[str, Question]:
    """Replace answers that stand for a class with its name: its number, if names were stored, or Y, N, T and F."""
    names = {str(number): name for number, name in enumerate(class_names)}
    all_answers = {answer for question in questions.values() for answer in question.answers}
    for abbreviations in ({"Y": "yes", "N": "no"}, {"T": "true", "F": "false"}):
        if all_answers == abbreviations.keys():
            names = abbreviations
    return {
        location: question._replace(answers=[names.get(answer, answer) for answer in question.answers])
        for location, question in questions.items()
    }


def _check_answers_can_be_judged(questions: Mapping[str, Question], columns: _Columns) -> None:
    """Raise an `InputError` if responses would be judged against answers that no rule fits."""
    references = {
        location: reference_answers.Reference(question.final_answers, question.conversation)
        for location, question in questions.items()
        if question.answers and not question.choices
    }
    if references:
        reference_answers.check_forms(references, columns.answer)


def _ask_for_verdicts(questions: Mapping[str, Question]) -> dict[str, Question]:
    """Tell the model to answer yes or no where that is the answer. Otherwise it often says neither word."""
    verdicts = {
        location: reference_answers.parse_verdict(question.final_answers)
        for location, question in questions.items()
        if not question.choices
    }
    instruction = "Answer yes, no or maybe." if "maybe" in verdicts.values() else "Answer yes or no."
    instructed = dict(questions)
    for location, verdict in verdicts.items():
        prompt = reference_answers.join_messages(questions[location].conversation)
        if verdict and not reference_answers.OFFERED_VERDICTS.search(prompt):
            instructed[location] = _append_to_prompt(questions[location], instruction)
    return instructed
