"""Which columns of a table are neurons."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import numpy as np
import pandas as pd

from pentimento.common import InputError, format_list
from pentimento.common.tables import find_column
from pentimento.recordings.reading.numbers import read_numbers, refuse_cells
from pentimento.recordings.reading.spellings import normalise_names

NEURON = "neuron"
UNNAMED = r"Unnamed: \d+"
ANIMAL_COLUMN = re.compile(r"(animal|mouse|rat|monkey|subject|subj|participant|patient)[ _.]?(id|no|name)?")
DAY_COLUMN = re.compile(r"day|date")
_BEHAVIOUR = re.compile(
    r"trial|time|speed|veloc|accel|running|wheel|pupil|gaze|whisk|lick|reward|choice|correct|outcome|position|heading"
    r"|latency|duration|session|block|repeat|frame|contrast|weight|animal|mouse|subject"
    r"|\b(?:age|rt|id|index|pos|vel|eye|paw)\d*\b",
    re.IGNORECASE,
)


def match_columns(patterns: Sequence[str], names: Sequence[str], *, required: bool = True) -> set[str]:
    """Return the columns that `patterns` name, outright or with wildcards. If `required`, each must name one.

    Commas separate patterns, unless the whole text is a column's name.
    """
    split_patterns = []
    for text in patterns:
        split_patterns += [text] if text in names else [part.strip() for part in text.split(",")]
    matched: set[str] = set()
    for pattern in filter(None, split_patterns):
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        try:
            matched.update(matches or [find_column(pattern, names)])
        except InputError:
            if required:
                raise
    return matched


def find_neurons(table: pd.DataFrame, sessions: np.ndarray, stimuli: np.ndarray) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return the neurons' responses, and the role of every column.

    `sessions` numbers each row's day and animal, and `stimuli` its stimulus or target.
    """
    values, is_text = read_numbers(table)
    numbers = pd.DataFrame(values, table.index, table.columns)
    n_numbers = numbers.count().to_numpy()
    n_texts = is_text.sum(axis=0)
    stray_text = is_text & (n_texts <= n_numbers)
    refuse_cells(
        table,
        stray_text | np.isinf(values),
        "Correct the value, leave it empty, or exclude the column with --ignore-columns.",
    )

    steps = numbers.groupby(sessions).diff()
    never_falls = ~(steps < 0).any()
    mostly_rises = (steps > 0).sum() > steps.count() / 2
    named_like_a_counter = table.columns.str.contains("trial|block|repe", case=False)

    by_stimulus = numbers.groupby(stimuli)
    fixed_by_stimulus = ~(by_stimulus.max() > by_stimulus.min()).any()
    stimuli_repeat = stimuli.max() < len(table) / 3  # If they do not, any column is fixed by them.

    # The first reason that applies is the column's role.
    reasons = {
        "is text": n_texts > n_numbers,
        "is empty": n_numbers == 0,
        "has no name": table.columns.str.fullmatch(UNNAMED),
        "never changes within a day": ~(steps.abs() > 0).any(),
        "only counts up": never_falls & (mostly_rises | named_like_a_counter),
        "only restates the stimulus": fixed_by_stimulus & stimuli_repeat,
    }
    roles = np.select([np.asarray(mask) for mask in reasons.values()], list(reasons), NEURON)
    if NEURON not in roles:
        causes = [f" {name!r} {role}." for name, role in zip(table.columns[:4], roles, strict=False)]
        raise InputError("No column holds a neuron's responses." + "".join(causes))
    return numbers.loc[:, roles == NEURON], dict(zip(table.columns, roles.tolist(), strict=True))


def refuse_doubtful_neurons(names: Sequence[str]) -> None:
    """Refuse names that stand out from a numbered majority, or that sound like behaviour or bookkeeping."""
    stems = [re.sub(r"\d+", "#", name) for name in names]
    counts = Counter(stems)
    mostly_numbered = sum(count for count in counts.values() if count > 2) > len(names) / 2
    doubtful = []
    for name, stem in zip(names, stems, strict=True):
        stands_out = mostly_numbered and counts[stem] <= 2
        like_behaviour = counts[stem] <= len(names) / 2 and _BEHAVIOUR.search(name.replace("_", " "))
        if stands_out or like_behaviour:
            doubtful.append(name)
    if doubtful:
        raise InputError(
            f"Judging by their names, these columns may not be neurons: {format_list(doubtful)}. Leave them out with "
            "--ignore-columns (ignore_columns=), or name the neurons with --channels (channels=), where '*' selects "
            "all columns."
        )


def list_animals(table: pd.DataFrame) -> list[str]:
    """List the values of the first column whose name suggests an animal or subject, if there is one."""
    for name in table.columns:
        if ANIMAL_COLUMN.fullmatch(name.casefold()):
            return [animal for animal in normalise_names(table[name]).unique() if animal]
    return []


def refuse_pooling(table: pd.DataFrame, name_pattern: re.Pattern[str], parts: Iterable[object], option: str) -> None:
    """Refuse a column with such a name that varies within one of the `parts`, since its values would be pooled."""
    for name in table.columns:
        if not name_pattern.fullmatch(name.casefold()):
            continue
        values = normalise_names(table[name]).replace("", None)
        if values.groupby(np.asarray(parts)).nunique().max() > 1:
            raise InputError(
                f"Column {name!r} has the values {format_list(values.dropna().unique(), 4)}, which would be "
                "pooled. Keep "
                f"them apart with {option} {name}, or pool them with --ignore-columns {name}."
            )
