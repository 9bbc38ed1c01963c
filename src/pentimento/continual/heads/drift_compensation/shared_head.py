"""Build one head over the classes of all tasks, from the statistics of each."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pentimento.common.linear import FORMS, Readout
from pentimento.common.objectives.base import Objective
from pentimento.continual.heads.drift_compensation.config import CompensationConfig, SharedHeadConfig
from pentimento.continual.heads.drift_compensation.constraints import project_to_form
from pentimento.continual.heads.drift_compensation.covariance import Covariance
from pentimento.continual.heads.drift_compensation.estimate import (
    ExemplarData,
    FeatureEstimate,
    SubspaceHead,
    UnusedRows,
)
from pentimento.continual.heads.drift_compensation.rebuild import calibrate_classifier
from pentimento.continual.heads.drift_compensation.rectified import stabilize_variance
from pentimento.continual.heads.drift_compensation.refine import refine_on_exemplars
from pentimento.continual.heads.drift_compensation.statistics import TaskStatistics, compute_exemplar_discount
from pentimento.continual.heads.method import Exemplars


def build_shared_head(
    objective: Objective,
    tasks: Sequence[TaskStatistics],
    labels: Sequence[np.ndarray],
    exemplars: Exemplars | None,
    config: CompensationConfig,
) -> Readout:
    """Build the head. `labels` has what each task's classes are called in it, and equal labels become one class."""
    pooled = _PooledStatistics(tasks, labels)
    estimate = pooled.estimate_features(objective, exemplars)
    if pooled.units.size:
        head = _fit_discriminant(pooled, estimate, config.shared)
        head = _correct_for_drift_error(head, pooled, estimate, config.shared)
        if exemplars is not None:
            # No exemplar has logits at onset for the classes that came later, so only the labels are fitted.
            refine_config = replace(config, prior_variance=config.shared.prior_variance, logit_weight=0.0)
            head = refine_on_exemplars(head, estimate, refine_config)
    else:  # No unit varies, so only the classes' frequencies are known.
        head = SubspaceHead(np.zeros((len(pooled.classes), 0)), np.log(estimate.shares))
    last_task = tasks[-1]
    return project_to_form(estimate.to_readout(head), last_task.head, FORMS[last_task.form.item()], estimate)


class _PooledStatistics:
    """All tasks' statistics, over the union of their `units`. An *entry* is one class of one task."""

    def __init__(self, tasks: Sequence[TaskStatistics], labels: Sequence[np.ndarray]) -> None:
        self.tasks = tasks
        self.units = np.unique(np.concatenate([task.units for task in tasks]))
        self.classes, self.entry_class = np.unique(np.concatenate(labels), return_inverse=True)
        self.entry_task = np.repeat(np.arange(len(tasks)), [len(task_labels) for task_labels in labels])
        # A task's examples may be only a sample, so it counts by its number of classes and not of examples.
        self.shares = np.concatenate([task.shares * len(task.shares) for task in tasks]) / len(self.entry_class)
        self.means = np.concatenate([task.unit_means for task in tasks])
        # A class that several tasks have also varies from task to task.
        offsets = (self.means - self.average_by_class(self.means)[self.entry_class])[:, self.units]
        self.between_tasks = offsets.T @ (self.shares[:, None] * offsets)

    def average_by_class(self, values: np.ndarray) -> np.ndarray:
        """Average `values` (entries, ...) over the entries of each class."""
        sums = np.zeros((len(self.classes), *values.shape[1:]))
        np.add.at(sums, self.entry_class, (values.T * self.shares).T)
        return (sums.T / np.bincount(self.entry_class, self.shares)).T

    def compute_task_covariance(self, task_index: int) -> np.ndarray:
        """Compute the covariance of one task's features about the pooled means of their classes."""
        return self.tasks[task_index].get_within_covariance(self.units).matrix + self.between_tasks

    def estimate_features(self, objective: Objective, exemplars: Exemplars | None) -> FeatureEstimate:
        """Treat all tasks as one, whose old head is their heads side by side."""
        n_classes = len(self.classes)
        old_weights = []
        for task in self.tasks:
            weight = task.head.weight[: task.used]
            old_weights.append(weight - weight.mean(0))
        old_head = Readout(self.average_by_class(np.concatenate(old_weights)), np.zeros(n_classes), self.classes)

        task_shares = np.bincount(self.entry_task, self.shares)
        covariance = np.zeros(())
        for task_index, share in enumerate(task_shares):
            covariance = covariance + share * self.compute_task_covariance(task_index)

        # No head ever gave logits for all these classes, so the fields about logits at onset are empty.
        empty = np.zeros((len(self.units), 0))
        exemplar_data = None
        if exemplars is not None:
            no_logits = np.zeros((len(exemplars.targets), n_classes))
            exemplar_data = ExemplarData(exemplars.features, exemplars.targets, no_logits)
        return FeatureEstimate(
            objective=objective,
            old_head=old_head,
            means=self.average_by_class(self.means),
            shares=np.bincount(self.entry_class, self.shares),
            units=self.units,
            basis=None,
            covariance=covariance,
            cross_covariance=empty,
            logit_mean=np.zeros(0),
            logit_variance=0.0,
            exemplars=exemplar_data,
            unused=UnusedRows(old_head.keep_classes(self.classes[:0]), empty, np.zeros(0)),
            rectified=float(task_shares @ [task.rectified for task in self.tasks]),
            discriminant=empty.T,
        )


