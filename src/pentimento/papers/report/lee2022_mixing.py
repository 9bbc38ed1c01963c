"""Figures 4 and 8 of Lee et al., from the `mix_` variables of a reproduction."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.figure import Figure

from pentimento.common.report import Plot, Section
from pentimento.common.report.style import BLUE, GREY, make_panels
from pentimento.theory.report.mixing import draw_errors, draw_importance, draw_mean


def build_sections(result: xr.Dataset) -> list[Section]:
    """Make the data-mixing part of the report."""
    mixing = result[[name for name in result.data_vars if str(name).startswith("mix_")]]
    mixing = mixing.rename({name: str(name).removeprefix("mix_") for name in mixing.variables})
    conditions = map(str, mixing.condition.values)
    runs = {name: mixing.sel(condition=name).dropna("seed", subset=["forgetting"]) for name in conditions}
    provenance = f" These runs use the {mixing.preset.item()} preset, with {int(mixing.epoch[-1])} epochs per task."
    blocks = [_INTRODUCTION, Plot("fig4", _plot_figure_4(runs), _FIGURE_4 + provenance)]
    if "hump" in mixing:  # Results of 0.1.0 read forgetting only at the end.
        blocks.append(Plot("hump", _plot_hump(mixing.hump.isel(condition=0)), _HUMP + provenance))
    blocks += [Plot("fig8", _plot_figure_8(runs), _FIGURE_8 + provenance), _build_tests_table(mixing)]
    return [Section("Data mixing", blocks)]


_INTRODUCTION = (
    "The first task is Fashion-MNIST's T-shirts against sandals. The second blends it, with weight α, with "
    "pullovers against sneakers. The paper's own set-up pairs images by label, and does not whiten them. The other "
    "conditions are variants."
)
_FIGURE_4 = (
    "Figure 4, one row per condition. (a) The first task's mean test error, and its rise since the switch. "
    "(b) Unit importances in the first seed: bars for the first task at the switch, lines for the second "
    "at the end. (c) The dot product of the two. Error bars are 95% intervals over seeds."
)
_HUMP = (
    "The height of the peak in forgetting over time, in the paper's own set-up. It is the forgetting at the worst "
    "intermediate α minus that at the worse extreme, with a 95% interval over seeds. The verdict uses the first epoch."
)
_FIGURE_8 = "Figure 8. The deciles of I¹·I² over seeds, from the first (dark) to the ninth (light)."


def _plot_figure_4(runs: dict[str, xr.Dataset]) -> Figure:
    figure, axes = make_panels(len(runs), 4, size=(3.0, 2.6))
    for (name, run), row in zip(runs.items(), np.array(axes).reshape((-1, 4)), strict=True):
        draw_errors(row[0], run.first_error, run.old_error)
        if "early_forgetting" in run:
            draw_mean(row[1], run.early_forgetting, "(a) after 1 epoch")
        else:
            draw_mean(row[1], run.forgetting, "(a) at the end")
        draw_importance(row[2], run.first_importance[0], run.second_importance[0])
        draw_mean(row[3], run.reuse, "(c) I¹·I²")
        row[2].set_ylabel("(b) importance")
        row[0].set_title(_format_title(name, run), loc="left", fontweight="bold")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    return figure


def _plot_hump(hump: xr.DataArray) -> Figure:
    figure, (axis,) = make_panels(size=(5.5, 3.0))
    hump = hump.isel(epoch=slice(1, None))
    axis.plot(hump.epoch, hump.sel(bound="value"), ".-", color=BLUE)
    axis.fill_between(hump.epoch, hump.sel(bound="low"), hump.sel(bound="high"), color=BLUE, alpha=0.15, linewidth=0)
    axis.axhline(0, color=GREY, linewidth=0.6)
    axis.set(xlabel="epochs after the switch", ylabel="height of the peak", xscale="log")
    return figure


def _plot_figure_8(runs: dict[str, xr.Dataset]) -> Figure:
    figure, axes = make_panels(1, len(runs), size=(3.0, 3.0))
    for (name, run), axis in zip(runs.items(), axes, strict=True):
        for level in np.arange(1, 10) / 10:
            axis.plot(run.alpha, run.reuse.quantile(level, "seed"), ".-", color=colormaps["magma"](0.9 * level))
        axis.set(xlabel="α (1 is the same task)", ylabel="I¹·I²")
        axis.set_title(_format_title(name, run), loc="left")
    return figure


def _format_title(name: str, run: xr.Dataset) -> str:
    pairing, whitening = name.capitalize().split(", ")
    return f"{pairing},\n{whitening}, {run.sizes['seed']} seeds"


def _build_tests_table(mixing: xr.Dataset) -> pd.DataFrame:
    """Tabulate each test's value and 95% interval, with one column per condition."""
    table = {"claim": list(mixing.test.values)}
    for name in mixing.condition.values:
        condition = mixing.sel(condition=name)
        table[str(name)] = [
            f"{'holds' if holds else 'not shown'}: {value:.3g} ({low:.3g} to {high:.3g})"
            for holds, (value, low, high) in zip(condition.holds.values, condition.estimate.values, strict=True)
        ]
    return pd.DataFrame(table)
