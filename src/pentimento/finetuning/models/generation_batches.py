"""Decide which prompts are generated from together."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise

from trl.data_utils import common_prefix_length

MAX_BATCH_SIZE = 192
# The most tokens whose keys and values are in memory at once.
MAX_CACHED_TOKENS = 16_384
# A prefix, such as a list of tools, earns its prompts a batch of their own if it is this share of each of them,
_MIN_PREFIX_SHARE = 0.6
# and if computing it only once saves this many tokens. Short prompts earn one by saving as many tokens of padding.
_MIN_SAVED_TOKENS = 1024


def group_by_prefix(rows: Mapping[int, list[int]]) -> list[list[int]]:
    """Group the indices of rows that have a long prefix in common. The last group has all other rows."""
    in_order = sorted(rows, key=rows.__getitem__)
    runs = [in_order[:1]]
    for previous, index in pairwise(in_order):
        n_common = common_prefix_length(rows[previous], rows[index])
        if n_common < _MIN_PREFIX_SHARE * max(len(rows[previous]), len(rows[index])):
            runs.append([])
        runs[-1].append(index)

    # What all rows have in common is computed once in any case.
    n_common_to_all = common_prefix_length(rows[in_order[0]], rows[in_order[-1]])
    groups = []
    others = []
    for run in runs:
        n_common = common_prefix_length(rows[run[0]], rows[run[-1]]) - n_common_to_all
        if (len(run) - 1) * n_common >= _MIN_SAVED_TOKENS:
            groups.append(run)
        else:
            others += run
    return [*groups, others]


def group_by_length(lengths: Mapping[int, int]) -> Iterator[list[int]]:
    """Group the indices of prompts, so that few short ones are padded to the length of a long one."""
    in_order = sorted(lengths, key=lambda index: (-lengths[index], index))
    if not in_order:
        return
    longest = lengths[in_order[0]]
    savings = [(len(in_order) - cut) * (longest - lengths[index]) for cut, index in enumerate(in_order)]
    if max(savings) < _MIN_SAVED_TOKENS:
        yield list(lengths)
        return
    cut = savings.index(max(savings))
    for part in (in_order[:cut], in_order[cut:]):
        yield from group_by_length({index: lengths[index] for index in part})


def split_into_batches(lengths: Mapping[int, int]) -> Iterator[list[int]]:
    """Split indices into batches of even sizes, longest first. `lengths` has the tokens that each row may come to."""
    remaining = sorted(lengths, key=lambda index: (-lengths[index], index))
    while remaining:
        max_size = max(min(MAX_BATCH_SIZE, MAX_CACHED_TOKENS // lengths[remaining[0]]), 1)
        n_batches = math.ceil(len(remaining) / max_size)
        size = math.ceil(len(remaining) / n_batches)
        yield remaining[:size]
        remaining = remaining[size:]
