"""Reading a user's evaluation questions, which may have reference answers, choices, or neither."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple, TypeAlias

from pentimento.common import InputError, format_list
from pentimento.finetuning.data.conversations import (
    CHAT_IMAGE_COLUMNS,
    INSTRUCTION_INPUT_COLUMNS,
    Conversation,
    RowParser,
    decode_cell,
    make_single_turn,
    parse_list,
)
from pentimento.finetuning.data.formats import open_stream
from pentimento.finetuning.data.records import CHAT_COLUMNS, PROMPT_PART_COLUMNS, Records, cell_to_text
from pentimento.finetuning.data.sources import Row, Source, get_base_folder

# Questions are not sampled: every one is held in memory and put to each model, so their number is limited.
MAX_QUESTIONS = 20_000

# What GSM8K puts before the result of a worked answer.
RESULT_MARKER = "####"

# The usual names of the columns, in lower case and in order of preference.
_QUESTION_COLUMNS = ("question", "prompt", "instruction", "input", "query", *CHAT_COLUMNS, "text")
_ANSWER_COLUMNS = ("answer", "answers", "answerkey", "completion", "response", "output", "target", "label")
_CHOICES_COLUMNS = ("choices", "options")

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


@dataclass(frozen=True)
class QuestionSet:
    """The questions of one data set, with its name."""

    name: str
    questions: Sequence[Question]


class _Columns(NamedTuple):
    """The columns of a data set of questions, as it spells them."""

    question: str
    answer: str | None
    choices: str | None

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
        has_scorer: Whether the user gave a scorer, which may find the answer in any column.
    """
    records = Records(open_stream(source, [*_QUESTION_COLUMNS, *_ANSWER_COLUMNS, *_CHOICES_COLUMNS]), name)
    if len(records) > MAX_QUESTIONS:
        raise InputError(f"It has {len(records):,} rows, and at most {MAX_QUESTIONS:,} are asked. Give a sample.")
    columns = _find_columns(records)

    rows = [(location, row) for location, row in records.iter_rows() if row]
    folder = get_base_folder(source)
    questions = [_parse_question(row, location, columns, folder) for location, row in rows]

    # Either all questions are graded against answers, or none is.
    is_graded = any(question.answers or question.choices for question in questions)
    for (location, _), question in zip(rows, questions, strict=True):
        if is_graded and not question.answers:
            raise InputError(f"The question at {location} has no answer.")

    unread_columns = _find_unread_columns(records, columns)
    records.check_unread_columns(unread_columns, ignored, PROMPT_PART_COLUMNS)
    if not is_graded and not has_scorer:
        _check_no_answers_are_missed(unread_columns, ignored)
    return QuestionSet(name, _resolve_correct_choices(questions))


# Columns


def _find_columns(records: Records) -> _Columns:
    """Find the columns of the questions, the answers and the choices. Only the first is required."""
    question_column = records.find_column(_QUESTION_COLUMNS)
    if question_column is None:
        raise InputError(
            f"None of its columns, {format_list(records.columns)}, is called question, prompt or messages."
        )
    return _Columns(question_column, records.find_column(_ANSWER_COLUMNS), records.find_column(_CHOICES_COLUMNS))


def _find_unread_columns(records: Records, columns: _Columns) -> list[str]:
    """Return the columns that are part of neither the prompt, the answers nor the choices."""
    main_columns = (columns.question, columns.answer, columns.choices)
    prompt_columns = (*columns.question_inputs, *_TEMPLATE_COLUMNS)
    return [name for name in records.columns if name not in main_columns and name.casefold() not in prompt_columns]


def _check_no_answers_are_missed(unread_columns: Sequence[str], ignored: Sequence[str]) -> None:
    """Raise an `InputError` if questions without answers have a column that might hold them under another name."""
    ignored_names = {column.casefold() for column in ignored}
    suspects = sorted(column for column in unread_columns if column.casefold() not in ignored_names)
    if suspects:
        raise InputError(
            f"It has no column called answer, and may have its answers in {format_list(suspects)}. Rename that column. "
            f"To compare with the base model's responses instead, give --ignore-columns {','.join(suspects)} "
            "(ignore_columns=)."
        )


# Rows


def _parse_question(row: Row, location: str, columns: _Columns, folder: Path) -> Question:
    """Parse one row. Its answers are still as the user wrote them, which may be the letters of choices."""
    conversation = _parse_conversation(row, location, columns, folder)
    answers = []
    if columns.answer is not None and columns.answer in row:
        answers = _parse_texts(row[columns.answer], location)

    # A final turn of the assistant is not part of the prompt. It is the answer, unless a column gives another.
    *earlier_messages, last_message = conversation.messages
    if earlier_messages and last_message["role"] == "assistant":
        answers = answers or [last_message["content"]]
        conversation = Conversation(earlier_messages, template_kwargs=conversation.template_kwargs)

    choices = []
    if columns.choices is not None and columns.choices in row:
        choices = _parse_texts(decode_cell(row[columns.choices]), location)
    if len(choices) == 1:
        raise InputError(f'The choices at {location} must be a list of two or more, such as ["yes", "no"].')
    if not all(choices):
        raise InputError(f"A choice at {location} is empty.")
    return Question(conversation, answers, choices, row)


