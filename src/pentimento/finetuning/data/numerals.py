"""Find the numbers in a text.

This file marks where each number begins and ends, and libraries read it: `text2num` turns English number words into
digits, and `fractions` or `latex2sympy2_extended`, the parser of Math-Verify, gives the value. Math-Verify's own search
is not used. It finds one number in a text, misses "−3" and "-$5", and has time-outs that need the main thread.
"""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from latex2sympy2_extended import latex2sympy
from text_to_num import alpha2digit

# A rounded decimal stands for a more exact number only if it has this many significant digits, as 3.14 and 0.333 do.
_MIN_ROUNDED_DIGITS = 3

# A longer run of digits is not read. With exponents of two digits at most, this bounds the parser's work.
_MAX_NUMERAL_LENGTH = 60

# The powers of ten that follow digits as words, as in "1.5 million".
_EXPONENTS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_CURRENCY = "[$€£¥₹₩₽]"
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")

# The rewritings, in order, that give a number one spelling.
_RESPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"[−–]", "-"),
    (r"⁄", "/"),
    (r"\\([$%])", r"\1"),
    (r"\{,\}|٬", ","),
    (r"٫", "."),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\[,!]", ""),
    (rf"-{_CURRENCY}(?=[\d.])", "-"),
    (r"(?<=\d) ?(?:[×x*]|\\times|\\cdot) ?(?=10\^)", r"\\times "),
    (r"(?<=\d) ?per ?cent\b", "%"),
    (r"\b([1-9])[ -](\d+)(?:rd|th)s?\b", r"\1/\2"),  # "Two thirds" has become "2 3rds".
    (r"(?<![\d)] )\b(?:minus|negative) (?=\d)", "-"),
    # Thousands, as in 1.234.567 or 1.234,5; then as in 1,234 or 1 234 or 1,23,456; and then a decimal comma.
    (
        r"(?<![\d.,])[1-9]\d{0,2}(?:(?:\.\d{3}){2,}|\.\d{3}(?=,\d))(?!\.?\d)",
        lambda match: match[0].replace(".", ""),
    ),
    (
        r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:(?:,\d\d)*(?:,\d{3})+|(?: \d{3})+)(?!\d)",
        lambda match: re.sub("[, ]", "", match[0]),
    ),
    (r"(?<![\d.])(?<!\d,)(\d+),(\d+)(?![,.]?\d)", r"\1.\2"),
]

_SCALE_WORD = re.compile(rf"(?<=\d) ({'|'.join(_EXPONENTS)})\b", re.IGNORECASE)

# Here "one" is a pronoun, and "second" a unit.
_NOT_A_NUMBER = re.compile(
    r"(\b(?:no|the|this|which|each|any|every) one\b(?![ -]hundred)|\bone of\b|(?<!the )(?<!-)\bseconds?\b)",
    re.IGNORECASE,
)

_NUMERAL = re.compile(
    r"""
    (?<!\d)(?: \d+(?:[.:/]\d+){2,} | \d+:\d\d | \d*\\(?:sqrt|pi)(?:\{\d+\})? )  # Pass over dates, times and roots.
    | (?<![a-z\d^])
      (?P<value>
        (?:(?<![a-z\d)%])-)?
        (?: \d*\\frac\{-?\d+\}\{\d+\}
          | (?:\d+[ ])?\d+/\d+(?!\.?\d)
          | (?:\d+(?:\.\d+)?|(?<![\w.])\.\d+) (?:e[-+]?\d\d?(?!\d) | (?:\\times[ ]10)?\^(?:\{-?\d\d?\}|-?\d\d?(?!\d)))?
        )
      )
      (?: (?P<percent>[ ]?%) | (?P<ordinal>st|nd|rd|th)\b )?
    """,
    re.VERBOSE | re.IGNORECASE,
)


