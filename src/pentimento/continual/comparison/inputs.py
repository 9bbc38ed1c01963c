"""Extract what a comparison needs from each kind of diagnosis, and from the repair of a run.

A *repetition* is a run, a fine-tuned model or an animal.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import xarray as xr

from pentimento.common import InputError
from pentimento.common.decomposition import PARTS
from pentimento.common.intervals import nanmean
from pentimento.common.resampling import bootstrap_ratio, pool_estimates
from pentimento.common.results import get_settings
from pentimento.common.terms import get_terms
from pentimento.continual.decompose.pairing import RunIdentity
from pentimento.continual.decompose.summary import METRICS, SHARED_PARTS, TaskCurves, compute_metrics

_RUN_MEASURES = (METRICS[0], "average_incremental_accuracy", *METRICS[1:], "confusion", "head_change", *PARTS)
_CURVES = ("live", "continual", "procrustes", "diagnostic", "live_seen", "live_within", "joint")


class Repetition(NamedTuple):
    """One repetition of a method.

    Attributes:
        result: Its diagnosis, or its repair.
        numbers: Its `value` by measure, and its `source`.
        subject: What was diagnosed, in words. It must be the same for all repetitions that are compared.
        identity: What it is paired by, if that is known.
        half_width: That of its own intervals, if they mean something when it is a method's only repetition.
    """

    result: xr.Dataset
    numbers: xr.Dataset
    subject: str
    identity: RunIdentity | None
    half_width: np.ndarray | None = None

    @property
    def training_settings(self) -> dict[str, object]:
        """The settings that one method's repetitions must share: the recorder's, and for a repair also its own."""
        settings = get_settings(self.result)
        names = [name for name in settings if name.startswith("training ")]
        if self.is_repair:
            names += ["exemplars", "shared_head"]
        return {name.removeprefix("training "): settings[name] for name in names}

    @property
    def is_repair(self) -> bool:
        return self.result.attrs["kind"] == "repair"

    @property
    def has_one_head(self) -> bool:
        """Whether it chooses among all tasks' classes."""
        return "joint" in self.result or "all_classes" in self.result

    def is_duplicate_of(self, other: "Repetition") -> bool:
        """Tell whether both are one run: under any name, the same features and heads. Probes may differ by seed."""
        if self.is_repair or other.is_repair:
            return self.result.equals(other.result)
        if "importance" not in self.result:
            return self.numbers.equals(other.numbers)
        seeds = {run.identity.seed for run in (self, other) if run.identity and run.identity.seed}
        if len(seeds) > 1:
            return False
        for name in ("live", "cka", "importance"):
            values = _drop_nan(self.result[name].values)
            other_values = _drop_nan(other.result[name].values)
            if values.shape != other_values.shape or not np.allclose(values, other_values, rtol=1e-5, atol=1e-9):
                return False
        return True


def _drop_nan(values: np.ndarray) -> np.ndarray:
    return values[~np.isnan(values)]


def _iter_runs(result: xr.Dataset) -> Iterator[Repetition]:
    """Yield each run of a diagnosis, with only its readout layer and its learned tasks, in order of onset."""
    layer = result.sel(layer=result.attrs["readout_layer"], drop=True)
    for run_index in range(layer.sizes["run"]):
        run = layer.isel(run=run_index)
        learned = np.flatnonzero(run["onset"].notnull().values)
        order = run["onset"].values[learned].argsort(kind="stable")
        run = run.isel(task=learned[order])
        identity = None
        if "labels_digest" in run:
            identity = RunIdentity(
                labels=str(run["labels_digest"].item()),
                examples=str(run["examples_digest"].item()),
                seed=str(run["training_seed"].item()),
                name=str(run["run"].item()),
            )
        yield Repetition(run, _summarize_run(run), f"{run.sizes['task']} tasks", identity)


def _summarize_run(run: xr.Dataset) -> xr.Dataset:
    """Compute one run's measures, and its mean live score: of the tasks `seen` after each, and `aligned` to onset."""
    sign = get_terms(run).sign
    run = run.isel(phase=run["diagnostic"].notnull().any("task").values)  # Other runs may have had more phases.
    n_phases = run.sizes["phase"]
    onsets = run["phase"].values.searchsorted(run["onset"].values)
    times = np.arange(-onsets.max(), n_phases - onsets.min())
    scores = {name: run[name].transpose("task", "phase").values for name in _CURVES if name in run}

    task_summaries = []
    for task_index, onset in enumerate(onsets):
        task_scores = {name: values[task_index] for name, values in scores.items()}
        task_summaries.append(TaskCurves(task_scores, np.array(np.nan), onset, sign).summarize(times))
    means = {name: nanmean(np.stack([summary[name] for summary in task_summaries]), 0) for name in task_summaries[0]}
    seen = np.array([scores["live"][onsets <= onset, onset].mean() for onset in onsets])

    measures = dict(zip(METRICS, means["metrics"], strict=True))
    measures |= dict(zip(PARTS, means["final_split"], strict=True))
    measures["average_incremental_accuracy"] = seen.mean()
    measures["head_change"] = means["head_change"]
    measures["confusion"] = means["shared_split"][SHARED_PARTS.index("confusion")] if "joint" in run else 0.0
    measures = {name: measures[name] for name in _RUN_MEASURES}
    measures["forward_transfer"] = run.get("forward_transfer_by_run", np.nan)

    is_joint_training = len(onsets) > 1 and (onsets == n_phases - 1).all()
    if is_joint_training:  # It has only a final score.
        measures = dict.fromkeys(measures, np.nan) | {"average_accuracy": measures["average_accuracy"]}
        seen[:-1] = np.nan
    return _build_numbers(run["run"].item(), measures).assign(
        jointly=float(is_joint_training),
        seen=xr.DataArray(seen, {"tasks_learned": 1 + np.arange(len(seen))}),
        aligned=xr.DataArray(means["aligned"][0, times >= 0], {"t": times[times >= 0]}),
    )


