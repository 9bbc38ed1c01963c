"""The report of a data-mixing run, and the panels that it shares with the figures of Lee et al."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes

from pentimento.common.intervals import half_width
from pentimento.common.report import Block, Plot, Report, Section
from pentimento.common.report.style import BLUE, GREY, make_panels
from pentimento.common.results import get_settings
from pentimento.theory.mixing.peak import estimate_hump
from pentimento.theory.report.advice import advise_on_mixing


class Mixing(Report):
    """The report of `mix`."""

    title = "Forgetting on mixed data"
    headline = ("forgetting", "reuse", "old_error", "new_error")

    def answer(self) -> list[str]:
        n_seeds = self.result.sizes["seed"]
        seeds = "one seed" if n_seeds == 1 else f"{n_seeds} seeds"
        forgetting = compute_forgetting(self.result.old_error).mean("seed")
        sentences = []
        for epoch in sorted({1, int(forgetting.epoch[-1])}):
            by_alpha = forgetting.sel(epoch=epoch).to_series()
            when = f"After {_name_epochs(epoch)} of the second task, averaged over {seeds},"
            if len(by_alpha) == 1:
                sentences.append(f"{when} forgetting at α = {by_alpha.index[0]:g} was {by_alpha.iloc[0]:+.3g}.")
            else:
                sentences.append(
                    f"{when} forgetting was greatest at α = {by_alpha.idxmax():g} ({by_alpha.max():.3g}) "
                    f"and least at α = {by_alpha.idxmin():g} ({by_alpha.min():.3g}).{_judge_peak(self.result, epoch)}"
                )
        return sentences

    def terminal_tables(self) -> list[pd.DataFrame]:
        return [build_time_table(self.result), build_summary_table(self.result)]

    def sections(self) -> list[Section]:
        result = self.result
        errors_figure, (curves_axis, early_axis, final_axis) = make_panels(1, 3, size=(3.2, 3.0))
        draw_errors(curves_axis, result.first_error.mean("seed"), result.old_error.mean("seed"))
        draw_mean(early_axis, compute_forgetting(result.old_error).sel(epoch=1), "forgetting after 1 epoch")
        draw_mean(final_axis, result.forgetting, "forgetting at the end")
        curves_axis.legend(fontsize="small", frameon=False, ncols=2)

        units_figure, (importance_axis, reuse_axis) = make_panels(1, 2)
        draw_importance(importance_axis, result.first_importance[0], result.second_importance[0])
        draw_mean(reuse_axis, result.reuse, "I¹·I²")
        errors = Plot("forgetting", errors_figure, _ERRORS_CAPTION)
        return [
            Section("Forgetting", [_PROTOCOL, errors, build_time_table(result), build_summary_table(result)]),
            Section("Which units are used", [Plot("importance", units_figure, _UNITS_CAPTION)]),
        ]

    def next_steps(self) -> list[Block]:
        return [advise_on_mixing(self.result)]

    def tables(self) -> dict[str, pd.DataFrame]:
        start = self.result.isel(epoch=0, drop=True)
        end = self.result.isel(epoch=-1, drop=True)
        runs = end[["stopped", "forgetting", "reuse"]].assign(switch_error=start.old_error)
        runs["early_forgetting"] = compute_forgetting(self.result.old_error).sel(epoch=1, drop=True)
        return {"records": runs.assign(end[["old_error", "new_error"]]).to_dataframe(["seed", "alpha"]).reset_index()}

    def record(self) -> dict[str, object]:
        return {"runs": self.tables()["records"].to_dict("records"), "settings": get_settings(self.result)}


_PROTOCOL = (
    "A network learned the first data set. It then got a new head and learned a blend: α times the first "
    "data set plus 1 − α times the second. Forgetting is the rise in the first task's test error (half the "
    "mean squared error), measured with that task's own head."
)
_ERRORS_CAPTION = (
    "The left panel shows the first task's test error, averaged over seeds. At the dotted line, training returns to "
    "the best epoch so far and switches task. The other panels show mean forgetting, with a 95% interval over seeds."
)
_UNITS_CAPTION = (
    "A unit's importance is the rise in test error when it is masked. In the left panel, for the first seed, bars show "
    "the importances for the first task at the switch (I¹), and lines show those for the second task at the end (I²), "
    "coloured by α as above. The right panel shows their dot product, which is high if the same units serve both tasks."
)


def compute_forgetting(old_error: xr.DataArray) -> xr.DataArray:
    """Compute the rise in the first task's error since the switch, in every epoch."""
    return old_error - old_error.isel(epoch=0, drop=True)


