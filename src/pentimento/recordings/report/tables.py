"""The tables of a diagnosis of recordings."""

import json
import re
from contextlib import suppress
from itertools import groupby

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common.report import in_units, share
from pentimento.common.report.decomposition import NAMES, bounded, split_of, split_table
from pentimento.common.results import settings_of
from pentimento.common.terms import terms_of

MOST_ROWS = 16
"""Of a table in the terminal."""
MOST_NAMES = 4
"""Of the columns of each use, in the terminal."""
_ORDER = ("lost", "misalignment", "offset_gain", "remapping", "rigid", "deformation", "forgotten")
_NAMES = NAMES | {"offset_gain": "= offset and gain", "remapping": "+ remapping"}
_NAMES |= {"rigid": "= rigid change", "deformation": "+ deformation"}  # Each pair adds up to the misalignment.
_CURVES = ("continual", "offset_gain", "procrustes", "diagnostic")


def main_split(result: xr.Dataset) -> pd.DataFrame:
    """The parts of the loss, on the last day and over all days."""
    columns = {"on the last day": split_of(result), "mean of days": bounded(result, "mean_split")}
    allowing, split = where_split(result)
    if 0 < len(allowing) < result.sizes["run"]:
        columns[f"last day, the {len(allowing)} with a split"] = split.to_frame("value")
    return split_table(terms_of(result), {part: _NAMES[part] for part in _ORDER if part in result.part}, columns)


def for_people(table: pd.DataFrame, result: xr.Dataset) -> pd.DataFrame:
    """Any table of scores and parts, in the result's units."""
    scores = ["continual", "after offset_gain", "procrustes", "diagnostic"]
    return in_units(table, terms_of(result), scores, [*_ORDER, "low", "high"])


def records(result: xr.Dataset) -> pd.DataFrame:
    """A row for each run and day, with the first columns that a diagnosis of networks has."""
    days, used = by_day(result).rename(columns={"day": "phase"}), counts(result)
    table = days.assign(layer="neurons", task=settings_of(result).get("label_column"), live=days.continual)
    first = ["run", "layer", "task", "phase", "live", "continual", "procrustes", "diagnostic"]
    table = table[first + [name for name in days if name not in first]]
    table = table.assign(trials=used["trials used"], neurons=used["neurons used"])
    return table.rename(columns=lambda name: name.replace(" ", "_"))


def matrix(result: xr.Dataset) -> pd.DataFrame:
    """A row for each pair of days."""
    trained = result.day.isel(session=result.trained.drop_vars("trained")).drop_vars("session")
    cells = result[["day", "transfer"]].assign(trained_on=trained).to_dataframe(["run", "trained", "session"])
    table = cells.reset_index().dropna(subset="transfer").rename(columns={"day": "tested_on", "transfer": "score"})
    return table[["run", "trained_on", "tested_on", "score"]]


def as_number(day: str) -> object:
    """A day as a JSON number if it is one, and as text if not."""
    with suppress(ValueError):
        if type(number := json.loads(day)) in (int, float):
            return number
    return day


def where_split(result: xr.Dataset) -> tuple[list[str], pd.Series]:
    """The runs whose last day has the rigid split, and their mean parts on it."""
    last = result.split.isel(session=result["last"]).to_pandas()
    allowing = last[last["rigid"].notna()]
    return list(allowing.index), allowing.mean()


def run_table(result: xr.Dataset) -> pd.DataFrame:
    """A row for each run: its last day's loss, with an interval over blocks of time, and the parts."""
    last = result.isel(session=result["last"])
    table = {"run": result.run, "reference": result.day.isel(session=result.reference), "last day": last.day}
    table |= {title: last[name].sel(part="lost") for title, name in (("lost", "split"), ("low", "split_low"))}
    table["high"] = last.split_high.sel(part="lost")
    table |= {part: last.split.sel(part=part) for part in _ORDER[2:] if part in result.part and part != "remapping"}
    return pd.DataFrame({title: values.values for title, values in table.items()})


def per_day(result: xr.Dataset, columns: dict[str, xr.DataArray]) -> pd.DataFrame:
    """A row for each run and recorded day."""
    table = pd.DataFrame({"day": result.day.to_series()})
    for title, values in columns.items():
        table[title] = values.transpose("run", "session").values.ravel()
    table = table.reset_index().drop(columns="session")
    return table[table.day != ""].reset_index(drop=True)


def by_day(result: xr.Dataset) -> pd.DataFrame:
    """The scores of every day, and the parts of its loss."""
    names = {"offset_gain": "after offset_gain"}
    scores = {names.get(curve, curve): result[curve].mean("block") for curve in _CURVES if curve in result}
    return per_day(result, scores | {part: result.split.sel(part=part) for part in _ORDER if part in result.part})


def counts(result: xr.Dataset) -> pd.DataFrame:
    """What every day recorded, and what its comparison used."""
    titles = {
        "trials recorded": "recorded_trials",
        "trials used": "used_trials",
        "neurons recorded": "recorded_neurons",
        "neurons used": "used_neurons",
        "stimuli used": "used_stimuli",
    }
    return per_day(result, {title: result[name].fillna(0).astype(int) for title, name in titles.items()})


def scaling_note(result: xr.Dataset) -> str:
    """Return a sentence to append, if the channels of any run were scaled."""
    scaled = result.run.values[result.scaled.values > 0].tolist() if "scaled" in result else []
    if not scaled:
        return ""
    whose = "" if len(scaled) == result.sizes["run"] else f" of {', '.join(scaled)}"
    return f" Each channel{whose} was divided by its standard deviation."


def checks(result: xr.Dataset) -> pd.DataFrame:
    """The control and the null of every day."""
    titles = {"won back after a known rotation": result.day_recovery, "p against shuffled stimuli": result.geometry_p}
    table = per_day(result, titles).dropna()
    return table.assign(**{name: table[name].map(share) for name in [*titles][:1]})


def columns_table(result: xr.Dataset, most: int | None = None) -> pd.DataFrame:
    """The columns' names by what became of them, cut to the `most` that are wanted. Like runs share their rows."""
    rows: dict[tuple[str, int, str], list[str]] = {}
    for run, roles in result.role.to_pandas().iterrows():
        for role in sorted(set(roles) - {"", "was not recorded"}, key=lambda role: (role != "neuron", role)):
            names = list(roles.index[roles == role])
            use = f"used as {role}" if " " not in role else f"left out: {role}"
            rows.setdefault((use, len(names), _abridged(names, most)), []).append(str(run))
    table = pd.DataFrame(list(rows), columns=["use", "count", "columns"])
    if any(len(runs) < result.sizes["run"] for runs in rows.values()):
        whose = ["all" if len(runs) == result.sizes["run"] else ", ".join(runs) for runs in rows.values()]
        table.insert(0, "run", whose)
    return table


def _abridged(names: list[str], most: int | None) -> str:
    """Consecutive names such as n1, n2, n3, n4 become "n1 to n4"."""

    def series(item: tuple[int, str]) -> tuple[str, int | None]:
        match = re.fullmatch(r"(.*?)(\d+)", item[1])
        return (match[1], int(match[2]) - item[0]) if match else (item[1], None)

    runs = [[name for _, name in run] for _, run in groupby(enumerate(names), series)]
    pieces = [piece for run in runs for piece in ([run] if len(run) > 3 else np.reshape(run, (-1, 1)).tolist())]
    shown = ", ".join(f"{piece[0]} to {piece[-1]}" if len(piece) > 1 else piece[0] for piece in pieces[:most])
    left = len(names) - sum(map(len, pieces[:most]))
    return f"{shown} and {left:,} more" if left else shown
