"""The figures of the reports on checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.stats import binomtest

from pentimento.common.report.decomposition import COLOURS
from pentimento.common.report.style import (
    GREY,
    PALETTE,
    VERMILION,
    escape_label,
    legend_above,
    make_panels,
    percent_format,
)
from pentimento.common.terms import get_new_task_terms, get_terms
from pentimento.finetuning.report.wording import get_label, label_terms

_PART_COLOURS = COLOURS | {"total": VERMILION}
"""The colour of each part of the decomposition."""

_LINE_COLOURS = PALETTE[:-1]
"""The colours of lines. The palette's last one, yellow, is too faint for a thin line."""

_MARKERS = "os^Dv"
"""The markers of the families of candidates, so that they differ by more than colour."""

_SELECTED_STYLE: dict[str, Any] = {"color": VERMILION, "fillstyle": "none", "markersize": 15}
"""The ring around a point that was selected."""

_TITLE_LENGTH = 70
"""How many characters of a file's name fit in a title. The end of a path is kept, since it says most."""

_LEGEND_LENGTH = 40
"""How many fit in a legend."""

_MIN_BIN_SIZE = 16
"""The fewest prompts in a bin of similarity, unless there is only one bin. With fewer, the intervals are too wide."""

_MAX_BINS = 6
"""The most bins of similarity."""


def plot_decomposition(result: xr.Dataset, part_labels: Mapping[str, str]) -> Figure:
    """Draw a panel for each old data set, with a bar and an interval for each part in `part_labels`."""
    terms = label_terms(get_terms(result))
    parts = list(part_labels)
    colours = [_PART_COLOURS[part] for part in parts]
    figure, axes = make_panels(result.sizes["data"], size=(7.5, 2.2), sharex=True)
    for axis, name in zip(axes, result["data"].values, strict=True):
        selection = result.sel(data=name, part=parts)
        low = terms.factor * selection["split_low"].values
        high = terms.factor * selection["split_high"].values
        axis.barh(list(part_labels.values()), terms.factor * selection["split"], color=colours)
        axis.hlines(range(len(parts)), low, high, color="#999999")
        axis.axvline(0, color=GREY, linewidth=0.8)
        axis.invert_yaxis()
        axis.set_title(escape_label(name[-_TITLE_LENGTH:]), loc="left", fontsize=10)
    axes[-1].set_xlabel(f"{terms.measure} lost" if terms.higher_is_better else f"rise in {terms.measure}")
    return figure


def plot_blocks(result: xr.Dataset) -> Figure:
    """Draw each block's share of the damage, with a bar for each old data set."""
    figure, (axis,) = make_panels(size=(7.5, 3.4))
    positions = np.arange(result.sizes["block"])
    n_datasets = result.sizes["data"]
    group_width = 0.8
    for index, name in enumerate(result["data"].values):
        offset = group_width * ((index + 0.5) / n_datasets - 0.5)
        damage = result["block_damage"].sel(data=name)
        axis.bar(positions + offset, damage, group_width / n_datasets, label=escape_label(name[-_LEGEND_LENGTH:]))
    axis.axhline(0, color=GREY, linewidth=0.8)
    axis.set_xticks(positions, result["block"].values, rotation=45, ha="right", fontsize=8)
    axis.set_ylabel("rise in loss")
    figure.legend(frameon=False, loc="outside upper center", ncols=3)
    return figure


def plot_candidates(result: xr.Dataset) -> Figure:
    """Draw the old loss against the new loss of every candidate, with a line for each family of candidates."""
    figure, (axis,) = make_panels(size=(7.5, 4))
    candidates = result["tried"].to_pandas().assign(family=result["family"].values)
    base = candidates.iloc[0]
    finetuned = candidates.iloc[1]
    selected = candidates.loc[result.attrs["chosen"]]

    families = candidates[candidates["family"] != ""].groupby("family", sort=False)
    for index, (family, members) in enumerate(families):
        members = members.sort_values("new")
        marker = _MARKERS[index % len(_MARKERS)]
        axis.plot(members["new"], members["old"], marker=marker, color=_get_colour(index), linewidth=0.8, label=family)
    axis.plot(finetuned["new"], finetuned["old"], "*", color="black", markersize=11, label="the fine-tuned model")
    axis.plot(selected["new"], selected["old"], "o", label="selected", **_SELECTED_STYLE)
    # The base model's point would lie far off to the right, so only its old loss is drawn.
    axis.axhline(base["old"], color=GREY, linewidth=0.8, label="the base model on old data")
    axis.axvline(result.attrs["limit"], color=GREY, linewidth=0.8, linestyle="--", label="the limit set by --keep")
    axis.set(xlabel="loss on the new data", ylabel="loss on the old data")
    figure.legend(frameon=False, fontsize=8, loc="outside right upper")
    return figure


