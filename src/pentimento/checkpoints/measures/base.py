"""What a measure must do."""

from collections.abc import Collection
from typing import Protocol

from torch import Tensor

from pentimento.checkpoints.models.head import LinearHead
from pentimento.core.terms import Terms


class Measure(Protocol):
    """A score that is a mean over targets.

    Attributes:
        key: Its name in stored work.
        terms: Its unit, and whether higher is better.
        suits: The `targets` of the kinds that it can score.
    """

    key: str
    terms: Terms
    suits: Collection[str]

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        """(targets,): each one's score if `head` reads its state. A target is the number of the head's right row."""
