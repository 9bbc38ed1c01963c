"""The diagnosis of every layer of every repetition, joined into one result."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import pairwise

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import InputError, Progress, notice, stepper
from pentimento.common.intervals import half_width, standard_error
from pentimento.common.objectives.base import Objective
from pentimento.common.results import stamp
from pentimento.continual.decompose.classes import lost_dataset
from pentimento.continual.decompose.layer import LayerDiagnosis, diagnose_layer
from pentimento.continual.decompose.settings import Settings
from pentimento.continual.notices import Code
from pentimento.continual.runs.identity import examples_digest, labels_digest
from pentimento.continual.runs.run import Run
from pentimento.continual.runs.selection import is_shared, looks_shared, readout_layer, scored_by, stand_in_notices

Repetitions = Sequence[Sequence[Run]]
"""For each repetition of an experiment, its layers."""

_OF_HEADLINE = (Code.HEAD_AT_FLOOR, Code.PROBE_AT_FLOOR)  # Early layers may know little.


def diagnose_runs(
    runs: Repetitions, objective: Objective, settings: Settings, progress: Progress | None = None
) -> xr.Dataset:
    """Diagnose the tasks that have `objective`. Summaries are means over repetitions; see `with_uncertainty`."""
    runs = [[scored_by(run, objective) for run in layers] for layers in _with_same_layers(runs)]
    main = readout_layer(runs[0])
    mains = [layers[runs[0].index(main)] for layers in runs]
    shared = is_shared(main, settings.shared_head)
    for other in mains[1:]:
        if is_shared(other, settings.shared_head) != shared:
            raise InputError(
                f"Only one of {main.name} and {other.name} has one head for all tasks, so they are no repetitions. "
                "pentimento compare sets methods side by side."
            )
    advance = stepper(progress, sum(len(run.tasks) for layers in runs for run in layers))
    found = [[diagnose_layer(run, settings, shared, len(runs) == 1, advance) for run in layers] for layers in runs]

    by_layer = (pair for layers in found for pair in zip(layers, runs[0], strict=True))
    said = ((each, run) for layer, run in by_layer for each in layer.notices)
    notices = [each for each, run in said if run is main or each.code not in _OF_HEADLINE]
    if settings.shared_head is None and not main.manifest and looks_shared(main):
        notices.append(notice(Code.LOOKS_SHARED))
    at, names = runs[0].index(main), [layers[0].name for layers in runs]
    lost = lost_dataset([table for layers in found for table in layers[at].lost])
    notices += [said for run in mains for said in stand_in_notices(run)]
    described = asdict(settings) | {"shared_head": shared, "runs": names}
    if main.manifest:
        described |= {f"training {name}": value for name, value in main.manifest.settings.items()}
    joined = _joined(found, names, [run.layer for run in runs[0]]).assign(lost).assign(_identities(mains))
    result = stamp(joined, "diagnosis", described, notices)
    return result.assign_attrs(objective.terms.attributes(), readout_layer=main.layer)


def check_same_method(runs: Sequence[tuple[str, Mapping[str, object]]], varying: Sequence[str]) -> None:
    """Refuse to average runs, given by name and recorded settings, that differ in more than a seed or `varying`.

    A run that recorded no settings cannot be told from any other.
    """
    described = [(name, settings) for name, settings in runs if settings]
    for (first, ours), (second, theirs) in pairwise(described):
        for setting in {**ours, **theirs}:
            if ours.get(setting) != theirs.get(setting) and "seed" not in setting.lower() and setting not in varying:
                raise InputError(
                    f"{first} has {setting} = {ours.get(setting)!r} and {second} has {theirs.get(setting)!r}, so they "
                    "are not averaged as repetitions. To set them side by side, give each to pentimento compare as a "
                    f"method. If the setting does not change the method, give --varying {setting} (varying=)."
                )


def join(datasets: Sequence[xr.Dataset], axis: str, labels: Sequence[str]) -> xr.Dataset:
    """Stack datasets along a new axis. Numeric labels come out sorted, and names in order of first appearance."""
    union = {}
    for name in datasets[0].indexes:
        values = pd.unique(np.concatenate([each[name].values for each in datasets]))
        union[name] = np.sort(values) if values.dtype.kind in "if" else np.array(values, str)
    padded = [each.reindex(union) for each in datasets]
    return xr.concat(padded, axis, data_vars="all", join="exact").assign_coords({axis: list(labels)})


def with_uncertainty(summaries: xr.Dataset) -> xr.Dataset:
    """Each variable's mean over `run`. Several runs add `_se`, its standard error, and a 95% Student interval."""
    if summaries.sizes["run"] == 1:
        return summaries.isel(run=0, drop=True)
    result = summaries.mean("run")
    for name, values in summaries.items():
        mean, sample = result[name], values.transpose("run", ...).values
        half = half_width(sample)
        result[f"{name}_se"] = mean.copy(data=standard_error(sample))
        result[f"{name}_low"], result[f"{name}_high"] = mean - half, mean + half
    return result


def _identities(runs: Sequence[Run]) -> xr.Dataset:
    """What a comparison pairs runs by."""
    columns = {
        "labels_digest": [labels_digest(run) for run in runs],
        "examples_digest": [examples_digest(run) for run in runs],
        "training_seed": [str(run.manifest.settings.get("seed", "")) if run.manifest else "" for run in runs],
    }
    return xr.Dataset({name: ("run", np.array(values, object)) for name, values in columns.items()})


def _with_same_layers(runs: Repetitions) -> Repetitions:
    """Repetitions of a single layer may call it differently, and get the first one's name."""
    names = [run.layer for run in runs[0]]
    for other in runs[1:]:
        if (theirs := [run.layer for run in other]) != names and not len(theirs) == len(names) == 1:
            raise InputError(f"{other[0].name} has layers {theirs}, but {runs[0][0].name} has {names}.")
    return [[replace(run, layer=name) for run, name in zip(layers, names, strict=True)] for layers in runs]


def _joined(found: Sequence[Sequence[LayerDiagnosis]], runs: Sequence[str], layers: Sequence[str]) -> xr.Dataset:
    cells = join([join([layer.cells for layer in each], "layer", layers) for each in found], "run", runs)
    summaries = join([join([layer.summaries for layer in each], "layer", layers) for each in found], "run", runs)
    for name in {"onset", "class_name", "class_count"} & cells.keys():
        cells[name] = cells[name].isel(layer=0, drop=True)
    cells["class_name"] = cells["class_name"].fillna("").astype(str)
    by_run = {
        f"{name}_by_run": summaries[name] for name in ("final_split", "mean_split", "aligned", "forward_transfer")
    }
    return cells.assign(with_uncertainty(summaries)).assign(by_run)
