"""Whether the likeliest class is the right one."""

from torch import Tensor

from pentimento.checkpoints.measures.base import Measure
from pentimento.checkpoints.models.head import LinearHead
from pentimento.core.terms import ACCURACY


class Accuracy(Measure):
    key = "right"
    terms = ACCURACY
    suits = ("classes", "tags")

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return (head.logits(states).argmax(1) == targets).float()
