"""The report of each kind of result, and the public calls that go through it."""

from pkgutil import resolve_name

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from pentimento.common import InputError, PathLike
from pentimento.common.report.base import Report

REPORTS = {
    "diagnosis": "continual.report.diagnosis:RunDiagnosis",
    "repair": "continual.report.realignment:RunRepair",
    "anthes2023": "papers.report.anthes2023:Anthes2023",
    "strategies": "papers.report.strategies:Strategies",
    "checkpoint_diagnosis": "finetuning.report.diagnosis:CheckpointDiagnosis",
    "checkpoint_repair": "finetuning.report.repaired:CheckpointRepair",
    "recordings": "recordings.report.diagnosis:RecordingsDiagnosis",
    "recordings_repair": "recordings.report.recalibration:RecordingsRepair",
    "comparison": "continual.comparison.report:Comparison",
    "simulation": "theory.report.simulation:Simulation",
    "schedule": "theory.report.schedule:Schedule",
    "mixing": "theory.report.mixing:Mixing",
    "lee2022": "papers.report.lee2022:Lee2022",
}


def make_report(result: xr.Dataset) -> Report:
    """Make the report that suits a result's attribute `kind`."""
    kind = str(getattr(result, "attrs", {}).get("kind", ""))
    if kind not in REPORTS:
        raise InputError(f"This is not a result that Pentimento can draw: its 'kind' attribute is {kind!r}.")
    return resolve_name(f"pentimento.{REPORTS[kind]}")(result)


def summary(result: xr.Dataset) -> dict[str, float]:
    """A result's main numbers in one flat dictionary, for an experiment tracker.

    A key is a variable and its labels, as in `final_split/rigid`, with `_low` and `_high` for the ends of an interval.
    It has only letters, digits and `_-./`. Undefined numbers are left out, and seeds are averaged.
    """
    return make_report(result).summary()


def tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """The tables of any result, by name. Shares are fractions in them.

    Every diagnosis has `records`, and `split` with the columns `part`, `value`, `low`, `high` and `unit`.
    That of a run with classes also has `classes`, `destinations` and `lost_examples`; that of checkpoints `scores`;
    and that of recordings `runs` and `matrix`.
    A repair has `records`, and one of a checkpoint also `shares` and `candidates`.
    A comparison has `methods`, `runs` and `differences`.
    A simulation has `curves`; and `orders`, from the best to the worst, if `order` was swept.
    """
    return make_report(result).tables()


def figures(result: xr.Dataset) -> dict[str, Figure]:
    """The figures of a result's report, by name, as Matplotlib objects to restyle or save."""
    return {plot.name: plot.figure for plot in make_report(result).page().plots}


def write_report(result: xr.Dataset, path: PathLike) -> None:
    """Write a result's report as one HTML file that works offline."""
    make_report(result).page().write(path)
