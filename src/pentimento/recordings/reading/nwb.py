"""NWB files: each unit's spikes, or each ROI's mean signal, in a window of every trial."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pentimento.core import InputError, listed, require
from pentimento.core.tables import find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.arrays import Session

if TYPE_CHECKING:
    from pynwb import NWBFile
    from pynwb.misc import Units
    from pynwb.ophys import RoiResponseSeries


def read_nwb(path: Path, layout: Layout) -> tuple[Session, str]:
    """The session, named by when it began; and its subject. The layout's columns are those of the trials table."""
    require("pynwb", "nwb")
    from pynwb import NWBHDF5IO

    if layout.window is None:
        raise InputError("NWB needs --window START STOP (window=): the seconds, from a trial's start, to count in.")
    try:
        with warnings.catch_warnings(action="ignore"):  # About the versions of cached schemas.
            io = NWBHDF5IO(path, "r")
            content = io.read()
    except Exception as error:  # HDF5 and HDMF raise many kinds on a damaged file.
        raise InputError(f"This is not a readable NWB file: {error}") from error
    with io:
        if content.trials is None or not len(content.trials):
            raise InputError("It has no trials table.")

        def column(name: str) -> np.ndarray:
            values = content.trials[find_column(name, content.trials.colnames)][:]
            if not isinstance(values, np.ndarray):
                raise InputError(f"Column {name!r} of the trials table must have one value for each trial.")
            return np.char.decode(values) if values.dtype.kind == "S" else values

        events = column(layout.event_column or "start_time")
        if events.dtype.kind not in "fiu" or events.ndim != 1:
            raise InputError(f"Column {layout.event_column!r} of the trials table must hold times in seconds.")
        source = _source(content, layout.response_column)
        measure = _spike_counts if source is content.units else _mean_signals
        responses, cells = measure(source, events + layout.window[0], events + layout.window[1])
        began = f"{content.session_start_time:%Y-%m-%d %H:%M:%S}"
        session = Session(began, responses, {name: column(name) for name in layout.keys}, cells)
        return session, str(getattr(content.subject, "subject_id", None) or "")


def _source(content: "NWBFile", wanted: str | None) -> "Units | RoiResponseSeries":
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


def _spike_counts(units: "Units", starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """NaN where a unit was not being observed."""
    counts = np.empty((len(starts), len(units)))
    for at in range(len(units)):
        spikes = np.sort(units["spike_times"][at])
        seen = np.reshape(units["obs_intervals"][at], (-1, 2)) if "obs_intervals" in units else [[-np.inf, np.inf]]
        begin, end = np.transpose(seen)
        observed = ((begin <= starts[:, None]) & (stops[:, None] <= end)).any(1)
        counts[:, at] = np.where(observed, spikes.searchsorted(stops) - spikes.searchsorted(starts), np.nan)
    return counts, [f"unit{number}" for number in units.id[:]]


def _mean_signals(series: "RoiResponseSeries", starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """NaN where the window has no frame."""
    times, cells = np.asarray(series.get_timestamps()), np.asarray(series.rois.table.id[:])[series.rois.data[:]]
    if len(times) != series.data.shape[0] or np.prod(series.data.shape[1:]) != len(cells):
        raise InputError(f"{series.name} has shape {series.data.shape}, and not a row for each frame of its ROIs.")
    means = np.full((len(starts), len(cells)), np.nan)
    for trial, (first, last) in enumerate(zip(times.searchsorted(starts), times.searchsorted(stops), strict=True)):
        if first < last:
            means[trial] = np.mean(series.data[first:last], axis=0, dtype=float)
    return means * series.conversion + series.offset, [f"roi{number}" for number in cells]
