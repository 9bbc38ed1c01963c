"""The losses by which models are trained: cross-entropy and squared error."""

from torch import Tensor
from torch.nn import functional

from pentimento.common.terms import Terms
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.models.head import LinearHead


class Loss(Metric):
    """The cross-entropy of the right token or class, in nats."""

    key = "loss"
    terms = Terms(
        objective="language", unit="nats a token", group="token", loss="cross-entropy", higher_is_better=False
    )
    suits = ("tokens", "masked", "classes", "tags", "entities")

    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        return head.losses(hidden_states, targets)


class BinaryLoss(Metric):
    """The binary cross-entropy, in nats, averaged over the head's outputs."""

    key = "loss"
    terms = Terms(objective="binary", unit="nats a label", group="label", loss="cross-entropy", higher_is_better=False)
    suits = ("labels", "shares")

    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        logits = head.logits(hidden_states)  # (n_examples, n_outputs)
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(dim=1)


class SquaredError(Metric):
    """The squared error, averaged over the head's outputs."""

    key = "loss"
    terms = Terms(objective="error", unit="squared error", group="output", loss="squared error", higher_is_better=False)
    suits = ("numbers",)

    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        errors = head.logits(hidden_states) - targets  # (n_examples, n_outputs)
        return errors.square().mean(dim=1)