class Numeral(NamedTuple):
    """A number in a text.

    Attributes:
        value: The number as written, which is 25 for "25%".
        text: Its digits and signs.
        start, end: Its place in the text.
    """

    value: Fraction
    text: str
    start: int
    end: int
    is_percent: bool
    is_ordinal: bool

    def equals(self, other: "Numeral") -> bool:
        """Tell whether two numerals are one number. 25% is both 25 and 0.25, and 0.333 is 1/3."""
        if self._rounds(other.value) or other._rounds(self.value):
            return True
        if self.is_percent == other.is_percent:
            return False
        percentage, share = (self, other) if self.is_percent else (other, self)
        return percentage._rounds(share.value * 100) or share._rounds(percentage.value / 100)

    def _rounds(self, value: Fraction) -> bool:
        """Tell whether this numeral is `value`, exactly or rounded to its decimals."""
        whole, _, decimals = self.text.lstrip("-").partition(".")
        if not decimals.isdecimal() or len((whole + decimals).strip("0")) < _MIN_ROUNDED_DIGITS:
            return value == self.value
        return abs(value - self.value) <= Fraction(1, 2 * 10 ** len(decimals))


def standardise_numerals(text: str, *, read_words: bool = True) -> str:
    """Rewrite the numbers of a text as `find_numerals` needs them. With `read_words`, "seven" becomes "7" too."""
    # NFKC would join these two to the digits before them, and make 102 of 10².
    text = _SUPERSCRIPT.sub(r"^\g<0>", text)
    text = _VULGAR_FRACTION.sub(r" \g<0>", text)
    text = unicodedata.normalize("NFKC", text)
    text = re.sub(r"[^\D0-9]", lambda digit: str(int(digit[0])), text)

    text = _SCALE_WORD.sub(lambda word: rf"\times 10^{_EXPONENTS[word[1].casefold()]}", text)
    if read_words:
        text = "\n".join(_read_number_words(line) for line in text.split("\n"))
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text, flags=re.IGNORECASE)
    return text


def find_numerals(standardised_text: str) -> list[Numeral]:
    """Find the numbers in a text that `standardise_numerals` returned, in order."""
    numerals = []
    for match in _NUMERAL.finditer(standardised_text):
        value = _read_value(match["value"]) if match["value"] else None
        if value is not None:
            is_percent = bool(match["percent"])
            is_ordinal = bool(match["ordinal"])
            numerals.append(Numeral(value, match["value"], match.start(), match.end(), is_percent, is_ordinal))
    return numerals


def parse_number(text: str) -> Numeral | None:
    """Parse a text that is one number and nothing else but a currency sign, or return None."""
    bare_text = re.sub(_CURRENCY, "", standardise_numerals(text)).strip().removesuffix(".")
    numerals = find_numerals(bare_text)
    if numerals and numerals[0].start == 0 and numerals[0].end == len(bare_text) and not numerals[0].is_ordinal:
        return numerals[0]
    return None


def _read_number_words(line: str) -> str:
    """Turn the English number words of a line into digits."""
    pieces = _NOT_A_NUMBER.split(re.sub(r"(?i)\bone[ -]half\b", "1/2", line))
    pieces[::2] = [alpha2digit(piece, "en", threshold=0) for piece in pieces[::2]]
    return "".join(pieces)


@lru_cache(maxsize=4096)
def _read_value(numeral: str) -> Fraction | None:
    """Return the value of a numeral, or None if it has none, as 1/0."""
    if len(numeral) > _MAX_NUMERAL_LENGTH:
        return None
    with suppress(ValueError, ZeroDivisionError):
        return Fraction(numeral)

    latex = re.sub(r"(\d+)/(\d+)", r"\\frac{\1}{\2}", numeral)
    latex = re.sub(r"\^(-?\d+)", r"^{\1}", latex)
    with suppress(Exception):  # The parser raises no narrower class.
        return Fraction(str(latex2sympy(latex).doit()))
    return None
