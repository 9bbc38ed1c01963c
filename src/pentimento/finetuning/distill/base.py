"""What a repair is given, and what it must do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from pentimento.common import Steps
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.weights import BASE, FINETUNED, Blend, Precision, WeightVersions

TEACHERS = {"old": BASE, "new": FINETUNED}
"""The model to follow on each task."""


@dataclass(frozen=True)
class Fitting:
    """`data` has the part of the tasks "old" and "new" that may be fitted on.

    `old_head` stands in for the model's own on old data, if that has other classes. `saved` is how candidates are
    rounded.
    """

    weights: WeightVersions
    data: Mapping[str, Corpus]
    old_head: LinearHead | None = None
    saved: Precision = field(default_factory=dict)
    seed: int = 0

    @property
    def cache(self) -> DiskCache:
        return self.weights.store.cache

    def head(self, task: str) -> LinearHead:
        return self.old_head if self.old_head and task == "old" else self.weights.predictor.head


class Repair(Protocol):
    """`name` is what its candidate is called. `cost` is about what percentage of a whole repair's time it takes."""

    name: str
    cost: int

    def candidate(self, fitting: Fitting, start: Blend, steps: Steps) -> Blend | None:
        """A blend, perhaps of a version that it has put in the weights; or None, if it has nothing to offer.

        It may leave any weights loaded. Slow steps go through `fitting.work`, so that a killed run goes on.
        """
