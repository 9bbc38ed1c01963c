"""Save what a diagnosis or a repair gives the user beside its result: a model, an adapter, heads or a map."""

import json
from collections.abc import Sequence
from pathlib import Path

import xarray as xr

from pentimento.common.output_folder import check_not_inputs, check_output_folder, publish
from pentimento.finetuning.cache import CACHE_FOLDER_NAME
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.save.adapter import AdapterWriter
from pentimento.finetuning.save.model import ModelWriter
from pentimento.finetuning.save.writers import HeadsWriter, MapWriter, Outcome, Writer

WRITERS: list[Writer] = [MapWriter(), HeadsWriter(), ModelWriter(), AdapterWriter()]
"""The writers, in the order in which they run. Saving the model frees it, so any writer that needs it comes first."""


def check_destination(out: Path, kind: str, pair: CheckpointPair, inputs: Sequence[Path]) -> None:
    """Refuse, before any work is done, an output folder in which this job would replace an input or a user's file."""
    check_not_inputs([out / CACHE_FOLDER_NAME], inputs)
    output_names = [writer.name for writer in WRITERS if writer.may_write(kind, pair)]
    check_output_folder(out, kind, inputs, output_names)


def write_outputs(outcome: Outcome, out: Path, kind: str) -> xr.Dataset:
    """Run the writers that apply in a staging folder, and then replace the previous run's files with theirs.

    Args:
        outcome: What there is to save.
        out: The output folder.
        kind: The kind of the result, "checkpoint_diagnosis" or "checkpoint_repair".

    Returns:
        The result. If any files were written, its attribute `written` lists them.
    """
    cache = outcome.job.cache
    cache.discard("outputs")
    staging = (cache / "outputs").folder
    staging.mkdir(parents=True)
    for writer in WRITERS:
        if writer.applies(outcome):
            writer.write(outcome, staging / writer.name)

    written = {writer.label: writer.name for writer in WRITERS if (staging / writer.name).exists()}
    # A repair publishes even an empty folder, so that an earlier repair's model cannot pass for this one's.
    if written or kind == "checkpoint_repair":
        publish(staging, out, kind)
    attrs = {"written": json.dumps(written)} if written else {}
    return outcome.result.assign_attrs(attrs)
