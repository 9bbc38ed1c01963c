"""Which of a repair's decoders new trials belong to."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from pentimento.common import InputError, PathLike, format_list
from pentimento.common.results import load_result
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.locations import FileLocation
from pentimento.recordings.reading.metadata import SourceMetadata, load_metadata
from pentimento.recordings.reading.sessions import find_sessions, infer_calendar
from pentimento.recordings.reading.source import FILE_AS_DAY
from pentimento.recordings.reading.spellings import normalise_names
from pentimento.recordings.recording import find_day

LATEST = "latest"
"""What `day` may be in place of a day's name."""


@dataclass(frozen=True)
class SavedDecoders:
    """The result of a repair, with the ways to find the decoder for a run and a day."""

    result: xr.Dataset

    @classmethod
    def open(cls, given: xr.Dataset | PathLike) -> "SavedDecoders":
        """Take a result, its file, or the folder that holds that."""
        if not isinstance(given, xr.Dataset):
            path = Path(given)
            given = load_result(path / "result.nc" if path.is_dir() else path)
        if given.attrs.get("kind") != "recordings_repair":
            raise InputError(
                "This result contains no decoders. Make them with pentimento repair recordings (repair_trials)."
            )
        return cls(given)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.result.attrs["layout"]))

    @cached_property
    def layout(self) -> Layout:
        """Return the layout for new trials, of which every one is decoded."""
        return replace(Layout.from_options(**self.settings), labels=(), where=None, cell_map=None, map_days=None)

    @cached_property
    def runs(self) -> dict[str, SourceMetadata]:
        return load_metadata(self.result)

    def find_runs(self, title: str, animal: str, run: str | None) -> Mapping[str, SourceMetadata]:
        """Find the runs that a file may be of: by `run`, by the animal in its path, or as a file of the repair."""
        wanted = animal if run is None else str(run)
        if not wanted:
            same_file = {
                name: metadata for name, metadata in self.runs.items() if _is_same_path(title, metadata.source)
            }
            return same_file or self.runs
        runs = {name: metadata for name, metadata in self.runs.items() if wanted in (name, metadata.source)}
        if not runs:
            raise InputError(f"There is no decoder for {wanted!r}, only for {format_list(self.runs)}.")
        return runs

    def apply_path_pattern(self, location: FileLocation) -> FileLocation:
        """Read a file's day and animal from its path as the repair read them."""
        if location.pattern:
            return location
        for metadata in self.runs.values():
            matched = location.match_pattern(metadata.pattern)
            if matched.pattern:
                return matched
        return location

    def select_run(self, run: str) -> xr.Dataset:
        """Return the days of one run that have a decoder."""
        return self.result.sel(run=run).dropna("session", subset=["used_neurons"])

    def assign_sessions(self, run: str, rows: pd.DataFrame, layout: Layout, day: object) -> pd.Series:
        """Return the index of the run's decoder for each row: that of `day`, or else of the row's own day.

        A day that comes after all of the run's gets the latest decoder. Any other day without one is refused.
        """
        names = self.select_run(run).day.values.tolist()
        raw_names = [self.runs[run].days.get(name, name) for name in names]
        latest = len(names) - 1
        advice = f"Choose with --day (day=) from {format_list(names)}, or {LATEST!r}."
        if day is not None:
            index = match_day(day, names, raw_names, layout, loosely=True)
            if index is None and str(day) != LATEST:
                raise InputError(f"There is no decoder for day {str(day)!r}. {advice}")
            return pd.Series(latest if index is None else index, rows.index)
        if layout.phase_column is None:
            raise InputError(f"These trials do not say which day they were recorded on. {advice}")

        ids = pd.DataFrame({column: normalise_names(rows[column]) for column in layout.id_columns})
        sessions = _name_sessions(ids, layout)
        index_by_session = {}
        for session, first_row in ids.groupby(sessions.to_numpy()).first().iterrows():
            index = _match_session(session, first_row, names, raw_names, layout)
            if index is None and not _is_after(first_row[layout.phase_column], raw_names, layout):
                raise InputError(
                    f"There is no decoder for day {session!r}. Run the repair again with that day included. {advice}"
                )
            index_by_session[session] = latest if index is None else index
        return sessions.map(index_by_session)


def make_ambiguous_run_error(runs: Iterable[str]) -> InputError:
    """Return the error for trials that could be of several animals."""
    return InputError(f"There are decoders for {format_list(runs)}. Choose with --run (run=).")


def match_day(day: object, names: list[str], raw_names: list[str], layout: Layout, *, loosely: bool) -> int | None:
    """Find the index of a day among the repaired days.

    Args:
        names: Those days as the result names them.
        raw_names: The same days as their tables or files wrote them.
        loosely: Whether `names` may be matched too. That is wrong for files, since "file 2" need not be "day 2".
    """
    text = normalise_names(pd.Series([day]))[0]
    matches = [index for index, name in enumerate(raw_names) if name == text]
    if not matches:
        times = _order_in_time([*raw_names, text], layout)
        matches = [index for index, name in enumerate(raw_names) if name in times and times[name] == times[text]]
    if len(matches) == 1:
        return matches[0]
    return find_day(day, names) if loosely else None


def _match_session(
    session: str, first_row: pd.Series, names: list[str], raw_names: list[str], layout: Layout
) -> int | None:
    """Find the index of a session of new trials among the repaired ones: by its name, or else by its day and part."""
    has_day_column = layout.phase_column != FILE_AS_DAY
    if has_day_column:
        index = find_day(session, names)
        if index is not None:
            return index
    day = first_row[layout.phase_column]
    if not layout.session_column:
        return match_day(day, names, raw_names, layout, loosely=has_day_column)
    # Only the sessions of the same part of a day, such as "am", can match.
    suffix = f" {first_row[layout.session_column]}"
    candidates = [raw if name.endswith(suffix) else "" for name, raw in zip(names, raw_names, strict=True)]
    return match_day(day, names, candidates, layout, loosely=False)


def _name_sessions(keys: pd.DataFrame, layout: Layout) -> pd.Series:
    """Name each row's session as the repair did. Where that is refused, each text is a session of its own."""
    days = keys[layout.phase_column]
    try:
        return find_sessions(keys, infer_calendar(days, layout), layout).astype(str)
    except InputError:
        return days + " " + keys[layout.session_column] if layout.session_column else days


def _is_after(day: str, other_days: list[str], layout: Layout) -> bool:
    times = _order_in_time([*other_days, day], layout)
    return bool(times) and all(times[other] < times[day] for other in other_days)


def _order_in_time(texts: list[str], layout: Layout) -> dict[str, float]:
    """Return each day's position in time, or nothing if their order is not known.

    The days are read together, so that 04/03 is a date as the others were.
    """
    try:
        calendar = infer_calendar(pd.Series([text for text in texts if text]), layout)
    except InputError:
        return {}
    return {text: position for text, (position, _) in calendar.days.items()}


def _is_same_path(first: str, second: str) -> bool:
    """Tell whether one path is the end of the other."""
    first_parts = Path(first).parts
    second_parts = Path(second).parts
    n_parts = min(len(first_parts), len(second_parts))
    return n_parts > 0 and first_parts[-n_parts:] == second_parts[-n_parts:]
