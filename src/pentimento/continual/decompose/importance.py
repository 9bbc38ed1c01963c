"""How much each unit matters to a task, and whether two tasks lean on the same units (Lee et al. 2022)."""

import numpy as np

from pentimento.common.linear import Readout
from pentimento.common.objectives.base import Objective

MAX_EXAMPLES = 2000


def unit_importance(objective: Objective, head: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each unit, the rise in the objective's mean loss when it is set to zero: (units,).

    At most `MAX_EXAMPLES` examples, drawn at random, are used.
    """
    chosen = np.random.default_rng(0).permutation(len(targets))[:MAX_EXAMPLES]
    features, loss = features[chosen], objective.loss(head, targets[chosen])
    logits = np.ascontiguousarray(head.logits(features).T)  # (rows, examples)
    whole = loss(logits, np.arange(len(chosen)))
    importance = np.zeros(features.shape[1])
    for unit, values in enumerate(np.ascontiguousarray(features.T)):
        if (active := np.flatnonzero(values)).size:
            masked = logits.take(active, axis=1) - np.outer(head.weight[:, unit], values[active])
            importance[unit] = (loss(masked, active) - whole[active]).sum() / len(chosen)
    return importance


def reuse(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """The re-use index I¹·I², and its cosine, which does not grow with the size of the importances."""
    units = min(len(first), len(second))
    product = float(first[:units] @ second[:units])
    norms = float(np.linalg.norm(first) * np.linalg.norm(second))
    return product, product / norms if norms else np.nan
