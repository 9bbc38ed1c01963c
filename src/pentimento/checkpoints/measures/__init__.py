"""How each example is scored. A measure knows no kind of model, only what its targets are."""

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.measures.accuracy import Accuracy
from pentimento.checkpoints.measures.base import Measure
from pentimento.checkpoints.measures.columns import Explained, Matthews
from pentimento.checkpoints.measures.entities import EntityF1
from pentimento.checkpoints.measures.loss import BinaryLoss, Loss, SquaredError
from pentimento.checkpoints.measures.ranking import RankingLoss, ReciprocalRank
from pentimento.checkpoints.measures.recall import Recall

MEASURES: list[Measure] = [Accuracy(), Recall(), EntityF1(), ReciprocalRank(), Explained(), Matthews()]
MEASURES += [Loss(), BinaryLoss(), SquaredError(), RankingLoss()]
"""Of those that suit a corpus, results are in the first. A repair searches by the last, and must satisfy them all."""


def measures_of(corpus: Corpus) -> list[Measure]:
    return [each for each in MEASURES if corpus.task in each.suits]
