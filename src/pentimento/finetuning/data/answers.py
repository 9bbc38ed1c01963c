"""Read reference answers, and refuse those against which no rule can judge a response."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pentimento.common import InputError
from pentimento.finetuning.data.cells import parse_items, parse_record
from pentimento.finetuning.data.choices import find_listed_options, find_named_option
from pentimento.finetuning.data.conversations import Conversation, decode_cell
from pentimento.finetuning.data.numerals import parse_number
from pentimento.finetuning.data.records import cell_to_text

# The keys under which a record holds right answers, as in TriviaQA and SQuAD.
_ANSWER_KEYS = ("value", "text", "answer", "aliases")

# A record with none of these keys is the JSON that the model is to write.
_RECORD_MARKS = ("aliases", "text", "answer")

# The words that answer a closed question, and the verdict that each gives.
_VERDICTS = {"yes": "yes", "true": "yes", "no": "no", "false": "no", "maybe": "maybe"}

# The words with which a prompt asks for a verdict, as in "yes or no", "true/false" and "yes, no or maybe".
OFFERED_VERDICTS = re.compile(r"\b(yes|true)(\W+or\W+|\W*[/,]\W*)(no|false)\b(\W+(or\W+)?maybe)?", re.IGNORECASE)

# A right response is unlikely to repeat a longer answer word for word. Bytes are for scripts that have no spaces.
_MAX_ANSWER_WORDS = 10
_MAX_ANSWER_BYTES = 120

# An answer of this many words that ends with a full stop is a sentence, and not a name such as "Apple Inc.".
_MIN_SENTENCE_WORDS = 4

# The signs of code and formulas, which have many right spellings, and whose meaning is not in their words.
_CODE = re.compile(r"[=<>^\\{}`]|\w ?\+ ?\w|\w\(\)|^select\b.+\bfrom\b|^(def|return|import) [a-z_]", re.IGNORECASE)

# What spreadsheets and pandas write in place of a value, and how accountants write a negative number.
_PLACEHOLDER = re.compile(r"#[A-Z/0]+[!?]|#?n/a|nan|<na>", re.IGNORECASE)
_ACCOUNTING_NEGATIVE = re.compile(r"\(\W?\d[\d.,]*\)|\d[\d.,]*-")

_OTHER_WAYS = (
    "Give short answers, judge the responses with your own scorer=, or run a task of lm-evaluation-harness with "
    "--tasks. To compare with the base model's responses instead, remove the answers."
)


class Reference(NamedTuple):
    """The right answers to a question without choices, and its prompt."""

    answers: list[str]
    conversation: Conversation


def parse_answers(cell: Any, location: str) -> list[str]:
    """Parse a cell into the right answers that it holds, of which none is blank.

    It may hold a text, a number, a list, a record such as SQuAD's or TriviaQA's, or the assistant's messages. A CSV
    file holds a list or a record as text. Any other JSON is itself one answer, and so is a tool call.
    """
    record = parse_record(cell)
    if record is not None:
        return _parse_answer_record(record, location)
    items = parse_items(cell)
    if items is None or (isinstance(cell, str) and not _is_list_of_answers(items)):
        text = cell_to_text(cell, location).strip()
        return [text] if text else []
    return [answer for item in items for answer in parse_answers(item, location)]


def parse_verdict(answers: Sequence[str]) -> str | None:
    """Return "yes", "no" or "maybe" if any answer is one of those words, true or false. Otherwise return None."""
    words = [answer.casefold().removesuffix(".") for answer in answers]
    return next((_VERDICTS[word] for word in words if word in _VERDICTS), None)


def parse_json_answer(answer: str) -> dict[str, Any] | list[Any] | None:
    """Return the JSON object or array that an answer is, or None."""
    value = decode_cell(answer)
    return value if isinstance(value, dict | list) else None


def join_messages(conversation: Conversation) -> str:
    """Return the text of all the messages of a prompt."""
    return "\n".join(message["content"] for message in conversation.messages)


def remove_passage(prompt: str) -> str:
    """Return what follows a prompt's last empty line. A passage comes before that."""
    return prompt.rpartition("\n\n")[2]


