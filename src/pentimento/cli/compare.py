"""`pentimento compare`."""

from pathlib import Path
from typing import Annotated

import typer

from pentimento.cli.common import Json, folder_option, progress_bar, show
from pentimento.cli.runs import to_keywords
from pentimento.common.output_folder import COMPARISON_FILES, check_output_folder


def command(
    methods: Annotated[
        list[Path],
        typer.Argument(
            metavar="METHOD...",
            help="A run; the --out folder or result.nc of any diagnosis, or of a run's repair; or a folder of "
            "repetitions. Each is named after its path.",
        ),
    ],
    shared_head: Annotated[
        bool | None, typer.Option(help="One head serves all classes: set confusion between tasks apart.")
    ] = None,
    objective: Annotated[str | None, typer.Option(help="As for diagnose.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the probes' held-out examples.")] = 0,
    spread: Annotated[
        str, typer.Option(metavar="interval|sd|se", help="What ± is in the tables: a 95% interval, or SD or SE.")
    ] = "interval",
    varying: Annotated[list[str] | None, typer.Option(help="As for diagnose.")] = None,
    onsets: Annotated[list[str] | None, typer.Option(help="As for diagnose.")] = None,
    ignore_keys: Annotated[list[str] | None, typer.Option(help="As for diagnose.")] = None,
    allow_overlap: Annotated[bool, typer.Option(help="As for diagnose.")] = False,
    check_order: Annotated[bool, typer.Option(help="As for diagnose.")] = True,
    resize_heads: Annotated[bool, typer.Option(help="As for diagnose.")] = False,
    out: Annotated[Path | None, folder_option("Folder for the report, and for tables and figures for a paper.")] = None,
    as_json: Json = False,
) -> None:
    """Set methods, fine-tunes or recordings side by side, with paired differences."""
    check_output_folder(out, "comparison", methods)
    from pentimento.continual.compare import compare

    repeatable_options = to_keywords({"varying": varying, "onsets": onsets, "ignore_keys": ignore_keys})
    with progress_bar("Comparing") as progress:
        result = compare(
            methods,
            shared_head=shared_head,
            objective=objective,
            seed=seed,
            spread=spread,
            allow_overlap=allow_overlap,
            check_order=check_order,
            resize_heads=resize_heads,
            out=out,
            progress=progress,
            **repeatable_options,
        )
    show(result, out, as_json, keep=COMPARISON_FILES)
