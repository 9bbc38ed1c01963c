"""The diagnosis of every layer of every repetition, joined into one result."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import count

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from pentimento.core.errors import InputError
from pentimento.core.results import stamp
from pentimento.diagnosis.layer import diagnose_layer
from pentimento.diagnosis.run import Run
from pentimento.diagnosis.settings import Settings
from pentimento.diagnosis.shared_head import is_shared
from pentimento.diagnosis.sources import readout_layer


def diagnose_runs(
    runs: list[list[Run]], settings: Settings, progress: Callable[[int, int], None] | None = None
) -> xr.Dataset:
    """Diagnose repetitions, each a list of layers. Summaries are means over them; see `with_uncertainty`."""
    layers = [run.layer for run in runs[0]]
    for other in runs[1:]:
        if len(other) == len(layers) == 1:
            other[0].layer = layers[0]
        elif [run.layer for run in other] != layers:
            raise InputError(
                f"{other[0].name} has layers {[run.layer for run in other]}, but {runs[0][0].name} has {layers}."
            )
    main = readout_layer(runs[0])
    shared = is_shared(main, settings.shared_head)
    every = [run for repetition in runs for run in repetition]
    for run in every:  # Find bad input now, not after minutes of fitting.
        for task in run.tasks:
            for phase in task.phases:
                run.both_splits(task, phase)
    done, total = count(1), sum(len(run.tasks) for run in every)

    def advance() -> None:
        if progress:
            progress(next(done), total)

    found = [[diagnose_layer(run, settings, shared, len(runs) == 1, advance) for run in each] for each in runs]
    names = [each[0].name for each in runs]
    cells = join([join([layer[0] for layer in each], "layer", layers) for each in found], "run", names)
    summaries = join([join([layer[1] for layer in each], "layer", layers) for each in found], "run", names)
    for name in ("onset", "class_name"):
        cells[name] = cells[name].isel(layer=0, drop=True)
    cells["class_name"] = cells["class_name"].fillna("").astype(str)
    by_run = {f"{name}_by_run": summaries[name] for name in ("final_split", "mean_split", "aligned")}
    result = cells.assign(with_uncertainty(summaries)).assign(by_run)

    warnings = [warning for each in found for layer in each for warning in layer[2]]
    if settings.shared_head is None and not main.notes and main.looks_shared():
        warnings.append(
            "The tasks seem to share one head. --shared-head (shared_head=True) sets confusion between tasks apart."
        )
    described = asdict(settings) | {"shared_head": shared, "runs": names}
    described |= {f"training {name}": value for name, value in main.notes.get("settings", {}).items()}
    return stamp(result, "diagnosis", described, warnings).assign_attrs(readout_layer=main.layer)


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
        runs = values.count("run").where(lambda counted: counted > 1)
        error = np.sqrt(((values - result[name]) ** 2).sum("run") / (runs - 1) / runs)
        half = error * stats.t.ppf(0.975, runs - 1)
        result = result.assign(
            {f"{name}_se": error, f"{name}_low": result[name] - half, f"{name}_high": result[name] + half}
        )
    return result
