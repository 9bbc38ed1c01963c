"""The report on a table of neural recordings."""

import re
from itertools import groupby
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from pentimento.report.page import Page, Plot, Section
from pentimento.report.style import BLUE, GREEN, GREY, ORANGE, panels, plain

_CURVES = {
    "diagnostic": ("that day's own decoder", GREEN),
    "procrustes": ("first decoder, after aligning", ORANGE),
    "continual": ("first day's decoder", BLUE),
}
_MAX_PANELS = 12


def page(result: xr.Dataset) -> Page:
    """The split, the accuracies by day, and exactly what was used."""
    shown = "" if result.sizes["run"] <= _MAX_PANELS else f" The first {_MAX_PANELS} runs are drawn."
    sections = [
        Section("Where the accuracy went", [split_table(result), _interval_note(result)]),
        Section("Day by day", [Plot("days", _days(result), _CAPTION + shown), by_day(result)]),
        Section("Can rigid change be told from deformation?", [_CHECKS, _checks(result)]),
        Section("What was used", [_MATCHING, _counts(result), columns_table(result)]),
    ]
    return Page.about(result, "Drift in neural recordings", answer(result), sections)


_CAPTION = (
    "Accuracy on held-out blocks of time. The gap between green and blue is misalignment, and a fall in "
    "green is lost information. Orange appears only where it passes the checks below."
)
_CHECKS = (
    "Trials are not paired across days, and aligning the means of all stimuli would rescue any code at all. "
    "So each stimulus is decoded through a rigid map fitted on the other stimuli. That is used only if "
    "the same procedure wins back at least 0.8 of the accuracy above chance after a known rotation of the "
    "first day, and if the day's arrangement of stimuli matches the first day's better than shuffled ones do "
    "(p at most 0.01)."
)
_MATCHING = (
    "Every day is decoded from the same neurons and stimuli, with as many trials of each. A neuron "
    "that lacks over a fifth of any day's trials is left out of all days; smaller gaps are filled with its "
    "mean on that day. Surplus trials are dropped at random."
)


def answer(result: xr.Dataset) -> list[str]:
    """The result in plain words."""
    split = result.final_split.to_series() * 100
    if split["lost"] <= 0 or result.final_split_low.sel(part="lost") <= 0:
        first = f"By the last day, the first day's decoder shows no clear loss ({split['lost']:.1f} points)."
    else:
        first = f"By the last day, the first day's decoder has lost {split['lost']:.1f} points of accuracy."
    second = (
        f"Misalignment, which a new decoder wins back, accounts for {split['misalignment']:.1f}, "
        f"and lost information for {split['forgotten']:.1f}. "
    )
    if np.isnan(split["rigid"]):
        return [first, second + "These data cannot split misalignment into rigid change and deformation."]
    parts = "Of the misalignment, {rigid:.1f} is rigid change and {deformation:.1f} deformation.".format_map(split)
    return [first, second + parts]


def split_table(result: xr.Dataset) -> pd.DataFrame:
    """The parts of the loss, on the last day and over all later days."""
    parts = result.sel(part=["lost", "misalignment", "rigid", "deformation", "forgotten"])
    columns = {"last day": "final_split", "low": "final_split_low", "high": "final_split_high"}
    columns["mean of later days"] = "mean_split"
    return pd.DataFrame({"part": parts.part.values} | {title: parts[name].values for title, name in columns.items()})


def by_day(result: xr.Dataset) -> pd.DataFrame:
    """One row per run and day, with the three accuracies."""
    means = result[["continual", "procrustes", "diagnostic"]].mean("block").assign(day=result.day)
    table = means.to_dataframe(["run", "session"]).reset_index()
    return table.loc[table.day != "", ["run", "day", "continual", "procrustes", "diagnostic"]]


def columns_table(result: xr.Dataset) -> pd.DataFrame:
    """Every column's name, grouped by what became of it."""
    rows = []
    for run, roles in result.role.to_pandas().iterrows():
        for role in sorted(set(roles) - {"", "was not recorded"}, key=lambda role: (role != "neuron", role)):
            names = list(roles.index[roles == role])
            use = f"used as {role}" if " " not in role else f"left out: {role}"
            rows.append({"run": run, "use": use, "count": len(names), "columns": _abridged(names)})
    return pd.DataFrame(rows)


def _abridged(names: list[str]) -> str:
    """The names in full, except that consecutive ones such as n1, n2, n3, n4 become "n1 to n4"."""

    def series(item: tuple[int, str]) -> tuple[str, int | None]:
        match = re.fullmatch(r"(.*?)(\d+)", item[1])
        return (match[1], int(match[2]) - item[0]) if match else (item[1], None)

    runs = ([name for _, name in run] for _, run in groupby(enumerate(names), series))
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 3 else ", ".join(run) for run in runs)


def _interval_note(result: xr.Dataset) -> str:
    if result.sizes["run"] > 1:
        return f"Low and high bound the last day's mean over {result.sizes['run']} runs, at 95%."
    return "Low and high are a 95% interval over blocks of time. They say nothing of other animals."


def _days(result: xr.Dataset) -> Figure:
    runs = result.run.values[:_MAX_PANELS]
    columns = min(len(runs), 3)
    figure, axes = panels(-(-len(runs) // columns), columns, size=(6.4 if columns == 1 else 3.8, 3.4), sharey=True)
    for name, axis in zip(runs, axes, strict=False):
        run = result.sel(run=name).dropna("session", subset=["continual"])
        for curve, (label, colour) in _CURVES.items():
            if run[curve][1:].notnull().any():
                axis.plot(run.session, run[curve].mean("block"), "o-", color=colour, label=label)
        axis.axhline(float(run.chance), color=GREY, linestyle=":", label="chance")
        ticks = run.isel(session=slice(None, None, -(-run.sizes["session"] // 10)))
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if max(map(len, ticks.day.values)) > 4 else {}
        axis.set_xticks(ticks.session, [plain(day) for day in ticks.day.values], **slant)
        axis.set(xlabel="day", ylabel="accuracy", ylim=(0, 1.03), title=plain(name[-40:]) if len(runs) > 1 else "")
    for axis in axes[len(runs) :]:
        axis.set_visible(False)
    lines = {str(line.get_label()): line for axis in axes for line in axis.lines}
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=2, frameon=False)
    return figure


def _checks(result: xr.Dataset) -> pd.DataFrame:
    table = result[["day", "recovery", "geometry_p"]].to_dataframe(["run", "session"]).reset_index()
    titles = {"recovery": "won back after a known rotation", "geometry_p": "p against shuffled stimuli"}
    return table.dropna(subset="geometry_p").drop(columns="session").rename(columns=titles)


def _counts(result: xr.Dataset) -> pd.DataFrame:
    titles = {
        "recorded_trials": "trials recorded",
        "trials": "trials used",
        "recorded_neurons": "neurons recorded",
        "neurons": "neurons used",
        "stimuli": "stimuli used",
    }
    table = result[["day", *titles]].to_dataframe(["run", "session"]).reset_index().drop(columns="session")
    return table[table.day != ""].astype(dict.fromkeys(titles, int)).rename(columns=titles)
