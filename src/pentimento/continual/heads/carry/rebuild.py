"""From what is believed about an old task's features now, to its new head."""

import numpy as np
from scipy import linalg

from pentimento.common.linear import Cloud, Readout, fit_ridge
from pentimento.continual.heads.carry.belief import Belief, Rows
from pentimento.continual.heads.carry.rectified import evened
from pentimento.continual.heads.carry.refine import refine
from pentimento.continual.heads.carry.tuning import Tuning

_PLAIN_SPREAD = 0.7  # What `spread` is for features that are not rectified.
_DOUBT = 0.2  # The means' errors, as a share of the logits' variance.


def new_head(belief: Belief, tuning: Tuning) -> Readout:
    """While the old logits can still be read from the features, the old head, or else that head carried through
    the drift. As that fails, it gives way to one that is rebuilt with more caution.
    """
    if not belief.units.size or not belief.logit_variance or belief.error(belief.old_head) <= tuning.trusted:
        return belief.old_head
    carried = _regressed(belief, 1e-5)
    error = belief.error(belief.whole(carried))
    doubt = float(np.clip((error - tuning.trusted) / (tuning.distrusted - tuning.trusted), 0, 1))
    if not doubt:
        return belief.whole(carried)
    rebuilt = _for_classes(belief, tuning) if belief.objective.exclusive else _for_outputs(belief, tuning)
    return belief.whole(Rows(*((1 - doubt) * old + doubt * new for old, new in zip(carried, rebuilt, strict=True))))


def hedged(new: Readout, belief: Belief, trust: float) -> Readout:
    """A blend of the new head and the old. They go wrong on different examples, so it is safer than either."""
    if trust == 1:
        return new
    old, share, shift = belief.old_head, 1 - trust, np.zeros(1)
    if belief.objective.exclusive:  # The old logits get their size at onset, and a part of their shift is taken back.
        shift = belief.shares @ belief.telling(old.logits(belief.means)) - belief.logit_mean
        share *= np.sqrt(belief.logit_variance / (belief.variance(belief.telling_weight(old)) + shift @ shift or 1.0))
    bias = trust * new.bias + share * (old.bias - trust * shift)
    return Readout(trust * new.weight + share * old.weight, bias, new.classes)


def _regressed(belief: Belief, shrinkage: float) -> Rows:
    """The regression of the logits at onset on the features now."""
    weight = linalg.solve(belief.padded(belief.total, shrinkage), belief.cross, assume_a="sym").T
    return Rows(weight, belief.logit_mean - weight @ belief.centre)


def _for_outputs(belief: Belief, tuning: Tuning) -> Rows:
    """A shrunken regression; then a ridge regression of what it misses in the stored examples."""
    weight, bias = _regressed(belief, tuning.output_shrinkage)
    if belief.stored is None or len(belief.stored.features) < 3:
        return Rows(weight, bias)
    features = belief.inside(belief.stored.features)
    correction = fit_ridge(Cloud(features), belief.stored.logits - features @ weight.T - bias)
    return Rows(weight + correction.weight, bias + correction.bias)


def _for_classes(belief: Belief, tuning: Tuning) -> Rows:
    """Discriminant analysis with a little of the old head, refined on the stored examples."""
    weight = belief.discriminant + tuning.old_head_share * _old_head_beside(belief.discriminant, belief)
    weight, bias = classifier(weight, belief, tuning.evening, tuning.spread)
    if belief.stored is not None:
        weight, bias = refine(Rows(tuning.temperature * weight, tuning.temperature * bias), belief, tuning)
    size = np.sqrt(belief.logit_variance / (belief.variance(weight) or 1.0))  # That of the old logits, to be blended.
    return Rows(size * weight, size * bias)


def classifier(weight: np.ndarray, belief: Belief, evening: float, spread: float) -> Rows:
    """Turn a direction for each class into logits that are about log-probabilities.

    Rectified features grow and shrink as a whole from example to example. So their rows are made more even, and
    their boundaries are drawn as if the means were only `spread` times as far apart.
    """
    means = belief.inside(belief.means)
    variances = np.einsum("ij,ij->i", weight @ belief.covariance, weight).clip(min=0)
    factors, centre = evened(np.sqrt(variances), belief.rectified * evening), means.mean(0)
    weight = factors[:, None] * weight
    own = np.einsum("ij,ij->i", weight, means - centre)  # Each class's logit at its own mean.
    # For Gaussian classes the variance of a true log-probability is that logit. Some is added for the means' errors.
    size = max(own.sum(), 0.0) / (factors**2 @ variances + _DOUBT * abs(own.sum()) or 1.0)
    apart = belief.rectified * spread + (1 - belief.rectified) * _PLAIN_SPREAD
    bias = -size * (weight @ centre + apart * own / 2)
    return Rows(size * weight, bias if belief.objective.balanced else bias + np.log(belief.shares))


def _old_head_beside(weight: np.ndarray, belief: Belief) -> np.ndarray:
    """The old head at the size of `weight`, times how far its logits still agree with those at onset."""
    old = belief.telling_weight(belief.old_head)
    if not (old_variance := belief.variance(old)):
        return old
    agreement = max(np.vdot(old.T, belief.cross) / np.sqrt(old_variance * belief.logit_variance), 0)
    return agreement * np.sqrt(belief.variance(weight) / old_variance) * old
