"""Putting recording days in order: by their numbers or dates, and never by the alphabet."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

import pandas as pd

from pentimento.common import InputError, listed

_NUMBERED = re.compile(r"(?P<word>[^\W\d_]+[ _-]?|)(?P<number>[+-]?\d+(?:[.,]\d+)?)")
_YEAR_LAST = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?:[ ,T]+(.*))?")
_WITH_YEAR = re.compile(r"\d{4}\D+\d\d?\D+\d.*|.*[A-Za-z]{3}.*")
_PACKED = {
    8: {"ymd": "%Y%m%d", "mdy": "%m%d%Y", "dmy": "%d%m%Y"},
    6: {"ymd": "%y%m%d", "mdy": "%m%d%y", "dmy": "%d%m%y"},
}
_DATE_INSIDE = re.compile(r"(?<!\d)(\d{4}[-_.]\d\d?[-_.]\d\d?|\d\d?[-_.]\d\d?[-_.]\d{4}|\d\d-\d\d-\d\d)(?!\d)")
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::\d\d)?")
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


def read_calendar(
    column: pd.Series, date_order: str | None = None, session_order: tuple[str, ...] | None = None
) -> Calendar:
    """Read a column of text as numbers, numbered words such as "day 10", dates, or names with one of those inside.

    A `session_order` that has all the texts decides instead. `date_order` is "ymd", "dmy" or "mdy".
    """
    texts = list(column.unique())
    if session_order and set(texts) <= set(session_order):
        return Calendar({text: (session_order.index(text), text) for text in texts})
    best = _as_times_of_day(texts)
    for reader in (_as_numbers, _as_dates, _by_what_differs):
        if len(best.days) < len(texts):
            best = max(best, reader(texts, date_order), key=lambda calendar: len(calendar.days))
    if len(best.days) == len(texts):
        return best
    counts = column.value_counts()
    if best.days and counts.max() > _STRAY:
        for text in (text for text in texts if text not in best.days and counts[text] <= _STRAY):
            place = f"{column.index.name} {(column == text).idxmax()}"
            raise InputError(f"Column {column.name!r} holds numbers or dates, but {place} has {text!r}.")
    return Calendar({})


def _as_times_of_day(texts: list[str]) -> Calendar:
    """Read texts such as 9:30, or am and pm."""
    minutes = {text: 12 * 60 * (text.lower() == "pm") for text in texts if text.lower() in ("am", "pm")}
    for clock in filter(None, map(_CLOCK.fullmatch, texts)):
        minutes[clock[0]] = 60 * int(clock[1]) + int(clock[2])
    return Calendar({text: (minute, text) for text, minute in minutes.items()})


def _as_numbers(texts: list[str], date_order: str | None) -> Calendar:
    """The numbers that have the same word before them as the first one has."""
    matches = [match for text in texts if (match := _NUMBERED.fullmatch(text))]
    words = [match["word"].strip(" _-").casefold() for match in matches]
    digits = {match[0]: match["number"] for match, word in zip(matches, words, strict=True) if word == words[0]}
    numbers = {text: float(number.replace(",", ".")) for text, number in digits.items()}
    if any("-" in text for text in numbers if words[0]) and any("-" not in text for text in numbers):
        # "day-3" among "day0" and "day2" counts back, whereas in "day-1", "day-2" the dash only joins.
        numbers = {text: -abs(number) if "-" in text else number for text, number in numbers.items()}
    return _unpacked(digits, {text: (number, f"{number:.15g}") for text, number in numbers.items()}, date_order)


def _unpacked(digits: Mapping[str, str], by_value: Mapping[str, tuple[float, str]], date_order: str | None) -> Calendar:
    """Read numbers such as 03042024 as dates, whose order need not be that of their values."""
    readings = []
    for length, formats in _PACKED.items():
        if not digits or not all(re.fullmatch(rf"\d{{{length - 1},{length}}}", number) for number in digits.values()):
            continue
        for form in [formats[date_order]] if date_order else formats.values():
            with suppress(ValueError):
                dates = {text: datetime.strptime(number.zfill(length), form) for text, number in digits.items()}
                if all(1950 < date.year < 2100 for date in dates.values()):
                    readings.append(dates)
    orders = {_ranks(dates) for dates in readings}
    if orders <= {_ranks(by_value)}:
        return Calendar(by_value)
    if len(orders) > 1:
        raise _ambiguous(list(digits))
    return Calendar({text: (day.toordinal(), text) for text, day in readings[0].items()})


def _as_dates(texts: list[str], date_order: str | None) -> Calendar:
    """Read dates in every order that they allow. The readings that fit them all must agree on their order in time."""
    orders = [date_order] if date_order else ["dmy", "mdy", "ymd"]
    readings = [_moments(texts, order, chosen=bool(date_order)) for order in orders]
    most = max(map(len, readings))
    first, *others = (reading for reading in readings if len(reading) == most)
    if all(other == first for other in others):
        return Calendar({text: (day.toordinal(), day.date().isoformat()) for text, day in first.items()}, first)
    if any(_ranks(other) != _ranks(first) for other in others):
        raise _ambiguous(texts)
    # Only their order is sure, so they keep the names that were typed.
    names = {text: text[: match.end(4)] if (match := _YEAR_LAST.fullmatch(text)) else text for text in first}
    return Calendar({text: (day.toordinal(), names[text]) for text, day in first.items()}, first)


def _by_what_differs(texts: list[str], date_order: str | None) -> Calendar:
    """Read names such as m1_day10 or m1_2024-03-04, which are alike but for one number or date."""
    for pattern, reader in ((_DATE_INSIDE, _as_dates), (re.compile(r"(\d+)"), _as_numbers)):
        pieces = [pattern.split(text) for text in texts]  # What the pattern matches is at the odd places.
        if len(set(map(len, pieces))) > 1:
            continue
        differing = [place for place, part in enumerate(zip(*pieces, strict=True)) if len(set(part)) > 1]
        if len(differing) == 1 and differing[0] % 2:
            parts = {text: own[differing[0]].replace("_", "-") for text, own in zip(texts, pieces, strict=True)}
            days = reader(list(parts.values()), date_order).days
            if days:
                return Calendar({text: (days[part][0], text) for text, part in parts.items() if part in days})
    return Calendar({})


def _moments(texts: list[str], order: str, *, chosen: bool) -> dict[str, datetime]:
    """Return the date and time of each text that is one in this `order`, which the user may have `chosen`."""
    moments = {}
    for text in texts:
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # About time zones. The lab's clock holds.
            moments[text] = _moment(text, order, chosen)
    return moments


def _moment(text: str, order: str, chosen: bool) -> datetime:
    """Parse a date and its time, or raise `ValueError`."""
    match = _YEAR_LAST.fullmatch(text)
    if not match:
        if not _WITH_YEAR.fullmatch(text) or len(re.findall(r"\d+", text)) < 2:
            raise ValueError(text)
        return pd.Timestamp(text).tz_localize(None).to_pydatetime()
    if not chosen and match[2] == ".":  # Wherever dates have dots, the day comes first.
        order = "dmy"
    if not chosen and order == "ymd" and (match[2] == "/" or len(match[1]) < 2):  # Only 24-03-04 is in use.
        raise ValueError(text)
    parts = dict(zip(order, (int(match[1]), int(match[3]), int(match[4])), strict=True))
    midnight = datetime(parts["y"] + 2000 * (parts["y"] < 100), parts["m"], parts["d"])
    with suppress(ValueError):
        return _moment(f"{midnight:%Y-%m-%d} {match[5] or ''}", order, chosen)
    return midnight


def _ranks(values: Mapping[str, datetime] | Mapping[str, tuple[float, str]]) -> tuple[int, ...]:
    return tuple(pd.Series(list(values.values()), dtype=object).factorize(sort=True)[0])


def _ambiguous(texts: list[str]) -> InputError:
    return InputError(
        f"The order of the dates {listed(texts, 4)} depends on whether the year, the month or the day comes first. "
        "Give --date-order (date_order=) as ymd, mdy or dmy, or write them as YYYY-MM-DD."
    )
