"""The diagnosis of one layer of one run, as a labelled dataset."""

from collections.abc import Callable
from itertools import combinations
from typing import Any

import numpy as np
import xarray as xr

from pentimento.diagnosis import summary
from pentimento.diagnosis.importance import reuse
from pentimento.diagnosis.measure import CURVES, Measured, measure_task
from pentimento.diagnosis.run import Run
from pentimento.diagnosis.settings import Settings
from pentimento.diagnosis.shared_head import SHARED_CURVES, joint_probe

_CELL = ("task", "phase")


def diagnose_layer(
    run: Run, settings: Settings, shared: bool, bootstrap: bool, advance: Callable[[], None]
) -> tuple[xr.Dataset, xr.Dataset, list[str]]:
    """The per-task measurements, their summaries over tasks, and warnings. `advance` is called after each task.

    With `bootstrap`, each summary `x` comes with `x_low` and `x_high`: its 95% interval over test examples.
    """
    found = {}
    for task in run.tasks:
        found[task.name] = measure_task(run, task, settings, shared)
        advance()
    for phase in run.phases if shared else ():
        for name, correct in joint_probe(run, phase, settings.seed).items():
            found[name].correct["joint", phase] = correct
    curves = CURVES + SHARED_CURVES * shared
    learned = len(run.learned)
    onsets = np.searchsorted(run.phases, [task.onset for task in run.learned])  # type: ignore[arg-type]

    means = [{key: correct.mean() for key, correct in each.correct.items()} for each in found.values()]
    accuracy = {curve: _grid(means, curve, run.phases) for curve in curves}
    cells = xr.Dataset({curve: (_CELL, values) for curve, values in accuracy.items()})
    for name in ("cka", "procrustes_distance", "probe_strength"):
        cells[name] = _CELL, _grid([each.values for each in found.values()], name, run.phases)
    cells["onset"] = "task", [np.nan if task.onset is None else float(task.onset) for task in run.tasks]
    cells["stand_in"] = "task", [float(each.stand_in) for each in found.values()]
    cells = cells.assign_coords(task=list(found), phase=run.phases, part=list(summary.PARTS))
    accuracy = {curve: values[:learned] for curve, values in accuracy.items()}
    unlearned = [(0, 0), (0, len(found) - learned), (0, 0)]
    cells["split"] = (
        ("part", *_CELL),
        np.pad(summary.split(accuracy, onsets), unlearned, constant_values=np.nan),
    )
    cells = cells.assign(_planes(run, found)).assign(_reuse(run, found, accuracy["live"], onsets))

    summaries = _summarise(accuracy, onsets)
    if bootstrap:
        rng = np.random.default_rng(settings.seed)
        draws = [_resample(found[task.name], settings.resamples, rng) for task in run.learned]
        resampled = _summarise({curve: _grid(draws, curve, run.phases, settings.resamples) for curve in curves}, onsets)
        for name in map(str, resampled):
            bounds = np.quantile(resampled[name].values, [0.025, 0.975], axis=resampled[name].get_axis_num("draw"))
            summaries[f"{name}_low"], summaries[f"{name}_high"] = (summaries[name].copy(data=each) for each in bounds)
    return cells, summaries, _warnings(run, found)


def _grid(tasks: list[dict[tuple[str, int], Any]], name: str, phases: list[int], *draws: int) -> np.ndarray:
    """(*draws, tasks, phases) from each task's values by (name, phase)."""
    grid = np.full((*draws, len(tasks), len(phases)), np.nan)
    for row, values in enumerate(tasks):
        for column, phase in enumerate(phases):
            grid[..., row, column] = values.get((name, phase), np.nan)
    return grid


def _resample(found: Measured, count: int, rng: np.random.Generator) -> dict[tuple[str, int], np.ndarray]:
    """Accuracies on `count` resamples of the test examples. All curves and phases share each resample."""
    correct = np.array(list(found.correct.values()), np.float32)  # (curves × phases, examples)
    examples = correct.shape[1]
    weights = (np.bincount(rng.integers(examples, size=examples), minlength=examples) for _ in range(count))
    draws = np.array([correct @ weight.astype(np.float32) for weight in weights], float) / examples
    return dict(zip(found.correct, draws.T, strict=True))


