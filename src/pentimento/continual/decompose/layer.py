"""Diagnose one layer of one run, as a labelled dataset."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import Notice
from pentimento.common.decomposition import PARTS
from pentimento.common.terms import Terms
from pentimento.continual.decompose.bootstrap import bootstrap_task_scores, iter_floor_notices
from pentimento.continual.decompose.classes import break_down_by_class, build_class_dataset
from pentimento.continual.decompose.measure import CURVES, Cell, TaskMeasurements, measure_task
from pentimento.continual.decompose.pairs import measure_pairs
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.decompose.shared_head import SHARED_CURVES, score_joint_probe
from pentimento.continual.decompose.summary import RunningSummary, TaskCurves
from pentimento.continual.runs.run import LearnedTask, Run

_CELL_DIMS = ("task", "phase")
_OTHER_MEASURES = ("cka", "procrustes_distance", "probe_strength", "ahead")
# The summaries that are scores themselves, and not differences, so that their intervals are clipped to [0, 1].
_LEVELS = ("aligned", "final_accuracy", "floor", "probe_before")


class LayerDiagnosis(NamedTuple):
    """The measurements by task and phase, their summaries over tasks, the lost examples, and what to warn of."""

    cells: xr.Dataset
    summaries: xr.Dataset
    lost: list[pd.DataFrame]
    notices: list[Notice]


def diagnose_layer(
    run: Run, config: DiagnosisConfig, shared: bool, bootstrap: bool, report_progress: Callable[[], None]
) -> LayerDiagnosis:
    """Diagnose a run whose tasks have one objective. `report_progress` is called after each task.

    With `bootstrap`, each summary `x` comes with `x_low` and `x_high`: its 95% interval over examples.
    """
    curve_names = CURVES + SHARED_CURVES if shared else CURVES
    onset_indices = np.searchsorted(run.phases, [task.onset for task in run.learned])
    joint_tallies = {phase: score_joint_probe(run, phase, config.seed) for phase in run.phases} if shared else {}
    summary = RunningSummary(curve_names, onset_indices, len(run.phases))
    resampled_summary = RunningSummary(curve_names, onset_indices, len(run.phases))

    all_measurements = []
    all_curves = []
    breakdowns = {}
    for task in run.tasks:  # Tallies and resamples are held for one task at a time.
        tallies, measurements = measure_task(run, task, config, shared)
        for phase, tallies_by_task in joint_tallies.items():
            if task.name in tallies_by_task:
                tallies["joint", phase] = tallies_by_task[task.name]
        for cell, cell_tallies in tallies.items():
            measurements.values[cell] = task.objective.score_statistics(cell_tallies)
        all_measurements.append(measurements)

        if isinstance(task, LearnedTask):
            measurements.notices += iter_floor_notices(task, tallies)
            curves = _build_curves(run, task, measurements.values, curve_names)
            all_curves.append(curves)
            summary.add(curves)
            if measurements.predictions is not None:
                breakdowns[task.name] = break_down_by_class(run, task, tallies, measurements.predictions, curve_names)
            if bootstrap:
                draws = bootstrap_task_scores(run, task, tallies, measurements, config, shared)
                resampled_summary.add(_build_curves(run, task, draws, curve_names))
        report_progress()

    cells = _build_cells(run, all_measurements, curve_names, all_curves)
    cells = cells.assign(_build_mds_dataset(run, all_measurements))
    cells = cells.assign(_build_importance_dataset(run, all_measurements))
    cells = cells.assign(_build_pair_forgetting_dataset(run, all_curves))
    onsets = [measurements.onset for measurements in all_measurements if measurements.onset is not None]
    cells = cells.assign(measure_pairs(run, onsets, config.seed))
    if breakdowns:
        cells = cells.assign(build_class_dataset(run, breakdowns, curve_names, cells.sizes["member"]))

    summaries = summary.means()
    if bootstrap:
        summaries = _add_intervals(summaries, resampled_summary.means("draw"), run.tasks[0].objective.terms)
    summaries["forward_transfer"] = _compute_forward_transfer(run, all_measurements)

    notices = list(run.notices)
    for measurements in all_measurements:
        notices += measurements.notices
    return LayerDiagnosis(cells, summaries, [breakdown.lost for breakdown in breakdowns.values()], notices)


def _compute_forward_transfer(run: Run, all_measurements: Sequence[TaskMeasurements]) -> float:
    """Average what each later task scores just before it is learned, less at the start (Lopez-Paz and Ranzato).

    It is NaN unless every such task was scored then, and the run starts before anything was learned.
    """
    first_phase = run.phases[0]
    first_onset = run.learned[0].onset
    gains = []
    for task, measurements in zip(run.learned, all_measurements, strict=False):
        if task.onset > first_onset > first_phase:
            previous_phase = run.phases[run.phases.index(task.onset) - 1]
            score_before_onset = measurements.values.get(("ahead", previous_phase), np.nan)
            initial_score = measurements.values.get(("ahead", first_phase), np.nan)
            gains.append(task.objective.terms.sign * (score_before_onset - initial_score))
    return float(np.mean(gains)) if gains else np.nan


def _build_curves(
    run: Run, task: LearnedTask, values: Mapping[Cell, float | np.ndarray], names: Sequence[str]
) -> TaskCurves:
    floor = np.asarray(values["floor", task.onset])
    scores = {name: _stack_by_phase(values, name, run.phases, floor.shape) for name in names}
    return TaskCurves(scores, floor, run.phases.index(task.onset), task.objective.terms.sign)


def _stack_by_phase(
    values: Mapping[Cell, float | np.ndarray], name: str, phases: Sequence[int], draws: tuple[int, ...] = ()
) -> np.ndarray:
    """Stack one measure's values as (*draws, phases), with NaN where it has none."""
    grid = np.full((*draws, len(phases)), np.nan)
    for column, phase in enumerate(phases):
        grid[..., column] = values.get((name, phase), np.nan)
    return grid


