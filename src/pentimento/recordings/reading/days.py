"""Putting recording days in order: by their numbers or dates, and never by the alphabet."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime

import pandas as pd

from pentimento.common import InputError, format_list

_NUMBERED = re.compile(r"(?P<word>[^\W\d_]+[ _-]?|)(?P<number>[+-]?\d+(?:[.,]\d+)?)")
_YEAR_LAST = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?:[ ,T]+(.*))?")
_WITH_YEAR = re.compile(r"\d{4}\D+\d\d?\D+\d.*|.*[A-Za-z]{3}.*")
_COMPACT_FORMATS = {
    8: {"ymd": "%Y%m%d", "mdy": "%m%d%Y", "dmy": "%d%m%Y"},
    6: {"ymd": "%y%m%d", "mdy": "%m%d%y", "dmy": "%d%m%y"},
}
_DATE_INSIDE = re.compile(r"(?<!\d)(\d{4}[-_.]\d\d?[-_.]\d\d?|\d\d?[-_.]\d\d?[-_.]\d{4}|\d\d-\d\d-\d\d)(?!\d)")
_CLOCK = re.compile(r"(\d\d?):(\d\d)(?::\d\d)?")
_MAX_TYPO_ROWS = 2  # A name on so few rows, among days that are numbers or dates, is a slip and not a session.


@dataclass(frozen=True)
class Calendar:
    """What each text of a column stands for.

    Attributes:
        days: Its day's position in time, and name. Empty if the texts are only names, which have no order of their own.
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
    best = _parse_times_of_day(texts)
    for parse in (_parse_numbers, _parse_dates, _parse_differing_part):
        if len(best.days) < len(texts):
            best = max(best, parse(texts, date_order), key=lambda calendar: len(calendar.days))
    if len(best.days) == len(texts):
        return best
    counts = column.value_counts()
    if best.days and counts.max() > _MAX_TYPO_ROWS:
        for text in texts:
            if text not in best.days and counts[text] <= _MAX_TYPO_ROWS:
                row = f"{column.index.name} {(column == text).idxmax()}"
                raise InputError(f"Column {column.name!r} holds numbers or dates, but {row} has {text!r}.")
    return Calendar({})


def _parse_times_of_day(texts: list[str]) -> Calendar:
    """Read texts such as 9:30, or am and pm, as minutes after midnight."""
    half_days = {"am": 0, "pm": 12 * 60}
    minutes = {text: half_days[text.lower()] for text in texts if text.lower() in half_days}
    for text in texts:
        clock = _CLOCK.fullmatch(text)
        if clock:
            minutes[text] = 60 * int(clock[1]) + int(clock[2])
    return Calendar({text: (minute, text) for text, minute in minutes.items()})


def _parse_numbers(texts: list[str], date_order: str | None) -> Calendar:
    """Read the numbers that have the same word before them as the first one has, such as "day" or none."""
    prefix = None
    digits = {}
    for text in texts:
        match = _NUMBERED.fullmatch(text)
        if not match:
            continue
        word = match["word"].strip(" _-").casefold()
        if prefix is None:
            prefix = word
        if word == prefix:
            digits[text] = match["number"]

    numbers = {text: float(number.replace(",", ".")) for text, number in digits.items()}
    # "day-3" among "day0" and "day2" counts back, whereas in "day-1", "day-2" the dash only joins.
    with_dash = [text for text in numbers if "-" in text]
    if prefix and len(with_dash) < len(numbers):
        for text in with_dash:
            numbers[text] = -abs(numbers[text])
    by_value = {text: (number, f"{number:.15g}") for text, number in numbers.items()}
    return _parse_compact_dates(digits, by_value, date_order)


