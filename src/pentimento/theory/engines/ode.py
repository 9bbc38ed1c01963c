"""The order-parameter equations: the limit of SGD as D → ∞ at fixed τ = step/D.

By Stein's lemma the mean gradient of a unit is a combination of units, du_i/dτ = Σ_b M_ib u_b. With the
student split as in the `sgd` engine, into coordinates A and a remainder's Gram matrix P,

    dA/dτ = M [A; teachers] − η·stiffness (A − anchor),    dP/dτ = M_s P + P M_sᵀ + N,

where M_s is the student's block of M less η·stiffness on its diagonal, and N is the variance of the gradient.
These are the equations for Q, R and U in other variables. Errors in A reach ε only in second order, and A
does not depend on the teachers still to come, which is what lets a sweep share its first phase.

A batch divides N by its size. If the inputs are in G parts, each has its own A and P, its M is multiplied by its
variance s, and its N by s/G. The fields' covariance is the sum of the parts' overlaps, each times its s.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.integrate import ODEintWarning, odeint

from pentimento.common.kernels import kernel
from pentimento.theory.engines.lesson import RUNAWAY, Lesson, Trace, by_part, split, trace_of
from pentimento.theory.integrals import RELU, gradient_moments, i2, stein

_RELATIVE, _ABSOLUTE = 1e-8, 1e-13
_ABSOLUTE_RELU = 1e-11  # Its integrals lose digits as two units become parallel.
_MOST_STEPS = 10**6  # Between two records.
_ABSURD_RATE, _FEW_STEPS = 10, 10_000  # Far above any stable rate, a solver that struggles is given up on early.
_LONG_BURST = 0.1  # Replay bursts this long in τ are followed one by one; shorter ones blend in.


def train(lessons: Sequence[Lesson]) -> list[Trace | None]:
    """Solve each lesson with LSODA, which adapts its step and turns to an implicit method where stiff."""
    return [_solve(lesson) for lesson in lessons]


def state_of(lesson: Lesson) -> np.ndarray:
    """The learner's A, P and heads as one vector."""
    return np.concatenate([*split(by_part(lesson.learner.student, lesson.parts)), lesson.learner.heads], axis=None)


def trace_at(lesson: Lesson, states: np.ndarray) -> Trace | None:
    """The trace of such vectors."""
    like = *split(by_part(lesson.learner.student, lesson.parts)), lesson.learner.heads
    pieces = np.split(states, np.cumsum([each.size for each in like[:2]]), axis=1)
    fixed, rest, heads = (piece.reshape(-1, *each.shape) for piece, each in zip(pieces, like, strict=True))
    return trace_of(lesson, fixed, (rest + rest.mT) / 2, heads, lesson.learner.stream)


def constants_of(lesson: Lesson) -> tuple[Any, ...]:
    """The last arguments of `velocity`, which no schedule changes."""
    units = len(lesson.learner.student)
    teachers, anchor = (by_part(rows, lesson.parts)[..., :-units].copy() for rows in (lesson.teachers, lesson.anchor))
    source = teachers, lesson.teacher_heads, lesson.head_of, lesson.noise, lesson.variances
    return *source, anchor, lesson.stiffness, lesson.rules.activation, lesson.rules.batch_size


def integrate(state: np.ndarray, times: np.ndarray, arguments: tuple[Any, ...]) -> np.ndarray | None:
    """The states at `times`, of which the first is `state`'s; None if it runs away. `arguments` are `velocity`'s."""
    absolute = _ABSOLUTE_RELU if arguments[-2] == RELU else _ABSOLUTE
    most = _MOST_STEPS if max(*arguments[1], arguments[2]) <= _ABSURD_RATE else 200 + _FEW_STEPS // len(times)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ODEintWarning)
        try:
            return odeint(velocity, state, times, arguments, rtol=_RELATIVE, atol=absolute, mxstep=most)
        except (ODEintWarning, OverflowError):
            return None