def _build_cells(
    run: Run, all_measurements: Sequence[TaskMeasurements], curve_names: Sequence[str], all_curves: Sequence[TaskCurves]
) -> xr.Dataset:
    """Build the dataset of all measures by task and phase."""
    variables = {}
    for name in (*curve_names, *_OTHER_MEASURES):
        rows = [_stack_by_phase(measurements.values, name, run.phases) for measurements in all_measurements]
        variables[name] = (_CELL_DIMS, np.stack(rows))
    cells = xr.Dataset(variables)
    cells["onset"] = ("task", [float(task.onset) if isinstance(task, LearnedTask) else np.nan for task in run.tasks])
    cells["stand_in"] = ("task", [float(task in run.headless) for task in run.tasks])

    # The tasks that are only probed come last, and have neither a decomposition nor a floor.
    n_unlearned = len(run.tasks) - len(run.learned)
    split = np.stack([curves.split() for curves in all_curves], 1)
    cells["split"] = (("part", *_CELL_DIMS), np.pad(split, [(0, 0), (0, n_unlearned), (0, 0)], constant_values=np.nan))
    cells["task_floor"] = ("task", [float(curves.floor) for curves in all_curves] + [np.nan] * n_unlearned)
    return cells.assign_coords(task=[task.name for task in run.tasks], phase=list(run.phases), part=list(PARTS))


def _add_intervals(summaries: xr.Dataset, resampled: xr.Dataset, terms: Terms) -> xr.Dataset:
    bounds: dict[str, xr.DataArray] = {}
    for name, draws in resampled.items():
        low, high = np.quantile(draws.values, [0.025, 0.975], axis=draws.get_axis_num("draw"))
        if terms.percent and name in _LEVELS:
            low = low.clip(min=0)
            high = high.clip(max=1)
        bounds |= {f"{name}_low": summaries[name].copy(data=low), f"{name}_high": summaries[name].copy(data=high)}
    return summaries.assign(bounds)


def _build_mds_dataset(run: Run, all_measurements: Sequence[TaskMeasurements]) -> xr.Dataset:
    """Build the dataset of each task's group means in its own plane, and of the groups' names."""
    group_names = [task.objective.groups(task.targets["train"]).names for task in run.tasks]
    max_groups = max(len(names) for names in group_names)
    coordinates = np.full((len(run.tasks), len(run.phases), max_groups, 2), np.nan)
    for task_index, measurements in enumerate(all_measurements):
        for phase, points in measurements.plane.items():
            coordinates[task_index, run.phases.index(phase), : len(points)] = points
    padded_names = np.array([names + [""] * (max_groups - len(names)) for names in group_names], object)
    variables = {
        "mds": ((*_CELL_DIMS, "member", "axis"), coordinates),
        "class_name": (("task", "member"), padded_names),
    }
    return xr.Dataset(variables, {"member": np.arange(max_groups)})


def _build_importance_dataset(run: Run, all_measurements: Sequence[TaskMeasurements]) -> xr.Dataset:
    """Build the dataset of each task's unit importances at onset."""
    vectors = [measurements.importance for measurements in all_measurements if measurements.importance is not None]
    importance = np.full((len(run.tasks), max(len(vector) for vector in vectors)), np.nan)
    for task_index, vector in enumerate(vectors):
        importance[task_index, : len(vector)] = vector
    return xr.Dataset({"importance": (("task", "unit"), importance)}, {"unit": np.arange(importance.shape[1])})


def _build_pair_forgetting_dataset(run: Run, all_curves: Sequence[TaskCurves]) -> xr.Dataset:
    """Build the dataset of what each task lost in the phase that taught each later one."""
    forgetting = np.full((len(run.tasks), len(run.tasks)), np.nan)
    for earlier, later in combinations(range(len(all_curves)), 2):
        later_onset = all_curves[later].onset
        if later_onset > all_curves[earlier].onset:
            forgetting[earlier, later] = np.diff(all_curves[earlier].loss("live"))[later_onset - 1]
    names = [task.name for task in run.tasks]
    return xr.Dataset({"pair_forgetting": (("task", "later_task"), forgetting)}, {"later_task": names})
