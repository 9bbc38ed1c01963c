"""Baselines for repair: published methods, implemented here from their papers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.distance import cdist

from pentimento.common.linear.gaussian import class_means, regularise_covariance
from pentimento.common.linear.readout import Readout
from pentimento.common.objectives import CLASSIFICATION
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.method import CurrentData, Exemplars, FeaturePair, OnsetData, State, stack_feature_pairs

Compensation = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
"""Takes class means, and other examples' features before and after a phase. Gives the means after it."""


def sdc(means: np.ndarray, before: np.ndarray, after: np.ndarray, width: float) -> np.ndarray:
    """Semantic drift compensation (Yu et al. 2020): the kernel-weighted drift of nearby examples."""
    distances = cdist(_unit(means), _unit(before), "sqeuclidean")
    weights = np.exp((distances.min(1, keepdims=True) - distances) / (2 * width**2))
    return means + weights @ (after - before) / weights.sum(1, keepdims=True)


def ldc(means: np.ndarray, before: np.ndarray, after: np.ndarray, ridge: float) -> np.ndarray:
    """Learnable drift compensation (Gomez-Villa et al. 2024): a linear map from old to new features."""
    gram = regularise_covariance((before.T @ before).astype(float), ridge)
    return means + means @ np.linalg.solve(gram, before.T @ (after - before))


@dataclass(frozen=True)
class NearestMean:
    """The class whose mean is nearest, by distance or by `cosine`.

    With a `compensation`, the means from onset are moved by it, and stored examples join the data that it sees.
    Without, they are the stored examples' means, or else stay where they were.
    """

    compensation: Compensation | None = None
    cosine: bool = False

    def learn(self, onset: OnsetData, rows: np.ndarray) -> State:
        return {"means": class_means(onset.features, onset.targets), "classes": np.unique(onset.targets)}

    def advance(self, states: Sequence[State], current: CurrentData, moved: Sequence[FeaturePair]) -> list[State]:
        if self.compensation is None:
            return list(states)
        before, after = stack_feature_pairs(current, moved)
        means = self.compensation(np.concatenate([state["means"] for state in states]), before, after)
        parts = np.split(means, np.cumsum([len(state["means"]) for state in states])[:-1])
        return [state | {"means": part} for state, part in zip(states, parts, strict=True)]

    def readout(self, objective: Objective, state: State, stored: Exemplars | None) -> Readout:
        return self.shared_readout(objective, [state], [state["classes"]], stored)

    def shared_readout(
        self, objective: Objective, states: Sequence[State], labels: Sequence[np.ndarray], stored: Exemplars | None
    ) -> Readout:
        means, classes = np.concatenate([state["means"] for state in states]), np.concatenate(labels)
        means, classes = (
            class_means(*(stored if stored and not self.compensation else (means, classes))),
            np.unique(classes),
        )
        if self.cosine:
            return Readout(_unit(means), np.zeros(len(means)), classes)
        return Readout(means, -(means**2).sum(1) / 2, classes)


@dataclass(frozen=True)
class StoredProbe:
    """A probe of a fixed `strength` on the stored examples alone; without any, the old heads."""

    strength: float

    def learn(self, onset: OnsetData, rows: np.ndarray) -> State:
        head = onset.head.reorder_classes(np.unique(onset.targets))
        return {"weight": head.weight, "bias": head.bias, "classes": head.classes}

    def advance(self, states: Sequence[State], current: CurrentData, moved: Sequence[FeaturePair]) -> list[State]:
        return list(states)

    def readout(self, objective: Objective, state: State, stored: Exemplars | None) -> Readout:
        return CLASSIFICATION.fit_probe(*stored, strength=self.strength) if stored else Readout(**state)

    def shared_readout(
        self, objective: Objective, states: Sequence[State], labels: Sequence[np.ndarray], stored: Exemplars | None
    ) -> Readout:
        if stored:
            return CLASSIFICATION.fit_probe(*stored, strength=self.strength)
        weight, bias = (np.concatenate([state[part] for state in states]) for part in ("weight", "bias"))
        return Readout(weight, bias, np.concatenate(labels)).merge_duplicate_classes()


@dataclass(frozen=True)
class Dpcr:
    """Dual-projection shift estimation and classifier reconstruction (He et al. 2025).

    Each class's mean and second moments follow a linear map, which if `projected` is confined to the class's row space.
    The head is the ridge regression that those moments give, with its rows at length one.
    """

    ridge: float  # Of the head, as a share of the mean second moment.
    map_ridge: float = 1e-6
    projected: bool = True

    def learn(self, onset: OnsetData, rows: np.ndarray) -> State:
        members = [onset.features[onset.targets == label].astype(float) for label in np.unique(onset.targets)]
        sums, moments = [each.sum(0) for each in members], [each.T @ each for each in members]
        return {"sums": np.stack(sums), "moments": np.stack(moments), "classes": np.unique(onset.targets)}

    def advance(self, states: Sequence[State], current: CurrentData, moved: Sequence[FeaturePair]) -> list[State]:
        before, after = (each.astype(float) for each in stack_feature_pairs(current, moved))
        shift = np.linalg.solve(regularise_covariance(before.T @ before, self.map_ridge), before.T @ after)
        carried = []
        for state in states:
            maps = np.broadcast_to(shift, (len(state["sums"]), *shift.shape))
            if self.projected:
                values, axes = np.linalg.eigh(state["moments"])
                axes = axes * (values > 1e-10 * values[:, -1:])[:, None]
                maps = shift @ axes @ axes.mT
            sums = np.einsum("ci,cij->cj", state["sums"], maps)
            carried.append(state | {"sums": sums, "moments": maps.mT @ state["moments"] @ maps})
        return carried

    def readout(self, objective: Objective, state: State, stored: Exemplars | None) -> Readout:
        return self.shared_readout(objective, [state], [state["classes"]], stored)

    def shared_readout(
        self, objective: Objective, states: Sequence[State], labels: Sequence[np.ndarray], stored: Exemplars | None
    ) -> Readout:
        moments = np.sum([state["moments"].sum(0) for state in states], axis=0)
        weight = np.linalg.solve(
            regularise_covariance(moments, self.ridge), np.concatenate([state["sums"] for state in states]).T
        ).T
        merged = Readout(weight, np.zeros(len(weight)), np.concatenate(labels)).merge_duplicate_classes()
        return Readout(_unit(merged.weight), merged.bias, merged.classes)


def weights_aligned(head: Readout, tasks: Sequence[np.ndarray], *, biased: bool) -> Readout:
    """Weight aligning (Zhao et al. 2020): the rows of each task's classes are scaled to the same mean length."""
    lengths, scale = np.linalg.norm(head.weight, axis=1), np.ones(len(head.classes))
    for rows in map(head.find_rows, tasks):
        scale[rows] = lengths.mean() / lengths[rows].mean()
    return Readout(scale[:, None] * head.weight, biased * scale * head.bias, head.classes)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
