"""NWB files: each unit's spikes, or each ROI's mean signal, in a window of every trial or in bins of time."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pentimento.common import InputError, format_list, require
from pentimento.common.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.arrays import Session
from pentimento.recordings.reading.conditions import evaluate_conditions, list_condition_names
from pentimento.recordings.reading.metadata import SourceMetadata
from pentimento.recordings.reading.nwb_times import TOLERANCE, Spans, is_step, sample_series

# More bins than this come from a size in the wrong unit, and would exhaust the memory.
_MAX_BINS = 10**7


def read_nwb(path: Path, layout: Layout) -> tuple[Session, SourceMetadata]:
    """Read a session, named by when it began. The layout's columns are a table of intervals', or are time series."""
    require("pynwb", "nwb")
    from pynwb import NWBHDF5IO

    if (layout.window is None) == (layout.bin_size is None):
        raise InputError(
            "NWB files need --window START STOP (window=), the seconds after each trial's start in which to measure "
            "the response, or else --bin-size SECONDS (bin_size=)."
        )
    try:
        with warnings.catch_warnings(action="ignore"):  # About the versions of cached schemas.
            io = NWBHDF5IO(path, "r")
            content = io.read()
    except Exception as error:  # HDF5 and HDMF raise many kinds on a damaged file.
        raise InputError(f"This is not a readable NWB file: {error}") from error
    with io:
        source = _find_responses(content, layout.response_column)
        series = _find_time_series(content)
        table_name, table = _find_intervals(content, layout, series)
        windows, keys = _read_trials(table, series, source, layout)
        session = _read_session(content, source, windows, keys, layout)
        subject = str(getattr(content.subject, "subject_id", None) or "")
        return session, SourceMetadata(subject=subject, intervals=table_name)


def _read_trials(
    table: Any, series: dict[str, Any], source: Any, layout: Layout
) -> tuple[Spans, dict[str, np.ndarray]]:
    """Return the windows of the trials or bins that meet the conditions, and their values of the layout's keys."""
    rows, windows = _make_windows(table, source, layout)

    def read_values(name: str) -> np.ndarray:
        if name not in series or _has_column(table, name):
            return _read_column(table, name)[rows]
        is_stimulus = name in layout.labels and layout.objective.exclusive
        if layout.window is None or not (is_stimulus or is_step(series[name])):
            return sample_series(series[name], windows, windows.starts)
        # A window may outlast its trial, as for slow calcium signals, and the next stimulus is not its own.
        clipped = windows.clipped_to(_read_spans(table))
        event_times = windows.starts - layout.window[0]
        return sample_series(series[name], clipped, np.minimum(clipped.starts, event_times))

    keys = {}
    for name in layout.keys:
        if layout.labels or name in series or _has_column(table, name):  # New trials may lack them.
            keys[name] = read_values(name)
    kept = evaluate_conditions(layout.where, read_values, len(rows), layout.merge_spellings)
    if layout.bin_size:
        for label in layout.labels:
            kept &= pd.DataFrame(keys[label]).notna().all(axis=1).to_numpy()
    return windows.select(kept), {name: values[kept] for name, values in keys.items()}


def _read_session(content: Any, source: Any, windows: Spans, keys: dict[str, np.ndarray], layout: Layout) -> Session:
    """Compute each cell's response in each window, and mark the cells to use."""
    if source is content.units:
        responses, cells = _count_spikes(source, windows)
        cell_table = source
        cell_rows = slice(None)
    else:
        responses, cells = _average_signals(source, windows)
        cell_table = source.rois.table
        cell_rows = source.rois.data[:]
    if content.invalid_times is not None:
        invalid = np.column_stack(_read_spans(content.invalid_times))
        responses[windows.overlapping(invalid)] = np.nan

    def read_cell_column(name: str) -> np.ndarray:
        return _read_column(cell_table, name)[cell_rows]

    used = evaluate_conditions(layout.cells_where, read_cell_column, len(cells), layout.merge_spellings)
    iscell = None
    if _has_column(cell_table, "iscell"):
        iscell = read_cell_column("iscell").reshape(len(cells), -1)[:, 0] > 0  # A second column is a probability.
        used = used & iscell
    return Session(
        name=f"{content.session_start_time:%Y-%m-%d %H:%M:%S}",
        responses=responses,
        keys=keys,
        cells=cells,
        used=used,
        iscell=iscell,
        rows=pd.Index(windows.starts, name="time") if layout.bin_size else None,
    )


