"""Where a run starts: teachers and a student, drawn from the seed or given outright.

Everything is drawn as coordinates in a small orthonormal frame, at a cost that does not depend on D. The
`weights` engine then places that frame at random among D dimensions, so all engines start with the same
overlaps.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from pentimento.common import InputError
from pentimento.theory.experiment import Experiment

_OVERLAP_TOLERANCE = 1e-7
"""How far order parameters that a user gives may be from those of a real student."""


class RandomStream(IntEnum):
    """A use of a seed. Each has its own generator, so that no setting shifts another's random numbers."""

    TEACHERS = 0
    TEACHER_HEADS = 1
    STUDENT = 2
    HEADS = 3
    FRAME = 4
    EXAMPLES = 5
    FISHER = 6
    TEST = 7

    def make_generator(self, seed: int, phase: int = 0, part: int = 0) -> np.random.Generator:
        """Make the generator for this use of `seed`, in one phase and one part of the inputs."""
        spawn_key = [part] if part else []
        return np.random.default_rng(np.random.SeedSequence([self.value, phase, seed], spawn_key=spawn_key))


class InitialWeights(NamedTuple):
    """Weights over √D, as d components or coordinates. There are F = tasks × M teacher units."""

    frame: np.ndarray  # (G·F, d)
    teachers: np.ndarray  # (tasks, M, d)
    teacher_heads: np.ndarray  # (tasks, M)
    student: np.ndarray  # (K, d)
    heads: np.ndarray  # (tasks, K), or (1, K) if shared


def initialise(
    experiment: Experiment, seed: int, start_arrays: Mapping[str, np.ndarray], full_weights: bool
) -> InitialWeights:
    """Make the start of a run, with all D components if `full_weights`. What `start_arrays` lacks is drawn.

    Each part of the inputs is drawn like the whole, so the teachers are as similar in one as in another.
    """
    n_parts = experiment.n_parts
    parts = [_initialise_part(experiment, seed, start_arrays, full_weights, part) for part in range(n_parts)]
    frames, teachers, students = zip(*parts, strict=True)

    heads = start_arrays["heads"] if "heads" in start_arrays else draw_heads(experiment, seed, 0)
    if experiment.heads == "shared":
        if (heads != heads[0]).any():
            raise InputError("heads is 'shared', but the start gives each task a different head.")
        heads = heads[:1]
    if "teacher_heads" in start_arrays:
        teacher_heads = start_arrays["teacher_heads"]
    else:
        teacher_heads = _draw_teacher_heads(experiment, seed)

    return InitialWeights(
        frame=frames[0] if n_parts == 1 else block_diag(*frames),
        teachers=np.concatenate(teachers, -1) / np.sqrt(n_parts),
        teacher_heads=teacher_heads[_get_task_order(experiment)],
        student=np.hstack(students) / np.sqrt(n_parts),
        heads=heads,
    )


def draw_student(
    experiment: Experiment, seed: int, phase: int, existing_rows: np.ndarray, full_weights: bool, part: int = 0
) -> np.ndarray:
    """Draw Gaussian weights (K, d) in one part, beside the `existing_rows` of the teachers' frame and the anchors."""
    part_dim = experiment.dim // experiment.n_parts
    rng = RandomStream.STUDENT.make_generator(seed, phase, part)
    student = _draw_gaussian_rows(rng, experiment.student, len(existing_rows), part_dim)
    if full_weights:
        student = _embed(student, existing_rows, RandomStream.FRAME.make_generator(seed, phase + 1, part))
    if phase == 0:
        student[experiment.teacher :] *= experiment.spare_scale
    return np.sqrt(experiment.init_variance) * student


