"""Signs that a task's examples are not what a diagnosis takes them for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from pentimento.core import Notice, notice
from pentimento.linear import class_means, unit_rows
from pentimento.runs.notices import Code
from pentimento.runs.run import Task

_SAMPLE = 144
_COLLAPSED = 0.9
"""If labels explain likeness so well, too little is left within a class to pair rows by."""


def label_notices(task: Task) -> Iterator[Notice]:
    """What the classes alone give cause to say."""
    if not task.objective.exclusive:
        return
    sizes = np.unique(task.targets["test"], return_counts=True)[1]
    if sizes.max() / sizes.sum() - 1 / len(sizes) >= 0.25 and sizes.sum() >= 30 and not task.objective.balanced:
        yield notice(Code.IMBALANCED, [task.name])
    if -100 in task.labels.tolist():
        yield notice(Code.IGNORED_LABEL, [task.name])


def leaked_share(train: np.ndarray, test: np.ndarray) -> float:
    """The share of test rows that are also training rows; 0 if rows repeat about as often within the training ones."""
    both = np.concatenate([train, test]) @ np.random.default_rng(0).normal(size=(train.shape[1], 3))
    tolerance = 1e-5 * np.median(np.abs(both - np.median(both, axis=0)))  # Batches of other sizes round otherwise.
    tree = KDTree(both[: len(train)])
    shared = np.mean(tree.query(both[len(train) :])[0] <= tolerance)
    usual = np.mean(tree.query(both[: len(train)], 2)[0][:, 1] <= tolerance)
    return float(shared) if shared > 0.01 + 2 * usual or (usual < 0.9 and shared == 1) else 0.0


class Likeness(NamedTuple):
    """For each pair in a sample of a split: whether it is of one group, its cosine, and that within the groups."""

    together: np.ndarray
    cosine: np.ndarray
    within: np.ndarray

    @classmethod
    def of(cls, features: np.ndarray, groups: np.ndarray) -> "Likeness":
        """The same rows are sampled in every phase."""
        rows = np.random.default_rng(0).permutation(len(groups))[:_SAMPLE]
        sample, index = features[rows].astype(float), np.unique(groups[rows], return_inverse=True)[1]
        sample = unit_rows(sample - np.median(sample[:25], axis=0))  # A spike then counts as any other example.
        sample -= sample.mean(0)
        within, pairs = sample - class_means(sample, index)[index], np.tri(len(rows), k=-1, dtype=bool)
        together = (index[:, None] == index)[pairs]
        # Taking out a group's mean makes its members look opposed, in any order.
        return cls(together, (sample @ sample.T)[pairs], (within @ within.T)[pairs][~together])


def misordered(now: dict[str, Likeness], onset: dict[str, Likeness] | None) -> list[str]:
    """The splits whose rows fit the labels, or the rows at onset, no better than chance while the other's clearly do.

    A network may have learned its training examples by heart, so labels speak only against those.
    """
    by_label = {split: _correlation(each.together, each.cosine) for split, each in now.items()}
    both = [*now.values(), *(onset or {}).values()]
    found = {"train"} if _unrelated(by_label["train"], by_label["test"], 0.1) else set()
    if onset is not None and not any(_correlation(e.together, e.cosine)[0] > _COLLAPSED for e in both):
        train, test = (_correlation(now[split].within, onset[split].within) for split in ("train", "test"))
        found |= {"train"} if _unrelated(train, test, 0.35) else {"test"} if _unrelated(test, train, 0.35) else set()
    return sorted(found)


def _correlation(one: np.ndarray, other: np.ndarray) -> tuple[float, float]:
    """With its standard deviation under chance."""
    if len(one) < 100 or not (spread := one.std() * other.std()):
        return np.nan, np.nan
    return float(np.vdot(one - one.mean(), other) / len(one) / spread), len(one) ** -0.5


def _unrelated(this: tuple[float, float], other: tuple[float, float], clear: float) -> bool:
    return other[0] > max(clear, 6 * other[1], 8 * this[1]) and this[0] < min(3 * this[1], other[0] / 4)
