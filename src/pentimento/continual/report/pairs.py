"""Report how similar each pair of tasks is, and whether the later one re-used old units or activated idle ones."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pentimento.common import format_list
from pentimento.common.intervals import half_width
from pentimento.common.report import Block, CollapsedTable, Plot, Section, format_score_columns, style
from pentimento.common.report.style import BLUE, GREY
from pentimento.common.terms import get_terms
from pentimento.continual.decompose.pairs import MAX_WEAKER_HALF, USED_SHARE
from pentimento.continual.report.tables import select_readout_layer

ABOVE = "above chance"
BELOW = "below chance"
UNCLEAR = "not clear"

_LABELS = {"similarity": "similarity", "reused": "re-used units", "activated": "activated units"}
# A result of version 0.1.0 has these measures instead.
_STORED_LABELS = {"reuse": "I¹·I²", "reuse_cosine": "cosine"}
_CONTRIBUTION = (
    "This section tests whether a later task took over the hidden units of an earlier one. A unit's contribution to a "
    "task is the variance of its term in that task's outputs."
)
_MAX_OPEN_ROWS = 10
_TOLERANCE = 1e-9


def judge_measure(layer: xr.Dataset, name: str) -> xr.DataArray:
    """Say whether a measure differs from its null, over all runs.

    One run differs if it lies outside the central 95% of its shuffles. Several differ if the 95% Student interval of
    their differences from the null's mean excludes 0.
    """
    values = layer[name].transpose("run", ...)
    if layer.sizes["run"] == 1:
        lead_over_high = (values - layer[f"{name}_null_high"]).mean("run")
        lead_over_low = (values - layer[f"{name}_null_low"]).mean("run")
    else:
        differences = values - layer[f"{name}_null"]
        margin = half_width(differences.values)
        lead_over_high = differences.mean("run") - margin
        lead_over_low = differences.mean("run") + margin
    return xr.where(lead_over_high > _TOLERANCE, ABOVE, xr.where(lead_over_low < -_TOLERANCE, BELOW, UNCLEAR))


def sections(result: xr.Dataset) -> list[Section]:
    """Make the section on pairs of tasks, if there are any."""
    layer = select_readout_layer(result)
    table = pair_table(result)
    if table.empty:
        return []
    forgetting = (
        f"Forgetting is what the earlier task lost in live {get_terms(result).unit} while the later was learned."
    )
    if "similarity" in layer:
        blocks: list[Block] = [_CONTRIBUTION, _describe_premise(layer), _describe_measures(layer), forgetting]
    else:
        blocks = ["This result has no shuffled baseline. Diagnose the run again to get one.", forgetting]
    blocks.append(CollapsedTable("Every pair", table) if len(table) > _MAX_OPEN_ROWS else table)
    blocks.append(Plot("reuse", plot_pairs(result), "Each point is one pair of tasks in one run."))
    return [Section("Task similarity and re-use of units", blocks)]


def pair_table(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate each pair's measures, as means over the runs, beside what the later task cost the earlier one."""
    layer = select_readout_layer(result)
    columns = xr.Dataset({"forgetting": layer["pair_forgetting"].mean("run")})
    for name, label in _find_labels(layer).items():
        columns[label] = _describe_values(layer, name) if name in _LABELS else layer[name].mean("run")
    table = columns.reset_coords(drop=True).to_dataframe(["task", "later_task"]).dropna(subset="forgetting")
    table = table.reset_index().rename(columns={"later_task": "later task"})
    return format_score_columns(table, get_terms(result), differences=["forgetting"])


def plot_pairs(result: xr.Dataset) -> Figure:
    """Plot each pair's forgetting against its similarity, and against its re-use of units."""
    layer = select_readout_layer(result)
    terms = get_terms(result)
    forgetting = terms.factor * layer["pair_forgetting"].values
    figure, axes = style.make_panels(1, 2, sharey=True)
    for axis, (name, label) in zip(axes, _find_labels(layer).items(), strict=False):
        axis.scatter(layer[name].values, forgetting, s=16, color=BLUE, alpha=0.7)
        axis.axhline(0, color=GREY, linewidth=0.6)
        axis.set_xlabel(label)
        axis.xaxis.set_major_locator(MaxNLocator(4))
    axes[0].set_ylabel(f"{terms.measure} that the earlier task lost")
    return figure


def _find_labels(layer: xr.Dataset) -> dict[str, str]:
    return _LABELS if "similarity" in layer else _STORED_LABELS


def _describe_values(layer: xr.Dataset, name: str) -> xr.DataArray:
    """Write each value with its null and its verdict, as in "0.82 against 0.20 (0.05 to 0.41): above chance"."""
    means = layer[[name, f"{name}_null", f"{name}_null_low", f"{name}_null_high"]].mean("run")
    margins = means[name].copy(data=half_width(layer[name].transpose("run", ...).values))

    def describe(value: float, null: float, low: float, high: float, margin: float, verdict: str) -> str:
        if np.isnan(value):
            return "not measured"
        if layer.sizes["run"] == 1:
            return f"{value:.2f} against {null:.2f} ({low:.2f} to {high:.2f}): {verdict}"
        return f"{value:.2f} ± {margin:.2f} against {null:.2f}: {verdict}"

    describe_all = np.vectorize(describe, otypes=[object])
    return xr.apply_ufunc(describe_all, *means.values(), margins, judge_measure(layer, name))


def _describe_measures(layer: xr.Dataset) -> str:
    if layer.sizes["run"] == 1:
        interval = (
            "The brackets cover 95% of the shuffles. With few units they are wide, and you need several runs for a "
            "clear result."
        )
    else:
        interval = "The ± values are 95% intervals over the repetitions."
    return (
        "Similarity is the correlation of the two tasks' outputs, each just after it was learned, on the earlier "
        f"task's test inputs. A task's own units are the fewest that make {USED_SHARE:.0%} of the contributions to "
        "its outputs. The later task takes one share of its contributions from the earlier task's units (re-used), "
        "and one from units that no earlier task used (activated). Each value is compared with its mean after "
        f"shuffling the examples or the units. {interval}"
    )


def _describe_premise(layer: xr.Dataset) -> str:
    """Say whether the earlier tasks left units idle, as Lee et al.'s explanation of forgetting assumes."""
    has_later_task = layer["pair_forgetting"].notnull().any(["run", "later_task"])
    weaker_half = layer["weaker_half"].mean("run").sel(task=has_later_task).dropna("task")
    if not weaker_half.size:
        return "The use of units is not measured, because the run has no head, or has at most one unit that varies."
    spread = weaker_half.sel(task=weaker_half > MAX_WEAKER_HALF)
    if not spread.size:
        return (
            "The units are specialised, as Lee et al. (2022) assume: the weaker half of them makes at most "
            f"{float(weaker_half.max()):.1%} of the contributions to an earlier task's outputs."
        )
    tasks = format_list(spread["task"].values.tolist())
    return (
        f"The units are not specialised for {tasks}: the weaker half of them makes up to {float(spread.max()):.1%} of "
        f"the contributions, and idle units would make at most {MAX_WEAKER_HALF:.0%}. Lee et al. (2022) assume idle "
        "units, so their explanation of forgetting may not apply to this network."
    )
