"""Refining a classifier on a few stored examples."""

import numpy as np
from scipy import linalg, optimize
from scipy.special import log_softmax

from pentimento.continual.heads.carry.belief import Belief, Rows, contrasts
from pentimento.continual.heads.carry.tuning import Tuning

_BIAS_INPUT = 0.5  # Beside features of total variance one, this gives the bias a quarter of their freedom.


def refine(start: Rows, belief: Belief, tuning: Tuning) -> Rows:
    """Fit the stored examples' labels, and the logits that they had at onset, staying near `start`.

    The Gaussian prior's covariance is proportional to the inverse of the padded covariance within classes, and
    gives the change in a typical example's logit a variance of `prior_variance`.
    """
    assert belief.stored is not None
    features = belief.inside(belief.stored.features.astype(float))
    centre = features.mean(0)
    lower = linalg.cholesky(belief.padded(belief.covariance, tuning.metric_padding), lower=True)
    white = linalg.solve_triangular(lower, (features - centre).T, lower=True).T
    scale = np.sqrt(len(white)) / (np.linalg.norm(white) or 1.0)
    design = np.column_stack([scale * white, np.full(len(white), _BIAS_INPUT)])

    logits, at_onset = contrasts(features @ start.weight.T + start.bias), belief.stored.logits
    one_hot = belief.stored.targets[:, None] == belief.old_head.classes
    change = _best_change(design, logits, one_hot, at_onset * logits.std() / (at_onset.std() or 1.0), tuning)

    step = scale * linalg.solve_triangular(lower, change[:-1], lower=True, trans="T").T
    return Rows(start.weight + step, start.bias + _BIAS_INPUT * change[-1] - step @ centre)


def _best_change(
    design: np.ndarray, logits: np.ndarray, one_hot: np.ndarray, wanted: np.ndarray, tuning: Tuning
) -> np.ndarray:
    """The C that minimises cross-entropy + logit_weight/2 · ‖L − wanted‖² + ‖C‖² / (2 prior_variance),

    where L = logits + design · C.
    """
    shape = design.shape[1], logits.shape[1]

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        changed = logits + design @ flat.reshape(shape)
        log_p, error = log_softmax(changed, axis=1), changed - wanted
        squares = tuning.logit_weight * np.vdot(error, error) + flat @ flat / tuning.prior_variance
        residual = np.exp(log_p) - one_hot + tuning.logit_weight * error
        return squares / 2 - log_p[one_hot].sum(), (design.T @ residual).ravel() + flat / tuning.prior_variance

    found = optimize.minimize(loss_and_gradient, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", tol=1e-7)
    return found.x.reshape(shape)
