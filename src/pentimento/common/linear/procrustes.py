"""Rigid alignment of paired features, and how alike two sets of them are."""

from dataclasses import dataclass

import numpy as np

from pentimento.common.linear import PreparedFeatures, Readout, prepare_features, resize_columns

SCALINGS = ("least-squares", "variance")


@dataclass(frozen=True)
class Alignment:
    """The map x ↦ scale · (x − source_mean) R + target_mean, which applies to new points too.

    R is orthogonal. It acts as `rotation` on the `moving` units (within the columns of `basis`, if there is
    one) and as the identity elsewhere. The narrower side is padded with zeros.

    `distance` is the Procrustes distance, from 0 (the same shape) to 1: the root of SciPy's disparity.
    `cka` is linear centred kernel alignment. Both are NaN if either side is constant.
    """

    source_mean: np.ndarray
    target_mean: np.ndarray
    scale: float
    moving: np.ndarray
    basis: np.ndarray | None
    rotation: np.ndarray
    distance: float
    cka: float

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Map (n_examples, n_source_features) to (n_examples, n_target_features)."""
        rotated = self._rotate(features - self.source_mean, self.rotation, len(self.target_mean))
        return self.scale * rotated + self.target_mean

    @property
    def matrix(self) -> np.ndarray:
        """R, of shape (n_source_features, n_target_features)."""
        return self._rotate(np.eye(len(self.source_mean)), self.rotation, len(self.target_mean))

    def compose_with_head(self, head: Readout) -> Readout:
        """Return the readout of source features that first maps them, and then applies `head`."""
        head_weight = resize_columns(head.weight, len(self.target_mean))
        weight = self.scale * self._rotate(head_weight, self.rotation.T, len(self.source_mean))
        bias = head.bias + head_weight @ self.target_mean - weight @ self.source_mean
        return Readout(weight, bias, head.classes)

    def _rotate(self, rows: np.ndarray, rotation: np.ndarray, n_columns: int) -> np.ndarray:
        """Multiply `rows` by R or by its inverse, and keep the first `n_columns`."""
        rows = resize_columns(rows, max(len(self.source_mean), len(self.target_mean)))
        if self.basis is None:
            rows[:, self.moving] = rows[:, self.moving] @ rotation
        else:
            in_basis = rows[:, self.moving] @ self.basis
            rows[:, self.moving] += (in_basis @ rotation - in_basis) @ self.basis.T
        return rows[:, :n_columns]


def align(
    source: np.ndarray | PreparedFeatures, target: np.ndarray | PreparedFeatures, *, scaling: str = "least-squares"
) -> Alignment:
    """Fit the translation, orthogonal map and scale that bring the rows of `source` closest to those of `target`.

    Where the examples leave the map open (fewer examples than features, or constant features), it is the optimal map
    nearest the identity. `scaling="variance"` matches the total variance in place of the least-squares
    scale, which shrinks features that fit poorly.
    """
    source = prepare_features(source)
    target = prepare_features(target)
    moving = np.union1d(source.varying_columns, target.varying_columns)
    cross, basis = _cross_product(source, target, moving)
    rotation, nuclear_norm = _nearest_rotation(cross)
    if not (source.norm and target.norm):
        return Alignment(source.mean, target.mean, 0.0, moving, basis, rotation, np.nan, np.nan)

    scale = target.norm / source.norm if scaling == "variance" else nuclear_norm / source.norm**2
    disparity = 1 - (nuclear_norm / (source.norm * target.norm)) ** 2
    rounding_error = 1e-12 if source.centred.dtype == target.centred.dtype == float else 1e-6
    distance = float(np.sqrt(disparity)) if disparity > rounding_error else 0.0
    cka = float(np.vdot(cross, cross) / (np.linalg.norm(source.gram) * np.linalg.norm(target.gram)))
    return Alignment(source.mean, target.mean, scale, moving, basis, rotation, distance, min(cka, 1.0))


def _cross_product(
    source: PreparedFeatures, target: PreparedFeatures, moving: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Compute sourceᵀ target over the `moving` features.

    Returns:
        The product, and the orthonormal basis that it is expressed in. That is None for the features themselves.
    """
    source_features = moving.searchsorted(source.varying_columns)
    target_features = moving.searchsorted(target.varying_columns)
    n_examples = source.n_examples
    if 2 * n_examples >= len(moving):
        cross = np.zeros((len(moving), len(moving)))
        cross[np.ix_(source_features, target_features)] = source.centred.T @ target.centred
        return cross, None

    # Outside the span of both sets of examples, the nearest map is the identity. So work within that span.
    examples = np.zeros((len(moving), 2 * n_examples))
    examples[source_features, :n_examples] = source.centred.T
    examples[target_features, n_examples:] = target.centred.T
    basis, coordinates = np.linalg.qr(examples)
    return coordinates[:, :n_examples] @ coordinates[:, n_examples:].T, basis


def _nearest_rotation(cross: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the orthogonal R of largest trace among those that maximise tr(Rᵀ cross), and that maximum."""
    if not cross.size:
        return cross, 0.0
    left, values, right = np.linalg.svd(cross)
    rank = int((values > 1e-12 * values[0]).sum())
    rotation = left[:, :rank] @ right[:rank]
    if rank < len(values):
        inner_left, _, inner_right = np.linalg.svd(left[:, rank:].T @ right[rank:].T)
        rotation += left[:, rank:] @ (inner_left @ inner_right) @ right[rank:]
    return rotation, float(values.sum())
