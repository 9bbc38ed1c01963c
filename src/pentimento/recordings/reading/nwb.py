"""NWB files: each unit's spikes, or each ROI's mean signal, in a window of every trial or in bins of time."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pentimento.core import InputError, listed, require
from pentimento.core.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.arrays import Session
from pentimento.recordings.reading.conditions import meeting, names_in
from pentimento.recordings.reading.found import Found

_MOST_BINS = 10**7


def read_nwb(path: Path, layout: Layout) -> tuple[Session, Found]:
    """The session, named by when it began. The layout's columns are those of a table of intervals, or time series."""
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
        source, series = _source(content, layout.response_column), _series_in(content)
        table = _intervals(content, layout, series)
        rows, starts, stops = _windows(table, source, layout)

        def column(name: str) -> np.ndarray:
            if name in series and not _has(table, name):
                return _sampled(series[name], starts, stops)
            return _column(table, name)[rows]

        keys = {name: column(name) for name in layout.keys if layout.labels or name in series or _has(table, name)}
        met = meeting(layout.where, column, len(starts))
        for label in layout.labels if layout.bin_size else ():
            met &= pd.DataFrame(keys[label]).notna().all(axis=1).to_numpy()
        measure = _spike_counts if source is content.units else _mean_signals
        responses, cells = measure(source, starts[met], stops[met])
        about, places = (source, slice(None)) if source is content.units else (source.rois.table, source.rois.data[:])
        used = meeting(layout.cells_where, lambda name: _column(about, name)[places], len(cells))
        iscell = _column(about, "iscell")[places].reshape(len(cells), -1)[:, 0] > 0 if _has(about, "iscell") else None
        session = Session(
            f"{content.session_start_time:%Y-%m-%d %H:%M:%S}",
            responses,
            {name: values[met] for name, values in keys.items()},
            cells,
            used if iscell is None else used & iscell,
            iscell,
            pd.Index(starts[met], name="time") if layout.bin_size else None,
        )
        subject = str(getattr(content.subject, "subject_id", None) or "")
        return session, Found(subject=subject, intervals=None if table is None else table.name)


def _intervals(content: Any, layout: Layout, series: dict[str, Any]) -> Any:
    """The table that was named; or the trials, or the only one, that has the columns. Bins may need none."""
    from pynwb.epoch import TimeIntervals

    tables = {e.name: e for e in content.objects.values() if isinstance(e, TimeIntervals) and e.name != "invalid_times"}
    tables = {name: tables[name] for name in sorted(tables) if len(tables[name])}
    wanted = [*(layout.keys if layout.labels else ()), *names_in(layout.where), *filter(None, [layout.event_column])]
    needed = [name for name in wanted if name not in series]
    if layout.intervals is not None:
        named = [name for name in tables if name.startswith(layout.intervals)]
        if layout.intervals not in tables and len(named) != 1:
            raise InputError(f"It has no table of intervals {layout.intervals!r}, only {listed(tables, 20) or 'none'}.")
        return tables.get(layout.intervals, tables[named[0]])
    if layout.bin_size and not needed and not any(_has(each, name) for each in tables.values() for name in wanted):
        return None
    fitting = [name for name, table in tables.items() if all(_has(table, each) for each in needed)]
    if "trials" in fitting or len(fitting) == 1:
        return tables["trials" if "trials" in fitting else fitting[0]]
    if fitting:
        raise InputError(f"Choose its table of intervals with --intervals (intervals=), from {listed(fitting, 20)}.")
    has = [f"{name} has {listed(table.colnames, 20)}" for name, table in tables.items()]
    has += [f"the time series are {listed(series, 20)}"] * bool(series)
    raise InputError(f"It has no table of intervals with {listed(needed) or 'a row'}. {'; '.join(has)}".strip())