def _find_intervals(content: Any, layout: Layout, series: dict[str, Any]) -> tuple[str | None, Any]:
    """Find the table that was named; or the trials, or the only one, that has the columns. Bins may need none."""
    from pynwb.epoch import TimeIntervals

    tables = _name_objects(content, TimeIntervals)
    tables = {name: table for name, table in tables.items() if len(table) and table.name != "invalid_times"}
    if layout.intervals is not None:
        if layout.intervals in tables:
            return layout.intervals, tables[layout.intervals]
        matches = [name for name in tables if name.startswith(layout.intervals)]
        if len(matches) != 1:
            raise InputError(
                f"The file has no table of intervals {layout.intervals!r}. Its tables are: "
                f"{format_list(tables, 20) or 'none'}."
            )
        return matches[0], tables[matches[0]]

    wanted = list(layout.keys) if layout.labels else []
    wanted += list_condition_names(layout.where)
    if layout.event_column:
        wanted.append(layout.event_column)
    needed = [column for column in wanted if column not in series]
    is_in_a_table = any(_has_column(table, column) for table in tables.values() for column in wanted)
    if layout.bin_size and not needed and not is_in_a_table:
        return None, None

    candidates = [name for name, table in tables.items() if all(_has_column(table, column) for column in needed)]
    if "trials" in candidates:
        return "trials", tables["trials"]
    if len(candidates) == 1:
        return candidates[0], tables[candidates[0]]
    if candidates:
        raise InputError(
            f"Choose the table of intervals with --intervals (intervals=), from {format_list(candidates, 20)}."
        )
    available = [f"{name} has {format_list(table.colnames, 20)}" for name, table in tables.items()]
    if series:
        available.append(f"the time series are {format_list(series, 20)}")
    raise InputError(
        f"The file has no table of intervals with {format_list(needed) or 'a row'}. {'; '.join(available)}".strip()
    )


def _make_windows(table: Any, source: Any, layout: Layout) -> tuple[np.ndarray, Spans]:
    """Return each window's row in the `table`, and its span. Without a table, bins span the responses."""
    if layout.window:
        events = _read_column(table, layout.event_column or "start_time")
        if events.dtype.kind not in "fiu" or events.ndim != 1:
            raise InputError(f"Column {layout.event_column!r} of {table.name} must hold times in seconds.")
        events = events.astype(float)
        return np.arange(len(events)), Spans(events + layout.window[0], events + layout.window[1])

    bin_size = layout.bin_size or 1
    if table is None:
        times = source.spike_times.data[:] if hasattr(source, "spike_times") else _read_timestamps(source)
        first_bin_start = np.min(times) // bin_size * bin_size
        starts, stops = np.array([[first_bin_start], [np.max(times)]])
    else:
        starts, stops = _read_spans(table)
    bins_per_row = np.nan_to_num((stops - starts + TOLERANCE) / bin_size).clip(0).astype(int)
    n_bins = bins_per_row.sum()
    if not 0 < n_bins <= _MAX_BINS:
        raise InputError(
            f"A bin size of {bin_size:g} seconds would give {n_bins:,} bins. Between 1 and {_MAX_BINS:,} are supported."
        )
    rows = np.repeat(np.arange(len(bins_per_row)), bins_per_row)
    first_bin_of_row = bins_per_row.cumsum() - bins_per_row
    index_in_row = np.arange(n_bins) - first_bin_of_row[rows]
    return rows, Spans(starts[rows] + bin_size * index_in_row, starts[rows] + bin_size * (index_in_row + 1))


def _has_column(table: Any, name: str) -> bool:
    return table is not None and name.casefold() in {column.casefold() for column in table.colnames}


def _read_spans(table: Any) -> Spans:
    return Spans(_read_column(table, "start_time"), _read_column(table, "stop_time"))


