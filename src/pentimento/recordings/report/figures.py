"""Figures with a panel for each recording."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from pentimento.common.report.style import GREY, panels, percent_format, plain, scale_scores
from pentimento.common.terms import terms_of

_MAX_PANELS = 12


def shown_note(result: xr.Dataset) -> str:
    """A sentence for a caption, if some runs are not drawn."""
    return f" The first {_MAX_PANELS} recordings are drawn." * (result.sizes["run"] > _MAX_PANELS)


def curves_by_day(result: xr.Dataset, curves: Mapping[str, tuple[str, str]]) -> Figure:
    """Each variable of `curves`, with its label and colour, against the days."""
    terms, (figure, shown) = terms_of(result), _panels(result, 6.4, sharey=True)
    for axis, run in shown:
        for curve, (label, colour) in curves.items():
            if curve in run and run[curve].where(run.session != run.reference).notnull().any():
                values = run[curve].mean(set(run[curve].dims) - {"session"})
                axis.plot(run.session, values, "o-", color=colour, label=label, markersize=4, linewidth=1.2)
        if terms.percent:
            axis.set_ylim(0, 1.03)
            if "chance" in run:
                axis.axhline(float(run.chance), color=GREY, linestyle=":", label="chance")
        _name_days(axis.xaxis, run)
        axis.set(xlabel="day", ylabel=terms.unit)
    for axis in figure.axes:
        scale_scores(axis, terms)
    lines = {str(line.get_label()): line for axis in figure.axes for line in axis.lines}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=2, frameon=False)
    return figure


def matrices(result: xr.Dataset) -> Figure:
    """The day-by-day matrix. Scores below 0 have the colour of 0."""
    figure, shown = _panels(result.dropna("run", subset=["transfer"], how="all"), 4.6)
    for axis, run in shown:
        image = axis.imshow(run.transfer.transpose("trained", "session")[: run.sizes["session"]], vmin=0, vmax=1)
        _name_days(axis.xaxis, run)
        _name_days(axis.yaxis, run)
        axis.set(xlabel="tested on day", ylabel="trained on day")
    terms = terms_of(result)
    figure.colorbar(image, ax=figure.axes, label=terms.unit, format=percent_format(terms), shrink=0.8)
    return figure


def _panels(result: xr.Dataset, width: float, **shared: Any) -> tuple[Figure, Iterator[tuple[Axes, xr.Dataset]]]:
    names = result.run.values[:_MAX_PANELS]
    columns = min(len(names), 3)
    figure, axes = panels(-(-len(names) // columns), columns, size=(width if columns == 1 else 3.8, 3.4), **shared)
    for axis in axes[len(names) :]:
        axis.remove()
    for axis, name in zip(axes, names if len(names) > 1 else (), strict=False):
        axis.set_title(plain(name[-40:]))
    runs = (result.sel(run=name) for name in names)
    return figure, zip(axes, (run.isel(session=(run.day != "").values) for run in runs), strict=False)


def _name_days(axis: Axis, run: xr.Dataset) -> None:
    ticks = np.arange(0, run.sizes["session"], -(-run.sizes["session"] // 10))
    names = [plain(day[-24:]) for day in run.day.values[ticks]]
    slanted = axis.axis_name == "x" and max(map(len, names)) > 4  # type: ignore[attr-defined]
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if slanted else {}
    axis.set_ticks(ticks, names, **slant)
