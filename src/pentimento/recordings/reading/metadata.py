"""What was inferred about an animal's files. A repair stores it, so that new trials are read in the same way."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

import xarray as xr

MAPPED = "cells_are_mapped"
MAP_DIGESTS = "cell_map_digests"
"""Both are in the `attrs` of what `trial_table` makes."""


@dataclass(frozen=True)
class SourceMetadata:
    """The facts about one animal's files that decoding needs. The attributes' names are part of the stored format.

    A day is known here by its raw name: how its table wrote it, or what its file was called.

    Attributes:
        source, group: The title of the table that the animal was in, and its name there.
        pattern: That of the files' `FileLocation`.
        days: For each day's name in the result, its raw name.
        subject: The animal that an NWB file names, or the one that a table's column of animals has.
        intervals: The table of NWB files that held the trials.
        responses: The variable that held them.
        by_trial: Whether that was a list with a matrix for each trial, and not for each day.
        turned: Whether the cells were along the first axis.
        cells: How many each day had.
        mapped: Whether the channels are the rows of a cell map, if that is known.
        cell_map, columns: That whole map, and each day's column in it, from 0.
        map_digests: Those of the map's columns, by which a table that went through another map is told.
        cell_ids: The units or ROIs of NWB files that have no map, for each group in the source.
        label_level: How many folders above the responses their label files were.
    """

    source: str = ""
    group: str = ""
    pattern: str = ""
    days: Mapping[str, str] = field(default_factory=dict)
    subject: str = ""
    intervals: str | None = None
    responses: str | None = None
    by_trial: bool = False
    turned: bool = False
    cells: Mapping[str, int] = field(default_factory=dict)
    mapped: bool | None = None
    cell_map: list[list[int]] | None = None
    columns: Mapping[str, int] = field(default_factory=dict)
    map_digests: list[str] = field(default_factory=list)
    cell_ids: Mapping[str, list[str]] = field(default_factory=dict)
    label_level: int | None = None


def dump_metadata(runs: Mapping[str, SourceMetadata]) -> str:
    """Convert the runs' metadata to JSON, for a result's attribute `reading`."""
    return json.dumps({name: asdict(metadata) for name, metadata in runs.items()}, separators=(",", ":"))


def load_metadata(result: xr.Dataset) -> dict[str, SourceMetadata]:
    """Read each run's metadata from a result. One without the attribute `reading` knows only its runs' names."""
    stored = json.loads(result.attrs.get("reading", "{}"))
    names = [str(name) for name in result.run.values]
    return {name: SourceMetadata(**stored.get(name, {"group": name})) for name in names}
