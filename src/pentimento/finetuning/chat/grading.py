"""Grade a response against the reference answers of its question, by a rule for each form of answer.

The forms are a listed option, yes or no, JSON, a number and a short text. Reading the questions refuses any other.
The words that the rules look for, such as "not" and "the answer is", are English.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from fractions import Fraction
from typing import Any

from pentimento.finetuning.chat.mentions import (
    DENYING_WORDS,
    find_mentions,
    is_measure,
    mentions,
    split_answer,
    split_words,
)
from pentimento.finetuning.data.answers import (
    OFFERED_VERDICTS,
    join_messages,
    parse_json_answer,
    parse_verdict,
    remove_passage,
)
from pentimento.finetuning.data.choices import OPTION_LABEL, find_listed_options, find_named_option
from pentimento.finetuning.data.numerals import Numeral, find_numerals, parse_number, standardise_numerals
from pentimento.finetuning.data.questions import RESULT_MARKER, Question

# What a response puts before the answer that it settles on.
_STATEMENT = re.compile(
    r"\\boxed\{|#### (?=\W*\d)|\banswer(?: to (?:this|the|your) question)?(?: is\b:?| would be\b|\W{0,2}:)"
    r"(?! (?:based|correct|right|incorrect|wrong|not)\b)",
    re.IGNORECASE,
)

# A full stop does not end a sentence after a single letter, as in "A. Paris".
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Za-z]\.)\s+|(?<=[。！？])|\n")

# A shorter question may itself be a right response, so its copies are not removed.
_MIN_ECHO_WORDS = 3

# A mention repeats the question if it follows the same words there, as in "capital of Singapore".
_REPEATED_CONTEXT_WORDS = 2

# "No" and "maybe" are verdicts only where they stand alone, unlike in "no evidence".
_VERDICT = re.compile(
    r"(?P<denial>\bnot |n['’]t )?\b(?P<word>yes|true|false|(?:no|maybe)(?!-\w| (?!(?:it|they|he|she|i|the)\b)\w))\b",
    re.IGNORECASE,
)

# A capital letter that names an option without a bracket or a stop after it.
_BARE_LETTER = re.compile(r"(?<![\w.'’°-])([A-J])(?![\w'’+#-]|\.\w| (?!(?:is|or|and|because)\b)[a-z])")
_LETTER_AFTER_NOUN = re.compile(r"\b(?i:option|choice|letter) ([A-J])\b")

# The numbers of a list's items and of steps, which are never results.
_ITEM_NUMBER = re.compile(r"^[ *#]*(?:\d\d?[.)](?= +\S)|step \d+)", re.IGNORECASE | re.MULTILINE)

# These two seldom give a result: "First, add them", "in a second".
_ORDINAL_AS_WORD = re.compile(r"(?<!-)\b(?:first|second)\b", re.IGNORECASE)

# After an equation, these lead to another result: "48 / 2 = 24, so 72 in all".
_FURTHER_STEP = re.compile(r"\b(?:so|which is|thus|therefore)\b", re.IGNORECASE)

_DENIED_NUMBER = re.compile(rf"{DENYING_WORDS} \W?$", re.IGNORECASE)


def is_correct(response: str, question: Question) -> bool:
    """Tell whether a response is right, for a question that has answers and no choices."""
    answers = question.final_answers
    response = _remove_echo(response, question.text)

    options = find_listed_options(join_messages(question.conversation))
    correct_options = {find_named_option(answer, options) for answer in answers} - {None}
    if correct_options:
        return _find_chosen_option(response, options) in correct_options

    verdict = parse_verdict(answers)
    if verdict and _find_verdict(response) == verdict:
        return True
    return any(_matches(response, answer, question) for answer in answers if not parse_verdict([answer]))


def contains_answer(response: str, answers: Sequence[str]) -> bool:
    """Tell whether a response holds a short answer or any of its aliases, as whole words, and does not deny it."""
    return any(mentions(response, answer) for answer in answers)


def final_number_is(response: str, answer: str) -> bool:
    """Tell whether a response's result is the number `answer`: the number that it states as such, or else its last."""
    expected = parse_number(answer)
    if expected is None:
        raise ValueError(f"{answer!r} is not a number.")
    return _gives_number(response, expected, prompt="", is_worked=True)


