"""Deciding which columns are neurons, and saying so."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from pentimento.core import InputError, Notice, notice
from pentimento.core.tables import find_column, text_of
from pentimento.recordings.notices import Code
from pentimento.recordings.reading.numbers import read_numbers, refuse_cells

NEURON = "neuron"
_BEHAVIOUR = re.compile(
    r"trial|time|speed|veloc|running|pupil|lick|reward|choice|correct|position|session|block|repeat|frame"
    r"|contrast|weight|animal|mouse|subject|\b(?:age|rt|id|index)\b",
    re.IGNORECASE,
)


def one_spelling(column: pd.Series) -> pd.Series:
    """A column of names as text. Files from different machines may write 45 as 45.0, or an accent apart."""
    return text_of(column).str.normalize("NFC").str.replace(r"^(-?\d+)[.,]0+$", r"\1", regex=True)


def ignored(patterns: Sequence[str], names: Sequence[str]) -> set[str]:
    """The columns that `patterns` name, outright or with wildcards. One that names none is an error."""
    found: set[str] = set()
    for pattern in map(str, patterns):
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        found.update(matches or [find_column(pattern, names)])
    return found


def find_neurons(
    table: pd.DataFrame, sessions: np.ndarray, stimuli: np.ndarray
) -> tuple[pd.DataFrame, dict[str, str], list[Notice]]:
    """The neurons' responses, the role of every column, and notices.

    `sessions` numbers each row's day and animal, and `stimuli` its stimulus or target.
    """
    values, is_text = read_numbers(table)
    numbers = pd.DataFrame(values, table.index, table.columns)
    counts, texts = numbers.count().to_numpy(), is_text.sum(axis=0)
    refuse_cells(table, (is_text & (texts <= counts)) | np.isinf(values), "Correct it, empty it, or ignore the column.")

    steps = numbers.groupby(sessions).diff()
    by_stimulus = numbers.groupby(stimuli)
    counters = table.columns.str.contains("trial|block|repe", case=False)
    reasons = {
        "is text": texts > counts,
        "is empty": counts == 0,
        "has no name": table.columns.str.fullmatch(r"Unnamed: \d+"),
        "never changes within a day": ~(steps.abs() > 0).any(),
        "only counts up": ~(steps < 0).any() & (((steps > 0).sum() > steps.count() / 2) | counters),
        "only restates the stimulus": ~(by_stimulus.max() > by_stimulus.min()).any() & (stimuli.max() < len(table) / 3),
    }
    found = np.select([np.asarray(mask) for mask in reasons.values()], list(reasons), NEURON)
    roles = dict(zip(table.columns, found.tolist(), strict=True))
    told = [reason for reason in reasons if reason in found and reason != "is empty"]
    notices = [notice(Code.NOT_A_NEURON, table.columns[found == reason], reason=reason) for reason in told]
    if NEURON not in found:
        raise InputError(" ".join(["No column holds a neuron's responses.", *map(str, notices)]))
    if suspects := _suspects(list(table.columns[found == NEURON])):
        notices.append(notice(Code.DOUBTFUL_NEURON, suspects))
    return numbers.loc[:, found == NEURON], roles, notices


def _suspects(names: list[str]) -> list[str]:
    """Names that stand out from a numbered majority, or that sound like behaviour or bookkeeping."""
    stems = [re.sub(r"\d+", "#", name) for name in names]
    counts = Counter(stems)
    numbered = sum(count for count in counts.values() if count > 2) > len(names) / 2
    rare = [(name, counts[stem]) for name, stem in zip(names, stems, strict=True) if counts[stem] <= len(names) / 2]
    return [name for name, count in rare if (numbered and count <= 2) or _BEHAVIOUR.search(name.replace("_", " "))]