def _read_column(table: Any, name: str) -> np.ndarray:
    """Read one value for each row of a table. A row's several tags are joined into one text."""
    values = table[find_column(name, table.colnames)][:]
    if isinstance(values, list) and all(isinstance(tag, str) for tags in values for tag in tags):
        values = np.array([" ".join(tags) for tags in values])
    if not isinstance(values, np.ndarray):
        raise InputError(f"Column {name!r} of {table.name} must have one value for each row.")
    return np.char.decode(values) if values.dtype.kind == "S" else values


def _name_objects(content: Any, kind: type, min_parts: int = 1) -> dict[str, Any]:
    """Return the file's objects of one kind, each by the shortest end of its path that no other has."""
    objects = {_get_path(item): item for item in content.objects.values() if isinstance(item, kind)}
    named = {}
    for path, item in objects.items():
        n_parts = min_parts
        while n_parts < len(path) and any(other[-n_parts:] == path[-n_parts:] for other in objects.keys() - {path}):
            n_parts += 1
        named["/".join(path[-n_parts:])] = item
    return dict(sorted(named.items()))


def _get_path(item: Any) -> tuple[str, ...]:
    """Return the names of an object's containers, and its own. The file's groups are not containers, but count too."""
    parent = item.parent
    if parent.parent is not None:
        return (*_get_path(parent), item.name)
    groups = [name for name, group in parent.fields.items() if isinstance(group, dict) and group.get(item.name) is item]
    return (*groups, item.name)


def _find_time_series(content: Any) -> dict[str, Any]:
    from pynwb import TimeSeries

    return _name_objects(content, TimeSeries)


def _find_responses(content: Any, wanted: str | None) -> Any:
    """Find the units or the series of ROIs that `wanted` names by any part of its path, or else the only one."""
    from pynwb.ophys import RoiResponseSeries

    sources = _name_objects(content, RoiResponseSeries, min_parts=2)
    if content.units is not None and "spike_times" in content.units.colnames:
        sources["units"] = content.units
    if not sources:
        raise InputError("The file has neither units with spike times nor a RoiResponseSeries.")
    matches = [source for name, source in sources.items() if wanted is None or f"/{wanted}/" in f"/{name}/"]
    if len(matches) != 1:
        raise InputError(f"Choose the responses with --response-column, from {format_list(sorted(sources))}.")
    return matches[0]


def _count_spikes(units: Any, windows: Spans) -> tuple[np.ndarray, Sequence[str]]:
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


def _read_frames(series: Any) -> Any:
    """Return the data as (frames, ROIs). Some of suite2p's and pynapple's files have them the other way round."""
    shape = series.data.shape
    return series.data[:].T if len(shape) == 2 and shape[0] == len(series.rois.data) != shape[1] else series.data


def _read_timestamps(series: Any) -> np.ndarray:
    if series.timestamps is not None:
        return np.asarray(series.timestamps[:])
    return series.starting_time + np.arange(len(_read_frames(series))) / series.rate


def _average_signals(series: Any, windows: Spans) -> tuple[np.ndarray, Sequence[str]]:
    """Average each ROI's signal in each window. The mean is NaN if the window has no frame, or outlasts the series."""
    times = _read_timestamps(series)
    data = _read_frames(series)
    cells = np.asarray(series.rois.table.id[:])[series.rois.data[:]]
    if len(times) != len(data) or np.prod(data.shape[1:]) != len(cells):
        raise InputError(
            f"{series.name} has shape {series.data.shape}, but needs a row for each frame and a column for each ROI."
        )
    period = np.median(np.diff(times)) if len(times) > 1 else 0
    recorded = windows.within(np.array([times[0] - period, times[-1] + period]))
    firsts = times.searchsorted(windows.starts - TOLERANCE)
    lasts = times.searchsorted(windows.stops - TOLERANCE)
    means = np.full((len(firsts), len(cells)), np.nan)
    for trial in np.flatnonzero(recorded & (firsts < lasts)):
        means[trial] = np.mean(data[firsts[trial] : lasts[trial]], axis=0, dtype=float)
    return means * series.conversion + series.offset, [f"roi{number}" for number in cells]
