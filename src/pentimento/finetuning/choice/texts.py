"""A second opinion on the choice, from what an encoder-decoder writes."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from pentimento.common.resampling import Estimate
from pentimento.finetuning.choice.scoring import AFTER, BEFORE
from pentimento.finetuning.choice.search import INTERPOLATION, Candidate, Search
from pentimento.finetuning.choice.writings import Writings
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import Blend

_STEPS_BACK = (0.15, 0.3, 0.5, 0.75)


@dataclass
class TextSearch(Search):
    """A repair follows the old model, mistakes and all, and so can undo what fine-tuning taught about the old task.

    Interpolation does not. It is chosen if its texts are clearly better on old data, and no worse on new.
    """

    texts: Writings
    loaded: Callable[[Candidate], Predictor]
    _text_kept: dict[str, float] = field(default_factory=lambda: {AFTER: 1.0}, init=False)

    def run(self, fitted: Iterable[tuple[str, Blend]]) -> Candidate:
        """Choose by loss, and then step back towards the fine-tuned model until the texts are good enough too."""
        start = self._or_interpolation(super().run(fitted))
        if start.name == AFTER or self._writes_well(start):
            return start
        for fraction in _STEPS_BACK:
            candidate = self.moved(start, self.tried[AFTER], fraction)
            if self.allowed(candidate) and self.forgets_less(candidate) and self._writes_well(candidate):
                return candidate
        return self.tried[AFTER]

    def allowed(self, candidate: Candidate) -> bool:
        return super().allowed(candidate) and self._text_kept.get(candidate.name, 1.0) >= self.keep - 1e-9

    def kept(self, candidate: Candidate) -> float:
        """It is NaN for a candidate that has not written any texts."""
        return float(np.minimum(super().kept(candidate), self._text_kept.get(candidate.name, np.nan)))

    def _or_interpolation(self, chosen: Candidate) -> Candidate:
        self.interpolate()
        rivals = [each for each in self.tried.values() if each.family == INTERPOLATION and self.allowed(each)]
        if chosen.family == INTERPOLATION or not rivals:
            return chosen
        rival = min(rivals, key=self.losses)
        old, new = self._lead(rival, chosen)
        return rival if old.value > 2 * old.error and new.value >= -new.error else chosen

    def _writes_well(self, candidate: Candidate) -> bool:
        """Tell whether its old texts are no worse than the fine-tuned model's, and its new ones meet `keep`."""
        old, new = self._lead(candidate, self.tried[AFTER])
        _, gain = self._lead(self.tried[AFTER], self.tried[BEFORE])
        self._text_kept[candidate.name] = 1 + new.value.item() / gain.value.item() if gain.value > 0 else 1.0
        return bool(old.value >= -1e-9) and self.allowed(candidate)

    def _lead(self, one: Candidate, other: Candidate) -> tuple[Estimate, Estimate]:
        for candidate in (one, other):
            self.texts.hear(candidate.name, cache(partial(self.loaded, candidate)))
        return self.texts.lead(one.name, other.name)
