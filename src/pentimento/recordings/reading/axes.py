"""Which axis of a matrix has the cells. Each function returns None where the shape does not prove it."""

from collections.abc import Collection, Iterable

import numpy as np

from pentimento.common import InputError

ADVICE = "Give --cell-axis (cell_axis=): 0 if each row is a cell, or 1 if each column is."


def infer_axis_from_labels(shape: tuple[int, ...], n_labels: int, what: str, slack: int = 0) -> int | None:
    """Return the axis opposite the only one that is as long as the labels, give or take `slack`."""
    fits_labels = [abs(size - n_labels) <= slack for size in shape]
    if not any(fits_labels):
        raise InputError(f"{what} has shape {shape}, but there are {n_labels} labels.")
    return _only([not fits for fits in fits_labels])


def infer_axis_from_frames(shape: tuple[int, ...], frames: np.ndarray, what: str) -> int | None:
    """Return the only axis that is too short for most of these `frames`. A recording may end before the last ones."""
    frames = frames[~np.isnan(frames)]
    if not frames.size:
        return None
    too_short = [size < np.median(frames) for size in shape]
    if all(too_short):
        raise InputError(f"{what} has shape {shape}, but most trials lie beyond its end, up to frame {frames.max():g}.")
    return _only(too_short)


def infer_axis_from_cell_counts(shape: tuple[int, ...], n_cells: Collection[int]) -> int | None:
    """Return the only axis whose length is the known number of cells."""
    return _only([{size} == set(n_cells) for size in shape])


def find_common_axis(axes: Iterable[int | None]) -> int | None:
    """Return the axis of all those matrices that prove theirs, if they agree."""
    proven = set(axes) - {None}
    return proven.pop() if len(proven) == 1 else None


def _only(candidates: list[bool]) -> int | None:
    return candidates.index(True) if sum(candidates) == 1 else None
