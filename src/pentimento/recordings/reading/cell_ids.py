"""Checks that cells which have no map are the same cells on every day.

Sorting or segmenting each day anew numbers its cells from the start, and so gives the same name to other cells.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from pentimento.common import InputError, format_list

_NUMBERED = re.compile(r"(.*?)(\d+)")
_MIN_SERIES_LENGTH = 3  # Names that make a series.


def refuse_renumbered(days: Iterable[Iterable[str]]) -> None:
    """Refuse days whose channels are each numbered without gaps from the same start, and differ in their count."""
    series = [_count_consecutive_names(names) for names in days]
    if not series:
        return
    for key in series[0]:
        counts = [day_series.get(key) for day_series in series]
        if None not in counts and len(set(counts)) > 1:
            raise InputError(
                f"The days have {format_list(counts)} channels, each numbered without gaps, which suggests that cells "
                "were detected separately on each day. Match them first, for example with pentimento.trial_table and "
                "a cell map. If a name does mean the same cell on every day, give --match-by-id (match_by_id=True)."
            )


def refuse_other_ids(days: Iterable[Iterable[str]]) -> None:
    """Refuse NWB files that do not all have the same units or ROIs."""
    ids = [frozenset(names) for names in days]
    if len(set(ids)) > 1:
        raise InputError(
            f"The files have {format_list(map(len, ids))} cells, and their ids differ. Match the cells across days "
            "with --cell-map (cell_map=). If an id does mean the same cell on every day, give --match-by-id "
            "(match_by_id=True)."
        )


def _count_consecutive_names(names: Iterable[str]) -> dict[tuple[str, int], int]:
    """Count the names of each series without gaps, such as n0, n1, n2, by its stem and its first number."""
    numbers_by_stem = defaultdict(set)
    for name in names:
        match = _NUMBERED.fullmatch(name)
        if match:
            numbers_by_stem[match[1]].add(int(match[2]))
    counts = {}
    for stem, numbers in numbers_by_stem.items():
        first = min(numbers)
        has_no_gaps = max(numbers) - first == len(numbers) - 1
        if len(numbers) >= _MIN_SERIES_LENGTH and first <= 1 and has_no_gaps:
            counts[stem, first] = len(numbers)
    return counts
