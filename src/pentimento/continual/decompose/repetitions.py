"""Diagnose every layer of every repetition, and join them in one result."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import pairwise

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import InputError, Notice, Progress, notice, stepper
from pentimento.common.intervals import half_width, standard_error
from pentimento.common.objectives.base import Objective
from pentimento.common.results import add_metadata
from pentimento.continual.decompose.classes import build_lost_examples_dataset
from pentimento.continual.decompose.layer import LayerDiagnosis, diagnose_layer
from pentimento.continual.decompose.settings import DiagnosisConfig
from pentimento.continual.notices import Code
from pentimento.continual.runs.digests import get_training_settings, identify_run
from pentimento.continual.runs.run import Run
from pentimento.continual.runs.selection import (
    filter_by_objective,
    get_readout_layer,
    get_stand_in_notices,
    is_shared,
    looks_shared,
)

Repetitions = Sequence[Sequence[Run]]
"""For each repetition of an experiment, its layers."""

_READOUT_LAYER_ONLY = (Code.HEAD_AT_FLOOR, Code.PROBE_AT_FLOOR)  # Early layers may know little.


def diagnose_runs(
    runs: Repetitions, objective: Objective, config: DiagnosisConfig, progress: Progress | None = None
) -> xr.Dataset:
    """Diagnose the tasks that have `objective`. Summaries are means over repetitions; see `average_over_runs`."""
    runs = [[filter_by_objective(run, objective) for run in layers] for layers in _unify_layer_names(runs)]
    first_run = get_readout_layer(runs[0])
    readout_index = runs[0].index(first_run)
    readout_runs = [layers[readout_index] for layers in runs]
    shared = is_shared(first_run, config.shared_head)
    for other in readout_runs[1:]:
        if is_shared(other, config.shared_head) != shared:
            raise InputError(
                f"Only one of {first_run.name} and {other.name} has one head for all tasks, so they are not "
                "repetitions of one experiment. To compare different methods, use pentimento compare."
            )

    report_progress = stepper(progress, sum(len(run.tasks) for layers in runs for run in layers))
    bootstrap = len(runs) == 1  # Several repetitions give intervals of their own.
    diagnoses = []  # (repetitions, layers)
    for layers in runs:
        diagnoses.append([diagnose_layer(run, config, shared, bootstrap, report_progress) for run in layers])

    notices = _collect_notices(diagnoses, readout_index)
    if config.shared_head is None and not first_run.manifest and looks_shared(first_run):
        notices.append(notice(Code.LOOKS_SHARED))
    for run in readout_runs:
        notices += get_stand_in_notices(run)

    run_names = [layers[0].name for layers in runs]
    settings = asdict(config) | {"shared_head": shared, "runs": run_names} | get_training_settings(first_run)
    lost_examples = [table for layers in diagnoses for table in layers[readout_index].lost]
    result = _join_diagnoses(diagnoses, run_names, [run.layer for run in runs[0]])
    result = result.assign(build_lost_examples_dataset(lost_examples))
    result = result.assign(_build_identity_dataset(readout_runs))
    result = add_metadata(result, "diagnosis", settings, notices)
    return result.assign_attrs(objective.terms.attributes(), readout_layer=first_run.layer)


def check_same_method(runs: Sequence[tuple[str, Mapping[str, object]]], varying: Sequence[str]) -> None:
    """Refuse to average runs, given by name and recorded settings, that differ in more than a seed or `varying`.

    A run that recorded no settings cannot be told from any other.
    """
    described_runs = [(name, settings) for name, settings in runs if settings]
    for (first, first_settings), (second, second_settings) in pairwise(described_runs):
        for setting in {**first_settings, **second_settings}:
            first_value = first_settings.get(setting)
            second_value = second_settings.get(setting)
            if first_value != second_value and "seed" not in setting.lower() and setting not in varying:
                raise InputError(
                    f"{first} has {setting} = {first_value!r} and {second} has {second_value!r}, so they are not "
                    "averaged as repetitions. To compare them, give each to pentimento compare as a method. If the "
                    f"setting does not change the method, pass --varying {setting} (varying= in Python)."
                )


def stack_datasets(datasets: Sequence[xr.Dataset], axis: str, labels: Sequence[str]) -> xr.Dataset:
    """Stack datasets along a new axis. Numeric labels come out sorted, and names in order of first appearance."""
    union = {}
    for name in datasets[0].indexes:
        values = pd.unique(np.concatenate([dataset[name].values for dataset in datasets]))
        union[name] = np.sort(values) if values.dtype.kind in "if" else np.array(values, str)
    padded = [dataset.reindex(union) for dataset in datasets]
    return xr.concat(padded, axis, data_vars="all", join="exact").assign_coords({axis: list(labels)})


def average_over_runs(summaries: xr.Dataset) -> xr.Dataset:
    """Average each variable over `run`. Several runs add `_se`, its standard error, and a 95% Student interval."""
    if summaries.sizes["run"] == 1:
        return summaries.isel(run=0, drop=True)
    result = summaries.mean("run")
    for name, values in summaries.items():
        mean = result[name]
        sample = values.transpose("run", ...).values
        half = half_width(sample)
        result[f"{name}_se"] = mean.copy(data=standard_error(sample))
        result[f"{name}_low"] = mean - half
        result[f"{name}_high"] = mean + half
    return result


def _collect_notices(diagnoses: Sequence[Sequence[LayerDiagnosis]], readout_index: int) -> list[Notice]:
    notices = []
    for layers in diagnoses:
        for layer_index, diagnosis in enumerate(layers):
            for layer_notice in diagnosis.notices:
                if layer_index == readout_index or layer_notice.code not in _READOUT_LAYER_ONLY:
                    notices.append(layer_notice)
    return notices


def _build_identity_dataset(runs: Sequence[Run]) -> xr.Dataset:
    """Build the variables by which a comparison pairs runs."""
    columns = pd.DataFrame([identify_run(run) for run in runs])
    return xr.Dataset({name: ("run", values.to_numpy(object)) for name, values in columns.items()})


def _unify_layer_names(runs: Repetitions) -> Repetitions:
    """Check that the repetitions have the same layers. A single layer may differ in name, and gets the first one's."""
    names = [run.layer for run in runs[0]]
    for layers in runs[1:]:
        other_names = [run.layer for run in layers]
        if other_names != names and not len(other_names) == len(names) == 1:
            raise InputError(f"{layers[0].name} has layers {other_names}, but {runs[0][0].name} has {names}.")
    return [[replace(run, layer=name) for run, name in zip(layers, names, strict=True)] for layers in runs]


def _join_diagnoses(
    diagnoses: Sequence[Sequence[LayerDiagnosis]], run_names: Sequence[str], layer_names: Sequence[str]
) -> xr.Dataset:
    """Join the diagnoses along the axes `run` and `layer`, and average their summaries over the runs."""
    cells_by_run = []
    summaries_by_run = []
    for layers in diagnoses:
        cells_by_run.append(stack_datasets([layer.cells for layer in layers], "layer", layer_names))
        summaries_by_run.append(stack_datasets([layer.summaries for layer in layers], "layer", layer_names))
    cells = stack_datasets(cells_by_run, "run", run_names)
    summaries = stack_datasets(summaries_by_run, "run", run_names)

    for name in ("onset", "class_name", "class_count"):  # These are the same in every layer.
        if name in cells:
            cells[name] = cells[name].isel(layer=0, drop=True)
    cells["class_name"] = cells["class_name"].fillna("").astype(str)
    result = cells.assign(average_over_runs(summaries))
    kept_by_run = ("final_split", "mean_split", "aligned", "forward_transfer")
    return result.assign({f"{name}_by_run": summaries[name] for name in kept_by_run})
