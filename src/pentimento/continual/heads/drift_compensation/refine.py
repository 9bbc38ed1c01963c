"""Refine a classifier on a few exemplars."""

import numpy as np
from scipy import linalg, optimize
from scipy.special import log_softmax

from pentimento.continual.heads.drift_compensation.config import CompensationConfig
from pentimento.continual.heads.drift_compensation.estimate import FeatureEstimate, SubspaceHead, center_logits

# The constant input that the bias multiplies. Beside features of total variance one, it gives the bias a quarter of
# their prior variance.
_BIAS_INPUT = 0.5


def refine_on_exemplars(head: SubspaceHead, estimate: FeatureEstimate, config: CompensationConfig) -> SubspaceHead:
    """Fit the exemplars' labels and their logits at onset, under a Gaussian prior around `temperature` × `head`.

    The prior's covariance is proportional to the inverse of the regularised covariance within classes. It gives the
    change in a typical example's logit a variance of `prior_variance`.
    """
    exemplars = estimate.exemplars
    assert exemplars is not None
    weight = config.temperature * head.weight
    bias = config.temperature * head.bias

    # Whiten the features, so that the prior is isotropic.
    features = estimate.to_subspace(exemplars.features.astype(float))
    centre = features.mean(0)
    cholesky = linalg.cholesky(estimate.regularize(estimate.covariance, config.prior_shrinkage), lower=True)
    whitened = linalg.solve_triangular(cholesky, (features - centre).T, lower=True).T
    scale = np.sqrt(len(whitened)) / (np.linalg.norm(whitened) or 1.0)
    design = np.column_stack([scale * whitened, np.full(len(whitened), _BIAS_INPUT)])

    logits = center_logits(features @ weight.T + bias)
    target_logits = exemplars.logits * logits.std() / (exemplars.logits.std() or 1.0)
    one_hot = exemplars.targets[:, None] == estimate.old_head.classes
    update = _fit_weight_update(design, logits, one_hot, target_logits, config)  # (directions + 1, classes)

    weight_update = scale * linalg.solve_triangular(cholesky, update[:-1], lower=True, trans="T").T
    return SubspaceHead(weight + weight_update, bias + _BIAS_INPUT * update[-1] - weight_update @ centre)


def _fit_weight_update(
    design: np.ndarray, logits: np.ndarray, one_hot: np.ndarray, target_logits: np.ndarray, config: CompensationConfig
) -> np.ndarray:
    """Find the update U that is most probable, where the new logits are L = logits + design · U.

    It minimises cross-entropy + logit_weight / 2 · ‖L − target_logits‖² + ‖U‖² / (2 prior_variance).
    """
    shape = (design.shape[1], logits.shape[1])

    def loss_and_gradient(update: np.ndarray) -> tuple[float, np.ndarray]:
        new_logits = logits + design @ update.reshape(shape)
        log_probs = log_softmax(new_logits, axis=1)
        logit_error = new_logits - target_logits
        penalties = config.logit_weight * np.vdot(logit_error, logit_error) + update @ update / config.prior_variance
        loss = penalties / 2 - log_probs[one_hot].sum()
        logit_gradient = np.exp(log_probs) - one_hot + config.logit_weight * logit_error
        return loss, (design.T @ logit_gradient).ravel() + update / config.prior_variance

    solution = optimize.minimize(loss_and_gradient, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", tol=1e-7)
    return solution.x.reshape(shape)
