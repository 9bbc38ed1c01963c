"""Spans of time in an NWB file: when something was recorded, and what a time series says of a trial."""

from typing import Any, NamedTuple

import numpy as np

TOLERANCE = 1e-6
"""Seconds by which two times may differ through rounding."""


class Spans(NamedTuple):
    """Spans of time, in seconds."""

    starts: np.ndarray
    stops: np.ndarray

    def select(self, rows: np.ndarray) -> "Spans":
        """Return some of the spans."""
        return Spans(self.starts[rows], self.stops[rows])

    def within(self, intervals: np.ndarray) -> np.ndarray:
        """Return a mask of the spans that (intervals, 2) cover. Intervals that touch count as one."""
        starts, stops = _merge_intervals(intervals)
        last_begun = starts.searchsorted(self.starts + TOLERANCE, "right") - 1
        return self.stops - TOLERANCE <= np.append(stops, -np.inf)[last_begun]

    def overlapping(self, intervals: np.ndarray) -> np.ndarray:
        """Return a mask of the spans that share some time with any of (intervals, 2)."""
        starts, stops = _merge_intervals(intervals)
        last_begun = starts.searchsorted(self.stops - TOLERANCE) - 1
        return self.starts + TOLERANCE < np.append(stops, -np.inf)[last_begun]

    def clipped_to(self, trials: "Spans") -> "Spans":
        """Return the part of each span that is in its trial, or the whole trial if no part is."""
        starts = np.maximum(self.starts, trials.starts)
        stops = np.minimum(self.stops, trials.stops)
        apart = stops - starts < TOLERANCE
        return Spans(np.where(apart, trials.starts, starts), np.where(apart, trials.stops, stops))


def is_step(series: Any) -> bool:
    """Tell whether each value of a time series holds until the next."""
    return series.continuity == "step"


def sample_series(series: Any, spans: Spans, earliest: np.ndarray) -> np.ndarray:
    """Return a time series' value in the middle of each span. A mean would be wrong for an angle.

    Of a step series, that is the last value before the middle. Of any other it is the nearest sample from `earliest`
    until the span's stop. The value is missing if there is no such sample.
    """
    times = np.asarray(series.get_timestamps())
    middles = (spans.starts + spans.stops) / 2
    if is_step(series):
        samples = times.searchsorted(middles + TOLERANCE, "right") - 1
        missing = (samples < 0) | np.isnan(middles)
    else:
        first = times.searchsorted(earliest - TOLERANCE)
        last = times.searchsorted(np.maximum(spans.stops - TOLERANCE, spans.starts + TOLERANCE)) - 1
        nearest = np.interp(np.nan_to_num(middles), times, np.arange(len(times))).round().astype(int)
        samples = nearest.clip(first, last)
        missing = first > last
    values = np.asarray(series.data[:])[samples]
    if values.dtype.kind not in "biuf":
        return np.where(missing, "", values.astype(str))
    values = values.astype(float) * series.conversion + series.offset
    values[missing] = np.nan
    return values


def _merge_intervals(intervals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and stops of intervals in order of time, with those that touch or overlap joined."""
    intervals = np.reshape(intervals, (-1, 2)).astype(float)
    starts, stops = intervals[np.argsort(intervals[:, 0])].T
    stops = np.maximum.accumulate(stops)
    begins_anew = starts > np.append(-np.inf, stops[:-1]) + TOLERANCE
    return starts[begins_anew], stops[np.roll(begins_anew, -1)]
