"""`pentimento repair`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from pentimento.cli import checkpoints, recordings, runs
from pentimento.cli.modes import Mode, Modes, is_checkpoint


def _guess_mode(inputs: list[Path], typed: Collection[str]) -> Mode:
    if "new_data" in typed or any(map(is_checkpoint, inputs)):
        return checkpoints.REPAIR
    if recordings.are_meant(inputs, typed):
        return recordings.REPAIR
    if len(inputs) == 1 or all(path.exists() for path in inputs):
        return runs.REPAIR
    return checkpoints.REPAIR  # Names that are not here may be on the hub.


_MODES = Modes([checkpoints.REPAIR, runs.REPAIR, recordings.REPAIR], _guess_mode)


@_MODES.command
def command(
    call: typer.Context, inputs: Annotated[list[str], typer.Argument(metavar="[MODE] INPUT...")], **options: Any
) -> None:
    """Recover what a model has forgotten.

    For checkpoints, this writes a model that recovers the base model's behaviour and keeps the new task. For a recorded
    run, it writes new heads for the earlier tasks. For neural recordings, it recalibrates the decoder for each day.
    """
    _MODES.run(call, inputs, options)
