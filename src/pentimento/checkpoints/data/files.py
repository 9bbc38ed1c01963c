"""The data files that a user names."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pentimento.core import InputError, PathLike


def data_files(given: PathLike | Sequence[PathLike] | None) -> dict[str, Path]:
    """Files by their names, or by their whole paths where two have one name."""
    several: Sequence[Any] = [] if given is None else given if isinstance(given, list | tuple) else [given]
    if not all(isinstance(each, str | os.PathLike) for each in several):
        raise InputError(f"Data is given as the path of a file, or a list of paths, not as {type(given).__name__}.")
    paths = [Path(each).expanduser() for each in several]
    for path in paths:
        if os.path.isdir(path):
            raise InputError(f"{path} is a folder, and data must be a file.")
        if not os.path.isfile(path):
            raise InputError(f"There is no file {path!s:.200}.")
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("The same file is given twice as old data.")
    short = [path.name for path in paths]
    return {name if short.count(name) == 1 else str(path): path for name, path in zip(short, paths, strict=True)}
