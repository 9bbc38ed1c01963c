"""What a finished run shows: errors, order parameters, forgetting, and which units did what."""

import numpy as np

from pentimento.theory.engines.phase import Trajectory
from pentimento.theory.moments import compute_moments
from pentimento.theory.run import Run

Variables = dict[str, np.ndarray]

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
    **dict.fromkeys(["R", "U"], ("time", "unit", "teacher_unit")),
    **dict.fromkeys(["T", "S", "V"], ("teacher_unit", "teacher_unit2")),
    "student_teacher": ("task", "time", "unit", "teacher_unit"),
    "teacher_teacher": ("task", "task2", "teacher_unit", "teacher_unit2"),
    **dict.fromkeys(["specialised_movement", "spare_movement"], ("time",)),
    **dict.fromkeys(["specialised_unit", "spare_unit", "importance_overlap", "reuse_cost", "diverged"], ()),
}
_UNDEFINED_AFTER_DIVERGENCE = ("horizon_forgetting", "horizon_transfer", "importance_overlap", "reuse_cost")
"""The variables without an axis of time that may depend on the student after it diverged."""


def measure(run: Run) -> Variables:
    """Compute the variables of `AXES` for one run. Those that need a second task, or horizons, may be absent."""
    experiment = run.experiment
    steps = np.concatenate(run.steps)
    trajectory = Trajectory(
        coordinates=np.concatenate([part.coordinates for part in run.trajectories]),
        self_overlaps=np.concatenate([part.self_overlaps for part in run.trajectories]),
        heads=np.concatenate([part.heads for part in run.trajectories]),
        final_student=run.student,
    )
    # Phase p begins at the record `boundaries[p]`, and ends at `boundaries[p + 1]`.
    boundaries = np.cumsum([len(phase_steps) for phase_steps in run.steps]) - 1

    variables = {"step": steps, "tau": steps / experiment.dim, "end_step": steps[boundaries[1:]]}
    variables |= _measure_errors(run, trajectory, boundaries)
    variables |= _measure_order_parameters(run, trajectory)
    if experiment.horizons:
        variables |= _measure_at_horizons(run, variables, boundaries)
    if experiment.tasks > 1:
        variables |= _measure_unit_roles(run, trajectory, variables, boundaries)
    if run.diverged_phase is not None:
        _blank_after(variables, boundaries[run.diverged_phase])
    return variables


def _compute_change_since(values: np.ndarray, reference_records: np.ndarray) -> np.ndarray:
    """Compute each row's change (rows, n) since its own reference record. It is 0 until then."""
    change = values - np.take_along_axis(values, reference_records[:, None], 1)
    return np.where(np.arange(values.shape[1]) > reference_records[:, None], change, 0.0)


def _measure_errors(run: Run, trajectory: Trajectory, boundaries: np.ndarray) -> Variables:
    moments = run.compute_moments(trajectory)
    heads = run.get_task_heads(trajectory)
    error = moments.compute_error(heads).T
    best_error = np.minimum(moments.compute_best_error().T, error)

    task_begins = boundaries[: run.experiment.tasks]
    task_ends = boundaries[1 : run.experiment.tasks + 1]
    forgetting = _compute_change_since(error, task_ends)
    true_loss = _compute_change_since(best_error, task_ends)
    return {
        "error": error,
        "best_error": best_error,
        "forgetting": forgetting,
        "misalignment": forgetting - true_loss,
        "true_loss": true_loss,
        "transfer": _compute_change_since(-error, task_begins),
        "heads": heads.swapaxes(0, 1),
        "importance": moments.compute_importance(heads).swapaxes(0, 1),
        "teacher_heads": run.teacher_heads,
    }


def _measure_order_parameters(run: Run, trajectory: Trajectory) -> Variables:
    n_tasks = run.experiment.tasks
    K = run.experiment.student
    M = run.experiment.teacher
    grams = run.compute_grams(trajectory)
    student_teacher = grams[:, :K, K:].reshape(-1, K, n_tasks, M).transpose(2, 0, 1, 3)
    teacher_teacher = grams[0, K:, K:].reshape(n_tasks, M, n_tasks, M).swapaxes(1, 2)
    variables = {
        "Q": grams[:, :K, :K],
        "R": student_teacher[0],
        "T": teacher_teacher[0, 0],
        "student_teacher": student_teacher,
        "teacher_teacher": teacher_teacher,
    }
    if n_tasks > 1:
        variables |= {"U": student_teacher[1], "S": teacher_teacher[1, 1], "V": teacher_teacher[0, 1]}
    return variables


