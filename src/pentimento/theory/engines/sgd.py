"""Online SGD at finite D, exactly, without the weights.

Write the student as coordinates A in the fixed frame, plus a remainder with Gram matrix P = LLᵀ. An input
matters only through its coordinates z in the frame, its coordinates y in the remainder's span, and the
squared length χ² of what is left of it. With b = Ly and a = −(η/D) h g'(Az + b) Δ, one step is

    A ← A + a zᵀ,    P ← P + a bᵀ + b aᵀ + (|y|² + χ²) a aᵀ.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from pentimento.common.kernels import kernel
from pentimento.theory.engines.phase import (
    Phase,
    Trajectory,
    build_trajectory,
    is_bounded,
    select_task,
    to_reduced_state,
)
from pentimento.theory.engines.simd import copy_aligned, fma, sqrt, view_as_vectors, where_greater
from pentimento.theory.engines.simd_activations import activate
from pentimento.theory.engines.simd_random import EXTRA_COLUMNS, fill_draws

MAX_LANES = 32
"""The most runs that share one pass of the kernel."""
LANES_BY_MIN_RUNS = {1: 1, 3: 16, 17: MAX_LANES}
"""From so many runs on, so many lanes are quickest. The kernel is compiled once for each."""
_BLOCK_STEPS = 16
"""How many steps have their random numbers drawn together."""
_SCRATCH_ROWS = 5
"""How many values the kernel keeps for each unit, beside the Cholesky factor."""


class _LaneArrays(NamedTuple):
    """What may differ between the runs that share the kernel. Once stacked, each has a last axis for the lanes."""

    fixed: np.ndarray  # (K, F): A.
    remainder_gram: np.ndarray  # (K, K): P.
    heads: np.ndarray  # (H, K)
    teachers: np.ndarray  # (tasks, M, F)
    teacher_heads: np.ndarray  # (tasks, M)
    label_noise: np.ndarray  # (tasks,)
    step_sizes: np.ndarray  # (K + 1,): −η/D for each unit, and then for the head.
    shrinkage: np.ndarray  # (K,): the proximal step multiplies a unit by this...
    anchor_pull: np.ndarray  # (K, F): ...and adds this.


def train(phases: Sequence[Phase]) -> list[Trajectory | None]:
    """Run phases, those of the same shape side by side in SIMD lanes."""
    phases_by_layout = defaultdict(list)
    for phase in phases:
        phases_by_layout[_describe_layout(phase)].append(phase)

    trajectories: dict[Phase, Trajectory | None] = {}
    for waiting in phases_by_layout.values():
        while waiting:
            n_lanes = max(lanes for min_runs, lanes in LANES_BY_MIN_RUNS.items() if len(waiting) >= min_runs)
            group = waiting[:n_lanes]
            waiting = waiting[n_lanes:]
            trajectories.update(zip(group, _train_group(group, n_lanes), strict=True))
    return [trajectories[phase] for phase in phases]


def _describe_layout(phase: Phase) -> Hashable:
    """Return all that phases must have in common to share the kernel."""
    return (
        phase.settings,
        phase.teachers.shape,
        phase.student.weights.shape,
        phase.student.heads.shape,
        bool(phase.label_noise.any()),
        np.r_[phase.steps, phase.head_indices, phase.teacher_activations].tobytes(),
        phase.task_shares.tobytes(),
    )


def _get_lane_arrays(phase: Phase) -> _LaneArrays:
    n_units = len(phase.student.weights)
    fixed, remainder_gram = to_reduced_state(phase.student.weights)
    shrinkage = phase.compute_shrinkage()
    return _LaneArrays(
        fixed=fixed,
        remainder_gram=remainder_gram,
        heads=phase.student.heads,
        teachers=phase.teachers[..., :-n_units],
        teacher_heads=phase.teacher_heads,
        label_noise=phase.label_noise,
        step_sizes=-np.append(phase.unit_lrs, phase.head_lr) / phase.settings.dim,
        shrinkage=shrinkage[:, 0],
        anchor_pull=(1 - shrinkage) * phase.anchor[:, :-n_units],
    )


def _train_group(group: list[Phase], n_lanes: int) -> list[Trajectory | None]:
    """Run phases of one layout, each in a lane. Spare lanes repeat the first."""
    first = group[0]
    settings = first.settings
    n_units, frame_size = first.student.weights.shape
    padded = group + [first] * (n_lanes - len(group))
    values_by_field = zip(*map(_get_lane_arrays, padded), strict=True)
    arrays = _LaneArrays(*(copy_aligned(np.stack(values, axis=-1)) for values in values_by_field))
    rng_states = copy_aligned(np.array([[phase.student.rng_state for phase in padded]], np.uint64))
    draws = copy_aligned(np.zeros((_BLOCK_STEPS, frame_size + EXTRA_COLUMNS, n_lanes)))
    scratch = copy_aligned(np.zeros((n_units + _SCRATCH_ROWS, n_units, n_lanes)))
    kernel_arguments: list[Any] = [
        rng_states,
        *arrays,
        draws,
        scratch,
        settings.dim,
        settings.activation,
        settings.replay_period,
        settings.replay_duration,
        bool(first.label_noise.any()),
        first.head_indices,
        first.task_shares,
        first.teacher_activations,
        (0,) * n_lanes,
    ]

    # Records that are never reached stay NaN, which marks them as diverged.
    trained_arrays = (arrays.fixed, arrays.remainder_gram, arrays.heads)
    records = [np.full((len(first.steps) - 1, *array.shape), np.nan) for array in trained_arrays]
    for index, (begin, end) in enumerate(pairwise(first.steps)):
        _take_steps(begin, end, *kernel_arguments)
        for record, array in zip(records, trained_arrays, strict=True):
            record[index] = array
        if not any(is_bounded(arrays.remainder_gram[..., lane]) for lane in range(len(group))):
            break

    trajectories = []
    for lane, phase in enumerate(group):
        fixed, gram, heads = (np.ascontiguousarray(record[..., lane]) for record in records)
        if is_bounded(gram):
            gram = np.tril(gram) + np.tril(gram, -1).mT  # The kernel keeps up only the lower triangle.
        trajectories.append(build_trajectory(phase, fixed[:, None], gram[:, None], heads, int(rng_states[0, lane])))
    return trajectories


@kernel()
def _take_steps(
    begin: int, end: int, rng_states: Any,
    fixed: Any, remainder_gram: Any, heads: Any, teachers: Any, teacher_heads: Any, label_noise: Any,
    step_sizes: Any, shrinkage: Any, anchor_pull: Any, draws: Any, scratch: Any,
    dim: int, activation: int, replay_period: int, replay_duration: int,
    noisy: bool, head_indices: Any, task_shares: Any, teacher_activations: Any, lanes: Any,
) -> None:  # fmt: skip
    """Take steps `begin` to `end` in place, in the module's notation. Only the lower triangle of P is kept up."""
    A = view_as_vectors(fixed, lanes)
    P = view_as_vectors(remainder_gram, lanes)
    h = view_as_vectors(heads, lanes)
    teacher_weights = view_as_vectors(teachers, lanes)
    teacher_head = view_as_vectors(teacher_heads, lanes)
    noise = view_as_vectors(label_noise, lanes)
    step_size = view_as_vectors(step_sizes, lanes)
    shrink = view_as_vectors(shrinkage, lanes)
    pull = view_as_vectors(anchor_pull, lanes)
    x = view_as_vectors(draws, lanes)  # Each row is z (F), y (K), χ², and the label's noise.
    K, F = A.shape

    work = view_as_vectors(scratch, lanes)
    L = work[:K]
    inverse_diagonal = work[K]
    b = work[K + 1]
    outputs = work[K + 2]
    slopes = work[K + 3]
    a = work[K + 4]
    has_penalty = (shrinkage != 1).any()

    for block_start in range(begin, end, _BLOCK_STEPS):
        n_steps = min(_BLOCK_STEPS, end - block_start)
        fill_draws(draws, n_steps, rng_states, dim, noisy, lanes)
        for row in range(n_steps):
            task = select_task(block_start + row, len(head_indices), replay_period, replay_duration, task_shares)
            head = np.uint64(head_indices[task])  # Unsigned, which spares a test for a negative index.

            # The teacher's forward pass.
            label = noise[task] * x[row, F + K + 1]
            for m in range(teacher_weights.shape[1]):
                field = teacher_weights[task, m, 0] * x[row, 0]
                for f in range(1, F):
                    field = fma(teacher_weights[task, m, f], x[row, f], field)
                label = fma(teacher_head[task, m], activate(teacher_activations[task], field)[0], label)

            # The student's forward pass, which gives Δ and |y|² + χ².
            delta = 0.0 - label
            squared_length = x[row, F + K]
            for i in range(K):
                field = A[i, 0] * x[row, 0]
                for f in range(1, F):
                    field = fma(A[i, f], x[row, f], field)
                remainder_field = _sample_remainder_field(P, L, inverse_diagonal, i, x, row, F, noise[task] * 0.0)
                b[i] = remainder_field
                outputs[i], slopes[i] = activate(activation, field + remainder_field)
                delta = fma(h[head, i], outputs[i], delta)
                squared_length = fma(x[row, F + i], x[row, F + i], squared_length)

            # The gradient step.
            for i in range(K):
                move = step_size[i] * h[head, i] * slopes[i] * delta
                a[i] = move
                h[head, i] = fma(step_size[K] * outputs[i], delta, h[head, i])
                moved_field = fma(move, squared_length, b[i])
                for k in range(i + 1):
                    P[i, k] = fma(moved_field, a[k], fma(move, b[k], P[i, k]))
                for f in range(F):
                    A[i, f] = fma(move, x[row, f], A[i, f])

            if has_penalty:
                _take_proximal_step(A, P, shrink, pull)


