"""Reading and comparing the safetensors files of checkpoints, one tensor at a time."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pentimento.common import InputError, atomic_write
from pentimento.common.errors import is_out_of_memory


def open_safetensors(path: Path) -> Any:
    """Open a safetensors file, and raise an `InputError` if it is missing or damaged."""
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{path} is not a readable safetensors file: {error}") from error


class LazyStateDict(Mapping[str, Tensor]):
    """A lazy state dict, which reads a tensor from a folder's `model.safetensors` or its shards on each access.

    Attributes:
        files: The file that holds each tensor.
    """

    def __init__(self, folder: Path) -> None:
        self.files: dict[str, Path] = {}
        for path in sorted(folder.glob("model*.safetensors")):
            for key in _list_keys(path):
                self.files[key] = path

    def __getitem__(self, key: str) -> Tensor:
        return _read_tensor(self.files[key], key)

    def __contains__(self, key: object) -> bool:
        return key in self.files  # The inherited method would read the tensor.

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def strip_model_prefix(key: str) -> str:
    """Remove the first part of a tensor's name, such as "model." or "bert.", which a model without a head lacks."""
    return key.partition(".")[2]


def have_same_weights(first_folder: Path, second_folder: Path) -> bool:
    """Return whether two folders hold the same model, which may have been saved again in another precision."""
    return first_folder.samefile(second_folder) or have_equal_shared_tensors(
        LazyStateDict(first_folder), LazyStateDict(second_folder)
    )


def have_equal_shared_tensors(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    """Return whether two state dicts have tensors in common, all of which are equal once rounded to half precision.

    Names are matched with or without the model's prefix. Tensors of different shapes, such as those of a new head,
    are skipped.
    """
    second_keys = {strip_model_prefix(key): key for key in second}
    second_keys.update({key: key for key in second})  # An exact match takes precedence.

    n_compared = 0
    for key in first:
        second_key = second_keys.get(key) or second_keys.get(strip_model_prefix(key))
        if second_key is None:
            continue
        first_tensor = first[key].cpu()
        second_tensor = second[second_key].cpu()
        if first_tensor.shape != second_tensor.shape:
            continue
        if first_tensor.is_floating_point() != second_tensor.is_floating_point():
            continue
        if not _are_equal_in_half_precision(first_tensor, second_tensor):
            return False
        n_compared += 1
    return n_compared > 0


def _are_equal_in_half_precision(first: Tensor, second: Tensor) -> bool:
    return any(torch.equal(first.to(dtype), second.to(dtype)) for dtype in (torch.bfloat16, torch.float16))


def find_diverged_weight(folder: Path) -> str | None:
    """Find the name of the first weight of a model or an adapter that holds NaN or infinity, if any does."""
    for path in sorted(folder.glob("*model*.safetensors")):
        key = _find_non_finite_weight(path.resolve(), path.stat().st_mtime_ns)
        if key:
            return key
    return None


@cache
def _find_non_finite_weight(path: Path, _modification_time: int) -> str | None:
    """Scan one file. The result is cached, because a base model is paired with every checkpoint of a run."""
    for key in _list_keys(path):
        if "mask" in key:
            continue  # A stored attention mask may rightly hold infinity.
        tensor = _read_tensor(path, key)
        # `aminmax` supports neither 8-bit floats nor empty tensors.
        if not tensor.is_floating_point() or tensor.element_size() == 1 or tensor.numel() == 0:
            continue
        extremes = torch.stack(tensor.aminmax())  # NaN propagates to both, and no copy of the tensor is made.
        if not extremes.isfinite().all():
            return key
    return None


def restore_unchanged_tensors(saved_folder: Path, source_folder: Path, loaded_dtype: torch.dtype) -> None:
    """Undo the rounding that loading caused, for each tensor of a saved model that is otherwise unchanged.

    For example, loading a model in bfloat16 rounds its few float32 tensors.

    Args:
        saved_folder: The saved model, whose files are rewritten where necessary.
        source_folder: The checkpoint from which it was loaded, and from which the exact values are copied.
        loaded_dtype: The dtype in which it was loaded.
    """
    source_tensors = LazyStateDict(source_folder)
    saved_tensors = LazyStateDict(saved_folder)
    restored_tensors = {}
    for key in saved_tensors.keys() & source_tensors.keys():
        original = source_tensors[key]
        was_rounded = original.is_floating_point() and torch.promote_types(original.dtype, loaded_dtype) != loaded_dtype
        if was_rounded and torch.equal(original.to(loaded_dtype), saved_tensors[key].to(loaded_dtype)):
            restored_tensors[key] = original

    affected_shards = {saved_tensors.files[key] for key in restored_tensors}
    for shard in affected_shards:
        with open_safetensors(shard) as file:
            tensors = {key: restored_tensors.get(key, file.get_tensor(key)) for key in list(file.keys())}
            metadata = file.metadata()
        with atomic_write(shard) as temporary_path:
            save_file(tensors, temporary_path, metadata)


def _list_keys(path: Path) -> list[str]:
    with open_safetensors(path) as file:
        return list(file.keys())


def _read_tensor(path: Path, key: str) -> Tensor:
    """Read one tensor. The file is opened for it alone, so that its pages are unmapped when the tensor is freed."""
    with open_safetensors(path) as file:
        return file.get_tensor(key)
