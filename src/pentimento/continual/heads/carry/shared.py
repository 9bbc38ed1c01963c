"""One head over the classes of all tasks, from the statistics that were carried for each."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pentimento.common.linear import FORMS, Readout
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.carry.belief import Belief, Examples, Rows, Unused
from pentimento.continual.heads.carry.covariance import Covariance
from pentimento.continual.heads.carry.fitting import in_form
from pentimento.continual.heads.carry.rebuild import classifier
from pentimento.continual.heads.carry.rectified import rooted
from pentimento.continual.heads.carry.refine import refine
from pentimento.continual.heads.carry.statistics import Statistics, caution
from pentimento.continual.heads.carry.tuning import SharedTuning, Tuning
from pentimento.continual.heads.method import Stored


def shared_head(
    objective: Objective,
    tasks: Sequence[Statistics],
    labels: Sequence[np.ndarray],
    stored: Stored | None,
    tuning: Tuning,
) -> Readout:
    """`labels` are what each task's classes are called in the new head. Equal labels become one class."""
    pool, constants = _Pool(tasks, labels), tuning.shared
    belief = pool.belief(objective, stored)
    head = belief.whole(Rows(np.zeros((len(pool.classes), len(pool.units))), np.log(belief.shares)))
    if pool.units.size:
        rows = _levelled(_discriminant(pool, belief, constants), pool, belief, constants)
        if stored is not None:
            fitting = replace(tuning, prior_variance=constants.prior_variance, logit_weight=0.0)
            rows = refine(Rows(tuning.temperature * rows.weight, tuning.temperature * rows.bias), belief, fitting)
        head = belief.whole(rows)
    return in_form(head, tasks[-1].head, FORMS[tasks[-1].form.item()], belief)


class _Pool:
    """The tasks' statistics in the same `units`. An *entry* is one class of one task."""

    def __init__(self, tasks: Sequence[Statistics], labels: Sequence[np.ndarray]) -> None:
        self.tasks, self.units = tasks, np.unique(np.concatenate([each.units for each in tasks]))
        self.classes, self.class_of = np.unique(np.concatenate(labels), return_inverse=True)
        self.task_of = np.repeat(np.arange(len(tasks)), list(map(len, labels)))
        # Tasks may have been sampled from, so each counts by its classes and not by its examples.
        self.shares = np.concatenate([each.shares * len(each.shares) for each in tasks]) / len(self.class_of)
        self.means = np.concatenate([each.means[:, ::2] for each in tasks])
        apart = (self.means - self.by_class(self.means)[self.class_of])[:, self.units]
        self.between_tasks = apart.T @ (self.shares[:, None] * apart)  # Of the classes that several tasks have.

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """The mean of each class's entries."""
        sums = np.zeros((len(self.classes), *values.shape[1:]))
        np.add.at(sums, self.class_of, (values.T * self.shares).T)
        return (sums.T / np.bincount(self.class_of, self.shares)).T

    def covariance(self, task: int) -> np.ndarray:
        """Of one task's features about the means of their classes."""
        return self.tasks[task].within(self.units).matrix + self.between_tasks

    def belief(self, objective: Objective, stored: Stored | None) -> Belief:
        """All tasks as one, whose old head is their heads side by side."""
        old = [each.head.weight[: each.used] - each.head.weight[: each.used].mean(0) for each in self.tasks]
        shares, nothing = np.bincount(self.class_of, self.shares), np.zeros((len(self.units), 0))
        head = Readout(self.by_class(np.concatenate(old)), np.zeros(len(shares)), self.classes)
        weights = np.bincount(self.task_of, self.shares)
        return Belief(
            objective=objective,
            old_head=head,
            means=self.by_class(self.means),
            shares=shares,
            units=self.units,
            basis=None,
            covariance=sum((weight * self.covariance(task) for task, weight in enumerate(weights)), np.zeros(())),
            cross=nothing,
            logit_mean=np.zeros(0),
            logit_variance=0.0,
            stored=stored and Examples(*stored, np.zeros((len(stored.targets), len(shares)))),
            unused=Unused(head.only(self.classes[:0]), nothing, np.zeros(0)),
            rectified=float(weights @ [each.rectified for each in self.tasks]),
            discriminant=nothing.T,
        )


def _discriminant(pool: _Pool, belief: Belief, constants: SharedTuning) -> Rows:
    """Each task's rows are solved for under a covariance that leans towards its own."""
    carried = pool.by_class(np.concatenate([each.carried_head(pool.units) for each in pool.tasks]))
    signs = rooted(belief.inside(belief.means), np.diag(belief.covariance), belief.rectified)
    signs += constants.carried_head * carried
    signs, own, rows = signs - signs.mean(0), constants.own_covariance, []
    for task in range(len(pool.tasks)):
        covariance = Covariance(own * pool.covariance(task) + (1 - own) * belief.covariance)
        rows.append(covariance.dividing(signs[pool.class_of[pool.task_of == task]], constants.shrinkage))
    weight, old = pool.by_class(np.concatenate(rows)), belief.inside(belief.old_head.weight)
    weight += constants.old_head_share * np.sqrt(belief.variance(weight) / (belief.variance(old) or np.inf)) * old
    return classifier(weight, belief, constants.evening, constants.spread)


def _levelled(rows: Rows, pool: _Pool, belief: Belief, constants: SharedTuning) -> Rows:
    """Every map blurs a class. So the longer one was carried, the steeper its row, and the more it takes to win."""
    doubt = pool.by_class(np.array([1 - each.explained for each in pool.tasks])[pool.task_of])
    doubt *= caution(belief.stored and belief.stored.targets)
    weight = np.exp(constants.steepening * doubt)[:, None] * rows.weight
    usual = np.sqrt(np.vdot(rows.weight @ belief.covariance, rows.weight) / len(weight))
    return Rows(weight, rows.bias - (weight - rows.weight) @ belief.centre - constants.handicap * usual * doubt)
