"""A run from start to end: its phases, and what happens at each switch. The same for every engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from pentimento.core.errors import InputError
from pentimento.theory.consolidation import pull_after
from pentimento.theory.engines.lesson import Diverged, Learner, Lesson, Rules, Trace
from pentimento.theory.experiment import Experiment
from pentimento.theory.moments import Moments, gram_of, kinds_of, moments_of
from pentimento.theory.start import Draw, draw_heads, draw_student, make_start, orthonormalise, widen

Train = Callable[[Sequence[Lesson]], list[Trace]]

_CHECKS_PER_TAU, _CHECKS_PER_CALL = 10, 200


class Course:
    """One run. `steps` and `traces` grow by one entry a phase, after a first one for step 0."""

    def __init__(self, experiment: Experiment, seed: int, given: Mapping[str, np.ndarray], full: bool) -> None:
        self.experiment, self.seed, self.full = experiment, seed, full
        self.start = start = make_start(experiment, seed, given, full)
        self.frame, self.teachers, units = start.frame, start.teachers, experiment.student
        self.teacher_coordinates = start.teachers @ start.frame.T  # (tasks, M, F)
        self.streams = Draw.EXAMPLES.generator(seed).integers(2**64, size=1 + experiment.tasks, dtype=np.uint64)
        path = np.zeros((units, experiment.dim if experiment.si else 0))
        self.learner = Learner(start.student, start.heads, int(self.streams[0]), path)
        self.anchor, self.pull = np.zeros_like(start.student), np.zeros((units, 1))
        along, overlap = start.student @ start.frame.T, start.student @ start.student.T
        self.steps = [np.zeros(1, np.int64)]
        self.traces = [Trace(along[None], overlap[None], start.heads[None], self.learner)]

    @property
    def phase(self) -> int:
        """How many phases are done."""
        return len(self.steps) - 1

    @property
    def finished(self) -> bool:
        """Whether every phase is done."""
        return self.phase == self.experiment.tasks * self.experiment.cycles

    def heads_of(self, trace: Trace) -> np.ndarray:
        """Each task's head (n, tasks, K)."""
        return np.broadcast_to(trace.heads, (len(trace.heads), self.experiment.tasks, self.experiment.student))

    def moments(self, trace: Trace) -> Moments:
        """The moments from which a trace's errors follow."""
        grams = gram_of(trace.along, trace.overlap, self.teacher_coordinates)
        return moments_of(self.experiment, grams, self.start.teacher_heads)

    def next_lesson(self) -> Lesson:
        """The coming phase, at its full length."""
        e, task = self.experiment, self.phase % self.experiment.tasks
        earlier = [old for old in range(min(self.phase, e.tasks)) if old != task and e.replay_period]
        tasks = np.array([task, *earlier])
        replay = (e.replay_period or 1, e.replay_duration) if earlier else (1, 1)
        order = np.arange(e.student)
        if e.freeze == "important" and self.phase:
            last = self.traces[-1]
            order = np.argsort(-self.moments(last).importance(self.heads_of(last))[-1, task - 1], kind="stable")
        rate = np.full(e.student, e.lr)
        rate[order[: e.of_task("frozen", task)]] = 0
        student_kind, teacher_kinds = kinds_of(e)
        return Lesson(
            learner=self.learner,
            rules=Rules(e.dim, student_kind, *replay, e.labels == "sign", e.batch_size, e.examples or 0),
            steps=_recorded_steps(e, e.length(task)),
            frame=self.frame,
            teachers=self.teachers[tasks],
            teacher_heads=self.start.teacher_heads[tasks],
            teacher_kinds=teacher_kinds[tasks],
            head_of=tasks % len(self.learner.heads),
            noise=np.array([e.of_task("noise", each) for each in tasks]),
            input_noise=np.array([e.of_task("input_noise", each) for each in tasks]),
            training_sets=self.streams[1 + tasks],
            rate=rate,
            head_rate=0.0 if e.heads == "fixed" else e.lr if e.head_lr is None else e.head_lr,
            anchor=self.anchor,
            pull=self.pull,
        )

    def cut_at_threshold(self, lesson: Lesson, train: Train) -> Lesson:
        """Rehearse a lesson to find where its error first meets the threshold, and make it end there."""
        e, task, length = self.experiment, self.phase % self.experiment.tasks, lesson.steps[-1]
        learner, stride = lesson.learner, max(1, e.dim // _CHECKS_PER_TAU)
        for begin in range(0, length, stride * _CHECKS_PER_CALL):
            steps = np.unique(np.minimum(begin + stride * np.arange(_CHECKS_PER_CALL + 1), length))
            (trace,) = _train_distinct([self], [replace(lesson, learner=learner, steps=steps)], train)
            met = self.moments(trace).error(self.heads_of(trace))[:, task] <= e.of_task("threshold", task)
            if met.any():
                return replace(lesson, steps=_recorded_steps(e, steps[1 + met.argmax()]))
            learner = trace.learner
        return lesson

    def complete(self, lesson: Lesson, trace: Trace) -> None:
        """Keep a phase's records, then make the switch: consolidate, re-initialise, copy the head."""
        e = self.experiment
        self.steps.append(self.steps[-1][-1] + lesson.steps[1:])
        self.traces.append(trace)
        if self.finished:
            return
        student, heads, stream, path = trace.learner
        if e.consolidates:
            added = pull_after(e, lesson, trace.learner, Draw.FISHER.generator(self.seed, self.phase))
            student = self._consolidate(student, added)
        if e.reinitialise:
            held = np.vstack([self.frame, self.anchor]) if e.consolidates else self.frame
            student = draw_student(e, self.seed, self.phase, held, self.full)
            heads = heads if e.heads == "fixed" else draw_heads(e, self.seed, self.phase)
        if e.copy_head and self.phase < len(heads):
            heads = heads.copy()
            heads[self.phase] = heads[self.phase - 1]
        self.learner = Learner(student, heads, stream, np.zeros_like(path))

    def _consolidate(self, student: np.ndarray, added: np.ndarray) -> np.ndarray:
        """Merge a new penalty with the old: quadratics sum to one, centred on their weighted mean."""
        total = self.pull + added
        share = np.divide(self.pull, total, out=np.zeros_like(total), where=total > 0)
        self.anchor, self.pull = student + share * (self.anchor - student), total
        if self.full:
            return student
        count, rows = len(self.frame), np.vstack([self.anchor, student])
        size = count + len(rows)
        rows = widen(np.hstack([rows[:, :count], orthonormalise(rows[:, count:])[0]]), size)
        self.frame, self.teachers = widen(self.frame, size), widen(self.teachers, size)
        self.anchor, student = np.vsplit(rows, 2)
        return student


def run_courses(courses: Sequence[Course], train: Train) -> None:
    """Take courses to their ends, phase by phase, so that an engine can run them side by side."""
    while courses := [course for course in courses if not course.finished]:
        lessons = [course.next_lesson() for course in courses]
        for index, course in enumerate(courses):
            if course.experiment.threshold is not None:
                lessons[index] = course.cut_at_threshold(lessons[index], train)
        for course, lesson, trace in zip(courses, lessons, _train_distinct(courses, lessons, train), strict=True):
            course.complete(lesson, trace)


def _train_distinct(courses: Sequence[Course], lessons: Sequence[Lesson], train: Train) -> list[Trace]:
    """Lessons that must turn out the same, such as the first phases of a sweep over V, are run once."""
    keys = [lesson.fingerprint() for lesson in lessons]
    distinct = dict(zip(keys, lessons, strict=True))
    try:
        traces = dict(zip(distinct, train(list(distinct.values())), strict=True))
    except Diverged as error:
        course = courses[lessons.index(error.lesson)]
        e = course.experiment
        raise InputError(
            f"The run diverged in task {course.phase % e.tasks + 1} (seed {course.seed}, similarity "
            f"{e.similarity:g}, lr {e.lr:g}). Lower lr or head_lr, or start from smaller weights."
        ) from None
    return [traces[key] for key in keys]


def _recorded_steps(experiment: Experiment, length: int) -> np.ndarray:
    """0, then the same number of steps whatever the length, so a short phase repeats some."""
    early = experiment.points // 2
    late = experiment.points - early
    logarithmic = np.geomspace(max(1, min(experiment.dim / 10, length / 1000)), length, early, endpoint=False)
    steps = np.r_[logarithmic, np.linspace(length / late, length, late)[:-1], length, experiment.horizons]
    return np.r_[0, np.sort(steps.round().clip(1, length))].astype(np.int64)
