"""F1 over whole entities, which seqeval finds."""

import numpy as np
from seqeval.metrics.sequence_labeling import get_entities
from torch import Tensor

from pentimento.common.terms import Terms
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.metrics.base import PooledMetric, quotient
from pentimento.finetuning.models.head import LinearHead


class EntityF1(PooledMetric):
    """A class that the corpus does not know counts as O, since nobody marked such entities in it."""

    key = "f1"
    terms = Terms(objective="entities", unit="entity F1", group="class", loss="cross-entropy", percent=True)
    suits = ("entities",)
    summarise = staticmethod(quotient)

    def score(self, head: LinearHead, states: Tensor, targets: Tensor) -> Tensor:
        return head.logits(states).argmax(1).float()

    def tallies(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        names, ends = np.array([*corpus.classes, "O"]), corpus.n_targets.cumsum()[:-1]
        rows = (np.split(names[each.astype(int).clip(max=len(names) - 1)], ends) for each in (scores, corpus.wanted))
        said, true = ([{*get_entities(tags.tolist())} for tags in each] for each in rows)
        return np.array([(2 * len(one & other), len(one) + len(other)) for one, other in zip(said, true, strict=True)])
