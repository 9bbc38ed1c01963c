"""From frames to trials: bins of a fixed length, or a window after each event."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pentimento.common import InputError, Notice, format_list, notice
from pentimento.common.tables import read_table
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.arrays import tabulate_keys
from pentimento.recordings.reading.numbers import read_finite_numbers

# However long a bin is, labels and frames may differ in number by at most this.
_MAX_SLACK = 2
# A segment whose frames and labels differ by this fraction may have been split in two.
_LARGE_MISMATCH = 0.1
# The names of a segment file's columns.
_START_COLUMN = re.compile("beg|start|first|onset", re.IGNORECASE)
_END_COLUMN = re.compile("end|stop|last|offset", re.IGNORECASE)


class FrameLabels(NamedTuple):
    """The `rows` that describe frames, and for each frame the index of its row, or −1."""

    rows: pd.DataFrame
    row_indices: np.ndarray
    notices: list[Notice]


def compute_slack(bin_size: float | None) -> int:
    """Return by how many frames the labels may outnumber the responses, or fall short of them.

    Wherever frames were dropped, a bin's label must still be that of a frame in the bin.
    """
    return min(int((bin_size or 1) - 1) // 2, _MAX_SLACK)


def read_segments(path: Path, first_frame: int | None) -> np.ndarray:
    """Return (segments, 2): each one's first frame and that after its last, from 0.

    The file counts from `first_frame`. Without that, its first segment must begin at 0 or 1.
    """
    table, _ = read_table(path, [])
    columns = [_find_frame_column(table, _START_COLUMN), _find_frame_column(table, _END_COLUMN)]
    bounds = read_finite_numbers(table[columns])
    bounds = bounds[~np.isnan(bounds).all(1)]
    are_frames = (bounds % 1 == 0).all() and (bounds >= 0).all()
    are_in_order = (np.diff(bounds.ravel()) >= 0).all()
    if not (bounds.size and are_frames and are_in_order):
        raise InputError("The segments' frames must be whole numbers, in order of time.")
    if first_frame is None:
        first_frame = int(bounds.min())
    if first_frame > min(bounds.min(), 1):
        raise InputError(
            f"The first segment begins at frame {bounds.min():g}. Say whether frames count from 0 or from 1, with "
            "--first-frame (first_frame=)."
        )
    return bounds.astype(int) + np.array([0, 1]) - first_frame


def _find_frame_column(table: pd.DataFrame, pattern: re.Pattern[str]) -> str:
    """Find the one column whose name fits `pattern`. One with "frame" in its name goes before, say, one of times."""
    matches = [name for name in table if pattern.search(name)]
    matches = [name for name in matches if "frame" in name.lower()] or matches
    if len(matches) != 1:
        raise InputError(
            "A segment file needs two columns with names such as first_frame and last_frame, but this one has "
            f"{format_list(table)}."
        )
    return matches[0]


def count_labels(values: Any) -> int:
    """Count the trials or frames that a variable has labels for."""
    return sum(_count_frames(values)) if is_nested(values) else max(np.shape(values), default=1)


def is_nested(values: object) -> bool:
    """Tell whether a variable is a list of vectors, one for each day or each segment of a day."""
    if not isinstance(values, list) or not values:
        return False
    return all(isinstance(item, list) or np.ndim(item) for item in values)


def pair_with_labels(
    keys: Mapping[str, Any], label: str, n_frames: int, segments: np.ndarray | None, slack: int, day: str
) -> FrameLabels:
    """Pair frames with `keys`, which have a value for each frame; or a vector for each segment, which may be empty.

    A segment whose labels do not fit its frames is left out, since it is not known where frames were dropped. If it is
    far off, and there are more or fewer segments than vectors, it may have been split. All after it are then left out.
    """
    nested = is_nested(keys[label])
    lengths = _count_frames(keys[label]) if nested else [count_labels(keys[label])]
    if nested:
        keys = {name: _concatenate_segments(name, values, lengths) for name, values in keys.items()}
    rows = tabulate_keys(keys, sum(lengths), day)
    if segments is None:
        segments = np.array([[0, n_frames]])
        lengths = [len(rows)]
    elif not nested and len(rows) == np.diff(segments).sum():
        lengths = np.diff(segments)[:, 0].tolist()

    row_indices = np.full(n_frames, -1)
    unfit = []
    out_of_step = False
    for number, (length, first_row) in enumerate(zip(lengths, np.cumsum([0, *lengths]), strict=False)):
        start, stop = np.minimum(segments[number], n_frames) if number < len(segments) else (0, 0)
        mismatch = abs(length - (stop - start))
        if length and (out_of_step or mismatch > slack):
            out_of_step |= mismatch > _LARGE_MISMATCH * length and len(lengths) != len(segments)
            unfit.append(f"{number + 1} ({stop - start} frames, {length} labels)")
        else:
            n_paired = min(length, stop - start)
            row_indices[start : start + n_paired] = first_row + np.arange(n_paired)
    if (row_indices < 0).all():
        raise InputError(f"The number of labels matches the number of frames in no segment: {', '.join(unfit[:3])}.")
    notices = [notice(Code.UNFIT_SEGMENTS, day=day, segments=", ".join(unfit))] if unfit else []
    return FrameLabels(rows, row_indices, notices)


def bin_frames(responses: np.ndarray, bin_size: int) -> tuple[np.ndarray, pd.Index]:
    """Return the mean of each whole bin, and its first frame."""
    n_bins = len(responses) // bin_size
    if not n_bins:
        raise InputError(f"There are {len(responses)} frames, too few for a bin of {bin_size}.")
    means = responses[: n_bins * bin_size].reshape(n_bins, bin_size, -1).mean(1, dtype=float)
    return means, pd.Index(np.arange(n_bins) * bin_size, name="frame")


def average_windows(responses: np.ndarray, events: np.ndarray, window: Sequence[float]) -> np.ndarray:
    """Average a window after each event's frame. It is NaN without an event, or if it is not all in the recording."""
    if (events % 1 > 0).any() or any(bound % 1 for bound in window):
        raise InputError("Events and --window must be whole numbers of frames. They are in seconds only for NWB files.")
    means = np.full((len(events), responses.shape[1]), np.nan)
    for trial, (start, stop) in enumerate(np.add.outer(events, window)):
        if start >= 0 and stop <= len(responses):
            means[trial] = responses[int(start) : int(stop)].mean(0, dtype=float)
    return means


def _count_frames(segments: Sequence[Any]) -> list[int]:
    """Count the frames in each segment's values, which run along the longest axis."""
    return [max(np.shape(values)) if np.size(values) else 0 for values in segments]


def _concatenate_segments(name: str, segments: Any, lengths: Sequence[int]) -> Any:
    """Join a variable's values over the segments of these `lengths`. A segment may have one value for all frames."""
    if not isinstance(segments, list):
        return segments
    arrays = []
    for values, length in zip(segments, lengths, strict=False):
        if length:
            arrays.append(np.asarray(values) if np.ndim(values) else np.full(length, values))
    nonzero_lengths = [length for length in lengths if length]
    if len(segments) != len(lengths) or _count_frames(arrays) != nonzero_lengths or not arrays:
        raise InputError(f"{name!r} needs values for the same segments and frames as the labels.")
    frames_first = [array.T if len(array) < max(array.shape) else array for array in arrays]
    return np.concatenate(frames_first)
