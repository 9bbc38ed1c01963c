"""What an engine is asked to do in one phase of training, and what it hands back.

A unit's weights w are held as u = w/√D, so that dot products are the order parameters. The `weights` engine
sees all d = D components. The others see coordinates in a small orthonormal frame: first the F directions
that span the teachers, then K that span the anchors (if any), then K for the rest of the student.

If the inputs are in G parts with variances of their own, each part has such a frame, and d holds them side by side.

Shapes throughout the package use these letters:

    D  input dimension        K  student units             M  units of one teacher     F  units of all teachers
    G  parts of the inputs    H  heads of the student      A  tasks in one phase       n  recorded steps
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable

from pentimento.theory.engines.scalar_random import GOLDEN_GAMMA

DIVERGENCE_LIMIT = 1e10
"""A run has diverged once any of its numbers is this large."""


class StudentState(NamedTuple):
    """Everything that training changes."""

    weights: np.ndarray  # (K, d)
    heads: np.ndarray  # (H, K)
    rng_state: int  # Of the random examples.
    path_integral: np.ndarray  # (K, D): each weight's share of the fall in loss; (K, 0) where that is not needed.


class SharedSettings(NamedTuple):
    """The settings that runs must have in common to share SIMD lanes."""

    dim: int
    activation: int
    replay_period: int  # After this many examples of the current task...
    replay_duration: int  # ...come this many of an earlier one.
    sign_labels: bool
    batch_size: int
    train_size: int  # The size of each task's training set, or 0 for fresh examples.


@dataclass(frozen=True, eq=False)
class Phase:
    """One phase of training, or a piece of one. Its first task is the current one, and the others are replayed."""

    student: StudentState
    settings: SharedSettings
    steps: np.ndarray  # (1 + n,): the step of the phase at which `student` stands, then those to record.
    frame: np.ndarray  # (G·F, d): an orthonormal basis of all teachers.
    teachers: np.ndarray  # (A, M, d)
    teacher_heads: np.ndarray  # (A, M)
    teacher_activations: np.ndarray  # (A,)
    head_indices: np.ndarray  # (A,): the row of the student's heads that each task uses.
    label_noise: np.ndarray  # (A,)
    input_noise: np.ndarray  # (A,)
    train_set_seeds: np.ndarray  # (A,): the random state from which each finite training set is drawn.
    unit_lrs: np.ndarray  # (K,): η, or 0 for a frozen unit.
    head_lr: float
    anchor: np.ndarray  # (K, d)
    penalty_strength: np.ndarray  # (K, G) or (K, D): the penalty is ½ Σ strength (u − anchor)².
    input_variances: np.ndarray  # (A, G)
    task_shares: np.ndarray  # (A,): each task's share of the examples; or (0,), to follow the replay period.

    @property
    def n_parts(self) -> int:
        """G, the number of parts of the inputs."""
        return self.input_variances.shape[1]

    def fingerprint(self) -> bytes:
        """Return a digest that is equal for two phases that must turn out the same."""
        other_values = [getattr(self, field.name) for field in fields(self) if field.name != "student"]
        digest = hashlib.sha256()
        for value in [*self.student, *other_values]:
            array = np.asarray(value)
            digest.update(repr(array.shape).encode() + array.tobytes())
        return digest.digest()

    def compute_shrinkage(self) -> np.ndarray:
        """Return the share of a weight's distance from its anchor that survives one proximal step."""
        return 1 / (1 + self.unit_lrs[:, None] * self.penalty_strength / self.settings.dim)


class Trajectory(NamedTuple):
    """The student at each of the n recorded steps, and where it ended."""

    coordinates: np.ndarray  # (n, K, G·F): in the teachers' frame.
    self_overlaps: np.ndarray  # (n, G, K, K): each part's share of Q.
    heads: np.ndarray  # (n, H, K)
    final_student: StudentState


Engine = Callable[[Sequence[Phase]], list[Trajectory | None]]
"""An engine's `train`. It gives None for a phase that diverges."""


def is_bounded(*arrays: np.ndarray) -> bool:
    """Tell whether every value is a number below `DIVERGENCE_LIMIT`. If not, the run has diverged."""
    return all((np.abs(array) < DIVERGENCE_LIMIT).all() for array in arrays)


def split_into_parts(rows: np.ndarray, n_parts: int) -> np.ndarray:
    """Reshape rows (..., n, d) to (G, ..., n, d/G)."""
    return np.stack(np.split(rows, n_parts, axis=-1))


def expand_parts(values: np.ndarray, width: int) -> np.ndarray:
    """Repeat values (..., G), one for each part, to give one for each of `width` components.

    Values that are for each component already come back as they are.
    """
    return np.repeat(values, width // values.shape[-1], axis=-1)


def to_reduced_state(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Describe a student's weights (..., K, d) as the `ode` and `sgd` engines hold them.

    Returns:
        The coordinates A (..., K, d − K) in the fixed part of the frame, and the Gram matrix P (..., K, K) of the
        remainder, so that Q = AAᵀ + P.
    """
    n_units = weights.shape[-2]
    fixed, remainder = np.split(weights, [-n_units], axis=-1)
    return fixed, remainder @ remainder.mT


def build_trajectory(
    phase: Phase, fixed: np.ndarray, remainder_gram: np.ndarray, heads: np.ndarray, rng_state: int
) -> Trajectory | None:
    """Make a trajectory from records of the reduced state, each with axes (n, G, ...). Return None if it diverged."""
    if not is_bounded(fixed, remainder_gram, heads):
        return None
    # Any square root of the last P will do as the remainder's coordinates.
    eigenvalues, eigenvectors = np.linalg.eigh(remainder_gram[-1])
    remainder = eigenvectors * np.sqrt(eigenvalues.clip(0))[:, None]
    weights_by_part = np.concatenate([fixed[-1], remainder], -1)  # (G, K, d/G)
    final_student = StudentState(np.hstack(list(weights_by_part)), heads[-1], rng_state, phase.student.path_integral)

    n_teacher_units = len(phase.frame) // phase.n_parts
    coordinates_by_part = fixed[..., :n_teacher_units].swapaxes(0, 1)  # (G, n, K, F)
    coordinates = np.concatenate(list(coordinates_by_part), -1)
    return Trajectory(coordinates, fixed @ fixed.mT + remainder_gram, heads, final_student)


def compute_overlaps(weights: np.ndarray, frame: np.ndarray, n_parts: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a trajectory's `coordinates` and `self_overlaps` at one step."""
    weights_by_part = split_into_parts(weights, n_parts)
    return weights @ frame.T, weights_by_part @ weights_by_part.mT


@register_jitable(forceinline=True, error_model="numpy")
def select_task(step: int, n_tasks: int, replay_period: int, replay_duration: int, task_shares: np.ndarray) -> int:
    """Return which of a phase's tasks supplies this step's example.

    Shares are dealt out by the golden ratio, which spreads each task's examples evenly. Without shares, earlier tasks
    take turns, a burst each.
    """
    if n_tasks == 1:
        return 0
    if len(task_shares):
        # The fractional part of the step times the golden ratio, in 53 bits.
        position = np.int64((np.uint64(step) * np.uint64(GOLDEN_GAMMA)) >> np.uint64(11)) * 2.0**-53
        task = 0
        while task < n_tasks - 1 and position >= task_shares[task]:
            position -= task_shares[task]
            task += 1
        return task
    cycle_length = replay_period + replay_duration
    if step % cycle_length < replay_period:
        return 0
    return 1 + step // cycle_length % (n_tasks - 1)
