"""The file of samples in a trainer's folder. Its user may edit it, and an edited file is never replaced.

A small JSON file beside it, the mark, says which model and training run it was written for.
"""

import filecmp
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from pentimento.common import check_writable, write_bytes_atomically
from pentimento.common.errors import check_version
from pentimento.common.output_folder import OccupiedError
from pentimento.finetuning.chat.lm import make_response_corpus
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.checkpoint import read_json
from pentimento.finetuning.models.generation import probe_token_ids
from pentimento.finetuning.models.predictor import Predictor

# Samples hold the training data's system prompts and images. A trainer uploads no folder whose name begins so.
FOLDER = "_pentimento"
FILE_NAME = "replay.jsonl"
_MARK_NAME = ".pentimento-replay.json"
_MARK_VERSION = 1
# Another device may round a model's fingerprint differently, by up to this share.
_FINGERPRINT_TOLERANCE = 0.03


def find_or_write_samples(
    output_dir: Path, fingerprint: list[float], run_key: str, sample: Callable[[], Sequence[Mapping[str, Any]]]
) -> Path:
    """Return a trainer's file of samples. One for another model or run is replaced, unless the user has edited it.

    Args:
        fingerprint: The base model's, from `fingerprint_model`.
        run_key: Changes with whatever else the samples depend on.
        sample: Makes new samples.
    """
    folder = output_dir / FOLDER
    file = folder / FILE_NAME
    mark_file = folder / _MARK_NAME
    check_writable(folder)
    write_bytes_atomically(folder / ".gitignore", b"*\n")
    _move_out_of_uploads(output_dir, folder)

    if file.exists():
        if not mark_file.exists():  # The user put it there.
            return file
        mark = read_json(mark_file)
        check_version(mark_file, mark["format_version"], _MARK_VERSION)
        if mark["run"] == run_key and is_same_model(mark["model"], fingerprint):
            return file
        if mark["written"] != zlib.crc32(file.read_bytes()):
            raise OccupiedError(
                f"{file} was written for another model, seed, training data or length of training, and has been "
                "edited since. Move it "
                f"away to have samples written for this run, or delete {mark_file} to use it as it is."
            )
        file.unlink()

    content = to_json_lines(sample())
    mark = {"format_version": _MARK_VERSION, "model": fingerprint, "run": run_key, "written": zlib.crc32(content)}
    write_bytes_atomically(mark_file, json.dumps(mark).encode())
    write_bytes_atomically(file, content)
    return file


def to_json_lines(rows: Sequence[Mapping[str, Any]]) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def _move_out_of_uploads(output_dir: Path, private_folder: Path) -> None:
    """Move samples that lie in the trainer's own folder, from which `push_to_hub` would upload them."""
    exposed = output_dir / FILE_NAME
    private = private_folder / FILE_NAME
    if not exposed.exists():
        return
    if private.exists() and not filecmp.cmp(exposed, private, shallow=False):
        raise OccupiedError(f"There are samples in both {exposed} and {private}. Move one of them away.")
    (private_folder / _MARK_NAME).unlink(missing_ok=True)
    if (output_dir / _MARK_NAME).exists():
        (output_dir / _MARK_NAME).replace(private_folder / _MARK_NAME)
    exposed.replace(private)


@torch.no_grad()
def fingerprint_model(predictor: Predictor, probe: Batch | None = None) -> list[float]:
    """Return a few of a model's final hidden features on `probe`; by default on tokens from all over its vocabulary."""
    if probe is None:
        token_ids = probe_token_ids(predictor.model)
        probe = make_response_corpus("", [token_ids[:8]], [token_ids[8:]]).make_trial_batch()
    return predictor.hidden_states(probe)[:4, :8].float().ravel().tolist()


def is_same_model(
    stored_fingerprint: list[float], fingerprint: list[float], tolerance: float = _FINGERPRINT_TOLERANCE
) -> bool:
    if len(stored_fingerprint) != len(fingerprint):
        return False
    stored = torch.tensor(stored_fingerprint)
    current = torch.tensor(fingerprint)
    return bool((stored - current).norm() <= tolerance * current.norm())
