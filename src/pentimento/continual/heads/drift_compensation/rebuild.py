"""Build an old task's new head from the estimate of its present features."""

import numpy as np
from scipy import linalg

from pentimento.common.linear import PreparedFeatures, Readout, fit_ridge
from pentimento.continual.heads.drift_compensation.config import CompensationConfig
from pentimento.continual.heads.drift_compensation.estimate import FeatureEstimate, SubspaceHead
from pentimento.continual.heads.drift_compensation.rectified import compute_equalizing_factors
from pentimento.continual.heads.drift_compensation.refine import refine_on_exemplars

# What `CompensationConfig.mean_distance_scale` is for features that are not rectified.
_UNRECTIFIED_MEAN_DISTANCE_SCALE = 0.7
# The class means are only estimates. This is their error, as a share of the logits' variance.
_MEAN_ERROR_SHARE = 0.2


def rebuild_head(estimate: FeatureEstimate, config: CompensationConfig) -> Readout:
    """Return the least changed head that suits the present features.

    That is the old head itself, if it still gives the logits that it gave at onset. Next comes a regression of those
    logits on the features. As its error grows, it gives way to a head that is rebuilt with more regularisation.
    """
    if not estimate.units.size or not estimate.logit_variance:
        return estimate.old_head
    if estimate.compute_logit_error(estimate.old_head) <= config.max_reuse_error:
        return estimate.old_head

    regressed = _regress_onset_logits(estimate, 1e-5)
    error = estimate.compute_logit_error(estimate.to_readout(regressed))
    error_range = config.full_rebuild_error - config.max_reuse_error
    rebuilt_share = float(np.clip((error - config.max_reuse_error) / error_range, 0, 1))
    if not rebuilt_share:
        return estimate.to_readout(regressed)

    if estimate.objective.exclusive:
        rebuilt = _rebuild_classifier(estimate, config)
    else:
        rebuilt = _rebuild_regressor(estimate, config)
    weight = (1 - rebuilt_share) * regressed.weight + rebuilt_share * rebuilt.weight
    bias = (1 - rebuilt_share) * regressed.bias + rebuilt_share * rebuilt.bias
    return estimate.to_readout(SubspaceHead(weight, bias))


def blend_with_old_head(new_head: Readout, estimate: FeatureEstimate, trust: float) -> Readout:
    """Blend the new head with the old. They go wrong on different examples, so the blend is safer than either."""
    if trust == 1:
        return new_head
    old_head = estimate.old_head
    old_share = 1 - trust
    shift = np.zeros(1)
    if estimate.objective.exclusive:
        # Bring the old head's logits back to their scale at onset, and take back a part of their shift.
        shift = estimate.shares @ estimate.normalize_logits(old_head.logits(estimate.means)) - estimate.logit_mean
        second_moment = estimate.compute_logit_variance(estimate.project_weight(old_head)) + shift @ shift
        old_share *= np.sqrt(estimate.logit_variance / (second_moment or 1.0))
    weight = trust * new_head.weight + old_share * old_head.weight
    bias = trust * new_head.bias + old_share * (old_head.bias - trust * shift)
    return Readout(weight, bias, new_head.classes)


def _regress_onset_logits(estimate: FeatureEstimate, shrinkage: float) -> SubspaceHead:
    """Regress the logits at onset on the present features."""
    covariance = estimate.regularize(estimate.total_covariance, shrinkage)
    weight = linalg.solve(covariance, estimate.cross_covariance, assume_a="sym").T
    return SubspaceHead(weight, estimate.logit_mean - weight @ estimate.mean)


def _rebuild_regressor(estimate: FeatureEstimate, config: CompensationConfig) -> SubspaceHead:
    """Regress the logits at onset with shrinkage, and then correct the residuals on the exemplars."""
    head = _regress_onset_logits(estimate, config.output_shrinkage)
    if estimate.exemplars is None or len(estimate.exemplars.features) < 3:
        return head
    features = estimate.to_subspace(estimate.exemplars.features)
    residuals = estimate.exemplars.logits - features @ head.weight.T - head.bias
    correction = fit_ridge(PreparedFeatures(features), residuals)
    return SubspaceHead(head.weight + correction.weight, head.bias + correction.bias)


def _rebuild_classifier(estimate: FeatureEstimate, config: CompensationConfig) -> SubspaceHead:
    """Add a little of the old head to the discriminant, and refine the result on the exemplars."""
    weight = estimate.discriminant + config.old_head_share * _rescale_old_head(estimate.discriminant, estimate)
    head = calibrate_classifier(weight, estimate, config.row_equalization, config.mean_distance_scale)
    if estimate.exemplars is not None:
        head = refine_on_exemplars(head, estimate, config)
    # The logits get the scale of those at onset, so that the two heads can be blended.
    scale = np.sqrt(estimate.logit_variance / (estimate.compute_logit_variance(head.weight) or 1.0))
    return SubspaceHead(scale * head.weight, scale * head.bias)


def calibrate_classifier(
    weight: np.ndarray, estimate: FeatureEstimate, row_equalization: float, mean_distance_scale: float
) -> SubspaceHead:
    """Turn a direction for each class into a head whose logits are about log-probabilities.

    Rectified features grow and shrink as a whole from example to example. So their rows are made more equal, and their
    boundaries are drawn as if the class means were only `mean_distance_scale` times as far apart.
    """
    class_means = estimate.to_subspace(estimate.means)
    centre = class_means.mean(0)
    variances = np.einsum("ij,ij->i", weight @ estimate.covariance, weight).clip(min=0)
    row_factors = compute_equalizing_factors(np.sqrt(variances), estimate.rectified * row_equalization)
    weight = row_factors[:, None] * weight

    # For Gaussian classes, the variance of a true log-probability equals the class's logit at its own mean.
    logits_at_mean = np.einsum("ij,ij->i", weight, class_means - centre)
    total_logit = logits_at_mean.sum()
    total_variance = row_factors**2 @ variances + _MEAN_ERROR_SHARE * abs(total_logit)
    scale = max(total_logit, 0.0) / (total_variance or 1.0)

    rectified = estimate.rectified
    distance_scale = rectified * mean_distance_scale + (1 - rectified) * _UNRECTIFIED_MEAN_DISTANCE_SCALE
    bias = -scale * (weight @ centre + distance_scale * logits_at_mean / 2)
    if not estimate.objective.balanced:
        bias = bias + np.log(estimate.shares)
    return SubspaceHead(scale * weight, bias)


def _rescale_old_head(weight: np.ndarray, estimate: FeatureEstimate) -> np.ndarray:
    """Bring the old head to the scale of `weight`, times the correlation of its logits with those at onset."""
    old_weight = estimate.project_weight(estimate.old_head)
    old_variance = estimate.compute_logit_variance(old_weight)
    if not old_variance:
        return old_weight
    covariance = np.vdot(old_weight.T, estimate.cross_covariance)
    correlation = max(covariance / np.sqrt(old_variance * estimate.logit_variance), 0)
    return correlation * np.sqrt(estimate.compute_logit_variance(weight) / old_variance) * old_weight
