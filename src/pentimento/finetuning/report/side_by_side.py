"""A table of conversations, with each model's response beside them."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from pentimento.finetuning.report.wording import MODEL_LABELS

TERMINAL_TEXT_LENGTH = 60
"""The most characters of a message or a response in the terminal."""

PAGE_TEXT_LENGTH = 400
"""The same on the page."""


def format_side_by_side(rows: pd.DataFrame, models: Sequence[str], max_length: int) -> pd.DataFrame:
    """Show every message of each row's `conversation`, and the models' responses. Long ones are cut off."""
    conversations = [
        "\n".join(_shorten(message, max_length) for message in conversation.split("\n"))
        for conversation in rows["conversation"]
    ]
    responses = rows[list(models)].map(lambda text: _shorten(text, max_length))
    return responses.assign(conversation=conversations)[["conversation", *models]].rename(columns=MODEL_LABELS)


def take_in_turn(rows: pd.DataFrame, column: str, n_rows: int) -> pd.DataFrame:
    """Take the first row for each value of a column, then the second, and so on."""
    rank_in_group = rows.groupby(column).cumcount().to_numpy()
    return rows.iloc[np.argsort(rank_in_group, kind="stable")].head(n_rows)


def _shorten(text: str, max_length: int) -> str:
    """Put a text on one line, cut it off, and replace control characters, which a terminal would act on."""
    one_line = " ".join(text.split())
    printable = "".join(character if character.isprintable() else "\ufffd" for character in one_line)
    if len(printable) <= max_length:
        return printable
    return printable[:max_length] + "…"
