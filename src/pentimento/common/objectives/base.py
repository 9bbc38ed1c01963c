"""The interface of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar, NamedTuple

import numpy as np

from pentimento.common import InputError
from pentimento.common.linear import Cloud, Probe, Readout, calm, ranks_in_groups
from pentimento.common.terms import Terms

ExampleLoss = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Takes a readout's logits (rows, examples) and those examples' numbers, and gives each one's loss."""
_TELLING, _FEWEST_TELLING = 0.02, 16
"""The share and the number of spikes that could matter to a score. The share is also the gain that keeps them."""


class TargetError(ValueError):
    """What is wrong with some targets, in words that follow their name: "must hold integers"."""


@contextmanager
def blaming(subject: str) -> Iterator[None]:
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
    """One kind of task. It has no state, and `tests/objectives/test_battery.py` holds every one to the same checks.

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
        """As users write it."""
        return self.terms.objective

    @abstractmethod
    def read(self, values: np.ndarray) -> np.ndarray:
        """A user's targets in the one form that the other methods take. Raises `TargetError`."""

    @abstractmethod
    def check(self, targets: np.ndarray, train: np.ndarray) -> None:
        """Raise `TargetError` unless a readout fitted to `train` can be scored on `targets`."""

    @abstractmethod
    def labels(self, targets: np.ndarray) -> np.ndarray:
        """What a head needs a row for, sorted: the classes, or the numbers of the columns."""

    @abstractmethod
    def groups(self, targets: np.ndarray) -> Groups:
        """Examples with like targets. Held-out and stored examples are drawn from each group, and each is plotted."""

    @abstractmethod
    def fit_probe(
        self, features: np.ndarray | Cloud, targets: np.ndarray, *, seed: int = 0, strength: float | None = None
    ) -> Probe:
        """The best linear readout, with the penalty that suits unless a `strength` is given.

        Rotating, shifting or rescaling the features as a whole changes no output.
        """

    @abstractmethod
    def tallies(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """What the score needs to know of each example, along the first axis."""

    @abstractmethod
    def summarise(self, means: np.ndarray) -> np.ndarray:
        """Scores, from tallies that were averaged over examples. The first axis has one entry for each sample."""

    @abstractmethod
    def loss(self, readout: Readout, targets: np.ndarray) -> ExampleLoss:
        """The smooth loss by which a unit's importance is measured."""

    def quick_probe(self, features: np.ndarray | Cloud, targets: np.ndarray, *, seed: int = 0) -> Probe:
        """`fit_probe`, or nearly that where it would take minutes."""
        return self.fit_probe(features, targets, seed=seed)

    def probe(self, features: np.ndarray, targets: np.ndarray, seed: int = 0, *, quick: bool = False) -> Probe:
        """`fit_probe`, on the examples that are not spikes."""
        rows, cloud = self.without_spikes(features, targets, self.groups(targets).numbers)
        return (self.quick_probe if quick else self.fit_probe)(cloud, targets[rows], seed=seed)

    def without_spikes(self, features: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, Cloud]:
        """As `calm`. But all stay if the large ones help on held-out examples, as where a layer is nearly dead."""
        rows, cloud = calm(features, groups)
        if (~rows).sum() < max(_TELLING * len(rows), _FEWEST_TELLING):
            return rows, cloud
        held = (ranks_in_groups(2 * groups + rows, np.random.default_rng(0)) % 2).astype(bool)
        probes = (self.fit_probe(features[some], targets[some]) for some in (~held & rows, ~held))
        without, with_all = (self.merit(each, features[held], targets[held]) for each in probes)
        return (np.ones_like(rows), Cloud(features)) if with_all > without + _TELLING else (rows, cloud)

    def constant(self, targets: np.ndarray) -> Readout:
        """The best answer that ignores the input, such as the commonest class. Its score is the floor."""
        return self.fit_probe(np.zeros((len(targets), 1)), targets)

    def as_logits(self, outputs: np.ndarray) -> np.ndarray:
        """A model's outputs (examples, rows) as a head would give them, if they are probabilities."""
        return outputs

    def carriers(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each example's number, once for each label that it has; and those labels. Sampling must lose no label."""
        return np.zeros(0, int), np.zeros(0, int)

    def labelled(self, targets: np.ndarray) -> np.ndarray:
        """Return a mask of the examples that have a target. The others are left out of everything."""
        return np.ones(len(targets), bool)

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A number for each example. A resample keeps the count of each."""
        return np.zeros(len(targets), int)

    def unscored(self, targets: np.ndarray) -> list[int]:
        """The columns of `targets` that the score leaves out."""
        return []

    def answers(self, rows: int) -> int:
        """How many labels a head with so many rows stands for. One logit tells two classes apart."""
        return max(rows, 2) if self.exclusive else rows

    def score(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> float:
        """How well `readout` does on these examples."""
        return self.score_of(self.tallies(readout, features, targets))

    def merit(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> float:
        """The score, turned so that more is better."""
        return self.terms.sign * self.score(readout, features, targets)

    def score_of(self, tallies: np.ndarray) -> float:
        """The score of all the examples tallied."""
        return float(self.summarise(tallies.mean(0, dtype=float, keepdims=True))[0])
