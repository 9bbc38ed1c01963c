"""From tables to each animal's days. What a day holds does not depend on the other days."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from pentimento.core import InputError, Notice, listed, notice, titled
from pentimento.linear import varying
from pentimento.recordings.layout import Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.columns import NEURON, find_neurons, ignored, one_spelling
from pentimento.recordings.reading.days import read_calendar
from pentimento.recordings.reading.found import Found
from pentimento.recordings.reading.long import doubt_long
from pentimento.recordings.reading.numbers import finite_numbers
from pentimento.recordings.reading.places import Table
from pentimento.recordings.reading.sessions import find_sessions
from pentimento.recordings.reading.source import FILE_AS_DAY, Source
from pentimento.recordings.reading.sources import read_sources

MAX_MISSING = 0.2
"""A channel that lacks more than this share of a day's trials counts as undetected that day."""


@dataclass(frozen=True, eq=False)
class Day:
    """One session's trials in order of time. A channel that was not `detected` holds zeros."""

    name: str
    responses: np.ndarray  # (trials, channels)
    targets: np.ndarray  # The stimuli as text, or (trials, outputs)
    unlabelled: np.ndarray  # (more trials, channels)
    detected: np.ndarray  # (channels,)


@dataclass(frozen=True)
class Recording:
    """One animal. `roles` says what became of each column of its table."""

    days: list[Day]
    channels: list[str]
    outputs: tuple[str, ...]
    roles: dict[str, str]
    notices: list[Notice]
    found: Found = field(default_factory=Found)

    def position_of(self, day: object) -> int:
        """The place of a day, written as in the results or as in the table; by default the first."""
        names = [each.name for each in self.days]
        if day is None:
            return 0
        if (found := day_named(day, names)) is None:
            raise InputError(f"There is no day {str(day)!r} to take as the reference. The days are {listed(names)}.")
        return found


def day_named(day: object, names: Sequence[str]) -> int | None:
    """Which of `names` is the same day as `day`."""
    typed = one_spelling(pd.Series([day]))
    spellings = [typed[0], *(name for _, name in read_calendar(typed).days.values())]
    spellings.insert(1, typed[0].replace("T", " ")[:16])  # A session, by the minute at which it began.
    return next((names.index(each) for each in spellings if each in names), None)


def read_recordings(
    tables: Table | Sequence[Table], layout: Layout, *, unlabelled: bool = False
) -> tuple[dict[str, Recording], list[Notice]]:
    """Each animal of each repetition, by name. Rows without a target are kept only as `unlabelled` trials."""
    sources, runs, notices = read_sources(tables, layout), dict[str, Recording](), []
    for number, source in enumerate(sources, 1):
        with titled(source.title):
            groups, noted = _animals(source, unlabelled)
        notices += [each.at(source.title) if len(sources) > 1 else each for each in source.notices + noted]
        for group, recording in groups.items():
            name = f"{source.title}: {group}" if group and len(sources) > 1 else group or source.title
            runs[f"{name} ({number})" if name in runs else name] = recording
    return runs, notices


def _animals(source: Source, unlabelled: bool) -> tuple[dict[str, Recording], list[Notice]]:
    table, layout = source.table, source.layout
    left_out = ignored(layout.ignore_columns, list(table.columns)) - set(layout.keys)
    named = pd.DataFrame({key: one_spelling(table[key]) for key in layout.naming})
    targets = _targets(table, layout)
    labelled = targets.notna().all(axis=1)
    notices = _check_names(named, targets, layout)
    rows = labelled | ((named != "").all(axis=1) & unlabelled)
    if (skipped := ~rows & (named != "").any(axis=1)).any():
        notices.append(notice(Code.NO_STIMULUS, named.index[skipped], counted_in=named.index.name))
    if count := int((rows & ~labelled).sum()):
        notices.append(notice(Code.UNLABELLED_TRIALS, count=count))
    named, targets, rest = named[rows], targets[rows], table[rows].drop(columns=[*layout.keys, *left_out])

    calendar = read_calendar(named[layout.phase_column])
    groups = named[layout.group_column] if layout.group_column else pd.Series("", named.index)
    sessions, numbers = {}, pd.Series(0, named.index)
    for group, own in named.groupby(groups, sort=False):
        sessions[str(group)] = find_sessions(own[layout.phase_column], calendar, own.get(layout.session_column))
        numbers[own.index] = numbers.max() + 1 + sessions[str(group)][0].cat.codes.astype(int)
    if layout.channel_column is None:
        notices += doubt_long(rest, numbers)
    kinds = targets.groupby(list(targets), dropna=False).ngroup()
    neurons, roles, noted = find_neurons(rest, numbers.to_numpy(), kinds.to_numpy())
    keys = {layout.phase_column: "day", layout.group_column: "group", layout.session_column: "session"}
    roles |= dict.fromkeys(left_out, "was ignored")
    roles |= dict.fromkeys(layout.labels, "stimulus" if layout.objective.exclusive else "target")
    roles = {name: keys.get(name) or roles[name] for name in table.columns}

    found = {}
    for group, (days, said) in sessions.items():
        try:
            recording = _recording(neurons.loc[days.index], targets.loc[days.index], days, roles, layout, said)
        except InputError as error:
            raise InputError(f"{layout.group_column} {group!r}: {error}" if group else str(error)) from None
        typed = named[layout.phase_column][days.index].groupby(days.astype(str)).first().to_dict()
        found[group] = replace(recording, found=replace(source.found, source=source.title, group=group, days=typed))
    return found, notices + noted


