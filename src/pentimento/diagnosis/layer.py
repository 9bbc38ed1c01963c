"""The diagnosis of one layer of one run, as a labelled dataset."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import xarray as xr

from pentimento.core.notices import Code, Notice, notice
from pentimento.diagnosis.bootstrap import resampled_scores
from pentimento.diagnosis.importance import reuse
from pentimento.diagnosis.measure import CURVES, Cell, Measured, measure_task
from pentimento.diagnosis.settings import Settings
from pentimento.diagnosis.shared_head import SHARED_CURVES, joint_probe
from pentimento.diagnosis.split import PARTS
from pentimento.diagnosis.summary import Curves, summarise
from pentimento.runs.run import Learned, Run

_CELL = ("task", "phase")
_OTHER_MEASURES = ("cka", "procrustes_distance", "probe_strength")


class LayerDiagnosis(NamedTuple):
    """The measurements by task and phase, their summaries over tasks, and what to warn of."""

    cells: xr.Dataset
    summaries: xr.Dataset
    notices: list[Notice]


def diagnose_layer(
    run: Run, settings: Settings, shared: bool, bootstrap: bool, advance: Callable[[], None]
) -> LayerDiagnosis:
    """Diagnose a run whose tasks have one objective. `advance` is called after each task.

    With `bootstrap`, each summary `x` comes with `x_low` and `x_high`: its 95% interval over test examples.
    """
    found, draws = _measure(run, settings, shared, bootstrap, advance)
    names = CURVES + SHARED_CURVES * shared
    curves = _curves(run, [each.values for each in found[: len(run.learned)]], names)
    cells = _cells(run, found, names, curves).assign(_planes(run, found)).assign(_reuse(run, found, curves))
    summaries = summarise(curves)
    if bootstrap:
        summaries = _with_bounds(summaries, summarise(_curves(run, draws, names, settings.resamples)))
    notices = [*run.notices, *(said for each in found for said in each.notices), *stand_in_notices(run)]
    return LayerDiagnosis(cells, summaries, notices)


def _measure(
    run: Run, settings: Settings, shared: bool, bootstrap: bool, advance: Callable[[], None]
) -> tuple[list[Measured], list[dict[Cell, np.ndarray]]]:
    """Every task's measurements, and the learned tasks' resampled scores. Tallies are held for one task at a time."""
    joint = {phase: joint_probe(run, phase, settings.seed) for phase in run.phases if shared}
    rng, found, draws = np.random.default_rng(settings.seed), [], []
    for task in run.tasks:
        tallies, measured = measure_task(run, task, settings, shared)
        tallies |= {("joint", phase): by_task[task.name] for phase, by_task in joint.items() if task.name in by_task}
        measured.values |= {cell: task.objective.score_of(each) for cell, each in tallies.items()}
        found.append(measured)
        if bootstrap and isinstance(task, Learned):
            draws.append(resampled_scores(task.objective, tallies, settings.resamples, rng))
        advance()
    return found, draws


def _curves(run: Run, tasks: Sequence[Mapping[Cell, float | np.ndarray]], names: Sequence[str], *draws: int) -> Curves:
    onsets = np.searchsorted(run.phases, [task.onset for task in run.learned])
    scores = {name: _grid(tasks, name, run.phases, *draws) for name in names}
    return Curves(scores, onsets, run.tasks[0].objective.terms.sign)


def _grid(
    tasks: Sequence[Mapping[Cell, float | np.ndarray]], name: str, phases: Sequence[int], *draws: int
) -> np.ndarray:
    """(*draws, tasks, phases) of one measure."""
    grid = np.full((*draws, len(tasks), len(phases)), np.nan)
    for row, values in enumerate(tasks):
        for column, phase in enumerate(phases):
            grid[..., row, column] = values.get((name, phase), np.nan)
    return grid


def _cells(run: Run, found: Sequence[Measured], names: Sequence[str], curves: Curves) -> xr.Dataset:
    values = [each.values for each in found]
    cells = xr.Dataset({name: (_CELL, _grid(values, name, run.phases)) for name in (*names, *_OTHER_MEASURES)})
    cells["onset"] = "task", [float(task.onset) if isinstance(task, Learned) else np.nan for task in run.tasks]
    cells["stand_in"] = "task", [float(task in run.headless) for task in run.tasks]
    only_probed = [(0, 0), (0, len(run.tasks) - len(run.learned)), (0, 0)]
    cells["split"] = ("part", *_CELL), np.pad(curves.split(), only_probed, constant_values=np.nan)
    return cells.assign_coords(task=[task.name for task in run.tasks], phase=list(run.phases), part=list(PARTS))


def _with_bounds(summaries: xr.Dataset, resampled: xr.Dataset) -> xr.Dataset:
    bounds: dict[str, xr.DataArray] = {}
    for name, draws in resampled.items():
        low, high = np.quantile(draws.values, [0.025, 0.975], axis=draws.get_axis_num("draw"))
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


def _reuse(run: Run, found: Sequence[Measured], curves: Curves) -> xr.Dataset:
    """Each task's unit importances at its onset; and for each pair, I¹·I² and what the later cost the earlier."""
    vectors = [each.importance for each in found if each.importance is not None]
    importance = np.full((len(found), max(map(len, vectors))), np.nan)
    for row, vector in enumerate(vectors):
        importance[row, : len(vector)] = vector
    pairs, live = np.full((3, len(found), len(found)), np.nan), curves.sign * curves.scores["live"]
    for first, second in combinations(range(len(vectors)), 2):
        if (onset := curves.onsets[second]) > curves.onsets[first]:
            cost = live[first, onset - 1] - live[first, onset]
            pairs[:, first, second] = *reuse(vectors[first], vectors[second]), cost
    names = ("reuse", "reuse_cosine", "pair_forgetting")
    result = xr.Dataset({name: (("task", "later_task"), values) for name, values in zip(names, pairs, strict=True)})
    result["importance"] = ("task", "unit"), importance
    return result.assign_coords(later_task=[task.name for task in run.tasks], unit=np.arange(importance.shape[1]))


def stand_in_notices(run: Run) -> list[Notice]:
    """What to say of the tasks, if any, for which a probe stands in."""
    if run.headless == run.learned:
        return [notice(Code.NO_HEADS, [run.layer])]
    return [notice(Code.SOME_HEADS, [task.name for task in run.headless], layer=run.layer)] if run.headless else []
