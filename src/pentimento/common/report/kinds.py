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
        raise InputError(
            f"Pentimento cannot make a report of this object, because its 'kind' attribute is {kind!r}. "
            "Pass a result that a Pentimento call or load_result returned."
        )
    return resolve_name(f"pentimento.{REPORTS[kind]}")(result)


def summary(result: xr.Dataset) -> dict[str, float]:
    """Return a result's main numbers in one flat dictionary, for an experiment tracker.

    A key is a variable and its labels, as in `final_split/rigid`, with `_low` and `_high` for the ends of an interval.
    It has only letters, digits and `_-./`. Undefined numbers are left out, and seeds are averaged.
    """
    return make_report(result).summary()


def tables(result: xr.Dataset) -> dict[str, pd.DataFrame]:
    """Return the tables of any result, by name. Proportions in them are fractions from 0 to 1.

    Every diagnosis has `records`, and `split` with the columns `part`, `value`, `low`, `high` and `unit`.
    A diagnosis of a classification run also has `classes`, `destinations` and `lost_examples`.
    A diagnosis of checkpoints also has `scores`, and a diagnosis of recordings has `runs` and `matrix`.
    Every repair has `records`. A repair of a checkpoint also has `shares` and `candidates`.
    A comparison has `methods`, `runs` and `differences`.
    A simulation has `curves`. If `order` was swept, it also has `orders`, sorted from best to worst.
    """
    return make_report(result).tables()


def figures(result: xr.Dataset) -> dict[str, Figure]:
    """Return the figures of a result's report, by name, as Matplotlib objects to restyle or save."""
    return {plot.name: plot.figure for plot in make_report(result).page().plots}


def write_report(result: xr.Dataset, path: PathLike) -> None:
    """Write a result's report as one HTML file that works offline."""
    make_report(result).page().write(path)
