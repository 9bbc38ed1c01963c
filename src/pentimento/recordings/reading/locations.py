"""Which day and animal a file is of, by its path."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from pentimento.common import InputError, PathLike, format_list

Table: TypeAlias = pd.DataFrame | PathLike
_FIELD = re.compile(r"\{(day|animal)\}")
ADVICE = "Mark the day and the animal in a single quoted path, such as 'data/{animal}/{day}/trials.mat'."


@dataclass(frozen=True)
class FileLocation:
    """A file, with the day and the animal that its path names.

    Attributes:
        pattern: The end of the path, with {day} and {animal} where those were read. Without one, the day is the stem.
        is_explicit: Whether the user wrote that pattern.
    """

    path: Path
    day: str
    animal: str = ""
    pattern: str = ""
    is_explicit: bool = False

    @property
    def absolute(self) -> Path:
        """The full path without any "..", so that its parents are the folders above the file."""
        return Path(os.path.abspath(self.path))

    def fill_template(self, template: str) -> str:
        """Replace {day} and {animal} in `template` with this file's."""
        return _FIELD.sub(lambda field: getattr(self, field[1]), template)

    def match_pattern(self, pattern: str) -> "FileLocation":
        """Read the day and the animal by `pattern`, whatever its suffix. If it does not fit, change nothing."""
        if not pattern:
            return self
        match = re.search(_pattern_to_regex(_remove_suffix(pattern)), _remove_suffix(self.absolute.as_posix()))
        if not match:
            return self
        fields = match.groupdict()
        return replace(self, day=fields.get("day", self.day), animal=fields.get("animal", ""), pattern=pattern)


def locate_files(inputs: Table | Sequence[Table]) -> list[FileLocation | pd.DataFrame]:
    """Expand the user's paths and patterns to files. DataFrames are passed through.

    Files of one name are told apart by the innermost folder in which their paths differ.
    """
    given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    if not given:
        raise InputError("No table was given.")
    items: list[FileLocation | pd.DataFrame] = []
    for item in given:
        if isinstance(item, pd.DataFrame):
            items.append(item)
        else:
            items.extend(_expand_path(item))

    unmatched = {index: item for index, item in enumerate(items) if isinstance(item, FileLocation) and not item.pattern}
    if len(unmatched) > 1 and len({location.day for location in unmatched.values()}) == 1:
        pattern = _infer_day_pattern(list(unmatched.values()))
        for index, location in unmatched.items():
            items[index] = location.match_pattern(pattern)
    return items


def refuse_several_animals(locations: Sequence[FileLocation]) -> None:
    """Refuse days that are grouped in folders, as those of several animals would be, unless the user marked them."""
    folders = []  # For each file, the folder that holds its day.
    for location in locations:
        if not location.is_explicit:
            folders.append(location.absolute.parents[location.pattern.count("/")])
    if 1 < len(set(folders)) < len(folders):
        raise InputError(
            f"The days are grouped in the folders {format_list(map(str, dict.fromkeys(folders)), 3)}, which may be "
            f"animals. {ADVICE} If all the folders belong to one animal, write * in their place."
        )


def _infer_day_pattern(locations: Sequence[FileLocation]) -> str:
    """Return the pattern whose {day} is the innermost folder in which the paths differ; or "" if there is none."""
    folders_outwards = [location.absolute.parts[-2::-1] for location in locations]
    for depth, names in enumerate(zip(*folders_outwards, strict=False)):
        if len(set(names)) > 1:
            common_end = locations[0].absolute.parts[-depth - 1 :]
            return "/".join(["{day}", *common_end])
    return ""


def _expand_path(item: object) -> Iterator[FileLocation]:
    """Yield the file that a path names, or all the files that fit it if it has {day} or {animal} in it."""
    if not isinstance(item, str | os.PathLike):
        raise InputError(
            f"A table must be a DataFrame or a path, not a {type(item).__name__}. Convert arrays to a table with "
            "pentimento.trial_table."
        )
    path = Path(item)
    if path.exists() or not _FIELD.search(path.as_posix()):
        file = _resolve_file(path)
        yield FileLocation(file, file.stem)
        return

    path = path.expanduser()
    first_field = next(index for index, part in enumerate(path.parts) if _FIELD.search(part))
    escaped = str(path).replace("[", "[[]")
    matches = sorted(glob.glob(_FIELD.sub("*", escaped)))
    if not matches:
        raise InputError(f"{item}: No file matches this pattern.")
    for match in map(Path, matches):
        file = _resolve_file(match)
        pattern = Path(*path.parts[first_field:], file.relative_to(match)).as_posix()
        location = FileLocation(file, file.stem, is_explicit=True).match_pattern(pattern)
        if location.pattern:  # Unlike a wildcard, a field that is repeated must have one value.
            yield location


def _resolve_file(path: Path) -> Path:
    """Return the file at `path`. A folder stands for the deconvolved traces that suite2p left in it."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise InputError(f"{path}: There is no such file.")
    traces = sorted([*path.glob("spks.npy"), *path.glob("*/spks.npy"), *path.glob("*/*/spks.npy")])
    combined = [file for file in traces if file.parent.name == "combined"]
    traces = combined or traces
    if not traces:
        raise InputError(f"{path} is a folder, not a table, and it does not contain suite2p's spks.npy.")
    if len(traces) > 1:
        planes = format_list(map(str, traces), 3)
        raise InputError(
            f"{path} is a folder, not a table, and it contains several planes: {planes}. Give one of them."
        )
    return traces[0]


def _remove_suffix(path: str) -> str:
    return re.sub(r"\.\w+$", "", path)


def _pattern_to_regex(pattern: str) -> str:
    """Convert a pattern to a regular expression for the end of a path, with a named group for each field."""
    regex = "/"
    seen_fields = set()
    for index, piece in enumerate(_FIELD.split(pattern)):
        if index % 2 == 0:  # Splitting gives literal text and the fields' names in turn.
            regex += re.escape(piece).replace(r"\*", "[^/]*")
        elif piece in seen_fields:
            regex += f"(?P={piece})"
        else:
            regex += f"(?P<{piece}>[^/]+)"
            seen_fields.add(piece)
    return regex + "$"
