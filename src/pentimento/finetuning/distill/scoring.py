"""Score a model on the splits of the data, example by example, and estimate how much was recovered and retained."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from pentimento.common.intervals import t_critical_value
from pentimento.common.resampling import Estimate, independent_mean, pool_estimates
from pentimento.common.results import make_interval_variables
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.metrics import get_metrics
from pentimento.finetuning.metrics.base import Metric
from pentimento.finetuning.metrics.classification import Accuracy
from pentimento.finetuning.metrics.loss import PREFERENCES, Loss, PreferenceLoss
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.precision import autocast_bf16, cached_bf16_weights
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.processes import get_processes

# The names of the two given models among a repair's candidates, as results store them.
BASE_NAME = "the old model"
FINETUNED_NAME = "the fine-tuned model"

# One model's scores: for each old corpus and then the new one, each example's summed score, by the metric's key.
Scores: TypeAlias = list[dict[str, np.ndarray]]
# One number for each example, in each old corpus and then the new one.
PerExample: TypeAlias = list[np.ndarray]

# A corpus has one or more metrics. The first is reported, and the last is its loss.
REPORTED = 0
LOSS = -1

# The key of one more score, for chats: 1 if greedy decoding gives the data's response exactly.
EXACT_MATCH = "exact"
# A task has exact answers if their median length is at most this, and the fine-tuned model gives this share of them.
_MAX_EXACT_TOKENS = 48
_MIN_EXACT_MATCH = 0.1


@torch.no_grad()
def score_corpus(
    predictor: Predictor, corpus: Corpus, metrics: Sequence[Metric], head: LinearHead | None = None
) -> Tensors:
    """Return each example's summed score, by the metric's key. `head` replaces the model's own."""
    if corpus.task == PREFERENCES:
        chosen = replace(corpus, task="tokens")
        chosen_losses = score_corpus(predictor, chosen, [Loss()], head)[Loss.key]
        rejected_losses = score_corpus(predictor, chosen.select_rejected(), [Loss()], head)[Loss.key]
        return {PreferenceLoss.key: PreferenceLoss.sum_by_pair(corpus, rejected_losses - chosen_losses)}

    by_key = {metric.key: metric for metric in metrics}
    if corpus.has_prompts and np.median(corpus.n_targets) <= _MAX_EXACT_TOKENS:
        by_key[EXACT_MATCH] = Accuracy()
    head = head or predictor.head

    def score_batch(indices: list[int]) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        batch = corpus.make_batch(indices)
        hidden_states = predictor.hidden_states(batch)
        targets = batch.targets.to(hidden_states.device)
        scores = {key: metric.score(head, hidden_states, targets) for key, metric in by_key.items()}
        return batch.example_indices, {key: values.cpu().double().numpy() for key, values in scores.items()}

    with cached_bf16_weights(predictor, corpus.max_length), autocast_bf16(predictor.model):
        scored = get_processes().map(lambda batches: list(map(score_batch, batches)), corpus.plan_batches())

    example_indices = np.concatenate([indices for indices, _ in scored])
    sums = {}
    for key, metric in by_key.items():
        target_scores = np.concatenate([scores[key] for _, scores in scored])
        sums[key] = metric.sum_by_example(corpus, example_indices, target_scores)
    if EXACT_MATCH in sums:  # Greedy decoding gives a response if each of its tokens is the likeliest.
        sums[EXACT_MATCH] = (sums[EXACT_MATCH] == corpus.n_targets).astype(float)
    return {key: torch.from_numpy(values) for key, values in sums.items()}


def has_exact_answers(finetuned_scores: Mapping[str, Any]) -> bool:
    """Tell from the fine-tuned model's scores on the new data whether exact match is worth measuring there."""
    return EXACT_MATCH in finetuned_scores and float(finetuned_scores[EXACT_MATCH].mean()) >= _MIN_EXACT_MATCH


