"""The gate behind `--fail-above`. It passes a model only if the measurements could have failed it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pentimento.common import InputError, format_list
from pentimento.common.terms import Terms

_TOLERANCE = 1e-9
"""A loss that exceeds the limit only by floating-point rounding passes."""


class Change(NamedTuple):
    """How much worse one metric is than for the base model.

    Attributes:
        source: The file, task or set of prompts that was measured.
        unit: The metric's unit.
        loss: Positive where the model got worse. NaN stands for a measurement that failed.
        max_loss: The largest loss that there could have been. A base model that gets 4% right cannot lose 5 points.
        is_old: Whether it measures what the base model could do. The new task alone cannot show forgetting.
    """

    source: str
    unit: str
    loss: float
    max_loss: float = math.inf
    is_old: bool = True

    @classmethod
    def from_scores(cls, source: str, terms: Terms, before: float, after: float, *, is_old: bool = True) -> "Change":
        """Compare a model's score, `after`, with the base model's, `before`."""
        if not terms.higher_is_better or terms.objective == "regression":
            max_loss = math.inf  # A loss has no upper bound, and R² no lower one.
        elif terms.objective == "multilabel":
            max_loss = before + 1  # A correlation can fall to -1.
        else:
            max_loss = before  # Accuracy and its like can fall to 0.
        return cls(source, terms.unit, terms.sign * (before - after), max_loss, is_old)


def describe_failures(changes: Sequence[Change], limit: float) -> list[str]:
    """Describe each metric that got worse by more than `limit`, in its own unit, or could not be measured.

    Raises:
        InputError: If none did, but some file or task could not have, whatever the model had lost.
    """
    failed = [change for change in changes if math.isnan(change.loss) or change.loss > limit + _TOLERANCE]
    if not failed:
        _check_could_fail(changes, limit)
    return [_describe_failure(change, limit) for change in failed]


def _check_could_fail(changes: Sequence[Change], limit: float) -> None:
    """Check that each source of old data has a metric that could have got worse by more than `limit`."""
    old_changes = [change for change in changes if change.is_old]
    if not old_changes:
        raise InputError(
            "--fail-above could judge nothing, since no old task was measured. Give "
            " --old-data, --questions or --tasks."
        )

    sources = dict.fromkeys(change.source for change in old_changes)
    judged = {change.source for change in old_changes if change.max_loss > limit + _TOLERANCE}
    unjudged = [source for source in sources if source not in judged]
    if unjudged:
        raise InputError(
            f"--fail-above could not judge {format_list(unjudged)}. The base model scores no more than {limit:g} "
            "there, so no loss could exceed the limit. Give a lower limit, such as 0.05 for five points, or data on "
            "which the base model does better."
        )


def _describe_failure(change: Change, limit: float) -> str:
    if math.isnan(change.loss):
        return f"{change.source} could not be scored."
    return f"{change.source} got worse by {change.loss:.3f} ({change.unit}), which is above {limit:g}."
