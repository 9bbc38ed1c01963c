"""Finding the files that go with a file of responses: its labels, its segments and its cell map."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pentimento.common import InputError
from pentimento.recordings.reading.places import Place

AS_TYPED = 1000
"""The level of a file that was found only from the working folder. It is the last place to look."""


class Companion(NamedTuple):
    """A file, and how many folders above the responses it was found."""

    path: Path
    level: int


def find_companion(place: Place, template: str, highest_level: int | None = None) -> Companion | None:
    """Look beside the responses, then in the folders above them, and then where the `template` was typed.

    Its {day} may also be what follows the first word of the responses' day, as the 3 of events_3 does.
    """
    folders = dict(enumerate(place.absolute.parents)) | {AS_TYPED: Path.cwd()}
    for day in (place.day, re.sub(r"^\D+", "", place.day)):
        name = Path(replace(place, day=day).filled(template)).expanduser()
        for level, folder in folders.items():
            if (highest_level is None or level <= highest_level) and (folder / name).is_file():
                return Companion((folder / name).resolve(), level)
    return None


def companion_of(place: Place, template: str, highest_level: int | None = None) -> Companion:
    """Return what `find_companion` finds, and refuse a file that has none."""
    companion = find_companion(place, template, highest_level)
    if companion is None:
        above = "" if highest_level == 0 else ", or in a folder above"
        raise InputError(f"There is no {place.filled(template)} beside it{above}.")
    return companion


def check_companions(places: Sequence[Place], template: str) -> None:
    """Refuse a file that lacks its own companion, and would get another's from further away."""
    companions = [(place, find_companion(place, template)) for place in places]
    located = [(place, companion) for place, companion in companions if companion is not None]
    if not located:
        return
    nearest_place, nearest = min(located, key=lambda pair: pair[1].level)
    day_by_path: dict[Path, str] = {}
    for place, companion in located:
        if companion.level > nearest.level:
            raise InputError(
                f"{place.path}: There is no {place.filled(template)} where {nearest_place.path} has its own, and "
                f"{companion.path} may be another's. Put each in the same place. If one file is for all, give its full "
                "path."
            )
        if "{day}" in template and day_by_path.setdefault(companion.path, place.day) != place.day:
            raise InputError(
                f"{companion.path} would go with both {day_by_path[companion.path]!r} and {place.day!r}. Mark the day "
                "in the path of the responses too, as in 'events_{day}.mat'."
            )
