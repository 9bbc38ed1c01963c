"""The diagnosis of one layer of one run, as a labelled dataset."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import Notice
from pentimento.common.decomposition import PARTS
from pentimento.common.terms import Terms
from pentimento.continual.decompose.bootstrap import floor_notices, plausible_scores
from pentimento.continual.decompose.classes import by_class, class_cells
from pentimento.continual.decompose.importance import reuse
from pentimento.continual.decompose.measure import CURVES, Cell, Measured, measure_task
from pentimento.continual.decompose.settings import Settings
from pentimento.continual.decompose.shared_head import SHARED_CURVES, joint_probe
from pentimento.continual.decompose.summary import Curves, Summary
from pentimento.continual.runs.run import Learned, Run

_CELL = ("task", "phase")
_OTHER_MEASURES = ("cka", "procrustes_distance", "probe_strength", "ahead")
_LEVELS = ("aligned", "final_accuracy", "floor", "probe_before")


class LayerDiagnosis(NamedTuple):
    """The measurements by task and phase, their summaries over tasks, the lost examples, and what to warn of."""

    cells: xr.Dataset
    summaries: xr.Dataset
    lost: list[pd.DataFrame]
    notices: list[Notice]


def diagnose_layer(
    run: Run, settings: Settings, shared: bool, bootstrap: bool, advance: Callable[[], None]
) -> LayerDiagnosis:
    """Diagnose a run whose tasks have one objective. `advance` is called after each task.

    With `bootstrap`, each summary `x` comes with `x_low` and `x_high`: its 95% interval over examples.
    """
    names, onsets = CURVES + SHARED_CURVES * shared, np.searchsorted(run.phases, [task.onset for task in run.learned])
    joint = {phase: joint_probe(run, phase, settings.seed) for phase in run.phases if shared}
    summary, resampled = (Summary(names, onsets, len(run.phases)) for _ in range(2))
    found, curves, classes = [], [], {}
    for task in run.tasks:  # Tallies and resamples are held for one task at a time.
        tallies, measured = measure_task(run, task, settings, shared)
        tallies |= {("joint", phase): by_task[task.name] for phase, by_task in joint.items() if task.name in by_task}
        measured.values |= {cell: task.objective.score_of(each) for cell, each in tallies.items()}
        found.append(measured)
        if isinstance(task, Learned):
            measured.notices += floor_notices(task, tallies)
            curves.append(_curves(run, task, measured.values, names))
            summary.add(curves[-1])
            if measured.answers is not None:
                classes[task.name] = by_class(run, task, tallies, measured.answers, names)
            if bootstrap:
                draws = plausible_scores(run, task, tallies, measured, settings, shared)
                resampled.add(_curves(run, task, draws, names))
        advance()
    cells = _cells(run, found, names, curves).assign(_planes(run, found)).assign(_reuse(run, found, curves))
    if classes:
        cells = cells.assign(class_cells(run, classes, names, cells.sizes["member"]))
    summaries = summary.means()
    if bootstrap:
        summaries = _with_bounds(summaries, resampled.means("draw"), run.tasks[0].objective.terms)
    summaries["forward_transfer"] = _forward_transfer(run, found)
    notices = [*run.notices, *(said for each in found for said in each.notices)]
    return LayerDiagnosis(cells, summaries, [each.lost for each in classes.values()], notices)


def _forward_transfer(run: Run, found: Sequence[Measured]) -> float:
    """As Lopez-Paz and Ranzato have it: what each later task scores just before it is learned, less at the start.

    It is NaN unless every such task was scored then, and the run starts before anything was learned.
    """
    start, first, gains = run.phases[0], run.learned[0].onset, []
    for task, measured in zip(run.learned, found, strict=False):
        if task.onset > first > start:
            before = run.phases[run.phases.index(task.onset) - 1]
            late, early = (measured.values.get(("ahead", phase), np.nan) for phase in (before, start))
            gains.append(task.objective.terms.sign * (late - early))
    return float(np.mean(gains)) if gains else np.nan


def _curves(run: Run, task: Learned, values: Mapping[Cell, float | np.ndarray], names: Sequence[str]) -> Curves:
    floor = np.asarray(values["floor", task.onset])
    scores = {name: _by_phase(values, name, run.phases, floor.shape) for name in names}
    return Curves(scores, floor, run.phases.index(task.onset), task.objective.terms.sign)


def _by_phase(
    values: Mapping[Cell, float | np.ndarray], name: str, phases: Sequence[int], draws: tuple[int, ...] = ()
) -> np.ndarray:
    """(*draws, phases) of one measure."""
    grid = np.full((*draws, len(phases)), np.nan)
    for column, phase in enumerate(phases):
        grid[..., column] = values.get((name, phase), np.nan)
    return grid


def _cells(run: Run, found: Sequence[Measured], names: Sequence[str], curves: Sequence[Curves]) -> xr.Dataset:
    grids = {name: [_by_phase(each.values, name, run.phases) for each in found] for name in (*names, *_OTHER_MEASURES)}
    cells = xr.Dataset({name: (_CELL, np.stack(grid)) for name, grid in grids.items()})
    cells["onset"] = "task", [float(task.onset) if isinstance(task, Learned) else np.nan for task in run.tasks]
    cells["stand_in"] = "task", [float(task in run.headless) for task in run.tasks]
    split, only_probed = np.stack([each.split() for each in curves], 1), len(run.tasks) - len(run.learned)
    cells["split"] = ("part", *_CELL), np.pad(split, [(0, 0), (0, only_probed), (0, 0)], constant_values=np.nan)
    cells["task_floor"] = "task", [float(each.floor) for each in curves] + [np.nan] * only_probed
    return cells.assign_coords(task=[task.name for task in run.tasks], phase=list(run.phases), part=list(PARTS))


def _with_bounds(summaries: xr.Dataset, resampled: xr.Dataset, terms: Terms) -> xr.Dataset:
    bounds: dict[str, xr.DataArray] = {}
    for name, draws in resampled.items():
        low, high = np.quantile(draws.values, [0.025, 0.975], axis=draws.get_axis_num("draw"))
        if terms.percent and name in _LEVELS:
            low, high = low.clip(min=0), high.clip(max=1)
        bounds |= {f"{name}_low": summaries[name].copy(data=low), f"{name}_high": summaries[name].copy(data=high)}
    return summaries.assign(bounds)


def _planes(run: Run, found: Sequence[Measured]) -> xr.Dataset:
    """Each task's group means in its own plane, and the groups' names."""
    groups = [task.objective.groups(task.targets["train"]).names for task in run.tasks]
    most = max(map(len, groups))
    plane = np.full((len(found), len(run.phases), most, 2), np.nan)
    for row, each in enumerate(found):
        for phase, points in each.plane.items():
            plane[row, run.phases.index(phase), : len(points)] = points
    names = np.array([each + [""] * (most - len(each)) for each in groups], object)
    variables = {"mds": ((*_CELL, "member", "axis"), plane), "class_name": (("task", "member"), names)}
    return xr.Dataset(variables, {"member": np.arange(most)})


def _reuse(run: Run, found: Sequence[Measured], curves: Sequence[Curves]) -> xr.Dataset:
    """Each task's unit importances at its onset; and for each pair, I¹·I² and what the later cost the earlier."""
    vectors = [each.importance for each in found if each.importance is not None]
    importance = np.full((len(found), max(map(len, vectors))), np.nan)
    for row, vector in enumerate(vectors):
        importance[row, : len(vector)] = vector
    pairs = np.full((3, len(found), len(found)), np.nan)
    for first, second in combinations(range(len(vectors)), 2):
        if (onset := curves[second].onset) > curves[first].onset:
            cost = np.diff(curves[first].loss("live"))[onset - 1]
            pairs[:, first, second] = *reuse(vectors[first], vectors[second]), cost
    names = ("reuse", "reuse_cosine", "pair_forgetting")
    result = xr.Dataset({name: (("task", "later_task"), values) for name, values in zip(names, pairs, strict=True)})
    result["importance"] = ("task", "unit"), importance
    return result.assign_coords(later_task=[task.name for task in run.tasks], unit=np.arange(importance.shape[1]))
