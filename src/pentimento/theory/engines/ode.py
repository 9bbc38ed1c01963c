"""The order-parameter equations: the limit of SGD as D → ∞ at fixed τ = step/D.

By Stein's lemma the mean gradient of a unit is a combination of units, du_i/dτ = Σ_b M_ib u_b. With the
student split as in the `sgd` engine, into coordinates A and a remainder's Gram matrix P,

    dA/dτ = M [A; teachers] − η·strength (A − anchor),    dP/dτ = M_s P + P M_sᵀ + N,

where M_s is the student's block of M less η·strength on its diagonal, and N is the variance of the gradient.
These are the equations for Q, R and U in other variables. Errors in A reach ε only in second order, and A
does not depend on the teachers still to come, which is what lets a sweep share its first phase.

A batch divides N by its size. If the inputs are in G parts, each has its own A and P, its M is multiplied by its
variance s, and its N by s/G. The fields' covariance is the sum of the parts' overlaps, each times its s.

The solver's state is one vector: A (G, K, F), then P (G, K, K), then the heads (H, K).
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from scipy.integrate import ODEintWarning, odeint

from pentimento.common.kernels import kernel
from pentimento.theory.engines.phase import (
    DIVERGENCE_LIMIT,
    Phase,
    Trajectory,
    build_trajectory,
    split_into_parts,
    to_reduced_state,
)
from pentimento.theory.integrals import RELU, compute_gradient_moments, i2, stein

_RELATIVE_TOLERANCE = 1e-8
_ABSOLUTE_TOLERANCE = 1e-13
_ABSOLUTE_TOLERANCE_RELU = 1e-11  # Its integrals lose digits as two units become parallel.
_MAX_SOLVER_STEPS = 10**6  # Between two records.
_ABSURD_LR = 10  # Far above any stable rate. There, a solver that struggles is given up on early:
_SOLVER_STEPS_AT_ABSURD_LR = 10_000  # it gets about this many steps, shared between the records.
_LONG_BURST_TIME = 0.1  # Replay bursts this long in τ are followed one by one; shorter ones blend in.


class Constants(NamedTuple):
    """The last arguments of `compute_derivative`, which no schedule changes. They are as in `Phase`."""

    teachers: np.ndarray  # (G, tasks, M, F)
    teacher_heads: np.ndarray
    head_indices: np.ndarray
    label_noise: np.ndarray
    input_variances: np.ndarray
    anchor: np.ndarray  # (G, K, F)
    penalty_strength: np.ndarray  # (K, G)
    activation: int
    batch_size: int


def train(phases: Sequence[Phase]) -> list[Trajectory | None]:
    """Solve each phase with LSODA, which adapts its step and turns to an implicit method where stiff."""
    return [_solve_phase(phase) for phase in phases]


def _get_state_arrays(phase: Phase) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    fixed, remainder_gram = to_reduced_state(split_into_parts(phase.student.weights, phase.n_parts))
    return fixed, remainder_gram, phase.student.heads


def pack_state(phase: Phase) -> np.ndarray:
    """Return the student's A, P and heads at the start of the phase, as one vector."""
    return np.concatenate(_get_state_arrays(phase), axis=None)


def unpack_states(phase: Phase, states: np.ndarray) -> Trajectory | None:
    """Make a trajectory from such vectors (n, size). Return None if they have diverged."""
    templates = _get_state_arrays(phase)
    boundaries = np.cumsum([template.size for template in templates[:-1]])
    blocks = np.split(states, boundaries, axis=1)
    fixed, gram, heads = (block.reshape(-1, *template.shape) for block, template in zip(blocks, templates, strict=True))
    return build_trajectory(phase, fixed, (gram + gram.mT) / 2, heads, phase.student.rng_state)


def get_constants(phase: Phase) -> Constants:
    """Collect what `compute_derivative` needs of a phase, beside its rates and shares."""
    n_units = len(phase.student.weights)
    return Constants(
        teachers=split_into_parts(phase.teachers, phase.n_parts)[..., :-n_units].copy(),
        teacher_heads=phase.teacher_heads,
        head_indices=phase.head_indices,
        label_noise=phase.label_noise,
        input_variances=phase.input_variances,
        anchor=split_into_parts(phase.anchor, phase.n_parts)[..., :-n_units].copy(),
        penalty_strength=phase.penalty_strength,
        activation=phase.settings.activation,
        batch_size=phase.settings.batch_size,
    )


def integrate(
    state: np.ndarray,
    times: np.ndarray,
    task_shares: np.ndarray,
    unit_lrs: np.ndarray,
    head_lr: float,
    constants: Constants,
) -> np.ndarray | None:
    """Return the states at `times`, of which the first is `state`'s. Return None if the run diverges."""
    absolute_tolerance = _ABSOLUTE_TOLERANCE_RELU if constants.activation == RELU else _ABSOLUTE_TOLERANCE
    max_steps = _MAX_SOLVER_STEPS
    if max(*unit_lrs, head_lr) > _ABSURD_LR:
        max_steps = 200 + _SOLVER_STEPS_AT_ABSURD_LR // len(times)
    # The constants are passed one by one, because Numba is slow to find the type of a named tuple at each call.
    arguments = (task_shares, unit_lrs, head_lr, *constants)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ODEintWarning)
        try:
            return odeint(
                compute_derivative,
                state,
                times,
                arguments,
                rtol=_RELATIVE_TOLERANCE,
                atol=absolute_tolerance,
                mxstep=max_steps,
            )
        except (ODEintWarning, OverflowError):
            return None


