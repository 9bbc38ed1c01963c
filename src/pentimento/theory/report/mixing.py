"""The report of a data-mixing run, and the panels that it shares with the figures of Lee et al."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes

from pentimento.common.intervals import half_width
from pentimento.common.report import Block, Plot, Report, Section
from pentimento.common.report.style import BLUE, GREY, panels
from pentimento.common.results import settings_of


class Mixing(Report):
    title = "Forgetting on mixed data"
    headline = ("forgetting", "reuse", "old_error", "new_error")

    def answer(self) -> list[str]:
        mean, seeds = self.result.forgetting.mean("seed").to_series(), self.result.sizes["seed"]
        over = "one seed" if seeds == 1 else f"{seeds} seeds"
        if len(mean) == 1:
            return [f"At α = {mean.index[0]:g} the first task's error changed by {mean.iloc[0]:+.3g}, over {over}."]
        return [
            f"Over {over}, forgetting was greatest at α = {mean.idxmax():g} ({mean.max():.3g}) "
            f"and least at α = {mean.idxmin():g} ({mean.min():.3g})."
        ]

    def shown(self) -> list[pd.DataFrame]:
        return [summary(self.result)]

    def sections(self) -> list[Section]:
        result, (errors, (curves, forgetting)) = self.result, panels(1, 2)
        draw_errors(curves, result.first_error.mean("seed"), result.old_error.mean("seed"))
        draw_mean(forgetting, result.forgetting, "forgetting")
        curves.legend(fontsize="small", frameon=False, ncols=2)
        units, (importance, reuse) = panels(1, 2)
        draw_importance(importance, result.first_importance[0], result.second_importance[0])
        draw_mean(reuse, result.reuse, "I¹·I²")
        return [
            Section("Forgetting", [_PROTOCOL, Plot("forgetting", errors, _ERRORS), summary(result)]),
            Section("Which units are used", [Plot("importance", units, _UNITS)]),
        ]

    def next_steps(self) -> list[Block]:
        return ["The shape depends on --pairing and --whiten, so try both. More --seeds narrow the intervals."]

    def tables(self) -> dict[str, pd.DataFrame]:
        start, end = (self.result.isel(epoch=at, drop=True) for at in (0, -1))
        runs = end[["stopped", "forgetting", "reuse"]].assign(switch_error=start.old_error)
        return {"records": runs.assign(end[["old_error", "new_error"]]).to_dataframe(["seed", "alpha"]).reset_index()}

    def record(self) -> dict[str, object]:
        return {"runs": self.tables()["records"].to_dict("records"), "settings": settings_of(self.result)}


_PROTOCOL = (
    "A network learned the first data set. It then got a new head and learned a blend: α times the first "
    "data set plus 1 − α times the second. Forgetting is the rise in the first task's test error, half the "
    "mean square, under its own head."
)
_ERRORS = (
    "Left: the first task's test error, averaged over seeds. At the dotted line training goes back to the "
    "best epoch so far and switches task. Right: mean forgetting, with a 95% interval over seeds."
)
_UNITS = (
    "A unit's importance is the rise in test error when it is masked. Left, for the first seed: bars are "
    "I¹, the first task's at the switch, and lines are I², the second task's at the end, coloured by α as "
    "above. Right: their dot product, which is high where the same units serve both tasks."
)


def summary(result: xr.Dataset) -> pd.DataFrame:
    """Means over seeds, one row for each α."""
    columns = {
        "error at switch": result.old_error[..., 0].mean("seed"),
        "error at end": result.old_error[..., -1].mean("seed"),
        "forgetting": result.forgetting.mean("seed"),
        "± 95%": _half_width(result.forgetting),
        "new task's error": result.new_error[..., -1].mean("seed"),
        "I¹·I²": result.reuse.mean("seed"),
    }
    table = pd.DataFrame({name: np.asarray(values) for name, values in columns.items()})
    table = table.map(lambda value: "–" if np.isnan(value) else f"{value:.5f}")  # Errors are small.
    table.insert(0, "α", [f"{alpha:g}" for alpha in result.alpha.values])
    return table


def draw_errors(axis: Axes, first: xr.DataArray, old: xr.DataArray) -> None:
    """The first task's error: `first` (epoch) before the switch, and `old` (alpha, epoch) after it."""
    switch = int(first.epoch[-1])
    axis.plot(first.epoch, first, color=GREY)
    axis.axvline(switch, color=GREY, linestyle=":", linewidth=1)
    for curve in old.transpose("alpha", "epoch"):
        axis.plot(switch + curve.epoch, curve, color=_colour(curve), label=f"α = {float(curve.alpha):g}")
    axis.set(xlabel="epoch", ylabel="first task's test error", yscale="log")


def draw_importance(axis: Axes, first: xr.DataArray, second: xr.DataArray) -> None:
    """One seed's importances: `first` (unit) as bars, and `second` (alpha, unit) as lines."""
    axis.bar(first.unit, first, color="#cccccc")
    for line in second.transpose("alpha", "unit"):
        axis.plot(line.unit, line, ".-", color=_colour(line))
    axis.set(xlabel="unit", ylabel="importance")
    axis.locator_params(axis="x", integer=True)


def draw_mean(axis: Axes, values: xr.DataArray, label: str) -> None:
    """The mean of `values` (seed, alpha) against α, with its 95% interval."""
    axis.errorbar(values.alpha, values.mean("seed"), _half_width(values), fmt="o-", color=BLUE, capsize=2)
    axis.set(xlabel="α (1 is the same task)", ylabel=label)


def _half_width(values: xr.DataArray) -> np.ndarray:
    return half_width(values.transpose("seed", ...).values)


def _colour(line: xr.DataArray) -> tuple[float, ...]:
    return colormaps["viridis"](0.95 * float(line.alpha))