def build_time_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate the mean forgetting, with a row for each of some epochs and a column for each α."""
    last_epoch = int(result.epoch[-1])
    epochs = [epoch for epoch in (1, 3, 10, 30, 100, 300, 1000, 3000) if epoch < last_epoch] + [last_epoch]
    forgetting = compute_forgetting(result.old_error).mean("seed").sel(epoch=epochs)
    columns = {"forgetting after": [_name_epochs(epoch) for epoch in epochs]}
    for alpha in result.alpha.values:
        columns[f"α = {alpha:g}"] = [f"{value:.5f}" for value in forgetting.sel(alpha=alpha).values]
    return pd.DataFrame(columns)


def _judge_peak(result: xr.Dataset, epoch: int) -> str:
    """Return a sentence to append, on whether an intermediate α forgets clearly more than both extremes."""
    if result.sizes["alpha"] < 3:
        return ""
    if result.sizes["seed"] == 1:
        return " One seed cannot show a peak at intermediate α."
    forgetting = compute_forgetting(result.old_error).sel(epoch=epoch).sortby("alpha").transpose("seed", "alpha")
    height, low, high = estimate_hump(forgetting.values)
    verdict = "There is a clear peak" if low > 0 else "There is no clear peak"
    return (
        f" {verdict} at intermediate α: the worst intermediate α minus the worse extreme is {height:.2g} "
        f"({low:.2g} to {high:.2g}, paired by seed)."
    )


def _name_epochs(count: int) -> str:
    return "1 epoch" if count == 1 else f"{count} epochs"


def build_summary_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate the means over seeds, one row for each α."""
    columns = {
        "error at switch": result.old_error[..., 0].mean("seed"),
        "error at end": result.old_error[..., -1].mean("seed"),
        "forgetting at end": result.forgetting.mean("seed"),
        "± 95%": _compute_half_width(result.forgetting),
        "new task's error": result.new_error[..., -1].mean("seed"),
        "I¹·I²": result.reuse.mean("seed"),
    }
    table = pd.DataFrame({name: np.asarray(values) for name, values in columns.items()})
    table = table.map(lambda value: "–" if np.isnan(value) else f"{value:.5f}")  # Errors are small.
    table.insert(0, "α", [f"{alpha:g}" for alpha in result.alpha.values])
    return table


def draw_errors(axis: Axes, first: xr.DataArray, old: xr.DataArray) -> None:
    """Draw the first task's error: `first` (epoch) before the switch, and `old` (alpha, epoch) after it."""
    switch = int(first.epoch[-1])
    axis.plot(first.epoch, first, color=GREY)
    axis.axvline(switch, color=GREY, linestyle=":", linewidth=1)
    for curve in old.transpose("alpha", "epoch"):
        axis.plot(switch + curve.epoch, curve, color=_get_alpha_colour(curve), label=f"α = {float(curve.alpha):g}")
    axis.set(xlabel="epoch", ylabel="first task's test error", yscale="log")


def draw_importance(axis: Axes, first: xr.DataArray, second: xr.DataArray) -> None:
    """Draw one seed's importances: `first` (unit) as bars, and `second` (alpha, unit) as lines."""
    axis.bar(first.unit, first, color="#cccccc")
    for line in second.transpose("alpha", "unit"):
        axis.plot(line.unit, line, ".-", color=_get_alpha_colour(line))
    axis.set(xlabel="unit", ylabel="importance")
    axis.locator_params(axis="x", integer=True)


def draw_mean(axis: Axes, values: xr.DataArray, label: str) -> None:
    """Draw the mean of `values` (seed, alpha) against α, with its 95% interval."""
    axis.errorbar(values.alpha, values.mean("seed"), _compute_half_width(values), fmt="o-", color=BLUE, capsize=2)
    axis.set(xlabel="α (1 is the same task)", ylabel=label)


def _compute_half_width(values: xr.DataArray) -> np.ndarray:
    return half_width(values.transpose("seed", ...).values)


def _get_alpha_colour(line: xr.DataArray) -> tuple[float, ...]:
    return colormaps["viridis"](0.95 * float(line.alpha))
