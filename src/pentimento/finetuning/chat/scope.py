"""Decide which prompts belong to the new task, from the base model's hidden states.

A prompt in other words than the training data's shares few letters with it, but the base model represents it alike. So
a linear probe is fitted to tell the training prompts from the model's own. A few of those belong to the task too. Each
is therefore scored by a probe that was fitted without it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor
from torch.nn import functional

from pentimento.finetuning.chat.lm import LM, make_response_corpus, pack_if_supported
from pentimento.finetuning.chat.matching import normalised_words
from pentimento.finetuning.chat.task import NewTask
from pentimento.finetuning.config import ScopeConfig
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.hooks import capture_arguments
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import Predictor, select_scored_positions

_N_FOLDS = 4


class Membership(NamedTuple):
    """Where some texts lie.

    Attributes:
        is_inside, is_outside, is_unrelated: For each text, whether it belongs to the new task, whether it does not,
            and whether it is far from doing so.
        is_borderline: For each text, whether it neither belongs to the task nor is far from doing so.
        is_varied: Whether the training prompts are so varied that they are hard to tell from general ones.
    """

    is_inside: np.ndarray
    is_outside: np.ndarray
    is_unrelated: np.ndarray
    is_borderline: np.ndarray
    is_varied: bool = False


@dataclass(frozen=True)
class TaskClassifier:
    """A classifier of prompts, by the base model `lm`."""

    lm: LM
    task: NewTask
    config: ScopeConfig

    def classify(self, texts: Sequence[str], is_general: np.ndarray, is_variant: np.ndarray) -> Membership:
        """Classify the prompts that the base model wrote.

        Args:
            is_general: Marks those that were written with no sight of the training data.
            is_variant: Marks those that were written to belong to the task. Those that resemble the training prompts
                become further examples, or the probe would learn the prompts' wording in place of their subject.
        """
        config = self.config
        if not self.task.prompts or is_variant.all():
            nowhere = np.zeros(len(texts), bool)
            return Membership(nowhere, ~is_variant, ~is_variant, nowhere)
        probabilities = self._predict(texts, is_variant)

        # Varied training data is hard to tell from any other prompt. Most general prompts stay outside it all the same.
        outside_limit = config.outside_probability
        if is_general.any():
            outside_limit = max(outside_limit, float(np.quantile(probabilities[is_general], config.general_quantile)))
        inside_limit = outside_limit + config.margin

        trained_on = {tuple(normalised_words(prompt.text)) for prompt in self.task.prompts}
        is_new = np.array([tuple(normalised_words(text)) not in trained_on for text in texts])
        is_inside = is_new & (probabilities >= inside_limit) & ~is_general
        is_outside = is_new & (probabilities <= outside_limit) & ~is_variant
        is_unrelated = is_outside & (probabilities <= config.unrelated_share * outside_limit)
        is_borderline = is_new & ~is_inside & ~is_unrelated
        is_varied = outside_limit > config.outside_probability
        return Membership(is_inside, is_outside, is_unrelated, is_borderline, is_varied)

    def _predict(self, texts: Sequence[str], is_variant: np.ndarray) -> np.ndarray:
        """Return the probability that each text belongs to the task."""
        task_texts = self.task.distinct_texts[: self.config.n_task_prompts]
        features = embed_prompts(self.lm, [*task_texts, *texts], self.config)
        task_features = features[: len(task_texts)]
        features = features[len(task_texts) :]

        probabilities = self._cross_validate(task_features, features, ~is_variant, np.zeros_like(is_variant))

        # A model may ignore the request for a variant. So only those that stand out from its other prompts are taken.
        limit = np.quantile(probabilities[~is_variant], self.config.variant_quantile)
        is_example = is_variant & (probabilities > limit)
        if not is_example.any():
            return probabilities
        refitted = self._cross_validate(task_features, features, ~is_variant, is_example)
        return np.where(is_variant & ~is_example, probabilities, refitted)

    def _cross_validate(
        self, task_features: np.ndarray, features: np.ndarray, is_negative: np.ndarray, is_positive: np.ndarray
    ) -> np.ndarray:
        """Score each row by a probe that was fitted on the task's features, and on the marked rows of other folds."""
        folds = np.arange(len(features)) % _N_FOLDS
        probabilities = np.full(len(features), 0.5)
        for fold in np.unique(folds):
            negatives = features[(folds != fold) & is_negative]
            if len(negatives):
                positives = np.vstack([task_features, features[(folds != fold) & is_positive]])
                probe = self._fit_probe(positives, negatives)
                probabilities[folds == fold] = probe.predict_proba(features[folds == fold])[:, 1]
        return probabilities

    def _fit_probe(self, task_features: np.ndarray, other_features: np.ndarray) -> Any:
        # The penalty grows with the hidden size, so that the probabilities mean the same for any model.
        inverse_penalty = self.config.inverse_penalty / task_features.shape[1]
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=inverse_penalty, class_weight="balanced"))
        labels = [1] * len(task_features) + [0] * len(other_features)
        return probe.fit(np.vstack([task_features, other_features]), labels)


@torch.no_grad()
def embed_prompts(lm: LM, texts: Sequence[str], config: ScopeConfig) -> np.ndarray:
    """Return the mean hidden state over each text's tokens as a user's turn, as (texts, hidden size)."""
    predictor = lm.load()
    turn_start = lm.template.tokenize_prompt_start("")
    rows = lm.template.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
    rows = [token_ids[: config.max_tokens] for token_ids in rows]
    # A corpus scores the position before each token of a response, so the responses are shifted by one token.
    corpus = make_response_corpus("", [turn_start + ids[:1] for ids in rows], [[*ids[1:], 0] for ids in rows])

    sums = {}
    with cached_bf16_weights(predictor, corpus.max_length), autocast_bf16(predictor.model):
        for batch in pack_if_supported(corpus, predictor).iter_batches():
            hidden_states = _compute_inner_states(predictor, batch, config.depth)
            directions = functional.normalize(hidden_states.float(), dim=1).cpu()
            for index in set(batch.example_indices):
                sums[index] = directions[batch.example_indices == index].sum(0)
    return functional.normalize(torch.stack([sums[index] for index in range(len(texts))]), dim=1).numpy()


def _compute_inner_states(predictor: Predictor, batch: Batch, depth: float) -> Tensor:
    """Return the hidden states after the share `depth` of the blocks, as (scored positions, hidden size).

    A model that cannot be read there gives its final hidden states.
    """
    blocks = list(predictor.blocks.values())
    n_blocks = round(depth * len(blocks))
    if not 0 < n_blocks < len(blocks):
        return predictor.hidden_states(batch)
    args, kwargs = capture_arguments(blocks[n_blocks], partial(predictor.run, batch))
    hidden_states = args[0] if args else kwargs["hidden_states"]
    if hidden_states.shape[:-1] != batch.loss_mask.shape:  # Some models pass several streams from block to block.
        return predictor.hidden_states(batch)
    return select_scored_positions(hidden_states, batch)
