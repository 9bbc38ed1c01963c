"""From tables to each animal's days. What a day holds does not depend on the other days."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from pentimento.common import InputError, Notice, format_list, notice, prefix_errors
from pentimento.common.linear import find_varying_columns
from pentimento.recordings.layout import Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.reading import columns
from pentimento.recordings.reading.days import read_calendar
from pentimento.recordings.reading.loading import read_sources
from pentimento.recordings.reading.locations import Table
from pentimento.recordings.reading.long_format import refuse_long
from pentimento.recordings.reading.metadata import SourceMetadata
from pentimento.recordings.reading.numbers import read_finite_numbers
from pentimento.recordings.reading.sessions import check_session_order, find_sessions, infer_calendar
from pentimento.recordings.reading.source import FILE_AS_DAY, Source
from pentimento.recordings.reading.spellings import merge_similar_names, normalise_names, read_labels

MAX_MISSING = 0.2
"""A channel that lacks more than this share of a day's trials counts as undetected that day."""
_MAX_FILLED_FRACTION = 0.02
"""Filling at most this share of each channel's trials cannot move a score by much more than that."""


@dataclass(frozen=True, eq=False)
class Day:
    """One session's trials in order of time. A channel that was not `detected` holds zeros."""

    name: str
    responses: np.ndarray  # (trials, channels)
    targets: np.ndarray  # The stimuli as text, or (trials, outputs)
    unlabelled: np.ndarray  # (more trials, channels)
    detected: np.ndarray  # (channels,)

    def find_varying_channels(self) -> np.ndarray:
        """Return a mask of the channels that vary among this day's trials, labelled or not."""
        return find_varying_columns(np.vstack([self.responses, self.unlabelled]))


@dataclass(frozen=True)
class Recording:
    """One animal. `roles` says what became of each column of its table."""

    days: list[Day]
    channels: list[str]
    outputs: tuple[str, ...]
    roles: dict[str, str]
    notices: list[Notice]
    metadata: SourceMetadata = field(default_factory=SourceMetadata)

    def find_day_index(self, day: object) -> int:
        """Find the index of a day, written as in the results or as in the table; by default the first."""
        if day is None:
            return 0
        names = [recorded.name for recorded in self.days]
        matches = [name for name, raw_name in self.metadata.days.items() if raw_name == str(day)]
        index = find_day(matches[0] if len(matches) == 1 else day, names)
        if index is None:
            raise InputError(
                f"There is no day {str(day)!r} to use as the reference. The days are {format_list(names)}."
            )
        return index


def find_day(day: object, names: Sequence[str]) -> int | None:
    """Find the index of the name that stands for the same day as `day`."""
    column = normalise_names(pd.Series([day]))
    text = column[0]
    to_the_minute = text.replace("T", " ")[:16]  # A session is named by the minute at which it began.
    calendar_names = [name for _, name in read_calendar(column).days.values()]
    for spelling in (text, to_the_minute, *calendar_names):
        if spelling in names:
            return names.index(spelling)
    return None


def read_recordings(
    tables: Table | Sequence[Table], layout: Layout, *, unlabelled: bool = False
) -> tuple[dict[str, Recording], list[Notice]]:
    """Read each animal of each repetition, by name. Rows without a target are kept only if `unlabelled` is true."""
    sources = read_sources(tables, layout)
    runs: dict[str, Recording] = {}
    notices = []
    for number, source in enumerate(sources, 1):
        with prefix_errors(source.title):
            animals, animal_notices = _read_animals(source, unlabelled)
        for finding in source.notices + animal_notices:
            notices.append(finding.with_place(source.title) if len(sources) > 1 else finding)
        for animal, recording in animals.items():
            name = animal or source.title
            if animal and len(sources) > 1:
                name = f"{source.title}: {animal}"
            if name in runs:
                name = f"{name} ({number})"
            runs[name] = recording
    return runs, notices


