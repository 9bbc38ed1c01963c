"""Where each version's tensors are: in its checkpoint's own files if they are there as loaded, or else in the work."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.models.shards import Shards

PIECE = 2**22
"""Numbers that are worked on at a time, since the embeddings can be half of a small model."""


@dataclass(frozen=True)
class TensorStore:
    """`folders` has the checkpoints of the versions "before" and "after"."""

    cache: DiskCache
    folders: Mapping[str, Path]

    def get(self, version: str, name: str) -> Tensor:
        """On the CPU, in the type in which it is stored."""
        if self.cache.has(f"{version}/{name}"):
            return self.cache.get(f"{version}/{name}")["weights"]
        tensor = self._from_checkpoint(version, name)
        assert tensor is not None, f"{version} has no {name}."
        return tensor

    def put(self, version: str, name: str, tensor: Tensor) -> None:
        self.cache.put(f"{version}/{name}", {"weights": tensor})

    def keep(self, version: str, name: str, tensor: Tensor) -> None:
        """See to it that `get` gives this tensor, with no copy if it does so already.

        Loading may rename or fuse tensors, or merge an adapter into them, so a file's counts only if it is equal.
        """
        if not self.cache.has(f"{version}/{name}") and not _equal(self._from_checkpoint(version, name), tensor):
            self.put(version, name, tensor)

    def _from_checkpoint(self, version: str, name: str) -> Tensor | None:
        shards = self._shards.get(version, {})
        keys = (name, name.partition(".")[2])  # A base model's file lacks the prefix.
        return next((shards[key] for key in keys if key in shards), None)

    @cached_property
    def _shards(self) -> dict[str, Mapping[str, Tensor]]:
        return {version: Shards(folder) for version, folder in self.folders.items()}


def _equal(stored: Tensor | None, loaded: Tensor) -> bool:
    if stored is None or stored.shape != loaded.shape:
        return False
    pieces = zip(stored.ravel().split(PIECE), loaded.ravel().split(PIECE), strict=True)
    return all(torch.equal(one.float(), other.float().cpu()) for one, other in pieces)
