"""The interface of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import numpy as np

from pentimento.common import InputError
from pentimento.common.linear import PreparedFeatures, Probe, Readout, draw_ranks_in_groups, remove_outliers
from pentimento.common.terms import Terms

ExampleLoss = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes a readout's logits (rows, examples) and those examples' numbers, and gives each one's loss."""

# Outliers can matter to a score only if they are at least this fraction of the examples, and this many.
_MIN_OUTLIER_FRACTION = 0.02
_MIN_OUTLIERS = 16
# They are then kept if training on them raises the validation score by more than this.
_MIN_GAIN_FROM_OUTLIERS = 0.02


class TargetError(ValueError):
    """What is wrong with some targets, in words that follow their name: "must hold integers"."""


@contextmanager
def convert_target_errors(subject: str) -> Iterator[None]:
    """Turn a `TargetError` into an error for the user, about `subject`."""
    try:
        yield
    except TargetError as problem:
        raise InputError(f"{subject} {problem}.") from None


class Groups(NamedTuple):
    """A partition of examples: each group's name, and the number of each example's group. No group is empty."""

    names: list[str]
    numbers: np.ndarray


class Objective(ABC):
    """One kind of task. It has no state, and one battery of tests holds every objective to the same checks.

    Attributes:
        terms: What its scores are called, and which way is better.
        exclusive: Whether a head's rows are classes that compete, so that only differences between logits matter.
            If not, each row answers one column of the targets.
        balanced: Whether all classes count alike, however many examples each has.
    """

    terms: ClassVar[Terms]
    exclusive: ClassVar[bool]
    balanced: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The name as users write it."""
        return self.terms.objective

    @abstractmethod
    def read(self, values: np.ndarray) -> np.ndarray:
        """Convert a user's targets to the one form that the other methods take. Raises `TargetError`."""

    @abstractmethod
    def check(self, targets: np.ndarray, train: np.ndarray) -> None:
        """Raise `TargetError` unless a readout fitted to `train` can be scored on `targets`."""

    @abstractmethod
    def labels(self, targets: np.ndarray) -> np.ndarray:
        """Return what a head needs a row for, sorted: the classes, or the numbers of the columns."""

    @abstractmethod
    def groups(self, targets: np.ndarray) -> Groups:
        """Group examples with similar targets, for stratified sampling and for plots."""

    @abstractmethod
    def fit_probe(
        self,
        features: np.ndarray | PreparedFeatures,
        targets: np.ndarray,
        *,
        seed: int = 0,
        strength: float | None = None,
    ) -> Probe:
        """Fit the best linear readout. Its L2 penalty is tuned, unless a `strength` is given.

        Rotating, shifting or rescaling the features as a whole changes no output.
        """

    @abstractmethod
    def compute_statistics(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute the statistics of each example that the score needs, along the first axis."""

    @abstractmethod
    def summarise(self, means: np.ndarray) -> np.ndarray:
        """Compute scores from statistics averaged over examples. The first axis has an entry for each sample."""

    @abstractmethod
    def loss(self, readout: Readout, targets: np.ndarray) -> ExampleLoss:
        """Return the smooth loss by which a unit's importance is measured."""

    def fit_approximate_probe(
        self, features: np.ndarray | PreparedFeatures, targets: np.ndarray, *, seed: int = 0
    ) -> Probe:
        """Fit as `fit_probe` does, but tune the penalty on a sample where a full search would take minutes."""
        return self.fit_probe(features, targets, seed=seed)

    def probe(self, features: np.ndarray, targets: np.ndarray, seed: int = 0, *, quick: bool = False) -> Probe:
        """Fit a probe on the examples that are not outliers. If `quick`, use `fit_approximate_probe`."""
        kept, prepared = self.drop_harmful_outliers(features, targets, self.groups(targets).numbers)
        fit = self.fit_approximate_probe if quick else self.fit_probe
        return fit(prepared, targets[kept], seed=seed)

    def drop_harmful_outliers(
        self, features: np.ndarray, targets: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, PreparedFeatures]:
        """Remove outliers, unless they help on held-out examples, as they do where a layer is nearly dead."""
        kept, prepared = remove_outliers(features, groups)
        if (~kept).sum() < max(_MIN_OUTLIER_FRACTION * len(kept), _MIN_OUTLIERS):
            return kept, prepared

        strata = 2 * groups + kept  # A group's outliers are halved too.
        validation = draw_ranks_in_groups(strata, np.random.default_rng(0)) % 2 == 1

        def validation_score(train: np.ndarray) -> float:
            probe = self.fit_probe(features[train], targets[train])
            return self.signed_score(probe, features[validation], targets[validation])

        without_outliers = validation_score(~validation & kept)
        with_outliers = validation_score(~validation)
        if with_outliers > without_outliers + _MIN_GAIN_FROM_OUTLIERS:
            return np.ones_like(kept), PreparedFeatures(features)
        return kept, prepared

    def fit_constant_baseline(self, targets: np.ndarray) -> Readout:
        """Fit the baseline that ignores the input, such as the majority class."""
        return self.fit_probe(np.zeros((len(targets), 1)), targets)

    def as_logits(self, outputs: np.ndarray) -> np.ndarray:
        """Convert a model's outputs (examples, rows) to logits, if they are probabilities."""
        return outputs

    def list_example_labels(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the example and the label of every pair of the two, so that sampling can keep each label."""
        return np.zeros(0, int), np.zeros(0, int)

    def labelled(self, targets: np.ndarray) -> np.ndarray:
        """Return a mask of the examples that have a target. The others are left out of everything."""
        return np.ones(len(targets), bool)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Return each example's stratum. A bootstrap resample keeps the size of every stratum."""
        return np.zeros(len(targets), int)

    def find_unscored_columns(self, targets: np.ndarray) -> list[int]:
        """Return the columns of `targets` that the score leaves out."""
        return []

    def count_labels(self, rows: int) -> int:
        """Count the labels that a head with so many rows stands for. One logit tells two classes apart."""
        return max(rows, 2) if self.exclusive else rows

    def score(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> float:
        """Score `readout` on these examples."""
        return self.score_statistics(self.compute_statistics(readout, features, targets))

    def signed_score(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> float:
        """Score `readout`, with the sign for which higher is better."""
        return self.terms.sign * self.score(readout, features, targets)

    def score_statistics(self, tallies: np.ndarray) -> float:
        """Compute one score from the statistics of all examples."""
        return float(self.summarise(tallies.mean(0, dtype=float, keepdims=True))[0])
