"""What models are trained by: cross-entropy, and squared error."""

from torch import Tensor
from torch.nn import functional

from pentimento.common.terms import Terms
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.models.head import LinearHead


class Loss(Metric):
    key = "loss"
    terms = Terms(
        objective="language", unit="nats a token", group="token", loss="cross-entropy", higher_is_better=False
    )
    suits = ("tokens", "masked", "classes", "tags", "entities")

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return head.losses(states, targets)


class BinaryLoss(Metric):
    key = "loss"
    terms = Terms(objective="binary", unit="nats a label", group="label", loss="cross-entropy", higher_is_better=False)
    suits = ("labels", "shares")

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(head.logits(states), targets, reduction="none").mean(1)


class SquaredError(Metric):
    key = "loss"
    terms = Terms(objective="error", unit="squared error", group="output", loss="squared error", higher_is_better=False)
    suits = ("numbers",)

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return (head.logits(states) - targets).square().mean(1)
