"""`pentimento diagnose` on tables of neural recordings."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import typer

from pentimento.cli.common import print_json, print_table, progress_bar, warn, write_outputs
from pentimento.core.errors import InputError


def run(
    inputs: list[Path],
    *,
    phase_column: str | None,
    label_column: str | None,
    group_column: str | None,
    ignore_columns: str | Sequence[str] | None,
    seed: int,
    out: Path | None,
    as_json: bool,
    blocks: int = 5,
) -> None:
    """Diagnose the tables and print the result. Commas in `ignore_columns` separate names."""
    if phase_column is None or label_column is None:
        raise InputError("A table needs --phase-column and --label-column, to name the columns of days and of stimuli.")
    from pentimento.core.results import warnings_of
    from pentimento.recordings import diagnose_trials
    from pentimento.report.recordings import answer, by_day, columns_table, split_table

    listed = ignore_columns if isinstance(ignore_columns, str) else ",".join(ignore_columns or ())
    with progress_bar("Decoding") as progress:
        result = diagnose_trials(
            inputs,
            phase_column=phase_column,
            label_column=label_column,
            group_column=group_column,
            ignore_columns=[name.strip() for name in listed.split(",") if name.strip()],
            blocks=blocks,
            seed=seed,
            progress=progress,
        )
    days = by_day(result)
    records = days.rename(columns={"day": "phase"}).assign(layer="neurons", task=label_column, live=days.continual)
    records = records[["run", "layer", "task", "phase", "live", "continual", "procrustes", "diagnostic"]]
    write_outputs(out, result, records)

    if as_json:
        splits = {name: result[f"{name}_split"].to_series().to_dict() for name in ("final", "mean")}
        roles = result.role.to_pandas()
        print_json(
            {
                "records": [record | {"phase": _phase(record["phase"])} for record in records.to_dict("records")],
                "warnings": warnings_of(result),
                "unit": result.attrs["unit"],
                "misalignment": {name: split.pop("misalignment") for name, split in splits.items()},
                **splits,
                "neurons": {run: list(row.index[row == "neuron"]) for run, row in roles.iterrows()},
                "other_columns": {run: row[~row.isin(["neuron", ""])].to_dict() for run, row in roles.iterrows()},
            }
        )
        return
    typer.echo("\n".join(answer(result)))
    for table in (split_table(result), days, columns_table(result)):
        print_table(table if result.sizes["run"] > 1 else table.drop(columns="run", errors="ignore"))
    warn(warnings_of(result))


def _phase(day: str) -> object:
    """A day as a JSON number if it is one, and as text if it is a date."""
    with suppress(ValueError):
        return json.loads(day)
    return day
