"""`pentimento decode`."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from pentimento.cli.common import Json, folder_option, note, print_json, print_table, say, warn
from pentimento.common import InputError
from pentimento.common.output_folder import check_output_folder, stage_output

# More predictions than this would not fit on a screen.
_MAX_ROWS_SHOWN = 20


def command(
    decoders: Annotated[Path, typer.Argument(help="The output folder of `pentimento repair`, or its result.nc.")],
    tables: Annotated[list[Path], typer.Argument(metavar="TABLE...", help="New trials, which need no labels.")],
    day: Annotated[
        str | None, typer.Option(help="Use this day's decoder, or 'latest'. By default, each trial's own day's.")
    ] = None,
    run: Annotated[str | None, typer.Option(help="Use this animal's decoder, if the table does not name it.")] = None,
    map_days: Annotated[
        str | None, typer.Option(metavar="N,N", help="The cell map's columns for days that were not repaired.")
    ] = None,
    match_by_id: Annotated[
        bool, typer.Option("--match-by-id", help="Match columns or NWB ids to the decoder's cells by name.")
    ] = False,
    out: Annotated[Path | None, folder_option("Folder for predictions.csv.")] = None,
    as_json: Json = False,
) -> None:
    """Apply a recalibrated decoder to new trials."""
    check_output_folder(out, "predictions", [decoders, *tables], ["predictions.csv"])
    if not decoders.exists():
        raise InputError(f"{decoders}: There is no such file or folder. Save decoders with pentimento repair --out.")
    from pentimento.recordings.reading.locations import locate_files

    locate_files(tables)  # A missing file is refused before the slower imports.
    from pentimento.common.results import save_csv
    from pentimento.recordings.decode import decode_trials

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        predictions = decode_trials(decoders, tables, day=day, run=run, map_days=map_days, match_by_id=match_by_id)
    messages = list(dict.fromkeys(str(warning.message) for warning in caught if warning.category is UserWarning))
    if out is not None:
        with stage_output(out, "predictions") as folder:
            save_csv(predictions, folder / "predictions.csv")
        note(f"Predictions: {out / 'predictions.csv'}")
    if as_json:
        print_json({"predictions": predictions.to_dict("records"), "warnings": messages})
        return
    warn(messages)
    for (animal, used), count in predictions.value_counts(["run", "day"], sort=False).items():
        say(f"{count:,} trials were decoded with the decoder for day {used} of {animal}.")
    print_table(predictions.head(_MAX_ROWS_SHOWN))
    if len(predictions) > _MAX_ROWS_SHOWN:
        rest = "Add --out or --json to get all of them." if out is None else f"All are in {out / 'predictions.csv'}."
        say(f"These are the first {_MAX_ROWS_SHOWN} of {len(predictions):,} trials. {rest}")
