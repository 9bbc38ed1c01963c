"""Repair a model that was trained on preferences, as by DPO.

Such training need not make the chosen responses likelier. It widens their lead over the rejected ones, so the gain that
a repair must retain is in ranking the pairs. The same rows may also have served plain fine-tuning on their chosen
responses.
"""

from collections.abc import Callable
from dataclasses import replace

from pentimento.finetuning.data.corpus import Corpus, concatenate
from pentimento.finetuning.distill.scoring import BASE_NAME, FINETUNED_NAME, Scores, Split, Splits
from pentimento.finetuning.metrics.loss import PREFERENCES, Loss
from pentimento.finetuning.models.weights import BASE, FINETUNED, Blend


def lowered_rejected_responses(splits: Splits, score: Callable[[Split, str, Blend], Scores]) -> bool:
    """Tell whether most rows are pairs, and fine-tuning made their rejected responses less likely."""
    if any(2 * len(_select_pairs(split.new)) <= len(split.new) for split in splits):
        return False
    validation = splits.validation
    rejected = replace(validation, old=[], new=validation.new.select_rejected(), cache=validation.cache / "rejected")
    (base_scores,) = score(rejected, BASE_NAME, BASE)
    (finetuned_scores,) = score(rejected, FINETUNED_NAME, FINETUNED)
    return bool(finetuned_scores[Loss.key].sum() > base_scores[Loss.key].sum())


def as_preferences(splits: Splits) -> Splits:
    """Score the held-out pairs by their ranking, and follow the fine-tuned model on both responses of the others."""
    train = splits.train.new
    both = concatenate([train, train.select_rejected()])
    by_document = sorted(range(len(both)), key=lambda index: both.document_indices[index])
    validation, test = (
        replace(split, new=replace(_select_pairs(split.new), task=PREFERENCES))
        for split in (splits.validation, splits.test)
    )
    return Splits(replace(splits.train, new=both.select(by_document)), validation, test)


def _select_pairs(corpus: Corpus) -> Corpus:
    return corpus.select(index for index, example in enumerate(corpus.examples) if example.rejected)
