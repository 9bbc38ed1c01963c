"""Whether a query's document is among the first that it finds. The head's rows are the documents."""

import torch
from torch import Tensor

from pentimento.common.terms import Terms
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.models.head import LinearHead


class RecallAtK(Metric):
    key = "recall"
    terms = Terms(objective="retrieval", unit="recall@10", group="document", loss="rank", percent=True)
    suits = ("documents",)

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return (ranks(head, states, targets) < 10).float()


def ranks(index: LinearHead, queries: Tensor, answers: Tensor) -> Tensor:
    """How many other documents score at least as high as the right one. So a collapsed model finds nothing."""
    found = []
    for some, right in zip(queries.split(512), answers.split(512), strict=True):
        scores = index.logits(some)
        found.append((scores >= scores.gather(1, right[:, None])).sum(1) - 1)
    return torch.cat(found)