def _matches(response: str, answer: str, question: Question) -> bool:
    """Judge a response against one answer that is JSON, a number or a text."""
    json_value = parse_json_answer(answer)
    if json_value is not None:
        return json_value in _find_json_values(response)

    asked_words = split_words(_find_asking_sentence(question.text))
    answer_words = split_answer(answer)
    number = parse_number(answer)
    if number is not None:
        rivals = [rival for rival in _find_rivals(asked_words, answer_words) if parse_number(rival)]
        if rivals and not question.is_worked:
            return _prefers(response, answer_words, rivals)
        return _gives_number(response, number, question.text, is_worked=question.is_worked)

    if question.is_worked:
        response = response.rpartition(RESULT_MARKER)[2]
    response = _STATEMENT.split(response)[-1]
    rivals = _find_rivals(split_words(remove_passage(question.text)), answer_words)
    if rivals:
        return _prefers(response, answer_words, rivals)
    return _gives_text(response, answer, asked_words)


def _gives_text(response: str, answer: str, asked_words: Sequence[str]) -> bool:
    """Tell whether a response gives a short text, other than in repeating the question. "5" gives "5 km"."""
    words = split_words(response)
    answer_words = split_answer(answer)
    has_implied_unit = is_measure(answer_words) or (len(answer_words) == 2 and answer_words[1] in asked_words)
    if has_implied_unit and words == answer_words[:1] and parse_number(response):
        return True
    if find_mentions(asked_words, answer_words):
        # Any response on the question's subject comes to name it, so only the first sentence counts.
        first_sentence = next(iter(_split_sentences(response)), "")
        if not _find_new_mentions(split_words(first_sentence), answer_words, asked_words):
            return False
    return mentions(response, answer)


# The parts of a prompt and of a response


def _split_sentences(text: str) -> list[str]:
    return [sentence for sentence in _SENTENCE_END.split(text) if sentence.strip()]


def _find_asking_sentence(prompt: str) -> str:
    """Return the last sentence of a prompt that ends with a question mark, or an empty text."""
    sentences = [sentence.strip() for sentence in _split_sentences(prompt)]
    return next((sentence for sentence in reversed(sentences) if sentence.endswith(("?", "？"))), "")


def _remove_echo(response: str, prompt: str) -> str:
    """Remove the copies of the prompt, and of its question, from a response."""
    for echo in (prompt, _find_asking_sentence(prompt)):
        if len(echo.split()) >= _MIN_ECHO_WORDS:
            response = re.sub(re.escape(echo), "", response, flags=re.IGNORECASE)
    return response


def _find_statement(response: str) -> str:
    """Return the sentence that follows the last "the answer is" or the like, or an empty text."""
    after_statement = _STATEMENT.split(response)[1:]
    sentences = _split_sentences(after_statement[-1].lstrip("*: ")) if after_statement else []
    return sentences[0].strip() if sentences else ""


# Listed options


def _find_chosen_option(response: str, options: Sequence[str]) -> int | None:
    """Return the option that a response states as its answer, or else names first. Naming several chooses none."""
    lines = [line for line in response.replace("*", "").splitlines() if line.strip()]
    is_listed = [False, *(bool(OPTION_LABEL.match(line.lstrip(" -"))) for line in lines), False]
    # Lines that each begin with a letter, one after another, go through the options and choose none.
    kept_lines = [
        line
        for index, line in enumerate(lines, start=1)
        if not (is_listed[index] and (is_listed[index - 1] or is_listed[index + 1]))
    ]
    for sentence in [_find_statement(response), *_split_sentences("\n".join(kept_lines))]:
        named = _find_options_by_letter(sentence, len(options)) or _find_options_by_text(sentence, options)
        if named:
            return named.pop() if len(named) == 1 else None
    return None


def _find_options_by_letter(sentence: str, n_options: int) -> set[int]:
    """Return the indices of the options whose letters a sentence gives, and does not deny."""
    sentence = re.sub(rf"(?i:{DENYING_WORDS} (?:option )?)\(?[A-J]\b", "", sentence.strip())
    opening_label = OPTION_LABEL.match(sentence + ".")
    if opening_label and not find_listed_options(sentence):
        letters = [opening_label[1]]  # The option's own text may follow, with other letters in it.
    else:
        letters = _BARE_LETTER.findall(sentence) + _LETTER_AFTER_NOUN.findall(sentence)
        letters += [label[1] for label in OPTION_LABEL.finditer(sentence)]
    indices = {ord(letter.upper()) - ord("A") for letter in letters}
    return {index for index in indices if index < n_options}


def _find_options_by_text(sentence: str, options: Sequence[str]) -> set[int]:
    """Return the indices of the options whose texts a sentence holds, other than as part of a longer option."""
    mentioned = {index: option for index, option in enumerate(options) if mentions(sentence, option)}
    return {
        index
        for index, option in mentioned.items()
        if not any(len(other) > len(option) and mentions(other, option) for other in mentioned.values())
    }


# Yes or no, and JSON


