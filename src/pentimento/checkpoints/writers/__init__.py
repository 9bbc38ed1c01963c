"""What a diagnosis or a repair saves for use, beside its result."""

import json
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from pentimento.checkpoints.work import FOLDER
from pentimento.checkpoints.writers.adapter import AdapterWriter
from pentimento.checkpoints.writers.base import Outcome, Writer
from pentimento.checkpoints.writers.heads import HeadsWriter
from pentimento.checkpoints.writers.index_map import MapWriter
from pentimento.checkpoints.writers.model import ModelWriter
from pentimento.core import InputError

WRITERS: list[Writer] = [MapWriter(), HeadsWriter(), ModelWriter(), AdapterWriter()]
"""In the order in which they write. Saving the model gives up the one in memory, so what needs that comes first."""


def check_destination(out: Path, inputs: Sequence[Path], *, adapter_alone: bool = False) -> None:
    """Refuse, before any work, to write over an input or over what a writer must not replace."""
    writers = [each for each in WRITERS if adapter_alone or not each.gives_way]
    for name in (*(each.name for each in writers), FOLDER):
        if any(each.resolve().is_relative_to((out / name).resolve()) for each in inputs):
            raise InputError(f"{out / name} is or holds an input, and would be overwritten. Choose another folder.")
    for writer in writers:
        writer.check(out / writer.name)


def write_all(outcome: Outcome, out: Path) -> xr.Dataset:
    """Run the writers that apply. Gives the result, whose attribute `written` then lists their files."""
    chosen = [writer for writer in WRITERS if writer.applies(outcome)]
    for writer in chosen:
        writer.write(outcome, out / writer.name)
    written = {writer.label: writer.name for writer in chosen if writer.name not in outcome.unwritten}
    return outcome.result.assign_attrs({"written": json.dumps(written)} if written else {})