def _measure_at_horizons(run: Run, variables: Variables, boundaries: np.ndarray) -> Variables:
    """Read forgetting so many steps after each task ends, and transfer so many after it begins."""
    experiment = run.experiment
    steps = variables["step"]
    boundary_steps = steps[np.append(boundaries, boundaries[-1])]  # The last task is followed by a phase of no steps.
    at_horizons = {}
    for name, phase_offset in (("forgetting", 1), ("transfer", 0)):
        phase_begins = boundary_steps[phase_offset:][: experiment.tasks, None]
        phase_ends = boundary_steps[phase_offset + 1 :][: experiment.tasks, None]
        # A horizon stops at the end of the phase that it falls in.
        horizon_steps = np.minimum(phase_begins + experiment.horizons, phase_ends)
        at_horizons[f"horizon_{name}"] = np.take_along_axis(variables[name], np.searchsorted(steps, horizon_steps), 1)
    return at_horizons


def _measure_unit_roles(run: Run, trajectory: Trajectory, variables: Variables, boundaries: np.ndarray) -> Variables:
    """Find the units that matter most and least for the first task, and what the second task did with them."""
    switch = boundaries[1]
    first_importance = variables["importance"][0, switch]
    second_importance = variables["importance"][1, boundaries[2]]
    spare_unit, specialised_unit = np.argsort(first_importance, kind="stable")[[0, -1]]
    squared_norms = np.einsum("nkk->kn", variables["Q"])
    movement = _compute_change_since(squared_norms[[specialised_unit, spare_unit]], np.array([switch, switch]))
    gram_at_switch = run.compute_grams(trajectory, 0)[switch]
    return {
        "specialised_unit": specialised_unit,
        "spare_unit": spare_unit,
        "specialised_movement": movement[0],
        "spare_movement": movement[1],
        "importance_overlap": first_importance @ second_importance,
        "reuse_cost": _compute_reuse_cost(run, gram_at_switch, variables["heads"][0, switch], first_importance),
    }


def _blank_after(variables: Variables, last_record: int) -> None:
    """Put NaN in all that depends on the student after `last_record`."""
    for name, values in variables.items():
        if name in _UNDEFINED_AFTER_DIVERGENCE:
            variables[name] = np.full_like(values, np.nan)
        elif "time" in AXES[name] and name not in ("step", "tau"):
            blanked = np.array(values)  # Some variables are views of others.
            np.moveaxis(blanked, AXES[name].index("time"), 0)[last_record + 1 :] = np.nan
            variables[name] = blanked


def _compute_reuse_cost(run: Run, gram: np.ndarray, head: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Compute eq. 3: the first task's error if the specialised units became the second teacher's, under the old head.

    Each teacher unit's specialist is the most important of the student units that lie nearest to it. A head
    is carried over with the sign of its unit's overlap if g is odd, and with its length if g is homogeneous.
    """
    experiment = run.experiment
    is_odd = experiment.activation != "relu"
    is_homogeneous = experiment.activation != "erf"
    first_teacher = experiment.student + np.arange(experiment.teacher)  # Rows of `gram`.
    second_teacher = first_teacher + experiment.teacher
    lengths = np.sqrt(np.diag(gram).clip(1e-300))
    student_lengths = lengths[: experiment.student]
    teacher_lengths = lengths[first_teacher]
    cosines = gram[: experiment.student, first_teacher] / student_lengths[:, None] / teacher_lengths  # (K, M)
    nearest_teacher_unit = (np.abs(cosines) if is_odd else cosines).argmax(1)

    carried_head = np.zeros(experiment.teacher)
    for unit in np.argsort(importance, kind="stable"):  # The more important overwrite the less.
        target = nearest_teacher_unit[unit]
        sign = np.sign(cosines[unit, target]) if is_odd else 1
        scale = student_lengths[unit] / teacher_lengths[target] if is_homogeneous else 1
        carried_head[target] = head[unit] * sign * scale

    # The second teacher's units stand in for the student's.
    rows = np.r_[second_teacher, first_teacher]
    moments = compute_moments(experiment, gram[np.ix_(rows, rows)][None], run.teacher_heads[:1])
    return moments.compute_error(carried_head[None, None])[0, 0]
