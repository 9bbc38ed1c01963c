"""The split of a model that is in memory and still training, against what it was at first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.diagnosis.curves import mapped_curves, probed_curves, too_few
from pentimento.checkpoints.diagnosis.summary import ALL_PARTS, split_of
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.measures.observed import Observed
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.predictor import Predictor
from pentimento.checkpoints.work import Work
from pentimento.core import Notice


@dataclass(frozen=True)
class Watch:
    """The old model is kept as its head and its states on the old data, both on disk."""

    kind: PredictorKind
    corpora: Sequence[Corpus]
    work: Work
    seed: int

    def begin(self, model: Any) -> list[Notice]:
        """Take this as the old model. Gives any doubts about the data."""
        predictor = self._predictor(model)
        for at in range(len(self.corpora)):
            self._before(at).run(lambda: predictor, lambda: None)
        return too_few(self.corpora, LinearHead.kept(self.work, lambda: predictor.head, "cpu"), self.kind.probed)

    def fingerprint(self, model: Any) -> Tensor:
        """A few losses, which change when the model does."""
        return self._predictor(model).losses(self.corpora[0].probe()).cpu()

    def measure(self, model: Any) -> dict[str, float]:
        """`live` and the parts, as means over the corpora. If there are several, also under each one's name."""
        predictor, keys = self._predictor(model), ("live", *ALL_PARTS)
        rows = {each.name: self._row(self._before(at), predictor) for at, each in enumerate(self.corpora)}
        found = dict(zip(keys, np.mean([*rows.values()], 0).tolist(), strict=True))
        if len(rows) > 1:
            found |= {f"{name}_{key}": row[at] for name, row in rows.items() for at, key in enumerate(keys)}
        return found

    def _row(self, before: Observed, now: Predictor) -> list[float]:
        head = LinearHead.kept(self.work, lambda: now.head, now.layer.weight.device)
        self.work.discard("after")
        after = Observed(before.corpus, self.work / "after", before.measure).run(lambda: now, lambda: None)
        if self.kind.probed:
            curves = probed_curves(before, after, head, self.seed)
        else:
            curves = mapped_curves(before, after, head, lambda: None, same_head=head.equals(now.head))
        sums = curves["live"], *split_of(curves, before.measure)
        return [float(each.sum() / before.corpus.counts.sum()) for each in sums]

    def _before(self, at: int) -> Observed:
        return Observed(self.corpora[at], self.work / f"before {at}", self.kind.measures[0])

    def _predictor(self, model: Any) -> Predictor:
        return self.kind.predictor(model, self.corpora[0].probe(), "The model")