def draw_heads(experiment: Experiment, seed: int, phase: int) -> np.ndarray:
    """Draw the student's heads before training."""
    n_heads = 1 if experiment.heads == "shared" else experiment.tasks
    shape = (n_heads, experiment.student)
    if experiment.heads == "fixed":
        return np.ones(shape)
    variance = experiment.init_variance if experiment.head_variance is None else experiment.head_variance
    heads = np.sqrt(variance) * RandomStream.HEADS.make_generator(seed, phase).standard_normal(shape)
    if phase == 0:
        heads[0, experiment.teacher :] *= experiment.spare_scale
    return heads


def orthonormalise(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply Gram-Schmidt: return lower-triangular coordinates and an orthonormal basis whose product is `rows`."""
    basis, coordinates = np.linalg.qr(rows.T)
    signs = np.where(np.diag(coordinates) < 0, -1.0, 1.0)
    return coordinates.T * signs, np.ascontiguousarray((basis * signs).T)


def pad_coordinates(coordinates: np.ndarray, size: int) -> np.ndarray:
    """Return the same vectors in a frame with `size` directions."""
    zeros = np.zeros((*coordinates.shape[:-1], size - coordinates.shape[-1]))
    return np.concatenate([coordinates, zeros], -1)


def _initialise_part(
    experiment: Experiment, seed: int, start_arrays: Mapping[str, np.ndarray], full_weights: bool, part: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Make the frame, the teachers and the student in one part of the inputs, scaled as if it were all of them."""
    n_teacher_units = experiment.tasks * experiment.teacher
    part_dim = experiment.dim // experiment.n_parts

    def get_part(name: str) -> np.ndarray:
        return start_arrays[name][..., part * part_dim : (part + 1) * part_dim] / np.sqrt(part_dim)

    basis = np.empty((n_teacher_units, 0))  # The frame among all components, which a large D has only if it is needed.
    if "teachers" in start_arrays:
        teachers, basis = orthonormalise(get_part("teachers").reshape(n_teacher_units, part_dim))
    else:
        teachers = _draw_teachers(experiment, RandomStream.TEACHERS.make_generator(seed, 0, part), part_dim)
        if full_weights or "student" in start_arrays:
            rng = RandomStream.FRAME.make_generator(seed, 0, part)
            _, basis = orthonormalise(rng.standard_normal((n_teacher_units, part_dim)))
    teachers = teachers.reshape(experiment.tasks, experiment.teacher, n_teacher_units)[_get_task_order(experiment)]
    frame = basis if full_weights else np.eye(n_teacher_units, n_teacher_units + experiment.student)

    if "student" in start_arrays:
        student = get_part("student")
        if not full_weights:
            coordinates, _ = orthonormalise(np.vstack([basis, student]))
            student = coordinates[n_teacher_units:]
    elif "Q" in start_arrays:
        student = _solve_for_student(start_arrays, teachers)
        if full_weights:
            student = _embed(student, frame, RandomStream.FRAME.make_generator(seed, 1, part))
    else:
        student = draw_student(experiment, seed, 0, frame, full_weights, part)
    return frame, teachers @ frame, student


def _solve_for_student(start_arrays: Mapping[str, np.ndarray], teachers: np.ndarray) -> np.ndarray:
    """Find the coordinates of a student with the start's order parameters.

    It overlaps teachers that the start does not name only by way of those that it does.
    """
    if "student_teacher" in start_arrays:
        overlap_blocks = list(start_arrays["student_teacher"])
    else:
        overlap_blocks = [start_arrays[name] for name in ("R", "U") if name in start_arrays]
    if len(overlap_blocks) > len(teachers):
        raise InputError("The start gives U, the overlap with the second teacher, but there is no second task.")
    Q = start_arrays["Q"]
    overlaps = np.hstack(overlap_blocks)
    teacher_units = np.vstack(list(teachers[: len(overlap_blocks)]))

    coordinates = np.linalg.lstsq(teacher_units, overlaps.T, rcond=_OVERLAP_TOLERANCE)[0].T
    eigenvalues, eigenvectors = np.linalg.eigh(Q - coordinates @ coordinates.T)
    overlap_error = np.abs(coordinates @ teacher_units.T - overlaps).max()
    asymmetry = np.abs(Q - Q.T).max()
    if max(-eigenvalues[0], overlap_error, asymmetry) > _OVERLAP_TOLERANCE * max(Q.max(), 1):
        raise InputError(
            "No student can have the start's overlaps with these teachers. Q, R, U and the teachers' own overlaps "
            "must form a symmetric matrix without a negative eigenvalue. If the similarity is swept, leave U out."
        )
    return np.hstack([coordinates, eigenvectors * np.sqrt(eigenvalues.clip(0))])


def _embed(coordinates: np.ndarray, existing_rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Make rows of all components, from coordinates along `existing_rows` and one new direction for each row."""
    new_directions = rng.standard_normal((len(coordinates), existing_rows.shape[1]))
    _, basis = orthonormalise(np.vstack([existing_rows, new_directions]))
    return coordinates @ basis


def _get_task_order(experiment: Experiment) -> np.ndarray:
    return np.arange(experiment.tasks) if experiment.order is None else np.array(experiment.order) - 1


def _draw_gaussian_rows(rng: np.random.Generator, n_rows: int, n_existing: int, dim: int) -> np.ndarray:
    """Draw rows of N(0, I/D) in a frame of `n_existing` directions and one more for each row (Bartlett's factor)."""
    coordinates = np.tril(rng.standard_normal((n_rows, n_existing + n_rows)), n_existing - 1)
    remaining_lengths = np.sqrt(rng.chisquare(dim - n_existing - np.arange(n_rows)))
    np.fill_diagonal(coordinates[:, n_existing:], remaining_lengths)
    return coordinates / np.sqrt(dim)


def _draw_teachers(experiment: Experiment, rng: np.random.Generator, dim: int) -> np.ndarray:
    """Draw the coordinates (F, F) of all teachers' units: independent ones, mixed to have the similarities asked."""
    n_teacher_units = experiment.tasks * experiment.teacher
    if experiment.relation == "interpolation":
        independent_units = _draw_gaussian_rows(rng, n_teacher_units, 0, dim)
    else:
        independent_units = np.eye(n_teacher_units)
    teachers = independent_units.reshape(experiment.tasks, experiment.teacher, n_teacher_units)

    if experiment.similarities is not None:
        # This is a Cholesky factor that also exists where the matrix is singular.
        eigenvalues, eigenvectors = np.linalg.eigh(experiment.similarities)
        factor, _ = orthonormalise(eigenvectors * np.sqrt(eigenvalues.clip(0)))
        teachers = np.tensordot(factor, teachers, 1)
    similarity = experiment.similarity
    for task in range(1, experiment.tasks):
        if experiment.similarities is None:
            teachers[task] = similarity * teachers[task - 1] + np.sqrt(1 - similarity**2) * teachers[task]
        teachers[task, : experiment.shared_units] = teachers[task - 1, : experiment.shared_units]
    return teachers.reshape(n_teacher_units, n_teacher_units)


def _draw_teacher_heads(experiment: Experiment, seed: int) -> np.ndarray:
    """Draw heads (tasks, M) of one length, each at the cosine `readout_similarity` to the one before."""
    rng = RandomStream.TEACHER_HEADS.make_generator(seed)
    normal = rng.standard_normal(experiment.teacher)
    first_heads = {"ones": np.ones_like(normal), "signs": np.sign(normal), "normal": normal}
    heads = [first_heads[experiment.teacher_head]]
    cosine = experiment.readout_similarity
    for _ in range(1, experiment.tasks):
        previous = heads[-1]
        basis = orthonormalise(np.vstack([previous, rng.standard_normal(experiment.teacher)]))[1]
        heads.append(cosine * previous + np.sqrt(1 - cosine**2) * np.linalg.norm(previous) * basis[-1])
    return np.array(heads)
