"""Online SGD on real weights: the ground truth, at a cost proportional to D."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from pentimento.common.kernels import kernel
from pentimento.theory.engines.phase import (
    Phase,
    SharedSettings,
    StudentState,
    Trajectory,
    compute_overlaps,
    expand_parts,
    is_bounded,
    select_task,
)
from pentimento.theory.engines.scalar_random import draw_bits, draw_normal
from pentimento.theory.integrals import ERF, RELU

_FASTMATH_FLAGS = {"reassoc", "contract"}  # Lets sums be vectorised, and leaves NaN and infinity their meaning.
_INPUTS_PER_CALL = 10**8  # Compiled code cannot be interrupted, so it returns after about this many inputs.


class _DataSource(NamedTuple):
    """The fields of a `Phase` that decide its examples, in a form that compiled code can take."""

    teachers: np.ndarray
    teacher_heads: np.ndarray
    teacher_activations: np.ndarray
    label_noise: np.ndarray
    input_noise: np.ndarray
    train_set_seeds: np.ndarray
    input_scales: np.ndarray  # (A, D): each input's standard deviation; (A, 0) if all are 1.
    task_shares: np.ndarray


def train(phases: Sequence[Phase]) -> list[Trajectory | None]:
    """Run phases one after another."""
    return [_train_phase(phase) for phase in phases]


def _train_phase(phase: Phase) -> Trajectory | None:
    settings = phase.settings
    weights = phase.student.weights.copy()
    heads = phase.student.heads.copy()
    path_integral = phase.student.path_integral.copy()
    rng_state = np.array([phase.student.rng_state], np.uint64)
    inputs = np.empty((settings.batch_size, settings.dim))
    labels = np.empty(settings.batch_size)

    # An array of width 0 lets the kernel skip work that would change nothing.
    shrinkage = expand_parts(phase.compute_shrinkage(), settings.dim if phase.penalty_strength.any() else 0)
    is_isotropic = (phase.input_variances == 1).all()
    source = _DataSource(
        teachers=phase.teachers,
        teacher_heads=phase.teacher_heads,
        teacher_activations=phase.teacher_activations,
        label_noise=phase.label_noise,
        input_noise=phase.input_noise,
        train_set_seeds=phase.train_set_seeds,
        input_scales=expand_parts(np.sqrt(phase.input_variances), 0 if is_isotropic else settings.dim),
        task_shares=phase.task_shares,
    )
    update = (phase.unit_lrs, phase.head_lr, phase.anchor, shrinkage, path_integral)

    steps_per_call = max(1, _INPUTS_PER_CALL // inputs.size)
    records = []
    for begin, end in pairwise(phase.steps):
        for first in range(begin, end, steps_per_call):
            last = min(first + steps_per_call, int(end))
            _take_steps(
                first, last, rng_state, weights, heads, phase.head_indices, inputs, labels, source, update, settings
            )
            if not is_bounded(weights, heads):
                return None
        records.append((*compute_overlaps(weights, phase.frame, phase.n_parts), heads.copy()))
    coordinates, self_overlaps, recorded_heads = map(np.array, zip(*records, strict=True))
    final_student = StudentState(weights, heads, int(rng_state[0]), path_integral)
    return Trajectory(coordinates, self_overlaps, recorded_heads, final_student)


@kernel()
def _take_steps(
    begin: int, end: int, rng_state: np.ndarray, weights: np.ndarray, heads: np.ndarray, head_indices: np.ndarray,
    inputs: np.ndarray, labels: np.ndarray, source: _DataSource, update: Any, settings: SharedSettings,
) -> None:  # fmt: skip
    """Take steps `begin` to `end` in place. `inputs` and `labels` are room for one batch."""
    unit_lrs, head_lr, anchor, shrinkage, path_integral = update
    n_tasks = len(head_indices)
    for step in range(begin, end):
        task = select_task(step, n_tasks, settings.replay_period, settings.replay_duration, source.task_shares)
        for row in range(len(inputs)):
            if settings.train_size:
                # An example of a finite set is drawn from a random state of its own, so none is stored.
                word, rng_state[0] = draw_bits(rng_state[0])
                example_index = word % np.uint64(settings.train_size)
                example_state, _ = draw_bits(source.train_set_seeds[task] + example_index)
                label, _ = _draw_example(inputs[row], source, task, example_state)
            else:
                label, rng_state[0] = _draw_example(inputs[row], source, task, rng_state[0])
            if settings.sign_labels:
                label = 1.0 if label > 0 else -1.0
            labels[row] = label
        head = heads[head_indices[task]]
        sgd_step(
            weights, head, inputs, labels, settings.activation, unit_lrs, head_lr, anchor, shrinkage, path_integral
        )


@register_jitable(error_model="numpy")
def _draw_example(x: np.ndarray, source: _DataSource, task: int, state: Any) -> tuple[float, Any]:
    """Fill `x` (D,) with the student's input, and return the teacher's noisy output and the new random state."""
    for j in range(len(x)):
        x[j], state = draw_normal(state)
    for j in range(source.input_scales.shape[1]):
        x[j] *= source.input_scales[task, j]

    label = 0.0
    for m in range(source.teachers.shape[1]):
        output, _ = _activate(source.teacher_activations[task], _dot(source.teachers[task, m], x))
        label += source.teacher_heads[task, m] * output
    noise, state = draw_normal(state)
    label += source.label_noise[task] * noise

    # The teacher has seen the clean input.
    if source.input_noise[task]:
        for j in range(len(x)):
            noise, state = draw_normal(state)
            x[j] += source.input_noise[task] * noise
    return label, state


@kernel(fastmath=_FASTMATH_FLAGS)
def sgd_step(
    weights: np.ndarray, head: np.ndarray, inputs: np.ndarray, labels: np.ndarray, activation: int,
    unit_lrs: np.ndarray, head_lr: float, anchor: np.ndarray, shrinkage: np.ndarray, path_integral: np.ndarray,
) -> None:  # fmt: skip
    """Take one step in place on the mean of ½Δ² over `inputs` (batch, D), then the penalty's proximal step.

    `weights` is W/√D. `shrinkage` and `path_integral` are (K, D), or (K, 0) for no penalty and no path integral.
    """
    n_units, dim = weights.shape
    batch_size = len(inputs)
    head_gradients = np.empty((batch_size, n_units))  # ∂loss/∂h_k
    field_gradients = np.empty((batch_size, n_units))  # ∂loss/∂λ_k
    for row in range(batch_size):
        delta = -labels[row]
        for k in range(n_units):
            # They start as g(λ_k) and g'(λ_k), and are scaled once Δ is known.
            head_gradients[row, k], field_gradients[row, k] = _activate(activation, _dot(weights[k], inputs[row]))
            delta += head[k] * head_gradients[row, k]
        for k in range(n_units):
            head_gradients[row, k] *= delta / batch_size
            field_gradients[row, k] *= head[k] * delta / batch_size

    for k in range(n_units):
        unit = weights[k]
        # Synaptic intelligence sums −gradient · change, where the change includes the proximal step.
        for j in range(path_integral.shape[1]):
            gradient = 0.0
            for row in range(batch_size):
                gradient += field_gradients[row, k] * inputs[row, j]
            moved = unit[j] - unit_lrs[k] / dim * gradient
            if shrinkage.size:
                moved = anchor[k, j] + shrinkage[k, j] * (moved - anchor[k, j])
            path_integral[k, j] -= gradient * (moved - unit[j])

        for row in range(batch_size):
            head[k] -= head_lr / dim * head_gradients[row, k]
            move = unit_lrs[k] / dim * field_gradients[row, k]
            x = inputs[row]
            for j in range(dim):
                unit[j] -= move * x[j]

        for j in range(shrinkage.shape[1]):
            unit[j] = anchor[k, j] + shrinkage[k, j] * (unit[j] - anchor[k, j])


@register_jitable(fastmath=_FASTMATH_FLAGS)
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@register_jitable
def _activate(activation: int, z: float) -> tuple[float, float]:
    """Compute g(z) and g'(z)."""
    if activation == ERF:
        return math.erf(z / math.sqrt(2)), math.sqrt(2 / math.pi) * math.exp(-z * z / 2)
    if activation == RELU and z <= 0:
        return 0.0, 0.0
    return z, 1.0