def _find_verdict(response: str) -> str | None:
    """Return the "yes", "no" or "maybe" that a response states as its answer, or else gives first."""
    response = OFFERED_VERDICTS.sub("", re.sub(r"(?i)\byes and no\b", "maybe", response))
    match = _VERDICT.search(_find_statement(response)) or _VERDICT.search(response)
    if match is None:
        return None
    verdict = parse_verdict([match["word"]])
    return {"yes": "no", "no": "yes"}.get(verdict or "") if match["denial"] else verdict


def _find_json_values(response: str) -> list[Any]:
    """Return the outermost JSON objects and arrays in a response."""
    values = []
    end = 0
    for bracket in re.finditer(r"[\[{]", response):
        if bracket.start() >= end:
            with suppress(ValueError, RecursionError):
                value, end = json.JSONDecoder().raw_decode(response, bracket.start())
                values.append(value)
    return values


# Numbers


def _gives_number(response: str, expected: Numeral, prompt: str, *, is_worked: bool) -> bool:
    """Tell whether a response gives a number.

    A number that it states as its answer settles that. A calculation is judged by its last number. Any other response
    may give the number last, or in its first sentence with numbers. Numbers that repeat the question's are passed over.
    """
    given_values = {number.value for number in _find_numbers(remove_passage(prompt))}

    stated_numbers = _find_results(_find_statement(response), given_values)
    if stated_numbers:
        return stated_numbers[0].equals(expected)

    sentences = _split_sentences(_ITEM_NUMBER.sub("", response))
    results = [_find_results(sentence, given_values) for sentence in sentences]
    candidates = next((numbers[-1:] for numbers in reversed(results) if numbers), [])
    if not is_worked and "=" not in response:
        new_results = [numbers for numbers in results if numbers and numbers[0].value not in given_values]
        candidates += new_results[0] if new_results else []
    return any(candidate.equals(expected) for candidate in candidates)


def _find_results(sentence: str, given_values: Collection[Fraction]) -> list[Numeral]:
    """Return the result of a sentence's last equation, or else its numbers, preferring those that were not given."""
    _, equals_sign, ending = sentence.rpartition("=")
    numbers = _find_numbers(ending)
    if equals_sign and not _FURTHER_STEP.search(ending):
        return numbers[:1]
    return [number for number in numbers if number.value not in given_values] or numbers


def _find_numbers(text: str) -> list[Numeral]:
    """Return the numbers that a text does not deny."""
    text = standardise_numerals(_ORDINAL_AS_WORD.sub("", text))
    return [number for number in find_numerals(text) if not _is_denied(text, number)]


def _is_denied(text: str, number: Numeral) -> bool:
    preceding_words = text[: number.start].rsplit(" ", 3)[-3:]
    return bool(_DENIED_NUMBER.search(" ".join(preceding_words)))


# Answers that the question itself holds


def _find_new_mentions(words: Sequence[str], answer_words: Sequence[str], asked_words: Sequence[str]) -> list[int]:
    """Return where a response's words mention the answer, other than in repeating a phrase of the question."""
    new_mentions = []
    for index in find_mentions(words, answer_words):
        phrase = words[max(index - _REPEATED_CONTEXT_WORDS, 0) : index + len(answer_words)]
        if index < _REPEATED_CONTEXT_WORDS or not find_mentions(asked_words, phrase):
            new_mentions.append(index)
    return new_mentions


def _find_rivals(asked_words: Sequence[str], answer_words: Sequence[str]) -> list[str]:
    """Return the word across "or" from the answer, if the question offers it as in "Mars or Jupiter?"."""
    words = _remove_articles(asked_words)
    rivals = []
    for start in find_mentions(words, answer_words):
        end = start + len(answer_words)
        if start > 1 and words[start - 1] == "or":
            rivals.append(words[start - 2])
        if end + 1 < len(words) and words[end] == "or":
            rivals.append(words[end + 1])
    return [rival for rival in rivals if rival not in answer_words]


def _prefers(response: str, answer_words: Sequence[str], rivals: Sequence[str]) -> bool:
    """Tell whether a response names the answer before its rivals, other than in a pair such as "Mars and Jupiter"."""
    words = _remove_articles(split_words(f"{_find_statement(response)}\n{response}"))
    answer_pattern = re.escape(" ".join(answer_words))
    rival_pattern = "(?:" + "|".join(map(re.escape, rivals)) + ")"
    pair_pattern = rf"{answer_pattern} (?:or|and) {rival_pattern}|{rival_pattern} (?:or|and) {answer_pattern}"
    words = re.sub(pair_pattern, "", " ".join(words)).split()

    answer_places = find_mentions(words, answer_words)
    rival_places = [place for rival in rivals for place in find_mentions(words, [rival])]
    return bool(answer_places) and answer_places[0] < min(rival_places, default=len(words))


def _remove_articles(words: Sequence[str]) -> list[str]:
    return [word for word in words if word not in ("a", "an", "the")]
