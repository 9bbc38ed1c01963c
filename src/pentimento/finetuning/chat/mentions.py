"""Find where a response mentions a short answer, whatever its case, accents, punctuation and way of writing numbers."""

import re
import unicodedata
from collections.abc import Sequence

from pentimento.finetuning.data.numerals import find_numerals, standardise_numerals

# The words that deny what follows them, as in "not Paris". Among a text's words, `_DENIAL` marks what is denied.
DENYING_WORDS = r"(?:\bnot|n['’]t|\brather than|\binstead of)"
_DENIAL = "¬"
_DENYING_PHRASE = re.compile(rf"{DENYING_WORDS}[ *_\"“]+(?:(?:in|the|an?)[ *_\"“]+)*(?=[\w$-])", re.IGNORECASE)

# Accents, and the vowel marks of Hebrew and Arabic, which writers may leave out. Other scripts' marks are kept.
_OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05c7\u0640\u064b-\u065f\u0670]")

_CHINESE_NUMERALS = "〇零一二三四五六七八九十百千万萬亿億"
_KATAKANA = "\u30a1-\u30fa\u30fc"
# Thai, Lao, Burmese, Khmer, Chinese and Japanese are written without spaces, so each letter counts as a word.
_UNSPACED_LETTERS = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17d3\u3041-\u3096\u3400-\u9fff"
# In India's scripts, vowel signs are marks and not letters.
_VOWEL_SIGNS = "\u0900-\u0963\u0981-\u0dff"
_WORD = re.compile(
    rf"""
    [{_CHINESE_NUMERALS}]+ | [{_KATAKANA}]+ | [{_UNSPACED_LETTERS}{_DENIAL}] | \d+(?:[.:/]\d+)*
    | [a-z]+\d[a-z\d]*  # A name such as H2O.
    | (?:[a-z]{{1,2}}(?:[+]+|[#♯♭-]))(?![\w+#-])  # The signs of C++, F# and O- are part of their names.
    | (?:[^\W\d_{_KATAKANA}{_UNSPACED_LETTERS}]|[{_VOWEL_SIGNS}])+
    """,
    re.VERBOSE,
)
_DOTTED_INITIALS = re.compile(r"\b(?:[A-Z]\.)+[A-Z]\b")

# Korean joins particles and forms of "to be" to the end of a noun. Arabic and Hebrew join some words to its start.
_KOREAN_ENDING = "(?:[은는이가을를의에와과로도만야다라인였예입]|으로|부터|까지)[가-힣]*"
_SEMITIC_PREFIX = "[وفبلكובלמהכש]"

# Each unit's symbol, and a pattern for its names. They are read only after a number.
_UNITS = {
    "km": "kilomet(er|re)s?",
    "m": "met(er|re)s?",
    "cm": "centimet(er|re)s?",
    "mm": "millimet(er|re)s?",
    "mi": "miles?",
    "ft": "foot|feet",
    "inch": "inches",
    "kg": "kilo(gram)?s?",
    "g": "grams?",
    "mg": "milligrams?",
    "lb": "lbs|pounds?",
    "l": "lit(er|re)s?",
    "ml": "millilit(er|re)s?",
    "s": "secs?|seconds?",
    "min": "mins|minutes?",
    "h": "hrs?|hours?",
    "day": "days",
    "week": "weeks",
    "month": "months",
    "year": "years",
    "c": "(degrees? )?(celsius|centigrade|c)",
    "f": "(degrees? )?(fahrenheit|f)",
}
_UNIT_NAMES = {symbol: re.compile(rf"(?<=\d )({names})\b") for symbol, names in _UNITS.items()}

# Without this, "US" would match "us". Longer abbreviations are seldom common words, and may be written in any case.
_MAX_CASED_LETTERS = 2

# Here "A" is an article and "I" a pronoun.
_LETTER_AS_WORD = re.compile(r"(?:^|(?<=[.!?:\n] )|(?<=\n))A(?= (?!is\b)[a-z])|\bI(?=['’]| (?!is\b)[a-z])")


