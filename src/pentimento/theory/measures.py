"""What a finished run shows: errors, order parameters, forgetting, and which units did what."""

import numpy as np

from pentimento.theory.course import Course
from pentimento.theory.engines.lesson import Trace
from pentimento.theory.moments import moments_of

# Each variable's axes, after those of the sweep and the seed. A 2 marks a second axis of one kind.
AXES = {
    "step": ("time",),
    "tau": ("time",),
    "end_step": ("phase",),
    **dict.fromkeys(["error", "best_error", "forgetting", "misalignment", "true_loss", "transfer"], ("task", "time")),
    **dict.fromkeys(["horizon_forgetting", "horizon_transfer"], ("task", "horizon")),
    **dict.fromkeys(["heads", "importance"], ("task", "time", "unit")),
    "teacher_heads": ("task", "teacher_unit"),
    "Q": ("time", "unit", "unit2"),
    **dict.fromkeys("RU", ("time", "unit", "teacher_unit")),
    **dict.fromkeys("TSV", ("teacher_unit", "teacher_unit2")),
    "student_teacher": ("task", "time", "unit", "teacher_unit"),
    "teacher_teacher": ("task", "task2", "teacher_unit", "teacher_unit2"),
    **dict.fromkeys(["specialised_movement", "spare_movement"], ("time",)),
    **dict.fromkeys(["specialised_unit", "spare_unit", "importance_overlap", "reuse_cost", "diverged"], ()),
}


def measure(course: Course) -> dict[str, np.ndarray]:
    """The variables of `AXES` for one run. Those that need a second task, or horizons, may be absent."""
    e = course.experiment
    tasks, units, size = e.tasks, e.student, e.teacher
    step = np.concatenate(course.steps)
    along, overlap, heads = (np.concatenate([trace[part] for trace in course.traces]) for part in range(3))
    trace = Trace(along, overlap, heads, course.learner)
    grams, moments, heads = course.grams(trace), course.moments(trace), course.heads_of(trace)
    Q = grams[:, :units, :units]
    error = moments.error(heads).T
    best, importance = np.minimum(moments.best_error().T, error), moments.importance(heads).swapaxes(0, 1)
    student_teacher = grams[:, :units, units:].reshape(-1, units, tasks, size).transpose(2, 0, 1, 3)
    teacher_teacher = grams[0, units:, units:].reshape(tasks, size, tasks, size).swapaxes(1, 2)

    bounds = np.cumsum([len(steps) for steps in course.steps]) - 1  # The records at which phases begin and end.
    begun, learned = bounds[:tasks], bounds[1 : tasks + 1]

    def change_since(values: np.ndarray, marks: np.ndarray) -> np.ndarray:
        since = values - np.take_along_axis(values, marks[:, None], 1)
        return np.where(np.arange(len(step)) > marks[:, None], since, 0.0)

    forgetting, true_loss = change_since(error, learned), change_since(best, learned)
    transfer = change_since(-error, begun)
    found = {
        "step": step,
        "tau": step / e.dim,
        "end_step": step[bounds[1:]],
        "error": error,
        "best_error": best,
        "forgetting": forgetting,
        "misalignment": forgetting - true_loss,
        "true_loss": true_loss,
        "transfer": transfer,
        "heads": heads.swapaxes(0, 1),
        "importance": importance,
        "teacher_heads": course.start.teacher_heads,
        "Q": Q,
        "R": student_teacher[0],
        "T": teacher_teacher[0, 0],
        "student_teacher": student_teacher,
        "teacher_teacher": teacher_teacher,
    }
    if e.horizons:
        ends = step[np.append(bounds, bounds[-1])]  # A horizon stops at the end of the phase that it falls in.
        for name, values, first in (("forgetting", forgetting, 1), ("transfer", transfer, 0)):
            wanted = np.minimum(ends[first : first + tasks, None] + e.horizons, ends[first + 1 :][:tasks, None])
            found[f"horizon_{name}"] = np.take_along_axis(values, np.searchsorted(step, wanted), 1)
    if tasks > 1:
        switch = learned[0]
        spare, specialised = np.argsort(importance[0, switch], kind="stable")[[0, -1]]
        movement = change_since(np.einsum("nkk->kn", Q)[[specialised, spare]], learned[[0, 0]])
        found |= {
            "U": student_teacher[1],
            "S": teacher_teacher[1, 1],
            "V": teacher_teacher[0, 1],
            "specialised_unit": specialised,
            "spare_unit": spare,
            "specialised_movement": movement[0],
            "spare_movement": movement[1],
            "importance_overlap": importance[0, switch] @ importance[1, learned[1]],
            "reuse_cost": _reuse_cost(course, course.grams(trace, 0)[switch], heads[switch, 0], importance[0, switch]),
        }
    return found if course.diverged_in is None else _blanked(found, bounds[course.diverged_in])


def _blanked(found: dict[str, np.ndarray], last: int) -> dict[str, np.ndarray]:
    """With NaN for all that depends on the student after the record `last`."""
    for name, axes in AXES.items():
        if name in found and "time" in axes and name not in ("step", "tau"):
            found[name] = np.array(found[name])
            np.moveaxis(found[name], axes.index("time"), 0)[last + 1 :] = np.nan
        elif name in found and (name.startswith("horizon") or name in ("importance_overlap", "reuse_cost")):
            found[name] = np.full_like(found[name], np.nan)
    return found


def _reuse_cost(course: Course, gram: np.ndarray, head: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Eq. 3: the first task's error if the specialised units became the second teacher's, under the old head.

    Each teacher unit's specialist is the most important of the student units that lie nearest to it. A head
    is carried over with the sign of its unit's overlap if g is odd, and with its length if g is homogeneous.
    """
    e = course.experiment
    first, second = e.student + np.arange(e.teacher), e.student + e.teacher + np.arange(e.teacher)
    lengths = np.sqrt(np.diag(gram).clip(1e-300))
    cosines = gram[: e.student, first] / lengths[: e.student, None] / lengths[first]  # (K, M)
    nearest = (cosines if e.activation == "relu" else np.abs(cosines)).argmax(1)
    carried = np.zeros(e.teacher)
    for unit in np.argsort(importance, kind="stable"):
        target = nearest[unit]
        sign = 1 if e.activation == "relu" else np.sign(cosines[unit, target])
        carried[target] = head[unit] * sign * (1 if e.activation == "erf" else lengths[unit] / lengths[first[target]])
    order = np.r_[second, first]
    moments = moments_of(e, gram[np.ix_(order, order)][None], course.start.teacher_heads[:1])
    return moments.error(carried[None, None])[0, 0]
