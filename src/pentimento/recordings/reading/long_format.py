"""Long format: a row for each response, with a column that names its channel."""

import re

import pandas as pd

from pentimento.common import InputError
from pentimento.common.tables import as_text, find_column
from pentimento.recordings.layout import Layout
from pentimento.recordings.reading.cell_ids import refuse_renumbered
from pentimento.recordings.reading.numbers import read_finite_numbers
from pentimento.recordings.reading.spellings import merge_similar_names, normalise_names

_CHANNEL = re.compile(r"(ch|chan|channel|neuron|cell|unit|roi|electrode|sensor|cluster|variable)[ _.]?(id|no|name)?")
# A table with more columns than this beside its keys has its channels side by side.
_MAX_OTHER_COLUMNS = 6


def pivot_to_wide(table: pd.DataFrame, layout: Layout) -> pd.DataFrame:
    """Pivot a long table to a row for each trial, in order of first appearance. Other columns are dropped."""
    if layout.channel_column is None or layout.response_column is None:
        raise InputError("Long format needs both --channel-column and --response-column.")
    channel_column = find_column(layout.channel_column, table.columns)
    response_column = find_column(layout.response_column, table.columns)
    trial_columns = list(layout.keys)
    if layout.trial_column:
        trial_columns.append(find_column(layout.trial_column, table.columns))
    used_columns = [*trial_columns, channel_column, response_column]
    if len(set(used_columns)) < len(used_columns):
        raise InputError("The channel, the response and the trial each need a column of their own.")

    names = pd.DataFrame({column: normalise_names(table[column]) for column in (*trial_columns, channel_column)})
    responses = pd.Series(read_finite_numbers(table[[response_column]])[:, 0], table.index)
    has_channel = names[channel_column] != ""
    lacks_channel = ~has_channel & responses.notna()
    if lacks_channel.any():
        raise InputError(f"Column {channel_column!r} is empty in {table.index.name} {lacks_channel.idxmax()}.")
    names = names[has_channel].copy()
    names[channel_column] = merge_similar_names(names[channel_column], layout.merge_spellings)
    if layout.labels and layout.phase_column and not layout.match_by_id:
        for _, rows in names.groupby(layout.group_column or (lambda _: "")):
            refuse_renumbered(rows.groupby(layout.id_columns)[channel_column].unique())

    channels = names[channel_column]
    trial_numbers = _number_trials(names[trial_columns], channels, has_trial_column=bool(layout.trial_column))
    long = pd.DataFrame({"trial": trial_numbers, "channel": channels, "response": responses[names.index]})
    wide = long.pivot(index="trial", columns="channel", values="response")[channels.unique()]
    first_rows = trial_numbers.drop_duplicates().index
    clashing_names = {name: f"{channel_column} {name}" for name in layout.keys}
    wide = wide.set_axis(first_rows).rename(columns=clashing_names)
    return pd.concat([table.loc[first_rows, layout.keys], wide], axis=1)


def _number_trials(descriptions: pd.DataFrame, channels: pd.Series, *, has_trial_column: bool) -> pd.Series:
    """Number each row's trial. Among rows of the same description, each channel's n-th row is of the n-th trial."""
    row_unit = channels.index.name
    # The constant lets new trials be grouped even if no column describes them.
    keys = [pd.Series(0, channels.index), *(descriptions[column] for column in descriptions)]
    by_channel = channels.groupby([*keys, channels])
    repetitions = by_channel.cumcount()
    is_repeated = repetitions > 0
    if has_trial_column and is_repeated.any():
        raise InputError(f"In {row_unit} {is_repeated.idxmax()}, a trial has a second response of the same channel.")

    n_rows = by_channel.transform("size")
    has_fewer_rows = n_rows < n_rows.groupby(keys).transform("max")
    if has_fewer_rows.any():
        row = has_fewer_rows.idxmax()
        raise InputError(
            f"Channel {channels[row]!r} has fewer rows than others for the day and stimulus of {row_unit} {row}, so "
            "its trials cannot be matched by their order. Check those rows. Give --trial-column if some are missing."
        )
    return channels.groupby([*keys, repetitions], sort=False).ngroup()


def refuse_long(table: pd.DataFrame, sessions: pd.Series) -> None:
    """Refuse a long table that would be read as a few channels. The `table` lacks the days and the labels."""
    n_columns = table.shape[1]
    if n_columns < 2:
        return
    named_like_channels = [name for name in table if _CHANNEL.fullmatch(name.casefold())]
    candidates = named_like_channels
    if not candidates and n_columns <= 3:
        candidates = [name for name in table if "trial" not in name.casefold()]
    for name in candidates:
        # A column of channels has several values in every session, and each of them many times.
        counts = as_text(table[name]).groupby(sessions, observed=True).value_counts()
        counts_by_session = counts.groupby(level=0, observed=True)
        if counts.min() < 4 or counts_by_session.size().min() < 2:
            continue
        equally_often = counts_by_session.nunique().max() == 1
        if equally_often or (named_like_channels and n_columns <= _MAX_OTHER_COLUMNS):
            raise InputError(
                f"This looks like long format, with a row for each response. If so, give --channel-column {name} and "
                "--response-column. If not, name the neurons with --channels (channels=)."
            )
