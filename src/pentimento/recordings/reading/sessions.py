"""Which session each of one animal's trials belongs to. A session is a day, unless the day has several."""

import numpy as np
import pandas as pd

from pentimento.common import InputError, format_list
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.days import Calendar, read_calendar

_MIN_SESSION_TRIALS = 8  # Trials in a session that is told from its neighbours by the clock.
_MIN_POSSIBLE_TRIALS = 4  # With fewer trials than two of two stimuli, nothing can be a session.
# A pause this long between trials starts a new session.
_PAUSE = pd.Timedelta(hours=1)
# A shorter one does if the time stamps are those of whole sessions, and not of single trials.
_SHORT_PAUSE = pd.Timedelta(minutes=10)
# Anything longer without a pause is a continuous log, which is cut at midnight.
_LONGEST_SESSION = pd.Timedelta(hours=12)


def infer_calendar(column: pd.Series, layout: Layout) -> Calendar:
    """Read a column of days or sessions with the user's options."""
    return read_calendar(column, layout.date_order, layout.session_order)


def find_sessions(names: pd.DataFrame, calendar: Calendar, layout: Layout) -> pd.Series:
    """Return each row's session, as a category. `names` has the layout's columns of days and sessions, as text.

    The categories are in order of time where that is known, and otherwise in order of appearance.
    """
    column = names[layout.phase_column]
    days = _as_categories(column, calendar)
    if layout.session_column:
        within = names[layout.session_column]
        parts = infer_calendar(within, layout).days
        order = np.lexsort([[parts[text][0] if parts else 0 for text in within], days.cat.codes])
        sessions = days.astype(str) + " " + within
        return sessions.astype(pd.CategoricalDtype(sessions.iloc[order].unique()))
    if not calendar.times:
        return days

    times = pd.to_datetime(column.map(calendar.times))
    sessions = _join_across_midnight(days.astype(str), times)
    for day, stamps in times.groupby(sessions.copy()):
        starts = _find_session_starts(stamps, str(day), layout.session_gap)
        if starts.nunique() > 1:
            sessions[starts.index] = f"{day} " + starts.dt.strftime("%H:%M")
    return sessions.astype(pd.CategoricalDtype(sessions[times.sort_values().index].unique()))


def check_session_order(
    sessions: pd.Series, names: pd.DataFrame, calendar: Calendar, layout: Layout, rows_in_order: bool
) -> pd.Series:
    """Return the `sessions` of `find_sessions` if their order is known, and refuse them if it is not.

    Of two sessions without an order, the reference comes first. `rows_in_order` is false for files that were joined.
    """
    days = names[layout.phase_column]
    columns = [days] if not layout.session_column else [days, names[layout.session_column]]
    if layout.session_order and not any(set(column) <= set(layout.session_order) for column in columns):
        raise InputError(f"--session-order (session_order=) must list all of {format_list(columns[-1].unique(), 20)}.")

    unordered = [] if calendar.days else [days]
    if layout.session_column and not infer_calendar(columns[1], layout).days:
        unordered += [parts for _, parts in columns[1].groupby(_as_categories(days, calendar), observed=True)]
    categories = list(sessions.cat.categories)
    for column in unordered:
        if column.nunique() == 1 or (rows_in_order and _shows_order(column)):
            continue
        if len(categories) == 2 and layout.reference in categories:
            return sessions.cat.reorder_categories(sorted(categories, key=lambda name: name != layout.reference))
        alternative = ", or name the first with --reference (reference=)" if len(categories) == 2 else ""
        raise InputError(
            f"The order of the sessions {format_list(column.unique())} is not known. List them in order of time with "
            f"--session-order (session_order=){alternative}."
        )
    return sessions


def _shows_order(column: pd.Series) -> bool:
    """Tell whether the rows have one name after another, and not as sorting them by the alphabet would leave them."""
    names = list(column.unique())
    n_changes = int((column.to_numpy()[1:] != column.to_numpy()[:-1]).sum())
    return n_changes == len(names) - 1 and names not in (sorted(names), sorted(names, key=str.casefold))


def _as_categories(column: pd.Series, calendar: Calendar) -> pd.Series:
    """Convert days to a categorical column: in order of time if that is known, or else of appearance."""
    if not calendar.days:
        return column.astype(pd.CategoricalDtype(list(column.unique())))
    days = {text: calendar.days[text] for text in column.unique()}
    name_by_position = dict(sorted(days.values()))
    names = column.map({text: name_by_position[position] for text, (position, _) in days.items()})
    return names.astype(pd.CategoricalDtype(list(name_by_position.values())))


def _join_across_midnight(days: pd.Series, times: pd.Series) -> pd.Series:
    """Give a session that runs past midnight the day on which it began. A log without pauses is cut into days."""
    ordered = times.sort_values()
    stretches = (ordered.diff() >= _PAUSE).cumsum()
    durations = ordered.groupby(stretches).transform("max") - ordered.groupby(stretches).transform("min")
    first_days = days[ordered.index].groupby(stretches).transform("first")
    return days.mask(durations < _LONGEST_SESSION, first_days)


def _find_session_starts(stamps: pd.Series, day: str, gap_minutes: float | None) -> pd.Series:
    """Return when the session of each of a day's trials began. If trials share their stamps, those are sessions'."""
    ordered = stamps.sort_values()
    if gap_minutes is not None:
        pause = pd.Timedelta(minutes=gap_minutes)
    else:
        pause = _SHORT_PAUSE if ordered.value_counts().min() >= _MIN_SESSION_TRIALS else _PAUSE
    starts = ordered.groupby((ordered.diff() >= pause).cumsum()).transform("min")
    counts = starts.value_counts().sort_index()
    if gap_minutes is not None or len(counts) == 1 or counts.min() >= _MIN_SESSION_TRIALS:
        return starts
    if counts.max() < _MIN_POSSIBLE_TRIALS:
        return pd.Series(ordered.iloc[0], ordered.index)
    raise InputError(
        f"Pauses divide day {day} into parts of {format_list(counts)} trials, which may or may not be sessions. Give "
        "the length in minutes of a pause that starts a new session with --session-gap (session_gap=). A value of "
        "1440 keeps each day whole."
    )
