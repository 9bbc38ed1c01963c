"""Online SGD at finite D, exactly, without the weights.

Write the student as coordinates A in the fixed frame, plus a remainder with Gram matrix P = LLᵀ. An input
matters only through its coordinates z in the frame, its coordinates y in the remainder's span, and the
squared length χ² of what is left of it. With b = Ly and a = −(η/D) h g'(Az + b) Δ, one step is

    A ← A + a zᵀ,    P ← P + a bᵀ + b aᵀ + (|y|² + χ²) a aᵀ.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pentimento.common.kernels import kernel
from pentimento.theory.engines.activations import activate
from pentimento.theory.engines.draws import box_muller
from pentimento.theory.engines.lanes import aligned, as_lanes, fma, if_above, sqrt
from pentimento.theory.engines.lesson import Lesson, Trace, sane, split, task_at, trace_of

LANES = 32
_WIDTHS = {1: 1, 3: 16, 17: LANES}  # From so many runs on, so many lanes are quickest.
_BLOCK = 16  # Steps whose random numbers are drawn together.


def train(lessons: Sequence[Lesson]) -> list[Trace | None]:
    """Run lessons, those of the same shape side by side in SIMD lanes."""
    alike = defaultdict(list)
    for lesson in lessons:
        shapes = lesson.teachers.shape, lesson.learner.student.shape, lesson.learner.heads.shape
        noisy = bool(lesson.noise.any())
        layout = np.r_[lesson.steps, lesson.head_of, lesson.teacher_kinds].tobytes(), lesson.mix.tobytes()
        alike[lesson.rules, shapes, noisy, layout].append(lesson)
    traces: dict[Lesson, Trace | None] = {}
    for waiting in alike.values():
        while waiting:
            width = max(width for runs, width in _WIDTHS.items() if len(waiting) >= runs)
            group, waiting = waiting[:width], waiting[width:]
            traces.update(zip(group, _train_together(group, width), strict=True))
    return [traces[lesson] for lesson in lessons]


def _train_together(group: list[Lesson], width: int) -> list[Trace | None]:
    first, rules = group[0], group[0].rules
    units, size = first.learner.student.shape

    def per_lane(lesson: Lesson) -> tuple[Any, ...]:
        kept = lesson.kept()
        return (
            *split(lesson.learner.student),
            lesson.learner.heads,
            lesson.teachers[..., :-units],
            lesson.teacher_heads,
            lesson.noise,
            -np.append(lesson.rate, lesson.head_rate) / rules.dim,
            kept[:, 0],
            (1 - kept) * lesson.anchor[:, :-units],
        )

    padded = group + [first] * (width - len(group))
    arrays = [aligned(np.stack(part, axis=-1)) for part in zip(*map(per_lane, padded), strict=True)]
    streams = aligned(np.array([[lesson.learner.stream for lesson in padded]], np.uint64))
    scratch = aligned(np.zeros((_BLOCK, size + 4, width))), aligned(np.zeros((units + 5, units, width)))
    settings = (*rules[:4], bool(first.noise.any()), first.head_of, first.mix, first.teacher_kinds, (0,) * width)
    arguments: list[Any] = [streams, *arrays, *scratch, *settings]
    records = [np.full((len(first.steps) - 1, *array.shape), np.nan) for array in arrays[:3]]
    for index, (begin, end) in enumerate(zip(first.steps, first.steps[1:], strict=False)):
        _advance(begin, end, *arguments)
        for record, array in zip(records, arrays, strict=False):
            record[index] = array
        if not sane(arrays[1]) and not any(sane(arrays[1][..., lane]) for lane in range(len(group))):
            break

    traces = []
    for lane, lesson in enumerate(group):
        fixed, lower, heads = (np.ascontiguousarray(record[..., lane]) for record in records)
        rest = np.tril(lower) + np.tril(lower, -1).mT if sane(lower) else lower
        traces.append(trace_of(lesson, fixed[:, None], rest[:, None], heads, int(streams[0, lane])))
    return traces


@kernel()
def _advance(
    begin: int, end: int, streams: Any,
    fixed: Any, rest: Any, heads: Any, teachers: Any, teacher_heads: Any, noise: Any,
    rates: Any, kept: Any, drawn: Any, draws: Any, scratch: Any,
    dim: int, activation: int, period: int, duration: int,
    noisy: bool, head_of: Any, mix: Any, teacher_kinds: Any, width: Any,
) -> None:  # fmt: skip
    """Take steps `begin` to `end` in place. Only the lower triangle of P is kept up."""
    A, P, h = as_lanes(fixed, width), as_lanes(rest, width), as_lanes(heads, width)
    B, v, sigma = as_lanes(teachers, width), as_lanes(teacher_heads, width), as_lanes(noise, width)
    rate, keep, toward = as_lanes(rates, width), as_lanes(kept, width), as_lanes(drawn, width)
    x, work = as_lanes(draws, width), as_lanes(scratch, width)
    (K, F), M = A.shape, B.shape[1]
    L, inverse, b, g, slope, a = work[:K], work[K], work[K + 1], work[K + 2], work[K + 3], work[K + 4]
    penalised = (kept != 1).any()

    for block in range(begin, end, _BLOCK):
        count = min(_BLOCK, end - block)
        box_muller(draws, count, streams, dim, noisy, width)
        for s in range(count):
            task = task_at(block + s, len(head_of), period, duration, mix)
            head = np.uint64(head_of[task])
            label, outside = sigma[task] * x[s, F + K + 1], x[s, F + K]
            for m in range(M):
                field = B[task, m, 0] * x[s, 0]
                for f in range(1, F):
                    field = fma(B[task, m, f], x[s, f], field)
                label = fma(v[task, m], activate(teacher_kinds[task], field)[0], label)

            delta = 0.0 - label
            for i in range(K):
                field = A[i, 0] * x[s, 0]
                for f in range(1, F):
                    field = fma(A[i, f], x[s, f], field)
                # Row i of the Cholesky factor. A pivot lost in rounding is zero, so P may be singular.
                pivot, own = P[i, i], sigma[task] * 0.0
                for k in range(i):
                    entry = P[i, k]
                    for j in range(k):
                        entry = entry - L[i, j] * L[k, j]
                    L[i, k] = entry = entry * inverse[k]
                    pivot, own = pivot - entry * entry, fma(entry, x[s, F + k], own)
                root = sqrt(pivot)
                if i + 1 < K:
                    inverse[i] = if_above(pivot, 1e-14 * P[i, i] + 1e-300, root * (1.0 / pivot), 0.0)
                b[i] = own = fma(if_above(pivot, 0.0, root, 0.0), x[s, F + i], own)
                g[i], slope[i] = activate(activation, field + own)
                delta, outside = fma(h[head, i], g[i], delta), fma(x[s, F + i], x[s, F + i], outside)

            for i in range(K):
                a[i] = move = rate[i] * h[head, i] * slope[i] * delta
                h[head, i] = fma(rate[K] * g[i], delta, h[head, i])
                reach = fma(move, outside, b[i])
                for k in range(i + 1):
                    P[i, k] = fma(reach, a[k], fma(move, b[k], P[i, k]))
                for f in range(F):
                    A[i, f] = fma(move, x[s, f], A[i, f])

            for i in range(K if penalised else 0):  # The penalty's proximal step.
                for k in range(i + 1):
                    P[i, k] = P[i, k] * (keep[i] * keep[k])
                for f in range(F):
                    A[i, f] = fma(A[i, f], keep[i], toward[i, f])
