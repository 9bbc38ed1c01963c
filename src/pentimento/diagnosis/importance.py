"""How much each unit matters to a task, and whether two tasks lean on the same units (Lee et al. 2022)."""

import numpy as np

from pentimento.diagnosis.readout import Readout

MAX_EXAMPLES = 2000


def unit_importance(head: Readout, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each unit, the rise in mean cross-entropy when it is set to zero: (units,).

    At most `MAX_EXAMPLES` examples, drawn at random, are used.
    """
    chosen = np.random.default_rng(0).permutation(len(labels))[:MAX_EXAMPLES]
    features, rows = features[chosen], head.rows_of(labels[chosen])
    logits = np.ascontiguousarray(head.logits(features).T)  # (classes, examples)
    whole = _cross_entropy(logits, rows)
    importance = np.zeros(features.shape[1])
    for unit, values in enumerate(np.ascontiguousarray(features.T)):
        if (active := np.flatnonzero(values)).size:
            masked = logits.take(active, axis=1) - np.outer(head.weight[:, unit], values[active])
            importance[unit] = (_cross_entropy(masked, rows[active]) - whole[active]).sum() / len(rows)
    return importance


def reuse(first: np.ndarray, second: np.ndarray) -> tuple[float, float]:
    """The re-use index I¹·I², and its cosine, which does not grow with the size of the importances."""
    units = min(len(first), len(second))
    product, norms = (
        float(first[:units] @ second[:units]),
        float(np.linalg.norm(first) * np.linalg.norm(second)),
    )
    return product, product / norms if norms else np.nan


def _cross_entropy(logits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(0)
    return np.log(np.exp(shifted).sum(0)) - shifted[rows, np.arange(len(rows))]
