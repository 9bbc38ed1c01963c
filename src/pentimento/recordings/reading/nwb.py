"""NWB files: each unit's spikes, or each ROI's mean signal, in a window of every trial or in bins of time."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pentimento.common import InputError, listed, require
from pentimento.common.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.arrays import Session
from pentimento.recordings.reading.conditions import meeting, names_in
from pentimento.recordings.reading.found import Found
from pentimento.recordings.reading.nwb_times import TOLERANCE, Spans, is_step, sampled

_MOST_BINS = 10**7


def read_nwb(path: Path, layout: Layout) -> tuple[Session, Found]:
    """Read a session, named by when it began. The layout's columns are a table of intervals', or are time series."""
    require("pynwb", "nwb")
    from pynwb import NWBHDF5IO

    if (layout.window is None) == (layout.bin_size is None):
        raise InputError(
            "NWB needs --window START STOP (window=), the seconds from a trial's start to count in; or else "
            "--bin-size SECONDS (bin_size=)."
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # About the versions of cached schemas.
            io = NWBHDF5IO(path, "r")
            content = io.read()
    except Exception as error:  # HDF5 and HDMF raise many kinds on a damaged file.
        raise InputError(f"This is not a readable NWB file: {error}") from error
    with io:
        source = _source(content, layout.response_column)
        series = _series_in(content)
        table_name, table = _intervals(content, layout, series)
        rows, windows = _windows(table, source, layout)

        def column(name: str) -> np.ndarray:
            if name not in series or _has(table, name):
                return _column(table, name)[rows]
            is_stimulus = name in layout.labels and layout.objective.exclusive
            if layout.window is None or not (is_stimulus or is_step(series[name])):
                return sampled(series[name], windows, windows.starts)
            # A window may outlast its trial, as for slow calcium signals, and the next stimulus is not its own.
            own = windows.clipped_to(Spans(_column(table, "start_time"), _column(table, "stop_time")))
            return sampled(series[name], own, np.minimum(own.starts, windows.starts - layout.window[0]))

        keys = {name: column(name) for name in layout.keys if layout.labels or name in series or _has(table, name)}
        met = meeting(layout.where, column, len(rows), layout.merge_spellings)
        for label in layout.labels if layout.bin_size else ():
            met &= pd.DataFrame(keys[label]).notna().all(axis=1).to_numpy()
        windows = windows.select(met)

        if source is content.units:
            responses, cells = _spike_counts(source, windows)
            cell_table, cell_rows = source, slice(None)
        else:
            responses, cells = _mean_signals(source, windows)
            cell_table, cell_rows = source.rois.table, source.rois.data[:]
        if content.invalid_times is not None:
            invalid = np.column_stack([_column(content.invalid_times, name) for name in ("start_time", "stop_time")])
            responses[windows.overlapping(invalid)] = np.nan

        def cell_column(name: str) -> np.ndarray:
            return _column(cell_table, name)[cell_rows]

        used = meeting(layout.cells_where, cell_column, len(cells), layout.merge_spellings)
        iscell = cell_column("iscell").reshape(len(cells), -1)[:, 0] > 0 if _has(cell_table, "iscell") else None
        session = Session(
            f"{content.session_start_time:%Y-%m-%d %H:%M:%S}",
            responses,
            {name: values[met] for name, values in keys.items()},
            cells,
            used if iscell is None else used & iscell,
            iscell,
            pd.Index(windows.starts, name="time") if layout.bin_size else None,
        )
        subject = str(getattr(content.subject, "subject_id", None) or "")
        return session, Found(subject=subject, intervals=table_name)


def _intervals(content: Any, layout: Layout, series: dict[str, Any]) -> tuple[str | None, Any]:
    """Find the table that was named; or the trials, or the only one, that has the columns. Bins may need none."""
    from pynwb.epoch import TimeIntervals

    tables = _by_name(content, TimeIntervals)
    tables = {name: table for name, table in tables.items() if len(table) and table.name != "invalid_times"}
    wanted = [*(layout.keys if layout.labels else ()), *names_in(layout.where), *filter(None, [layout.event_column])]
    needed = [name for name in wanted if name not in series]
    if layout.intervals is not None:
        named = [name for name in tables if name.startswith(layout.intervals)]
        if layout.intervals not in tables and len(named) != 1:
            raise InputError(f"It has no table of intervals {layout.intervals!r}, only {listed(tables, 20) or 'none'}.")
        name = layout.intervals if layout.intervals in tables else named[0]
        return name, tables[name]
    if layout.bin_size and not needed and not any(_has(each, name) for each in tables.values() for name in wanted):
        return None, None
    fitting = [name for name, table in tables.items() if all(_has(table, each) for each in needed)]
    if "trials" in fitting or len(fitting) == 1:
        name = "trials" if "trials" in fitting else fitting[0]
        return name, tables[name]
    if fitting:
        raise InputError(f"Choose its table of intervals with --intervals (intervals=), from {listed(fitting, 20)}.")
    has = [f"{name} has {listed(table.colnames, 20)}" for name, table in tables.items()]
    has += [f"the time series are {listed(series, 20)}"] * bool(series)
    raise InputError(f"It has no table of intervals with {listed(needed) or 'a row'}. {'; '.join(has)}".strip())


def _windows(table: Any, source: Any, layout: Layout) -> tuple[np.ndarray, Spans]:
    """Return each window's row in the `table`, and its span. Without a table, bins span the responses."""
    if layout.window:
        events = _column(table, layout.event_column or "start_time")
        if events.dtype.kind not in "fiu" or events.ndim != 1:
            raise InputError(f"Column {layout.event_column!r} of {table.name} must hold times in seconds.")
        events = events.astype(float)
        return np.arange(len(events)), Spans(events + layout.window[0], events + layout.window[1])
    size = layout.bin_size or 1
    if table is None:
        times = source.spike_times.data[:] if hasattr(source, "spike_times") else _times(source)
        begins, ends = np.array([[np.min(times) // size * size], [np.max(times)]])
    else:
        begins, ends = (_column(table, name) for name in ("start_time", "stop_time"))
    counts = np.nan_to_num((ends - begins + TOLERANCE) / size).clip(0).astype(int)
    if not 0 < counts.sum() <= _MOST_BINS:
        raise InputError(f"Bins of {size:g} seconds would be {counts.sum():,}. From 1 to {_MOST_BINS:,} are taken.")
    rows = np.repeat(np.arange(len(counts)), counts)
    turns = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    return rows, Spans(begins[rows] + size * turns, begins[rows] + size * (turns + 1))


def _has(table: Any, name: str) -> bool:
    return table is not None and name.casefold() in {each.casefold() for each in table.colnames}


def _column(table: Any, name: str) -> np.ndarray:
    """A row's several tags count as one text."""
    values = table[find_column(name, table.colnames)][:]
    if isinstance(values, list) and all(isinstance(tag, str) for each in values for tag in each):
        values = np.array([" ".join(each) for each in values])
    if not isinstance(values, np.ndarray):
        raise InputError(f"Column {name!r} of {table.name} must have one value for each row.")
    return np.char.decode(values) if values.dtype.kind == "S" else values


def _by_name(content: Any, kind: type, fewest_parts: int = 1) -> dict[str, Any]:
    """Return the file's objects of one kind, each by the shortest end of its path that no other has."""
    objects = {_path_of(item): item for item in content.objects.values() if isinstance(item, kind)}
    named = {}
    for path, item in objects.items():
        n_parts = fewest_parts
        while n_parts < len(path) and any(other[-n_parts:] == path[-n_parts:] for other in objects.keys() - {path}):
            n_parts += 1
        named["/".join(path[-n_parts:])] = item
    return dict(sorted(named.items()))


def _path_of(item: Any) -> tuple[str, ...]:
    """Return the names of an object's containers, and its own. The file's groups are not containers, but count too."""
    parent = item.parent
    if parent.parent is not None:
        return (*_path_of(parent), item.name)
    groups = [name for name, group in parent.fields.items() if isinstance(group, dict) and group.get(item.name) is item]
    return (*groups, item.name)


def _series_in(content: Any) -> dict[str, Any]:
    from pynwb import TimeSeries

    return _by_name(content, TimeSeries)


def _source(content: Any, wanted: str | None) -> Any:
    """Find the units or the series of ROIs that `wanted` names by any part of its path, or else the only one."""
    from pynwb.ophys import RoiResponseSeries

    sources = _by_name(content, RoiResponseSeries, fewest_parts=2)
    if content.units is not None and "spike_times" in content.units.colnames:
        sources["units"] = content.units
    if not sources:
        raise InputError("It has neither units with spike times nor a RoiResponseSeries.")
    matches = [source for name, source in sources.items() if wanted is None or f"/{wanted}/" in f"/{name}/"]
    if len(matches) != 1:
        raise InputError(f"Choose its responses with --response-column, from {listed(sorted(sources))}.")
    return matches[0]


def _spike_counts(units: Any, windows: Spans) -> tuple[np.ndarray, Sequence[str]]:
    """Count each unit's spikes in each window. The count is NaN where a unit was not being observed."""
    counts = np.empty((len(windows.starts), len(units)))
    busy_seconds = np.zeros(0)
    for unit in range(len(units)):
        spikes = np.sort(units["spike_times"][unit])
        counts[:, unit] = spikes.searchsorted(windows.stops) - spikes.searchsorted(windows.starts)
        if "obs_intervals" in units:
            counts[~windows.within(units["obs_intervals"][unit]), unit] = np.nan
        else:
            busy_seconds = np.union1d(busy_seconds, np.floor(spikes))
    if busy_seconds.size:
        # A silence at either end, if it is longer than any between, is time in which nothing was recorded.
        silence = np.diff(busy_seconds).max(initial=1)
        recorded = np.array([busy_seconds[0] - silence, busy_seconds[-1] + 1 + silence])
        counts[~windows.overlapping(recorded)] = np.nan
    counts[np.isnan(windows.starts)] = np.nan
    return counts, [f"unit{number}" for number in units.id[:]]


def _frames(series: Any) -> Any:
    """(frames, ROIs). Some of suite2p's and pynapple's files have them the other way round."""
    shape = series.data.shape
    return series.data[:].T if len(shape) == 2 and shape[0] == len(series.rois.data) != shape[1] else series.data


def _times(series: Any) -> np.ndarray:
    if series.timestamps is not None:
        return np.asarray(series.timestamps[:])
    return series.starting_time + np.arange(len(_frames(series))) / series.rate


def _mean_signals(series: Any, windows: Spans) -> tuple[np.ndarray, Sequence[str]]:
    """Average each ROI's signal in each window. The mean is NaN if the window has no frame, or outlasts the series."""
    times = _times(series)
    data = _frames(series)
    cells = np.asarray(series.rois.table.id[:])[series.rois.data[:]]
    if len(times) != len(data) or np.prod(data.shape[1:]) != len(cells):
        raise InputError(f"{series.name} has shape {series.data.shape}, and not a row for each frame of its ROIs.")
    period = np.median(np.diff(times)) if len(times) > 1 else 0
    recorded = windows.within(np.array([times[0] - period, times[-1] + period]))
    firsts = times.searchsorted(windows.starts - TOLERANCE)
    lasts = times.searchsorted(windows.stops - TOLERANCE)
    means = np.full((len(firsts), len(cells)), np.nan)
    for trial in np.flatnonzero(recorded & (firsts < lasts)):
        means[trial] = np.mean(data[firsts[trial] : lasts[trial]], axis=0, dtype=float)
    return means * series.conversion + series.offset, [f"roi{number}" for number in cells]
