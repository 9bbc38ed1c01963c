"""Online SGD on real weights: the ground truth, at a cost proportional to D."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.extending import register_jitable

from pentimento.common.kernels import kernel
from pentimento.theory.engines.lesson import Learner, Lesson, Trace, record_of, sane, spread, task_at
from pentimento.theory.engines.sampling import bits, normal
from pentimento.theory.integrals import ERF, RELU

_REORDER = {"reassoc", "contract"}  # Lets sums be vectorised, and leaves NaN and infinity their meaning.
_WORK_PER_CALL = 10**8  # Compiled code cannot be interrupted, so it returns after about this many inputs.


def train(lessons: Sequence[Lesson]) -> list[Trace | None]:
    """Run lessons one after another."""
    return [_train(lesson) for lesson in lessons]


def _train(lesson: Lesson) -> Trace | None:
    rules, start = lesson.rules, lesson.learner
    student, heads, path = start.student.copy(), start.heads.copy(), start.path.copy()
    stream = np.array([start.stream], np.uint64)
    kept = spread(lesson.kept(), rules.dim if lesson.stiffness.any() else 0)
    sizes = spread(np.sqrt(lesson.variances), 0 if (lesson.variances == 1).all() else rules.dim)
    inputs, labels = np.empty((rules.batch_size, rules.dim)), np.empty(rules.batch_size)
    teachers = lesson.teachers, lesson.teacher_heads, lesson.teacher_kinds
    source = *teachers, lesson.noise, lesson.input_noise, lesson.training_sets, sizes, lesson.mix
    update = lesson.rate, lesson.head_rate, lesson.anchor, kept, path
    stride = max(1, _WORK_PER_CALL // inputs.size)
    records = []
    for begin, end in zip(lesson.steps, lesson.steps[1:], strict=False):
        for first in range(begin, end, stride):
            span = first, min(first + stride, int(end))
            _advance(*span, stream, student, heads, lesson.head_of, inputs, labels, source, update, rules)
            if not sane(student, heads):
                return None
        records.append((*record_of(student, lesson.frame, lesson.parts), heads.copy()))
    along, overlap, recorded_heads = map(np.array, zip(*records, strict=True))
    return Trace(along, overlap, recorded_heads, Learner(student, heads, int(stream[0]), path))


@kernel()
def _advance(
    begin: int, end: int, streams: np.ndarray, student: np.ndarray, heads: np.ndarray, head_of: np.ndarray,
    inputs: np.ndarray, labels: np.ndarray, source: tuple[np.ndarray, ...], update: Any, rules: Any,
) -> None:  # fmt: skip
    teachers, teacher_heads, teacher_kinds, noise, input_noise, training_sets, sizes, mix = source
    rate, head_rate, anchor, kept, path = update
    for now in range(begin, end):
        task = task_at(now, len(head_of), rules.period, rules.duration, mix)
        for row in range(len(inputs)):
            stream = streams[0]
            if rules.examples:  # An example of a finite set is a stream of its own, so none is stored.
                word, streams[0] = bits(stream)
                stream = bits(training_sets[task] + word % np.uint64(rules.examples))[0]
            x, label = inputs[row], 0.0
            for j in range(len(x)):
                x[j], stream = normal(stream)
            for j in range(sizes.shape[1]):
                x[j] *= sizes[task, j]
            for m in range(teachers.shape[1]):
                output = _activate(teacher_kinds[task], _dot(teachers[task, m], x))[0]
                label += teacher_heads[task, m] * output
            error, stream = normal(stream)
            label += noise[task] * error
            labels[row] = (1.0 if label > 0 else -1.0) if rules.sign_labels else label
            if input_noise[task]:
                for j in range(len(x)):
                    error, stream = normal(stream)
                    x[j] += input_noise[task] * error
            if not rules.examples:
                streams[0] = stream
        step(student, heads[head_of[task]], inputs, labels, rules.activation, rate, head_rate, anchor, kept, path)


@kernel(fastmath=_REORDER)
def step(
    student: np.ndarray, head: np.ndarray, inputs: np.ndarray, labels: np.ndarray, activation: int,
    rate: np.ndarray, head_rate: float, anchor: np.ndarray, kept: np.ndarray, path: np.ndarray,
) -> None:  # fmt: skip
    """One step in place on the mean of ½Δ² over `inputs` (batch, D), then the penalty's proximal step.

    `student` is W/√D. `kept` and `path` are (K, D), or (K, 0) for no penalty and no path integral.
    """
    (units, dim), batch = student.shape, len(inputs)
    outputs, signals = np.empty((batch, units)), np.empty((batch, units))
    for row in range(batch):
        delta = -labels[row]
        for k in range(units):
            outputs[row, k], signals[row, k] = _activate(activation, _dot(student[k], inputs[row]))
            delta += head[k] * outputs[row, k]
        for k in range(units):
            outputs[row, k] *= delta / batch  # Now ∂loss/∂h_k,
            signals[row, k] *= head[k] * delta / batch  # and ∂loss/∂λ_k.
    for k in range(units):
        unit = student[k]
        for j in range(path.shape[1]):
            gradient = 0.0
            for row in range(batch):
                gradient += signals[row, k] * inputs[row, j]
            moved = unit[j] - rate[k] / dim * gradient
            if kept.size:
                moved = anchor[k, j] + kept[k, j] * (moved - anchor[k, j])
            path[k, j] -= gradient * (moved - unit[j])
        for row in range(batch):
            head[k] -= head_rate / dim * outputs[row, k]
            move, x = rate[k] / dim * signals[row, k], inputs[row]
            for j in range(dim):
                unit[j] -= move * x[j]
        for j in range(kept.shape[1]):
            unit[j] = anchor[k, j] + kept[k, j] * (unit[j] - anchor[k, j])


@register_jitable(fastmath=_REORDER)
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@register_jitable
def _activate(kind: int, z: float) -> tuple[float, float]:
    if kind == ERF:
        return math.erf(z / math.sqrt(2)), math.sqrt(2 / math.pi) * math.exp(-z * z / 2)
    return (0.0, 0.0) if kind == RELU and z <= 0 else (z, 1.0)
