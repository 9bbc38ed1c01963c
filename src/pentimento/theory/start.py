"""Where a run starts: teachers and a student, drawn from the seed or given outright.

Everything is drawn as coordinates in a small orthonormal frame, at a cost that does not depend on D. The
`weights` engine then places that frame at random among D dimensions, so all engines start with the same
overlaps.
"""

import zipfile
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from pentimento.core.errors import InputError
from pentimento.core.files import PathLike
from pentimento.core.results import check_version
from pentimento.theory.experiment import Experiment, check_names

_AXES = {
    "student": ("student", "dim"),
    "heads": ("tasks", "student"),
    "teachers": ("tasks", "teacher", "dim"),
    "teacher_heads": ("tasks", "teacher"),
}


class Draw(IntEnum):
    """Each use of a seed has its own generator, so that no setting shifts another's random numbers."""

    TEACHERS, TEACHER_HEADS, STUDENT, HEADS, FRAME, EXAMPLES, FISHER, TEST = range(8)

    def generator(self, seed: int, phase: int = 0) -> np.random.Generator:
        """The generator for this use of `seed`."""
        return np.random.default_rng([self.value, phase, seed])


class Start(NamedTuple):
    """Weights over √D, as d components or coordinates. There are F = tasks × M teacher units."""

    frame: np.ndarray  # (F, d)
    teachers: np.ndarray  # (tasks, M, d)
    teacher_heads: np.ndarray  # (tasks, M)
    student: np.ndarray  # (K, d)
    heads: np.ndarray  # (tasks, K), or (1, K) if shared


def make_start(experiment: Experiment, seed: int, given: Mapping[str, np.ndarray], full: bool) -> Start:
    """The start of a run, with all D components if `full`. What is not `given` is drawn from the seed."""
    count, dim = experiment.tasks * experiment.teacher, experiment.dim
    size = count + experiment.student
    if "teachers" in given:
        rows = given["teachers"].reshape(count, dim) / np.sqrt(dim)
        teachers, frame = (rows, orthonormalise(rows)[1]) if full else (orthonormalise(rows)[0], np.eye(count))
    else:
        teachers, frame = _draw_teachers(experiment, seed), np.eye(count)
        if full:
            frame = orthonormalise(Draw.FRAME.generator(seed).standard_normal((count, dim)))[1]
            teachers = teachers @ frame
    if not full:
        teachers, frame = widen(teachers, size), widen(frame, size)

    if "student" in given:
        student = given["student"] / np.sqrt(dim)
        student = student if full else orthonormalise(np.vstack([rows, student]))[0][count:]
    else:
        student = draw_student(experiment, seed, 0, frame, full)
    heads = given["heads"] if "heads" in given else draw_heads(experiment, seed, 0)
    if experiment.heads == "shared" and (heads != heads[0]).any():
        raise InputError("The heads are to be shared, but the start gives each task a different one.")
    teacher_heads = given["teacher_heads"] if "teacher_heads" in given else _draw_teacher_heads(experiment, seed)
    teachers = teachers.reshape(experiment.tasks, experiment.teacher, -1)
    return Start(frame, teachers, teacher_heads, student, heads[:1] if experiment.heads == "shared" else heads)


def draw_student(experiment: Experiment, seed: int, phase: int, held: np.ndarray, full: bool) -> np.ndarray:
    """Gaussian weights (K, d), beside the rows `held` (teachers' frame, anchors) that already exist."""
    units, dim = experiment.student, experiment.dim
    student = _gaussian_rows(Draw.STUDENT.generator(seed, phase), units, len(held), dim)
    if full:
        others = Draw.FRAME.generator(seed, phase + 1).standard_normal((units, dim))
        student = student @ orthonormalise(np.vstack([held, others]))[1]
    student[experiment.teacher :] *= experiment.spare_scale if phase == 0 else 1
    return np.sqrt(experiment.init_variance) * student


def draw_heads(experiment: Experiment, seed: int, phase: int) -> np.ndarray:
    """The student's heads before training."""
    shape = 1 if experiment.heads == "shared" else experiment.tasks, experiment.student
    variance = experiment.init_variance if experiment.head_variance is None else experiment.head_variance
    if experiment.heads == "fixed":
        return np.ones(shape)
    heads = np.sqrt(variance) * Draw.HEADS.generator(seed, phase).standard_normal(shape)
    heads[0, experiment.teacher :] *= experiment.spare_scale if phase == 0 else 1
    return heads


def orthonormalise(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Gram-Schmidt: lower-triangular coordinates and an orthonormal basis whose product is `rows`."""
    basis, coordinates = np.linalg.qr(rows.T)
    signs = np.where(np.diag(coordinates) < 0, -1.0, 1.0)
    return coordinates.T * signs, np.ascontiguousarray((basis * signs).T)


def widen(coordinates: np.ndarray, size: int) -> np.ndarray:
    """The same vectors in a frame with `size` directions."""
    return np.concatenate([coordinates, np.zeros((*coordinates.shape[:-1], size - coordinates.shape[-1]))], -1)


def _gaussian_rows(rng: np.random.Generator, rows: int, held: int, dim: int) -> np.ndarray:
    """Rows of N(0, I/D) in a frame of `held` directions and one more for each row (Bartlett's factor)."""
    coordinates = np.tril(rng.standard_normal((rows, held + rows)), held - 1)
    np.fill_diagonal(coordinates[:, held:], np.sqrt(rng.chisquare(dim - held - np.arange(rows))))
    return coordinates / np.sqrt(dim)


def _draw_teachers(experiment: Experiment, seed: int) -> np.ndarray:
    count, shared, similarity = (
        experiment.tasks * experiment.teacher,
        experiment.shared_units,
        experiment.similarity,
    )
    new = np.eye(count)
    if experiment.relation == "interpolation":
        new = _gaussian_rows(Draw.TEACHERS.generator(seed), count, 0, experiment.dim)
    teachers = new.reshape(experiment.tasks, experiment.teacher, count)
    for task in range(1, experiment.tasks):
        teachers[task] = similarity * teachers[task - 1] + np.sqrt(1 - similarity**2) * teachers[task]
        teachers[task, :shared] = teachers[task - 1, :shared]
    return teachers.reshape(count, count)


def _draw_teacher_heads(experiment: Experiment, seed: int) -> np.ndarray:
    rng, cosine = Draw.TEACHER_HEADS.generator(seed), experiment.readout_similarity
    normal = rng.standard_normal(experiment.teacher)
    heads = [{"ones": np.ones_like(normal), "signs": np.sign(normal), "normal": normal}[experiment.teacher_head]]
    for _ in range(1, experiment.tasks):
        across = orthonormalise(np.vstack([heads[-1], rng.standard_normal(experiment.teacher)]))[1][-1]
        heads.append(cosine * heads[-1] + np.sqrt(1 - cosine**2) * np.linalg.norm(heads[-1]) * across)
    return np.array(heads)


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
    if "teachers" not in source:
        raise InputError(f"{where} needs 'teachers', of shape (tasks, teacher, dim).")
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


def similarity_of(teachers: np.ndarray) -> float:
    """The mean cosine between matching units of the first two teachers."""
    first, second = teachers[0], teachers[min(1, len(teachers) - 1)]
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return round(float(np.mean(np.sum(first * second, axis=1) / lengths.clip(1e-300))), 12)
