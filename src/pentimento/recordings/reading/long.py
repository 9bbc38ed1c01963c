"""Long format: a row for each response, with a column that names its channel."""

import re

import pandas as pd

from pentimento.common import InputError
from pentimento.common.tables import find_column, text_of
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.matching import refuse_renumbered
from pentimento.recordings.reading.numbers import finite_numbers
from pentimento.recordings.reading.spellings import one_spelling, settle_spellings

_CHANNEL = re.compile(r"(ch|chan|channel|neuron|cell|unit|roi|electrode|sensor|cluster|variable)[ _.]?(id|no|name)?")
_MOST_OTHERS = 6  # A table with more columns than this beside its keys has its channels side by side.


def widened(table: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """A row for each trial, in order of first appearance. Other columns are dropped."""
    if layout.channel_column is None or layout.response_column is None:
        raise InputError("Long format needs both --channel-column and --response-column.")
    channel, response = (find_column(name, table.columns) for name in (layout.channel_column, layout.response_column))
    trial = [find_column(layout.trial_column, table.columns)] if layout.trial_column else []
    if len({*layout.keys, channel, response, *trial}) < len(layout.keys) + 2 + len(trial):
        raise InputError("The channel, the response and the trial each need a column of their own.")
    names = pd.DataFrame({key: one_spelling(table[key]) for key in (*layout.keys, *trial, channel)})
    values, unit = pd.Series(finite_numbers(table[[response]])[:, 0], table.index), table.index.name
    if (nameless := (names[channel] == "") & values.notna()).any():
        raise InputError(f"Column {channel!r} is empty in {unit} {nameless.idxmax()}.")
    names = names[names[channel] != ""]
    names = names.assign(**{channel: settle_spellings(names[channel], layout.merge_spellings)})
    if layout.labels and layout.phase_column and not layout.match_by_id:
        for _, rows in names.groupby(layout.group_column or (lambda _: "")):
            refuse_renumbered(rows.groupby(layout.naming)[channel].unique())
    keys = [pd.Series(0, names.index), *(names[key] for key in (*layout.keys, *trial))]

    repeats = names.groupby([*keys, names[channel]])
    if trial and (twice := repeats.cumcount() > 0).any():
        raise InputError(f"In {unit} {twice.idxmax()}, a trial has a second response of the same channel.")
    rows = repeats[channel].transform("size")
    if (odd := rows < rows.groupby(keys).transform("max")).any():
        raise InputError(
            f"Channel {names[channel][odd.idxmax()]!r} has fewer rows than others for the day and stimulus of {unit} "
            f"{odd.idxmax()}, so its trials cannot be matched by their order. Check those rows. Give --trial-column "
            "if some are missing."
        )
    number = names.groupby([*keys, repeats.cumcount()], sort=False).ngroup()
    cells = pd.DataFrame({"trial": number, "channel": names[channel], "response": values[names.index]})
    wide = cells.pivot(index="trial", columns="channel", values="response")[names[channel].unique()]
    first = number.drop_duplicates().index
    wide = wide.set_axis(first).rename(columns=lambda name: f"{channel} {name}" if name in layout.keys else name)
    return pd.concat([table.loc[first, layout.keys], wide], axis=1)


def refuse_long(table: pd.DataFrame, sessions: pd.Series) -> None:
    """Refuse a long table that would be read as a few channels. The `table` lacks the days and the labels."""
    if table.shape[1] < 2:
        return
    named = [name for name in table if _CHANNEL.fullmatch(name.casefold())]
    unnamed = [name for name in table if "trial" not in name.casefold()] if table.shape[1] <= 3 else []
    for name in named or unnamed:
        counts = text_of(table[name]).groupby(sessions, observed=True).value_counts()
        per_session = counts.groupby(level=0, observed=True)
        if counts.min() < 4 or per_session.size().min() < 2:
            continue
        equally_often = per_session.nunique().max() == 1
        if equally_often or (named and table.shape[1] <= _MOST_OTHERS):
            raise InputError(
                f"This looks like long format, with a row for each response. If so, give --channel-column {name} and "
                "--response-column. If not, name the neurons with --channels (channels=)."
            )
