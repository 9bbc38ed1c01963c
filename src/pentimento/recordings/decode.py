"""Applying recalibrated decoders to new trials."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

from pentimento.common import InputError, PathLike, format_list, notice, prefix_errors, warn
from pentimento.recordings.layout import Layout
from pentimento.recordings.new_trials import DecodeOptions, read_new_trials
from pentimento.recordings.notices import Code
from pentimento.recordings.options import parse_map_days
from pentimento.recordings.reading.locations import FileLocation, Table, locate_files
from pentimento.recordings.reading.metadata import SourceMetadata
from pentimento.recordings.reading.numbers import read_finite_numbers
from pentimento.recordings.reading.source import FILE_AS_DAY, Source
from pentimento.recordings.reading.spellings import normalise_names, read_labels, spelling_key
from pentimento.recordings.recalibration.problem import compress
from pentimento.recordings.recording import MAX_MISSING
from pentimento.recordings.saved_decoders import SavedDecoders, make_ambiguous_run_error

_GAPS_ALWAYS_FILLED = 3
"""A channel may lack this many responses, however few the trials are."""
_MAX_DEVIATIONS = 5
"""New trials are on another scale if their typical z-score, by channel and by trial, is larger than this."""
_MAX_SHRINKAGE = 20
"""They are also on another scale if the median channel's standard deviation is this many times smaller."""
_TRIALS_FOR_SPREAD = 20
"""That standard deviation is judged only on at least this many trials."""
_TRIALS_FOR_SCALE = 2000
"""The scale is judged on at most this many trials, which are evenly spaced."""


def decode_trials(
    decoders: xr.Dataset | PathLike,
    table: Table | Sequence[Table],
    /,
    *,
    day: object = None,
    run: str | None = None,
    map_days: Sequence[int] | str | None = None,
    match_by_id: bool = False,
) -> pd.DataFrame:
    """Decode new trials with the result of `repair_trials`.

    Args:
        decoders: That result, its saved file, or the folder that `pentimento repair --out` wrote.
        table: Trials in the layout that was repaired. They need no labels, and are read with the same cell map.
        day: Whose decoder to use, or "latest". By default each row gets its own day's, or the latest if it comes after
            all repaired days. Trials of any other day, or of none, need this.
        run: Which animal's, if there are several and neither the table nor its path tells.
        map_days: For days that were not repaired, their columns in the repair's cell map, from 1: one for each file.
        match_by_id: Take each column, or NWB id, for the decoder's cell of that name, even where that is in doubt.

    Returns:
        A row for each trial, in order: its `file` if there are several; its `line` or `row` there, or a bin's first
        `frame` or `time`; the `run` and `day` whose decoder was used; and the `prediction`, or a column
        `prediction <target>` for each target of a regression. These are missing for a trial without responses.
        A predicted stimulus is text, such as "45". If your labels are numbers, convert it with `pandas.to_numeric`.
    """
    saved = SavedDecoders.open(decoders)
    items = locate_files(table)
    map_columns = [None] * len(items) if map_days is None else parse_map_days(map_days)
    if len(map_columns) != len(items):
        raise InputError(f"--map-days (map_days=) must name a column for each of the {len(items)} files.")
    tables = []
    for number, (item, map_column) in enumerate(zip(items, map_columns, strict=True), 1):
        if isinstance(item, FileLocation):
            item = saved.apply_path_pattern(item)
        options = DecodeOptions(day, run, map_column, bool(match_by_id))
        for source, runs in read_new_trials(saved, item, number, options):
            for finding in source.notices:
                warn(finding)
            with prefix_errors(source.title):
                predictions = _decode_source(saved, source, runs, options)
            if len(items) > 1:
                predictions.insert(0, "file", source.title)
            tables.append(predictions)
    return pd.concat(tables, ignore_index=True)


def _decode_source(
    saved: SavedDecoders, source: Source, runs: Mapping[str, SourceMetadata], options: DecodeOptions
) -> pd.DataFrame:
    """Return a row for each of the source's trials."""
    layout = source.layout
    table = _drop_blank_lines(source.table, layout)
    if table.empty:
        raise InputError("There are no trials to decode.")
    row_names = table.index
    if not row_names.is_unique:  # Bins of intervals that overlap may begin at the same time.
        table = table.set_axis(pd.RangeIndex(1, len(table) + 1, name="row"))
    channels = table.columns.intersection(saved.result.channel.values)
    recorded = _has_values(table[channels])
    if not recorded.any():
        raise InputError(
            f"No trial has responses in the decoder's channels, {format_list(saved.result.channel.values)}."
        )

    parts = []
    for run, rows in _split_by_run(table[recorded], runs, layout, chosen=options.run is not None):
        for session, trials in rows.groupby(saved.assign_sessions(run, rows, layout, options.day)):
            decoder = saved.select_run(run).isel(session=session)
            predictions = _predict(decoder, trials, layout, day_was_chosen=options.day is not None)
            predictions.insert(0, "run", run)
            predictions.insert(1, "day", decoder.day.item())
            parts.append(predictions)
    predictions = pd.concat(parts).reindex(table.index).set_axis(row_names)
    undecoded = row_names[predictions.run.isna()]
    if len(undecoded):
        warn(notice(Code.NO_PREDICTION, undecoded.tolist(), counted_in=row_names.name).with_place(source.title))
    return predictions.reset_index()


