"""The file of samples in a trainer's folder: written once, and then left to its user."""

import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from pentimento.checkpoints.answers.respondent import exchanges
from pentimento.checkpoints.data.corpus import Batch
from pentimento.checkpoints.models.folders import read_json
from pentimento.checkpoints.models.generation import some_tokens
from pentimento.checkpoints.models.predictor import Predictor
from pentimento.checkpoints.notices import Code
from pentimento.checkpoints.protection.samples import Row, as_lines
from pentimento.core import InputError, notice, warn, write_whole

FILE, _MARK = "replay.jsonl", ".pentimento-replay.json"
FORMAT_VERSION = 1
"""Of the mark, which says what the file was written for; and of what is added to a trainer's state."""


def samples_in(folder: Path, model: list[float], run: str, write: Callable[[], Sequence[Row]]) -> Path:
    """One that was written for another `model` or `run` is replaced, unless it has been edited."""
    file, mark = folder / FILE, folder / _MARK
    if file.exists():
        earlier = read_json(mark) if mark.exists() else None
        if earlier and earlier["format_version"] > FORMAT_VERSION:
            raise InputError(f"{file} was written by a later version of Pentimento.")
        if earlier is None or (earlier["run"] == run and is_same_model(earlier["model"], model)):
            return file
        if earlier["written"] != zlib.crc32(file.read_bytes()):
            warn(notice(Code.SAMPLES_OF_ANOTHER_RUN, file=str(file)))
            return file
        file.unlink()
    lines = as_lines(write())
    note = {"format_version": FORMAT_VERSION, "model": model, "run": run, "written": zlib.crc32(lines)}
    write_whole(mark, json.dumps(note).encode())
    write_whole(file, lines)
    return file


@torch.no_grad()
def signature(predictor: Predictor, probe: Batch | None = None) -> list[float]:
    """A few of its final states' units; by default on tokens from all over its vocabulary."""
    if probe is None:
        tokens = some_tokens(predictor.model)
        probe = exchanges("", [tokens[:8]], [tokens[8:]]).probe()
    return predictor.states(probe)[:4, :8].float().ravel().tolist()


def is_same_model(one: list[float], other: list[float]) -> bool:
    """By their signatures, which another device may round otherwise."""
    ours, theirs = torch.tensor(one), torch.tensor(other)
    return len(one) == len(other) and bool((ours - theirs).norm() <= 0.03 * theirs.norm())
