"""What a diagnosis or a repair saves for use, beside its result."""

import json
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from pentimento.common.destination import check_not_inputs, check_out, publish
from pentimento.finetuning.cache import FOLDER
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.save.adapter import AdapterWriter
from pentimento.finetuning.save.base import Outcome, Writer
from pentimento.finetuning.save.heads import HeadsWriter
from pentimento.finetuning.save.index_map import MapWriter
from pentimento.finetuning.save.model import ModelWriter

WRITERS: list[Writer] = [MapWriter(), HeadsWriter(), ModelWriter(), AdapterWriter()]
"""In the order in which they write. Saving the model gives up the one in memory, so what needs that comes first."""


def check_destination(out: Path, kind: str, pair: CheckpointPair, inputs: Sequence[Path]) -> None:
    """Refuse, before any work, a folder in which this job would replace an input or a user's file."""
    check_not_inputs([out / FOLDER], inputs)
    check_out(out, kind, inputs, [writer.name for writer in WRITERS if writer.may_write(kind, pair)])


def write_all(outcome: Outcome, out: Path, kind: str) -> xr.Dataset:
    """Run the writers that apply, and put their files in the place of the last run's.

    Returns the result, whose attribute `written` then lists the files.
    """
    outcome.job.cache.discard("outputs")
    staging = (outcome.job.cache / "outputs").folder
    staging.mkdir(parents=True)
    for writer in WRITERS:
        if writer.applies(outcome):
            writer.write(outcome, staging / writer.name)
    written = {writer.label: writer.name for writer in WRITERS if (staging / writer.name).exists()}
    if written or kind == "checkpoint_repair":  # An earlier repair's model must not pass for this one's.
        publish(staging, out, kind)
    return outcome.result.assign_attrs({"written": json.dumps(written)} if written else {})
