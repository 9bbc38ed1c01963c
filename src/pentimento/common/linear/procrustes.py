"""Rigid alignment of paired features, and how alike two sets of them are."""

from dataclasses import dataclass

import numpy as np

from pentimento.common.linear import Cloud, Readout, as_cloud, resized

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
        """Map (examples, source units) to (examples, target units)."""
        turned = self._turned(features - self.source_mean, self.rotation, len(self.target_mean))
        return self.scale * turned + self.target_mean

    @property
    def matrix(self) -> np.ndarray:
        """R, from all source units to all target units."""
        return self._turned(np.eye(len(self.source_mean)), self.rotation, len(self.target_mean))

    def before(self, head: Readout) -> Readout:
        """The readout of source features that maps them, and then applies `head`."""
        weight = resized(head.weight, len(self.target_mean))
        turned = self.scale * self._turned(weight, self.rotation.T, len(self.source_mean))
        return Readout(turned, head.bias + weight @ self.target_mean - turned @ self.source_mean, head.classes)

    def _turned(self, rows: np.ndarray, rotation: np.ndarray, units: int) -> np.ndarray:
        """The first `units` columns of `rows` times R, or times its inverse."""
        rows = resized(rows, max(len(self.source_mean), len(self.target_mean)))
        if self.basis is None:
            rows[:, self.moving] = rows[:, self.moving] @ rotation
        else:
            inside = rows[:, self.moving] @ self.basis
            rows[:, self.moving] += (inside @ rotation - inside) @ self.basis.T
        return rows[:, :units]


def align(source: np.ndarray | Cloud, target: np.ndarray | Cloud, *, scaling: str = "least-squares") -> Alignment:
    """The translation, orthogonal map and scale that bring the rows of `source` closest to those of `target`.

    Where the examples leave the map open (fewer examples than units, or dead units), it is the optimal map
    nearest the identity. `scaling="variance"` matches the total variance in place of the least-squares
    scale, which shrinks features that fit poorly.
    """
    source, target = as_cloud(source), as_cloud(target)
    moving, basis = np.union1d(source.alive, target.alive), None
    rows, columns = moving.searchsorted(source.alive), moving.searchsorted(target.alive)
    if 2 * source.examples < len(moving):  # Outside the span of both sets, the nearest map is the identity.
        both = np.zeros((len(moving), 2 * source.examples))
        both[rows, : source.examples], both[columns, source.examples :] = source.centred.T, target.centred.T
        basis, inside = np.linalg.qr(both)
        cross = inside[:, : source.examples] @ inside[:, source.examples :].T
    else:
        cross = np.zeros((len(moving), len(moving)))
        cross[np.ix_(rows, columns)] = source.centred.T @ target.centred
    rotation, overlap = _nearest_rotation(cross)
    if not (source.norm and target.norm):
        return Alignment(source.mean, target.mean, 0.0, moving, basis, rotation, np.nan, np.nan)
    scale = target.norm / source.norm if scaling == "variance" else overlap / source.norm**2
    disparity = 1 - (overlap / (source.norm * target.norm)) ** 2
    rounding = 1e-12 if source.centred.dtype == target.centred.dtype == float else 1e-6
    distance = float(np.sqrt(disparity)) if disparity > rounding else 0.0
    cka = float(np.vdot(cross, cross) / (np.linalg.norm(source.gram) * np.linalg.norm(target.gram)))
    return Alignment(source.mean, target.mean, scale, moving, basis, rotation, distance, min(cka, 1.0))


def _nearest_rotation(cross: np.ndarray) -> tuple[np.ndarray, float]:
    """Of the orthogonal R that maximise tr(Rᵀ cross), the one with the largest trace; and that maximum."""
    if not cross.size:
        return cross, 0.0
    left, values, right = np.linalg.svd(cross)
    rank = int((values > 1e-12 * values[0]).sum())
    rotation = left[:, :rank] @ right[:rank]
    if rank < len(values):
        inner_left, _, inner_right = np.linalg.svd(left[:, rank:].T @ right[rank:].T)
        rotation += left[:, rank:] @ (inner_left @ inner_right) @ right[rank:]
    return rotation, float(values.sum())
