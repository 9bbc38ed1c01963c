"""Tables, sentences and figures for a decomposition, shared by the reports on runs, checkpoints and recordings."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from pentimento.common.report.cells import format_percent
from pentimento.common.report.style import BLUE, ORANGE, PURPLE, SKY, legend_above
from pentimento.common.terms import ACCURACY, Terms, get_terms

NAMES = {
    "total": "lost in all",
    "confusion": "confusion between tasks",
    "head_change": "change of the head",
    "lost": "lost in all",
    "misalignment": "misalignment",
    "offset_gain": "offset and gain",
    "remapping": "remapping",
    "rigid": "rigid misalignment",
    "deformation": "deformation",
    "forgotten": "true forgetting",
}
"""Every part, in the order of the tables. Where a model's head has changed, `lost` is only part of the `total`."""
COLOURS = {
    "confusion": SKY,
    "head_change": PURPLE,
    "misalignment": BLUE,
    "rigid": BLUE,
    "deformation": ORANGE,
    "forgotten": "#333333",
}
_WHOLE_GAP = 1.005  # A share above this would be printed as more than 100%.
_MEANINGS = {
    "confusion": "the head prefers another task's class",
    "misalignment": "a new decoder recovers it",
    "rigid": "the features only rotated and shifted",
    "deformation": "a new linear probe recovers it",
    "forgotten": "no linear probe recovers it",
}


def tabulate_with_interval(result: xr.Dataset, name: str) -> pd.DataFrame:
    """Tabulate a scalar or one-dimensional variable and its interval, in the columns `value`, `low` and `high`."""
    variables = {"value": name, "low": f"{name}_low", "high": f"{name}_high"}
    columns = {column: result[variable].values.ravel() for column, variable in variables.items()}
    labels = [label for dim in result[name].dims for label in result[dim].values.tolist()]
    return pd.DataFrame(columns, index=labels or [name])


def tabulate_decomposition(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate every part of a diagnosis's final decomposition. A part is positive where the model got worse."""
    parts = [tabulate_with_interval(result, "final_split")]
    if "shared_split" in result:
        parts.append(tabulate_with_interval(result, "shared_split").rename({"lost": "total"}))
    elif "head_change" in result:
        parts.append(tabulate_with_interval(result, "head_change"))
    split = pd.concat(parts)
    return split.loc[[part for part in NAMES if part in split.index]]


def decomposition_records(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate the final decomposition in the form that `tables` gives."""
    return tabulate_decomposition(result).rename_axis("part").reset_index().assign(unit=get_terms(result).unit)


def format_decomposition_table(
    terms: Terms, names: Mapping[str, str], columns: Mapping[str, pd.DataFrame]
) -> pd.DataFrame:
    """Format a row for each part of `names` and a column for each decomposition, with 95% intervals in brackets."""
    cells = {title: format_intervals(split.reindex([*names]), terms) for title, split in columns.items()}
    return pd.DataFrame({terms.measure: [*names.values()]} | cells)


def format_intervals(rows: pd.DataFrame, terms: Terms) -> list[str]:
    """Format each row of `tabulate_with_interval` as "23.6 (21.0 to 26.2)"."""
    cells = []
    for value, low, high in rows.reindex(columns=["value", "low", "high"]).values:
        if np.isnan(value):
            cells.append("–")
        elif np.isnan(low):
            cells.append(terms.format_difference(value))
        else:
            cells.append(
                f"{terms.format_difference(value)} ({terms.format_difference(low)} to {terms.format_difference(high)})"
            )
    return cells


def describe_parts(terms: Terms, split: pd.DataFrame, parts: Iterable[str]) -> str:
    """Give the size and the meaning of each part, in one sentence."""
    clauses: list[str] = []
    for part in parts:
        subject = f"{NAMES[part]} ({_MEANINGS[part]})" if part in _MEANINGS else NAMES[part]
        size = split.loc[part, "value"]
        amount = f"for {terms.format_difference(size)}" if clauses else f"accounts for {terms.format_change(size)}"
        clauses.append(f"{subject} {amount}")
    return f"{', '.join(clauses[:-1])}, and {clauses[-1]}.".capitalize()


def describe_recoverable(terms: Terms, lost: float, forgotten: float, readout: str = "A new linear probe") -> str:
    """Say how much of a loss a new linear readout recovers. A better one might recover more, so the rest is a bound."""
    if forgotten <= 0:
        return "All of that is still in the network."
    if forgotten >= lost:
        return f"{readout} recovers none of that, so all of it may be forgotten."
    bound = terms.format_change(forgotten) if terms.percent else terms.format_with_metric(forgotten)
    return (
        f"{readout} shows that {format_percent(1 - forgotten / lost)} of that is still in the network, "
        f"so true forgetting is at most {bound}."
    )


def describe_recovery(terms: Terms, repair: str, subject: str, goal: str, scores: tuple[float, float, float]) -> str:
    """Say what a repair of readouts achieves. `scores` are those before it, after it, and of the `goal`, or NaN."""
    before, after, best = scores
    text = f"{repair} takes {subject} from {terms.format_score(before)} to {terms.format_score(after)}"
    text += "" if terms.percent else f" in {terms.unit}"
    text += "." if np.isnan(best) else f", where {goal} scores {terms.format_score(best)}."
    if terms.is_below_constant(after):
        return f"{text} That is still worse than a constant answer."
    closed = terms.fraction_closed(before, after, best)
    if closed is not None and closed > _WHOLE_GAP:
        return f"{text} That closes the whole {gap_name(terms, before)}."
    if closed is not None and closed >= 0:
        return f"{text} That closes {format_percent(closed)} of the {gap_name(terms, before)}."
    return text


def format_gap_closed(terms: Terms, before: float, after: float, goal: float) -> str:
    """Format the share of a gap that a repair closed. Beyond the goal, a share would only show how small the gap is."""
    closed = terms.fraction_closed(before, after, goal)
    return "all" if closed is not None and closed > _WHOLE_GAP else format_percent(closed)


def gap_name(terms: Terms, before: float) -> str:
    """Name the gap that `Terms.fraction_closed` is a fraction of."""
    return "gap from a constant answer" if terms.is_below_constant(before) else "gap"


def draw_decomposition(
    axis: Axes, split: xr.DataArray, positions: np.ndarray, terms: Terms = ACCURACY, name: str | None = None
) -> None:
    """Draw `split` (part, position) as stacked bars. Negative parts hang below zero, and a dot `name` marks `lost`."""
    tops = np.zeros(len(positions))
    bottoms = np.zeros(len(positions))
    parts = [part for part in COLOURS if part in split["part"]]
    for part in parts:
        heights = terms.factor * split.sel(part=part).fillna(0).values
        bases = np.where(heights < 0, bottoms, tops)
        axis.bar(positions, heights, width=0.7, bottom=bases, color=COLOURS[part], label=NAMES[part])
        tops = tops + heights.clip(min=0)
        bottoms = bottoms + heights.clip(max=0)
    totals = terms.factor * split.sel(part="lost").values
    axis.plot(positions, totals, "o", color="white", markeredgecolor="black", markersize=5, label=name or NAMES["lost"])
    axis.axhline(0, color="black", linewidth=0.6)
    axis.set_ylabel(f"{terms.measure} lost")
    axis.use_sticky_edges = False
    legend_above(axis, 2 if len(parts) < 4 else 3)
