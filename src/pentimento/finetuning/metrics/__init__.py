"""The metrics by which models are scored.

A metric knows nothing about kinds of model. It is matched to a corpus by the corpus's `task`, which says what the
targets stand for.
"""

from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.metrics.classification import Accuracy, EntityF1, MatthewsCorrelation, R2Score
from pentimento.finetuning.metrics.loss import BinaryLoss, Loss, PreferenceLoss, SquaredError
from pentimento.finetuning.metrics.ranking import RankingLoss, RecallAtK, ReciprocalRank

# The order matters. Of the metrics that suit a corpus, results are reported in the first. A repair searches by the
# last, which is a loss, and must satisfy them all.
METRICS: list[Metric] = [
    Accuracy(),
    RecallAtK(),
    EntityF1(),
    ReciprocalRank(),
    R2Score(),
    MatthewsCorrelation(),
    Loss(),
    PreferenceLoss(),
    BinaryLoss(),
    SquaredError(),
    RankingLoss(),
]


def get_metrics(corpus: Corpus) -> list[Metric]:
    """Return the metrics that can score `corpus`, in the order of `METRICS`."""
    return [metric for metric in METRICS if corpus.task in metric.suits]
