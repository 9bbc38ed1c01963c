"""The tables of a diagnosis of recordings."""

import json
import re
from itertools import groupby

import pandas as pd
import xarray as xr

from pentimento.common.report import format_percent, format_score_columns
from pentimento.common.report.decomposition import (
    NAMES,
    format_decomposition_table,
    tabulate_decomposition,
    tabulate_with_interval,
)
from pentimento.common.results import get_settings
from pentimento.common.terms import get_terms

# A table in the terminal should fit on one screen. The report has it in full.
MAX_TERMINAL_ROWS = 16
# For the same reason, only this many columns of each role are named there.
MAX_TERMINAL_NAMES = 4
_ORDER = ("lost", "misalignment", "offset_gain", "remapping", "rigid", "deformation", "forgotten")
_NAMES = NAMES | {"offset_gain": "= offset and gain", "remapping": "+ remapping"}
_NAMES |= {"rigid": "= rigid change", "deformation": "+ deformation"}  # Each pair adds up to the misalignment.
_CURVES = ("continual", "offset_gain", "procrustes", "diagnostic")
# The headings that people see. Files and JSON have the variables' own names.
TITLES = {
    "run": "recording",
    "continual": "reference decoder",
    "after offset_gain": "offset and gain corrected",
    "procrustes": "after Procrustes",
    "repaired": "recalibrated",
    "diagnostic": "same-day decoder",
    "offset_gain": "offset and gain",
    "forgotten": "true forgetting",
    "low": "lower 95% bound",
    "high": "upper 95% bound",
}


def format_decomposition(result: xr.Dataset) -> pd.DataFrame:
    """Format the parts of the loss, on the last day and over all days."""
    columns = {
        "on the last day": tabulate_decomposition(result),
        "mean of days": tabulate_with_interval(result, "mean_split"),
    }
    runs, split = find_decomposed_runs(result)
    if 0 < len(runs) < result.sizes["run"]:
        columns[f"last day, the {len(runs)} decomposed"] = split.to_frame("value")
    names = {part: _NAMES[part] for part in _ORDER if part in result.part}
    return format_decomposition_table(get_terms(result), names, columns)


def format_scores(table: pd.DataFrame, result: xr.Dataset) -> pd.DataFrame:
    """Format any table of scores and parts in the result's units."""
    scores = ["without drift", "continual", "after offset_gain", "procrustes", "diagnostic"]
    return format_score_columns(table, get_terms(result), scores, [*_ORDER, "low", "high"]).rename(columns=TITLES)


def tabulate_records(result: xr.Dataset) -> pd.DataFrame:
    """Make a row for each run and day, beginning with the columns that a diagnosis of networks has."""
    days = tabulate_day_scores(result).rename(columns={"day": "phase"})
    table = days.assign(layer="neurons", task=get_settings(result).get("label_column"), live=days.continual)
    leading = ["run", "layer", "task", "phase", "live", "continual", "procrustes", "diagnostic"]
    table = table[leading + [name for name in days if name not in leading]]
    counts = tabulate_counts(result)
    table = table.assign(trials=counts["trials used"], neurons=counts["neurons used"])
    return table.rename(columns=lambda name: name.replace(" ", "_"))


def tabulate_matrix(result: xr.Dataset) -> pd.DataFrame:
    """Make a row for each pair of days."""
    train_days = result.day.isel(session=result.trained.drop_vars("trained")).drop_vars("session")
    pairs = result[["day", "transfer"]].assign(trained_on=train_days)
    table = pairs.to_dataframe(["run", "trained", "session"]).reset_index()
    table = table.dropna(subset="transfer").rename(columns={"day": "tested_on", "transfer": "score"})
    return table[["run", "trained_on", "tested_on", "score"]]


def parse_day_number(day: str) -> object:
    """Return a day as a number if it is one in JSON, and as text if not."""
    try:
        value = json.loads(day)
    except ValueError:
        return day
    return value if type(value) in (int, float) else day  # `isinstance` would take true for a number.


def find_decomposed_runs(result: xr.Dataset) -> tuple[list[str], pd.Series]:
    """Find the runs whose last day has a rigid part, and return them with their mean parts on that day."""
    last_day = result.split.isel(session=result["last"]).to_pandas()
    decomposed = last_day[last_day["rigid"].notna()]
    return list(decomposed.index), decomposed.mean()


