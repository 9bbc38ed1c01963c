"""Storing the versions of a model's weights on disk, without copying what the checkpoints already hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.models.shards import Shards, strip_model_prefix

# Tensors are processed this many elements at a time, because the embeddings alone can be half of a small model.
PIECE = 2**22


@dataclass(frozen=True)
class TensorStore:
    """Tensors on disk, addressed by the name of a version of the model and the name of the tensor.

    Attributes:
        cache: Holds every tensor that was written. It takes precedence over the checkpoints.
        folders: The checkpoint folders of the versions "before" and "after".
    """

    cache: DiskCache
    folders: Mapping[str, Path]

    def get(self, version: str, name: str) -> Tensor:
        """Read a tensor onto the CPU, in the dtype in which it is stored."""
        if self.is_cached(version, name):
            return self.cache.get(f"{version}/{name}")["weights"]
        tensor = self._read_from_checkpoint(version, name)
        assert tensor is not None, f"{version} has no {name}."
        return tensor

    def put(self, version: str, name: str, tensor: Tensor) -> None:
        """Write a tensor to the cache."""
        self.cache.put(f"{version}/{name}", {"weights": tensor})

    def keep(self, version: str, name: str, tensor: Tensor) -> None:
        """Write a tensor to the cache, unless it is cached already or the version's checkpoint has the same values.

        A matching name is not enough, because loading may rename or fuse tensors, or merge an adapter into them.
        """
        if not self.is_cached(version, name) and not self._checkpoint_has_values(version, name, tensor):
            self.put(version, name, tensor)

    def is_cached(self, version: str, name: str) -> bool:
        """Return whether a tensor has been written to the cache."""
        return self.cache.has(f"{version}/{name}")

    def _checkpoint_has_values(self, version: str, name: str, tensor: Tensor) -> bool:
        stored = self._read_from_checkpoint(version, name)
        if stored is None or stored.shape != tensor.shape:
            return False
        chunk_pairs = zip(stored.ravel().split(PIECE), tensor.ravel().split(PIECE), strict=True)
        return all(torch.equal(stored_chunk.float(), chunk.float().cpu()) for stored_chunk, chunk in chunk_pairs)

    def _read_from_checkpoint(self, version: str, name: str) -> Tensor | None:
        state_dict = self._state_dicts.get(version, {})
        for key in (name, strip_model_prefix(name)):
            if key in state_dict:
                return state_dict[key]
        return None

    @cached_property
    def _state_dicts(self) -> dict[str, Mapping[str, Tensor]]:
        return {version: Shards(folder) for version, folder in self.folders.items()}
