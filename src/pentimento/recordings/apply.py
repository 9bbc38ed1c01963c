"""Applying recalibrated decoders to new trials."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.core import InputError, PathLike, listed, notice, titled, warn
from pentimento.recordings.decoders import Decoders, which_run
from pentimento.recordings.layout import Layout
from pentimento.recordings.new_trials import read_new
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.columns import one_spelling
from pentimento.recordings.reading.found import Found
from pentimento.recordings.reading.numbers import finite_numbers
from pentimento.recordings.reading.places import Place, Table, places_of
from pentimento.recordings.reading.source import FILE_AS_DAY, Source
from pentimento.recordings.recalibration.problem import compressed
from pentimento.recordings.trials import MAX_MISSING

_FEW_GAPS = 3
"""So many are filled in a channel, however few the trials."""


def decode_trials(
    decoders: xr.Dataset | PathLike,
    table: Table | Sequence[Table],
    /,
    *,
    day: object = None,
    run: str | None = None,
    map_days: Sequence[int] | str | None = None,
) -> pd.DataFrame:
    """Decode new trials with the result of `repair_trials`.

    Args:
        decoders: That result, its saved file, or the folder that `pentimento repair --out` wrote.
        table: Trials in the layout that was repaired. They need no labels, and are read with the same cell map.
        day: Whose decoder to use. By default each row's own day if it has a decoder, and else, with a warning, the
            latest.
        run: Which animal's, if there are several and neither the table nor its path tells.
        map_days: For days that were not repaired, their columns in the repair's cell map, from 1: one for each file.

    Returns:
        A row for each trial, in order: its `file` if there are several; its `line` or `row` there, or a bin's first
        `frame` or `time`; the `run` and `day` whose decoder was used; and the `prediction`, or a column
        `prediction <target>` for each target of a regression.
    """
    known, items, tables = Decoders.open(decoders), places_of(table), []
    columns = Layout.of((), "classification", map_days=map_days).map_days or [None] * len(items)
    if len(columns) != len(items):
        raise InputError(f"--map-days (map_days=) must name a column for each of the {len(items)} files.")
    for number, (given, column) in enumerate(zip(items, columns, strict=True), 1):
        item = known.located(given) if isinstance(given, Place) else given
        for source, runs in read_new(known, item, number, day, run, column):
            for each in source.notices:
                warn(each)
            with titled(source.title):
                tables.append(_decoded(known, source, runs, day, chosen=run is not None))
            if len(items) > 1:
                tables[-1].insert(0, "file", source.title)
    return pd.concat(tables, ignore_index=True)


def _decoded(known: Decoders, source: Source, runs: Mapping[str, Found], day: object, chosen: bool) -> pd.DataFrame:
    layout, table, parts = source.layout, source.table, []
    filled = (table.notna() & (table != "")).fillna(False).drop(columns=FILE_AS_DAY, errors="ignore")
    if (table := table[filled.any(axis=1)]).empty:
        raise InputError("There are no trials.")
    grouped = layout.group_column and not chosen
    groups = one_spelling(table[layout.group_column]) if grouped else pd.Series("", table.index)
    for group, rows in table.groupby(groups, sort=False):
        names = [name for name, each in runs.items() if not grouped or group in (name, each.group)]
        if len(names) > 1:
            raise which_run({name: runs[name] for name in names})
        if not names:
            raise InputError(f"There is no decoder for {group!r}, only for {listed(runs)}.")
        for at, trials in rows.groupby(known.sessions(names[0], rows, layout, day)):
            decoder = known.of(names[0]).isel(session=at)
            named = {"run": names[0], "day": decoder.day.item()}
            parts.append(pd.DataFrame(named | _answers(decoder, trials, layout), trials.index))
    return pd.concat(parts).loc[table.index].reset_index()


def _answers(decoder: xr.Dataset, trials: pd.DataFrame, layout: Layout) -> dict[str, np.ndarray]:
    decoder = decoder.dropna("channel", subset=["knee"]).dropna("output", subset=["bias"])
    decoder = decoder.isel(channel=(decoder.weight != 0).any("output").values)
    channels = decoder.channel.values.tolist()
    missing = np.isnan(values := finite_numbers(trials.reindex(columns=channels)))
    absent = (missing.sum(0) > max(MAX_MISSING * len(trials), _FEW_GAPS)) | ~np.isin(channels, trials.columns)
    if missing.all() or (absent.any() and layout.undetected == "missing"):
        raise InputError(
            f"The decoder of day {decoder.day.item()!r} needs channels that these trials lack: "
            f"{listed(np.array(channels, object)[absent | missing.all()])}. If they are of a day of their own, repair "
            "again with that day."
        )
    if missing.any() and layout.undetected == "missing":
        warn(notice(Code.GAPS_IN_NEW, gaps=int(missing.sum())))
    responses = np.where(missing, decoder.fill.values, values)
    outputs = compressed(responses, decoder.knee.values) @ decoder.weight.values.T + decoder.bias.values
    if layout.objective.exclusive:
        return {"prediction": decoder.output.values[outputs.argmax(1)]}
    return {f"prediction {name}": column for name, column in zip(decoder.output.values, outputs.T, strict=True)}
