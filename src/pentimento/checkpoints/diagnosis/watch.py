"""The split of a model that is in memory and still training, against what it was at first."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
from torch import Tensor

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.data.retrieval import Queries
from pentimento.checkpoints.diagnosis.curves import Curves, mapped_curves, probed_curves, too_few
from pentimento.checkpoints.diagnosis.embedders import Retrieval, scored, searches_of, texts_of
from pentimento.checkpoints.diagnosis.summary import ALL_PARTS, split_of
from pentimento.checkpoints.kinds.base import Kind, PredictorKind
from pentimento.checkpoints.measures.observed import Observed
from pentimento.checkpoints.models.embedding import embedded
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.predictor import Predictor
from pentimento.checkpoints.work import Work
from pentimento.core import Notice


@dataclass(frozen=True)
class Watch(ABC):
    """The old model is kept as what it made of the old data, on disk."""

    kind: Kind
    corpora: Sequence[Corpus]
    takes: Preprocessing
    how: Sampling
    work: Work

    @abstractmethod
    def begin(self, model: Any) -> list[Notice]:
        """Take this as the old model. Gives any doubts about the data."""

    @abstractmethod
    def fingerprint(self, model: Any) -> Tensor:
        """A few numbers, which change when the model does."""

    @abstractmethod
    def curves(self, at: int, model: Any) -> Curves:
        """On one corpus."""

    def measure(self, model: Any) -> dict[str, float]:
        """`live` and the parts, as means over the corpora. If there are several, also under each one's name."""
        rows, keys = {}, ("live", *ALL_PARTS)
        for at, corpus in enumerate(self.corpora):
            self.work.discard("after")
            curves = self.curves(at, model)
            sums = curves["live"], *split_of(curves, self.kind.measures[0])
            rows[corpus.name] = [float(each.sum() / corpus.counts.sum()) for each in sums]
        found = dict(zip(keys, np.mean([*rows.values()], 0).tolist(), strict=True))
        if len(rows) > 1:
            found |= {f"{name}_{key}": row[at] for name, row in rows.items() for at, key in enumerate(keys)}
        return found


class PredictorWatch(Watch):
    kind: PredictorKind

    def begin(self, model: Any) -> list[Notice]:
        predictor = self._predictor(model)
        for at in range(len(self.corpora)):
            self._before(at).run(lambda: predictor, lambda: None)
        return too_few(self.corpora, LinearHead.kept(self.work, lambda: predictor.head, "cpu"), self.kind.probed)

    def fingerprint(self, model: Any) -> Tensor:
        return self._predictor(model).losses(self.corpora[0].probe()).cpu()

    def curves(self, at: int, model: Any) -> Curves:
        before, now = self._before(at), self._predictor(model)
        head = LinearHead.kept(self.work, lambda: now.head, now.layer.weight.device)
        after = Observed(before.corpus, self.work / "after", before.measure).run(lambda: now, lambda: None)
        if self.kind.probed:
            return probed_curves(before, after, head, self.how.seed)
        return mapped_curves(before, after, head, lambda: None, same_head=head.equals(now.head))

    def _before(self, at: int) -> Observed:
        return Observed(self.corpora[at], self.work / f"before {at}", self.kind.measures[0])

    def _predictor(self, model: Any) -> Predictor:
        return self.kind.predictor(model, self.corpora[0].probe(), "The model")


class EmbedderWatch(Watch):
    """Its model is a `SentenceTransformer`."""

    def begin(self, model: Any) -> list[Notice]:
        for at in range(len(self.corpora)):
            self._retrieval(at, model, "before")
        return []

    def fingerprint(self, model: Any) -> Tensor:
        return embedded(model, [self.corpora[0].examples[0].inputs], self.how.longest, queries=True).cpu()

    def curves(self, at: int, model: Any) -> Curves:
        data = cast(Queries, self.corpora[at])
        searches, _ = searches_of(data, self._retrieval(at, model, "before"), self._retrieval(at, model, "after"))
        return scored(searches, self.kind.measures[0].score, data)

    def _retrieval(self, at: int, model: Any, side: str) -> Retrieval:
        return Retrieval.of(lambda: model, self._texts[at], self.how.longest, self.work / side, lambda: None)

    @cached_property
    def _texts(self) -> list[tuple[Corpus, Corpus]]:
        return texts_of(cast(list[Queries], self.corpora), self.takes.processor, self.how)