def _summarise(accuracy: summary.Accuracy, onsets: np.ndarray) -> xr.Dataset:
    draw = ("draw",) * (accuracy["live"].ndim - 2)
    parts, curves = summary.split(accuracy, onsets), np.stack(list(accuracy.values()))
    after = np.where(np.isnan(accuracy["live"]), np.nan, curves)
    result = xr.Dataset(
        {
            "final_split": (("part", *draw), summary.at_end(parts, onsets)),
            "mean_split": (("part", *draw), summary.after_onset(parts, onsets)),
            "aligned_split": (("part", *draw, "t"), summary.aligned(parts, onsets)),
            "aligned": (("curve", *draw, "t"), summary.aligned(curves, onsets)),
            "final_accuracy": (("curve", *draw), summary.at_end(after, onsets)),
            "edge": (draw, summary.edge(accuracy, onsets)),
            "metrics": (("metric", *draw), summary.metrics(accuracy["live"], onsets)),
        },
        {"part": list(summary.PARTS), "curve": list(accuracy), "metric": list(summary.METRICS)},
    )
    if "joint" in accuracy:
        result["shared_split"] = (
            ("shared_part", *draw),
            summary.at_end(summary.shared_split(accuracy, onsets), onsets),
        )
        result = result.assign_coords(shared_part=list(summary.SHARED_PARTS))
    return result.assign_coords(t=np.arange(result.sizes["t"]) - onsets.max())


def _planes(run: Run, found: dict[str, Measured]) -> xr.Dataset:
    most = max(len(task.classes) for task in run.tasks)
    plane = np.full((len(found), len(run.phases), most, 2), np.nan)
    names = np.full((len(found), most), "", object)
    for row, task in enumerate(run.tasks):
        names[row, : len(task.classes)] = [str(label) for label in task.classes.tolist()]
        for phase, points in found[task.name].plane.items():
            plane[row, run.phases.index(phase), : len(points)] = points
    variables = {"mds": ((*_CELL, "member", "axis"), plane), "class_name": (("task", "member"), names)}
    return xr.Dataset(variables, {"member": np.arange(most)})


def _reuse(run: Run, found: dict[str, Measured], live: np.ndarray, onsets: np.ndarray) -> xr.Dataset:
    """Each task's unit importances at its onset; and for each pair, I¹·I² and what the later cost the earlier."""
    vectors = [each.importance for each in found.values() if each.importance is not None]
    importance = np.full((len(found), max(map(len, vectors))), np.nan)
    for row, vector in enumerate(vectors):
        importance[row, : len(vector)] = vector
    pairs = np.full((3, len(found), len(found)), np.nan)
    for first, second in combinations(range(len(vectors)), 2):
        if (onset := onsets[second]) > onsets[first]:
            cost = live[first, onset - 1] - live[first, onset]
            pairs[:, first, second] = *reuse(vectors[first], vectors[second]), cost
    names = ("reuse", "reuse_cosine", "pair_forgetting")
    result = xr.Dataset({name: (("task", "later_task"), values) for name, values in zip(names, pairs, strict=True)})
    result["importance"] = ("task", "unit"), importance
    return result.assign_coords(later_task=list(found), unit=np.arange(importance.shape[1]))


def _warnings(run: Run, found: dict[str, Measured]) -> list[str]:
    warnings = run.warnings + [warning for each in found.values() for warning in each.warnings]
    if headless := [name for name, each in found.items() if each.stand_in]:
        which = "any task" if len(headless) == len(run.learned) else ", ".join(f"'{name}'" for name in headless)
        warnings.append(
            f"Layer '{run.layer}' has no linear readout for {which}, so the probe fitted at onset stands in."
        )
    return warnings
