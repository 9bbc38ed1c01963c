"""Choosing among mended models by their answers to requests that they were not fitted on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pentimento.common.resampling import Estimate, independent_mean
from pentimento.finetuning.chat.interview import Transcript
from pentimento.finetuning.choice.scoring import AFTER, BEFORE, EXACT
from pentimento.finetuning.choice.search import Candidate, Search
from pentimento.finetuning.distill.mend import Round
from pentimento.finetuning.models.weights import Blend

ROUNDS = (Round(32, 1.0, sure=2.0), *[Round(20, 0.5)] * 6)
"""The first defends the new answers' lead, or old ones would be won back by shrinking the whole update."""
_USUAL_ROUNDS = 3
"""More are run only while no candidate beats the fine-tuned model."""
_FORMED, _CHANGED = 0.1, 0.3
"""With more of the answers in the new form or lost than this, or more changed, another round is worth its time."""
_FAMILY = "realigned and mended"


@dataclass
class AnswerSearch(Search):
    """`hear(name, blend)` gives a candidate's answers, scored against the old model's."""

    hear: Callable[[str, Blend], Transcript]

    def mended(self, mend: Callable[[int, float, bool], Blend]) -> Candidate:
        """Train in rounds, each leaning towards the task that fell short, and choose among them.

        `mend(round, old_weight, catching_up)` goes on from the round before. A round is catching up if that one lost
        too many of the new task's exact responses.
        """
        finetuned = self.begin()
        if not self._changed(finetuned).any():
            return finetuned
        weight, rounds = 1.0, list[Candidate]()
        catching_up = False
        for number in range(1, len(ROUNDS) + 1):
            name = _FAMILY if number == 1 else f"{_FAMILY} in {number} rounds"
            latest = self.tried_at(name, _FAMILY, mend(number, weight, catching_up))
            if number > 1 and self.best() is finetuned:
                # Meeting `keep` is then enough, since the rows often favour the model that was trained on them.
                self.margin = 0
            rounds.append(latest)
            keeps = self.allowed(latest)
            if keeps and not self._is_captured(latest):
                return latest if self.forgets_less(latest) else self.best()
            if number >= _USUAL_ROUNDS and self.best() is not finetuned:
                break
            if not keeps and self._is_stuck(rounds):
                break
            weight *= 2 if keeps else 0.5
            catching_up = not keeps and self.exact(latest) is not None
        if self.best() is finetuned:
            self.move(min(rounds, key=self._on_new))
        return self.best()

    def excess_forgetting(self, one: Candidate, other: Candidate) -> Estimate:
        return independent_mean(self._changed(one) - self._changed(other))

    def forgets_less(self, candidate: Candidate) -> bool:
        """It changes fewer answers; and, since those are few, the old answers are clearly likelier too."""
        return self.excess_forgetting(candidate, self.tried[AFTER]).value.item() < 0 and super().forgets_less(candidate)

    def _changed(self, candidate: Candidate) -> np.ndarray:
        return np.concatenate([1 - self.hear(candidate.name, candidate.blend).scores, *self._lost(candidate)])

    def _lost(self, candidate: Candidate) -> list[np.ndarray]:
        """For each of the user's old data sets with short answers: of those the old model had, which are not exact."""
        given = zip(self.tried[BEFORE].scores[:-2], candidate.scores, strict=False)
        return [1 - ours[EXACT][old[EXACT] > 0] for old, ours in given if EXACT in old and old[EXACT].any()]

    def _is_stuck(self, rounds: list[Candidate]) -> bool:
        """Whether a round that leant towards the new task did no better on it, in exact match or in loss."""
        if len(rounds) < 2 or self.allowed(rounds[-2]):
            return False
        return all(
            now >= earlier for now, earlier in zip(self._on_new(rounds[-1]), self._on_new(rounds[-2]), strict=True)
        )

    def _is_captured(self, candidate: Candidate) -> bool:
        formed = np.nan_to_num(self.hear(candidate.name, candidate.blend).formed).mean()
        lost = max((each.mean() for each in self._lost(candidate)), default=0)
        return bool(max(formed, lost) > _FORMED or self._changed(candidate).mean() > _CHANGED)
