"""A model's scores on held-out data, example by example, and the shares of loss and gain that follow from them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from pentimento.common.intervals import student_factor
from pentimento.common.resampling import Estimate, independent_mean, pooled
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.metrics import metrics_for
from pentimento.finetuning.metrics.accuracy import Accuracy
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import Blend, Precision, WeightVersions

BEFORE, AFTER = "the old model", "the fine-tuned model"
Scores: TypeAlias = list[dict[str, np.ndarray]]
"""For each old corpus and then the new: by a measure's key, the sum of each example's scores."""
Scorer: TypeAlias = Callable[[str, Blend], Scores]
EXACT = "exact"
"""Beside the measures, for answers: 1 for each one that greedy generation gives to the letter."""
_SHORT, _SOME = 48, 0.1


@torch.no_grad()
def scored(predictor: Predictor, corpus: Corpus, measures: Sequence[Metric], head: LinearHead | None = None) -> Tensors:
    """One entry of `Scores`. `head` stands in for the model's own. It may work in bfloat16."""
    all_of = {each.key: each for each in measures} | ({EXACT: Accuracy()} if _has_short_answers(corpus) else {})
    head, examples, found = head or predictor.head, [], {key: list[np.ndarray]() for key in all_of}
    with cached_bf16_weights(predictor, corpus.longest), autocast_bf16(predictor.model):
        for batch in corpus.batches():
            states = predictor.hidden_states(batch)
            examples.append(batch.examples)
            for key, measure in all_of.items():
                found[key].append(measure.score(head, states, batch.targets.to(states.device)).cpu().double().numpy())
    sums = {key: all_of[key].sums(corpus, np.concatenate(examples), np.concatenate(found[key])) for key in all_of}
    sums |= {EXACT: (sums[EXACT] == corpus.n_targets).astype(float)} if EXACT in sums else {}
    return {key: torch.from_numpy(each) for key, each in sums.items()}


def is_exact(tuned: Mapping[str, Any]) -> bool:
    """From the fine-tuned model's scores on the new data, whether that task has exact answers."""
    return EXACT in tuned and float(tuned[EXACT].mean()) >= _SOME


def _has_short_answers(corpus: Corpus) -> bool:
    return corpus.chats and np.median(corpus.n_targets) <= _SHORT


@dataclass(frozen=True)
class HeldOut:
    """One part of every data set. Its scores are kept in `cache`."""

    old: Sequence[Corpus]
    new: Corpus
    cache: DiskCache
    seed: int

    def score_old_model(self, predictor: Callable[[], Predictor]) -> None:
        """On old data the old model speaks for itself, since the new one may have more tokens or another head."""
        for at, corpus in enumerate(self.old):
            self.cache.get_or_compute(f"{BEFORE} {at}", lambda: scored(predictor(), corpus, metrics_for(corpus)))  # noqa: B023

    def score(
        self, name: str, blend: Blend, weights: WeightVersions, old_head: LinearHead | None, saved: Precision
    ) -> Scores:
        """A repair is scored as it would be saved: rounded to the types `saved`."""
        load = functools.cache(partial(weights.load, blend, rounded=None if name in (BEFORE, AFTER) else saved))

        def measured(corpus: Corpus) -> Tensors:
            load()
            return scored(weights.predictor, corpus, metrics_for(corpus), None if corpus is self.new else old_head)

        found = (
            self.cache.get_or_compute(f"{name} {at}", partial(measured, c))
            for at, c in enumerate([*self.old, self.new])
        )
        return [{key: values.numpy().copy() for key, values in each.items()} for each in found]

    def measures(self, rank: int) -> list[Metric]:
        """For each corpus, its measure of that rank, or its last. The first is reported, and the last is the loss."""
        return [several[min(rank, len(several) - 1)] for several in map(metrics_for, [*self.old, self.new])]

    @property
    def other_ranks(self) -> range:
        """Those of the measures before the loss."""
        return range(max(len(metrics_for(each)) for each in [*self.old, self.new]) - 1)

    def costs(self, scores: Scores, rank: int = -1) -> list[np.ndarray]:
        """With the sign that makes lower better."""
        return [-each.terms.sign * found[each.key] for found, each in zip(scores, self.measures(rank), strict=True)]

    def means(self, sums: Sequence[np.ndarray]) -> list[float]:
        """For each corpus."""
        return [each.sum() / corpus.n_targets.sum() for each, corpus in zip(sums, [*self.old, self.new], strict=True)]

    def on_old(self, sums: Sequence[np.ndarray]) -> Estimate:
        """The mean of a quantity that is given for each example of each corpus. All old corpora count alike."""
        return pooled([corpus.mean([each], self.seed) for each, corpus in zip(sums[:-1], self.old, strict=True)])

    def on_new(self, sums: Sequence[np.ndarray]) -> Estimate:
        return self.new.mean([sums[-1]], self.seed)

    def worse_on_old(self, ours: Scores, theirs: Scores) -> list[str]:
        """Name the old corpora on which one model is clearly worse than another, by their reported measure."""
        rises = less(self.costs(ours, 0), self.costs(theirs, 0))
        estimates = {
            corpus.name: corpus.mean([rise], self.seed) for corpus, rise in zip(self.old, rises[:-1], strict=True)
        }
        return [name for name, rise in estimates.items() if is_clearly_positive(rise)]

    def shares(self, before: Scores, after: Scores, ours: Scores) -> np.ndarray:
        """(2, 3): the share of the old loss won back, and of the gain kept, each with the ends of its 95% interval."""
        old, finetuned, repaired = (self.costs(each, 0) for each in (before, after, ours))
        won_back = share_with_interval(self.on_old, part=less(finetuned, repaired), whole=less(finetuned, old))
        kept = share_with_interval(self.on_new, part=less(old, repaired), whole=less(old, finetuned))
        return np.array([won_back, kept])


class Parts(NamedTuple):
    """Candidates are fitted on one part of the data, chosen on a second, and reported on a third."""

    fit: HeldOut
    choose: HeldOut
    report: HeldOut


def is_clearly_positive(estimate: Estimate) -> bool:
    """Tell whether its 95% interval lies above zero, by more than rounding."""
    return bool(estimate.interval()[0, 0] > 1e-6)


def share_of(part: np.ndarray, whole: np.ndarray) -> list[float]:
    """Σ `part` / Σ `whole`, for differences of 0s and 1s, with the ends of its 95% interval.

    The interval allows for one more example that differs, or it would have no width where all agree.
    """
    share, low, high = share_with_interval(lambda values: independent_mean(values[0]), [part], [whole])
    more = student_factor(len(part) - 1) / max(whole.sum(), 1)
    return [share, share - np.hypot(share - low, more), share + np.hypot(high - share, more)]


def less(ones: Sequence[np.ndarray], others: Sequence[np.ndarray], times: float = 1.0) -> list[np.ndarray]:
    """`ones` − `times` · `others`, corpus by corpus."""
    return [one - times * other for one, other in zip(ones, others, strict=True)]


def share_with_interval(
    mean: Callable[[list[np.ndarray]], Estimate], part: list[np.ndarray], whole: list[np.ndarray]
) -> list[float]:
    """With its interval, by the delta method. It is NaN unless the whole is clearly above 0."""
    if not (size := mean(whole)).interval()[0, 0] > 0:
        return [np.nan] * 3
    share = (mean(part).value / size.value).item()
    return [share, *(share + mean(less(part, whole, share)).interval()[0] / size.value)]
