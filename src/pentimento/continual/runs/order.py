"""Detect features whose rows are not in the same order as their labels, or as in the other phases.

Two tables of the same examples are *dependent* if a direction of one correlates with a direction of the other. A
shuffle destroys that dependence, but leaves the distribution of the rows as it was. Forgetting changes the
distribution, and a network that has forgotten still computes a function of the same inputs. So rows are refused only
if the dependence is gone and the features still have their structure. `benchmarks/harm.py` counts the errors.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
from scipy.linalg import lapack
from scipy.spatial.distance import cdist
from scipy.special import chdtri

from pentimento.common import InputError
from pentimento.continual.runs.keys import SPLITS, Key, Split
from pentimento.continual.runs.run import Features, LearnedTask, Run

# The check looks at a sample of the rows and at their leading directions, which bounds its time.
_MAX_ROWS = 1000
_MAX_DIRECTIONS = 16
_ROWS_PER_DIRECTION = 8  # With fewer, directions would correlate by chance.

# Dependence is measured in standard deviations above what unrelated tables show.
_NO_DEPENDENCE = 3.0
_CLEAR_DEPENDENCE = 10.0

_MAX_CHOLESKY_CONDITION = 1e4  # Up to this condition number, a basis is orthonormal to about eight digits.

_MIN_ROWS_ALONE = 80  # With fewer examples, a split that shows no dependence may just be too small.
_N_NEIGHBOURS = 5
_MIN_MIXING = 0.44  # For two samples of one distribution, `_measure_mixing` is about 0.5.


@dataclass(frozen=True)
class _Sample:
    """Some rows of one split in one phase. Each basis has orthonormal columns, and a row for each example."""

    key: Key
    features: np.ndarray
    label_basis: np.ndarray
    basis: np.ndarray  # The features' leading directions.
    residual_basis: np.ndarray  # The same, without what the labels explain.
    structured: bool


class _SampledLabels:
    """The rows of one split that are looked at, and their labels. Both are the same in every phase."""

    def __init__(self, groups: np.ndarray, n_directions: int) -> None:
        self.rows = np.random.default_rng(0).permutation(len(groups))[:_MAX_ROWS]
        self._groups = np.unique(groups[self.rows], return_inverse=True)[1]
        one_hot = np.eye(self._groups.max() + 1)[self._groups]
        self._averaging = (one_hot / one_hot.sum(0)).T
        self.basis = _compute_leading_basis(one_hot - one_hot.mean(0), n_directions)

    def subtract_group_means(self, values: np.ndarray) -> np.ndarray:
        """Remove from `values` (rows, columns) what the labels explain."""
        return values - (self._averaging @ values)[self._groups]


class OrderCheck:
    """Check the order of one task's rows. Call `add` with each of its phases in turn."""

    def __init__(self, run: Run, task: LearnedTask) -> None:
        self._run = run
        self._task = task
        groups = {split: task.objective.groups(task.targets[split]).numbers for split in SPLITS}
        fewest = min(len(numbers) for numbers in groups.values())
        self._directions = int(np.clip(fewest // _ROWS_PER_DIRECTION, 1, _MAX_DIRECTIONS))
        self._labels = {split: _SampledLabels(groups[split], self._directions) for split in SPLITS}
        self._previous: dict[Split, _Sample] = {}
        self._previous_structured: dict[Split, _Sample] = {}

    def add(self, phase: int, features: Features) -> None:
        """Raise `InputError` if a split of this phase is out of order."""
        samples = {split: self._sample(split, phase, table) for split, table in zip(SPLITS, features, strict=True)}
        for split, other in (SPLITS, SPLITS[::-1]):
            sample = samples[split]
            if self._should_fit_labels(phase, split, sample) and _is_shuffled_against_labels(sample, samples[other]):
                raise self._error(sample.key, Key.targets(self._task.name, split))
        for split, other in (SPLITS, SPLITS[::-1]):
            sample = samples[split]
            if self._previous and _is_shuffled_between_phases(
                self._previous[split], sample, self._previous[other], samples[other]
            ):
                raise self._error(sample.key, self._previous[split].key)
            if sample.structured:
                earlier = self._previous_structured.get(split)
                if earlier is not None and _measure_dependence(earlier.basis, sample.basis) < _NO_DEPENDENCE:
                    raise self._error(sample.key, earlier.key)
                self._previous_structured[split] = sample
        self._previous = samples

    def _should_fit_labels(self, phase: int, split: Split, sample: _Sample) -> bool:
        """Tell whether a lack of dependence on the labels would speak of a shuffle, and not of forgetting."""
        if phase <= self._task.onset:
            # A small test set cannot show that it lacks the clusters of examples that were learned by heart.
            return phase == self._task.onset and (split == "train" or len(sample.basis) >= _MIN_ROWS_ALONE / 2)
        # Noisy training labels fit the features only while they are known by heart.
        return split == "test" and _measure_dependence(self._previous[split].basis, sample.basis) < _NO_DEPENDENCE

    def _sample(self, split: Split, phase: int, table: np.ndarray) -> _Sample:
        labels = self._labels[split]
        features = table[labels.rows]
        centred = features.astype(float)
        centred -= centred.mean(0)
        basis = _compute_leading_basis(centred, self._directions)
        return _Sample(
            key=Key(self._task.name, split, phase),
            features=features,
            label_basis=labels.basis,
            basis=basis,
            residual_basis=_orthonormalize(labels.subtract_group_means(basis), 1.0),
            structured=_count_effective_rows(basis) >= _MIN_ROWS_ALONE / 2 and _units_correlate(centred),
        )

    def _error(self, key: Key, reference: Key) -> InputError:
        return InputError(
            f"{self._run.name}: the rows of '{key}' and '{reference}' are not in the same order, which happens when a "
            "loader shuffles. Every phase needs the same examples, in the order of their labels. If you are sure of "
            "the order, pass --no-check-order (check_order=False)."
        )


def _is_shuffled_against_labels(sample: _Sample, other: _Sample) -> bool:
    """Tell whether a split is unrelated to its labels, though it has the clusters that fit the other split's."""
    if not _lacks_expected_dependence((sample.label_basis, sample.basis), (other.label_basis, other.basis)):
        return False
    # A network that only memorised its training examples does not put test examples in these clusters.
    directions = _orthonormalize((other.features - other.features.mean(0)).T @ other.label_basis)
    return _measure_mixing(sample.features @ directions, other.features @ directions) > _MIN_MIXING


def _is_shuffled_between_phases(before: _Sample, after: _Sample, other_before: _Sample, other_after: _Sample) -> bool:
    """Tell whether a split's rows are unrelated between two phases within classes, while the other split's are."""
    residuals = (before.residual_basis, after.residual_basis)
    other_residuals = (other_before.residual_basis, other_after.residual_basis)
    if not _lacks_expected_dependence(residuals, other_residuals):
        return False
    # A shuffle leaves the two splits with the same distribution, in both phases.
    if not _measure_mixing(before.features, other_before.features) > _MIN_MIXING:
        return False
    return _measure_mixing(after.features, other_after.features) > _MIN_MIXING


def _lacks_expected_dependence(own: tuple[np.ndarray, np.ndarray], other: tuple[np.ndarray, np.ndarray]) -> bool:
    """Tell whether one pair of bases shows no dependence, though the other pair shows enough for it to be seen."""
    if min(_count_effective_rows(basis) / len(basis) for basis in (*own, *other)) < 0.2:
        return False  # A few examples decide, as in a nearly dead layer.
    expected = _measure_dependence(*other) * min(len(own[0]) / len(other[0]), 1)
    return expected > _CLEAR_DEPENDENCE and _measure_dependence(*own) < _NO_DEPENDENCE


def _measure_dependence(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pillai's trace of two bases, standardised by its chi-squared distribution under a shuffle."""
    freedom = first.shape[1] * second.shape[1]
    if not freedom:
        return np.nan
    statistic = (len(first) - 1) * np.sum((first.T @ second) ** 2)
    return float((statistic - freedom) / np.sqrt(2 * freedom))


def _compute_leading_basis(table: np.ndarray, count: int) -> np.ndarray:
    """Approximate the first `count` left singular vectors, by two steps of subspace iteration."""
    basis = _orthonormalize(table @ _draw_directions(table.shape[1], count))
    for _ in range(2):
        basis = _orthonormalize(table @ _orthonormalize(table.T @ basis))
    return basis


@lru_cache(maxsize=4)
def _draw_directions(n_units: int, count: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(n_units, count))


def _orthonormalize(columns: np.ndarray, scale: float | None = None) -> np.ndarray:
    """Return orthonormal columns with the same span, without directions that are rounding errors beside `scale`."""
    if columns.size:
        # A Cholesky factorisation is much faster than an SVD, and as good if every direction is far above rounding.
        gram = columns.T @ columns
        factor, status = lapack.dpotrf(gram)
        if status == 0:
            inverse, _ = lapack.dtrtri(factor)
            squared_scale = scale**2 if scale else np.trace(gram)
            if squared_scale * np.vdot(inverse, inverse) < _MAX_CHOLESKY_CONDITION**2:
                return columns @ inverse
    left, values, _ = np.linalg.svd(columns, full_matrices=False)
    return left[:, values > 1e-6 * (scale or values.max(initial=0))]


def _count_effective_rows(basis: np.ndarray) -> float:
    """Count the examples that carry a basis, as the participation ratio of their leverages."""
    leverage = np.sum(basis**2, axis=1)
    return float(leverage.sum() ** 2 / (leverage @ leverage)) if basis.size else 0.0


def _units_correlate(centred: np.ndarray) -> bool:
    """Tell whether the units are clearly correlated, as those of independent noise are not."""
    sizes = np.sqrt(np.einsum("ij,ij->j", centred, centred))
    units = np.flatnonzero(sizes > 1e-6 * sizes.max())[:64]
    if len(units) < 2 or len(centred) < _MIN_ROWS_ALONE:
        return False
    standardized = centred.take(units, axis=1) / sizes[units]
    correlations = standardized.T @ standardized
    sum_over_pairs = (np.vdot(correlations, correlations) - len(units)) / 2
    n_pairs = len(units) * (len(units) - 1) // 2
    return bool((len(centred) - 1) * sum_over_pairs > _compute_correlation_threshold(n_pairs))


@cache
def _compute_correlation_threshold(n_pairs: int) -> float:
    return max(2 * n_pairs, chdtri(n_pairs, 1e-9))  # The upper 1e-9 point of chi-squared.


def _measure_mixing(first: np.ndarray, second: np.ndarray) -> float:
    """Return the share of the rows' nearest neighbours that are in the other table."""
    count = min(len(first), len(second), 300)
    pooled = np.concatenate([first[:count], second[:count]])
    distances = cdist(pooled, pooled, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    is_second = np.arange(len(pooled)) >= count
    neighbours = distances.argsort(1)[:, :_N_NEIGHBOURS]
    return float(np.mean(is_second[neighbours] != is_second[:, None]))
