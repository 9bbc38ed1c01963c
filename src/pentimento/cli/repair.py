"""`pentimento repair`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from pentimento.cli import checkpoints, recordings, runs
from pentimento.cli.modes import Mode, Modes, is_checkpoint


def _guess(inputs: list[Path], typed: Collection[str]) -> Mode:
    if "new_data" in typed or any(map(is_checkpoint, inputs)):
        return checkpoints.REPAIR
    if recordings.are_meant(inputs, typed):
        return recordings.REPAIR
    return runs.REPAIR if len(inputs) == 1 or all(each.exists() for each in inputs) else checkpoints.REPAIR


_MODES = Modes([checkpoints.REPAIR, runs.REPAIR, recordings.REPAIR], _guess)


@_MODES.command
def command(
    call: typer.Context,
    run: Annotated[Path, typer.Argument(metavar="[MODE] INPUT")],
    after: Annotated[list[Path] | None, typer.Argument(metavar="[INPUT...]")] = None,
    **options: Any,
) -> None:
    """Mend a fine-tuned checkpoint, give a run's old tasks new heads, or recalibrate a decoder."""
    _MODES.run(call, [run, *(after or ())], options)
