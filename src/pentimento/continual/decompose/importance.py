"""Measure how much each unit matters to a task, and whether two tasks use the same units (Lee et al. 2022)."""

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


def compute_reuse(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """Compute the re-use index I¹·I², and its cosine, which does not grow with the size of the importances."""
    n_units = min(len(first), len(second))
    product = float(first[:n_units] @ second[:n_units])
    norms = float(np.linalg.norm(first) * np.linalg.norm(second))
    return product, product / norms if norms else np.nan
