"""The trainer's checkpoint: tensors and a little JSON in one safetensors file, replaced atomically."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from pentimento.common import InputError, write_bytes_atomically
from pentimento.common.errors import check_version

FORMAT_VERSION = 1
Groups = dict[str, dict[str, torch.Tensor]]


def save_checkpoint(path: Path, groups: Mapping[str, Mapping[str, torch.Tensor]], notes: dict[str, Any]) -> None:
    """Write named groups of named tensors."""
    tensors = {}
    for group, members in groups.items():
        for name, tensor in members.items():
            tensors[f"{group}/{name}"] = tensor.detach().cpu().contiguous()
    write_bytes_atomically(path, save(tensors, {"format_version": str(FORMAT_VERSION), "notes": json.dumps(notes)}))


def load_checkpoint(path: Path, device: str) -> tuple[Groups, dict[str, Any]]:
    """Read what `save_checkpoint` wrote. Empty groups are absent."""
    groups: Groups = {}
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata()
            check_version(path, int(metadata["format_version"]), FORMAT_VERSION)
            for key in file.keys():  # noqa: SIM118 (not a dictionary)
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key).to(device, copy=True)
        return groups, json.loads(metadata["notes"])
    except (SafetensorError, KeyError, TypeError) as error:
        raise InputError(f"{path} is truncated or not a Pentimento checkpoint: {error}") from error
