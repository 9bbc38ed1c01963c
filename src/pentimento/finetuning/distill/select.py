"""The rule by which every repair is selected, on the validation split.

A candidate is *better* than the fine-tuned model if both of these hold:

1. It retains the share `keep` of fine-tuning's gain on the new data, in every metric.
2. Its loss on old data is clearly lower, no old data set or metric is worse, and any text that it generates is better.

Of the better candidates that forget least, to within noise, the one that does best on the new data is selected. If none
is better, the fine-tuned model itself is.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pentimento.common import InputError
from pentimento.common.resampling import Estimate, independent_mean
from pentimento.finetuning.config import SelectionConfig
from pentimento.finetuning.distill.scoring import (
    BASE_NAME,
    EXACT_MATCH,
    FINETUNED_NAME,
    LOSS,
    PerExample,
    Scores,
    Split,
    has_exact_answers,
    subtract,
)
from pentimento.finetuning.models.weights import BASE, FINETUNED, Blend

# Differences below this are rounding.
_TOLERANCE = 1e-9


class GenerationScores(NamedTuple):
    """The scores of what a model generates. Lower is better in all of them.

    Attributes:
        old_costs: For a chat model, 1 for each response that changed, and for each exact match that it lost on the
            user's old data. For an encoder-decoder, the cost of each old text.
        new_cost: An encoder-decoder's mean cost on the new data.
        changed: The share of a chat model's old responses that changed. Unlike `old_costs`, it leaves out the exact
            matches that were lost on the user's old data.
        task_changed: The share of the new task's prompts whose responses are no longer the fine-tuned model's.
    """

    old_costs: np.ndarray
    new_cost: float | None = None
    changed: float = np.nan
    task_changed: float = 0.0


@dataclass(eq=False)
class Candidate:
    """A blend of versions of the weights, with its validation scores. Candidates made in one way share a `family`."""

    name: str
    family: str
    blend: Blend
    scores: Scores
    generated: GenerationScores | None = None
    is_set_aside: bool = False


class Selector:
    """The candidates that have been tried, and the rule that compares them.

    Args:
        score: Takes a candidate's name and blend, and returns its scores on `data`.

    Attributes:
        score_generation: Scores what a candidate generates. That is slow, so the rule calls it only for candidates
            that pass its other tests. While it is None, forgetting is measured by the loss alone. It can be set later,
            so that an encoder-decoder is searched by loss, and only its finalists generate.
        keep_margin: As in `SelectionConfig`. A search may lower it.
    """

    def __init__(
        self, data: Split, score: Callable[[str, Blend], Scores], keep: float, config: SelectionConfig
    ) -> None:
        self.data = data
        self.keep = keep
        self.config = config
        self.keep_margin = config.keep_margin
        self.score_generation: Callable[[Candidate], GenerationScores] | None = None
        self.candidates: dict[str, Candidate] = {}
        self._score = score

        self.base = self.add(BASE_NAME, "", BASE)
        self.finetuned = self.add(FINETUNED_NAME, "", FINETUNED)
        gain = data.new_mean(self._cost_difference(self.base, self.finetuned))
        if keep > 0 and not gain.value.item() > gain.error.item():
            raise InputError(
                f"The fine-tuned model is not clearly better than the base model on {data.new.name}, so a repair "
                "could undo the whole fine-tune unseen. Give the data that it was tuned on, and the base model first. "
                "If there is nothing to keep, give --keep 0 (keep=0)."
            )

    def add(self, name: str, family: str, blend: Blend) -> Candidate:
        """Score a new candidate."""
        self.candidates[name] = Candidate(name, family, blend, self._score(name, blend))
        return self.candidates[name]

    def set_aside(self, candidate: Candidate) -> None:
        """Exclude a candidate from selection, so that it need not generate. Its scores stay in the report."""
        candidate.is_set_aside = True

    def select(self, among: Iterable[Candidate] | None = None) -> Candidate:
        """Apply the rule, by default to all candidates."""
        candidates = self.candidates.values() if among is None else among
        better = [candidate for candidate in candidates if not candidate.is_set_aside and self.is_better(candidate)]
        return self.least_forgetting(better) if better else self.finetuned

    def is_better(self, candidate: Candidate) -> bool:
        """Tell whether a candidate is better than the fine-tuned model."""
        if not (self.meets_keep(candidate) and self._has_lower_old_costs(candidate)):
            return False
        forgets_less = self._extra_forgetting(candidate, self.finetuned).value.item() < 0
        # That comparison had the candidate generate. `keep` covers an encoder-decoder's texts, so it is checked again.
        return forgets_less and self.meets_keep(candidate)

    def least_forgetting(self, candidates: list[Candidate]) -> Candidate:
        """Of the candidates that forget least, to within noise, return the one that does best on the new data."""
        least = min(candidates, key=lambda candidate: self._extra_forgetting(candidate, self.finetuned).value.item())
        all_forgetting = self._extra_forgetting(self.finetuned, self.base).value.item()
        negligible = self.config.negligible_share * all_forgetting
        tied = []
        for candidate in candidates:
            gap = self._extra_forgetting(candidate, least)
            if gap.value.item() <= max(self.config.significance * gap.error.item(), negligible):
                tied.append(candidate)
        return min(tied, key=self.new_task_costs)

    def meets_keep(self, candidate: Candidate) -> bool:
        """Tell whether it retains enough of the gain in every metric, and in the loss with a margin to spare."""
        for base_cost, finetuned_cost, cost in self._new_costs_by_metric(candidate):
            if not cost <= self._highest_allowed(base_cost, finetuned_cost) + _TOLERANCE:
                return False
        return self.excess_new_loss(candidate) <= 0

    def retained(self, candidate: Candidate) -> float:
        """Return the lowest share of the gain that it retains, over the metrics in which fine-tuning gained.

        It is NaN if generated texts are one of the metrics, and this candidate has generated none.
        """
        finetuned_texts = self.finetuned.generated
        if finetuned_texts and finetuned_texts.new_cost is not None and candidate.generated is None:
            return np.nan
        shares = [
            (base_cost - cost) / (base_cost - finetuned_cost)
            for base_cost, finetuned_cost, cost in self._new_costs_by_metric(candidate)
            if base_cost > finetuned_cost
        ]
        return min(shares, default=1.0)

    def recovered(self, candidate: Candidate) -> float:
        """Return the share of the rise in old loss that a candidate undoes."""
        finetuned_loss = self.old_loss(self.finetuned)
        rise = finetuned_loss - self.old_loss(self.base)
        return (finetuned_loss - self.old_loss(candidate)) / rise if rise > 0 else 0.0

    def excess_new_loss(self, candidate: Candidate) -> float:
        """Return how far its new loss, with the margin added, is above the limit that `keep` sets."""
        gain = self._cost_difference(self.base, self.finetuned)
        allowed_share = 1 - self.keep if gain[-1].sum() > 0 else 0
        rise = self._cost_difference(candidate, self.finetuned)
        excess = self.data.new_mean(subtract(rise, gain, allowed_share))
        return float(np.nan_to_num(excess.value + self.keep_margin * excess.error, nan=np.inf).item())

    @property
    def new_loss_limit(self) -> float:
        """The new loss at which exactly `keep` of the gain is left."""
        return self._highest_allowed(self.new_loss(self.base), self.new_loss(self.finetuned))

    def old_loss(self, candidate: Candidate) -> float:
        return float(np.mean(self.data.means(self.data.costs(candidate.scores))[:-1]))

    def new_loss(self, candidate: Candidate) -> float:
        return float(self.data.means(self.data.costs(candidate.scores))[-1])

    @property
    def has_exact_answers(self) -> bool:
        return has_exact_answers(self.finetuned.scores[-1])

    def new_task_costs(self, candidate: Candidate) -> tuple[float, float]:
        """Return a key that sorts the best on the new task first: by exact match, and then by loss."""
        exact_match = float(candidate.scores[-1][EXACT_MATCH].mean()) if self.has_exact_answers else 0.0
        return -exact_match, self.new_loss(candidate)

    def generate_once(self, candidate: Candidate) -> GenerationScores:
        """Return the scores of what a candidate generates, and have it generate if it has not yet."""
        assert self.score_generation is not None
        if candidate.generated is None:
            candidate.generated = self.score_generation(candidate)
        return candidate.generated

    def _has_lower_old_costs(self, candidate: Candidate) -> bool:
        """Tell whether its old loss is clearly lower than the fine-tuned model's, and no old score is worse."""
        if self.data.find_harmed(candidate.scores, self.finetuned.scores):
            return False
        for position in self.data.positions_before_loss:
            rise = self.data.old_mean(self._cost_difference(candidate, self.finetuned, position))
            if not rise.value.item() <= _TOLERANCE:
                return False
        fall = self.data.old_mean(self._cost_difference(self.finetuned, candidate))
        return fall.value.item() > self.config.significance * fall.error.item() + 1e-6

    def _extra_forgetting(self, candidate: Candidate, other: Candidate) -> Estimate:
        """Estimate how much more one candidate forgets than another: in what it generates, or else in its loss."""
        if self.score_generation is None:
            return self.data.old_mean(self._cost_difference(candidate, other))
        return independent_mean(self.generate_once(candidate).old_costs - self.generate_once(other).old_costs)

    def _new_costs_by_metric(self, candidate: Candidate) -> list[list[float]]:
        """For each metric of the new task, return the mean costs of the base model, the fine-tuned one and this one."""
        models = (self.base, self.finetuned, candidate)
        costs = []
        for position in (*self.data.positions_before_loss, LOSS):
            costs.append([self.data.means(self.data.costs(model.scores, position))[-1] for model in models])
        if self.has_exact_answers:
            costs.append([-float(model.scores[-1][EXACT_MATCH].mean()) for model in models])
        if candidate.generated and candidate.generated.new_cost is not None:
            costs.append([self.generate_once(model).new_cost or 0.0 for model in models])
        return costs

    def _cost_difference(self, candidate: Candidate, other: Candidate, position: int = LOSS) -> PerExample:
        return subtract(self.data.costs(candidate.scores, position), self.data.costs(other.scores, position))

    def _highest_allowed(self, base_cost: float, finetuned_cost: float) -> float:
        return finetuned_cost + (1 - self.keep) * max(base_cost - finetuned_cost, 0)
