"""Which session each of one animal's trials belongs to. A session is a day, unless the day has several."""

import numpy as np
import pandas as pd

from pentimento.core import Notice, notice
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.days import Calendar, read_calendar

_FEWEST = 8  # Trials in a session that is told from its neighbours by the clock.
_PAUSE, _SHORT_PAUSE = pd.Timedelta(hours=1), pd.Timedelta(minutes=10)


def find_sessions(
    column: pd.Series, calendar: Calendar, within: pd.Series | None = None
) -> tuple[pd.Series, list[Notice]]:
    """Each row's session, as a category in order of time. `within` names the sessions of a day, if a column does."""
    days, notices = _in_order(column, calendar)
    if within is not None:
        parts, noted = _in_order(within, read_calendar(within))
        names = days.astype(str) + " " + within
        order = np.lexsort([parts.cat.codes, days.cat.codes])
        return names.astype(pd.CategoricalDtype(names.iloc[order].unique())), notices + noted
    if not calendar.times:
        return days, notices
    times, names = pd.to_datetime(column.map(calendar.times)), days.astype(str)
    for day, stamps in times.groupby(days, observed=True):
        starts = _starts(stamps)
        if starts.nunique() > 1 and starts.value_counts().min() < _FEWEST:
            notices.append(notice(Code.SESSIONS_MERGED, [day]))
        elif starts.nunique() > 1:
            names[starts.index] = f"{day} " + starts.dt.strftime("%H:%M")
            notices.append(notice(Code.SESSIONS_APART, [day]))
    return names.astype(pd.CategoricalDtype(names[times.sort_values().index].unique())), notices


def _in_order(column: pd.Series, calendar: Calendar) -> tuple[pd.Series, list[Notice]]:
    if not calendar.days:
        names = list(column.unique())
        return column.astype(pd.CategoricalDtype(names)), [notice(Code.ORDER_OF_APPEARANCE, names)] * (len(names) > 1)
    days = {text: calendar.days[text] for text in column.unique()}
    named = dict(sorted(days.values()))
    found = column.map({text: named[place] for text, (place, _) in days.items()})
    return found.astype(pd.CategoricalDtype(list(named.values()))), list(calendar.notices)


def _starts(stamps: pd.Series) -> pd.Series:
    """When each trial's session began. If trials share their stamps, those are the sessions' own."""
    ordered = stamps.sort_values()
    pause = _SHORT_PAUSE if ordered.value_counts().min() >= _FEWEST else _PAUSE
    return ordered.groupby((ordered.diff() >= pause).cumsum()).transform("min")
