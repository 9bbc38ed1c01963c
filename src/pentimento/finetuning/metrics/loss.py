"""The losses by which models are trained: cross-entropy and squared error."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

from pentimento.common.terms import Terms
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.models.head import LinearHead

# The task of a corpus whose examples are scored against their rejected responses.
PREFERENCES = "preferences"
# The default of TRL and LLaMA-Factory.
_DPO_BETA = 0.1


class Loss(Metric):
    """The cross-entropy of the right token or class, in nats."""

    key = "loss"
    terms = Terms(
        objective="language", unit="nats a token", group="token", loss="cross-entropy", higher_is_better=False
    )
    suits: Collection[str] = ("tokens", "masked", "classes", "tags", "entities")

    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        return head.losses(hidden_states, targets)


class PreferenceLoss(Loss):
    """The loss of ranking a pair's chosen response above its rejected one: −log σ(β · margin), as in DPO.

    The margin is the difference of their log-probabilities. DPO goes on widening margins that already decide, which
    this loss hardly rewards. It has no reference model, so that it can score the base model too.
    """

    key = "preference"
    terms = Terms(
        objective="preference", unit="preference loss", group="token", loss="cross-entropy", higher_is_better=False
    )
    suits = (PREFERENCES,)

    @staticmethod
    def sum_by_pair(corpus: Corpus, margins: Tensor) -> Tensor:
        """Return sums in which, as in a `PooledMetric`, each pair counts alike whatever its length."""
        losses = functional.softplus(-_DPO_BETA * margins)
        n_targets = torch.from_numpy(corpus.n_targets).to(losses)
        return n_targets * losses.mean() + n_targets.mean() * (losses - losses.mean())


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