def _fit_discriminant(pooled: _PooledStatistics, estimate: FeatureEstimate, config: SharedHeadConfig) -> SubspaceHead:
    """Solve for each task's rows under a covariance that leans towards that task's own."""
    cross_covariance = np.concatenate([task.get_within_cross_covariance(pooled.units) for task in pooled.tasks])
    class_means = estimate.to_subspace(estimate.means)
    prototypes = stabilize_variance(class_means, np.diag(estimate.covariance).clip(min=0), estimate.rectified)
    prototypes += config.logit_covariance_weight * pooled.average_by_class(cross_covariance)
    prototypes = prototypes - prototypes.mean(0)

    task_weights = []
    for task_index in range(len(pooled.tasks)):
        own_part = config.own_covariance * pooled.compute_task_covariance(task_index)
        covariance = Covariance(own_part + (1 - config.own_covariance) * estimate.covariance)
        task_classes = pooled.entry_class[pooled.entry_task == task_index]
        task_weights.append(covariance.solve(prototypes[task_classes], config.shrinkage))
    weight = pooled.average_by_class(np.concatenate(task_weights))

    old_weight = estimate.to_subspace(estimate.old_head.weight)
    old_variance = estimate.compute_logit_variance(old_weight)
    old_scale = np.sqrt(estimate.compute_logit_variance(weight) / (old_variance or np.inf))
    weight += config.old_head_share * old_scale * old_weight
    return calibrate_classifier(weight, estimate, config.row_equalization, config.mean_distance_scale)


def _correct_for_drift_error(
    head: SubspaceHead, pooled: _PooledStatistics, estimate: FeatureEstimate, config: SharedHeadConfig
) -> SubspaceHead:
    """Give older classes a larger weight and a lower bias, because every drift map blurs the classes that it moves."""
    unexplained_by_task = np.array([1 - task.explained for task in pooled.tasks])
    unexplained = pooled.average_by_class(unexplained_by_task[pooled.entry_task])
    unexplained *= compute_exemplar_discount(estimate.exemplars.targets if estimate.exemplars else None)

    weight = np.exp(config.drift_weight_scale * unexplained)[:, None] * head.weight
    logit_std = np.sqrt(np.vdot(head.weight @ estimate.covariance, head.weight) / len(weight))
    bias = head.bias - (weight - head.weight) @ estimate.mean - config.drift_bias_penalty * logit_std * unexplained
    return SubspaceHead(weight, bias)
