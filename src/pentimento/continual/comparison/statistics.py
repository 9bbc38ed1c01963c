"""Compare several methods' diagnoses: a few numbers for each repetition, their means, and their differences."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import InputError, Notice, notice
from pentimento.common.errors import prefix_errors
from pentimento.common.intervals import half_width, nanmean, standard_error, t_critical_value
from pentimento.common.terms import get_terms
from pentimento.continual.comparison.inputs import REPETITIONS, Repetition, compute_paired_half_width
from pentimento.continual.decompose.pairing import pair_runs
from pentimento.continual.decompose.repetitions import check_same_method
from pentimento.continual.notices import Code

Methods = Mapping[str, Sequence[Repetition]]


def compare_diagnoses(
    methods: Mapping[str, Sequence[xr.Dataset]], varying: Sequence[str] = ()
) -> tuple[xr.Dataset, list[Notice]]:
    """Compare methods that have one or more diagnoses each, all of one kind. A run counts once, however often given.

    The runs of one method may differ in their seeds, and in the settings that are `varying`.
    """
    runs = {name: collect_distinct_repetitions(name, results, varying) for name, results in methods.items()}
    _check_comparable(runs)
    by_method = [_stack([run.numbers for run in repetitions], "repetition") for repetitions in runs.values()]
    # The axis is not called `method`, which `sel` would take for its own argument.
    result = _stack(by_method, "method_name").assign_coords(method_name=np.array(list(runs), object))
    result["source"] = result["source"].fillna("").astype(str)
    result = _average_over_repetitions(result, runs)
    differences, notices = _compute_differences(runs)

    if "jointly" in result:
        is_mixed = result["jointly"].max("repetition") != result["jointly"].min("repetition")
        if is_mixed.any():
            name = is_mixed.idxmax().item()
            raise InputError(f"Method '{name}' has both joint and sequential runs. Give them as separate methods.")
        result["jointly"] = result["jointly"].max("repetition")
    single_repetition = [name for name, repetitions in runs.items() if _has_own_interval(repetitions)]
    if single_repetition:
        notices.append(notice(Code.ONE_REPETITION, single_repetition))
    shared_head = [name for name, repetitions in runs.items() if repetitions[0].has_one_head]
    if 0 < len(shared_head) < len(runs):
        notices.append(notice(Code.MIXED_HEADS, shared_head))

    result = result.assign(differences)
    if "forward_transfer" in result["measure"] and result["value"].sel(measure="forward_transfer").isnull().all():
        result = result.drop_sel(measure="forward_transfer")
    is_repair = [int(repetitions[0].is_repair) for repetitions in runs.values()]
    if any(is_repair):
        result["is_repair"] = ("method_name", is_repair)
        exemplars = [max(run.result.attrs.get("exemplars", 0) for run in method) for method in runs.values()]
        result["repair_exemplars"] = ("method_name", exemplars)
    first_result = next(iter(methods.values()))[0]
    compared = "diagnosis" if any(is_repair) else first_result.attrs["kind"]  # A repair is reported as a run is.
    return result.assign_attrs(compared=compared), notices


def collect_distinct_repetitions(name: str, results: Sequence[xr.Dataset], varying: Sequence[str]) -> list[Repetition]:
    """List a method's repetitions, once each, and check that they are of one method."""
    repetitions: list[Repetition] = []
    for result in results:
        iter_repetitions = REPETITIONS[result.attrs["kind"]]
        for run in iter_repetitions(result):
            if not any(run.is_duplicate_of(other) for other in repetitions):
                repetitions.append(run)
    if len({run.is_repair for run in repetitions}) > 1:
        raise InputError(f"Method '{name}' has both repaired and unrepaired runs. Give them as separate methods.")
    prefix = "the repair of " if repetitions and repetitions[0].is_repair else ""
    described = [(f"{prefix}{run.numbers['source'].item()}", run.training_settings) for run in repetitions]
    with prefix_errors(f"Method '{name}'"):
        check_same_method(described, varying)
    return repetitions


def _check_comparable(runs: Methods) -> None:
    """Refuse repetitions that differ in their unit or their subject."""
    labelled_runs = []
    for name, repetitions in runs.items():
        labelled_runs += [(f"'{name}' ({run.numbers['source'].item()})", run) for run in repetitions]
    first_label, first_run = labelled_runs[0]
    first_unit = get_terms(first_run.result).unit
    for label, run in labelled_runs[1:]:
        unit = get_terms(run.result).unit
        if unit != first_unit:
            raise InputError(
                f"{first_label} is scored by {first_unit} and {label} by {unit}, so they cannot be compared."
            )
        if run.subject != first_run.subject:
            raise InputError(
                f"{first_label} has {first_run.subject} and {label} has {run.subject}, so they cannot be compared."
            )


