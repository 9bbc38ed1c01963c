"""One idea of a split for runs, checkpoints and recordings: its parts, their intervals, and how they are told."""

from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from pentimento.common.report.cells import share
from pentimento.common.report.style import BLUE, ORANGE, PURPLE, SKY, legend_above
from pentimento.common.terms import ACCURACY, Terms, terms_of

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
COLOURS = {"confusion": SKY, "head_change": PURPLE, "misalignment": BLUE}
COLOURS |= {"rigid": BLUE, "deformation": ORANGE, "forgotten": "#333333"}
_MEANINGS = {
    "confusion": "in which the head prefers another task's class",
    "misalignment": "which a new decoder wins back",
    "rigid": "in which the features only turned and shifted",
    "deformation": "which takes a new readout to undo",
    "forgotten": "which no linear readout wins back",
}


def bounded(result: xr.Dataset, name: str) -> pd.DataFrame:
    """A variable of one axis, or none, as `value`, `low` and `high`."""
    ends = {"value": name, "low": f"{name}_low", "high": f"{name}_high"}
    labels = [label for axis in result[name].dims for label in result[axis].values.tolist()] or [name]
    return pd.DataFrame({column: result[each].values.ravel() for column, each in ends.items()}, labels)


def split_of(result: xr.Dataset) -> pd.DataFrame:
    """Every part that a diagnosis has at its end, positive where the model got worse."""
    parts = [bounded(result, "final_split")]
    if "shared_split" in result:
        parts.append(bounded(result, "shared_split").rename({"lost": "total"}))
    elif "head_change" in result:
        parts.append(bounded(result, "head_change"))
    split = pd.concat(parts)
    return split.loc[[part for part in NAMES if part in split.index]]


def split_records(result: xr.Dataset) -> pd.DataFrame:
    """The same as `tables` gives it."""
    return split_of(result).rename_axis("part").reset_index().assign(unit=terms_of(result).unit)


def split_table(terms: Terms, names: Mapping[str, str], columns: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """A row for each part of `names`, and a column for each split, with the 95% intervals in brackets."""
    cells = {title: with_intervals(split.reindex([*names]), terms) for title, split in columns.items()}
    return pd.DataFrame({terms.measure: [*names.values()]} | cells)


def with_intervals(rows: pd.DataFrame, terms: Terms) -> list[str]:
    """Each row of `bounded` as "23.6 (21.0 to 26.2)"."""

    def cell(value: float, low: float, high: float) -> str:
        return terms.amount(value) + (f" ({terms.amount(low)} to {terms.amount(high)})" if low == low else "")

    return ["–" if np.isnan(row[0]) else cell(*row) for row in rows.reindex(columns=["value", "low", "high"]).values]


def accounted_for(terms: Terms, split: pd.DataFrame, parts: Iterable[str]) -> str:
    """The size and the meaning of each part, in one sentence."""
    clauses: list[str] = []
    for part in parts:
        subject = f"{NAMES[part]}, {_MEANINGS[part]}," if part in _MEANINGS else NAMES[part]
        size = split.loc[part, "value"]
        told = f"for {terms.amount(size)}" if clauses else f"accounts for {terms.change(size)}"
        clauses.append(f"{subject} {told}")
    return f"{'; '.join(clauses[:-1])}; and {clauses[-1]}.".capitalize()


def still_there(terms: Terms, lost: float, forgotten: float) -> str:
    """How much of a loss a new readout wins back. A better one might win more, so the rest is only a bound."""
    if forgotten <= 0:
        return "All of that is still in the network."
    if forgotten >= lost:
        return "A new readout wins none of that back, so all of it may be forgotten."
    return (
        f"A new readout finds {share(1 - forgotten / lost)} of that still in the network. "
        f"So at most {terms.change(forgotten)} is forgotten."
    )


def won_back(terms: Terms, repair: str, subject: str, goal: str, scores: tuple[float, float, float]) -> str:
    """What a repair of readouts achieves. `scores` are those before it, after it, and of the `goal`, or NaN."""
    before, after, best = scores
    text = f"{repair} takes {subject} from {terms.level(before)} to {terms.level(after)}"
    text += "" if terms.percent else f" in {terms.unit}"
    text += "." if np.isnan(best) else f", where {goal} scores {terms.level(best)}."
    if terms.below_constant(after):
        return f"{text} That is still worse than a constant answer."
    if (closed := terms.share_closed(before, after, best)) is not None and closed >= 0:
        return f"{text} That closes {share(closed)} of the {gap_name(terms, before)}."
    return text


def gap_name(terms: Terms, before: float) -> str:
    """What `Terms.share_closed` is a share of."""
    return "gap from a constant answer" if terms.below_constant(before) else "gap"


def draw_split(
    axis: Axes, split: xr.DataArray, places: np.ndarray, terms: Terms = ACCURACY, name: str | None = None
) -> None:
    """Stacked bars of `split` (part, place). Negative parts hang below zero, and a dot called `name` marks `lost`."""
    above, below = np.zeros(len(places)), np.zeros(len(places))
    colours = {part: colour for part, colour in COLOURS.items() if part in split["part"]}
    for part, colour in colours.items():
        height = terms.factor * split.sel(part=part).fillna(0).values
        axis.bar(places, height, 0.7, np.where(height < 0, below, above), color=colour, label=NAMES[part])
        above, below = above + height.clip(min=0), below + height.clip(max=0)
    total = terms.factor * split.sel(part="lost").values
    axis.plot(places, total, "o", color="white", markeredgecolor="black", markersize=5, label=name or NAMES["lost"])
    axis.axhline(0, color="black", linewidth=0.6)
    axis.set_ylabel(f"{terms.measure} lost")
    axis.use_sticky_edges = False
    legend_above(axis, 2 if len(colours) < 4 else 3)
