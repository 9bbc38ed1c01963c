"""`pentimento repair`."""

from pathlib import Path
from typing import Annotated

import typer

from pentimento.cli.common import (
    Json,
    ObjectiveName,
    folder_option,
    note,
    print_json,
    print_table,
    progress_bar,
    warn,
    write_outputs,
)


def command(
    run: Annotated[Path, typer.Argument(metavar="INPUT", help="A recorded run or an .npz.")],
    exemplars: Annotated[int, typer.Option(min=0, help="Stored examples per class, label or quintile.")] = 0,
    layer: Annotated[str | None, typer.Option(help="The layer to read out; by default the one the heads read.")] = None,
    objective: ObjectiveName = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    out: Annotated[
        Path | None,
        folder_option("Folder for heads.safetensors, report.html, result.nc and result.csv."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Give the old tasks new readouts, leaving the network alone."""
    from pentimento.api.realign import realign
    from pentimento.core.results import warnings_of
    from pentimento.repair.export import save_heads
    from pentimento.report import repair as report

    with progress_bar("Repairing") as progress:
        result = realign(run, exemplars=exemplars, layer=layer, objective=objective, seed=seed, progress=progress)
    table = report.task_table(result)
    if out is not None:
        save_heads(result, out / "heads.safetensors")
        note(f"Heads: {out / 'heads.safetensors'}")
    write_outputs(out, result, table)
    if as_json:
        content = {"final": report.final(result), "exemplars": exemplars, "tasks": table.to_dict("records")}
        print_json(
            content | report.beyond_budget(result) | {"warnings": warnings_of(result), "unit": result.attrs["unit"]}
        )
        return
    warn(warnings_of(result))
    typer.echo(report.answer(result))
    print_table(report.score_table(result))
