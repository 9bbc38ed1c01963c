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

_WEIGHTS = {"teachers", "student"}


class Draw(IntEnum):
    """Each use of a seed has its own generator, so that no setting shifts another's random numbers."""

    TEACHERS, TEACHER_HEADS, STUDENT, HEADS, FRAME, EXAMPLES, FISHER, TEST = range(8)

    def generator(self, seed: int, phase: int = 0, part: int = 0) -> np.random.Generator:
        """The generator for this use of `seed`, in one part of the inputs."""
        return np.random.default_rng(np.random.SeedSequence([self.value, phase, seed], spawn_key=[part] * bool(part)))


class Start(NamedTuple):
    """Weights over √D, as d components or coordinates. There are F = tasks × M teacher units."""

    frame: np.ndarray  # (G·F, d)
    teachers: np.ndarray  # (tasks, M, d)
    teacher_heads: np.ndarray  # (tasks, M)
    student: np.ndarray  # (K, d)
    heads: np.ndarray  # (tasks, K), or (1, K) if shared


def make_start(experiment: Experiment, seed: int, given: Mapping[str, np.ndarray], full: bool) -> Start:
    """The start of a run, with all D components if `full`. What is not `given` is drawn from the seed.

    Each part of the inputs is drawn like the whole, so the teachers are as similar in one as in another.
    """
    parts = experiment.variances.shape[1]
    frames, teachers, students = zip(*(_one_part(experiment, seed, given, full, g) for g in range(parts)), strict=True)
    heads = given["heads"] if "heads" in given else draw_heads(experiment, seed, 0)
    if experiment.heads == "shared" and (heads != heads[0]).any():
        raise InputError("The heads are to be shared, but the start gives each task a different one.")
    teacher_heads = given["teacher_heads"] if "teacher_heads" in given else _draw_teacher_heads(experiment, seed)
    return Start(
        frames[0] if parts == 1 else block_diag(*frames),
        np.concatenate(teachers, -1) / np.sqrt(parts),
        teacher_heads[_order(experiment)],
        np.hstack(students) / np.sqrt(parts),
        heads[:1] if experiment.heads == "shared" else heads,
    )


def draw_student(
    experiment: Experiment, seed: int, phase: int, held: np.ndarray, full: bool, part: int = 0
) -> np.ndarray:
    """Gaussian weights (K, d) in one part, beside the rows `held` (teachers' frame, anchors) that already exist."""
    dim = experiment.dim // experiment.variances.shape[1]
    student = _gaussian_rows(Draw.STUDENT.generator(seed, phase, part), experiment.student, len(held), dim)
    student = _placed(student, held, Draw.FRAME.generator(seed, phase + 1, part)) if full else student
    student[experiment.teacher :] *= experiment.spare_scale if phase == 0 else 1
    return np.sqrt(experiment.init_variance) * student


def _one_part(
    e: Experiment, seed: int, given: Mapping[str, np.ndarray], full: bool, part: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The frame, the teachers and the student in one part of the inputs, scaled as if it were all of them."""
    count, dim = e.tasks * e.teacher, e.dim // e.variances.shape[1]
    weights = {k: given[k][..., part * dim : (part + 1) * dim] / np.sqrt(dim) for k in given.keys() & _WEIGHTS}
    basis = np.empty((count, 0))  # The frame among all components, which a large D has only if it is needed.
    if "teachers" in weights:
        teachers, basis = orthonormalise(weights["teachers"].reshape(count, dim))
    else:
        teachers = _draw_teachers(e, Draw.TEACHERS.generator(seed, 0, part), dim)
        if full or "student" in weights:
            basis = orthonormalise(Draw.FRAME.generator(seed, 0, part).standard_normal((count, dim)))[1]
    teachers = teachers.reshape(e.tasks, e.teacher, count)[_order(e)]
    frame = basis if full else np.eye(count, count + e.student)

    if "student" in weights:
        student = weights["student"] if full else orthonormalise(np.vstack([basis, weights["student"]]))[0][count:]
    elif "Q" in given:
        student = _with_overlaps(given, teachers)
        student = _placed(student, frame, Draw.FRAME.generator(seed, 1, part)) if full else student
    else:
        student = draw_student(e, seed, 0, frame, full, part)
    return frame, teachers @ frame, student


def _with_overlaps(given: Mapping[str, np.ndarray], teachers: np.ndarray) -> np.ndarray:
    """The student's coordinates. It overlaps teachers that are not named only by way of those that are."""
    blocks = given["student_teacher"] if "student_teacher" in given else [given[k] for k in "RU" if k in given]
    wanted, rows, Q = np.hstack(list(blocks)), np.vstack(list(teachers[: len(blocks)])), given["Q"]
    if len(blocks) > len(teachers):
        raise InputError("The start gives U, and there is no second task.")
    along = np.linalg.lstsq(rows, wanted.T, rcond=1e-7)[0].T
    variances, axes = np.linalg.eigh(Q - along @ along.T)
    if max(-variances[0], np.abs(along @ rows.T - wanted).max(), np.abs(Q - Q.T).max()) > 1e-7 * max(Q.max(), 1):
        raise InputError(
            "No student has the start's overlaps with these teachers: Q, R, U and the teachers' own overlaps must make "
            "a symmetric matrix without a negative eigenvalue. If the similarity is swept, leave U out."
        )
    return np.hstack([along, axes * np.sqrt(variances.clip(0))])


def _placed(coordinates: np.ndarray, held: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows among all components, from coordinates along `held` and one new direction for each row."""
    others = rng.standard_normal((len(coordinates), held.shape[1]))
    return coordinates @ orthonormalise(np.vstack([held, others]))[1]


def _order(experiment: Experiment) -> np.ndarray:
    return np.arange(experiment.tasks) if experiment.order is None else np.array(experiment.order) - 1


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


def _draw_teachers(experiment: Experiment, rng: np.random.Generator, dim: int) -> np.ndarray:
    count, shared, similarity = (experiment.tasks * experiment.teacher, experiment.shared_units, experiment.similarity)
    new = np.eye(count)
    if experiment.relation == "interpolation":
        new = _gaussian_rows(rng, count, 0, dim)
    teachers = new.reshape(experiment.tasks, experiment.teacher, count)
    if experiment.similarities is not None:
        variances, axes = np.linalg.eigh(experiment.similarities)
        teachers = np.tensordot(orthonormalise(axes * np.sqrt(variances.clip(0)))[0], teachers, 1)
    for task in range(1, experiment.tasks):
        if experiment.similarities is None:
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