def _parse_compact_dates(
    digits: Mapping[str, str], by_value: Mapping[str, tuple[float, str]], date_order: str | None
) -> Calendar:
    """Read numbers such as 03042024 as dates, if their order then differs from that `by_value`."""
    readings = []
    for length, formats in _COMPACT_FORMATS.items():
        shape = rf"\d{{{length - 1},{length}}}"  # A spreadsheet drops a leading zero.
        if not digits or not all(re.fullmatch(shape, number) for number in digits.values()):
            continue
        candidates = [formats[date_order]] if date_order else list(formats.values())
        for date_format in candidates:
            with suppress(ValueError):
                dates = {text: datetime.strptime(number.zfill(length), date_format) for text, number in digits.items()}
                if all(1950 < date.year < 2100 for date in dates.values()):
                    readings.append(dates)
    orders = {_ranks(dates) for dates in readings}
    if orders <= {_ranks(by_value)}:
        return Calendar(by_value)
    if len(orders) > 1:
        raise _make_ambiguous_order_error(list(digits))
    return Calendar({text: (date.toordinal(), text) for text, date in readings[0].items()})


def _parse_dates(texts: list[str], date_order: str | None) -> Calendar:
    """Read dates in every order that they allow. The readings that fit them all must agree on their order in time."""
    orders = [date_order] if date_order else ["dmy", "mdy", "ymd"]
    readings = [_parse_datetimes(texts, order, chosen=bool(date_order)) for order in orders]
    n_parsed = max(len(reading) for reading in readings)
    first, *others = [reading for reading in readings if len(reading) == n_parsed]
    if all(other == first for other in others):
        return Calendar({text: (date.toordinal(), date.date().isoformat()) for text, date in first.items()}, first)
    if any(_ranks(other) != _ranks(first) for other in others):
        raise _make_ambiguous_order_error(texts)

    # Only their order is sure, so they keep the names that were typed, without any time of day.
    days = {}
    for text, date in first.items():
        match = _YEAR_LAST.fullmatch(text)
        name = text[: match.end(4)] if match else text
        days[text] = (date.toordinal(), name)
    return Calendar(days, first)


def _parse_differing_part(texts: list[str], date_order: str | None) -> Calendar:
    """Read names such as m1_day10 or m1_2024-03-04, which are alike but for one number or date."""
    for pattern, parse in ((_DATE_INSIDE, _parse_dates), (re.compile(r"(\d+)"), _parse_numbers)):
        split_texts = [pattern.split(text) for text in texts]  # What the pattern matches is at the odd indices.
        if len({len(pieces) for pieces in split_texts}) > 1:
            continue
        differing = [index for index, pieces in enumerate(zip(*split_texts, strict=True)) if len(set(pieces)) > 1]
        if len(differing) != 1 or differing[0] % 2 == 0:
            continue
        parts = [pieces[differing[0]].replace("_", "-") for pieces in split_texts]
        days = parse(parts, date_order).days
        if days:
            pairs = zip(texts, parts, strict=True)
            return Calendar({text: (days[part][0], text) for text, part in pairs if part in days})
    return Calendar({})


def _parse_datetimes(texts: list[str], order: str, *, chosen: bool) -> dict[str, datetime]:
    """Return the date and time of each text that is one in this `order`, which the user may have `chosen`."""
    datetimes = {}
    for text in texts:
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):  # About time zones. The lab's clock holds.
            datetimes[text] = _parse_datetime(text, order, chosen)
    return datetimes


def _parse_datetime(text: str, order: str, chosen: bool) -> datetime:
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
    year = parts["y"] + 2000 if parts["y"] < 100 else parts["y"]
    midnight = datetime(year, parts["m"], parts["d"])
    with suppress(ValueError):
        return _parse_datetime(f"{midnight:%Y-%m-%d} {match[5] or ''}", order, chosen)
    return midnight


def _ranks(values: Mapping[str, datetime] | Mapping[str, tuple[float, str]]) -> tuple[int, ...]:
    return tuple(pd.Series(list(values.values()), dtype=object).factorize(sort=True)[0])


def _make_ambiguous_order_error(texts: list[str]) -> InputError:
    return InputError(
        f"The order of the dates {format_list(texts, 4)} depends on whether the year, the month or the day comes "
        "first. "
        "Give --date-order (date_order=) as ymd, mdy or dmy, or write them as YYYY-MM-DD."
    )
