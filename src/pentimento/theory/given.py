"""A start that the user gives, as weights or as order parameters."""

import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from pentimento.common import InputError, PathLike
from pentimento.common.errors import check_version
from pentimento.theory.experiment import check_names

_AXES = {
    "student": ("student", "dim"),
    "heads": ("tasks", "student"),
    "teachers": ("tasks", "teacher", "dim"),
    "teacher_heads": ("tasks", "teacher"),
    "Q": ("student", "student"),
    "R": ("student", "teacher"),
    "U": ("student", "teacher"),
    "student_teacher": ("tasks", "student", "teacher"),
}


def read_start(source: PathLike | Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """The arrays of a start given as an `.npz` file or a mapping, and the sizes that they fix."""
    where = "The start" if isinstance(source, Mapping) else str(source)
    if not isinstance(source, Mapping):
        try:
            with open(source, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                source = dict(archive)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise InputError(f"{where} is not a readable .npz file of numbers: {error}") from error
    check_names(source, where, [*_AXES, "format_version"])
    check_version(where, np.asarray(source.get("format_version", 1)).tolist(), 1)
    _check_together(source.keys() - {"format_version"}, where)
    arrays: dict[str, np.ndarray] = {}
    sizes: dict[str, int] = {}
    for name, axes in _AXES.items():
        if name not in source:
            continue
        array = np.asarray(source[name])
        if array.dtype.kind not in "fiu" or not (np.abs(array.astype(float)) < 1e6).all():
            raise InputError(f"{where}: {name!r} must hold finite real numbers, smaller than 1e6.")
        if array.ndim != len(axes):
            raise InputError(f"{where}: {name!r} has shape {array.shape}, and needs ({', '.join(axes)}).")
        for axis, size in zip(axes, array.shape, strict=True):
            if sizes.setdefault(axis, size) != size:
                raise InputError(f"{where}: {name!r} has {axis} = {size}, but another array has {sizes[axis]}.")
        arrays[name] = np.ascontiguousarray(array, float)
    return arrays, sizes


def _check_together(names: set[str], where: str) -> None:
    overlaps = names & {"Q", "R", "U", "student_teacher"}
    if not names:
        raise InputError(f"{where} is empty. It needs 'teachers', a 'student', 'heads' or order parameters.")
    if overlaps and ("student" in names or overlaps not in ({"Q", "R"}, {"Q", "R", "U"}, {"Q", "student_teacher"})):
        raise InputError(f"{where}: give a 'student'; or 'Q' with 'R', with 'R' and 'U', or with 'student_teacher'.")


def similarity_of(teachers: np.ndarray) -> float:
    """The mean cosine between matching units of the first two teachers."""
    first, second = teachers[0], teachers[min(1, len(teachers) - 1)]
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return round(float(np.mean(np.sum(first * second, axis=1) / lengths.clip(1e-300))), 12)
