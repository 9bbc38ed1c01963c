"""The call that made a result, from which its report writes a command that can be pasted."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pentimento.common.commands import format_command
from pentimento.continual.runs.options import ReadOptions

_REPETITION_NAME = re.compile(r"(seed|rep|repetition)?[-_=]?\d+", re.IGNORECASE)
_DEFAULTS = {**asdict(ReadOptions()), "ignore_keys": [], "varying": [], "seed": 0, "spread": "interval"}


@dataclass(frozen=True)
class Call:
    """A call's input `paths`, which are empty if any input was in memory, and the `options` that were not defaults."""

    paths: list[str]
    options: dict[str, Any]

    @classmethod
    def record(cls, inputs: Iterable[object], read_options: ReadOptions, **options: object) -> "Call":
        """Describe a call to `diagnose`, `realign` or `compare`."""
        sources = list(inputs)
        paths = [os.fspath(source) for source in sources if isinstance(source, str | os.PathLike)]
        values = {name: _to_plain_data(value) for name, value in (vars(read_options) | options).items()}
        given = {name: value for name, value in values.items() if value != _DEFAULTS.get(name)}
        return cls(paths if len(paths) == len(sources) else [], given)

    @classmethod
    def from_result(cls, result: xr.Dataset) -> "Call":
        """Read the call that a result stores. The results of earlier releases have none, so their paths are unknown."""
        return cls(**json.loads(result.attrs["call"])) if "call" in result.attrs else cls([], {})

    def attributes(self) -> dict[str, str]:
        """Convert the call to an attribute of a result."""
        return {"call": json.dumps(asdict(self))}

    def get_read_options(self) -> dict[str, Any]:
        """Return the options that say how to read the run and how to score it, which every command on runs takes."""
        names = [*asdict(ReadOptions()), "objective"]
        return {name: value for name, value in self.options.items() if name in names}

    def name_output_folder(self, suffix: str) -> str:
        """Name a folder for `--out` after the first input, so that different runs get different folders.

        The repetitions of a method share a parent folder, which `compare` takes as one method. For example,
        runs/naive/seed0 gets out/naive-repair/seed0.
        """
        path = Path(self.paths[0].removesuffix(".npz"))
        is_repetition = _REPETITION_NAME.fullmatch(path.name) is not None
        parts = list(path.parts)
        if path.is_absolute() or ".." in parts:  # Of a path outside the working folder, only the end is kept.
            n_kept = 2 if is_repetition else 1
            parts = [part for part in parts[-n_kept:] if part not in ("..", path.anchor)]
        elif len(parts) > 1 and parts[0] in ("runs", "out"):
            parts = parts[1:]
        parts = parts or ["run"]

        method_index = -2 if is_repetition and len(parts) > 1 else -1
        parts[method_index] += f"-{suffix}"
        return "/".join(["out", *parts])

    def format_command(self, command: str, **options: object) -> str:
        """Write a shell command on the same paths. `options` are added to those of the call, or replace them."""
        return format_command(command, self.paths, self.options | options)

    def format_python(self, function: str, argument: str, **options: object) -> str:
        """Write the Python call, where `argument` is the name of the variable that holds the input."""
        keywords = [f"{name}={value!r}" for name, value in (self.options | options).items()]
        return f"pentimento.{function}({', '.join([argument, *keywords])})"


def _to_plain_data(value: object) -> object:
    """Convert an option's value to the types that JSON holds."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): _to_plain_data(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str):
        return [_to_plain_data(item) for item in value]
    return value
