"""The metrics of classifiers: accuracy, entity F1, Matthews correlation and, for a regression head, R²."""

import numpy as np
from scipy.special import expit
from torch import Tensor

from pentimento.common import require
from pentimento.common.linear import Readout
from pentimento.common.objectives import OBJECTIVES
from pentimento.common.terms import ACCURACY, Terms
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.metrics.base import Metric, PooledMetric, divide_or_zero
from pentimento.finetuning.models.head import LinearHead


class Accuracy(Metric):
    """The share of targets whose most likely class is the right one."""

    key = "right"
    terms = ACCURACY
    suits = ("classes", "tags")

    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        predicted_ids = head.logits(hidden_states).argmax(dim=1)
        return (predicted_ids == targets).float()


class EntityF1(PooledMetric):
    """The micro-averaged F1 score over whole entities, as seqeval finds them."""

    key = "f1"
    terms = Terms(objective="entities", unit="entity F1", group="class", loss="cross-entropy", percent=True)
    suits = ("entities",)

    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        """Return the predicted label id of each word."""
        return head.logits(hidden_states).argmax(dim=1).float()

    def compute_statistics(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        """Count, for each example, the numerator and the denominator of F1 = 2 TP / (predicted + true)."""
        predicted_entities = _find_entities(corpus, scores)
        true_entities = _find_entities(corpus, corpus.all_targets)
        counts = []
        for predicted, true in zip(predicted_entities, true_entities, strict=True):
            n_true_positives = len(predicted & true)
            counts.append((2 * n_true_positives, len(predicted) + len(true)))
        return np.array(counts)

    def aggregate(self, means: np.ndarray) -> np.ndarray:
        return divide_or_zero(means[:, 0], means[:, 1])


def _find_entities(corpus: Corpus, label_ids: np.ndarray) -> list[set[tuple[str, int, int]]]:
    """Find each example's entities, as (type, start, end), from the label ids of all words in the corpus."""
    require("seqeval", "transformers")
    from seqeval.metrics.sequence_labeling import get_entities

    # A class that the corpus does not know counts as O, since nobody marked such entities in it.
    tag_names = np.array([*corpus.class_names, "O"])
    tags = tag_names[label_ids.astype(int).clip(max=len(corpus.class_names))]
    example_boundaries = corpus.n_targets.cumsum()[:-1]
    return [set(get_entities(example_tags.tolist())) for example_tags in np.split(tags, example_boundaries)]


class _ObjectiveMetric(PooledMetric):
    """A metric that one of `OBJECTIVES` computes, so that it is the same for checkpoints as for recorded runs.

    Its `key` is the objective's name.
    """

    def __init__(self) -> None:
        self._objective = OBJECTIVES[self.key]
        self.terms = self._objective.terms

    def score(self, head: LinearHead, hidden_states: Tensor, targets: Tensor) -> Tensor:
        """Return the logits, of shape (n_examples, n_outputs)."""
        return head.logits(hidden_states)

    def compute_statistics(self, corpus: Corpus, scores: np.ndarray) -> np.ndarray:
        # Where the labels are shares between 0 and 1, the head gives their logits.
        outputs = expit(scores) if corpus.task == "shares" else scores
        # An objective applies a head to features. These are outputs already, so it is given the identity.
        n_outputs = scores.shape[1]
        identity_head = Readout(np.eye(n_outputs), np.zeros(n_outputs), np.arange(n_outputs))
        return self._objective.compute_statistics(identity_head, outputs, self._objective.read(corpus.all_targets))

    def aggregate(self, means: np.ndarray) -> np.ndarray:
        return self._objective.summarise(means)


class R2Score(_ObjectiveMetric):
    """The coefficient of determination, R², of a regression head."""

    key = "regression"
    suits = ("numbers", "shares")


class MatthewsCorrelation(_ObjectiveMetric):
    """The Matthews correlation coefficient of a multi-label head, averaged over its labels."""

    key = "multilabel"
    suits = ("labels",)
