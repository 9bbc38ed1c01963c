"""The gate behind `--fail-above`. It passes a model only if it could have failed it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pentimento.common import InputError, listed
from pentimento.common.terms import Terms

_ROUNDING = 1e-9


class Change(NamedTuple):
    """How much worse one measure is than under the base model.

    Attributes:
        source: The file, task or set of prompts that was measured.
        unit: That of the measure.
        loss: Positive where the model got worse. NaN stands for a measurement that failed.
        most: The largest loss that there could have been. A base model that gets 4% right cannot lose 5 points.
        is_old: Whether it is about what the base model could do. The new task alone cannot show forgetting.
    """

    source: str
    unit: str
    loss: float
    most: float = math.inf
    is_old: bool = True

    @classmethod
    def of(cls, source: str, terms: Terms, before: float, after: float, *, is_old: bool = True) -> "Change":
        """Compare two scores. Accuracy and its like end at 0, a correlation at −1, and losses and R² have no end."""
        if not terms.higher_is_better or terms.objective == "regression":
            most = math.inf
        else:
            most = before + 1 if terms.objective == "multilabel" else before
        return cls(source, terms.unit, terms.sign * (before - after), most, is_old)


def failures(changes: Sequence[Change], limit: float) -> list[str]:
    """Describe each measure that got worse by more than `limit`, in its own unit.

    Raises:
        InputError: If none did, but some file or task could not have, whatever the model had lost.
    """
    failed = [change for change in changes if not change.loss <= limit + _ROUNDING]
    if failed:
        return [_described(change, limit) for change in failed]
    sources = dict.fromkeys(change.source for change in changes if change.is_old)
    if not sources:
        raise InputError("--fail-above could judge nothing. Give --old-data, --questions or --tasks.")
    judged = {change.source for change in changes if change.is_old and change.most > limit + _ROUNDING}
    if unjudged := [source for source in sources if source not in judged]:
        raise InputError(
            f"--fail-above could not judge {listed(unjudged)}: the base model scores no more than {limit:g} there, so "
            "no loss could exceed that. Give a lower limit, such as 0.05 for five points, or data on which the base "
            "model does better."
        )
    return []


def _described(change: Change, limit: float) -> str:
    if math.isnan(change.loss):
        return f"{change.source} could not be scored."
    return f"{change.source} got worse by {change.loss:.3f} ({change.unit}), which is above {limit:g}."
