"""Rare huge examples, and directions far louder than the rest. Either would take over a least-squares fit."""

from typing import NamedTuple

import numpy as np

from pentimento.common.linear.cloud import Cloud
from pentimento.common.linear.gaussian import class_means

SPIKE = 4.0
"""An example is a spike if it is this many times as far from the centre as nine in ten are."""

GAP = 5.0
"""Directions are loud if the variance of each is this many times that of any other."""

DEAFENING = 150.0
"""Ordinary training makes a new task's direction loud too, but not by this ratio."""

_MOST_LOUD = 32


def calm(features: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, Cloud]:
    """A mask of the examples that are not spikes, and those examples. A group that lies far out as a whole stays."""
    rows, cloud = np.ones(len(features), bool), Cloud(features)
    for _ in range(4):  # A large spike hides smaller ones.
        squares = np.einsum("ij,ij->i", cloud.centred, cloud.centred)
        far = _far(squares)
        if not far.any() and (loud := loud_directions(cloud, groups[rows])).ratio > DEAFENING:
            along = (cloud.centred @ loud.axes) ** 2
            far = _far(np.column_stack([along, squares - along.sum(1)])).max(1)
        far &= (np.bincount(groups[rows], far) < np.bincount(groups[rows]) / 2)[groups[rows]]
        if not far.any():
            break
        rows[np.flatnonzero(rows)[far]] = False
        cloud = Cloud(features[rows])
    return rows, cloud


class Loud(NamedTuple):
    """Orthonormal `axes` (living units, directions), and the variance along the first over that along any other."""

    axes: np.ndarray
    ratio: float


def loud_directions(cloud: Cloud, groups: np.ndarray) -> Loud:
    """The directions that stand far above the rest, and say little about the groups."""
    variances, axes = cloud.spectrum[0][::-1], cloud.spectrum[1][:, ::-1]
    most = min(_MOST_LOUD, len(variances) // 3)
    gaps = variances[:most] > GAP * variances[1 : most + 1]
    gaps |= variances[:most] > (variances.sum() - variances.cumsum())[:most]  # Or it outweighs all that follow.
    if not gaps.any():
        return Loud(axes[:, :0], 0.0)
    top = axes[:, : np.flatnonzero(gaps)[-1] + 1]
    scores, sizes = cloud.centred @ top.astype(cloud.centred.dtype), np.unique(groups, return_counts=True)[1]
    told = sizes @ class_means(scores, groups) ** 2 / (scores**2).sum(0)
    loud = np.flatnonzero(told < 0.1 + 2 * len(sizes) / cloud.examples)
    return Loud(top[:, loud], float(variances[loud].max(initial=0) / np.delete(variances, loud).max()))


def quietened(sizes: np.ndarray) -> np.ndarray:
    """From the units' standard deviations, a factor for each: 1, or for a loud unit what makes it ordinary."""
    usual = np.quantile(sizes, 0.8) if sizes.size else 0.0
    return np.divide(usual, sizes, out=np.ones(len(sizes)), where=(sizes > 2 * SPIKE * usual) & (usual > 0))


def _far(squares: np.ndarray) -> np.ndarray:
    usual = np.quantile(squares, 0.9, axis=0)
    return (squares > SPIKE**2 * usual) & (usual > 0)
