"""The sources of data that a user can give: files, or rows in memory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from pentimento.common import InputError, PathLike

Row: TypeAlias = Mapping[str, Any]
"""One row of data, as a mapping from column names to cells."""

Rows: TypeAlias = Sequence[Row]
"""A list of rows, or a `datasets.Dataset`."""

Data: TypeAlias = PathLike | Rows
"""One data set, as a user gives it."""

Source: TypeAlias = Path | Rows
"""One data set, after its path has been checked."""


def name_sources(data: Data | Sequence[Data] | None, default_name: str) -> dict[str, Source]:
    """Check the data sets that a user gave, and give each a name for results and messages.

    Args:
        data: One data set, a list of data sets, or None.
        default_name: The name of rows in memory, such as "old data". It is numbered if there are several data sets.

    Returns:
        The sources by name. A file goes by its name, or by its whole path if another file has the same name.
    """
    sources = [_to_source(dataset) for dataset in _list_datasets(data)]
    paths = [source for source in sources if isinstance(source, Path)]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError(f"The same file is given twice as {default_name}.")

    file_names = [path.name for path in paths]
    named_sources: dict[str, Source] = {}
    for number, source in enumerate(sources, start=1):
        if isinstance(source, Path):
            name = source.name if file_names.count(source.name) == 1 else str(source)
        else:
            name = default_name if len(sources) == 1 else f"{default_name} {number}"
        named_sources[name] = source
    return named_sources


def get_base_folder(source: Source) -> Path:
    """Return the folder to which the paths in a source's rows, such as those of images, are relative."""
    return source.parent if isinstance(source, Path) else Path()


def _list_datasets(data: object) -> list[Any]:
    """Return `data` as a list of data sets. A list of rows is one data set."""
    if data is None:
        return []
    if isinstance(data, list | tuple) and not _is_in_memory(data):
        return list(data)
    return [data]


def _is_in_memory(dataset: object) -> bool:
    """Return whether `dataset` is a list of rows or a `datasets.Dataset`."""
    if isinstance(dataset, list | tuple):
        return len(dataset) > 0 and all(isinstance(row, Mapping) for row in dataset)
    # A `DatasetDict` has no `features`, and an `IterableDataset` has no `num_rows`.
    return hasattr(dataset, "num_rows") and hasattr(dataset, "features")


def _to_source(dataset: Any) -> Source:
    """Return rows in memory unchanged, and a path as the `Path` of a file that exists."""
    if _is_in_memory(dataset):
        return dataset
    if not isinstance(dataset, str | os.PathLike):
        raise InputError(
            "Data must be a file's path, a list of rows as dictionaries, or one datasets.Dataset, not "
            f"{type(dataset).__name__}. Choose a split of a DatasetDict, and give a stream as list(stream.take(2000))."
        )
    path = Path(dataset).expanduser()
    # Unlike `Path.is_dir`, `os.path` does not raise if a long text was given in place of a path.
    if os.path.isdir(path):
        raise InputError(f"{path} is a folder, but data must be a file.")
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path!s:.200}.")
    return path
