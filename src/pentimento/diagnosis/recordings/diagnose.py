"""The diagnosis of one or more tables of trials."""

import os
from collections.abc import Callable, Sequence
from itertools import count
from numbers import Integral
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from pentimento.core.errors import InputError
from pentimento.core.files import PathLike
from pentimento.core.results import stamp
from pentimento.diagnosis.recordings.decode import MAX_P, MIN_RECOVERY, decode
from pentimento.diagnosis.recordings.table import listed, read_table
from pentimento.diagnosis.recordings.trials import Recording, recordings

Table: TypeAlias = pd.DataFrame | PathLike


def diagnose_trials(
    table: Table | Sequence[Table],
    /,
    *,
    phase_column: str,
    label_column: str,
    group_column: str | None = None,
    ignore_columns: Sequence[str] = (),
    blocks: int = 5,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> xr.Dataset:
    """Split the accuracy that the first day's decoder later loses into misalignment and lost information.

    Misalignment is split further, into rigid change and deformation, only where the stimuli allow it.

    Args:
        table: A DataFrame or a CSV, TSV or Parquet file, with one row per trial in order of time and one
            column per neuron. Several tables are repetitions.
        phase_column: The column of recording days, as numbers or dates.
        label_column: The column of stimuli.
        group_column: The column of animals, each of which is decoded on its own.
        ignore_columns: Columns that are not neurons, by name or with wildcards, as in "pupil_*".
        blocks: How many blocks of time to cross-validate over.
        seed: Picks the trials that match the days' counts, and draws the control and the null.
        progress: Called with `(done, total)`.

    Returns:
        A dataset in which a `run` is one animal of one table, and `session` counts its days from 0.
        `day` (run, session): the day's name.
        `continual`, `procrustes`, `diagnostic` (run, session, block): test accuracies.
        `final_split`, `mean_split` (part), each with `_low` and `_high`: the loss on the last day and over
        all later days, averaged over runs. "rigid" and "deformation" are NaN unless every day in the
        average could separate them; "misalignment" is their sum, and always defined.
        `role` (run, column): "neuron", or what else became of each column.
    """
    for name, value, least, most in (("blocks", blocks, 3, 100), ("seed", seed, 0, 2**63)):
        if not isinstance(value, Integral) or not least <= value <= most:
            raise InputError(f"{name} is {value!r}; it must be a whole number from {least} to {most}.")
    keys = [str(key) for key in (phase_column, label_column, group_column) if key is not None]
    ignore = [ignore_columns] if isinstance(ignore_columns, str) else list(map(str, ignore_columns))
    tables = list(table) if isinstance(table, list | tuple) else [table]
    runs, warnings = _read(tables, keys, ignore, blocks, seed)

    done, parts = count(1), []
    for name, recording in runs.items():
        found = decode(recording, seed, lambda: progress(next(done), blocks * len(runs)) if progress else None)
        parts.append(found.merge(_description(recording)))
        noted = recording.warnings + _doubts(recording, found)
        warnings += [f"{name}: {warning}" if len(runs) > 1 else warning for warning in noted]
    names = pd.Index(list(runs), name="run", dtype=object)
    result = xr.concat(parts, names, join="outer", fill_value={"day": ""})
    roles = pd.DataFrame([recording.roles for recording in runs.values()], names).fillna("")
    result["role"] = xr.DataArray(roles.to_numpy(object), {"run": names, "column": roles.columns.to_numpy(object)})
    settings = dict(zip(("phase_column", "label_column", "group_column"), keys, strict=False))
    settings_used = settings | {"ignore_columns": ignore, "blocks": int(blocks), "seed": int(seed)}
    return stamp(result.merge(_splits(parts)), "recordings", settings_used, warnings)


def _read(
    tables: list[Table], keys: list[str], ignore: list[str], blocks: int, seed: int
) -> tuple[dict[str, Recording], list[str]]:
    if not tables:
        raise InputError("No table was given.")
    runs: dict[str, Recording] = {}
    warnings = []
    for number, table in enumerate(tables, 1):
        if not isinstance(table, pd.DataFrame | str | os.PathLike):
            raise InputError(f"A table is a DataFrame or a path, not a {type(table).__name__}.")
        source = table if isinstance(table, pd.DataFrame) else Path(table)
        title = str(source) if isinstance(source, Path) else f"table {number}"
        try:
            groups, noted = recordings(read_table(source, keys), keys, ignore, blocks, seed)
        except InputError as error:
            raise InputError(f"{title}: {error}") from None
        warnings += [f"{title}: {warning}" if len(tables) > 1 else warning for warning in noted]
        for group, recording in groups.items():
            name = f"{title}: {group}" if group and len(tables) > 1 else group or title
            runs[f"{name} ({number})" if name in runs else name] = recording
    return runs, warnings


def _description(recording: Recording) -> xr.Dataset:
    _, trials, neurons = recording.responses.shape
    return xr.Dataset(
        {
            "day": ("session", np.array(recording.days, object)),
            "recorded_trials": ("session", recording.recorded_trials.astype(float)),
            "recorded_neurons": ("session", recording.recorded_neurons.astype(float)),
            "trials": trials,
            "neurons": neurons,
            "stimuli": len(recording.stimuli),
        }
    )


def _doubts(recording: Recording, found: xr.Dataset) -> list[str]:
    """Why the loss is not split further, where it is not."""
    first, chance, recovery = float(found.continual[0].mean()), float(found.chance), float(found.recovery)
    if first < chance + 2 * np.sqrt(chance * (1 - chance) / len(recording.labels)):
        return [f"The first day decodes at {first:.2f} and chance is {chance:.2f}: there was little to lose."]
    only_sum = "Rigid change and deformation are given only as their sum"
    if recovery < MIN_RECOVERY:
        return [
            f"{only_sum}. These stimuli cannot part them: after a known rotation "
            f"of the first day, aligning wins back {max(recovery, 0):.0%} of its accuracy above chance, and "
            f"{MIN_RECOVERY:.0%} is needed."
        ]
    if unrelated := [day for day, p in zip(recording.days, found.geometry_p.values, strict=True) if p > MAX_P]:
        return [
            f"{only_sum} on day {listed(unrelated)}, where the stimuli's layout is not shown to match the "
            f"first day's better than a shuffled one does (p > {MAX_P})."
        ]
    return []


def _splits(runs: list[xr.Dataset]) -> xr.Dataset:
    """Means over runs, with 95% Student intervals: over runs if there are several, and else over blocks."""
    parts = ["lost", "rigid", "deformation", "forgotten", "misalignment"]
    splits = []
    for run in runs:
        continual, procrustes, diagnostic = (
            run[curve].values[0] - run[curve].values[1:] for curve in ("continual", "procrustes", "diagnostic")
        )
        losses = [
            continual,
            continual - procrustes,
            procrustes - diagnostic,
            diagnostic,
            continual - diagnostic,
        ]
        splits.append(np.stack(losses, axis=-1))  # (later days, blocks, parts)
    result = xr.Dataset(coords={"part": parts})
    for name, days in (("final_split", slice(-1, None)), ("mean_split", slice(None))):
        values = np.array([split[days].mean(axis=0) for split in splits])  # (runs, blocks, parts)
        sample = values.mean(axis=1) if len(runs) > 1 else values[0]
        half = stats.t.ppf(0.975, len(sample) - 1) * sample.std(axis=0, ddof=1) / np.sqrt(len(sample))
        for suffix, side in (("", 0), ("_low", -1), ("_high", 1)):
            result[name + suffix] = "part", sample.mean(axis=0) + side * half
    return result
