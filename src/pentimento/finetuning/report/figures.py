"""The figures about checkpoints."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scipy.stats import binomtest

from pentimento.common.report.decomposition import COLOURS
from pentimento.common.report.style import GREY, PALETTE, VERMILION, legend_above, panels, percent_format, plain
from pentimento.common.terms import new_terms_of, terms_of

_COLOURS = COLOURS | {"total": VERMILION}
_MARKERS = "os^Dv"


def split_figure(result: xr.Dataset, names: Mapping[str, str]) -> Figure:
    """A panel for each old data set, with a bar for each of the parts that `names` has."""
    terms, parts = terms_of(result), [*names]
    figure, axes = panels(result.sizes["data"], size=(7.5, 2.2), sharex=True)
    for axis, data in zip(axes, result["data"].values, strict=True):
        one = result.sel(data=data, part=parts)
        axis.barh([*names.values()], terms.factor * one["split"], color=[_COLOURS[part] for part in parts])
        axis.hlines(
            range(len(parts)), terms.factor * one["split_low"], terms.factor * one["split_high"], color="#999999"
        )
        axis.axvline(0, color=GREY, linewidth=0.8)
        axis.invert_yaxis()
        axis.set_title(plain(data[-70:]), loc="left", fontsize=10)
    axes[-1].set_xlabel(f"{terms.measure} lost")
    return figure


def blocks_figure(result: xr.Dataset) -> Figure:
    """Each block's share of the damage, with a bar for each old data set."""
    figure, (axis,) = panels(size=(7.5, 3.4))
    places, count = np.arange(result.sizes["block"]), result.sizes["data"]
    for at, data in enumerate(result["data"].values):
        shift = 0.8 * ((at + 0.5) / count - 0.5)
        axis.bar(places + shift, result["block_damage"].sel(data=data), 0.8 / count, label=plain(data[-40:]))
    axis.axhline(0, color=GREY, linewidth=0.8)
    axis.set_xticks(places, result["block"].values, rotation=45, ha="right", fontsize=8)
    axis.set_ylabel("rise in loss")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure


def candidates_figure(result: xr.Dataset) -> Figure:
    """Old loss against new loss for every candidate. The old model is far off to the right, and is a level here."""
    figure, (axis,) = panels(size=(7.5, 4))
    tried = result["tried"].to_pandas().assign(family=result["family"].values)
    before, after, chosen = (tried.loc[name] for name in ("the old model", "the fine-tuned model", result.chosen))
    for at, (family, rows) in enumerate(tried[tried["family"] != ""].groupby("family", sort=False)):
        rows = rows.sort_values("new")
        axis.plot(rows["new"], rows["old"], marker=_MARKERS[at % 5], color=PALETTE[at % 7], linewidth=0.8, label=family)
    axis.plot(after["new"], after["old"], "*", color="black", markersize=11, label="the fine-tuned model")
    axis.plot(chosen["new"], chosen["old"], "o", color=VERMILION, fillstyle="none", markersize=15, label="chosen")
    axis.axhline(before["old"], color=GREY, linewidth=0.8, label="the old model's old loss")
    axis.axvline(result.attrs["limit"], color=GREY, linewidth=0.8, linestyle="--", label="the most new loss allowed")
    axis.set(xlabel="loss on the new data", ylabel="loss on the old data")
    figure.legend(frameon=False, fontsize=8, loc="outside right upper")
    return figure


def likeness_figure(sources: Mapping[str, pd.DataFrame], models: Sequence[str]) -> Figure:
    """A line for each source of requests, through groups of equal size. Dashed lines are the repaired model's."""
    figure, (axis,) = panels(size=(7.5, 3.6))
    for at, (name, rows) in enumerate(sources.items()):
        had = rows[rows["right_before"] >= 0.5].sort_values("likeness")
        groups = [had.iloc[each] for each in np.array_split(np.arange(len(had)), np.clip(len(had) // 16, 1, 6))]
        for model, style in zip(models, ("-", "--"), strict=False) if len(had) else ():
            tests = [binomtest(int((each[f"right_{model}"] < 0.5).sum()), len(each)) for each in groups]
            places, colour = [each["likeness"].mean() for each in groups], PALETTE[at % 7]
            label = plain(name[-40:]) + (", repaired" if model == "repaired" else "")
            axis.plot(places, [each.statistic for each in tests], style, marker="o", color=colour, label=label)
            low, high = np.transpose([each.proportion_ci(method="wilson") for each in tests])
            axis.vlines(places, low, high, colour, alpha=0.4)
    axis.set(xlabel="likeness to the new data's requests", ylabel="answers lost", ylim=(-0.03, 1.03))
    axis.yaxis.set_major_formatter(percent_format())
    if axis.lines:
        legend_above(axis)
    return figure


def steps_figure(result: xr.Dataset) -> Figure:
    """Forgetting against the gain, or against exact match where the task has that."""
    figure, (axis,) = panels(size=(7.5, 4))
    exact = "step_exact" in result
    gains, losses = result["step_exact" if exact else "step_gain"].to_series(), result["step_forgetting"].to_series()
    axis.plot(gains, losses, "o-", linewidth=0.8)
    for step in gains.dropna().index:
        axis.annotate(str(step), (gains[step], losses[step]), (4, 4), textcoords="offset points", fontsize=8)
    axis.plot(
        gains[result.best], losses[result.best], "o", color=VERMILION, fillstyle="none", markersize=15, label="best"
    )
    axis.set_xlabel("exact match on the new task" if exact else f"gain on the new data ({new_terms_of(result).unit})")
    axis.set_ylabel(plain(f"forgetting ({result.forgetting_unit})"))
    legend_above(axis)
    return figure
