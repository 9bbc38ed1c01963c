"""`pentimento diagnose`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from pentimento.cli import checkpoints, recordings, runs
from pentimento.cli.modes import Mode, Modes, is_checkpoint


def _guess(inputs: list[Path], typed: Collection[str]) -> Mode:
    if "old_data" in typed or any(map(is_checkpoint, inputs)):
        return checkpoints.DIAGNOSE
    if "new_data" in typed and len(inputs) == 2:  # Names on the hub, with --old-data forgotten.
        return checkpoints.DIAGNOSE
    return recordings.DIAGNOSE if recordings.are_meant(inputs, typed) else runs.DIAGNOSE


_MODES = Modes([checkpoints.DIAGNOSE, runs.DIAGNOSE, recordings.DIAGNOSE], _guess)


@_MODES.command
def command(
    call: typer.Context, inputs: Annotated[list[Path], typer.Argument(metavar="[MODE] INPUT...")], **options: Any
) -> None:
    """Split what was lost into rigid misalignment, deformation and true forgetting."""
    _MODES.run(call, inputs, options)
