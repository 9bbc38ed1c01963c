"""The file of samples in a trainer's folder: written once, and then left to its user."""

import filecmp
import json
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from pentimento.common import check_writable, write_whole
from pentimento.common.destination import OccupiedError
from pentimento.common.errors import check_version
from pentimento.finetuning.chat.respondent import exchanges
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.folders import read_json
from pentimento.finetuning.models.generation import probe_token_ids
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.protection.samples import Row, as_lines

FOLDER = "_pentimento"
"""Samples hold the training data's system prompts and images. A trainer uploads no folder whose name begins so."""
FILE, _MARK = "replay.jsonl", ".pentimento-replay.json"
FORMAT_VERSION = 1
"""Of the mark, which says what the file was written for; and of what is added to a trainer's state."""


def samples_in(output_dir: Path, model: list[float], run: str, write: Callable[[], Sequence[Row]]) -> Path:
    """Find or write a trainer's samples. Those for another `model` or `run` are replaced, unless they were edited."""
    folder = output_dir / FOLDER
    file, mark = folder / FILE, folder / _MARK
    check_writable(folder)
    write_whole(folder / ".gitignore", b"*\n")
    _move_out_of_uploads(output_dir, folder)
    if file.exists():
        if not mark.exists():  # The user put it there.
            return file
        earlier = read_json(mark)
        check_version(mark, earlier["format_version"], FORMAT_VERSION)
        if earlier["run"] == run and is_same_model(earlier["model"], model):
            return file
        if earlier["written"] != zlib.crc32(file.read_bytes()):
            raise OccupiedError(
                f"{file} was written for another model, seed or training data, and has been edited since. Move it "
                f"away to have samples written for this run, or delete {mark} to use it as it is."
            )
        file.unlink()
    lines = as_lines(write())
    note = {"format_version": FORMAT_VERSION, "model": model, "run": run, "written": zlib.crc32(lines)}
    write_whole(mark, json.dumps(note).encode())
    write_whole(file, lines)
    return file


def _move_out_of_uploads(output_dir: Path, private: Path) -> None:
    """Move samples that lie in the trainer's own folder, from which `push_to_hub` would upload them."""
    exposed = output_dir / FILE
    if not exposed.exists():
        return
    if (private / FILE).exists() and not filecmp.cmp(exposed, private / FILE, shallow=False):
        raise OccupiedError(f"There are samples in both {exposed} and {private / FILE}. Move one of them away.")
    (private / _MARK).unlink(missing_ok=True)
    if (output_dir / _MARK).exists():
        (output_dir / _MARK).replace(private / _MARK)
    exposed.replace(private / FILE)


@torch.no_grad()
def signature(predictor: Predictor, probe: Batch | None = None) -> list[float]:
    """A few of its final states' units; by default on tokens from all over its vocabulary."""
    if probe is None:
        tokens = probe_token_ids(predictor.model)
        probe = exchanges("", [tokens[:8]], [tokens[8:]]).probe_batch()
    return predictor.hidden_states(probe)[:4, :8].float().ravel().tolist()


def is_same_model(one: list[float], other: list[float]) -> bool:
    """By their signatures, which another device may round otherwise."""
    ours, theirs = torch.tensor(one), torch.tensor(other)
    return len(one) == len(other) and bool((ours - theirs).norm() <= 0.03 * theirs.norm())