def _read_animals(source: Source, unlabelled: bool) -> tuple[dict[str, Recording], list[Notice]]:
    """Read the recording of each animal in one table. Without a column of animals, its one name is ""."""
    layout = source.layout
    names = pd.DataFrame({key: normalise_names(source.table[key]) for key in layout.id_columns})
    targets = _read_targets(source.table, layout)
    _check_names(names, targets, layout)

    rows = targets.notna().all(axis=1)
    if unlabelled:
        rows |= (names != "").all(axis=1)
    skipped = ~rows & (names != "").any(axis=1)
    notices = [notice(Code.NO_STIMULUS, names.index[skipped], counted_in=names.index.name)] if skipped.any() else []
    names = names[rows]
    targets = targets[rows]
    if layout.objective.exclusive:
        stimuli = merge_similar_names(targets.iloc[:, 0].fillna(""), layout.merge_spellings)
        targets = stimuli.mask(stimuli == "").to_frame()

    sessions = _find_sessions_by_animal(names, source)
    neurons, roles = _read_neurons(source.table[rows], sessions, targets, layout)
    # A table of one animal may name it without --group-column. Decoding then refuses another animal's trials.
    named_animals = [] if layout.group_column else columns.list_animals(source.table)
    subject = source.metadata.subject or (named_animals[0] if len(named_animals) == 1 else "")
    recordings = {}
    for animal, days in sessions.items():
        with prefix_errors(f"{layout.group_column} {animal!r}") if animal else nullcontext():
            recording = _build_recording(neurons.loc[days.index], targets.loc[days.index], days, roles, layout)
        raw_names = names[layout.phase_column][days.index].groupby(days.astype(str)).first().to_dict()
        metadata = replace(source.metadata, source=source.title, group=animal, days=raw_names, subject=subject)
        recordings[animal] = replace(recording, metadata=metadata)
    return recordings, notices