def _targets(table: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Text for stimuli, numbers for a regression, and missing where there is none."""
    columns = table[list(layout.labels)]
    if layout.objective.exclusive:
        names = one_spelling(columns.iloc[:, 0])
        return names.mask(names == "").to_frame()
    return pd.DataFrame(finite_numbers(columns), table.index, columns.columns)


def _check_names(named: pd.DataFrame, targets: pd.DataFrame, layout: Layout) -> list[Notice]:
    """Every trial must have its day and group."""
    unit, labelled = named.index.name, targets.notna().all(axis=1)
    if not labelled.any():
        raise InputError(f"There are no trials: no {unit} has a value in column {listed(layout.labels)}.")
    for key in named:
        if (lacking := (named[key] == "") & labelled).any():
            raise InputError(f"Column {key!r} is empty in {unit} {lacking.idxmax()}. Fill it in for every trial.")
    names = {key: named[key] for key in named if key != layout.phase_column}
    if layout.objective.exclusive:
        names[layout.labels[0]] = stimuli = targets.iloc[:, 0].dropna()
        if stimuli.nunique() > max(len(stimuli) / 2, 20):
            raise InputError(
                f"Column {stimuli.name!r} has {stimuli.nunique():,} values in {len(stimuli):,} trials, too many for "
                "stimuli. For a position or a velocity, give --objective regression."
            )
    notices = []
    for key, column in names.items():
        values = pd.Series(column.unique())
        if (alike := values.str.lower().duplicated(keep=False)).any():
            notices.append(notice(Code.CASE_DIFFERS, values[alike], column=key))
    return notices


def _recording(
    neurons: pd.DataFrame,
    targets: pd.DataFrame,
    sessions: pd.Series,
    roles: dict[str, str],
    layout: Layout,
    notices: list[Notice],
) -> Recording:
    if (empty := neurons.isna().all(axis=1)).any():
        notices.append(notice(Code.NO_RESPONSES, sessions.index[empty], counted_in=sessions.index.name))
    neurons = neurons.loc[~empty, neurons.notna().any()]
    days, gaps = [], 0
    for name, own in neurons.groupby(sessions[~empty], observed=True):
        responses, detected = filled(own.to_numpy(float), layout.undetected)
        gaps += int(own.isna().to_numpy()[:, detected].sum()) * (layout.undetected == "missing")
        labelled = (given := targets.loc[own.index]).notna().all(axis=1).to_numpy()
        values = given[labelled].to_numpy(str)[:, 0] if layout.objective.exclusive else given[labelled].to_numpy()
        days.append(Day(str(name), responses[labelled], values, responses[~labelled], detected))
    if len(days) < 2:
        hint = " Name the column of days with --phase-column." * (layout.phase_column == FILE_AS_DAY)
        raise InputError(f"Drift needs trials from two days or more, and there are trials from {len(days)}.{hint}")

    detected = np.array([day.detected for day in days])
    kept = set(neurons.columns[detected.any(0)])
    roles = {name: "was not recorded" if role == NEURON and name not in kept else role for name, role in roles.items()}
    if layout.undetected == "missing" and (detected.any(0) & ~detected.all(0)).any():
        notices.append(notice(Code.MISSING_NEURONS))
    if gaps:
        notices.append(notice(Code.FILLED_GAPS, gaps=gaps))
    lively = np.array([varying(np.vstack([day.responses, day.unlabelled])) for day in days])
    if (silent := (detected & ~lively).any(0) & lively.any(0)).any() and layout.undetected == "missing":
        notices.append(notice(Code.SILENT_NEURONS, neurons.columns[silent]))
    if layout.objective.exclusive and any(_in_long_runs(day.targets) for day in days if len(day.targets) > 1):
        notices.append(notice(Code.SORTED_TRIALS))
    return Recording(days, list(neurons.columns), layout.labels, roles, notices)


def filled(responses: np.ndarray, undetected: str) -> tuple[np.ndarray, np.ndarray]:
    """A day's responses without gaps, and which channels were detected.

    A stray gap takes the channel's mean, or 0 if a missing response means a silent cell.
    """
    missing = np.isnan(responses)
    if undetected == "silent":
        return np.where(missing, 0, responses), ~missing.all(0)
    detected = missing.mean(0) <= MAX_MISSING
    means = np.nansum(responses, 0) / np.maximum((~missing).sum(0), 1)
    return np.where(missing, means, responses) * detected, detected


def _in_long_runs(stimuli: np.ndarray) -> bool:
    shares = np.unique(stimuli, return_counts=True)[1] / len(stimuli)
    return bool(np.mean(stimuli[1:] == stimuli[:-1]) > (1 + np.sum(shares**2)) / 2)
