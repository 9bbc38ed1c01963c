"""Measure how much each unit matters to a task (Lee et al. 2022)."""

import numpy as np

from pentimento.common.linear import Readout
from pentimento.common.objectives.base import Objective

MAX_EXAMPLES = 2000


def compute_unit_importance(
    objective: Objective, head: Readout, features: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Compute, for each unit, the rise in the objective's mean loss when it is set to zero: (units,).

    At most `MAX_EXAMPLES` examples, drawn at random, are used.
    """
    sample = np.random.default_rng(0).permutation(len(targets))[:MAX_EXAMPLES]
    features = features[sample]
    loss = objective.loss(head, targets[sample])
    logits = np.ascontiguousarray(head.logits(features).T)  # (rows, examples)
    unmasked_loss = loss(logits, np.arange(len(sample)))
    importance = np.zeros(features.shape[1])
    for unit, values in enumerate(np.ascontiguousarray(features.T)):
        active = np.flatnonzero(values)  # Masking changes nothing where the unit is already zero.
        if active.size:
            masked_logits = logits.take(active, axis=1) - np.outer(head.weight[:, unit], values[active])
            importance[unit] = (loss(masked_logits, active) - unmasked_loss[active]).sum() / len(sample)
    return importance