def tabulate_runs(result: xr.Dataset) -> pd.DataFrame:
    """Make a row for each run: its last day's loss, with an interval over blocks of time, and the parts."""
    last_day = result.isel(session=result["last"])
    columns = {
        "run": result.run,
        "reference": result.day.isel(session=result.reference),
        "last day": last_day.day,
        "lost": last_day.split.sel(part="lost"),
        "low": last_day.split_low.sel(part="lost"),
        "high": last_day.split_high.sel(part="lost"),
    }
    for part in ("offset_gain", "rigid", "deformation", "forgotten"):
        if part in result.part:
            columns[part] = last_day.split.sel(part=part)
    return pd.DataFrame({title: column.values for title, column in columns.items()})


def tabulate_days(result: xr.Dataset, columns: dict[str, xr.DataArray]) -> pd.DataFrame:
    """Make a row for each run and recorded day, with these variables as columns."""
    table = pd.DataFrame({"day": result.day.to_series()})
    for title, values in columns.items():
        table[title] = values.transpose("run", "session").values.ravel()
    table = table.reset_index().drop(columns="session")
    return table[table.day != ""].reset_index(drop=True)


def tabulate_day_scores(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate the scores of every day, and the parts of its loss."""
    names = {"offset_gain": "after offset_gain"}
    scores = {names.get(curve, curve): result[curve].mean("block") for curve in _CURVES if curve in result}
    return tabulate_days(result, scores | {part: result.split.sel(part=part) for part in _ORDER if part in result.part})


def tabulate_counts(result: xr.Dataset) -> pd.DataFrame:
    """Tabulate what every day recorded, and what its comparison used."""
    titles = {
        "trials recorded": "recorded_trials",
        "trials used": "used_trials",
        "neurons recorded": "recorded_neurons",
        "neurons used": "used_neurons",
        "stimuli used": "used_stimuli",
    }
    return tabulate_days(result, {title: result[name].fillna(0).astype(int) for title, name in titles.items()})


def describe_scaling(result: xr.Dataset) -> str:
    """Return a sentence to append, if the channels of any run were scaled."""
    scaled = result.run.values[result.scaled.values > 0].tolist() if "scaled" in result else []
    if not scaled:
        return ""
    whose = "" if len(scaled) == result.sizes["run"] else f" of {', '.join(scaled)}"
    return f" Each channel{whose} was divided by its standard deviation."


def tabulate_checks(result: xr.Dataset) -> pd.DataFrame:
    """Make a row for each day, with the outcomes of the control and of the permutation test."""
    recovery = "recovered after a known rotation"
    table = tabulate_days(result, {recovery: result.day_recovery, "p against shuffled stimuli": result.geometry_p})
    table = table.dropna().copy()
    table[recovery] = table[recovery].map(format_percent)
    return table


def tabulate_column_roles(result: xr.Dataset, max_names: int | None = None) -> pd.DataFrame:
    """List the input's columns by what became of them. Runs that agree share a row."""
    runs_by_row: dict[tuple[str, int, str], list[str]] = {}
    for run, roles in result.role.to_pandas().iterrows():
        shown_roles = set(roles) - {"", "was not recorded"}
        for role in sorted(shown_roles, key=lambda role: (role != "neuron", role)):
            names = list(roles.index[roles == role])
            # The role of a column that is used is one word. Any other is the reason for leaving it out.
            use = f"left out: {role}" if " " in role else f"used as {role}"
            row = (use, len(names), _abbreviate_names(names, max_names))
            runs_by_row.setdefault(row, []).append(str(run))
    table = pd.DataFrame(list(runs_by_row), columns=["use", "count", "columns"])
    n_runs = result.sizes["run"]
    if any(len(runs) < n_runs for runs in runs_by_row.values()):
        table.insert(
            0, "recording", ["all" if len(runs) == n_runs else ", ".join(runs) for runs in runs_by_row.values()]
        )
    return table


def _abbreviate_names(names: list[str], max_items: int | None) -> str:
    """Join up to `max_items` names. Four or more consecutive ones, such as n1, n2, n3, n4, become "n1 to n4"."""

    def identify_series(indexed_name: tuple[int, str]) -> tuple[str, int | None]:
        # Within a series, a name's number and its index rise together.
        index, name = indexed_name
        match = re.fullmatch(r"(.*?)(\d+)", name)
        return (match[1], int(match[2]) - index) if match else (name, None)

    items = []  # Each text, with the number of names that it stands for.
    for _, group in groupby(enumerate(names), identify_series):
        series = [name for _, name in group]
        if len(series) > 3:
            items.append((f"{series[0]} to {series[-1]}", len(series)))
        else:
            items += [(name, 1) for name in series]
    shown = ", ".join(text for text, _ in items[:max_items])
    n_omitted = len(names) - sum(count for _, count in items[:max_items])
    return f"{shown} and {n_omitted:,} more" if n_omitted else shown
