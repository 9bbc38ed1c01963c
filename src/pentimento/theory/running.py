"""Taking courses to their ends with an engine: side by side, and piece by piece where they have a schedule."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pentimento.common import InputError
from pentimento.theory.course import Course, recorded_steps
from pentimento.theory.engines.lesson import Lesson, Trace
from pentimento.theory.values import Piece

Train = Callable[[Sequence[Lesson]], list[Trace | None]]

_CHECKS_PER_TAU, _CHECKS_PER_CALL = 10, 200


def run_courses(courses: Sequence[Course], train: Train, *, mark_diverged: bool = False, until: int = -1) -> None:
    """Run every phase, or stop before the phase `until`.

    A course that diverges is an error, or is marked and stands still from that phase on.
    """
    while courses := [course for course in courses if not course.finished and course.phase != until]:
        lessons = [_cut_at_threshold(course, course.lesson_of(course.phase), train) for course in courses]
        plans = [_pieces(course, lesson) for course, lesson in zip(courses, lessons, strict=True)]
        for course, lesson, trace in zip(courses, lessons, _train_plans(plans, train), strict=True):
            if trace is None and not mark_diverged:
                raise _diverged(course)
            if trace is None and course.diverged_in is None:
                course.diverged_in = course.phase
            course.complete(lesson, trace or course.standing(len(lesson.steps) - 1))


def _pieces(course: Course, lesson: Lesson) -> list[Lesson]:
    """The phase as lessons of one rate and mix. Each records its own end, after the phase's steps that fall in it."""
    e, begun, length = course.experiment, course.steps[-1][-1], lesson.steps[-1]
    if course.diverged_in is not None:
        return []
    pieces = [Piece(0), *(e.schedule or ())]
    bounds = np.clip([*(round(piece.start * e.dim) - begun for piece in pieces), length], 0, length)
    return [
        replace(
            course.lesson_of(course.phase, piece) if e.schedule else lesson,
            steps=np.r_[begin, lesson.steps[(lesson.steps > begin) & (lesson.steps <= end)], end],
        )
        for piece, begin, end in zip(pieces, bounds, bounds[1:], strict=False)
        if begin < end
    ]


def _train_plans(plans: list[list[Lesson]], train: Train) -> list[Trace | None]:
    """One trace for each list of lessons, or None if it is empty or diverges."""
    done: dict[int, list[Trace]] = {at: [] for at, plan in enumerate(plans) if plan}
    for turn in range(max(map(len, plans))):
        active = [at for at in done if turn < len(plans[at])]
        lessons = [replace(plans[at][turn], learner=done[at][-1].learner) if turn else plans[at][0] for at in active]
        for at, trace in zip(active, _train_distinct(lessons, train), strict=True):
            if trace is None:
                del done[at]
            else:
                done[at].append(trace)
    return [_joined(done[at]) if at in done else None for at in range(len(plans))]


def _joined(traces: list[Trace]) -> Trace:
    along, overlap, heads = (np.concatenate([trace[part][:-1] for trace in traces]) for part in range(3))
    return Trace(along, overlap, heads, traces[-1].learner)


def _train_distinct(lessons: Sequence[Lesson], train: Train) -> list[Trace | None]:
    """Lessons that must turn out the same, such as the first phases of a sweep over V, are run once."""
    keys = [lesson.fingerprint() for lesson in lessons]
    distinct = dict(zip(keys, lessons, strict=True))
    traces = dict(zip(distinct, train(list(distinct.values())), strict=True))
    return [traces[key] for key in keys]


def _cut_at_threshold(course: Course, lesson: Lesson, train: Train) -> Lesson:
    """Rehearse a lesson to find where its error first meets the threshold, and make it end there."""
    e, task, length = course.experiment, course.phase % course.experiment.tasks, lesson.steps[-1]
    if e.threshold is None or course.diverged_in is not None:
        return lesson
    learner, stride = lesson.learner, max(1, e.dim // _CHECKS_PER_TAU)
    for begin in range(0, length, stride * _CHECKS_PER_CALL):
        steps = np.unique(np.minimum(begin + stride * np.arange(_CHECKS_PER_CALL + 1), length))
        (trace,) = train([replace(lesson, learner=learner, steps=steps)])
        if trace is None:
            break
        met = course.moments(trace).error(course.heads_of(trace))[:, task] <= e.of_task("threshold", task)
        if met.any():
            return replace(lesson, steps=recorded_steps(e, steps[1 + met.argmax()]))
        learner = trace.learner
    return lesson


def _diverged(course: Course) -> InputError:
    e = course.experiment
    return InputError(
        f"The run diverged in task {course.phase % e.tasks + 1} (seed {course.seed}, similarity {e.similarity:g}, "
        f"lr {e.lr:g}). Lower lr or head_lr, or start from smaller weights. --mark-diverged (mark_diverged=True) "
        "marks such runs and carries on."
    )
