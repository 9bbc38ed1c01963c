"""How each example is scored. A measure knows no kind of model, only what its targets are."""

from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.metrics.accuracy import Accuracy
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.metrics.columns import Explained, Matthews
from pentimento.finetuning.metrics.entities import EntityF1
from pentimento.finetuning.metrics.loss import BinaryLoss, Loss, SquaredError
from pentimento.finetuning.metrics.ranking import RankingLoss, ReciprocalRank
from pentimento.finetuning.metrics.recall import RecallAtK

METRICS: list[Metric] = [Accuracy(), RecallAtK(), EntityF1(), ReciprocalRank(), Explained(), Matthews()]
METRICS += [Loss(), BinaryLoss(), SquaredError(), RankingLoss()]
"""Of those that suit a corpus, results are in the first. A repair searches by the last, and must satisfy them all."""


def metrics_for(corpus: Corpus) -> list[Metric]:
    return [each for each in METRICS if corpus.task in each.suits]
