"""Words and counts as the reports on checkpoints write them."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from pentimento.common.report import format_percent
from pentimento.common.terms import Terms

MODEL_LABELS = {"before": "base", "after": "fine-tuned", "repaired": "repaired"}
"""The heading of each model's column in a table."""

GENERATED_PROMPTS = "the old model's own requests"
"""The `source`, in `answers.csv`, of the prompts that the base model wrote. Any other source is a file of questions."""

_LABELS = {
    GENERATED_PROMPTS: "the base model's own prompts",
    "the old model": "the base model",
    "the old model's answers": "the base model's responses",
    "nats a token": "loss per token",
    "nats a label": "loss per label",
    "nats a query": "loss per query",
    "share of answers changed": "share of responses changed",
}
"""The names that results, CSV files and `--json` store for other programs, and what a report calls each."""


def get_label(stored_name: str) -> str:
    """Return what a report calls a unit, a model or a data set."""
    return _LABELS.get(stored_name, stored_name)


def label_terms(terms: Terms) -> Terms:
    """Return the terms with their unit as a report writes it."""
    return replace(terms, unit=get_label(terms.unit))


def join_words(words: Sequence[str]) -> str:
    """Join one or more words as a sentence does: "a, b and c"."""
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} and {words[-1]}"


def format_count(count: int, total: int, noun: str = "") -> str:
    """Format a count with its share, for a sentence: "31 of 40 prompts (78%)"."""
    text = f"{count:,} of {total:,} {noun}".rstrip()
    return f"{text} ({format_percent(count / total)})" if total else text


def format_count_cell(scores: pd.Series) -> str:
    """Format the sum of the scores, out of those that are not NaN, for a table: "31/40  78%"."""
    if not scores.count():
        return "–"
    return f"{round(float(scores.sum()), 1):g}/{scores.count()} {format_percent(scores.mean()):>4}"


def format_share_with_interval(row: pd.Series) -> str:
    """Format a row of `tabulate_with_interval`: "89% (87% to 91%)"."""
    return f"{format_percent(row['value'])} ({format_percent(row['low'])} to {format_percent(row['high'])})"