def _windows(table: Any, source: Any, layout: Layout) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each one's row in the `table`, its start and its stop. Without a table, bins span the responses."""
    if layout.window:
        events = _column(table, layout.event_column or "start_time")
        if events.dtype.kind not in "fiu" or events.ndim != 1:
            raise InputError(f"Column {layout.event_column!r} of {table.name} must hold times in seconds.")
        return np.arange(len(events)), events + layout.window[0], events + layout.window[1]
    size = layout.bin_size or 1
    if table is None:
        times = source.spike_times.data[:] if hasattr(source, "spike_times") else _times(source)
        begins, ends = np.array([[np.min(times) // size * size], [np.max(times)]])
    else:
        begins, ends = (_column(table, name) for name in ("start_time", "stop_time"))
    counts = np.nan_to_num((ends - begins) / size + 1e-9).clip(0).astype(int)
    if not 0 < counts.sum() <= _MOST_BINS:
        raise InputError(f"Bins of {size:g} seconds would be {counts.sum():,}. From 1 to {_MOST_BINS:,} are taken.")
    rows = np.repeat(np.arange(len(counts)), counts)
    turns = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    return rows, begins[rows] + size * turns, begins[rows] + size * (turns + 1)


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


def _series_in(content: Any) -> dict[str, Any]:
    """By name; and, where several have one name, as parent/name."""
    from pynwb import TimeSeries

    found = [each for each in content.objects.values() if isinstance(each, TimeSeries)]
    names = [each.name for each in found]
    return {e.name if names.count(e.name) == 1 else f"{e.parent.name}/{e.name}": e for e in found}


def _sampled(series: Any, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The sample nearest to each window's middle, or NaN if it lies outside. A mean would be wrong for an angle."""
    times, middles = np.asarray(series.get_timestamps()), (starts + stops) / 2
    nearest = np.interp(middles, times, np.arange(len(times))).round().astype(int)
    values = np.asarray(series.data[:], float)[nearest] * series.conversion + series.offset
    values[(times[nearest] < starts) | (times[nearest] > stops)] = np.nan
    return values


def _source(content: Any, wanted: str | None) -> Any:
    from pynwb.ophys import RoiResponseSeries

    series = (each for each in content.objects.values() if isinstance(each, RoiResponseSeries))
    sources = {f"{each.parent.name}/{each.name}": each for each in series}
    if content.units is not None and "spike_times" in content.units.colnames:
        sources["units"] = content.units
    if not sources:
        raise InputError("It has neither units with spike times nor a RoiResponseSeries.")
    found = [each for name, each in sources.items() if wanted in (None, name, *name.split("/"))]
    if len(found) != 1:
        raise InputError(f"Choose its responses with --response-column, from {listed(sorted(sources))}.")
    return found[0]


def _spike_counts(units: Any, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, Sequence[str]]:
    """NaN where a unit was not being observed."""
    counts = np.empty((len(starts), len(units)))
    for at in range(len(units)):
        spikes = np.sort(units["spike_times"][at])
        seen = np.reshape(units["obs_intervals"][at], (-1, 2)) if "obs_intervals" in units else [[-np.inf, np.inf]]
        begin, end = np.transpose(seen)
        observed = ((begin <= starts[:, None]) & (stops[:, None] <= end)).any(1)
        counts[:, at] = np.where(observed, spikes.searchsorted(stops) - spikes.searchsorted(starts), np.nan)
    return counts, [f"unit{number}" for number in units.id[:]]


def _frames(series: Any) -> Any:
    """(frames, ROIs). Some of suite2p's and pynapple's files have them the other way round."""
    shape = series.data.shape
    return series.data[:].T if len(shape) == 2 and shape[0] == len(series.rois.data) != shape[1] else series.data


def _times(series: Any) -> np.ndarray:
    if series.timestamps is not None:
        return np.asarray(series.timestamps[:])
    return series.starting_time + np.arange(len(_frames(series))) / series.rate


def _mean_signals(series: Any, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, Sequence[str]]:
    """NaN where the window has no frame."""
    times, cells = _times(series), np.asarray(series.rois.table.id[:])[series.rois.data[:]]
    data = _frames(series)
    if len(times) != len(data) or np.prod(data.shape[1:]) != len(cells):
        raise InputError(f"{series.name} has shape {series.data.shape}, and not a row for each frame of its ROIs.")
    means = np.full((len(starts), len(cells)), np.nan)
    for trial, (first, last) in enumerate(zip(times.searchsorted(starts), times.searchsorted(stops), strict=True)):
        if first < last:
            means[trial] = np.mean(data[first:last], axis=0, dtype=float)
    return means * series.conversion + series.offset, [f"roi{number}" for number in cells]
