"""Whether the likeliest class is the right one."""

from torch import Tensor

from pentimento.common.terms import ACCURACY
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.models.head import LinearHead


class Accuracy(Metric):
    key = "right"
    terms = ACCURACY
    suits = ("classes", "tags")

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return (head.logits(states).argmax(1) == targets).float()
