"""Checks on the arguments that say how data is read. They need no model, so they can run before PyTorch is imported."""

from pentimento.common import InputError
from pentimento.common.checks import check_integer, check_seed

READING_ARGUMENTS = (
    "max_tokens",
    "context",
    "text_column",
    "label_column",
    "labels",
    "ignore_columns",
    "score",
    "end_token",
    "seed",
)
"""The arguments of the public calls from which a `DataConfig` is made."""

MIN_CONTEXT = 2
"""A model needs one token to predict from, and one to predict."""


def check_reading_arguments(
    *, max_tokens: object, context: object, score: object, labels: object, seed: object
) -> None:
    """Refuse values that are wrong for every model. All but `seed` may be None, which stands for the default."""
    if max_tokens is not None:
        check_integer("--max-tokens (max_tokens=)", max_tokens, 1)
    if context is not None:
        check_integer("--context (context=)", context, MIN_CONTEXT)
    if score not in (None, "assistant", "all"):
        raise InputError(f"--score (score=) must be assistant or all, not {score!r}.")
    if labels not in (None, "names", "numbers"):
        raise InputError(f"--labels (labels=) must be names or numbers, not {labels!r}.")
    check_seed(seed)
