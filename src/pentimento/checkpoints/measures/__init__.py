"""How each example is scored. A measure knows no kind of model, only what its targets are."""

from pentimento.checkpoints.measures.accuracy import Accuracy
from pentimento.checkpoints.measures.base import Measure
from pentimento.checkpoints.measures.loss import Loss
from pentimento.checkpoints.measures.recall import Recall

MEASURES: list[Measure] = [Accuracy(), Recall(), Loss()]
"""Of those that suit a model, results are in the first. A repair searches by the last, and must satisfy them all."""
