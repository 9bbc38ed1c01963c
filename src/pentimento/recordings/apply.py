"""Applying recalibrated decoders to new trials."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.core import Code, InputError, PathLike, listed, notice, titled, warn
from pentimento.core.results import load_result
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.columns import one_spelling
from pentimento.recordings.reading.days import read_calendar
from pentimento.recordings.reading.numbers import finite_numbers
from pentimento.recordings.reading.sessions import find_sessions
from pentimento.recordings.reading.sources import Source, Table, read_sources
from pentimento.recordings.recalibration.problem import compressed
from pentimento.recordings.trials import MAX_MISSING, day_named


def decode_trials(
    decoders: xr.Dataset | PathLike, table: Table | Sequence[Table], /, *, day: object = None, run: str | None = None
) -> pd.DataFrame:
    """Decode new trials with the result of `repair_trials`.

    Args:
        decoders: That result, its saved file, or the folder that `pentimento repair --out` wrote.
        table: Trials in the layout that was repaired. They need no labels, and channels are found by name.
        day: Whose decoder to use. By default each row's own day if it has a decoder, and else the latest.
        run: Which animal's, if there are several and the table has no column for them.

    Returns:
        A row for each trial, in order: its `line` or `row` in the table, the `run` and `day` whose decoder was used,
        and the `prediction`, or a column `prediction <target>` for each target of a regression.
    """
    result = _opened(decoders)
    layout = Layout.of(**json.loads(result.attrs["layout"]))
    tables = []
    for source in read_sources(table, replace(layout, labels=())):
        for each in source.notices:
            warn(each)
        with titled(source.title):
            tables.append(_decoded(result, source, day, run))
    return pd.concat(tables, ignore_index=True)


def _opened(decoders: xr.Dataset | PathLike) -> xr.Dataset:
    if not isinstance(decoders, xr.Dataset):
        path = Path(decoders)
        decoders = load_result(path / "result.nc" if path.is_dir() else path)
    if decoders.attrs.get("kind") != "recordings_repair":
        raise InputError(
            "Decoders come from pentimento repair on a table of trials (repair_trials), and this is not that."
        )
    return decoders


def _decoded(result: xr.Dataset, source: Source, day: object, run: str | None) -> pd.DataFrame:
    layout, table = source.layout, source.table
    table = table[(table.notna() & (table != "")).fillna(False).any(axis=1)]
    if table.empty:
        raise InputError("There are no trials.")
    runs, parts = [str(name) for name in result.run.values], []
    if run is not None or not layout.group_column:
        if run is None and len(runs) > 1:
            raise InputError(f"There are decoders for {listed(runs)}. Choose with --run (run=).")
        groups = pd.Series(runs[0] if run is None else str(run), table.index)
    else:
        groups = one_spelling(table[layout.group_column])
    for name, rows in table.groupby(groups, sort=False):
        if name not in runs:
            raise InputError(f"There is no decoder for {name!r}, only for {listed(runs)}.")
        own = result.sel(run=name).dropna("session", subset=["used_neurons"])
        for at, trials in rows.groupby(_sessions(rows, layout, own.day.values.tolist(), day)):
            chosen = own.isel(session=at)
            named = {str(table.index.name): trials.index, "run": name, "day": chosen.day.item()}
            parts.append(pd.DataFrame(named | _answers(chosen, trials, layout), trials.index))
    return pd.concat(parts).loc[table.index]


def _sessions(rows: pd.DataFrame, layout: Layout, days: list[str], day: object) -> pd.Series:
    """For each row, which of `days` decodes it."""
    if day is not None:
        if (found := day_named(day, days)) is None:
            raise InputError(f"There is no decoder for day {str(day)!r}, only for {listed(days)}.")
        return pd.Series(found, rows.index)
    if layout.phase_column is None:
        return pd.Series(len(days) - 1, rows.index)
    column = one_spelling(rows[layout.phase_column])
    within = one_spelling(rows[layout.session_column]) if layout.session_column else None
    sessions = find_sessions(column, read_calendar(column), within)[0].astype(str)
    typed = column.groupby(sessions).first()
    places = {name: day_named(name, days) for name in typed.index}
    places |= {name: day_named(typed[name], days) for name in places if places[name] is None and within is None}
    if unknown := [name for name, place in places.items() if place is None]:
        warn(notice(Code.LATEST_DECODER, unknown, latest=str(days[-1])))
    return sessions.map(places).fillna(len(days) - 1).astype(int)


def _answers(decoder: xr.Dataset, trials: pd.DataFrame, layout: Layout) -> dict[str, np.ndarray]:
    decoder = decoder.dropna("channel", subset=["knee"]).dropna("output", subset=["bias"])
    decoder = decoder.isel(channel=(decoder.weight != 0).any("output").values)
    channels = decoder.channel.values.tolist()
    values = finite_numbers(trials.reindex(columns=channels))
    absent = np.isnan(values).mean(0) > MAX_MISSING
    if absent.any() and (layout.undetected == "missing" or np.isnan(values).all()):
        raise InputError(
            f"The decoder of day {decoder.day.item()!r} needs channels that these trials lack: "
            f"{listed(np.array(channels, object)[absent])}."
        )
    responses = np.where(np.isnan(values), decoder.fill.values, values)
    outputs = compressed(responses, decoder.knee.values) @ decoder.weight.values.T + decoder.bias.values
    if layout.objective.exclusive:
        return {"prediction": decoder.output.values[outputs.argmax(1)]}
    return {f"prediction {name}": column for name, column in zip(decoder.output.values, outputs.T, strict=True)}
