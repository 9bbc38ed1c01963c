"""The split of a model that is in memory and still training, against what it was at first."""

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
from pentimento.finetuning.data.retrieval import Queries
from pentimento.finetuning.decompose.curves import Curves, mapped_curves, probed_curves, too_few, uses_linear_probe
from pentimento.finetuning.decompose.embedders import Retrieval, scored, searches_of, texts_of
from pentimento.finetuning.decompose.summary import ALL_PARTS, split_of
from pentimento.finetuning.metrics import metrics_for
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.models.embedding import embedded
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.tasks.base import ModelKind, PredictorKind


@dataclass
class ForgettingMonitor(ABC):
    """The old model is kept as what it made of the old data, on disk."""

    kind: ModelKind
    corpora: Sequence[Corpus]
    preprocessing: Preprocessing
    data_config: DataConfig
    cache: DiskCache

    @abstractmethod
    def begin(self, model: Any) -> list[Notice]:
        """Take this as the old model. Gives any doubts about the data."""

    @abstractmethod
    def fingerprint(self, model: Any) -> Tensor:
        """A few numbers, which change when the model does."""

    @abstractmethod
    def observe(self, at: int, model: Any) -> Callable[[], Curves]:
        """Run the model on one corpus. What is left to do needs no model."""

    def measure(self, model: Any) -> Callable[[], dict[str, float]]:
        """`live` and the parts, as means over the corpora. If there are several, also under each one's name."""
        self.cache.discard("after")
        observed, keys = [self.observe(at, model) for at in range(len(self.corpora))], ("live", *ALL_PARTS)

        def numbers() -> dict[str, float]:
            rows = {}
            for corpus, curves in zip(self.corpora, (each() for each in observed), strict=True):
                sums = curves["live"], *split_of(curves, metrics_for(corpus)[0])
                rows[corpus.name] = [float(each.sum() / corpus.n_targets.sum()) for each in sums]
            found = dict(zip(keys, np.mean([*rows.values()], 0).tolist(), strict=True))
            named = {f"{name}_{key}": row[at] for name, row in rows.items() for at, key in enumerate(keys)}
            return found | (named if len(rows) > 1 else {})

        return numbers


class PredictorMonitor(ForgettingMonitor):
    """It takes a model, or a predictor."""

    kind: PredictorKind

    def begin(self, model: Any) -> list[Notice]:
        old, given = self.predictor(model), enumerate(self.corpora)
        self.corpora = [
            self.kind.fill_labels(e, lambda: old, self.preprocessing, self.data_config, self.cache / f"{at}")
            for at, e in given
        ]
        for at in range(len(self.corpora)):
            self._observed(at, "before").run(lambda: old, lambda: None)
        return too_few(self.corpora, LinearHead.kept(self.cache, lambda: old.head, "cpu"))

    def fingerprint(self, model: Any) -> Tensor:
        now = self.predictor(model)
        return now.head.logits(now.hidden_states(self.corpora[0].probe_batch())[-1:]).cpu()

    def observe(self, at: int, model: Any) -> Callable[[], Curves]:
        now = self.predictor(model)
        own, after = now.head, self._observed(at, "after").run(lambda: now, lambda: None)

        def curves() -> Curves:
            before, head = self._observed(at, "before"), LinearHead.kept(self.cache, lambda: own, own.weight.device)
            if uses_linear_probe(before.corpus):
                return probed_curves(before, after, head, self.data_config.seed)
            return mapped_curves(before, after, head, lambda: None, same_head=head.equals(own))

        return curves

    def predictor(self, model: Any) -> Predictor:
        return (
            model
            if isinstance(model, Predictor)
            else self.kind.predictor(model, self.corpora[0].probe_batch(), "The model")
        )

    def _observed(self, at: int, side: str) -> Predictions:
        return Predictions(self.corpora[at], self.cache / side / str(at), metrics_for(self.corpora[at])[0])


class EmbedderMonitor(ForgettingMonitor):
    """Its model is a `SentenceTransformer`."""

    def begin(self, model: Any) -> list[Notice]:
        for at in range(len(self.corpora)):
            self._retrieval(at, model, "before")
        return []

    def fingerprint(self, model: Any) -> Tensor:
        return embedded(model, [self.corpora[0].examples[0].inputs], self.data_config.longest, queries=True).cpu()

    def observe(self, at: int, model: Any) -> Callable[[], Curves]:
        data = cast(Queries, self.corpora[at])
        searches, _ = searches_of(data, self._retrieval(at, model, "before"), self._retrieval(at, model, "after"))
        return partial(scored, searches, metrics_for(data)[0].score, data)

    def _retrieval(self, at: int, model: Any, side: str) -> Retrieval:
        return Retrieval.of(lambda: model, self._texts[at], self.data_config.longest, self.cache / side, lambda: None)

    @cached_property
    def _texts(self) -> list[tuple[Corpus, Corpus]]:
        return texts_of(cast(list[Queries], self.corpora), self.preprocessing.processor, self.data_config)
