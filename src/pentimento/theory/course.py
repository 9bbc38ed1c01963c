"""A run from start to end: its phases, and what happens at each switch. The same for every engine."""

from collections.abc import Mapping

import numpy as np
from scipy.linalg import block_diag

from pentimento.theory.consolidation import pull_after
from pentimento.theory.engines.lesson import Learner, Lesson, Rules, Trace, by_part, record_of, spread
from pentimento.theory.experiment import Experiment
from pentimento.theory.moments import Moments, gram_of, kinds_of, moments_of, of_own_tasks
from pentimento.theory.start import Draw, draw_heads, draw_student, make_start, orthonormalise, widen
from pentimento.theory.values import Piece


class Course:
    """One run. `steps` and `traces` grow by one entry a phase, after a first one for step 0."""

    def __init__(self, experiment: Experiment, seed: int, given: Mapping[str, np.ndarray], full: bool) -> None:
        self.experiment, self.seed, self.full = experiment, seed, full
        self.start = start = make_start(experiment, seed, given, full)
        self.frame, self.teachers, units = start.frame, start.teachers, experiment.student
        self.teacher_coordinates = start.teachers @ start.frame.T  # (tasks, M, G·F)
        self.parts = experiment.variances.shape[1]
        self.diverged_in: int | None = None  # The phase.
        self.streams = Draw.EXAMPLES.generator(seed).integers(2**64, size=1 + experiment.tasks, dtype=np.uint64)
        path = np.zeros((units, experiment.dim if experiment.si else 0))
        self.learner = Learner(start.student, start.heads, int(self.streams[0]), path)
        self.anchor, self.stiffness = np.zeros_like(start.student), np.zeros((units, self.parts))
        self.steps = [np.zeros(1, np.int64)]
        self.traces = [self.standing(1)]

    @property
    def phase(self) -> int:
        """How many phases are done."""
        return len(self.steps) - 1

    @property
    def finished(self) -> bool:
        """Whether every phase is done."""
        return self.phase == self.experiment.tasks * self.experiment.cycles

    def standing(self, records: int) -> Trace:
        """The trace of a learner that does not move."""
        now = *record_of(self.learner.student, self.frame, self.parts), self.learner.heads
        along, overlap, heads = (np.repeat(each[None], records, 0) for each in now)
        return Trace(along, overlap, heads, self.learner)

    def heads_of(self, trace: Trace) -> np.ndarray:
        """Each task's head (n, tasks, K)."""
        return np.broadcast_to(trace.heads, (len(trace.heads), self.experiment.tasks, self.experiment.student))

    def grams(self, trace: Trace, task: int | None = None) -> np.ndarray:
        """The Gram matrices of all units; or their fields' covariances under one task's inputs."""
        variances = np.ones(self.parts) if task is None else self.experiment.variances[task]
        return gram_of(trace.along, trace.overlap, self.teacher_coordinates, variances)

    def moments(self, trace: Trace) -> Moments:
        """The moments from which a trace's errors follow."""
        e = self.experiment
        tasks = range(e.tasks if np.ptp(e.variances, axis=0).any() else 1)
        found = [moments_of(e, self.grams(trace, task), self.start.teacher_heads) for task in tasks]
        return found[0] if len(found) == 1 else of_own_tasks(found)

    def lesson_of(self, phase: int, piece: Piece | None = None) -> Lesson:
        """A phase at its full length, for the learner as it is, with the rate and the mix of a schedule's `piece`."""
        e, task = self.experiment, phase % self.experiment.tasks
        _, lr, shares = piece or Piece(0)
        lr = e.lr if lr is None else lr
        others = range(e.tasks if shares else min(phase, e.tasks) * bool(e.replay_period))
        tasks = np.array([task, *(other for other in others if other != task)])
        replay = (e.replay_period or 1, e.replay_duration) if len(tasks) > 1 else (1, 1)
        order = np.arange(e.student)
        if e.freeze == "important" and phase:
            last = self.traces[-1]
            order = np.argsort(-self.moments(last).importance(self.heads_of(last))[-1, task - 1], kind="stable")
        rate = np.full(e.student, lr)
        rate[order[: e.of_task("frozen", task)]] = 0
        student_kind, teacher_kinds = kinds_of(e)
        anchor, stiffness = self.anchor, self.stiffness
        if e.weight_decay:  # It is one more quadratic, centred on zero.
            stiffness = stiffness + e.weight_decay
            anchor = anchor * spread(self.stiffness / stiffness, anchor.shape[1])
        return Lesson(
            learner=self.learner,
            rules=Rules(e.dim, student_kind, *replay, e.labels == "sign", e.batch_size, e.examples or 0),
            steps=recorded_steps(e, e.length(task)),
            frame=self.frame,
            teachers=self.teachers[tasks],
            teacher_heads=self.start.teacher_heads[tasks],
            teacher_kinds=teacher_kinds[tasks],
            head_of=tasks % len(self.learner.heads),
            noise=np.array([e.of_task("noise", each) for each in tasks]),
            input_noise=np.array([e.of_task("input_noise", each) for each in tasks]),
            training_sets=self.streams[1 + tasks],
            rate=rate,
            head_rate=0.0 if e.heads == "fixed" else lr if e.head_lr is None else e.head_lr,
            anchor=anchor,
            stiffness=stiffness,
            variances=e.variances[tasks],
            mix=np.array(shares)[tasks] / sum(shares) if shares else np.zeros(0),
        )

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
            student = self._redrawn()
            heads = heads if e.heads == "fixed" else draw_heads(e, self.seed, self.phase)
        if e.copy_head and self.phase < len(heads):
            heads = heads.copy()
            heads[self.phase] = heads[self.phase - 1]
        self.learner = Learner(student, heads, stream, np.zeros_like(path))

    def _redrawn(self) -> np.ndarray:
        e, students = self.experiment, []
        for part, (frame, anchor) in enumerate(zip(self._frames(), by_part(self.anchor, self.parts), strict=True)):
            held = np.vstack([frame, anchor]) if e.consolidates else frame
            students.append(draw_student(e, self.seed, self.phase, held, self.full, part))
        return np.hstack(students) / np.sqrt(self.parts)

    def _frames(self) -> list[np.ndarray]:
        """Each part's own."""
        return [np.vsplit(columns, self.parts)[part] for part, columns in enumerate(by_part(self.frame, self.parts))]

    def _consolidate(self, student: np.ndarray, added: np.ndarray) -> np.ndarray:
        """Merge a new penalty with the old: quadratics sum to one, centred on their weighted mean."""
        before = spread(self.stiffness, added.shape[1])
        self.stiffness = before + added
        share = np.divide(before, self.stiffness, out=np.zeros_like(before), where=self.stiffness > 0)
        self.anchor = student + spread(share, student.shape[1]) * (self.anchor - student)
        if self.full:
            return student
        count, size = len(self.frame) // self.parts, len(self.frame) // self.parts + 2 * len(student)
        parts = by_part(np.vstack([self.anchor, student]), self.parts)
        rows = [widen(np.hstack([each[:, :count], orthonormalise(each[:, count:])[0]]), size) for each in parts]
        self.frame = block_diag(*(widen(frame, size) for frame in self._frames()))
        self.teachers = np.concatenate(list(widen(by_part(self.teachers, self.parts), size)), -1)
        self.anchor, student = np.vsplit(np.hstack(rows), 2)
        return student


def recorded_steps(experiment: Experiment, length: int) -> np.ndarray:
    """0, then the same number of steps whatever the length, so a short phase repeats some."""
    early = experiment.points // 2
    late = experiment.points - early
    logarithmic = np.geomspace(max(1, min(experiment.dim / 10, length / 1000)), length, early, endpoint=False)
    steps = np.r_[logarithmic, np.linspace(length / late, length, late)[:-1], length, experiment.horizons]
    return np.r_[0, np.sort(steps.round().clip(1, length))].astype(np.int64)