@dataclass(frozen=True)
class Split:
    """The train, validation or test rows of every data set. Their scores are cached by the model's name."""

    old: Sequence[Corpus]
    new: Corpus
    cache: DiskCache
    seed: int

    @property
    def corpora(self) -> list[Corpus]:
        return [*self.old, self.new]

    def score_base_model(self, load_base: Callable[[], Predictor]) -> None:
        """Score the base model itself on old data, since the fine-tuned one may have more tokens or another head."""
        for index, corpus in enumerate(self.old):
            self._score_corpus(f"{BASE_NAME} {index}", load_base, corpus, None)

    def score(self, name: str, load: Callable[[], Predictor], old_head: LinearHead | None) -> Scores:
        """Score a model on every corpus. On old data, `old_head` replaces its own."""
        load_once = functools.cache(load)
        scores = []
        for index, corpus in enumerate(self.corpora):
            head = old_head if index < len(self.old) else None
            tensors = self._score_corpus(f"{name} {index}", load_once, corpus, head)
            scores.append({key: values.numpy().copy() for key, values in tensors.items()})
        return scores

    def _score_corpus(
        self, key: str, load: Callable[[], Predictor], corpus: Corpus, head: LinearHead | None
    ) -> Tensors:
        return self.cache.get_or_compute(key, lambda: score_corpus(load(), corpus, get_metrics(corpus), head))

    def metrics(self, position: int) -> list[Metric]:
        """Return each corpus's metric at this position, such as `REPORTED` or `LOSS`; or its last, if it has fewer."""
        return [metrics[min(position, len(metrics) - 1)] for metrics in map(get_metrics, self.corpora)]

    @property
    def positions_before_loss(self) -> range:
        return range(max(len(get_metrics(corpus)) for corpus in self.corpora) - 1)

    def costs(self, scores: Scores, position: int = LOSS) -> PerExample:
        """Return the scores in one metric, with the sign that makes lower better."""
        pairs = zip(scores, self.metrics(position), strict=True)
        return [-metric.terms.sign * corpus_scores[metric.key] for corpus_scores, metric in pairs]

    def means(self, values: PerExample) -> list[float]:
        """Return each corpus's mean per target."""
        return [sums.sum() / corpus.n_targets.sum() for sums, corpus in zip(values, self.corpora, strict=True)]

    def old_mean(self, values: PerExample) -> Estimate:
        """Estimate the mean on the old data, in which all corpora count alike."""
        return pool_estimates(
            [corpus.estimate_mean([sums], self.seed) for sums, corpus in zip(values[:-1], self.old, strict=True)]
        )

    def new_mean(self, values: PerExample) -> Estimate:
        """Estimate the mean on the new data."""
        return self.new.estimate_mean([values[-1]], self.seed)

    def find_harmed(self, scores: Scores, finetuned_scores: Scores) -> list[str]:
        """Name the old corpora on which a model is clearly worse than the fine-tuned one, in the reported metric."""
        rises = subtract(self.costs(scores, REPORTED), self.costs(finetuned_scores, REPORTED))
        pairs = zip(self.old, rises[:-1], strict=True)
        return [corpus.name for corpus, rise in pairs if is_clearly_positive(corpus.estimate_mean([rise], self.seed))]


class Splits(NamedTuple):
    """Candidates are fitted on the train split, selected on the validation split, and reported on the test split."""

    train: Split
    validation: Split
    test: Split


class Share(NamedTuple):
    """A share, with the ends of its 95% interval."""

    value: float
    low: float
    high: float


def subtract(values: PerExample, others: PerExample, factor: float = 1.0) -> PerExample:
    """Return `values` − `factor` · `others`, corpus by corpus."""
    return [value - factor * other for value, other in zip(values, others, strict=True)]


def is_clearly_positive(estimate: Estimate) -> bool:
    """Tell whether an estimate's 95% interval lies above zero, by more than rounding."""
    return bool(estimate.interval()[0, 0] > 1e-6)


def estimate_share(mean: Callable[[PerExample], Estimate], part: PerExample, whole: PerExample) -> Share:
    """Estimate mean(`part`) / mean(`whole`) by the delta method. It is NaN unless the whole is clearly above 0."""
    whole_mean = mean(whole)
    if not whole_mean.interval()[0, 0] > 0:
        return Share(np.nan, np.nan, np.nan)
    share = (mean(part).value / whole_mean.value).item()
    low, high = share + mean(subtract(part, whole, share)).interval()[0] / whole_mean.value
    return Share(share, low, high)


def estimate_share_of_counts(part: np.ndarray, whole: np.ndarray) -> Share:
    """Estimate Σ `part` / Σ `whole`, where both are differences of 0s and 1s.

    The interval allows for one more example that differs, or it would have no width where all agree.
    """
    share, low, high = estimate_share(lambda values: independent_mean(values[0]), [part], [whole])
    one_example = t_critical_value(len(part) - 1) / max(whole.sum(), 1)
    return Share(share, share - np.hypot(share - low, one_example), share + np.hypot(high - share, one_example))


def share_variables(name: str, recovered: Share, retained: Share) -> dict[str, Any]:
    """Return two shares and their intervals as a result's variables, along the dimension "task": old, and new."""
    intervals = [(recovered.low, recovered.high), (retained.low, retained.high)]
    return {name: ("task", [recovered.value, retained.value]), **make_interval_variables(name, "task", intervals)}
