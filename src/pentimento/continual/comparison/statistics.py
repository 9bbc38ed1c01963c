"""Several methods' diagnoses side by side: a few numbers for each repetition, their means, and their differences."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import InputError, Notice, notice
from pentimento.common.errors import titled
from pentimento.common.intervals import half_width, mean_of, standard_error, student_factor
from pentimento.common.terms import terms_of
from pentimento.continual.comparison.inputs import REPETITIONS, Repetition, paired_by_document
from pentimento.continual.decompose.pairing import paired
from pentimento.continual.decompose.repetitions import check_same_method
from pentimento.continual.notices import Code

Methods = Mapping[str, Sequence[Repetition]]


def compare_diagnoses(
    methods: Mapping[str, Sequence[xr.Dataset]], varying: Sequence[str] = ()
) -> tuple[xr.Dataset, list[Notice]]:
    """Compare methods that have one or more diagnoses each, all of one kind. A run counts once, however often given.

    The runs of one method may differ in their seeds, and in the settings that are `varying`.
    """
    runs: dict[str, list[Repetition]] = {name: [] for name in methods}
    for name, results in methods.items():
        for run in (run for result in results for run in REPETITIONS[result.attrs["kind"]](result)):
            if not any(map(run.repeats, runs[name])):
                runs[name].append(run)
        with titled(f"Method '{name}'"):
            check_same_method([(run.numbers["source"].item(), run.training_settings) for run in runs[name]], varying)
    _check_alike(runs)
    by_run = [_stacked([run.numbers for run in each], "repetition") for each in runs.values()]
    # The axis is not called `method`, which `sel` would take for its own argument.
    result = _stacked(by_run, "method_name").assign_coords(method_name=np.array(list(runs), object))
    result["source"] = result["source"].fillna("").astype(str)
    for name in (name for name in ("value", "seen", "aligned") if name in result):
        sample = result[name].transpose("repetition", ...)
        if name == "value":
            means, half = (np.array([each(own) for own in runs.values()]) for each in (_mean, _half_width))
        else:
            means, half = mean_of(sample.values, 0), half_width(sample.values)
        mean = sample.isel(repetition=0, drop=True).copy(data=means)
        result = result.assign({f"{name}_by_run": result[name], name: mean})
        result = result.assign({f"{name}_low": mean - half, f"{name}_high": mean + half})
    differences, notices = _differences(runs)
    if "jointly" in result:
        if (mixed := result["jointly"].max("repetition") != result["jointly"].min("repetition")).any():
            raise InputError(f"Method '{mixed.idxmax().item()}' has both joint and sequential runs. Give them apart.")
        result["jointly"] = result["jointly"].max("repetition")
    if single := [name for name, repetitions in runs.items() if _stands_alone(repetitions)]:
        notices.append(notice(Code.ONE_REPETITION, single))
    if 0 < len(shared := [name for name, each in runs.items() if "joint" in each[0].result]) < len(runs):
        notices.append(notice(Code.MIXED_HEADS, shared))
    result = result.assign(differences)
    if "forward_transfer" in result["measure"] and result["value"].sel(measure="forward_transfer").isnull().all():
        result = result.drop_sel(measure="forward_transfer")
    return result.assign_attrs(compared=next(iter(methods.values()))[0].attrs["kind"]), notices


def _check_alike(runs: Methods) -> None:
    (name, first), *others = ((name, run) for name, each in runs.items() for run in each)
    for other, run in others:
        one, two = (f"'{method}' ({each.numbers['source'].item()})" for method, each in ((name, first), (other, run)))
        if (unit := terms_of(run.result).unit) != (wanted := terms_of(first.result).unit):
            raise InputError(f"{one} is scored by {wanted} and {two} by {unit}: they cannot be compared.")
        if run.subject != first.subject:
            raise InputError(f"{one} has {first.subject} and {two} has {run.subject}: they cannot be compared.")


def _stacked(datasets: Sequence[xr.Dataset], axis: str) -> xr.Dataset:
    return xr.concat(datasets, pd.RangeIndex(len(datasets), name=axis), data_vars="all", join="outer")


def _values(runs: Sequence[Repetition]) -> np.ndarray:
    return np.array([run.numbers["value"].values for run in runs])


def _mean(runs: Sequence[Repetition]) -> np.ndarray:
    return _values(runs).mean(0)


def _stands_alone(runs: Sequence[Repetition]) -> bool:
    """Whether a method's interval is that of its only repetition."""
    return len(runs) == 1 and runs[0].half_width is not None


def _half_width(runs: Sequence[Repetition]) -> np.ndarray:
    return np.asarray(runs[0].half_width) if _stands_alone(runs) else half_width(_values(runs))


def _differences(runs: Methods) -> tuple[xr.Dataset, list[Notice]]:
    """Of every two methods, the later less the earlier."""
    unknown = (name for name, each in runs.items() if any(run.identity is None for run in each))
    rows, notices = [], [notice(Code.NOT_IDENTIFIED, [name]) for name in unknown]
    for first, second in combinations(runs, 2):
        ones, others = runs[first], runs[second]
        order, objection = paired(*([run.identity for run in each] for each in (ones, others)))
        notices += [notice(objection, first=first, second=second)] if objection else []
        half, is_paired = _spread_of_difference(ones, others, order)
        rows.append((second, first, int(is_paired), _mean(others) - _mean(ones), half))
    later, earlier, flags, mean, half = map(np.array, zip(*rows, strict=True))
    names = {"pair_method": later.astype(object), "pair_baseline": earlier.astype(object), "paired": flags}
    numbers = {"difference": mean, "difference_low": mean - half, "difference_high": mean + half}
    variables = {name: (("pair", "measure")[: each.ndim], each) for name, each in (names | numbers).items()}
    return xr.Dataset(variables), notices


def _spread_of_difference(
    ones: Sequence[Repetition], others: Sequence[Repetition], order: np.ndarray | None
) -> tuple[np.ndarray, bool]:
    """Half the interval's width, and whether it is paired. Over repetitions it is Student's, or else Welch's."""
    if _stands_alone(ones) or _stands_alone(others):
        independent = np.hypot(_half_width(ones), _half_width(others))
        if order is None or "old_sums" not in ones[0].result:
            return independent, False
        by_document = paired_by_document(ones[0].result, others[0].result)
        return np.where(np.isnan(by_document), independent, by_document), True
    if order is None:
        return _welch(_values(ones), _values(others)), False
    return half_width(_values(others)[order] - _values(ones)), True


def _welch(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Half the width of the interval for a difference of two independent means, whose variances may differ."""
    squares = [standard_error(each) ** 2 for each in (one, other)]
    freedoms = [max(len(each) - 1, 1) for each in (one, other)]
    spread = sum(each**2 / freedom for each, freedom in zip(squares, freedoms, strict=True))
    total = squares[0] + squares[1]
    return student_factor(np.divide(total**2, spread, out=np.ones_like(total), where=spread > 0)) * np.sqrt(total)