def _solve_phase(phase: Phase) -> Trajectory | None:
    state = pack_state(phase)
    constants = get_constants(phase)
    recorded_steps = phase.steps[1:]
    states = np.tile(state, (len(recorded_steps), 1))
    for begin, end, task_shares in _iterate_constant_spans(phase):
        in_span = (recorded_steps > begin) & (recorded_steps <= end)
        times = (np.r_[begin, recorded_steps[in_span], end] - begin) / phase.settings.dim
        solution = integrate(state, times, task_shares, phase.unit_lrs, phase.head_lr, constants)
        if solution is None:
            return None
        states[in_span] = solution[1:-1]
        state = solution[-1]
    return unpack_states(phase, states)


def _iterate_constant_spans(phase: Phase) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield `(begin, end, task_shares)` for spans of steps over which each task's share of the examples is constant."""
    begin, end = phase.steps[[0, -1]]
    n_tasks = len(phase.head_indices)
    period = phase.settings.replay_period
    duration = phase.settings.replay_duration
    cycle_length = period + duration
    if n_tasks == 1:
        yield begin, end, np.ones(1)
    elif len(phase.task_shares):
        yield begin, end, phase.task_shares
    elif duration < max(2, _LONG_BURST_TIME * phase.settings.dim):
        replayed_per_task = np.full(n_tasks - 1, duration / (n_tasks - 1))
        yield begin, end, np.r_[period, replayed_per_task] / cycle_length
    else:
        while begin < end:
            cycle, position = divmod(begin, cycle_length)
            if position < period:
                task = 0
                span_end = min(end, cycle * cycle_length + period)
            else:
                task = 1 + cycle % (n_tasks - 1)
                span_end = min(end, (cycle + 1) * cycle_length)
            yield begin, span_end, np.eye(n_tasks)[task]
            begin = span_end


@kernel()
def compute_derivative(
    state: np.ndarray, _: float, task_shares: np.ndarray, unit_lrs: np.ndarray, head_lr: float,
    teachers: np.ndarray, teacher_heads: np.ndarray, head_indices: np.ndarray, label_noise: np.ndarray,
    input_variances: np.ndarray, anchor: np.ndarray, penalty_strength: np.ndarray, activation: int, batch_size: int,
) -> np.ndarray:  # fmt: skip
    """Compute d/dτ of the state, when task t supplies `task_shares[t]` of the examples."""
    for value in state:
        if not abs(value) < DIVERGENCE_LIMIT:
            raise OverflowError
    G, K, F = anchor.shape
    M = teachers.shape[2]
    gram_offset = G * K * F
    heads_offset = G * K * (F + K)
    derivative = np.zeros(len(state))

    # These cover the student's units, and then one teacher's. The error on an example is Δ = Σ_a c_a g(λ_a).
    units = np.empty((G, K + M, F))
    C = np.empty((K + M, K + M))  # The covariance of the fields λ.
    c = np.empty(K + M)

    for task in range(len(task_shares)):
        share = task_shares[task]
        if share == 0:
            continue
        head_offset = heads_offset + K * head_indices[task]
        for a in range(K + M):
            c[a] = state[head_offset + a] if a < K else -teacher_heads[task, a - K]
        _fill_covariance(units, C, state, teachers, input_variances, task)
        gradient_moments = compute_gradient_moments(activation, C, c, K, label_noise[task])

        for i in range(K):
            lr = share * unit_lrs[i]
            curvature = 0.0  # ⟨g''_i Δ⟩
            for b in range(K + M):
                derivative[head_offset + i] -= share * head_lr * c[b] * i2(activation, C[i, i], C[b, b], C[i, b])
                curvature += c[b] * stein(activation, C[i, i], C[b, b], C[i, b])[0]

            for b in range(K + M):
                # Unit b's coefficient in ⟨g'_i Δ x⟩.
                coefficient = c[b] * stein(activation, C[i, i], C[b, b], C[i, b])[1] + (curvature if b == i else 0.0)
                for g in range(G):
                    row_offset = (g * K + i) * F
                    part_offset = gram_offset + g * K * K
                    strength = penalty_strength[i, g] if b == i else 0.0
                    M_ib = -lr * (input_variances[task, g] * c[i] * coefficient + strength)
                    for f in range(F):
                        anchor_pull = lr * strength * anchor[g, i, f] if b == i else 0.0
                        derivative[row_offset + f] += M_ib * units[g, b, f] + anchor_pull
                    if b >= K:
                        continue  # A teacher has no remainder.
                    for k in range(K):
                        drift = M_ib * state[part_offset + max(b, k) * K + min(b, k)]
                        derivative[part_offset + i * K + k] += drift
                        derivative[part_offset + k * K + i] += drift
                    N_ib = lr * unit_lrs[b] * c[i] * c[b] * gradient_moments[i, b] / batch_size
                    derivative[part_offset + i * K + b] += N_ib * input_variances[task, g] / G
    return derivative


@register_jitable(forceinline=True, error_model="numpy")
def _fill_covariance(
    units: np.ndarray, C: np.ndarray, state: np.ndarray, teachers: np.ndarray, input_variances: np.ndarray, task: int
) -> None:
    """Fill `units` with the coordinates of the student and the task's teacher, and C with their fields' covariance."""
    G, n_units, F = units.shape
    K = n_units - teachers.shape[2]
    gram_offset = G * K * F
    for a in range(n_units):
        for g in range(G):
            for f in range(F):
                units[g, a, f] = state[(g * K + a) * F + f] if a < K else teachers[g, task, a - K, f]
        for b in range(a + 1):
            covariance = 0.0
            for g in range(G):
                overlap = state[gram_offset + (g * K + a) * K + b] if a < K else 0.0
                for f in range(F):
                    overlap += units[g, a, f] * units[g, b, f]
                covariance += input_variances[task, g] * overlap
            C[a, b] = covariance
            C[b, a] = covariance
