"""A user's questions: with answers to look for, with choices, or with neither."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any, NamedTuple

from pentimento.common import InputError, listed
from pentimento.finetuning.data.conversations import (
    IMAGE_COLUMNS,
    Conversation,
    RowReader,
    as_list,
    decoded,
    single_turn,
)
from pentimento.finetuning.data.files import Source, folder_of
from pentimento.finetuning.data.formats import Row, stream_of
from pentimento.finetuning.data.records import CHATS, PROMPT_PARTS, Records, as_text

MOST = 20_000
_ASKED = ("question", "prompt", "instruction", "input", "query", *CHATS, "text")
_ANSWERS = ("answer", "answers", "answerkey", "completion", "response", "output", "target", "label")
_CHOICES = ("choices", "options")
_SETTING = ("system", "tools", "chat_template_kwargs", *IMAGE_COLUMNS)


class Question(NamedTuple):
    """Any of `answers` is right. `row` is as the user gave it."""

    chat: Conversation
    answers: list[str]
    choices: list[str]
    row: Row


@dataclass(frozen=True)
class QuestionSet:
    name: str
    rows: Sequence[Question]


def read_questions(source: Source, name: str, ignored: Sequence[str] = (), *, has_scorer: bool = False) -> QuestionSet:
    """Read every row, in its own order. A user's scorer may find the answer in any column."""
    records = Records(stream_of(source, [*_ASKED, *_ANSWERS, *_CHOICES]), name)
    if len(records) > MOST:
        raise InputError(f"It has {len(records):,} rows, and at most {MOST:,} are asked. Give a sample.")
    asked, answer, choices = (records.column(each) for each in (_ASKED, _ANSWERS, _CHOICES))
    if asked is None:
        raise InputError(f"None of its columns, {listed(records.columns)}, is called question, prompt or messages.")
    rows = [(where, row) for where, row in records.rows() if row]
    found = [_question(row, where, asked, answer, choices, folder_of(source)) for where, row in rows]
    if any(each.answers or each.choices for each in found):
        for (where, _), each in zip(rows, found, strict=True):
            if not each.answers:
                raise InputError(f"The question at {where} has no answer.")
    further = {"context", "input"} if asked.casefold() == "instruction" else set()
    used = {asked, answer, choices, *(each for each in records.columns if each.casefold() in further)}
    unread = {name for name in records.columns if name not in used and name.casefold() not in _SETTING}
    records.check_unread(unread, ignored, PROMPT_PARTS)
    unexplained = sorted(name for name in unread if name.casefold() not in map(str.casefold, ignored))
    if unexplained and not has_scorer and not any(question.answers for question in found):
        raise InputError(
            f"It has no column called answer, and may have its answers in {listed(unexplained)}. Rename that column. "
            f"To compare with the base model's responses instead, give --ignore-columns {','.join(unexplained)} "
            "(ignore_columns=)."
        )
    return QuestionSet(name, _with_right_choices(found))


def _question(row: Row, where: str, asked: str, answer: str | None, choices: str | None, folder: Path) -> Question:
    if asked not in row:
        raise InputError(f"There is no {asked} at {where}.")
    cells = {key.casefold(): cell for key, cell in row.items()}
    messages = row[asked]
    if asked.casefold() not in CHATS and not isinstance(messages, list):
        further = [cells[key] for key in ("input", "context") if asked.casefold() == "instruction" and key in cells]
        messages = single_turn("\n".join(as_text(each, where).strip() for each in (messages, *further))).messages
    about = {key: cells[key] for key in _SETTING if key in cells}
    chat = RowReader({"messages": messages} | about, where, "", folder).read(set())
    assert isinstance(chat, Conversation)
    answers = _texts(row[answer], where) if answer and answer in row else []
    if chat.messages[-1]["role"] == "assistant" and len(chat.messages) > 1:
        answers, chat = (
            answers or [chat.messages[-1]["content"]],
            Conversation(chat.messages[:-1], None, chat.arguments),
        )
    options = _texts(decoded(row[choices]), where) if choices and choices in row else []
    if len(options) == 1:
        raise InputError(f'The choices at {where} must be a list of two or more, such as ["yes", "no"].')
    if not all(options):
        raise InputError(f"A choice at {where} is empty.")
    return Question(chat, answers, options, row)


def _texts(cell: Any, where: str) -> list[str]:
    """One text, or a list of them; also under `text`, as ARC and SQuAD have theirs, or as messages.

    A table holds a list as text, in JSON or as Python writes it. Any other JSON is an answer as it stands.
    """
    given = decoded(cell)
    given = as_list(given.get("text") if isinstance(given, dict) else given)
    if given is not None and (not isinstance(cell, str) or all(isinstance(each, str) for each in given)):
        return [as_text(each.get("content", each) if isinstance(each, dict) else each, where).strip() for each in given]
    return [json.dumps(cell, ensure_ascii=False) if isinstance(cell, dict) else as_text(cell, where).strip()]


def _number(answer: str, first: int) -> int | None:
    return int(digits) - first if (digits := answer.removesuffix(".0")).isdecimal() else None


_PLACES: dict[str, Callable[[str, list[str]], int | None]] = {
    "texts": lambda answer, choices: next(
        (at for at, c in enumerate(choices) if c.casefold() == answer.casefold()), None
    ),
    "numbers from 0": lambda answer, _: _number(answer, 0),
    "letters": lambda answer, _: (
        ascii_uppercase.find(answer.upper()) if answer.isalpha() and len(answer) == 1 else _number(answer, 1)
    ),
}
"""Ways to name the right choice. ARC mixes letters with numbers from 1."""


def _with_right_choices(found: list[Question]) -> list[Question]:
    """One way must fit the whole file. A number that is not text is first taken as a place."""
    chosen = [each for each in found if each.choices]
    if not chosen:
        return found
    numbered = all(
        any(key.casefold() in _ANSWERS and isinstance(cell, int) for key, cell in each.row.items()) for each in chosen
    )
    misfits = []
    for way in sorted(_PLACES, key=lambda way: numbered and way == "texts"):
        places = [[_PLACES[way](answer, each.choices) for answer in each.answers] for each in chosen]
        unfit = [each for each, ats in zip(chosen, places, strict=True) if not set(ats) <= {*range(len(each.choices))}]
        if not unfit:
            right = iter([each.choices[at or 0] for at in ats] for each, ats in zip(chosen, places, strict=True))
            return [each._replace(answers=next(right)) if each.choices else each for each in found]
        misfits.append(unfit)
    worst = min(misfits, key=len)[0]
    raise InputError(
        f"The answer {worst.answers[0]!r:.60} to {worst.chat.messages[-1]['content']!r:.80} names none of its choices. "
        "Give every answer as a choice's text, as its number from 0, or as its letter."
    )
