"""Putting recording days in order: by their numbers or dates, and never by the alphabet."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

import pandas as pd

from pentimento.core import InputError, Notice, listed, notice
from pentimento.recordings.notices import Code

_NUMBERED = re.compile(r"(?P<word>[^\W\d_]+[ _-]?|)(?P<number>[+-]?\d+(?:[.,]\d+)?)")
_YEAR_LAST = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?:[ ,T]+(.*))?")
_WITH_YEAR = re.compile(r"\d{4}\D+\d\d?\D+\d.*|.*[A-Za-z]{3}.*")
_PACKED = {8: ("%Y%m%d", "%m%d%Y", "%d%m%Y"), 6: ("%y%m%d", "%m%d%y", "%d%m%y")}
_DATE_INSIDE = re.compile(r"(?<!\d)(\d{4}[-_.]\d\d?[-_.]\d\d?|\d\d?[-_.]\d\d?[-_.]\d{4})(?!\d)")
_STRAY = 2  # A name on so few rows, among days that are numbers or dates, is a slip and not a session.


@dataclass(frozen=True)
class Calendar:
    """What each text of a column stands for.

    Attributes:
        days: Its day's place in time, and name. Empty if the texts are only names, which have no order of their own.
        times: Its date and time, if it is a date.
    """

    days: Mapping[str, tuple[float, str]]
    times: Mapping[str, datetime] = field(default_factory=dict)
    notices: Sequence[Notice] = ()


def read_calendar(column: pd.Series) -> Calendar:
    """Read a column of text as numbers, numbered words such as "day 10", dates, or names with one of those inside."""
    texts = list(column.unique())
    readers: tuple[Callable[[list[str]], Calendar], ...] = (_as_numbers, _as_dates, _by_what_differs)
    best = Calendar({})
    for reader in readers:
        if len((calendar := reader(texts)).days) == len(texts):
            return calendar
        best = max(best, calendar, key=lambda each: len(each.days))
    counts = column.value_counts()
    if best.days and counts.max() > _STRAY:
        for text in (text for text in texts if text not in best.days and counts[text] <= _STRAY):
            place = f"{column.index.name} {(column == text).idxmax()}"
            raise InputError(f"Column {column.name!r} holds numbers or dates, but {place} has {text!r}.")
    return Calendar({})


def _as_numbers(texts: list[str]) -> Calendar:
    """The numbers that have the same word before them as the first one has."""
    matches = [match for text in texts if (match := _NUMBERED.fullmatch(text))]
    words = [match["word"].strip(" _-").casefold() for match in matches]
    digits = {match[0]: match["number"] for match, word in zip(matches, words, strict=True) if word == words[0]}
    numbers = {text: float(number.replace(",", ".")) for text, number in digits.items()}
    if any("-" in text for text in numbers if words[0]) and any("-" not in text for text in numbers):
        # "day-3" among "day0" and "day2" counts back, whereas in "day-1", "day-2" the dash only joins.
        numbers = {text: -abs(number) if "-" in text else number for text, number in numbers.items()}
    return _unpacked(digits, {text: (number, f"{number:.15g}") for text, number in numbers.items()})


def _unpacked(digits: Mapping[str, str], by_value: Mapping[str, tuple[float, str]]) -> Calendar:
    """Numbers such as 03042024 are dates, whose order need not be that of their values."""
    readings = []
    for length, forms in _PACKED.items():
        if digits and all(re.fullmatch(rf"\d{{{length - 1},{length}}}", each) for each in digits.values()):
            for form in forms:
                with suppress(ValueError):
                    dates = {text: datetime.strptime(each.zfill(length), form) for text, each in digits.items()}
                    readings += [dates] * all(1950 < each.year < 2100 for each in dates.values())
    orders, plain = {_ranks(dates) for dates in readings}, _ranks(by_value)
    if orders <= {plain}:
        return Calendar(by_value)
    if plain in orders:
        return Calendar(by_value, notices=[notice(Code.ORDER_IN_DOUBT, sorted(digits, key=by_value.__getitem__))])
    if len(orders) > 1:
        raise _ambiguous(list(digits))
    return Calendar({text: (day.toordinal(), text) for text, day in readings[0].items()})


def _as_dates(texts: list[str]) -> Calendar:
    readings = [{text: day for text in texts if (day := _moment(text, day_first))} for day_first in (True, False)]
    one, other = sorted(readings, key=len, reverse=True)
    if len(other) < len(one) or one == other:
        return Calendar({text: (day.toordinal(), day.date().isoformat()) for text, day in one.items()}, one)
    if _ranks(one) != _ranks(other):
        raise _ambiguous(texts)
    # Only their order is sure, so they keep the names that were typed.
    names = {text: text[: match.end(4)] if (match := _YEAR_LAST.fullmatch(text)) else text for text in one}
    return Calendar({text: (day.toordinal(), names[text]) for text, day in one.items()}, one)


def _by_what_differs(texts: list[str]) -> Calendar:
    """Names such as m1_day10 or m1_2024-03-04, which are alike but for one number or date."""
    for pattern, reader in ((_DATE_INSIDE, _as_dates), (re.compile(r"(\d+)"), _as_numbers)):
        pieces = [pattern.split(text) for text in texts]  # What the pattern matches is at the odd places.
        if len({len(each) for each in pieces}) == 1:
            differing = [(at, list(part)) for at, part in enumerate(zip(*pieces, strict=True)) if len(set(part)) > 1]
            if len(differing) == 1 and differing[0][0] % 2:
                parts = [part.replace("_", "-") for part in differing[0][1]]
                found = reader(parts)
                days = {t: (found.days[part][0], t) for t, part in zip(texts, parts, strict=True) if part in found.days}
                return Calendar(days, notices=found.notices)
    return Calendar({})


def _moment(text: str, day_first: bool) -> datetime | None:
    with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # About time zones; the clock is the lab's.
        if match := _YEAR_LAST.fullmatch(text):
            first, second, year = int(match[1]), int(match[3]), int(match[4])
            day, month = (first, second) if day_first or match[2] == "." else (second, first)
            midnight = datetime(year + 2000 * (year < 100), month, day)
            return _moment(f"{midnight:%Y-%m-%d} {match[5] or ''}", day_first) or midnight
        if _WITH_YEAR.fullmatch(text) and len(re.findall(r"\d+", text)) > 1:
            return pd.Timestamp(text).tz_localize(None).to_pydatetime()
    return None


def _ranks(values: Mapping[str, datetime] | Mapping[str, tuple[float, str]]) -> tuple[int, ...]:
    return tuple(pd.Series(list(values.values()), dtype=object).factorize(sort=True)[0])


def _ambiguous(texts: list[str]) -> InputError:
    return InputError(
        f"The dates {listed(texts, 4)} fall in one order if the day comes first, and in another if the "
        "month does. Write them as YYYY-MM-DD."
    )
