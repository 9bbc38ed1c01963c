"""The figures of a comparison."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pentimento.common.report.decomposition import draw_decomposition
from pentimento.common.report.style import BLUE, GREY, PALETTE, escape_label, make_panels, scale_scores
from pentimento.common.terms import Terms, get_terms

_MARKERS = "os^Dv<>PX"


def plot_curves(result: xr.Dataset) -> Figure:
    """Plot each method's mean live score, against the tasks learned and against the phases since onset."""
    terms = get_terms(result)
    figure, axes = make_panels(1, 2, (3.5, 3.0), sharey=True)
    curves = [("seen", "tasks_learned", "tasks learned"), ("aligned", "t", "phases since a task was learned")]
    for axis, (name, x_name, x_label) in zip(axes, curves, strict=True):
        for index, method in enumerate(result["method_name"].values):
            mean = result[name].sel(method_name=method).values
            low = result[f"{name}_low"].sel(method_name=method).values
            high = result[f"{name}_high"].sel(method_name=method).values
            colour = PALETTE[index % 7]
            marker = _MARKERS[index % len(_MARKERS)]
            axis.plot(result[x_name], mean, color=colour, marker=marker, markersize=4, label=escape_label(method[:40]))
            axis.fill_between(result[x_name].values, low, high, color=colour, alpha=0.15, linewidth=0)
            if np.isfinite(mean).sum() == 1:  # A repair has only its last point, where a band would have no width.
                axis.vlines(result[x_name].values, low, high, color=colour, alpha=0.5)
        axis.set_xlabel(x_label)
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if terms.percent:
        axes[0].set_ylim(*np.clip(axes[0].get_ylim(), -0.02, 1.02))
    scale_scores(axes[0], terms)
    axes[0].set_ylabel(f"mean test {terms.unit}")
    figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, fontsize=8, ncols=4, loc="outside upper center")
    return figure


def plot_split(split: xr.DataArray, terms: Terms) -> Figure:
    """Plot the parts of each method's loss."""
    names = split["method_name"].values
    figure, (axis,) = make_panels(size=(max(5.5, 0.6 * len(names)), 3.2))
    draw_decomposition(axis, split, np.arange(len(names)), terms)
    axis.set_xticks(range(len(names)), [escape_label(name[:40]) for name in names], rotation=20, ha="right")
    return figure


def plot_differences(result: xr.Dataset, measures: Mapping[str, str]) -> Figure:
    """Plot each pair's difference with its interval, in one panel for each measure."""
    terms = get_terms(result)
    rows = np.arange(result.sizes["pair"])
    figure, axes = make_panels(1, len(measures), (7 / len(measures), 1.2 + 0.3 * len(rows)), sharey=True)
    for axis, (measure, name) in zip(axes, measures.items(), strict=True):
        selected = result.sel(measure=measure)
        mean = terms.factor * selected["difference"]
        low = terms.factor * selected["difference_low"]
        high = terms.factor * selected["difference_high"]
        axis.axvline(0, color=GREY, linewidth=0.6)
        axis.hlines(rows, low, high, color=BLUE)
        axis.scatter(mean, rows, 20, np.where(result["paired"], BLUE, "white"), edgecolors=BLUE, zorder=3)
        axis.set_title(name, fontsize=9)
    pairs = zip(result["pair_method"].values, result["pair_baseline"].values, strict=True)
    axes[0].set_yticks(
        rows, [f"{escape_label(method[:20])} − {escape_label(baseline[:20])}" for method, baseline in pairs], fontsize=8
    )
    axes[0].set_ylim(len(rows) - 0.5, -0.5)
    figure.supxlabel(f"difference, in {terms.measure}", fontsize=10)
    return figure
