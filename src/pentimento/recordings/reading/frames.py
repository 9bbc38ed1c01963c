"""From frames to trials: bins of a fixed length, or a window after each event."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pentimento.common import InputError, Notice, listed, notice
from pentimento.common.tables import read_table
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.arrays import key_columns
from pentimento.recordings.reading.numbers import finite_numbers

_MOST_SLACK = 2
_FAR_OFF = 0.1  # As a share of a segment's labels.
_ENDS = (re.compile("beg|start|first|onset", re.IGNORECASE), re.compile("end|stop|last|offset", re.IGNORECASE))


class Labelled(NamedTuple):
    """The `rows` that describe frames, and for each frame its place among them, or −1."""

    rows: pd.DataFrame
    places: np.ndarray
    notices: list[Notice]


def slack_for(bin_size: float | None) -> int:
    """Return by how many frames the labels may outnumber the responses, or fall short of them.

    Wherever frames were dropped, a bin's label must still be that of a frame in the bin.
    """
    return min(int((bin_size or 1) - 1) // 2, _MOST_SLACK)


def read_segments(path: Path, first_frame: int | None) -> np.ndarray:
    """Return (segments, 2): each one's first frame and that after its last, from 0.

    The file counts from `first_frame`. Without that, its first segment must begin at 0 or 1.
    """
    table, _ = read_table(path, [])
    columns = [[name for name in table if each.search(name)] for each in _ENDS]
    columns = [[name for name in names if "frame" in name.lower()] or names for names in columns]
    if any(len(names) != 1 for names in columns):
        raise InputError(f"It needs one column such as first_frame, and one last_frame, and has {listed(table)}.")
    ends = finite_numbers(table[[names[0] for names in columns]])
    ends = ends[~np.isnan(ends).all(1)]
    if not ends.size or not ((ends % 1 == 0).all() and (ends >= 0).all() and (np.diff(ends.ravel()) >= 0).all()):
        raise InputError("Its frames must be whole numbers, in order of time.")
    if first_frame is None:
        first_frame = int(ends.min())
    if first_frame > min(ends.min(), 1):
        raise InputError(
            f"Its first segment begins at frame {ends.min():g}. Say whether it counts from 0 or from 1, with "
            "--first-frame (first_frame=)."
        )
    return ends.astype(int) + np.array([0, 1]) - first_frame


def count_labelled(values: Any) -> int:
    """The trials or frames that a variable has labels for."""
    return sum(_lengths(values)) if in_parts(values) else max(np.shape(values), default=1)


def in_parts(values: object) -> bool:
    """Whether it is a list of vectors, one for each day or each segment of a day."""
    return isinstance(values, list) and bool(values) and all(isinstance(e, list) or np.ndim(e) for e in values)


def labelled(
    keys: Mapping[str, Any], label: str, n_frames: int, segments: np.ndarray | None, slack: int, day: str
) -> Labelled:
    """Pair frames with `keys`, which have a value for each frame; or a vector for each segment, which may be empty.

    A segment whose labels do not fit its frames is left out, since it is not known where frames were dropped. If it is
    far off, and there are more or fewer segments than vectors, it may have been split. All after it are then left out.
    """
    parted = in_parts(keys[label])
    lengths = _lengths(keys[label]) if parted else [count_labelled(keys[label])]
    if parted:
        keys = {name: _joined(name, values, lengths) for name, values in keys.items()}
    rows = key_columns(keys, sum(lengths), day)
    if segments is None:
        segments = np.array([[0, n_frames]])
        lengths = [len(rows)]
    elif not parted and len(rows) == np.diff(segments).sum():
        lengths = np.diff(segments)[:, 0].tolist()

    places = np.full(n_frames, -1)
    unfit = []
    out_of_step = False
    for number, (length, first_row) in enumerate(zip(lengths, np.cumsum([0, *lengths]), strict=False)):
        start, stop = np.minimum(segments[number], n_frames) if number < len(segments) else (0, 0)
        mismatch = abs(length - (stop - start))
        if length and (out_of_step or mismatch > slack):
            out_of_step |= mismatch > _FAR_OFF * length and len(lengths) != len(segments)
            unfit.append(f"{number + 1} ({stop - start} frames, {length} labels)")
        else:
            n_paired = min(length, stop - start)
            places[start : start + n_paired] = first_row + np.arange(n_paired)
    if (places < 0).all():
        raise InputError(f"The labels fit no segment: {', '.join(unfit[:3])}.")
    notices = [notice(Code.UNFIT_SEGMENTS, day=day, segments=", ".join(unfit))] if unfit else []
    return Labelled(rows, places, notices)


def binned(responses: np.ndarray, size: int) -> tuple[np.ndarray, pd.Index]:
    """The mean of each whole bin, and its first frame."""
    if not (count := len(responses) // size):
        raise InputError(f"There are {len(responses)} frames, too few for a bin of {size}.")
    means = responses[: count * size].reshape(count, size, -1).mean(1, dtype=float)
    return means, pd.Index(np.arange(count) * size, name="frame")


def windowed(responses: np.ndarray, events: np.ndarray, window: Sequence[float]) -> np.ndarray:
    """The mean after each event's frame. NaN if there is no event, or the window is not all in the recording."""
    if (events % 1 > 0).any() or any(each % 1 for each in window):
        raise InputError("Outside NWB, events and --window are whole numbers of frames, and not seconds.")
    means = np.full((len(events), responses.shape[1]), np.nan)
    for trial, (start, stop) in enumerate(np.add.outer(events, window)):
        if start >= 0 and stop <= len(responses):
            means[trial] = responses[int(start) : int(stop)].mean(0, dtype=float)
    return means


def _lengths(parts: Sequence[Any]) -> list[int]:
    return [max(np.shape(each)) if np.size(each) else 0 for each in parts]


def _joined(name: str, parts: Any, lengths: Sequence[int]) -> Any:
    """A segment may have one value for all its frames."""
    if not isinstance(parts, list):
        return parts
    filled = [np.full(n, e) if not np.ndim(e) else np.asarray(e) for e, n in zip(parts, lengths, strict=False) if n]
    if len(parts) != len(lengths) or _lengths(filled) != [*filter(None, lengths)] or not filled:
        raise InputError(f"{name!r} needs values for the same segments and frames as the labels.")
    return np.concatenate([each.T if len(each) < max(each.shape) else each for each in filled])
