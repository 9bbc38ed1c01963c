"""The data that a user gives: files, or rows in memory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from pentimento.common import InputError, PathLike

Rows: TypeAlias = Sequence[Mapping[str, Any]]
"""A list of rows, or a `datasets.Dataset`."""
Data: TypeAlias = PathLike | Rows
Source: TypeAlias = Path | Rows


def name_sources(given: Data | Sequence[Data] | None, called: str) -> dict[str, Source]:
    """Files by their names, or by their whole paths where two have one name. Rows are `called` so."""
    is_list = isinstance(given, list | tuple) and not _are_rows(given)
    several: Any = [] if given is None else given if is_list else [given]
    sources = [each if _are_rows(each) else _file(each) for each in several]
    paths = [each for each in sources if isinstance(each, Path)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"The same file is given twice as {called}.")
    short = [path.name for path in paths]
    named: dict[str, Source] = {}
    for number, each in enumerate(sources, 1):
        if isinstance(each, Path):
            named[each.name if short.count(each.name) == 1 else str(each)] = each
        else:
            named[called if len(sources) == 1 else f"{called} {number}"] = each
    return named


def _are_rows(given: object) -> bool:
    if isinstance(given, list | tuple):
        return bool(given) and all(isinstance(each, Mapping) for each in given)
    return hasattr(given, "num_rows") and hasattr(given, "features")


def _file(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise InputError(
            "Data is a file's path, a list of rows as dictionaries, or one datasets.Dataset, and not "
            f"{type(given).__name__}. Choose a split of a DatasetDict, and give a stream as list(stream.take(2000))."
        )
    if os.path.isdir(path := Path(given).expanduser()):
        raise InputError(f"{path} is a folder, and data must be a file.")
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path!s:.200}.")
    return path


def folder_of(source: Source) -> Path:
    """Where the paths in its rows start."""
    return source.parent if isinstance(source, Path) else Path()
