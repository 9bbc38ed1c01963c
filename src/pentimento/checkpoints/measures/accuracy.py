"""Whether the likeliest class is the right one."""

from collections.abc import Collection

from torch import Tensor

from pentimento.checkpoints.models.head import LinearHead
from pentimento.core.terms import ACCURACY


class Accuracy:
    key = "right"
    terms = ACCURACY
    suits: Collection[str] = ("classes",)

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return (head.logits(states).argmax(1) == targets).float()
