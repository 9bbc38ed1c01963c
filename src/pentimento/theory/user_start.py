"""Read and check a start that the user gives, as weights or as order parameters."""

import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from pentimento.common import InputError, PathLike
from pentimento.common.errors import check_version
from pentimento.theory.experiment import check_names

FORMAT_VERSION = 1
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
"""Each array's axes, named by the settings of an `Experiment` that give their sizes."""
_COMPLETE_ORDER_PARAMETERS = ({"Q", "R"}, {"Q", "R", "U"}, {"Q", "student_teacher"})
"""The sets of order parameters that can stand in for the student's weights."""


def read_start(source: PathLike | Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """Read the arrays of a start from an `.npz` file or a mapping, and return them with the sizes that they fix."""
    where = "The start" if isinstance(source, Mapping) else str(source)
    content = source if isinstance(source, Mapping) else _load_npz(source)
    check_names(content, where, [*_AXES, "format_version"])
    check_version(where, np.asarray(content.get("format_version", FORMAT_VERSION)).tolist(), FORMAT_VERSION)
    _check_combination(content.keys() - {"format_version"}, where)

    arrays: dict[str, np.ndarray] = {}
    sizes: dict[str, int] = {}
    for name, axes in _AXES.items():
        if name not in content:
            continue
        array = np.asarray(content[name])
        if array.dtype.kind not in "fiu" or not (np.abs(array.astype(float)) < 1e6).all():
            raise InputError(f"{where}: {name!r} must hold finite real numbers, smaller than 1e6.")
        if array.ndim != len(axes):
            raise InputError(f"{where}: {name!r} has shape {array.shape}, and needs ({', '.join(axes)}).")
        for axis, size in zip(axes, array.shape, strict=True):
            if sizes.setdefault(axis, size) != size:
                raise InputError(f"{where}: {name!r} has {axis} = {size}, but another array has {sizes[axis]}.")
        arrays[name] = np.ascontiguousarray(array, float)
    return arrays, sizes


def compute_similarity(teachers: np.ndarray) -> float:
    """Compute the mean cosine between matching units of the first two teachers. A lone teacher is its own second."""
    first = teachers[0]
    second = teachers[min(1, len(teachers) - 1)]
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    cosines = np.sum(first * second, axis=1) / lengths.clip(1e-300)
    return round(float(np.mean(cosines)), 12)


def _load_npz(path: PathLike) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a readable .npz file of numbers: {error}") from error


def _check_combination(names: set[str], where: str) -> None:
    if not names:
        raise InputError(f"{where} is empty. It needs 'teachers', a 'student', 'heads' or order parameters.")
    order_parameters = names & {"Q", "R", "U", "student_teacher"}
    if order_parameters and ("student" in names or order_parameters not in _COMPLETE_ORDER_PARAMETERS):
        raise InputError(
            f"{where}: give either 'student', or 'Q' together with one of: 'R'; 'R' and 'U'; or 'student_teacher'."
        )
