"""The one description of a teacher-student experiment that all engines read."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from difflib import get_close_matches
from itertools import pairwise
from typing import Any

import numpy as np

from pentimento.common import InputError
from pentimento.theory.validation import Choice, ListOf, Piece, Range

MAX_STEPS = 10**15
"""Up to here a float holds every step exactly."""
_DEFAULT_TIME = 1500
"""The length of a task in τ, as in Fig. 3 of Lee et al."""


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A two-layer student learns two-layer teachers, one after another, by online SGD on ½Δ².

    A network computes Σ_k h_k g(w_k·x/√D) for x ~ N(0, I). The defaults are the set-up of Fig. 3 of
    Lee et al. (2022). A setting marked "per task" takes one value, or one for each task.

    Attributes:
        dim: The input dimension D. Time is τ = step/D.
        student, teacher: The number of hidden units in the student, and in each teacher.
        tasks: The number of teachers.
        activation: "erf" (meaning erf(z/√2)), "relu" or "linear".
        teacher_activation: Per task, the teacher's activation, if it is not the student's.
        similarity: V. Each teacher's weights are V times the previous one's plus √(1 − V²) times new ones.
        similarities: In place of `similarity`, a symmetric matrix with that of every pair of teachers.
        order: The teachers, numbered from 1, in the order in which they are learned. Everything else that is per
            task, results included, goes by place in that order.
        input_similarity: c. Each task has a part of the inputs of its own, and the others' have the variance c for it.
            The mean variance stays 1. At 1 all tasks have the same inputs, and at 0 they share none.
        input_variances: In its place: for each task, the variances of any number of equal parts of the inputs.
        relation: "rotation" takes new weights that are exactly orthonormal, so overlaps are exactly V.
            "interpolation" takes Gaussian ones (the paper's eq. 61), so overlaps stray by about 1/√D.
        shared_units: How many units each teacher copies unchanged from the one before.
        readout_similarity: The cosine between successive teachers' heads.
        teacher_head: The first teacher's head: "ones", random "signs", or "normal".
        init_variance, head_variance: Of the student's first weights and heads. The heads follow the weights.
        spare_scale: An unequal start. It scales the weights and the first head of all units but the first M.
        heads: "separate" for each task, one "shared" by all, or "fixed" at 1 (a soft committee).
        copy_head: Start each new task's head as a copy of the last one trained.
        lr, head_lr: η and η_h. A weight moves by η times its gradient, a head by η_h/D times. η_h follows η.
        schedule: Pieces `(start, lr, mix)`, or mappings with those keys. From the time `start`, in τ since the run
            began, the rate is `lr`, and the tasks share the examples in the proportions `mix`. `None` leaves either as
            the other settings have it.
        weight_decay: κ in the penalty (κ/2D) |w|² on each unit's first-layer weights.
        frozen: Per task, how many units keep their first-layer weights.
        freeze: Whether those are the "first" units, or the most "important" for the task just left.
        noise: Per task, the standard deviation of noise added to training labels.
        input_noise: Per task, that of noise added to the student's training inputs.
        labels: The teacher's "output", or its "sign".
        batch_size: Examples per step. The loss is their mean.
        examples: The size of each task's training set; by default every example is new.
        time, steps: Per task, its length in τ (1,500 by default) or in steps. Give one of the two.
        threshold: Per task, an error at which it ends early. It is checked every 0.1 τ.
        cycles: How many times the whole sequence of tasks is run.
        ewc: λ in the penalty (λ/2) Σ F (w − w*)² on the first layer.
        fisher: F is the "model" Fisher ⟨(∂φ/∂w)²⟩, or the "empirical" one ⟨Δ² (∂φ/∂w)²⟩.
        fisher_samples: Estimate F for each weight from this many inputs, not exactly for each unit.
        l2: λ for a plain anchor, F = 1/D.
        node: λ for an anchor weighted by the unit's head, F = h²/D.
        si, si_damping: λ and ξ for synaptic intelligence, F = ω/((w_end − w_start)² + ξ).
        replay_period, replay_duration: After every `replay_period` new examples, replay this many old ones.
        reinitialise: Draw the student and its heads afresh at each switch.
        points: How many times each task is recorded: half evenly spaced, half logarithmically.
        horizons: Numbers of steps after each switch at which to report forgetting and transfer.
    """

    dim: int = 1000
    student: int = 2
    teacher: int = 1
    tasks: int = 2
    activation: str = "erf"
    teacher_activation: str | tuple[str, ...] | None = None
    similarity: float = 0.5
    relation: str = "rotation"
    shared_units: int = 0
    readout_similarity: float = 1.0
    teacher_head: str = "ones"
    init_variance: float = 0.001
    head_variance: float | None = None
    spare_scale: float = 1.0
    heads: str = "separate"
    copy_head: bool = False
    lr: float = 0.1
    head_lr: float | None = None
    frozen: int | tuple[int, ...] = 0
    freeze: str = "first"
    noise: float | tuple[float, ...] = 0.0
    input_noise: float | tuple[float, ...] = 0.0
    labels: str = "output"
    batch_size: int = 1
    examples: int | None = None
    time: float | tuple[float, ...] | None = None
    steps: int | tuple[int, ...] | None = None
    threshold: float | tuple[float, ...] | None = None
    cycles: int = 1
    ewc: float = 0.0
    fisher: str = "model"
    fisher_samples: int | None = None
    l2: float = 0.0
    node: float = 0.0
    si: float = 0.0
    si_damping: float = 0.1
    replay_period: int | None = None
    replay_duration: int = 1
    reinitialise: bool = False
    points: int = 100
    horizons: tuple[int, ...] = ()
    similarities: tuple[tuple[float, ...], ...] | None = None
    order: tuple[int, ...] | None = None
    input_similarity: float = 1.0
    input_variances: tuple[tuple[float, ...], ...] | None = None
    schedule: tuple[Any, ...] | None = None
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_unset = value is None and field.default is None
            if not is_unset:
                object.__setattr__(self, field.name, self._check_setting(field.name, value))
        self._check_lengths()
        self._check_units()
        if self.replay_duration != 1 and self.replay_period is None:
            raise InputError("replay_duration needs a replay_period.")
        self._check_task_relations()
        self._check_input_parts()
        self._check_schedule()

    def get_for_task(self, name: str, task: int) -> Any:
        """Return the value that a per-task setting has for one task, counted from 0."""
        value = getattr(self, name)
        return value[task] if isinstance(value, tuple) else value

    def count_steps(self, task: int) -> int:
        """Return the most steps that a task is trained for in one phase."""
        if self.steps is not None:
            return self.get_for_task("steps", task)
        time = _DEFAULT_TIME if self.time is None else self.get_for_task("time", task)
        return round(self.dim * time)

    @property
    def total_steps(self) -> int:
        """The most steps that the whole run takes."""
        return self.cycles * sum(self.count_steps(task) for task in range(self.tasks))

    @property
    def consolidates(self) -> bool:
        """Whether any penalty ties the student to its earlier weights."""
        return bool(self.ewc or self.l2 or self.node or self.si)

    @property
    def variances(self) -> np.ndarray:
        """Each task's variance in each of G equal parts of the inputs, (tasks, G)."""
        if self.input_variances is not None:
            return np.array(self.input_variances)
        if self.input_similarity == 1:
            return np.ones((self.tasks, 1))
        return self.input_similarity + (1 - self.input_similarity) * self.tasks * np.eye(self.tasks)

    @property
    def n_parts(self) -> int:
        """G, the number of equal parts of the inputs that have variances of their own."""
        return self.variances.shape[1]

    def _check_setting(self, name: str, value: Any) -> Any:
        """Check one setting alone, and return it as plain Python numbers, words and tuples."""
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if name == "replay_period" and value == 0:
            raise InputError("replay_period must be at least 1, not 0. For no replay, give none (None in Python).")
        rule = _RULES[name]
        if isinstance(rule, ListOf):
            return rule.check(name, value)
        is_sequence = isinstance(value, list | tuple | range)
        if name == "horizons":
            horizons = value if is_sequence else [value]
            return tuple(sorted({rule.check(name, horizon) for horizon in horizons}))
        if not is_sequence:
            return rule.check(name, value)
        if name not in _PER_TASK:
            raise InputError(f"{name} takes one value, not {value!r}. To run several, put them in the sweep.")
        if len(value) != self.tasks:
            raise InputError(
                f"{name} has {len(value)} values for {self.tasks} tasks. Give a single value, or one for each task."
            )
        return tuple(rule.check(name, item) for item in value)

    def _count_independent_units(self) -> int:
        """Count the units of the student, its anchors and the teachers. Each needs a dimension of its own."""
        n_anchors = self.student if self.consolidates else 0
        return self.student + n_anchors + self.tasks * self.teacher

    def _check_lengths(self) -> None:
        if self.time is not None and self.steps is not None:
            raise InputError("Give the length of a task as time or as steps, not both.")
        lengths = [self.count_steps(task) for task in range(self.tasks)]
        if min(lengths) < 1 or self.total_steps > MAX_STEPS:
            raise InputError(
                f"Tasks of {lengths} steps cannot be run. Each task needs at least 1 step, and the total must not "
                f"exceed {MAX_STEPS:.0e}."
            )
        # Horizons are counted from a switch, so the first task limits them only if it is the only one.
        shortest = min(lengths[1:] or lengths)
        if self.horizons and self.horizons[-1] > shortest:
            raise InputError(f"The horizon {self.horizons[-1]} lies beyond a task of {shortest} steps.")

    def _check_units(self) -> None:
        n_units = self._count_independent_units()
        if self.dim < n_units:
            anchors = ", as many anchors" if self.consolidates else ""
            raise InputError(
                f"dim is {self.dim}, smaller than the {n_units} units it must hold: "
                f"{self.student} in the student{anchors} and {self.teacher} in each of {self.tasks} teachers."
            )
        if self.shared_units > self.teacher:
            raise InputError(
                f"shared_units is {self.shared_units}, but a teacher has only {self.teacher} hidden units."
            )
        n_frozen = max(self.get_for_task("frozen", task) for task in range(self.tasks))
        if n_frozen > self.student:
            raise InputError(f"frozen is {n_frozen}, but the student has {self.student} units.")
        if self.teacher == 1 and abs(self.readout_similarity) != 1:
            raise InputError(
                f"With one teacher unit, readout_similarity must be 1 or -1, not {self.readout_similarity}."
            )

    def _check_task_relations(self) -> None:
        if self.order is not None and sorted(self.order) != list(range(1, self.tasks + 1)):
            raise InputError(f"order must have each of the numbers 1 to {self.tasks} once, not {list(self.order)}.")
        if self.similarities is None:
            return
        if {len(self.similarities), *map(len, self.similarities)} != {self.tasks}:
            raise InputError(f"similarities must be {self.tasks} by {self.tasks}, since tasks is {self.tasks}.")
        matrix = np.array(self.similarities)
        if not (np.allclose(matrix, matrix.T) and np.allclose(matrix.diagonal(), 1)):
            raise InputError("similarities must be symmetric, with 1 on its diagonal.")
        lowest_eigenvalue = np.linalg.eigvalsh(matrix)[0]
        if lowest_eigenvalue < -1e-9:
            raise InputError(
                "No teachers can have these similarities, because the matrix has the negative eigenvalue "
                f"{lowest_eigenvalue:.3g}."
            )

    def _check_input_parts(self) -> None:
        if self.input_variances is not None:
            row_lengths = {len(row) for row in self.input_variances}
            if len(self.input_variances) != self.tasks or len(row_lengths) > 1:
                raise InputError(f"input_variances needs {self.tasks} rows of equal length, one for each task.")
            if self.input_similarity != 1:
                raise InputError("Give input_similarity or input_variances, not both.")
        n_parts = self.n_parts
        min_dim = n_parts * self._count_independent_units()
        if self.dim % n_parts or self.dim < min_dim:
            raise InputError(
                f"The inputs are divided into {n_parts} equal parts, so dim must be a multiple of {n_parts}, and at "
                f"least {min_dim}."
            )

    def _check_schedule(self) -> None:
        if not self.schedule:
            return
        if any(earlier.start >= later.start for earlier, later in pairwise(self.schedule)):
            raise InputError("The start times of a schedule's pieces must increase.")
        if any(piece.mix is not None and len(piece.mix) != self.tasks for piece in self.schedule):
            raise InputError(f"A mix in the schedule needs a share for each of the {self.tasks} tasks.")
        if self.threshold is not None:
            raise InputError("A schedule has fixed start times, so it cannot be combined with a threshold.")
        last_start = self.schedule[-1].start
        end = self.total_steps / self.dim
        if last_start >= end:
            raise InputError(f"The schedule has a piece that starts at {last_start:g}, but the run ends at {end:g}.")


