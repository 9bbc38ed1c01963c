"""Which of a repair's decoders new trials belong to."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from pentimento.common import InputError, PathLike, listed
from pentimento.common.results import load_result
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.found import Found, found_in
from pentimento.recordings.reading.places import Place
from pentimento.recordings.reading.sessions import calendar_of, find_sessions
from pentimento.recordings.reading.source import FILE_AS_DAY
from pentimento.recordings.reading.spellings import one_spelling
from pentimento.recordings.trials import day_named

LATEST = "latest"
"""What `day` may be in place of a day's name."""


@dataclass(frozen=True)
class Decoders:
    """The result of a repair."""

    result: xr.Dataset

    @classmethod
    def open(cls, given: xr.Dataset | PathLike) -> "Decoders":
        """Take a result, its file, or the folder that holds that."""
        if not isinstance(given, xr.Dataset):
            path = Path(given)
            given = load_result(path / "result.nc" if path.is_dir() else path)
        if given.attrs.get("kind") != "recordings_repair":
            raise InputError(
                "Decoders come from pentimento repair on a table of trials (repair_trials), and this is not that."
            )
        return cls(given)

    @cached_property
    def settings(self) -> dict[str, Any]:
        return dict(json.loads(self.result.attrs["layout"]))

    @cached_property
    def layout(self) -> Layout:
        """Return the layout for new trials, of which every one is decoded."""
        return replace(Layout.of(**self.settings), labels=(), where=None, cell_map=None, map_days=None)

    @cached_property
    def runs(self) -> dict[str, Found]:
        return found_in(self.result)

    def runs_for(self, title: str, animal: str, run: str | None) -> Mapping[str, Found]:
        """Return the runs that a file may be of: by `run`, by the animal in its path, or as a file of the repair."""
        wanted = animal if run is None else str(run)
        if not wanted:
            return {name: found for name, found in self.runs.items() if _same_path(title, found.source)} or self.runs
        runs = {name: found for name, found in self.runs.items() if wanted in (name, found.source)}
        if not runs:
            raise InputError(f"There is no decoder for {wanted!r}, only for {listed(self.runs)}.")
        return runs

    def located(self, place: Place) -> Place:
        """Read a file's day and animal from its path as the repair read them."""
        if place.pattern:
            return place
        readings = (place.read_as(found.pattern) for found in self.runs.values())
        return next((reading for reading in readings if reading.pattern), place)

    def of(self, run: str) -> xr.Dataset:
        """Return the days that have a decoder."""
        return self.result.sel(run=run).dropna("session", subset=["used_neurons"])

    def sessions(self, run: str, rows: pd.DataFrame, layout: Layout, day: object) -> pd.Series:
        """Return which of the run's decoders is for each row: that of `day`, or else of the row's own.

        A day that comes after all of the run's gets the latest decoder. Any other day without one is refused.
        """
        names = self.of(run).day.values.tolist()
        typed = [self.runs[run].days.get(name, name) for name in names]
        advice = f"Choose with --day (day=) from {listed(names)}, or {LATEST!r}."
        if day is not None:
            chosen = day_among(day, names, typed, layout, loosely=True)
            if chosen is None and str(day) != LATEST:
                raise InputError(f"There is no decoder for day {str(day)!r}. {advice}")
            return pd.Series(len(names) - 1 if chosen is None else chosen, rows.index)
        if layout.phase_column is None:
            raise InputError(f"These trials do not say which day they are of. {advice}")

        keys = pd.DataFrame({key: one_spelling(rows[key]) for key in layout.naming})
        sessions = _sessions_of(keys, layout)
        loosely = layout.phase_column != FILE_AS_DAY
        decoder_by_session = {}
        for session, first in keys.groupby(sessions.to_numpy()).first().iterrows():
            text = first[layout.phase_column]
            ending = f" {first[layout.session_column]}" if layout.session_column else ""
            chosen = day_named(session, names) if loosely else None
            if chosen is None:
                same_part = [own if name.endswith(ending) else "" for name, own in zip(names, typed, strict=True)]
                chosen = day_among(text, names, same_part, layout, loosely=loosely and not ending)
            if chosen is None and not _is_after(text, typed, layout):
                raise InputError(f"There is no decoder for day {session!r}. Repair again with it. {advice}")
            decoder_by_session[session] = len(names) - 1 if chosen is None else chosen
        return sessions.map(decoder_by_session)


def which_run(runs: Mapping[str, Found]) -> InputError:
    """Return the error for trials that could be of several animals."""
    return InputError(f"There are decoders for {listed(runs)}. Choose with --run (run=).")


def day_among(day: object, names: list[str], typed: list[str], layout: Layout, *, loosely: bool) -> int | None:
    """Find a day by how the days were `typed`; and `loosely` by their `names`, though "file 2" need not be "day 2"."""
    text = one_spelling(pd.Series([day]))[0]
    same = [number for number, own in enumerate(typed) if own == text]
    if not same:
        places = _places_in_time([*typed, text], layout)
        same = [number for number, own in enumerate(typed) if own in places and places[own] == places[text]]
    if len(same) == 1:
        return same[0]
    return day_named(day, names) if loosely else None


def _sessions_of(keys: pd.DataFrame, layout: Layout) -> pd.Series:
    """Name each row's session as the repair did. Where that is refused, each text is a session of its own."""
    days = keys[layout.phase_column]
    try:
        return find_sessions(keys, calendar_of(days, layout), layout).astype(str)
    except InputError:
        return days + " " + keys[layout.session_column] if layout.session_column else days


def _is_after(text: str, typed: list[str], layout: Layout) -> bool:
    places = _places_in_time([*typed, text], layout)
    return bool(places) and all(places[own] < places[text] for own in typed)


def _places_in_time(texts: list[str], layout: Layout) -> dict[str, float]:
    """Read days together, so that 04/03 is a date as the others were. It is empty if their order is not known."""
    try:
        calendar = calendar_of(pd.Series([text for text in texts if text]), layout)
    except InputError:
        return {}
    return {text: place for text, (place, _) in calendar.days.items()}


def _same_path(one: str, other: str) -> bool:
    """Tell whether one path is the end of the other."""
    pairs = list(zip(Path(one).parts[::-1], Path(other).parts[::-1], strict=False))
    return bool(pairs) and all(first == second for first, second in pairs)
