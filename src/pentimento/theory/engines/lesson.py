"""What an engine is asked to do in one phase of training, and what it hands back.

A unit's weights w are held as u = w/√D, so that dot products are the order parameters. The `weights` engine
sees all d = D components. The others see coordinates in a small orthonormal frame: first the F directions
that span the teachers, then K that span the anchors (if any), then K for the rest of the student.

If the inputs are in G parts with variances of their own, each part has such a frame, and d holds them side by side.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from pentimento.theory.engines.sampling import GAMMA

RUNAWAY = 1e10


class Learner(NamedTuple):
    """Everything that training changes."""

    student: np.ndarray  # (K, d)
    heads: np.ndarray  # (H, K)
    stream: int  # The state of the random examples.
    path: np.ndarray  # (K, D): each weight's share of the fall in loss; (K, 0) where that is not needed.


class Rules(NamedTuple):
    """The settings that runs must have in common to share SIMD lanes."""

    dim: int
    activation: int
    period: int  # After this many examples of the current task...
    duration: int  # ...come this many of an earlier one.
    sign_labels: bool
    batch_size: int
    examples: int  # The size of each task's training set, or 0 for fresh examples.


@dataclass(frozen=True, eq=False)
class Lesson:
    """One phase, or a piece of one. Of the A tasks in it, the first is the current one and the others are replayed."""

    learner: Learner
    rules: Rules
    steps: np.ndarray  # (1 + n,): the step of the phase at which `learner` stands, then those to record.
    frame: np.ndarray  # (G·F, d): an orthonormal basis of all teachers.
    teachers: np.ndarray  # (A, M, d)
    teacher_heads: np.ndarray  # (A, M)
    teacher_kinds: np.ndarray  # (A,): each teacher's activation.
    head_of: np.ndarray  # (A,): the row of `heads` that each task uses.
    noise: np.ndarray  # (A,)
    input_noise: np.ndarray  # (A,)
    training_sets: np.ndarray  # (A,): the stream from which each finite training set is drawn.
    rate: np.ndarray  # (K,): η, or 0 for a frozen unit.
    head_rate: float
    anchor: np.ndarray  # (K, d)
    stiffness: np.ndarray  # (K, G) or (K, D): the penalty is ½ Σ stiffness (u − anchor)².
    variances: np.ndarray  # (A, G)
    mix: np.ndarray  # (A,): each task's share of the examples; or (0,), to follow the rules' period and duration.

    def fingerprint(self) -> bytes:
        """Equal for two lessons that must turn out the same."""
        digest = hashlib.sha256()
        for part in map(np.asarray, (*self.learner, *list(vars(self).values())[1:])):
            digest.update(repr(part.shape).encode() + part.tobytes())
        return digest.digest()

    def kept(self) -> np.ndarray:
        """The share of a weight's distance from its anchor that survives one proximal step."""
        return 1 / (1 + self.rate[:, None] * self.stiffness / self.rules.dim)

    @property
    def parts(self) -> int:
        """G."""
        return self.variances.shape[1]


class Trace(NamedTuple):
    """The student at each of the n recorded steps, and where it ended."""

    along: np.ndarray  # (n, K, G·F): coordinates in the teachers' frame.
    overlap: np.ndarray  # (n, G, K, K): each part's share of Q.
    heads: np.ndarray  # (n, H, K)
    learner: Learner


def sane(*arrays: np.ndarray) -> bool:
    """Whether every value is a number of sane size. If not, the run has diverged, and its trace is None."""
    return all((np.abs(array) < RUNAWAY).all() for array in arrays)


def by_part(rows: np.ndarray, parts: int) -> np.ndarray:
    """Rows (..., n, d) as (G, ..., n, d/G)."""
    return np.stack(np.split(rows, parts, axis=-1))


def spread(values: np.ndarray, width: int) -> np.ndarray:
    """Values (..., G) for each part, or for each component already, as one for each of `width` components."""
    return np.repeat(values, width // values.shape[-1], axis=-1)


def split(student: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates A (..., K, d − K) in the fixed part of the frame, and the Gram matrix P (..., K, K) of the rest."""
    fixed, rest = np.split(student, [-student.shape[-2]], axis=-1)
    return fixed, rest @ rest.mT


def trace_of(lesson: Lesson, fixed: np.ndarray, rest: np.ndarray, heads: np.ndarray, stream: int) -> Trace | None:
    """The trace of a student recorded as `split` gives it, with axes (n, G, ...), so that Q = AAᵀ + P."""
    if not sane(fixed, rest, heads):
        return None
    variances, axes = np.linalg.eigh(rest[-1])
    student = np.hstack(list(np.concatenate([fixed[-1], axes * np.sqrt(variances.clip(0))[:, None]], -1)))
    learner = Learner(student, heads[-1], stream, lesson.learner.path)
    along = np.concatenate(list(fixed[..., : len(lesson.frame) // lesson.parts].swapaxes(0, 1)), -1)
    return Trace(along, fixed @ fixed.mT + rest, heads, learner)


def record_of(student: np.ndarray, frame: np.ndarray, parts: int) -> tuple[np.ndarray, np.ndarray]:
    """A trace's `along` and `overlap` at one time."""
    pieces = by_part(student, parts)
    return student @ frame.T, pieces @ pieces.mT


@register_jitable(forceinline=True, error_model="numpy")
def task_at(step: int, tasks: int, period: int, duration: int, mix: np.ndarray) -> int:
    """Which of a lesson's tasks supplies this step's example.

    A mix is dealt out by the golden ratio, which spreads each task's examples evenly. Without one, earlier tasks take
    turns, a burst each.
    """
    if tasks == 1:
        return 0
    if len(mix):
        left, task = np.int64((np.uint64(step) * np.uint64(GAMMA)) >> np.uint64(11)) * 2.0**-53, 0
        while task < tasks - 1 and left >= mix[task]:
            left, task = left - mix[task], task + 1
        return task
    if step % (period + duration) < period:
        return 0
    return 1 + step // (period + duration) % (tasks - 1)
