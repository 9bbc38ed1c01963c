"""Finding the files that go with a file of responses: its labels, its segments and its cell map."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pentimento.common import InputError
from pentimento.recordings.reading.locations import FileLocation

WORKING_FOLDER_LEVEL = 1000
"""The level of a file that was found only from the working folder. It is the last place to look."""


class Sidecar(NamedTuple):
    """A file, and how many folders above the responses it was found."""

    path: Path
    level: int


def find_sidecar(location: FileLocation, template: str, highest_level: int | None = None) -> Sidecar | None:
    """Look beside the responses, then in the folders above them, and then where the `template` was typed.

    Its {day} may also be what follows the first word of the responses' day, as the 3 of events_3 does.
    """
    folders = dict(enumerate(location.absolute.parents)) | {WORKING_FOLDER_LEVEL: Path.cwd()}
    day_without_prefix = re.sub(r"^\D+", "", location.day)
    for day in (location.day, day_without_prefix):
        name = Path(replace(location, day=day).fill_template(template)).expanduser()
        for level, folder in folders.items():
            if (highest_level is None or level <= highest_level) and (folder / name).is_file():
                return Sidecar((folder / name).resolve(), level)
    return None


def require_sidecar(location: FileLocation, template: str, highest_level: int | None = None) -> Sidecar:
    """Return what `find_sidecar` finds, and refuse a file that has none."""
    sidecar = find_sidecar(location, template, highest_level)
    if sidecar is None:
        above = "" if highest_level == 0 else ", or in a folder above"
        raise InputError(f"There is no {location.fill_template(template)} beside this file{above}.")
    return sidecar


def check_sidecars(locations: Sequence[FileLocation], template: str) -> None:
    """Refuse a file that lacks its own sidecar, and would get another's from further away."""
    pairs = []
    for location in locations:
        sidecar = find_sidecar(location, template)
        if sidecar is not None:
            pairs.append((location, sidecar))
    if not pairs:
        return
    nearest_location, nearest_sidecar = min(pairs, key=lambda pair: pair[1].level)
    day_by_path: dict[Path, str] = {}
    for location, sidecar in pairs:
        if sidecar.level > nearest_sidecar.level:
            raise InputError(
                f"{location.path}: There is no {location.fill_template(template)} in the place where "
                f"{nearest_location.path} has one, and {sidecar.path} may belong to another recording. Put each of "
                "these files in the same relative place. If one file applies to all recordings, give its full path."
            )
        first_day = day_by_path.setdefault(sidecar.path, location.day)
        if "{day}" in template and first_day != location.day:
            raise InputError(
                f"{sidecar.path} would be used for both {first_day!r} and {location.day!r}. Mark the day in the path "
                f"of the responses too, as in 'events_{{day}}.mat'."
            )