def _read_targets(table: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Read stimuli as text and a regression's targets as numbers. They are missing where a trial has none."""
    labels = table[list(layout.labels)]
    if layout.objective.exclusive:
        stimuli = read_labels(labels.iloc[:, 0])
        return stimuli.mask(stimuli == "").to_frame()
    return pd.DataFrame(read_finite_numbers(labels, table), table.index, labels.columns)


def _check_names(names: pd.DataFrame, targets: pd.DataFrame, layout: Layout) -> None:
    """Refuse a trial without its day or group, and labels that cannot be stimuli."""
    unit = names.index.name
    labelled = targets.notna().all(axis=1)
    if not labelled.any():
        raise InputError(f"There are no trials: no {unit} has a value in column {format_list(layout.labels)}.")
    for key in names:
        lacking = (names[key] == "") & labelled
        if lacking.any():
            raise InputError(f"Column {key!r} is empty in {unit} {lacking.idxmax()}. Fill it in for every trial.")
    if layout.objective.exclusive:
        stimuli = targets.iloc[:, 0].dropna()
        if stimuli.nunique() > max(len(stimuli) / 2, 20):
            raise InputError(
                f"Column {stimuli.name!r} has {stimuli.nunique():,} values in {len(stimuli):,} trials, too many for "
                "stimuli. For a position or a velocity, give --objective regression."
            )


def _find_sessions_by_animal(names: pd.DataFrame, source: Source) -> dict[str, pd.Series]:
    """Return the session of each animal's trials, as a category in order of time."""
    layout = source.layout
    names = names.copy()
    for key in layout.id_columns:
        if key != layout.phase_column or not infer_calendar(names[key], layout).days:
            names[key] = merge_similar_names(names[key], layout.merge_spellings)
    calendar = infer_calendar(names[layout.phase_column], layout)
    sessions = {}
    for animal, rows in names.groupby(layout.group_column or (lambda _: ""), sort=False):
        unchecked = find_sessions(rows, calendar, layout)
        sessions[str(animal)] = check_session_order(unchecked, rows, calendar, layout, source.rows_in_order)
    return sessions


def _read_neurons(
    table: pd.DataFrame, sessions: dict[str, pd.Series], targets: pd.DataFrame, layout: Layout
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the neurons' responses, and the role of every column. Columns of doubtful use are refused."""
    session_numbers = pd.Series(0, table.index)  # Across all animals.
    for days in sessions.values():
        session_numbers[days.index] = session_numbers.max() + 1 + days.cat.codes.astype(int)
    ignored = columns.match_columns(layout.ignore_columns, list(table))
    others = table.drop(columns=[*layout.keys, *ignored])
    if not layout.group_column:
        columns.refuse_pooling(others, columns.ANIMAL_COLUMN, np.zeros(len(table)), "--group-column")
    if layout.phase_column == FILE_AS_DAY:
        columns.refuse_pooling(others, columns.DAY_COLUMN, session_numbers, "--phase-column")

    if layout.channels:
        chosen = columns.match_columns(layout.channels, list(table))
        others = others[[name for name in others if name in chosen]]
    elif layout.channel_column is None:
        refuse_long(others, session_numbers)
    target_numbers = targets.groupby(list(targets), dropna=False).ngroup()
    neurons, roles = columns.find_neurons(others, session_numbers.to_numpy(), target_numbers.to_numpy())
    if not layout.channels:
        columns.refuse_doubtful_neurons(list(neurons))

    roles |= dict.fromkeys(layout.labels, "stimulus" if layout.objective.exclusive else "target")
    keys = {layout.phase_column: "day", layout.group_column: "group", layout.session_column: "session"}
    return neurons, {name: keys.get(name) or roles.get(name, "was ignored") for name in table.columns}


def _build_recording(
    neurons: pd.DataFrame, targets: pd.DataFrame, sessions: pd.Series, roles: dict[str, str], layout: Layout
) -> Recording:
    """Split one animal's trials into days, and fill or leave out what is missing."""
    neurons = neurons.loc[:, neurons.notna().any()]
    left_out = neurons.isna().all(axis=1)
    days = []
    n_gaps = 0
    for name, trials in neurons[~left_out].groupby(sessions[~left_out], observed=True):
        missing = trials.isna().to_numpy()
        if layout.undetected == "silent":
            detected = ~missing.all(0)
            responses = trials.fillna(0)
        else:
            detected = missing.mean(0) <= MAX_MISSING
            usable = _find_usable_trials(missing[:, detected], str(name), layout)
            left_out[trials.index[~usable]] = True
            n_gaps += int(missing[np.ix_(usable, detected)].sum())
            filled = np.where(missing, trials.mean().fillna(0), trials)
            responses = pd.DataFrame(filled * detected, trials.index)[usable]  # An undetected channel holds zeros.
        days.append(_build_day(str(name), responses.to_numpy(float), targets.loc[responses.index], detected, layout))
    if len(days) < 2:
        hint = " Name the column of days with --phase-column." if layout.phase_column == FILE_AS_DAY else ""
        raise InputError(
            f"Measuring drift needs trials from two days or more, but there are trials from {len(days)}.{hint}"
        )

    notices = []
    if left_out.any():
        notices.append(notice(Code.NO_RESPONSES, sessions.index[left_out], counted_in=sessions.index.name))
    if n_gaps:
        notices.append(notice(Code.FILLED_GAPS, gaps=n_gaps))
    notices += _list_caveats(days, neurons.columns, layout)

    ever_detected = np.any([day.detected for day in days], axis=0)
    recorded = set(neurons.columns[ever_detected])
    absent = [name for name, role in roles.items() if role == columns.NEURON and name not in recorded]
    roles = roles | dict.fromkeys(absent, "was not recorded")
    return Recording(days, list(neurons.columns), layout.labels, roles, notices)


def _find_usable_trials(missing: np.ndarray, day: str, layout: Layout) -> np.ndarray:
    """Return a mask of the trials to keep. Filling more than stray gaps would pass for lost information."""
    if layout.fill_gaps or missing.mean(0).max(initial=0) <= _MAX_FILLED_FRACTION:
        return np.ones(len(missing), bool)
    complete = ~missing.any(1)
    if complete.mean() < 0.5:
        raise InputError(
            f"On day {day}, {(~complete).sum():,} of {len(missing):,} trials ({1 - complete.mean():.0%}) lack some "
            "response. If a missing value means that the cell was silent, give --undetected silent. To fill missing "
            "values with the channel's mean, which lowers the day's scores, give --fill-gaps (fill_gaps=True)."
        )
    return np.asarray(complete)


def _build_day(name: str, responses: np.ndarray, targets: pd.DataFrame, detected: np.ndarray, layout: Layout) -> Day:
    labelled = targets.notna().all(axis=1).to_numpy()
    values = targets[labelled].to_numpy(str)[:, 0] if layout.objective.exclusive else targets[labelled].to_numpy()
    return Day(name, responses[labelled], values, responses[~labelled], detected)


def _list_caveats(days: list[Day], channels: pd.Index, layout: Layout) -> list[Notice]:
    """Return what a reader of the scores should know about these days."""
    notices = []
    if layout.undetected == "missing":
        detected = np.array([day.detected for day in days])
        if (detected.any(0) & ~detected.all(0)).any():
            notices.append(notice(Code.MISSING_NEURONS))
        varies = np.array([day.find_varying_channels() for day in days])
        silent = (detected & ~varies).any(0) & varies.any(0)
        if silent.any():
            notices.append(notice(Code.SILENT_NEURONS, channels[silent]))
    if layout.objective.exclusive and any(_comes_in_long_runs(day.targets) for day in days if len(day.targets) > 1):
        notices.append(notice(Code.SORTED_TRIALS))
    return notices


def _comes_in_long_runs(stimuli: np.ndarray) -> bool:
    """Tell whether a stimulus follows itself at a rate that is nearer to always than to that of a random order."""
    _, counts = np.unique(stimuli, return_counts=True)
    chance_rate = np.sum((counts / len(stimuli)) ** 2)
    repeat_rate = np.mean(stimuli[1:] == stimuli[:-1])
    return bool(repeat_rate > (1 + chance_rate) / 2)
