"""Putting recording days in order, as numbers or dates and never as text."""

import re
import warnings
from collections.abc import Mapping
from datetime import date

import pandas as pd

from pentimento.core.errors import InputError, listed

_NUMBERED = re.compile(r"(?P<word>[^\W\d_]+[ _-]?|)(?P<number>[+-]?\d+(?:[.,]\d+)?)")
_YEAR_LAST = re.compile(r"(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?:[ ,T].*)?")
_WITH_YEAR = re.compile(r"\d{4}\D+\d\d?\D+\d.*|.*[A-Za-z]{3}.*")


def order_days(column: pd.Series) -> tuple[pd.Series, list[str]]:
    """For a column of text, each row's position among the days; and the days' names, in order.

    Days are numbers, numbered words such as "day 10", or dates. A time of day is ignored.
    """
    texts = list(column.unique())
    days = _as_numbers(texts) or _as_dates(texts)
    if unreadable := [text for text in texts if text not in days]:
        raise InputError(
            f"Column {column.name!r} must hold numbers or dates, so that days can be put in order, but "
            f"{column.index.name} {(column == unreadable[0]).idxmax()} has {unreadable[0]!r}."
        )
    names = dict(sorted(days.values()))
    positions = {key: position for position, key in enumerate(names)}
    return column.map({text: positions[key] for text, (key, _) in days.items()}).astype(int), list(names.values())


def _as_numbers(texts: list[str]) -> dict[str, tuple[float, str]]:
    """Each text's sort key and name, if the first is a number; only those with the same word before it."""
    matches = [_NUMBERED.fullmatch(text) for text in texts]
    if not matches[0]:
        return {}
    words = [match and match["word"].strip(" _-").casefold() for match in matches]
    numbers = {
        match[0]: float(match["number"].replace(",", "."))
        for match, word in zip(matches, words, strict=True)
        if match and word == words[0]
    }
    if any("-" in text for text in numbers if words[0]) and any("-" not in text for text in numbers):
        # "day-3" among "day0" and "day2" counts back, whereas in "day-1", "day-2" the dash only joins.
        numbers = {text: -abs(number) if "-" in text else number for text, number in numbers.items()}
    return {text: (number, f"{number:.15g}") for text, number in numbers.items()}


def _as_dates(texts: list[str]) -> dict[str, tuple[float, str]]:
    readings = [{text: day for text in texts if (day := _date(text, day_first))} for day_first in (True, False)]
    one, other = sorted(readings, key=len, reverse=True)
    if len(other) < len(one) or one == other:
        return {text: (day.toordinal(), day.isoformat()) for text, day in one.items()}
    if _ranks(one) != _ranks(other):
        raise InputError(
            f"The dates {listed(texts, 4)} fall in one order if the day comes first, and in another if the "
            "month does. Write them as YYYY-MM-DD."
        )
    return {text: (day.toordinal(), text) for text, day in one.items()}  # Only their order is sure: keep as typed.


def _date(text: str, day_first: bool) -> date | None:
    try:
        if match := _YEAR_LAST.fullmatch(text):
            first, second, year = int(match[1]), int(match[3]), int(match[4])
            day, month = (first, second) if day_first or match[2] == "." else (second, first)
            return date(year + 2000 * (year < 100), month, day)
        if _WITH_YEAR.fullmatch(text) and len(re.findall(r"\d+", text)) > 1:
            with warnings.catch_warnings(action="ignore"):  # About time zones, which do not change the date.
                return pd.Timestamp(text).date()
    except ValueError:
        pass
    return None


def _ranks(days: Mapping[str, date]) -> list[int]:
    ordered = sorted(set(days.values()))
    return [ordered.index(day) for day in days.values()]
