"""What a diagnosis or a repair saves for use, beside its result."""

import json
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from pentimento.checkpoints.work import FOLDER
from pentimento.checkpoints.writers.base import Outcome, Writer
from pentimento.checkpoints.writers.heads import HeadsWriter
from pentimento.checkpoints.writers.index_map import MapWriter
from pentimento.checkpoints.writers.model import ModelWriter
from pentimento.core import InputError

WRITERS: list[Writer] = [MapWriter(), HeadsWriter(), ModelWriter()]
"""In the order in which they write. The model comes last, since saving it changes its precision."""


def check_destination(out: Path, inputs: Sequence[Path]) -> None:
    """Refuse, before any work, to write over an input or over what a writer must not replace."""
    for name in (*(each.name for each in WRITERS), FOLDER):
        if any(each.resolve().is_relative_to((out / name).resolve()) for each in inputs):
            raise InputError(f"{out / name} is or holds an input, and would be overwritten. Choose another folder.")
    for writer in WRITERS:
        writer.check(out / writer.name)


def write_all(outcome: Outcome, out: Path) -> xr.Dataset:
    """Run the writers that apply. Gives the result, whose attribute `written` then lists their files."""
    chosen = [writer for writer in WRITERS if writer.applies(outcome)]
    for writer in chosen:
        writer.write(outcome, out / writer.name)
    written = {writer.label: writer.name for writer in chosen}
    return outcome.result.assign_attrs({"written": json.dumps(written)} if written else {})
