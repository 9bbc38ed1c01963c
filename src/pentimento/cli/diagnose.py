"""`pentimento diagnose`."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

from pentimento.cli import checkpoints, recordings, runs
from pentimento.cli.modes import Mode, Modes, is_checkpoint


def _guess_mode(inputs: list[Path], typed: Collection[str]) -> Mode:
    if {"old_data", "questions", "tasks", "all_checkpoints"} & {*typed} or any(map(is_checkpoint, inputs)):
        return checkpoints.DIAGNOSE
    if len(inputs) == 2 and ({"new_data", "fail_above"} & {*typed} or all(map(_may_be_on_the_hub, inputs))):
        return checkpoints.DIAGNOSE
    return recordings.DIAGNOSE if recordings.are_meant(inputs, typed) else runs.DIAGNOSE


def _may_be_on_the_hub(name: Path) -> bool:
    """Tell whether a name reads as owner/model, where no such folder as the owner's is here."""
    return len(name.parts) == 2 and not Path(name.parts[0]).exists()


_MODES = Modes([checkpoints.DIAGNOSE, runs.DIAGNOSE, recordings.DIAGNOSE], _guess_mode)


@_MODES.command
def command(
    call: typer.Context, inputs: Annotated[list[str], typer.Argument(metavar="[MODE] INPUT...")], **options: Any
) -> None:
    """Measure how much a model has forgotten, and why.

    The loss is decomposed into the part that realigning the features recovers (rigid misalignment), the further part
    that a new linear readout recovers (deformation), and the rest (true forgetting). For a chat model, the report also
    shows which skills and responses changed.
    """
    _MODES.run(call, inputs, options)