def _average_over_repetitions(result: xr.Dataset, runs: Methods) -> xr.Dataset:
    """Replace each variable by its mean, with `_low` and `_high`. The repetitions' own values move to `_by_run`."""
    for name in ("value", "seen", "aligned"):
        if name not in result:
            continue
        sample = result[name].transpose("repetition", ...)
        if name == "value":
            means = np.array([_compute_mean(repetitions) for repetitions in runs.values()])
            half_widths = np.array([_compute_half_width(repetitions) for repetitions in runs.values()])
        else:
            means = nanmean(sample.values, 0)
            half_widths = half_width(sample.values)
        mean = sample.isel(repetition=0, drop=True).copy(data=means)
        result = result.assign({f"{name}_by_run": result[name], name: mean})
        result = result.assign({f"{name}_low": mean - half_widths, f"{name}_high": mean + half_widths})
    return result


def _stack(datasets: Sequence[xr.Dataset], axis: str) -> xr.Dataset:
    return xr.concat(datasets, pd.RangeIndex(len(datasets), name=axis), data_vars="all", join="outer")


def _get_values(runs: Sequence[Repetition]) -> np.ndarray:
    return np.array([run.numbers["value"].values for run in runs])


def _compute_mean(runs: Sequence[Repetition]) -> np.ndarray:
    return _get_values(runs).mean(0)


def _has_own_interval(runs: Sequence[Repetition]) -> bool:
    """Tell whether a method's interval is that of its only repetition."""
    return len(runs) == 1 and runs[0].half_width is not None


def _compute_half_width(runs: Sequence[Repetition]) -> np.ndarray:
    return np.asarray(runs[0].half_width) if _has_own_interval(runs) else half_width(_get_values(runs))


def _compute_differences(runs: Methods) -> tuple[xr.Dataset, list[Notice]]:
    """Subtract, of every two methods, the earlier from the later."""
    notices = []
    for name, repetitions in runs.items():
        if any(run.identity is None for run in repetitions):
            notices.append(notice(Code.NOT_IDENTIFIED, [name]))

    pairs = list(combinations(runs, 2))
    differences = []
    half_widths = []
    paired_flags = []
    for baseline, method in pairs:
        order, objection = pair_runs([run.identity for run in runs[baseline]], [run.identity for run in runs[method]])
        if objection:
            notices.append(notice(objection, first=baseline, second=method))
        pair_half_width, is_paired = _compute_difference_half_width(runs[baseline], runs[method], order)
        differences.append(_compute_mean(runs[method]) - _compute_mean(runs[baseline]))
        half_widths.append(pair_half_width)
        paired_flags.append(int(is_paired))

    difference = np.array(differences)
    variables = {
        "pair_method": ("pair", np.array([method for _, method in pairs], object)),
        "pair_baseline": ("pair", np.array([baseline for baseline, _ in pairs], object)),
        "paired": ("pair", np.array(paired_flags)),
        "difference": (("pair", "measure"), difference),
        "difference_low": (("pair", "measure"), difference - np.array(half_widths)),
        "difference_high": (("pair", "measure"), difference + np.array(half_widths)),
    }
    return xr.Dataset(variables), notices


def _compute_difference_half_width(
    baseline: Sequence[Repetition], method: Sequence[Repetition], order: np.ndarray | None
) -> tuple[np.ndarray, bool]:
    """Return half the interval's width, and whether it is paired. Over repetitions it is Student's or Welch's."""
    if _has_own_interval(baseline) or _has_own_interval(method):
        independent = np.hypot(_compute_half_width(baseline), _compute_half_width(method))
        if order is None or "old_sums" not in baseline[0].result:
            return independent, False
        by_document = compute_paired_half_width(baseline[0].result, method[0].result)
        return np.where(np.isnan(by_document), independent, by_document), True
    if order is None:
        return _compute_welch_half_width(_get_values(baseline), _get_values(method)), False
    return half_width(_get_values(method)[order] - _get_values(baseline)), True


def _compute_welch_half_width(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute half the interval's width for a difference of two independent means, whose variances may differ."""
    first_variance = standard_error(first) ** 2
    second_variance = standard_error(second) ** 2
    variance = first_variance + second_variance
    # The Welch–Satterthwaite degrees of freedom.
    denominator = first_variance**2 / max(len(first) - 1, 1) + second_variance**2 / max(len(second) - 1, 1)
    degrees_of_freedom = np.divide(variance**2, denominator, out=np.ones_like(variance), where=denominator > 0)
    return t_critical_value(degrees_of_freedom) * np.sqrt(variance)
