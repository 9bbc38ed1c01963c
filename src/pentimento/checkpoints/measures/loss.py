"""Cross-entropy."""

from torch import Tensor

from pentimento.checkpoints.measures.base import Measure
from pentimento.checkpoints.models.head import LinearHead
from pentimento.core.terms import Terms


class Loss(Measure):
    key = "loss"
    terms = Terms(
        objective="language", unit="nats a token", group="token", loss="cross-entropy", higher_is_better=False
    )
    suits = ("tokens", "classes")

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return head.losses(states, targets)
