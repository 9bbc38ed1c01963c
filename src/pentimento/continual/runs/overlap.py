"""Find test examples that are also training examples, by their identical features."""

import numpy as np
from scipy.spatial import KDTree

from pentimento.common import InputError

_NEGLIGIBLE_SHARE = 0.01  # So small a share of duplicates moves no score by more than a point. CIFAR has a few.
_SIGNIFICANCE = 1e-6


def find_leaked_rows(train: np.ndarray, test: np.ndarray, subject: str) -> np.ndarray:
    """Return a mask of the test rows that repeat a training row, or refuse `subject` if most of them do.

    Features can repeat by nature, as for discrete inputs or a dead layer. The mask is empty unless test rows repeat
    a unique training row clearly more often than one training row repeats another that is otherwise unique.
    """
    projection = np.random.default_rng(0).normal(size=(train.shape[1], 3))
    train = train @ projection
    test = test @ projection
    tolerance = 1e-5 * np.median(np.abs(train - np.median(train, axis=0)))  # Other batch sizes round differently.
    tree = KDTree(train)
    test_matches = np.sum(tree.query(test, 2)[0] <= tolerance, axis=1)
    train_matches = np.sum(tree.query(train, 3)[0] <= tolerance, axis=1) - 1  # Every row matches itself.

    observed = np.sum(test_matches == 1)
    natural = np.sum(train_matches == 1)
    if observed / len(test) <= _NEGLIGIBLE_SHARE + 2 * natural / len(train):
        return np.zeros(len(test), bool)

    from scipy.stats import hypergeom  # It is slow to import, and most runs have no matches.

    if hypergeom.sf(observed - 1, len(train) + len(test), observed + natural, len(test)) > _SIGNIFICANCE:
        return np.zeros(len(test), bool)

    leaked = test_matches > 0
    if leaked.mean() > 0.5:
        raise InputError(
            f"{subject}: {leaked.mean():.0%} of the test examples ({leaked.sum():,} of {len(leaked):,}) are also "
            "training examples, so forgetting would look too small. Use test examples that the model was not trained "
            "on. To score on these anyway, pass --allow-overlap (allow_overlap=True)."
        )
    return leaked
