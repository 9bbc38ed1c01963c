"""Which of a repair's decoders new trials belong to."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from pentimento.core import InputError, PathLike, listed, notice, warn
from pentimento.core.results import load_result
from pentimento.recordings.layout import Layout
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.columns import one_spelling
from pentimento.recordings.reading.days import read_calendar
from pentimento.recordings.reading.found import Found, found_in
from pentimento.recordings.reading.places import Place
from pentimento.recordings.reading.sessions import find_sessions
from pentimento.recordings.reading.source import FILE_AS_DAY
from pentimento.recordings.trials import day_named


@dataclass(frozen=True)
class Decoders:
    result: xr.Dataset

    @classmethod
    def open(cls, given: xr.Dataset | PathLike) -> "Decoders":
        if not isinstance(given, xr.Dataset):
            given = load_result(path / "result.nc" if (path := Path(given)).is_dir() else path)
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
        """For new trials, of which every one is decoded."""
        return replace(Layout.of(**self.settings), labels=(), where=None, cell_map=None, map_days=None)

    @cached_property
    def runs(self) -> dict[str, Found]:
        return found_in(self.result)

    def runs_for(self, title: str, animal: str, run: str | None) -> Mapping[str, Found]:
        """Those that a file may be of: by `run`, by the animal in its path, or by being the file that was repaired."""
        if wanted := animal if run is None else str(run):
            found = {name: each for name, each in self.runs.items() if wanted in (name, each.source)}
            if not found:
                raise InputError(f"There is no decoder for {wanted!r}, only for {listed(self.runs)}.")
            return found
        shared = {name: _shared_end(title, each.source) for name, each in self.runs.items()}
        return {name: self.runs[name] for name in shared if shared[name] == max(shared.values())}

    def located(self, place: Place) -> Place:
        """With its day and animal read from its path as the repair read them."""
        patterns = dict.fromkeys(each.pattern for each in self.runs.values() if not place.pattern)
        return next((found for each in patterns if (found := place.read_as(each)).pattern), place)

    def of(self, run: str) -> xr.Dataset:
        """The days that have a decoder."""
        return self.result.sel(run=run).dropna("session", subset=["used_neurons"])

    def sessions(self, run: str, rows: pd.DataFrame, layout: Layout, day: object) -> pd.Series:
        """For each row, which of the run's decoders is for it."""
        days = self.of(run).day.values.tolist()
        typed = [self.runs[run].days.get(name, name) for name in days]
        if day is not None:
            if (found := day_among(day, days, typed, loosely=True)) is None:
                raise InputError(f"There is no decoder for day {str(day)!r}, only for {listed(days)}.")
            return pd.Series(found, rows.index)
        if layout.phase_column is None:
            warn(notice(Code.DAY_UNKNOWN, latest=str(days[-1])))
            return pd.Series(len(days) - 1, rows.index)
        column, loosely = one_spelling(rows[layout.phase_column]), layout.phase_column != FILE_AS_DAY
        within = one_spelling(rows[layout.session_column]) if layout.session_column else None
        try:
            sessions = find_sessions(column, read_calendar(column), within)[0].astype(str)
        except InputError:  # Their order is unclear, and does not matter.
            sessions = column if within is None else column + " " + within
        places = {}
        for name, text in column.groupby(sessions).first().items():
            part = "" if within is None else f" {within[sessions == name].iloc[0]}"
            named = day_named(name, days) if loosely else None
            alike = [each if day.endswith(part) else "" for day, each in zip(days, typed, strict=True)]
            places[name] = day_among(text, days, alike, loosely=loosely and not part) if named is None else named
        if unknown := [name for name, place in places.items() if place is None]:
            warn(notice(Code.LATEST_DECODER, unknown, latest=str(days[-1])))
        return sessions.map(places).fillna(len(days) - 1).astype(int)


def which_run(runs: Mapping[str, Found]) -> InputError:
    return InputError(f"There are decoders for {listed(runs)}. Choose with --run (run=).")


def _shared_end(one: str, other: str) -> int:
    """How many of their last parts two paths have alike."""
    return sum(takewhile(bool, map(str.__eq__, Path(one).parts[::-1], Path(other).parts[::-1])))


def day_among(day: object, names: list[str], typed: list[str], *, loosely: bool) -> int | None:
    """By how the days were `typed`; and `loosely` by their `names`, though "file 2" need not be "day 2"."""
    found = _same_day(one_spelling(pd.Series([day]))[0], typed)
    return day_named(day, names) if found is None and loosely else found


def _same_day(text: str, typed: list[str]) -> int | None:
    """Read together with the others, so that 04/03 is a date as theirs were."""
    same = [at for at, each in enumerate(typed) if each == text]
    with suppress(InputError):
        days = read_calendar(pd.Series([*filter(None, typed), text])).days
        same = same or [at for at, each in enumerate(typed) if each in days and days[each][0] == days[text][0]]
    return same[0] if len(same) == 1 else None
