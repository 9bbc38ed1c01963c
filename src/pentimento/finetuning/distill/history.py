"""The prompts of earlier protected fine-tunes, which the next one replays.

A model that has learned to answer a task's prompts has not learned to write them, and it may no longer write the
prompts that it once did. So each protected run records some of both kinds beside its samples, with all that it
inherited. Only prompts are recorded. Their teacher is always the model as the next run finds it.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pentimento.common import InputError, write_bytes_atomically
from pentimento.common.errors import check_version
from pentimento.finetuning.chat.prompts import EARLIER
from pentimento.finetuning.chat.task import Prompt
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.data.images import find_images
from pentimento.finetuning.distill.replay_file import FOLDER, is_same_model
from pentimento.finetuning.models.checkpoint import read_json

FILE_NAME = "history.json"
_VERSION = 1
# The most prompts of its task, and the most of its own samples, that a run records.
_PROMPTS_PER_KIND = 192
# Light fine-tuning hardly moves a model's fingerprint, so here only the very same model may match.
_FINGERPRINT_TOLERANCE = 1e-4


class RecordedRun(NamedTuple):
    """One protected fine-tune.

    Attributes:
        model: The fingerprint of the model that it began from.
        data: A key of its training rows.
    """

    model: list[float]
    data: str
    prompts: list[Prompt]

    @classmethod
    def create(cls, model: list[float], data: str, *kinds: Iterable[Prompt]) -> "RecordedRun":
        """Record some of each kind of prompt. Those with images are left out."""
        prompts = []
        for kind in kinds:
            by_text = {prompt.text: prompt for prompt in kind if not find_images(prompt.chat.messages)}
            prompts += list(by_text.values())[:_PROMPTS_PER_KIND]
        return cls(model, data, prompts)


def read_earlier_runs(output_dirs: Iterable[Path], model: list[float], data: str) -> list[RecordedRun]:
    """Read the runs that are recorded in some trainers' folders.

    One that began from this `model`, or trained on this `data`, is another try at the present run and is left out.
    """
    runs: dict[str, RecordedRun] = {}
    for output_dir in output_dirs:
        file = output_dir / FOLDER / FILE_NAME
        if file.is_file():
            runs |= {run.data: run for run in _read(file)}
    runs.pop(data, None)
    return [run for run in runs.values() if not is_same_model(run.model, model, _FINGERPRINT_TOLERANCE)]


def list_prompts(runs: Sequence[RecordedRun], seed: int) -> list[Prompt]:
    """Return the prompts of some runs, in a random order."""
    prompts = [prompt for run in runs for prompt in run.prompts]
    return [prompts[index] for index in np.random.default_rng(seed).permutation(len(prompts))]


def write_runs(output_dir: Path, runs: Sequence[RecordedRun]) -> None:
    """Record runs in a trainer's folder."""
    entries = []
    for run in runs:
        chats = [{"messages": prompt.chat.messages, "arguments": prompt.chat.template_kwargs} for prompt in run.prompts]
        entries.append({"model": run.model, "data": run.data, "prompts": chats})
    content = json.dumps({"format_version": _VERSION, "runs": entries})
    write_bytes_atomically(output_dir / FOLDER / FILE_NAME, content.encode())


def _read(file: Path) -> list[RecordedRun]:
    stored = read_json(file)
    try:
        check_version(file, stored["format_version"], _VERSION)
        runs = []
        for entry in stored["runs"]:
            chats = [Conversation(chat["messages"], None, chat["arguments"]) for chat in entry["prompts"]]
            prompts = [Prompt(chat.messages[-1]["content"], EARLIER, chat) for chat in chats]
            runs.append(RecordedRun(entry["model"], entry["data"], prompts))
    except (KeyError, IndexError, TypeError) as error:
        raise InputError(f"{file} is not as protect wrote it: {error!r}. Restore it, or move it away.") from error
    return runs
