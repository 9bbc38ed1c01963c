"""Checks on the arguments that say which models are loaded, and how. They can run before PyTorch is imported."""

import re
from collections.abc import Mapping
from pathlib import Path

from pentimento.common import InputError, PathLike

LOADING_ARGUMENTS = ("device", "max_memory", "quantise", "adapter_base", "same_classes")
"""The arguments of the public calls that `CheckpointPair.find` takes."""

BITSANDBYTES_OPTIONS: dict[str, dict[str, object]] = {
    "nf4": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "fp4": {"load_in_4bit": True},
    "int8": {"load_in_8bit": True},
}
"""The arguments of `BitsAndBytesConfig` for each value of the user's `quantise` option."""

_MEMORY_LIMIT = re.compile(r"(?:(?P<cpu>CPU)=|(?:CUDA:)?(?P<gpu>\d+)=)?(?P<size>\d+|\d*\.?\d+(?:E\+?\d+)?[KMG]I?B)")


def split_max_memory(max_memory: object) -> list[tuple[int | str | None, str]]:
    """Split the user's `max_memory` option into pairs of a device and a size.

    A device is "cpu", the index of a GPU, or None where only a size was given. A size is in upper case, because
    Accelerate would read a lower-case "b" as bits.
    """
    if max_memory is None:
        return []
    if isinstance(max_memory, Mapping):
        entries = [f"{device}={size}" for device, size in max_memory.items()]
    else:
        entries = str(max_memory).split(",")
    limits: list[tuple[int | str | None, str]] = []
    for entry in entries:
        match = _MEMORY_LIMIT.fullmatch(entry.replace(" ", "").upper())
        if match is None:
            raise InputError(f"--max-memory is {max_memory!r}. Give a size, such as 20GB, or 0=20GB,cpu=60GB.")
        if match["gpu"]:
            limits.append((int(match["gpu"]), match["size"]))
        else:
            limits.append(("cpu" if match["cpu"] else None, match["size"]))
    return limits


def validate_quantise(quantise: object) -> str | None:
    """Validate the user's `quantise` option."""
    if quantise is None:
        return None
    if quantise not in BITSANDBYTES_OPTIONS:
        raise InputError(f"--quantise (quantise=) must be nf4, fp4 or int8, not {quantise!r}.")
    return str(quantise)


def check_model_location(name_or_path: PathLike) -> None:
    """Refuse a model's location if it is not a folder, and cannot be a name on the Hub either."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return
    if path.exists():
        raise InputError(
            f"{name_or_path} is a file. Give the folder that holds the model's config.json and its weights."
        )
    repo_id = path.as_posix().partition("@")[0]
    is_local_path = path.is_absolute() or repo_id.count("/") > 1 or str(name_or_path).startswith(".")
    if is_local_path:
        raise InputError(f"There is no folder {name_or_path}.")
