"""Trying candidates on held-out data, and choosing the one that forgets least while it keeps enough of the gain."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pentimento.common import InputError
from pentimento.common.resampling import Estimate
from pentimento.finetuning.choice.scoring import AFTER, BEFORE, EXACT, HeldOut, Scorer, Scores, is_exact, less
from pentimento.finetuning.models.weights import BASE, FINETUNED, Blend

INTERPOLATION = "weight interpolation"
_ENOUGH, _LITTLE = 0.97, 0.8
"""Shares of the old loss won back: with the first nothing more is tried, and under the second interpolation is too."""
_NOISE = 0.01
"""A share of the old loss that is not worth any of the new skill, however surely it is won."""
_TRIES = 3
"""Points that are tried along one line, in search of the limit; or up to twice as many, while none is allowed."""


class Candidate(NamedTuple):
    name: str
    family: str
    blend: Blend
    scores: Scores


@dataclass
class Search:
    """`score(name, blend)` measures a candidate on `data`. The search follows the last of its measures, the *loss*.

    A candidate must meet `keep` in every measure. In loss it must have `margin` standard errors to spare, since the
    choice favours the lucky.
    """

    data: HeldOut
    score: Scorer
    keep: float
    tried: dict[str, Candidate] = field(default_factory=dict, init=False)
    margin: float = field(default=1.0, init=False)

    def run(self, fitted: Iterable[tuple[str, Blend]]) -> Candidate:
        """The `fitted` blends are made one by one, until one is enough. Then come points on a line from the best."""
        self.begin()
        starts = []
        for name, blend in fitted:
            starts.append(self.tried_at(name, name, blend))
            if self._won_back() >= _ENOUGH:
                return self.best()
        if starts:
            self.move(min(starts, key=lambda each: np.nan_to_num(sum(self.losses(each)), nan=np.inf)))
        if self._won_back() < _LITTLE:
            self.interpolate()
        return self.best()

    def begin(self) -> Candidate:
        """Score the base model and the fine-tuned one, and return that. Without a gain, `keep` guards nothing."""
        before = self.tried_at(BEFORE, "", BASE)
        finetuned = self.tried_at(AFTER, "", FINETUNED)
        gain = self.data.on_new(less(self.data.costs(before.scores), self.data.costs(finetuned.scores)))
        if self.keep > 0 and not gain.value.item() > gain.error.item():
            raise InputError(
                f"The fine-tuned model is not clearly better than the base model on {self.data.new.name}, so a repair "
                "could undo the whole fine-tune unseen. Give the data that it was tuned on, and the base model first. "
                "If there is nothing to keep, give --keep 0 (keep=0)."
            )
        return finetuned

    def interpolate(self) -> None:
        """Try shares of the whole update, unless that was done."""
        if all(each.family != INTERPOLATION for each in self.tried.values()):
            line = {0.0: self.tried[AFTER], 0.5: self._interpolation(0.5), 1.0: self.tried[BEFORE]}
            self._approach(line, self._interpolation)

    def tried_at(self, name: str, family: str, blend: Blend) -> Candidate:
        self.tried[name] = Candidate(name, family, blend, self.score(name, blend))
        return self.tried[name]

    def best(self) -> Candidate:
        """Of those that are allowed and forget least, to within noise, the one that does best on the new data."""
        finetuned = self.tried[AFTER]
        if not (better := [each for each in self.tried.values() if self.allowed(each) and self.forgets_less(each)]):
            return finetuned
        least = min(better, key=lambda each: self.excess_forgetting(each, finetuned).value.item())
        floor = _NOISE * self.excess_forgetting(finetuned, self.tried[BEFORE]).value.item()
        gaps = ((each, self.excess_forgetting(each, least)) for each in better)
        alike = [each for each, gap in gaps if gap.value.item() <= max(2 * gap.error.item(), floor)]
        return min(alike, key=self._on_new)

    def losses(self, candidate: Candidate) -> tuple[float, float]:
        """The old loss, with all old corpora counting alike, and the new."""
        *old, new = self.data.means(self.data.costs(candidate.scores))
        return float(np.mean(old)), float(new)

    def exact(self, candidate: Candidate) -> float | None:
        """Its exact match, if the new task has exact answers."""
        return float(candidate.scores[-1][EXACT].mean()) if is_exact(self.tried[AFTER].scores[-1]) else None

    @property
    def limit(self) -> float:
        """The new loss at which exactly `keep` of the gain is left."""
        return self._most_allowed(*(self.losses(self.tried[name])[1] for name in (BEFORE, AFTER)))

    def allowed(self, candidate: Candidate) -> bool:
        """Whether it keeps enough of the gain in loss, and in exact match and every other measure too."""
        costs = self._new_costs(candidate)
        is_within = all(ours <= self._most_allowed(before, after) + 1e-9 for before, after, ours in costs)
        return is_within and self._excess(candidate) <= 0

    def kept(self, candidate: Candidate) -> float:
        """The least share of the gain that it keeps, over the measures in which fine-tuning gained."""
        costs = self._new_costs(candidate)
        return min(((before - ours) / (before - after) for before, after, ours in costs if before > after), default=1.0)

    def _new_costs(self, candidate: Candidate) -> list[list[float]]:
        """For each measure of the new task: the mean cost of the base model, the fine-tuned one, and the candidate."""
        by_measure = (self._costs(candidate, rank) for rank in (*self.data.other_ranks, -1))
        costs = [[self.data.means(sums)[-1] for sums in by_model] for by_model in by_measure]
        if self.exact(candidate) is not None:
            models = self.tried[BEFORE], self.tried[AFTER], candidate
            costs.append([-float(model.scores[-1][EXACT].mean()) for model in models])
        return costs

    def excess_forgetting(self, one: Candidate, other: Candidate) -> Estimate:
        return self.data.on_old(less(self.data.costs(one.scores), self.data.costs(other.scores)))

    def forgets_less(self, candidate: Candidate) -> bool:
        """Than the fine-tuned model: in loss by two standard errors, and while no measure or data set gets worse."""
        if self.data.worse_on_old(candidate.scores, self.tried[AFTER].scores):
            return False
        by_measure = (self._costs(candidate, rank) for rank in (*self.data.other_ranks, -1))
        *others, loss = (self.data.on_old(less(after, ours)) for _, after, ours in by_measure)
        return loss.value.item() > 2 * loss.error.item() + 1e-6 and all(each.value.item() >= -1e-9 for each in others)

    def move(self, start: Candidate) -> None:
        """Towards the old model if `start` has gain to spare, and otherwise towards the fine-tuned one."""
        spare = self.allowed(start)
        near, far = (start, self.tried[BEFORE]) if spare else (self.tried[AFTER], start)

        def between(fraction: float) -> Candidate:
            return self.moved(start, far, fraction) if spare else self.moved(start, near, 1 - fraction)

        self._approach({0.0: near, 1.0: far}, between)

    def moved(self, start: Candidate, end: Candidate, fraction: float) -> Candidate:
        """Try the point that lies this fraction of the way from `start` to `end`."""
        name = f"{start.name}, then {fraction:.0%} of the way to {end.name}"
        return self.tried_at(name, start.family, _between(start.blend, end.blend, fraction))

    def _on_new(self, candidate: Candidate) -> tuple[float, float]:
        """Lower is better."""
        return -(self.exact(candidate) or 0), self.losses(candidate)[1]

    def _won_back(self) -> float:
        """By the best so far."""
        before, after, best = (self.losses(each)[0] for each in (self.tried[BEFORE], self.tried[AFTER], self.best()))
        return (after - best) / (after - before) if after > before else 0.0

    def _costs(self, candidate: Candidate, rank: int = -1) -> list[list[np.ndarray]]:
        """Of the old model, the fine-tuned one, and the candidate."""
        return [self.data.costs(each.scores, rank) for each in (self.tried[BEFORE], self.tried[AFTER], candidate)]

    def _most_allowed(self, before: float, after: float) -> float:
        return after + (1 - self.keep) * max(before - after, 0)

    def _excess(self, candidate: Candidate) -> float:
        """How far its new loss is over the limit, once the margin is added."""
        before, after, ours = self._costs(candidate)
        spare = 1 - self.keep if before[-1].sum() > after[-1].sum() else 0
        found = self.data.on_new(less(less(ours, after), less(before, after), spare))
        return float(np.nan_to_num(found.value + self.margin * found.error, nan=np.inf).item())

    def _approach(self, line: dict[float, Candidate], at: Callable[[float], Candidate]) -> None:
        """Try points of a line that close in on the limit. Near a good model, the loss along it is about quadratic."""
        for tries in range(2 * _TRIES):
            low = max(point for point, each in line.items() if self.allowed(each) or point == 0)
            if low > 0 and tries >= _TRIES:
                return
            if (high := min((point for point in line if point > low), default=None)) is None:
                return
            near = sorted(line, key=lambda point: (point not in (low, high), abs(point - low)))[:3]
            excesses = [self._excess(line[point]) for point in near]
            if len(near) == 2:  # Halfway, a parabola that starts almost flat has risen by this much.
                near, excesses = [*near, 0.5], [*excesses, 0.7 * self._excess(line[0]) + 0.3 * self._excess(line[1])]
            guess = (low + high) / 2
            if np.isfinite(excesses).all() and max(excesses) < 1e9:
                roots = np.roots(np.polyfit(near, excesses, 2))
                guess = max((each.real for each in roots if not each.imag and low < each.real < high), default=guess)
            if (just_short := np.floor(100 * guess - 0.5) / 100) < low + 0.02:
                return
            line[just_short] = at(float(just_short))

    def _interpolation(self, undone: float) -> Candidate:
        return self.tried_at(f"{INTERPOLATION} at {1 - undone:.2f}", INTERPOLATION, {"after": 1 - undone})


def _between(one: Blend, other: Blend, fraction: float) -> Blend:
    return {key: (1 - fraction) * one.get(key, 0.0) + fraction * other.get(key, 0.0) for key in {**one, **other}}