@register_jitable(forceinline=True, error_model="numpy")
def _sample_remainder_field(P: Any, L: Any, inverse_diagonal: Any, i: int, x: Any, row: int, F: int, zero: Any) -> Any:
    """Compute row i of P's Cholesky factor L, given the rows before it, and return b_i = (Ly)_i.

    A pivot that is lost in rounding counts as zero, so P may be singular. `zero` is a vector of zeros.
    """
    pivot = P[i, i]
    field = zero
    for k in range(i):
        entry = P[i, k]
        for j in range(k):
            entry = entry - L[i, j] * L[k, j]
        entry = entry * inverse_diagonal[k]
        L[i, k] = entry
        pivot = pivot - entry * entry
        field = fma(entry, x[row, F + k], field)
    diagonal = sqrt(pivot)
    if i + 1 < len(P):
        # The square root and the division can run at the same time, as they could not in 1/√pivot.
        inverse_diagonal[i] = where_greater(pivot, 1e-14 * P[i, i] + 1e-300, diagonal * (1.0 / pivot), 0.0)
    return fma(where_greater(pivot, 0.0, diagonal, 0.0), x[row, F + i], field)


@register_jitable(forceinline=True)
def _take_proximal_step(A: Any, P: Any, shrink: Any, pull: Any) -> None:
    """Move each unit towards its anchor, which lies in the fixed frame."""
    K, F = A.shape
    for i in range(K):
        for k in range(i + 1):
            P[i, k] = P[i, k] * (shrink[i] * shrink[k])
        for f in range(F):
            A[i, f] = fma(A[i, f], shrink[i], pull[i, f])