def split_words(text: str, *, read_number_words: bool = True) -> list[str]:
    """Split a text into words in lower case. A number is one word, its value, and a unit after it is its symbol."""
    text = _DENYING_PHRASE.sub(rf"\g<0>{_DENIAL} ", text)
    text = standardise_numerals(_join_initials(text), read_words=read_number_words)

    words = []
    position = 0
    for numeral in find_numerals(text):
        words += [*_split_prose(text[position : numeral.start]), str(numeral.value)]
        position = numeral.end
    joined_words = " ".join(words + _split_prose(text[position:]))
    for symbol, names in _UNIT_NAMES.items():
        joined_words = names.sub(symbol, joined_words)
    return joined_words.split()


def find_mentions(words: Sequence[str], answer_words: Sequence[str]) -> list[int]:
    """Return each index in `words` at which the answer's words begin, and are not denied."""
    if not answer_words:
        return []
    pattern = re.escape(" ".join(answer_words))
    if re.match("[\u05d0-\u06ff]", answer_words[0]):
        pattern = f"{_SEMITIC_PREFIX}?{pattern}"
    if re.search("[가-힣]$", answer_words[-1]):
        pattern = f"{pattern}(?:{_KOREAN_ENDING})?"
    text = " ".join(words)
    return [text.count(" ", 0, match.start()) for match in re.finditer(rf"(?<!\S)(?<!{_DENIAL} ){pattern}(?!\S)", text)]


def split_answer(answer: str, *, read_number_words: bool = True) -> list[str]:
    """Split an answer into the words that a response must have. A leading article is not one of them."""
    bare_answer = re.sub(r"^(?:[Tt]he|[Aa]n?) (?=\w\w)", "", answer)
    return split_words(bare_answer, read_number_words=read_number_words)


def mentions(text: str, answer: str) -> bool:
    """Tell whether a text holds an answer as whole words, and does not deny it."""
    answer = answer.strip()
    answer_words = split_answer(answer)
    if not answer_words:  # The answer is blank, or only a sign such as "+".
        return bool(answer) and answer in text
    if answer.isascii() and answer.isalpha() and len(answer) <= _MAX_CASED_LETTERS and not _has_symbol(text, answer):
        return False
    if find_mentions(split_words(text), answer_words):
        return True
    # In a name such as "One Direction", the words around it may change whether a word is read as a number.
    return bool(
        find_mentions(split_words(text, read_number_words=False), split_answer(answer, read_number_words=False))
    )


def is_measure(answer_words: Sequence[str]) -> bool:
    """Tell whether an answer is a number and a known unit."""
    return len(answer_words) == 2 and answer_words[0][-1].isdigit() and answer_words[1] in _UNITS


def _has_symbol(text: str, symbol: str) -> bool:
    """Tell whether a text holds one or two letters, such as "K" or "US", and not as the words "a", "I" or "us"."""
    if text.strip(" .\n").casefold() == symbol.casefold():
        return True
    text = _join_initials(_LETTER_AS_WORD.sub("", text))
    if symbol == "a":
        return bool(re.search(r"\b[Aa]\b(?! \w)", text))
    flags = re.IGNORECASE if symbol.islower() else re.NOFLAG
    return bool(re.search(rf"(?<![A-Za-z'’]){symbol}(?![A-Za-z])", text, flags))


def _join_initials(text: str) -> str:
    """Write "U.S.A" as "USA"."""
    return _DOTTED_INITIALS.sub(lambda initials: initials[0].replace(".", ""), text)


def _split_prose(text: str) -> list[str]:
    """Split a text that has no numbers into words without case, accents or punctuation."""
    decomposed = unicodedata.normalize("NFD", text.casefold())
    return _WORD.findall(unicodedata.normalize("NFC", _OPTIONAL_MARKS.sub("", decomposed)))
