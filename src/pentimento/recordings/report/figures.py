"""Figures with a panel for each recording."""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure

from pentimento.common.report.style import GREY, escape_label, make_panels, percent_format, scale_scores
from pentimento.common.terms import get_terms

# More panels would make a figure too large to read. The tables have every run.
_MAX_PANELS = 12


def describe_omitted_runs(result: xr.Dataset) -> str:
    """Return a sentence to append to a caption, if some runs are not drawn."""
    return f" Only the first {_MAX_PANELS} recordings are shown." if result.sizes["run"] > _MAX_PANELS else ""


def plot_curves_by_day(result: xr.Dataset, curves: Mapping[str, tuple[str, str]]) -> Figure:
    """Plot each variable of `curves`, with its label and colour, against the days."""
    terms = get_terms(result)
    figure, run_panels = _make_run_panels(result, 6.4, sharey=True)
    for axis, run in run_panels:
        for curve, (label, colour) in curves.items():
            if curve in run and run[curve].where(run.session != run.reference).notnull().any():
                values = run[curve].mean(set(run[curve].dims) - {"session"})
                axis.plot(run.session, values, "o-", color=colour, label=label, markersize=4, linewidth=1.2)
        if terms.percent:
            axis.set_ylim(0, 1.03)
            if "chance" in run:
                axis.axhline(float(run.chance), color=GREY, linestyle=":", label="chance")
        _label_days(axis.xaxis, run)
        axis.set(xlabel="day", ylabel=terms.unit)
    for axis in figure.axes:
        scale_scores(axis, terms)
    line_by_label = {str(line.get_label()): line for axis in figure.axes for line in axis.lines}
    figure.legend(line_by_label.values(), line_by_label, loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_transfer_matrices(result: xr.Dataset) -> Figure:
    """Plot each run's day-by-day matrix. Scores below 0 have the colour of 0."""
    figure, run_panels = _make_run_panels(result.dropna("run", subset=["transfer"], how="all"), 4.6)
    for axis, run in run_panels:
        scores = run.transfer.transpose("trained", "session")[: run.sizes["session"]]
        image = axis.imshow(scores, vmin=0, vmax=1)
        _label_days(axis.xaxis, run)
        _label_days(axis.yaxis, run)
        axis.set(xlabel="tested on day", ylabel="trained on day")
    terms = get_terms(result)
    figure.colorbar(image, ax=figure.axes, label=terms.unit, format=percent_format(terms), shrink=0.8)
    return figure


def _make_run_panels(
    result: xr.Dataset, single_width: float, **shared: Any
) -> tuple[Figure, list[tuple[Axes, xr.Dataset]]]:
    """Make a panel for each run, and pair it with that run's recorded days."""
    names = result.run.values[:_MAX_PANELS]
    n_columns = min(len(names), 3)
    n_rows = ceil(len(names) / n_columns)
    width = single_width if n_columns == 1 else 3.8
    figure, axes = make_panels(n_rows, n_columns, size=(width, 3.4), **shared)
    for axis in axes[len(names) :]:
        axis.remove()

    run_panels = []
    for axis, name in zip(axes, names, strict=False):
        if len(names) > 1:
            axis.set_title(escape_label(name[-40:]))
        run = result.sel(run=name)
        run_panels.append((axis, run.isel(session=(run.day != "").values)))
    return figure, run_panels


def _label_days(axis: Axis, run: xr.Dataset) -> None:
    """Put the names of up to ten days on an axis."""
    n_days = run.sizes["session"]
    ticks = np.arange(0, n_days, ceil(n_days / 10))
    names = [escape_label(day[-24:]) for day in run.day.values[ticks]]
    if isinstance(axis, XAxis) and max(map(len, names)) > 4:
        axis.set_ticks(ticks, names, rotation=30, ha="right")
    else:
        axis.set_ticks(ticks, names)
