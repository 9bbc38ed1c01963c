"""Trying candidates on held-out data, and choosing the one that forgets least while it keeps enough of the gain."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pentimento.checkpoints.choice.scoring import AFTER, BEFORE, HeldOut, Scores, costs, less
from pentimento.checkpoints.measures.base import Measure
from pentimento.checkpoints.weights.versions import FINETUNED, OLD, Blend

_INTERPOLATIONS = (0.9, 0.75, 0.5, 0.25)
_TRIES = 3
"""Points that are tried along one line, in search of the limit."""
STEPS = 2 + len(_INTERPOLATIONS) + 2 * _TRIES
"""The most candidates that are scored, beside the fitted ones."""


class Candidate(NamedTuple):
    name: str
    family: str
    blend: Blend
    scores: Scores


@dataclass
class Search:
    """`score(name, blend)` measures a candidate on `data`. The search follows the last of its measures, the *loss*."""

    data: HeldOut
    score: Callable[[str, Blend], Scores]
    keep: float
    tried: dict[str, Candidate] = field(default_factory=dict)

    def run(self, fitted: Mapping[str, Blend]) -> Candidate:
        """The best of weight interpolation, the `fitted` blends, and points on a line from the best of those."""
        old, finetuned = self._try(BEFORE, "", OLD), self._try(AFTER, "", FINETUNED)
        line = {0.0: finetuned, 1.0: old} | {1 - share: self._interpolation(1 - share) for share in _INTERPOLATIONS}
        self._approach(line, self._interpolation)
        if starts := [self._try(name, name, blend) for name, blend in fitted.items()]:
            self._move(min(starts, key=lambda each: np.nan_to_num(sum(self.losses(each)), nan=np.inf)))
        better = [each for each in self.tried.values() if self.allowed(each) and self._forgets_less(each)]
        return min(better, key=lambda each: self.losses(each)[0], default=finetuned)

    def losses(self, candidate: Candidate) -> tuple[float, float]:
        """The old loss, with all old corpora counting alike, and the new."""
        *old, new = self.data.means(costs(candidate.scores, self._loss))
        return float(np.mean(old)), float(new)

    @property
    def limit(self) -> float:
        """The new loss at which exactly `keep` of the gain is left."""
        return self._most_allowed(*(self.losses(self.tried[name])[1] for name in (BEFORE, AFTER)))

    def allowed(self, candidate: Candidate) -> bool:
        """Whether it keeps enough of the gain in loss, and in every other measure too."""
        for measure in self.data.measures[:-1]:
            before, after, ours = (each[-1].sum() for each in self._costs(candidate, measure))
            if not ours <= self._most_allowed(before, after):
                return False
        return self._excess(candidate) <= 0

    @property
    def _loss(self) -> Measure:
        return self.data.measures[-1]

    def _costs(self, candidate: Candidate, measure: Measure) -> list[list[np.ndarray]]:
        """Of the old model, the fine-tuned one, and the candidate."""
        return [costs(each.scores, measure) for each in (self.tried[BEFORE], self.tried[AFTER], candidate)]

    def _most_allowed(self, before: float, after: float) -> float:
        return after + (1 - self.keep) * max(before - after, 0)

    def _excess(self, candidate: Candidate) -> float:
        """How far its new loss is over the limit. One standard error is added, since the choice favours the lucky."""
        before, after, ours = self._costs(candidate, self._loss)
        spare = 1 - self.keep if before[-1].sum() > after[-1].sum() else 0
        found = self.data.on_new(less(less(ours, after), less(before, after), spare))
        return float(np.nan_to_num(found.value + found.error, nan=np.inf).item())

    def _forgets_less(self, candidate: Candidate) -> bool:
        """Than the fine-tuned model: in loss by two standard errors, and while no other measure gets worse."""
        by_measure = (self._costs(candidate, measure) for measure in self.data.measures)
        *others, loss = (self.data.on_old(less(after, ours)) for _, after, ours in by_measure)
        return loss.value.item() > 2 * loss.error.item() + 1e-6 and all(each.value.item() >= 0 for each in others)

    def _move(self, start: Candidate) -> None:
        """Towards the old model if `start` has gain to spare, and otherwise towards the fine-tuned one."""
        spare = self.allowed(start)
        near, far = (start, self.tried[BEFORE]) if spare else (self.tried[AFTER], start)

        def between(fraction: float) -> Candidate:
            moved, end = (fraction, BEFORE) if spare else (1 - fraction, AFTER)
            name = f"{start.name}, then {moved:.0%} of the way to {end}"
            return self._try(name, start.family, _between(near.blend, far.blend, fraction))

        self._approach({0.0: near, 1.0: far}, between)

    def _approach(self, line: dict[float, Candidate], at: Callable[[float], Candidate]) -> None:
        """Try points of a line that close in on the limit. Near a good model, the loss along it is about quadratic."""
        for _ in range(_TRIES):
            low = max(point for point, each in line.items() if self.allowed(each) or point == 0)
            if (high := min((point for point in line if point > low), default=None)) is None:
                return
            near = sorted(line, key=lambda point: (point not in (low, high), abs(point - low)))[:3]
            excesses = [self._excess(line[point]) for point in near]
            guess = (low + high) / 2
            if len(near) == 3 and np.isfinite(excesses).all() and max(excesses) < 1e9:
                roots = np.roots(np.polyfit(near, excesses, 2))
                guess = max((each.real for each in roots if not each.imag and low < each.real < high), default=guess)
            if (just_short := np.floor(100 * guess - 0.5) / 100) < low + 0.02:
                return
            line[just_short] = at(float(just_short))

    def _interpolation(self, undone: float) -> Candidate:
        return self._try(f"weight interpolation at {1 - undone:.2f}", "weight interpolation", {"after": 1 - undone})

    def _try(self, name: str, family: str, blend: Blend) -> Candidate:
        self.tried[name] = Candidate(name, family, blend, self.score(name, blend))
        return self.tried[name]


def _between(one: Blend, other: Blend, fraction: float) -> Blend:
    return {key: (1 - fraction) * one.get(key, 0.0) + fraction * other.get(key, 0.0) for key in {**one, **other}}