def _solve(lesson: Lesson) -> Trace | None:
    state, constants, steps = state_of(lesson), constants_of(lesson), lesson.steps[1:]
    states = np.tile(state, (len(steps), 1))
    for begin, end, shares in _stretches(lesson):
        inside = (steps > begin) & (steps <= end)
        times = (np.r_[begin, steps[inside], end] - begin) / lesson.rules.dim
        if (solved := integrate(state, times, (shares, lesson.rate, lesson.head_rate, *constants))) is None:
            return None
        states[inside], state = solved[1:-1], solved[-1]
    return trace_at(lesson, states)


def _stretches(lesson: Lesson) -> Iterator[tuple[int, int, np.ndarray]]:
    """Spans of steps over which each task has a constant share of the examples."""
    (begin, end), tasks, rules = lesson.steps[[0, -1]], len(lesson.head_of), lesson.rules
    cycle = rules.period + rules.duration
    if tasks == 1:
        yield begin, end, np.ones(1)
    elif len(lesson.mix):
        yield begin, end, lesson.mix
    elif rules.duration < max(2, _LONG_BURST * rules.dim):
        yield begin, end, np.r_[rules.period, np.full(tasks - 1, rules.duration / (tasks - 1))] / cycle
    else:
        while begin < end:
            turn, position = divmod(begin, cycle)
            task, until = (0, rules.period) if position < rules.period else (1 + turn % (tasks - 1), cycle)
            stop = min(end, turn * cycle + until)
            yield begin, stop, np.eye(tasks)[task]
            begin = stop


@kernel()
def velocity(
    state: np.ndarray, _: float, shares: np.ndarray, rate: np.ndarray, head_rate: float,
    teachers: np.ndarray, teacher_heads: np.ndarray, head_of: np.ndarray, noise: np.ndarray, variances: np.ndarray,
    anchor: np.ndarray, stiffness: np.ndarray, activation: int, batch_size: int,
) -> np.ndarray:  # fmt: skip
    """d/dτ of the flattened A, P and heads, when task t supplies `shares[t]` of the examples."""
    for value in state:
        if not abs(value) < RUNAWAY:
            raise OverflowError
    (G, K, F), M = anchor.shape, teachers.shape[2]
    at_P, at_h = G * K * F, G * K * (F + K)
    change = np.zeros(len(state))
    units, C, c = np.empty((G, K + M, F)), np.empty((K + M, K + M)), np.empty(K + M)

    for task in range(len(shares)):
        share, h = shares[task], at_h + K * head_of[task]
        if share == 0:
            continue
        for a in range(K + M):  # The student's units, then this teacher's: Δ = Σ c_a g(λ_a).
            c[a] = state[h + a] if a < K else -teacher_heads[task, a - K]
            for g in range(G):
                for f in range(F):
                    units[g, a, f] = state[(g * K + a) * F + f] if a < K else teachers[g, task, a - K, f]
            for b in range(a + 1):
                total = 0.0
                for g in range(G):
                    overlap = state[at_P + (g * K + a) * K + b] if a < K else 0.0
                    for f in range(F):
                        overlap += units[g, a, f] * units[g, b, f]
                    total += variances[task, g] * overlap
                C[a, b] = C[b, a] = total
        moments = gradient_moments(activation, C, c, K, noise[task])

        for i in range(K):
            step, own = share * rate[i], 0.0
            for b in range(K + M):
                change[h + i] -= share * head_rate * c[b] * i2(activation, C[i, i], C[b, b], C[i, b])
                own += c[b] * stein(activation, C[i, i], C[b, b], C[i, b])[0]
            for b in range(K + M):
                towards = c[b] * stein(activation, C[i, i], C[b, b], C[i, b])[1] + (own if b == i else 0.0)
                for g in range(G):
                    A, P = (g * K + i) * F, at_P + g * K * K
                    along = -step * (variances[task, g] * c[i] * towards + (stiffness[i, g] if b == i else 0.0))
                    for f in range(F):
                        restoring = step * stiffness[i, g] * anchor[g, i, f] if b == i else 0
                        change[A + f] += along * units[g, b, f] + restoring
                    for k in range(K if b < K else 0):
                        drift = along * state[P + max(b, k) * K + min(b, k)]
                        change[P + i * K + k] += drift
                        change[P + k * K + i] += drift
                    if b < K:
                        jitter = step * rate[b] * c[i] * c[b] * moments[i, b] / batch_size
                        change[P + i * K + b] += jitter * variances[task, g] / G
    return change