def to_cell_settings(experiment: Experiment) -> dict[str, Any]:
    """Return the settings as a sweep's cell has them.

    Those after `horizons` are left out at their defaults, so that adding a setting changes no stored cell's key.
    """
    optional_names = SETTINGS[SETTINGS.index("horizons") + 1 :]
    return {
        name: value
        for name, value in asdict(experiment).items()
        if name not in optional_names or value != getattr(Experiment, name)
    }


_PER_TASK = ("teacher_activation", "frozen", "noise", "input_noise", "time", "steps", "threshold")
_RULES: dict[str, Any] = {
    **dict.fromkeys(["activation", "teacher_activation"], Choice(("erf", "relu", "linear"))),
    **dict.fromkeys(["copy_head", "reinitialise"], Choice((True, False))),
    "relation": Choice(("rotation", "interpolation")),
    "teacher_head": Choice(("ones", "signs", "normal")),
    "heads": Choice(("separate", "shared", "fixed")),
    "freeze": Choice(("first", "important")),
    "labels": Choice(("output", "sign")),
    "fisher": Choice(("model", "empirical")),
    **dict.fromkeys(["student", "teacher", "tasks"], Range(int, 1, 1024)),
    **dict.fromkeys(["shared_units", "frozen"], Range(int, 0, 1024)),
    **dict.fromkeys(["similarity", "readout_similarity"], Range(float, -1, 1)),
    **dict.fromkeys(
        ["init_variance", "head_variance", "lr", "head_lr", "noise", "input_noise", "threshold"], Range(float, 0, 1e6)
    ),
    **dict.fromkeys(["ewc", "l2", "node", "si", "weight_decay"], Range(float, 0, 1e15)),
    **dict.fromkeys(["steps", "examples", "replay_period", "replay_duration", "horizons"], Range(int, 1, MAX_STEPS)),
    **dict.fromkeys(["batch_size", "cycles", "fisher_samples"], Range(int, 1, 1e6)),
    "similarities": ListOf(ListOf(Range(float, -1, 1))),
    "order": ListOf(Range(int, 1, 1024)),
    "input_similarity": Range(float, 0, 1),
    "input_variances": ListOf(ListOf(Range(float, 0, 1e6))),
    "schedule": ListOf(Piece),
    "spare_scale": Range(float, 0, 1e3),
    "dim": Range(int, 1, 1e12),
    "time": Range(float, 0, MAX_STEPS),
    "si_damping": Range(float, 1e-12, 1e6),
    "points": Range(int, 1, 1e6),
}
SETTINGS = tuple(field.name for field in fields(Experiment))


def check_names(names: Iterable[str], where: str, known: Iterable[str] = SETTINGS) -> None:
    """Refuse a name that is not a setting, and suggest the one that was meant."""
    known = list(known)
    for name in names:
        if name not in known:
            close = get_close_matches(str(name).lower().replace("learning_rate", "lr"), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
            raise InputError(f"{where}: there is no setting {name!r}. {hint}")