def _drop_blank_lines(table: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Drop the empty rows that cannot be trials: all, if trials name their day or animal, or else a file's last."""
    filled = _has_values(table.drop(columns=FILE_AS_DAY, errors="ignore"))
    if set(layout.id_columns) - {FILE_AS_DAY}:
        return table[filled]
    if table.index.name != "line":  # It is not from a text file.
        return table
    up_to_last_filled = filled[::-1].cummax()[::-1]
    return table[up_to_last_filled]


def _has_values(table: pd.DataFrame) -> pd.Series:
    """Return a mask of the rows in which some cell is not missing."""
    filled = table.select_dtypes("number").notna().any(axis=1)
    for _, column in table.select_dtypes(exclude="number").items():
        if not filled.all():
            filled |= (read_labels(column) != "").astype(bool)
    return filled


def _split_by_run(
    table: pd.DataFrame, runs: Mapping[str, SourceMetadata], layout: Layout, *, chosen: bool
) -> list[tuple[str, pd.DataFrame]]:
    """Split the trials by the run whose decoders they get, unless the user has `chosen` one."""
    if chosen or not layout.group_column:
        if len(runs) > 1:
            raise make_ambiguous_run_error(runs)
        return [(next(iter(runs)), table)]
    to_key = spelling_key if layout.merge_spellings else str
    parts = []
    for animal, rows in table.groupby(normalise_names(table[layout.group_column]), sort=False):
        matches = [name for name, run in runs.items() if to_key(animal) in (to_key(name), to_key(run.group))]
        if not matches:
            raise InputError(f"There is no decoder for {animal!r}, only for {format_list(runs)}.")
        if len(matches) > 1:
            raise make_ambiguous_run_error(matches)
        parts.append((matches[0], rows))
    return parts


def _predict(decoder: xr.Dataset, trials: pd.DataFrame, layout: Layout, *, day_was_chosen: bool) -> pd.DataFrame:
    """Decode the trials that have at least half of the decoder's channels, with their gaps filled."""
    decoder = decoder.dropna("channel", subset=["knee"]).dropna("output", subset=["bias"])
    decoder = decoder.isel(channel=(decoder.weight != 0).any("output").values)
    channels = decoder.channel.values.astype(object)
    values = read_finite_numbers(trials.reindex(columns=channels))
    missing = np.isnan(values)
    usable = np.ones(len(trials), bool)
    if layout.undetected == "missing":
        absent = (missing.sum(0) > max(MAX_MISSING * len(trials), _GAPS_ALWAYS_FILLED)) | ~np.isin(
            channels, trials.columns
        )
        if absent.any():
            raise InputError(
                f"The decoder of day {decoder.day.item()!r} needs channels that these trials lack: "
                f"{format_list(channels[absent])}. If the trials were recorded on a different day, run the repair "
                "again with that day included."
            )
        usable = missing.sum(1) <= len(channels) / 2
        if missing[usable].any():
            warn(notice(Code.FILLED_GAPS, gaps=int(missing[usable].sum())))

    responses = np.where(missing, decoder.fill.values, values)[usable]
    reason = _describe_change_of_scale(decoder, responses)
    if reason and not day_was_chosen:
        raise InputError(
            f"{reason} Check their units and preprocessing, or run the repair again with these trials included. To "
            f"decode them anyway, give --day {decoder.day.item()} (day=)."
        )
    if reason:
        warn(notice(Code.OTHER_SCALE, reason=reason))

    outputs = compress(responses, decoder.knee.values) @ decoder.weight.values.T + decoder.bias.values
    if layout.objective.exclusive:
        return pd.DataFrame({"prediction": decoder.output.values[outputs.argmax(1)]}, trials.index[usable])
    return pd.DataFrame(outputs, trials.index[usable], [f"prediction {name}" for name in decoder.output.values])


def _describe_change_of_scale(decoder: xr.Dataset, responses: np.ndarray) -> str | None:
    """Say how the responses' scale differs from that of the decoder's day, or return None if it is similar."""
    if "response_std" not in decoder:  # The results of earlier releases do not describe the day.
        return None
    varies = decoder.response_std.values > 0
    if not varies.any() or not len(responses):
        return None
    responses = responses[:: 1 + len(responses) // _TRIALS_FOR_SCALE]
    z_scores = (responses - decoder.response_mean.values)[:, varies] / decoder.response_std.values[varies]
    opening = f"These trials are not on the scale of day {decoder.day.item()!r}"
    # A few unusual trials, or a few unusual channels, do not change the scale.
    by_channel = np.sqrt(np.square(z_scores).mean(0))
    by_trial = np.sqrt(np.square(z_scores).mean(1))
    distance = min(np.median(by_channel), np.median(by_trial))
    if distance > _MAX_DEVIATIONS:
        return f"{opening}: a typical channel lies {distance:,.0f} standard deviations from that day's mean."
    spread = np.median(z_scores.std(0))
    can_judge_spread = len(responses) >= _TRIALS_FOR_SPREAD and np.median(np.ptp(z_scores, axis=0)) > 0
    if can_judge_spread and spread < 1 / _MAX_SHRINKAGE:
        return f"{opening}: a typical channel varies {1 / spread:,.0f} times less than on that day."
    return None