def _iter_repairs(result: xr.Dataset) -> Iterator[Repetition]:
    """Yield the run that was repaired. It has the measures that its last scores decide, and no decomposition."""
    name = str(get_settings(result)["run"])
    if "repaired_matrix" not in result:
        raise InputError(
            f"The repair of {name} is from version 0.1.0, which did not store the scores that a comparison needs. "
            "Repair that run again."
        )
    matrix = result["repaired_matrix"].transpose("learned_task", "phase")
    onsets = matrix["phase"].values.searchsorted(result["onset"].values)
    sign = get_terms(result).sign
    metrics = []
    for scores, onset in zip(matrix.values, onsets, strict=True):
        metrics.append(compute_metrics(scores, onset, len(scores) - 1, sign))
    measures = dict.fromkeys([*_RUN_MEASURES, "forward_transfer"], np.nan)
    measures |= dict(zip(METRICS, nanmean(np.array(metrics), 0), strict=True))

    n_tasks = len(onsets)
    numbers = _build_numbers(name, measures).assign(
        jointly=0.0,
        seen=xr.DataArray([measures["average_accuracy"]], {"tasks_learned": [n_tasks]}),
        aligned=xr.DataArray([np.nan], {"t": [0]}),
    )
    attributes = result.attrs
    identity = RunIdentity(
        attributes["labels_digest"], attributes["examples_digest"], attributes["training_seed"], name
    )
    yield Repetition(result, numbers, f"{n_tasks} tasks", identity)


def _iter_finetunes(result: xr.Dataset) -> Iterator[Repetition]:
    settings = get_settings(result)
    identity = None
    if "final_split" not in result:
        raise InputError(f"Fine-tunes are compared on old data, and {settings['after']} was diagnosed without any.")
    if "new_terms" in result.attrs:  # A comparison has one unit.
        result = result.drop_vars(["gain", "gain_high"])
    values = result["final_split"].to_series().to_dict() | {"gain": result.get("gain", np.nan)}
    highs = np.append(result["final_split_high"], result.get("gain_high", np.nan))
    if "old_sums" in result:
        identity = RunIdentity(_hash_documents(result, "old"), "", "", settings["after"])
    numbers = _build_numbers(settings["after"], values)
    yield Repetition(result, numbers, f"a {settings['model']}", identity, highs - numbers["value"].values)


def _iter_animals(result: xr.Dataset) -> Iterator[Repetition]:
    """Yield each animal, on its last day."""
    for name in result["run"].values.tolist():
        last_day = result.sel(run=name).isel(session=int(result["last"].sel(run=name)))
        last_day = last_day.reindex(part=[*PARTS, "misalignment", "offset_gain", "remapping"])
        numbers = _build_numbers(name, last_day["split"].to_series().to_dict())
        half_width = (last_day["split_high"] - last_day["split"]).values
        yield Repetition(result, numbers, "recordings", RunIdentity(name, "", "", name), half_width)


REPETITIONS: dict[str, Callable[[xr.Dataset], Iterator[Repetition]]] = {
    "diagnosis": _iter_runs,
    "repair": _iter_repairs,
    "checkpoint_diagnosis": _iter_finetunes,
    "recordings": _iter_animals,
}


def compute_paired_half_width(first: xr.Dataset, second: xr.Dataset) -> np.ndarray:
    """Compute half the interval's width for each difference of two fine-tunes that were scored on the same old data.

    That of the gain is NaN unless the new data was the same too.
    """

    def compute_half_width(task: str, documents_per_file: np.ndarray) -> np.ndarray:
        differences = np.atleast_2d(second[f"{task}_sums"].values - first[f"{task}_sums"].values)
        n_targets = first[f"{task}_targets"].values
        documents_by_file = np.split(np.arange(differences.shape[1]), np.cumsum(documents_per_file)[:-1])
        estimates = []
        for documents in documents_by_file:
            estimates.append(
                bootstrap_ratio(differences[:, documents], n_targets[documents], np.arange(len(documents)))
            )
        estimate = pool_estimates(estimates)
        return estimate.interval()[:, 1] - estimate.value

    both_have_new_data = "new_sums" in first and "new_sums" in second
    gain_half_width: np.ndarray | float = np.nan
    if both_have_new_data and _hash_documents(first, "new") == _hash_documents(second, "new"):
        gain_half_width = compute_half_width("new", np.array([first.sizes["new_document"]]))
    return np.append(compute_half_width("old", first["documents"].values), gain_half_width)


def _hash_documents(result: xr.Dataset, task: str) -> str:
    """Hash the documents that were scored, and how many targets each had."""
    return hashlib.sha256(np.array([result[f"{task}_key"], result[f"{task}_targets"]], np.int64).tobytes()).hexdigest()


def _build_numbers(source: str, values: Mapping[str, object]) -> xr.Dataset:
    variables = {"value": ("measure", np.array([*values.values()], float)), "source": np.array(source, object)}
    return xr.Dataset(variables, {"measure": [*values]})
