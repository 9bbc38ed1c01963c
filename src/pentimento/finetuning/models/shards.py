"""Reading the safetensors files of a checkpoint, a tensor at a time."""

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pentimento.common import InputError, atomic
from pentimento.common.errors import is_out_of_memory


def opened(path: Path) -> Any:
    """Open a safetensors file."""
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{path} is not a readable safetensors file: {error}") from error


class Shards(Mapping[str, Tensor]):
    """The tensors of a folder's `model.safetensors` or its shards. Each is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.files = {
            key: file for file in sorted(folder.glob("model*.safetensors")) for key in list(opened(file).keys())
        }

    def __getitem__(self, key: str) -> Tensor:
        with opened(self.files[key]) as file:
            return file.get_tensor(key)

    def __contains__(self, key: object) -> bool:
        return key in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def have_same_weights(one: Path, other: Path) -> bool:
    """Tell whether two folders hold one model, which may have been saved again in another precision."""
    return one.samefile(other) or agree_where_shared(Shards(one), Shards(other))


def agree_where_shared(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> bool:
    """Tell whether two models have tensors in common, all of which are equal but for rounding to half precision.

    A name may lack its first part, as in a model without a head. Tensors of other shapes, such as a new head's, are
    passed over.
    """
    their_keys = {key.partition(".")[2]: key for key in theirs} | {key: key for key in theirs}
    compared = False
    for key in ours:
        their_key = their_keys.get(key) or their_keys.get(key.partition(".")[2])
        if their_key is None:
            continue
        one, other = ours[key].cpu(), theirs[their_key].cpu()
        if one.shape != other.shape or one.is_floating_point() != other.is_floating_point():
            continue
        if not any(torch.equal(one.to(half), other.to(half)) for half in (torch.bfloat16, torch.float16)):
            return False
        compared = True
    return compared


def first_diverged(folder: Path) -> str | None:
    """Name the first tensor of a model or an adapter that holds NaN or infinity. Stored attention masks may."""
    files = sorted(folder.glob("*model*.safetensors"))
    return next(filter(None, (_first_diverged(file.resolve(), file.stat().st_mtime_ns) for file in files)), None)


@cache
def _first_diverged(file: Path, _modified: int) -> str | None:
    """A base model is paired with every checkpoint of a run, and is read only once."""
    for key in list(opened(file).keys()):
        tensor = opened(file).get_tensor(key)  # Opened anew, so that no more than one tensor stays mapped.
        is_weight = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() and "mask" not in key
        if is_weight and not torch.stack(tensor.aminmax()).isfinite().all():
            return str(key)
    return None


def restore_unchanged(saved: Path, source: Path, loaded_as: torch.dtype) -> None:
    """Give the model in `saved` the very bits that `source` has, for each tensor that only loading has changed.

    A model that was `loaded_as` bfloat16 has had its few float32 tensors rounded.
    """
    originals, written = Shards(source), Shards(saved)
    restored = {}
    for key in written.keys() & originals.keys():
        original = originals[key]
        is_rounded = original.is_floating_point() and torch.promote_types(original.dtype, loaded_as) != loaded_as
        if is_rounded and torch.equal(original.to(loaded_as), written[key].to(loaded_as)):
            restored[key] = original
    for shard in {written.files[key] for key in restored}:
        with opened(shard) as file:
            tensors = {key: restored.get(key, file.get_tensor(key)) for key in list(file.keys())}
            metadata = file.metadata()
        with atomic(shard) as temporary:
            save_file(tensors, temporary, metadata)