def _parse_conversation(row: Row, location: str, columns: _Columns, folder: Path) -> Conversation:
    """Parse the question of a row, which is a text or a list of messages, with its system prompt, tools and images."""
    if columns.question not in row:
        raise InputError(f"There is no {columns.question} at {location}.")
    cells = {column.casefold(): cell for column, cell in row.items()}
    question_cell = row[columns.question]
    if columns.question.casefold() in CHAT_COLUMNS or isinstance(question_cell, list):
        messages = question_cell
    else:
        input_cells = [cells[column] for column in columns.question_inputs if column in cells]
        texts = [cell_to_text(cell, location).strip() for cell in [question_cell, *input_cells]]
        messages = make_single_turn("\n".join(texts)).messages

    chat_row = {"messages": messages} | {column: cells[column] for column in _TEMPLATE_COLUMNS if column in cells}
    conversation = RowParser(chat_row, location, chat_template="", folder=folder).parse(dataset_columns=set())
    assert isinstance(conversation, Conversation)  # A row with messages is never a completion.
    return conversation


def _parse_texts(cell: Any, location: str) -> list[str]:
    """Parse a cell of answers or choices.

    It may hold one text, a list of texts, a list of messages, or a list under the key `text`, as in ARC and SQuAD. A
    CSV file holds a list of texts as one string, in JSON or as Python prints it. Any other JSON is itself one answer.
    """
    value = decode_cell(cell)
    if isinstance(value, dict):
        value = value.get("text")
    items = parse_list(value)

    if items is None:
        if isinstance(cell, dict):
            return [json.dumps(cell, ensure_ascii=False)]
        return [cell_to_text(cell, location).strip()]
    if isinstance(cell, str) and not all(isinstance(item, str) for item in items):
        return [cell_to_text(cell, location).strip()]  # An answer such as "[1, 2]".

    texts = []
    for item in items:
        content = item.get("content", item) if isinstance(item, dict) else item
        texts.append(cell_to_text(content, location).strip())
    return texts


# Multiple choice

_ChoiceMatcher: TypeAlias = Callable[[str, list[str]], int | None]
"""A function from an answer and the choices to the index of the choice that the answer names, or None."""


def _match_by_text(answer: str, choices: list[str]) -> int | None:
    """Match an answer that repeats the text of a choice, in any case."""
    for index, choice in enumerate(choices):
        if choice.casefold() == answer.casefold():
            return index
    return None


def _match_by_number(answer: str, choices: list[str], first_number: int = 0) -> int | None:
    """Match an answer that is the number of a choice, counted from `first_number`."""
    digits = answer.removesuffix(".0")  # pandas writes integers as floats if their column has a gap.
    if not digits.isdecimal():
        return None
    index = int(digits) - first_number
    return index if 0 <= index < len(choices) else None


def _match_by_letter(answer: str, choices: list[str]) -> int | None:
    """Match an answer that is the letter of a choice or its number from 1. ARC mixes the two."""
    if not (answer.isalpha() and len(answer) == 1):
        return _match_by_number(answer, choices, first_number=1)
    index = ascii_uppercase.find(answer.upper())
    return index if 0 <= index < len(choices) else None


def _resolve_correct_choices(questions: list[Question]) -> list[Question]:
    """Replace the answers of multiple-choice questions with the texts of the choices that they name.

    One way of naming choices must fit the whole data set, since an answer such as "1" or "A" can be read in several.
    """
    matchers: list[_ChoiceMatcher]
    if all(_has_integer_answer(question) for question in questions if question.choices):
        # A number that is not stored as text is an index, even if the choices are numbers too.
        matchers = [_match_by_number, _match_by_letter, _match_by_text]
    else:
        matchers = [_match_by_text, _match_by_number, _match_by_letter]

    failures_by_matcher = []
    for matcher in matchers:
        resolved = []
        failures = []
        for question in questions:
            resolved_question = _resolve_question(question, matcher)
            if resolved_question is None:
                failures.append(question)
            else:
                resolved.append(resolved_question)
        if not failures:
            return resolved
        failures_by_matcher.append(failures)

    # The way that fails least often is probably the one that the user meant.
    culprit = min(failures_by_matcher, key=len)[0]
    prompt = culprit.conversation.messages[-1]["content"]
    raise InputError(
        f"The answer {culprit.answers[0]!r:.60} to {prompt!r:.80} names none of its choices. "
        "Give every answer as a choice's text, as its number from 0, or as its letter."
    )


def _resolve_question(question: Question, matcher: _ChoiceMatcher) -> Question | None:
    """Return the question with the texts of its correct choices as answers, or None if an answer matches no choice."""
    if not question.choices:
        return question
    correct_choices = []
    for answer in question.answers:
        index = matcher(answer, question.choices)
        if index is None:
            return None
        correct_choices.append(question.choices[index])
    return question._replace(answers=correct_choices)


def _has_integer_answer(question: Question) -> bool:
    """Return whether the question's row stores an answer as an integer, and not as text."""
    return any(column.casefold() in _ANSWER_COLUMNS and isinstance(cell, int) for column, cell in question.row.items())
