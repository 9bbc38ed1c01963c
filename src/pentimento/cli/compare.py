"""`pentimento compare`."""

from pathlib import Path
from typing import Annotated

import typer

from pentimento.cli.common import Json, folder_option, progress_bar, show
from pentimento.cli.runs import check_choice, check_paths_exist, to_keywords
from pentimento.common import InputError
from pentimento.common.output_folder import COMPARISON_FILES, check_output_folder

SPREADS = ("interval", "sd", "se")


def command(
    methods: Annotated[
        list[Path],
        typer.Argument(
            metavar="METHOD...",
            help=(
                "A run, a saved diagnosis or repair, or a folder of these with one for each seed. Each "
                "method is named after its path."
            ),
        ),
    ],
    shared_head: Annotated[
        bool | None,
        typer.Option(help="The models have one head for all classes, so report confusion between tasks separately."),
    ] = None,
    objective: Annotated[str | None, typer.Option(help="The objective to report on, as for diagnose.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed for the probes' validation examples.")] = 0,
    spread: Annotated[
        str,
        typer.Option(
            metavar="interval|sd|se",
            help="What ± means in the tables: a 95% interval, the standard deviation or the standard error.",
        ),
    ] = "interval",
    varying: Annotated[
        list[str] | None, typer.Option(help="A recorded setting in which the runs of one method may differ.")
    ] = None,
    onsets: Annotated[
        list[str] | None, typer.Option(help="For runs of snapshots, TASK=PHASE for each task, or best.")
    ] = None,
    ignore_keys: Annotated[
        list[str] | None, typer.Option(help="A key of the runs to leave out, or a pattern of keys.")
    ] = None,
    allow_overlap: Annotated[bool, typer.Option(help="Keep test examples that are also training examples.")] = False,
    check_order: Annotated[bool, typer.Option(help="Refuse an .npz whose rows seem to be shuffled.")] = True,
    resize_heads: Annotated[bool, typer.Option(help="Allow a layer to gain or lose units at its end.")] = False,
    out: Annotated[
        Path | None, folder_option("The folder for the report, and for the tables and figures for a paper.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Compare methods, fine-tunes or recordings.

    The tables give each method's mean over its seeds, and the paired differences between the methods.
    """
    check_choice("--spread", spread, SPREADS)
    keywords = to_keywords({"objective": objective, "varying": varying, "onsets": onsets, "ignore_keys": ignore_keys})
    if len(methods) < 2:
        raise InputError("A comparison needs at least two methods.")
    check_paths_exist(methods)
    check_output_folder(out, "comparison", methods)
    from pentimento.continual.compare import compare

    with progress_bar("Comparing") as progress:
        result = compare(
            methods,
            shared_head=shared_head,
            seed=seed,
            spread=spread,
            allow_overlap=allow_overlap,
            check_order=check_order,
            resize_heads=resize_heads,
            out=out,
            progress=progress,
            **keywords,
        )
    show(result, out, as_json, keep=COMPARISON_FILES)
