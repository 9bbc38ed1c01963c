"""Which day and animal a file is of, by its path."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import pandas as pd

from pentimento.common import InputError, PathLike, listed

Table: TypeAlias = pd.DataFrame | PathLike
_FIELD = re.compile(r"\{(day|animal)\}")
ADVICE = "Mark the day and the animal in one path, in quotes, as in 'data/{animal}/{day}/trials.mat'."


@dataclass(frozen=True)
class Place:
    """`pattern` is the end of a path, with {day} and {animal} where those were read. Else the stem is the day.

    It is `marked` if the user wrote that pattern.
    """

    path: Path
    day: str
    animal: str = ""
    pattern: str = ""
    marked: bool = False

    @property
    def absolute(self) -> Path:
        """Return the full path without any "..", so that its parents are the folders above the file."""
        return Path(os.path.abspath(self.path))

    def filled(self, template: str) -> str:
        return _FIELD.sub(lambda field: getattr(self, field[1]), template)

    def read_as(self, pattern: str) -> "Place":
        """By a pattern that fits it. Its suffix may be another."""
        if not pattern or not (found := re.search(_expression(_stem(pattern)), _stem(self.absolute.as_posix()))):
            return self
        fields = found.groupdict()
        return replace(self, day=fields.get("day", self.day), animal=fields.get("animal", ""), pattern=pattern)


def places_of(given: Table | Sequence[Table]) -> list[Place | pd.DataFrame]:
    """Files of one name are told apart by the innermost folder in which their paths differ."""
    items = list(given) if isinstance(given, list | tuple) else [given]
    if not items:
        raise InputError("No table was given.")
    found = [each for item in items for each in _expanded(item)]
    plain = [each for each in found if isinstance(each, Place) and not each.pattern]
    if len({each.day for each in plain}) == 1 < len(plain):
        backwards = [each.absolute.parts[-2::-1] for each in plain]
        depth = next((at for at, names in enumerate(zip(*backwards, strict=False)) if len(set(names)) > 1), None)
        if depth is not None:
            pattern = "/".join(["{day}", *plain[0].absolute.parts[-depth - 1 :]])
            return [each.read_as(pattern) if isinstance(each, Place) and not each.pattern else each for each in found]
    return found


def refuse_several_animals(places: Sequence[Place]) -> None:
    """Refuse days that are grouped in folders, as those of several animals would be, unless the user marked them."""
    folders = [place.absolute.parents[place.pattern.count("/")] for place in places if not place.marked]
    if 1 < len(set(folders)) < len(folders):
        raise InputError(
            f"The days are grouped in the folders {listed(map(str, dict.fromkeys(folders)), 3)}, which may be animals. "
            f"{ADVICE} If they are of one animal, put * for those folders."
        )


def _expanded(item: object) -> Iterator[Place | pd.DataFrame]:
    if isinstance(item, pd.DataFrame):
        yield item
        return
    if not isinstance(item, str | os.PathLike):
        raise InputError(
            f"A table is a DataFrame or a path, not a {type(item).__name__}. pentimento.trial_table takes arrays."
        )
    path = Path(item)
    if path.exists() or not _FIELD.search(path.as_posix()):
        yield Place(file := _file_in(path), file.stem)
        return
    path = path.expanduser()
    first = next(at for at, part in enumerate(path.parts) if _FIELD.search(part))
    if not (matches := sorted(glob.glob(_FIELD.sub("*", str(path).replace("[", "[[]"))))):
        raise InputError(f"{item}: No file fits this pattern.")
    for match in map(Path, matches):
        file = _file_in(match)
        pattern = Path(*path.parts[first:], file.relative_to(match)).as_posix()
        place = Place(file, file.stem, marked=True).read_as(pattern)
        yield from [place] * bool(place.pattern)


def _file_in(path: Path) -> Path:
    """A folder stands for the deconvolved traces that suite2p left in it."""
    if path.is_file():
        return path
    if not path.is_dir():
        raise InputError(f"{path}: There is no such file.")
    found = sorted(each for depth in range(3) for each in path.glob("*/" * depth + "spks.npy"))
    found = [each for each in found if each.parent.name == "combined"] or found
    if len(found) != 1:
        has = f"several planes, {listed(map(str, found), 3)}. Give one" if found else "no spks.npy of suite2p's"
        raise InputError(f"{path} is a folder, not a table, and has {has}.")
    return found[0]


def _stem(path: str) -> str:
    return re.sub(r"\.\w+$", "", path)


def _expression(pattern: str) -> str:
    pieces = _FIELD.split(pattern)  # The fields are at the odd places.
    for at, piece in enumerate(_FIELD.split(pattern)):
        again = f"(?P<{piece}>[^/]+)" in pieces[:at]
        field = f"(?P={piece})" if again else f"(?P<{piece}>[^/]+)"
        pieces[at] = field if at % 2 else re.escape(piece).replace(r"\*", "[^/]*")
    return f"/{''.join(pieces)}$"
