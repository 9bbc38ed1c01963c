"""Decompose the forgetting of a model that is in memory and still training, against what it was at the start."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from torch import Tensor

from pentimento.common import Notice
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.retrieval import RetrievalCorpus
from pentimento.finetuning.decompose.curves import (
    Curves,
    check_sample_sizes,
    compute_curves_with_map,
    compute_curves_with_probe,
    uses_linear_probe,
)
from pentimento.finetuning.decompose.embedders import (
    Retrieval,
    RetrievalTexts,
    build_retrievals,
    compute_fold_moments,
    embed_retrieval_texts,
    prepare_texts,
    score_retrievals,
)
from pentimento.finetuning.decompose.summary import ALL_PARTS, decompose_curves
from pentimento.finetuning.metrics import get_metrics
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.models.embedders import embed_texts
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.tasks.base import ModelKind, PredictorKind

_METRIC_NAMES = ("live", *ALL_PARTS)
"""What a monitor measures: the model's own score, and the parts of the decomposition."""


@dataclass
class ForgettingMonitor(ABC):
    """A tracker of what one model forgets of `corpora` as it trains.

    It holds no copy of the base model, only that model's outputs on the corpora, which are kept on disk in `cache`.
    """

    kind: ModelKind
    corpora: Sequence[Corpus]
    preprocessing: Preprocessing
    data_config: DataConfig
    cache: DiskCache

    @abstractmethod
    def record_base_model(self, model: Any) -> list[Notice]:
        """Cache the outputs of `model` as the base model's, and return what to warn of in the data."""

    @abstractmethod
    def compute_fingerprint(self, model: Any) -> Tensor:
        """Compute a few outputs, which change whenever the model does."""

    @abstractmethod
    def _run_on_corpus(self, model: Any, index: int) -> Callable[[], Curves]:
        """Run the model on one corpus, and return a function that computes the curves without running it again."""

    def run_model(self, model: Any) -> Callable[[], dict[str, float]]:
        """Run the model on all corpora, and return a function that computes the metrics from its outputs.

        The work comes in two stages because, under FSDP, every process must run the model, while only the main one has
        the base model's outputs to compare with.
        """
        self.cache.discard("after")
        curve_functions = [self._run_on_corpus(model, index) for index in range(len(self.corpora))]
        return partial(self._compute_metrics, curve_functions)

    def _compute_metrics(self, curve_functions: Sequence[Callable[[], Curves]]) -> dict[str, float]:
        """Compute each metric's mean over the corpora. If there are several, each one's is given under its name too."""
        values_by_corpus = {}
        for corpus, compute_curves in zip(self.corpora, curve_functions, strict=True):
            curves = compute_curves()
            example_sums = [curves["live"], *decompose_curves(curves, get_metrics(corpus)[0])]
            values_by_corpus[corpus.name] = [float(sums.sum() / corpus.n_targets.sum()) for sums in example_sums]

        means = np.mean(list(values_by_corpus.values()), axis=0)
        metrics = dict(zip(_METRIC_NAMES, means.tolist(), strict=True))
        if len(values_by_corpus) > 1:
            for corpus_name, values in values_by_corpus.items():
                for metric_name, value in zip(_METRIC_NAMES, values, strict=True):
                    metrics[f"{corpus_name}_{metric_name}"] = value
        return metrics


class PredictorMonitor(ForgettingMonitor):
    """A monitor for a model with a linear head. Its methods take a Transformers model or a `Predictor`."""

    kind: PredictorKind

    def record_base_model(self, model: Any) -> list[Notice]:
        predictor = self.as_predictor(model)

        labelled_corpora = []
        for index, corpus in enumerate(self.corpora):
            cache = self.cache / str(index)
            labelled = self.kind.fill_labels(corpus, lambda: predictor, self.preprocessing, self.data_config, cache)
            labelled_corpora.append(labelled)
        self.corpora = labelled_corpora

        for index in range(len(self.corpora)):
            self._get_predictions(index, "before").run(lambda: predictor, _no_progress)
        base_head = LinearHead.from_cache(self.cache, lambda: predictor.head, "cpu")
        return check_sample_sizes(self.corpora, base_head)

    def compute_fingerprint(self, model: Any) -> Tensor:
        predictor = self.as_predictor(model)
        head = predictor.head
        hidden_states = predictor.hidden_states(self.corpora[0].make_trial_batch())
        return head.logits(hidden_states[-1:]).cpu()

    def as_predictor(self, model: Any) -> Predictor:
        """Wrap a Transformers model in a `Predictor`, unless it is one already."""
        if isinstance(model, Predictor):
            return model
        return self.kind.make_predictor(model, self.corpora[0].make_trial_batch(), "The model")

    def _run_on_corpus(self, model: Any, index: int) -> Callable[[], Curves]:
        predictor = self.as_predictor(model)
        current_head = predictor.head  # Under FSDP, reading the head runs the model, so it cannot be left for later.
        current = self._get_predictions(index, "after").run(lambda: predictor, _no_progress)

        def compute_curves() -> Curves:
            base = self._get_predictions(index, "before")
            # `record_base_model` has cached the head, so this only loads it.
            base_head = LinearHead.from_cache(self.cache, lambda: current_head, current_head.weight.device)
            if uses_linear_probe(base.corpus):
                return compute_curves_with_probe(base, current, base_head, self.data_config.seed)
            same_head = base_head.equals(current_head)
            return compute_curves_with_map(base, current, base_head, _no_progress, same_head=same_head)

        return compute_curves

    def _get_predictions(self, index: int, side: str) -> Predictions:
        corpus = self.corpora[index]
        return Predictions(corpus, self.cache / side / str(index), get_metrics(corpus)[0])


class EmbedderMonitor(ForgettingMonitor):
    """A monitor for a `SentenceTransformer`."""

    def record_base_model(self, model: Any) -> list[Notice]:
        for index in range(len(self.corpora)):
            self._embed(model, index, "before")
        return []

    def compute_fingerprint(self, model: Any) -> Tensor:
        first_query = self.corpora[0].examples[0].inputs
        return embed_texts(model, [first_query], self.data_config.max_length, queries=True).cpu()

    def _run_on_corpus(self, model: Any, index: int) -> Callable[[], Curves]:
        dataset = cast(RetrievalCorpus, self.corpora[index])
        base = self._embed(model, index, "before")  # `record_base_model` has cached these, so this only loads them.
        current = self._embed(model, index, "after")
        retrievals = build_retrievals(dataset, base, current, compute_fold_moments(dataset, base, current))
        return partial(score_retrievals, retrievals, get_metrics(dataset)[0].score, dataset)

    def _embed(self, model: Any, index: int, side: str) -> Retrieval:
        return embed_retrieval_texts(
            lambda: model, self._texts[index], self.data_config.max_length, self.cache / side, _no_progress
        )

    @cached_property
    def _texts(self) -> list[RetrievalTexts]:
        return prepare_texts(cast(list[RetrievalCorpus], self.corpora), self.preprocessing.processor, self.data_config)


def _no_progress() -> None:
    """Ignore a step of progress. The trainer shows its own bar."""
