"""What an engine is asked to do in one phase of training, and what it hands back.

A unit's weights w are held as u = w/√D, so that dot products are the order parameters. The `weights` engine
sees all d = D components. The others see coordinates in a small orthonormal frame: first the F directions
that span the teachers, then K that span the anchors (if any), then K for the rest of the student.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

RUNAWAY = 1e10


class Diverged(ArithmeticError):
    """The student of `lesson` grew without bound."""

    def __init__(self, lesson: "Lesson") -> None:
        self.lesson = lesson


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
    """One phase. Of the A tasks in it, the first is the current one and the others are replayed."""

    learner: Learner
    rules: Rules
    steps: np.ndarray  # (1 + n,): the step of the phase at which `learner` stands, then those to record.
    frame: np.ndarray  # (F, d): an orthonormal basis of all teachers.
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
    pull: np.ndarray  # (K, 1) or (K, D): the penalty is ½ Σ pull (u − anchor)².

    def fingerprint(self) -> bytes:
        """Equal for two lessons that must turn out the same."""
        digest = hashlib.sha256()
        for part in map(np.asarray, (*self.learner, *list(vars(self).values())[1:])):
            digest.update(repr(part.shape).encode() + part.tobytes())
        return digest.digest()

    def kept(self) -> np.ndarray:
        """The share of a weight's distance from its anchor that survives one proximal step."""
        return 1 / (1 + self.rate[:, None] * self.pull / self.rules.dim)


class Trace(NamedTuple):
    """The student at each of the n recorded steps, and where it ended."""

    along: np.ndarray  # (n, K, F): coordinates in the teachers' frame.
    overlap: np.ndarray  # (n, K, K): Q.
    heads: np.ndarray  # (n, H, K)
    learner: Learner


def check(lesson: Lesson, *arrays: np.ndarray) -> None:
    """Raise `Diverged` unless every value is a number of sane size."""
    if not all((np.abs(array) < RUNAWAY).all() for array in arrays):
        raise Diverged(lesson)


def split(student: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Coordinates A (K, d − K) in the fixed part of the frame, and the Gram matrix P (K, K) of the rest."""
    fixed, rest = np.hsplit(student, [-len(student)])
    return fixed, rest @ rest.T


def trace_of(lesson: Lesson, fixed: np.ndarray, rest: np.ndarray, heads: np.ndarray, stream: int) -> Trace:
    """The trace of a student recorded as `split` gives it, so that Q = AAᵀ + P."""
    check(lesson, fixed, rest, heads)
    variances, axes = np.linalg.eigh(rest[-1])
    student = np.hstack([fixed[-1], axes * np.sqrt(variances.clip(0))])
    learner = Learner(student, heads[-1], stream, lesson.learner.path)
    return Trace(fixed[..., : len(lesson.frame)], fixed @ fixed.mT + rest, heads, learner)


@register_jitable(forceinline=True, error_model="numpy")
def task_at(step: int, tasks: int, period: int, duration: int) -> int:
    """Which of a lesson's tasks supplies this step's example. Earlier tasks take turns, a burst each."""
    if tasks == 1 or step % (period + duration) < period:
        return 0
    return 1 + step // (period + duration) % (tasks - 1)