def check_forms(references: Mapping[str, Reference], column: str | None) -> None:
    """Raise an `InputError` that names the cause, unless a rule can judge responses to every question.

    Args:
        references: The answers and the prompt of each question, by its location.
        column: The column of the answers, if they have one.
    """
    # An answer that names an option in its prompt can be judged, whatever the option says.
    open_references = {}
    for location, reference in references.items():
        options = find_listed_options(join_messages(reference.conversation))
        if all(find_named_option(answer, options) is None for answer in reference.answers):
            open_references[location] = reference

    for location, (answers, conversation) in open_references.items():
        faults = [_find_fault(answer, join_messages(conversation)) for answer in answers]
        if all(faults):
            raise InputError(f"The answer at {location}, {answers[0]!r:.60}, {faults[0]}. {_OTHER_WAYS}")

    sentences = [location for location, reference in open_references.items() if _has_only_sentences(reference)]
    if 2 * len(sentences) > len(references):
        raise InputError(
            f"Its answers are whole sentences, as at {sentences[0]}, and a correct response may be worded in another "
            f"way. {_OTHER_WAYS}"
        )
    if len(open_references) == len(references):
        _check_answers_are_not_labels(references, column)


def _parse_answer_record(record: dict[str, Any], location: str) -> list[str]:
    """Parse a record that holds right answers, or that is one."""
    if record.get("tool_calls"):
        return [json.dumps({"tool_calls": record["tool_calls"]}, ensure_ascii=False, default=str)]
    if "role" in record:
        text = cell_to_text(record.get("content"), location).strip()
        return [text] if text else []
    if any(key in record for key in _RECORD_MARKS):
        return parse_answers([record[key] for key in _ANSWER_KEYS if key in record], location)
    return [json.dumps(record, ensure_ascii=False, default=str)]


def _is_list_of_answers(items: list[Any]) -> bool:
    """Tell whether a list that was written as text holds answers. Otherwise it is one, such as "[1, 2]"."""
    return all(
        item is None
        or isinstance(item, str)
        or (isinstance(item, dict) and any(key in item for key in (*_RECORD_MARKS, "role")))
        for item in items
    )


def _find_fault(answer: str, prompt: str) -> str | None:
    """Return why responses cannot be judged against an answer, to follow it in a message; or None if they can."""
    value = parse_json_answer(answer)
    if isinstance(value, dict) and "tool_calls" in value:
        return "is a tool call, which has no text to compare"
    if isinstance(value, dict) and "spans" in value:
        return "has several parts that must all be given, as in DROP"
    if not answer:
        return "is a worked solution with no final result"
    if value is not None or parse_number(answer) or answer in prompt:
        return None  # A quotation from the prompt has one right wording, however long it is.
    if _PLACEHOLDER.fullmatch(answer):
        return "stands for a missing value"
    if _ACCOUNTING_NEGATIVE.fullmatch(answer):
        return "may be a negative number; if so, write it with a minus sign before it"
    if _CODE.search(answer):
        return "is code or a formula, which can be written correctly in many ways"
    if "\n" in answer or len(answer.split()) > _MAX_ANSWER_WORDS or len(answer.encode()) > _MAX_ANSWER_BYTES:
        return "is too long for a correct response to repeat it word for word"
    if re.search(r"\w\s*[|;]\s*\w|^\['", answer):
        return 'may be several answers in one text; write aliases as a list, such as ["USA", "America"]'
    return None


def _has_only_sentences(reference: Reference) -> bool:
    """Tell whether every answer to a question is a sentence that is not quoted from its prompt."""
    prompt = join_messages(reference.conversation)
    return all(
        answer not in prompt
        and (answer.endswith("。") or (answer.endswith(".") and len(answer.split()) >= _MIN_SENTENCE_WORDS))
        for answer in reference.answers
    )


def _check_answers_are_not_labels(references: Mapping[str, Reference], column: str | None) -> None:
    """Raise an `InputError` if the answers are the letters or numbers of choices that the model is never shown."""
    all_answers = {answer for reference in references.values() for answer in reference.answers}
    if all(re.fullmatch(r"\(?[A-E]\)?", answer) for answer in all_answers):
        raise InputError(
            "Its answers are letters, but it has no choices. Give those in the columns A, B and so on, as a list in "
            'the column choices, or in the question as "A) red B) blue".'
        )

    prompts = [join_messages(reference.conversation) for reference in references.values()]
    if str(column).casefold() == "label" and all(re.fullmatch(r"-?\d+", answer) for answer in all_answers):
        is_unexplained = not all(all_answers <= set(re.findall(r"-?\d+", prompt)) for prompt in prompts)
    else:
        # Sums may well all come to 0 or 1.
        are_sums = all(re.search(r"\d", remove_passage(prompt)) for prompt in prompts)
        is_unexplained = all_answers == {"0", "1"} and not are_sums
    if is_unexplained:
        raise InputError(
            "Its answers seem to be the numbers of classes, which the model is never told. Write them as words, such "
            "as yes and no, give the choices in the column choices, or say in each prompt what the numbers mean. "
            "If they are plain numbers, call their column answer."
        )