def plot_loss_by_similarity(prompts_by_source: Mapping[str, pd.DataFrame], models: Sequence[str]) -> Figure:
    """Draw the share of responses that were lost against the prompts' similarity to the new data.

    Args:
        prompts_by_source: For each source of prompts, a table with a row for each prompt.
        models: "after", and perhaps "repaired", whose lines are dashed.
    """
    figure, (axis,) = make_panels(size=(7.5, 3.6))
    for index, (source, prompts) in enumerate(prompts_by_source.items()):
        right_before = prompts[prompts["right_before"] >= 0.5]
        if right_before.empty:
            continue
        bins = _bin_by_similarity(right_before)
        for model in models:
            _draw_share_lost(axis, bins, source, model, _get_colour(index))
    axis.set(xlabel="similarity to the training prompts", ylabel="responses lost", ylim=(-0.03, 1.03))
    axis.yaxis.set_major_formatter(percent_format())
    if axis.lines:
        legend_above(axis)
    return figure


def _bin_by_similarity(prompts: pd.DataFrame) -> list[pd.DataFrame]:
    """Split prompts into bins of equal size, from the least similar to the most."""
    prompts = prompts.sort_values("likeness")
    n_bins = np.clip(len(prompts) // _MIN_BIN_SIZE, 1, _MAX_BINS)
    return [prompts.iloc[indices] for indices in np.array_split(np.arange(len(prompts)), n_bins)]


def _draw_share_lost(axis: Axes, bins: Sequence[pd.DataFrame], source: str, model: str, colour: str) -> None:
    """Draw one model's line through the bins, with Wilson intervals."""
    similarities = []
    shares = []
    intervals = []
    for prompts in bins:
        n_lost = int((prompts[f"right_{model}"] < 0.5).sum())
        test = binomtest(n_lost, len(prompts))
        similarities.append(prompts["likeness"].mean())
        shares.append(test.statistic)
        intervals.append(test.proportion_ci(method="wilson"))

    label = escape_label(get_label(source)[-_LEGEND_LENGTH:])
    line_style = "-"
    if model == "repaired":
        label += ", repaired"
        line_style = "--"
    axis.plot(similarities, shares, line_style, marker="o", color=colour, label=label)
    low, high = np.transpose(intervals)
    axis.vlines(similarities, low, high, colour, alpha=0.4)


def plot_steps(result: xr.Dataset) -> Figure:
    """Draw forgetting against the gain at each step, or against exact match if the new task has that."""
    if "step_exact" in result:
        gains = result["step_exact"].to_series()
        x_label = "exact match on the new task"
    else:
        gains = result["step_gain"].to_series()
        x_label = f"gain on the new data ({get_label(get_new_task_terms(result).unit)})"
    forgetting = result["step_forgetting"].to_series()
    best_step = result.attrs["best"]

    figure, (axis,) = make_panels(size=(7.5, 4))
    axis.plot(gains, forgetting, "o-", linewidth=0.8)
    for step in gains.dropna().index:
        axis.annotate(str(step), (gains[step], forgetting[step]), (4, 4), textcoords="offset points", fontsize=8)
    axis.plot(gains[best_step], forgetting[best_step], "o", label="best", **_SELECTED_STYLE)
    axis.set_xlabel(x_label)
    axis.set_ylabel(escape_label(f"forgetting ({get_label(result.attrs['forgetting_unit'])})"))
    legend_above(axis)
    return figure


def _get_colour(index: int) -> str:
    return _LINE_COLOURS[index % len(_LINE_COLOURS)]
