"""A classifier's other repair: a head of its own for the old task, on a network that is left as it is."""

import numpy as np
import torch
from torch import Tensor

from pentimento.finetuning.data.corpus import Corpus, concatenate
from pentimento.finetuning.distill.scoring import REPORTED, Splits
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor


def fit_old_task_head(predictor: Predictor, base_head: LinearHead, splits: Splits) -> tuple[LinearHead, list[float]]:
    """Fit a linear probe for the old task, and keep the base model's head instead if it validates as well.

    Returns the head, and its score on each old corpus of the test split.
    """
    metric = splits.train.metrics(REPORTED)[0]

    def score_heads(corpus: Corpus, heads: list[LinearHead]) -> np.ndarray:
        hidden_states, labels, example_indices = _collect_features(predictor, corpus)
        scores = [metric.score(head, hidden_states, labels).cpu().double().numpy() for head in heads]
        return np.array(
            [metric.sum_by_example(corpus, example_indices, values).sum() / len(labels) for values in scores]
        )

    hidden_states, labels, _ = _collect_features(predictor, concatenate(splits.train.old))
    heads = [base_head, base_head.fit_probe(hidden_states, labels, splits.train.seed)]
    validation_scores = score_heads(concatenate(splits.validation.old), heads)
    best = heads[np.argmax(metric.terms.sign * validation_scores)]
    return best, [score_heads(corpus, [best]).item() for corpus in splits.test.old]


def _collect_features(predictor: Predictor, corpus: Corpus) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return every target's hidden state, its label, and the index of its example."""
    hidden_states = []
    labels = []
    example_indices = []
    for batch in corpus.iter_batches():
        hidden_states.append(predictor.hidden_states(batch))
        labels.append(batch.targets)
        example_indices.append(batch.example_indices)
    return torch.cat(hidden_states), torch.cat(labels).to(hidden_states[0].device), np.concatenate(example_indices)
