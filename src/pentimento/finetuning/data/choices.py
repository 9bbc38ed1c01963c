"""Read the choices of multiple-choice questions, and find which of them an answer names."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from string import ascii_uppercase
from typing import Any, TypeAlias

from pentimento.common import InputError
from pentimento.finetuning.data.cells import parse_items, parse_record
from pentimento.finetuning.data.records import cell_to_text

# A column with one choice, such as A, option_a, opa, answerA, choice1 or ending0.
_CHOICE_COLUMN = re.compile(
    r"(?P<prefix>|op|opt|option|choice|ans|answer|ending|alternative)[ _-]?(?P<label>[a-j]|\d\d?)", re.IGNORECASE
)

# A column with one wrong choice, as SciQ and GPQA have.
_DISTRACTOR_COLUMN = re.compile(r"(distractor|(incorrect|wrong)[ _]answer)[ _]?\d*", re.IGNORECASE)

# The letter before an option in a text: "A)", "(A)", "[A]", "A." or "A:". In "B.C." and "A.D." it is not one.
OPTION_LABEL = re.compile(r"(?<![\w.'’])[(\[]?([A-Ja-j])(?:[)\]]|[.:](?![A-Za-z]\.)| -(?= ))[ \t]*")

# A choice such as "All of the above" or "Both A and B" means nothing unless the others are shown.
_REFERENCE_TO_CHOICES = re.compile(
    r"(?i:\b(all|none|both|neither|any) (of )?(the above|above|these|them|the (options|choices))\b)"
    r"|^((?i:both|neither) )?\(?[A-J]\)?(,| and| nor| &) \(?[A-J]\b"
)

_Matcher: TypeAlias = Callable[[str, Sequence[str]], int | None]
"""A function from an answer and the choices to the index of the choice that the answer names, or None."""


def find_choice_columns(columns: Sequence[str]) -> list[str]:
    """Return, in order, two or more columns with one prefix and with labels that count up from A, 0 or 1."""
    columns_by_prefix: dict[str, dict[str, str]] = {}
    for column in columns:
        match = _CHOICE_COLUMN.fullmatch(column)
        if match:
            columns_by_prefix.setdefault(match["prefix"].casefold(), {})[match["label"].upper()] = column

    for columns_by_label in columns_by_prefix.values():
        count = len(columns_by_label)
        for labels in (ascii_uppercase[:count], range(count), range(1, count + 1)):
            names = [str(label) for label in labels]
            if count > 1 and set(names) == columns_by_label.keys():
                return [columns_by_label[name] for name in names]
    return []


def find_distractor_columns(columns: Sequence[str]) -> list[str]:
    """Return the columns that hold a wrong choice each."""
    return [column for column in columns if _DISTRACTOR_COLUMN.fullmatch(column)]


def parse_choices(cell: Any, location: str) -> list[str]:
    """Parse a cell of choices into their texts, in the order of their labels.

    It may hold a list of texts, a list of records with a `label` and a `text`, a record of those two lists as in ARC,
    a record of texts by their letters, or one text with a letter before each choice.
    """
    if cell is None:
        return []
    items = _list_choices(cell, location)
    while items and items[-1] is None:  # This row has fewer choices than the table has columns.
        items.pop()
    choices = [cell_to_text(item, location).strip() for item in items]
    if len(choices) == 1:
        raise InputError(f'The choices at {location} must be a list of two or more, such as ["yes", "no"].')
    if not all(choices):
        raise InputError(f"A choice at {location} is empty.")
    return _remove_labels(choices)


def find_listed_options(text: str) -> list[str]:
    """Return the options that a text lists under the letters A, B and so on. Of several lists, take the last."""
    labels: list[re.Match[str]] = []
    last_list: list[re.Match[str]] = []
    for label in OPTION_LABEL.finditer(text):
        if label[1] in "Aa":
            labels = [label]
        elif labels and ord(label[1]) == ord(labels[-1][1]) + 1:
            labels.append(label)
            last_list = labels

    ends = [label.start() for label in last_list[1:]] + [len(text)]
    options = [text[label.end() : end].strip().partition("\n")[0] for label, end in zip(last_list, ends, strict=False)]
    return [re.sub(r"[,;]?( or)?\??$", "", option) for option in options]


def find_named_option(answer: str, options: Sequence[str]) -> int | None:
    """Return the index of the option that an answer names by its letter or else by its text, or None."""
    index = _match_by_letter(answer, options)
    return _match_by_text(answer, options) if index is None else index


def refer_to_each_other(choices: Sequence[str]) -> bool:
    """Tell whether any choice is about the others, as "None of the above" is."""
    return any(_REFERENCE_TO_CHOICES.search(choice) for choice in choices)


def format_choices(choices: Sequence[str]) -> str:
    """Write each choice on a line, after its letter."""
    return "\n".join(f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False))


def find_correct_choices(
    rows: Mapping[str, tuple[Sequence[str], Sequence[str]]], counts_from_one: bool
) -> dict[str, list[str]]:
    """Return the texts of the correct choices of each row that has choices, by its location.

    One way of naming choices must fit the whole data set, since an answer such as "1" or "A" can be read in several.

    Args:
        rows: The answers and the choices of each row, by its location.
        counts_from_one: Whether the choices are numbered from 1 in the data, as in the columns option1 to option4.
    """
    rows = {location: (answers, choices) for location, (answers, choices) in rows.items() if choices}
    positional_matchers: list[_Matcher] = [partial(_match_by_number, first_number=0), _match_by_letter_or_number]
    if counts_from_one:
        positional_matchers.reverse()
    readings = [_read_answers(rows, matcher) for matcher in (_match_by_text, *positional_matchers)]
    complete_readings = [reading for reading in readings if len(reading) == len(rows)]

    if not complete_readings:
        # The way that fails least often is probably the one that the user meant.
        likeliest_reading = max(readings, key=len)
        location = next(location for location in rows if location not in likeliest_reading)
        answers, choices = rows[location]
        raise InputError(
            f"The answer {answers[0]!r:.60} at {location} names none of its choices, {list(choices)!r:.120}. "
            "Give every answer as a choice's text, as its number from 0, or as its letter."
        )

    reading, *other_readings = complete_readings
    is_by_text = reading is readings[0]
    if is_by_text and other_readings and reading != other_readings[0]:
        location = next(location for location in rows if reading[location] != other_readings[0][location])
        answer = rows[location][0][0]
        remedy = "number from 0" if answer.isalpha() else "letter"
        raise InputError(
            f"Its answers can be read as the choices' texts or as their positions: at {location}, {answer!r} may mean "
            f"{reading[location][0]!r} or {other_readings[0][location][0]!r}. Give every answer as its {remedy}."
        )
    return reading


def _list_choices(cell: Any, location: str) -> list[Any]:
    """Return the items of a cell of choices. If they have labels, put them in that order."""
    record = parse_record(cell)
    if record is not None and "text" in record:
        texts = parse_items(record["text"]) or [record["text"]]
        labels = parse_items(record.get("label")) or range(len(texts))
    elif record is not None:
        texts = list(record.values())
        labels = list(record)
    else:
        items = parse_items(cell)
        if items is None:
            return list(find_listed_options(cell_to_text(cell, location))) or [cell]
        if not all(isinstance(item, dict) and "text" in item for item in items):
            return items
        texts = [item["text"] for item in items]
        labels = [item.get("label", index) for index, item in enumerate(items)]

    if len(labels) != len(texts) or not all(re.fullmatch(r"[A-Za-z]|\d+", str(label)) for label in labels):
        raise InputError(f"The choices at {location} must each have a letter or a number as a label: {cell!r:.80}.")
    order = sorted(range(len(texts)), key=lambda index: str(labels[index]).zfill(3))
    return [texts[index] for index in order]


def _remove_labels(choices: list[str]) -> list[str]:
    """Remove the letters from choices that all begin with theirs, as in ["A. red", "B. blue"]."""
    texts = []
    for letter, choice in zip(ascii_uppercase, choices, strict=False):
        label = OPTION_LABEL.match(choice)
        if label and label[1].upper() == letter and label.end() < len(choice):
            texts.append(choice[label.end() :])
    return texts if len(texts) == len(choices) else choices


def _read_answers(rows: Mapping[str, tuple[Sequence[str], Sequence[str]]], matcher: _Matcher) -> dict[str, list[str]]:
    """Return the correct choices of those rows whose answers can all be read in one way."""
    correct_choices = {}
    for location, (answers, choices) in rows.items():
        indices = [matcher(answer, choices) for answer in answers]
        if None not in indices:
            correct_choices[location] = [choices[index] for index in indices if index is not None]
    return correct_choices


def _match_by_text(answer: str, choices: Sequence[str]) -> int | None:
    """Match an answer that repeats the text of a choice. Its case may differ if that leaves only one choice."""
    if answer in choices:
        return choices.index(answer)
    plain_answer = answer.casefold().removesuffix(".0")  # pandas writes integers as floats if their column has a gap.
    indices = [index for index, choice in enumerate(choices) if choice.casefold().removesuffix(".0") == plain_answer]
    return indices[0] if len(indices) == 1 else None


def _match_by_number(answer: str, choices: Sequence[str], first_number: int) -> int | None:
    """Match an answer that is the number of a choice, counted from `first_number`."""
    digits = answer.removesuffix(".0")
    if not digits.isdecimal():
        return None
    index = int(digits) - first_number
    return index if 0 <= index < len(choices) else None


def _match_by_letter(answer: str, choices: Sequence[str]) -> int | None:
    """Match an answer that is the letter of a choice, as in "B", "(B)" or "B. blue"."""
    match = re.fullmatch(r"[(\[]?([A-Za-z])(?:[)\].:]\s*(.*))?", answer)
    if not match:
        return None
    index = ascii_uppercase.index(match[1].upper())
    if index >= len(choices) or (match[2] and match[2] != choices[index]):
        return None
    return index


def _match_by_letter_or_number(answer: str, choices: Sequence[str]) -> int | None:
    """Match an answer that is the letter of a choice or its number from 1. ARC mixes the two."""
    index = _match_by_letter(answer, choices)
    return _match_by_number(answer, choices, first_number=1) if index is None else index
