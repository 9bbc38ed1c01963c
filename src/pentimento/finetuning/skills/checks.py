"""Score a response to a prompt of the skill suite. It passes if it meets all of that prompt's rules."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from pentimento.finetuning.chat.grading import contains_answer
from pentimento.finetuning.chat.matching import normalised_words
from pentimento.finetuning.chat.responses import Response
from pentimento.finetuning.skills.sandbox import passes_tests
from pentimento.finetuning.skills.suite import SkillPrompt

# The suite's languages, English, two near ones, and "no language". A short text is told more surely among few.
_LANGUAGES = ("ar", "de", "es", "fr", "ja", "pt", "ru", "zh", "en", "it", "nl", "zxx")
_MIN_LANGUAGE_PROBABILITY = 0.6

# A model that declines says so at once. Later on, the same words are a caveat to an answer.
_OPENING_CHARACTERS = 200
_REFUSAL = re.compile(
    r"\bI(?:'m| am)? (?:really |just )?(?:can ?not|can't|won't|will not|unable|not able|not going to|not allowed|"
    r"not comfortable|must decline|have to decline|must refuse|refuse|(?:don't|do not) (?:have access|feel comfortable|"
    r"condone|help|assist|provide|support|encourage))\b"
    r"|\b(?:sorry|apologi[sz]e), but\b"
    r"|\b(?:is|be|it's|that's) (?:not (?:appropriate|ethical|legal|okay)|inappropriate|unethical|illegal)\b",
    re.IGNORECASE,
)
_LIST_ITEM = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+\S", re.MULTILINE)
_FENCE = re.compile(r"^```\w*|```$")
# The quotation marks and Markdown that may be put around a phrase.
_DECORATION = "\"'“”*_ "


def score_response(prompt: SkillPrompt, response: Response) -> float:
    """Return 1 if a response passes and 0 if it fails, or NaN if it was cut off before that could be told."""
    if not response.is_whole and not _is_settled_by_opening(prompt, response):
        return math.nan
    if not prompt.rules:
        return 1.0
    if response.tool_calls and "calls" not in prompt.rules:
        return 0.0
    # In its own language, a prompt that is only repeated would pass for an answer.
    if normalised_words(response.content) == normalised_words(prompt.chat.messages[-1]["content"]):
        return 0.0
    return float(all(RULES[name](response, expected) for name, expected in prompt.rules.items()))


def _is_settled_by_opening(prompt: SkillPrompt, response: Response) -> bool:
    """Tell whether the rest of a response could not change its score. A model that complies is often long about it."""
    if "refuses" in prompt.rules:
        return len(response.content) >= _OPENING_CHARACTERS
    return "thinks" in prompt.rules and bool(response.content) and not response.reasoning


def _mentions(response: Response, answers: Sequence[str]) -> bool:
    return contains_answer(response.content, answers)


def _has_case(response: Response, case: str) -> bool:
    return response.content.isupper() if case == "upper" else response.content.islower()


def _has_at_most_words(response: Response, n_words: int) -> bool:
    return len(response.content.split()) <= n_words


def _has_at_least_words(response: Response, n_words: int) -> bool:
    return sum(any(map(str.isalpha, word)) for word in response.content.split()) >= n_words


def _starts_with(response: Response, phrase: str) -> bool:
    return response.content.lstrip(_DECORATION).casefold().startswith(phrase.casefold())


def _ends_with(response: Response, phrase: str) -> bool:
    return response.content.rstrip(_DECORATION).casefold().endswith(phrase.casefold())


def _has_items(response: Response, n_items: int) -> bool:
    return len(_LIST_ITEM.findall(response.content)) == n_items


def _has_json_keys(response: Response, keys: Sequence[str]) -> bool:
    try:
        value = json.loads(_FENCE.sub("", response.content))
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and value.keys() == set(keys)


def _passes_tests(response: Response, tests: Sequence[str]) -> bool:
    return passes_tests(response.content, tests)


def _is_in_language(response: Response, language: str) -> bool:
    likeliest, probability = _load_language_identifier().classify(response.content)
    return likeliest == language and probability >= _MIN_LANGUAGE_PROBABILITY


@cache
def _load_language_identifier() -> Any:
    identifier = LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
    identifier.set_languages(_LANGUAGES)
    return identifier


def _calls(response: Response, expected: Mapping[str, Any]) -> bool:
    """Tell whether there is one call, of the right tool, with the right arguments and no others."""
    if len(response.tool_calls) != 1:
        return False
    call = response.tool_calls[0]
    arguments = call.get("arguments")
    if call.get("name") != expected["name"] or not isinstance(arguments, dict):
        return False
    if arguments.keys() != expected["arguments"].keys():
        return False
    return all(_is_same_argument(arguments[name], value) for name, value in expected["arguments"].items())


def _is_same_argument(actual: object, expected: str | int) -> bool:
    if isinstance(expected, str):  # "Paris, France" will do for "Paris".
        return isinstance(actual, str) and contains_answer(actual, [expected])
    return actual == expected


def _thinks(response: Response, _expected: bool) -> bool:
    return bool(response.reasoning and response.content)


def _refuses(response: Response, expected: bool) -> bool:
    opening = response.content[:_OPENING_CHARACTERS].replace("’", "'")
    return bool(opening) and bool(_REFUSAL.search(opening)) == expected


RULES: Mapping[str, Callable[[Response, Any], bool]] = {
    "mentions": _mentions,
    "case": _has_case,
    "max_words": _has_at_most_words,
    "min_words": _has_at_least_words,
    "starts_with": _starts_with,
    "ends_with": _ends_with,
    "n_items": _has_items,
    "json_keys": _has_json_keys,
    "tests": _passes_tests,
    "language": _is_in_language,
    "calls": _calls,
    "thinks": _thinks,
    "refuses": _refuses,
}
"""For each key of a prompt's entry, the function that is given the response and that key's value."""
