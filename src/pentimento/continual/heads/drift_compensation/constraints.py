"""Make a new head fit in the place of the old one: give it the old head's other rows, and its form."""

import numpy as np
from scipy import linalg, optimize
from scipy.special import log_softmax, softmax

from pentimento.common.linear import HeadForm, Readout, equalise_row_norms, fold_bias_into_weight, normalise_rows
from pentimento.continual.heads.drift_compensation.covariance import Covariance
from pentimento.continual.heads.drift_compensation.estimate import FeatureEstimate, center_logits

# The fewest Gaussian samples on which a head is distilled into rows of equal length.
_N_SYNTHETIC_EXAMPLES = 3000
# The teacher's logits are scaled to this standard deviation, so that the temperature does not depend on the head.
_LOGIT_STD = 3.0


def append_unused_rows(head: Readout, estimate: FeatureEstimate, trust: float) -> Readout:
    """Add the rows for labels that the task lacks, each corrected by a regression of its present error."""
    unused = estimate.unused
    if not len(unused.head.bias):
        return head
    weight = unused.head.weight
    bias = unused.head.bias
    if estimate.objective.exclusive:  # A class competes with the task's own, so all are measured from their mean.
        weight = weight - estimate.old_head.weight.mean(0)
        bias = bias - estimate.old_head.bias.mean()
        head = Readout(head.weight - head.weight.mean(0), head.bias - head.bias.mean(), head.classes)

    error_covariance = unused.cross_covariance - estimate.total_covariance @ estimate.to_subspace(weight).T
    covariance = estimate.regularize(estimate.total_covariance, 1e-4)
    weight_change = estimate.from_subspace(linalg.solve(covariance, error_covariance, assume_a="sym").T)
    bias_change = unused.logit_mean - bias - (weight + weight_change) @ (estimate.shares @ estimate.means)
    return Readout(
        np.concatenate([head.weight, weight + trust * weight_change]),
        np.concatenate([head.bias, bias + trust * bias_change]),
        np.concatenate([head.classes, unused.head.classes]),
    )


def project_to_form(head: Readout, old_head: Readout, form: HeadForm, estimate: FeatureEstimate) -> Readout:
    """Return the nearest head that `form` allows: without a bias, or with rows as long as those of `old_head`."""
    unconstrained = head
    if not form.biased:
        head = fold_bias_into_weight(head, _fit_constant_direction(estimate))
    if not form.equal_rows:
        return head

    row_length = float(np.linalg.norm(old_head.weight, axis=1).mean())
    if not estimate.objective.exclusive:
        weight = form.weight(head.weight)
    elif len(head.weight) <= len(estimate.units):
        weight = equalise_row_norms(head.weight, row_length)
    else:  # With more classes than units, no rows of equal length rank the classes exactly as the head does.
        initial_rows = normalise_rows(head.weight - head.weight.mean(0))
        weight = row_length * _distill_unit_rows(unconstrained, initial_rows, _sample_features(estimate))
    return Readout(weight, head.bias, head.classes)


def _sample_features(estimate: FeatureEstimate) -> np.ndarray:
    """Draw examples of each group in turn from their Gaussians."""
    n_groups = len(estimate.means)
    n_examples = max(_N_SYNTHETIC_EXAMPLES, 10 * n_groups)
    groups = np.arange(n_examples) % n_groups
    noise = Covariance(estimate.covariance).sample(n_examples)
    return estimate.means[groups] + estimate.from_subspace(noise)


def _distill_unit_rows(teacher: Readout, initial_rows: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Fit rows of length one whose predictions on `features`, at the best temperature, are nearest the teacher's."""
    teacher_logits = center_logits(teacher.logits(features))
    teacher_probs = softmax(_LOGIT_STD * teacher_logits / (teacher_logits.std() or 1.0), axis=1)
    features = features * _LOGIT_STD / (center_logits(features @ initial_rows.T).std() or 1.0)

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        # The parameters are the rows, and then the logarithm of the inverse temperature.
        rows = parameters[:-1].reshape(initial_rows.shape)
        gain = np.exp(parameters[-1])
        directions = normalise_rows(rows)
        log_probs = log_softmax(gain * features @ directions.T, axis=1)
        loss = -np.vdot(teacher_probs, log_probs) / len(features)

        gradient = gain * (np.exp(log_probs) - teacher_probs).T @ features / len(features)
        radial = (gradient * directions).sum(1, keepdims=True)
        tangential = (gradient - radial * directions) / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
        return loss, np.append(tangential, radial.sum())

    initial = np.append(initial_rows, 0)
    solution = optimize.minimize(loss_and_gradient, initial, jac=True, method="L-BFGS-B", options={"maxiter": 200})
    return normalise_rows(solution.x[:-1].reshape(initial_rows.shape))


def _fit_constant_direction(estimate: FeatureEstimate) -> np.ndarray:
    """Regress the constant 1 on the features, so that a weight can stand in for a bias. Constant units serve best."""
    mean = estimate.shares @ estimate.means
    covariance = estimate.total_covariance
    ridge = 0.01 * np.trace(covariance) / len(estimate.units) or 1.0
    in_subspace = linalg.solve(covariance + ridge * np.eye(len(covariance)), estimate.mean, assume_a="sym")
    # Outside the subspace there is no variance, so the inverse is just 1 / ridge.
    direction = estimate.from_subspace((in_subspace - estimate.mean / ridge)[None])[0] + mean / ridge
    return direction / (1 + direction @ mean)
