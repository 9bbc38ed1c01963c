"""The order-parameter equations: the limit of SGD as D → ∞ at fixed τ = step/D.

By Stein's lemma the mean gradient of a unit is a combination of units, du_i/dτ = Σ_b M_ib u_b. With the
student split as in the `sgd` engine, into coordinates A and a remainder's Gram matrix P,

    dA/dτ = M [A; teachers] − η·pull (A − anchor),    dP/dτ = M_s P + P M_sᵀ + N,

where M_s is the student's block of M less η·pull on its diagonal, and N is the variance of the gradient.
These are the equations for Q, R and U in other variables. Errors in A reach ε only in second order, and A
does not depend on the teachers still to come, which is what lets a sweep share its first phase.
"""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.integrate import ODEintWarning, odeint

from pentimento.core.kernels import kernel
from pentimento.theory.engines.lesson import RUNAWAY, Diverged, Lesson, Trace, split, trace_of
from pentimento.theory.integrals import RELU, gradient_moments, i2, stein

_RELATIVE, _ABSOLUTE = 1e-8, 1e-13
_ABSOLUTE_RELU = 1e-11  # Its integrals lose digits as two units become parallel.
_LONG_BURST = 0.1  # Replay bursts this long in τ are followed one by one; shorter ones blend in.


def train(lessons: Sequence[Lesson]) -> list[Trace]:
    """Solve each lesson with LSODA, which adapts its step and turns to an implicit method where stiff."""
    return [_solve(lesson) for lesson in lessons]


def _solve(lesson: Lesson) -> Trace:
    (fixed, rest), heads = split(lesson.learner.student), lesson.learner.heads
    units, rules = len(fixed), lesson.rules
    constants = (
        lesson.teachers[..., :-units].copy(),
        lesson.teacher_heads,
        lesson.head_of,
        lesson.noise,
        lesson.rate,
        lesson.head_rate,
        lesson.anchor[:, :-units].copy(),
        lesson.pull[:, 0].copy(),
        rules.activation,
    )
    absolute = _ABSOLUTE_RELU if rules.activation == RELU else _ABSOLUTE
    state = np.concatenate([fixed.ravel(), rest.ravel(), heads.ravel()])
    steps = lesson.steps[1:]
    states = np.tile(state, (len(steps), 1))
    for begin, end, shares in _stretches(lesson):
        inside = (steps > begin) & (steps <= end)
        times = (np.r_[begin, steps[inside], end] - begin) / rules.dim
        with warnings.catch_warnings():
            warnings.simplefilter("error", ODEintWarning)
            try:
                solved = odeint(
                    velocity, state, times, (shares, *constants), rtol=_RELATIVE, atol=absolute, mxstep=10**6
                )
            except (ODEintWarning, OverflowError) as error:
                raise Diverged(lesson) from error
        states[inside], state = solved[1:-1], solved[-1]
    parts = np.split(states, [fixed.size, fixed.size + rest.size], axis=1)
    fixed, rest, heads = (part.reshape(-1, *like.shape) for part, like in zip(parts, (fixed, rest, heads), strict=True))
    return trace_of(lesson, fixed, (rest + rest.mT) / 2, heads, lesson.learner.stream)


def _stretches(lesson: Lesson) -> Iterator[tuple[int, int, np.ndarray]]:
    """Spans of steps over which each task has a constant share of the examples."""
    (begin, end), tasks, rules = lesson.steps[[0, -1]], len(lesson.head_of), lesson.rules
    cycle = rules.period + rules.duration
    if tasks == 1:
        yield begin, end, np.ones(1)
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
    state: np.ndarray, _: float, shares: np.ndarray, teachers: np.ndarray, teacher_heads: np.ndarray,
    head_of: np.ndarray, noise: np.ndarray,
    rate: np.ndarray, head_rate: float, anchor: np.ndarray, pull: np.ndarray, activation: int,
) -> np.ndarray:  # fmt: skip
    """d/dτ of the flattened A, P and heads, when task t supplies `shares[t]` of the examples."""
    for value in state:
        if not abs(value) < RUNAWAY:
            raise OverflowError
    (K, F), M = anchor.shape, teachers.shape[1]
    at_P, at_h = K * F, K * F + K * K
    change = np.zeros(len(state))
    units, C, c = np.empty((K + M, F)), np.empty((K + M, K + M)), np.empty(K + M)

    for task in range(len(shares)):
        share, h = shares[task], at_h + K * head_of[task]
        if share == 0:
            continue
        for a in range(K + M):  # The student's units, then this teacher's: Δ = Σ c_a g(λ_a).
            c[a] = state[h + a] if a < K else -teacher_heads[task, a - K]
            for f in range(F):
                units[a, f] = state[a * F + f] if a < K else teachers[task, a - K, f]
            for b in range(a + 1):
                total = state[at_P + a * K + b] if a < K else 0.0
                for f in range(F):
                    total += units[a, f] * units[b, f]
                C[a, b] = C[b, a] = total
        moments = gradient_moments(activation, C, c, K, noise[task])

        for i in range(K):
            own = -share * rate[i] * pull[i]
            for f in range(F):
                change[i * F + f] -= own * anchor[i, f]
            for b in range(K + M):
                change[h + i] -= share * head_rate * c[b] * i2(activation, C[i, i], C[b, b], C[i, b])
                own -= share * rate[i] * c[i] * c[b] * stein(activation, C[i, i], C[b, b], C[i, b])[0]
            for b in range(K + M):
                along = -share * rate[i] * c[i] * c[b] * stein(activation, C[i, i], C[b, b], C[i, b])[1]
                along += own if b == i else 0.0
                for f in range(F):
                    change[i * F + f] += along * units[b, f]
                for k in range(K if b < K else 0):
                    drift = along * state[at_P + max(b, k) * K + min(b, k)]
                    change[at_P + i * K + k] += drift
                    change[at_P + k * K + i] += drift
            for k in range(K):
                change[at_P + i * K + k] += share * rate[i] * rate[k] * c[i] * c[k] * moments[i, k]
    return change
