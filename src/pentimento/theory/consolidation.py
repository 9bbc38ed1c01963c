"""How hard each penalty holds a weight back after a task. Its strength is λ·D·F, for F as in `Experiment`."""

import numpy as np
from scipy.special import erf

from pentimento.theory.engines.phase import Phase, StudentState, expand_parts
from pentimento.theory.experiment import Experiment
from pentimento.theory.integrals import ERF, RELU, compute_gradient_moments, stein

_INPUTS_PER_BATCH = 2**20
"""Bounds the memory that sampling the Fisher information takes."""


def activate(activation: int, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute g and g' of an array of fields."""
    if activation == ERF:
        return erf(fields / np.sqrt(2)), np.sqrt(2 / np.pi) * np.exp(-(fields**2) / 2)
    slopes = (fields > 0).astype(float) if activation == RELU else np.ones_like(fields)
    return fields * slopes, slopes


def compute_penalty_strength(
    experiment: Experiment, phase: Phase, student: StudentState, rng: np.random.Generator
) -> np.ndarray:
    """Compute the strength (K, G) or (K, D) that a phase's task adds, for the `student` at the end of that phase."""
    head = student.heads[phase.head_indices[0]]
    differs_by_weight = experiment.si or (experiment.ewc and experiment.fisher_samples)
    width = experiment.dim if differs_by_weight else phase.n_parts
    unit_strength = experiment.l2 + experiment.node * head**2
    strength = expand_parts(unit_strength[:, None], width)

    if experiment.ewc:
        empirical = experiment.fisher == "empirical"
        if experiment.fisher_samples:
            fisher = _sample_fisher(phase, student.weights, head, empirical, experiment.fisher_samples, rng)
        else:
            unit_fisher = _compute_exact_fisher(phase, student.weights, head, empirical)
            fisher = unit_fisher[:, None] * expand_parts(phase.input_variances[0], width)
        strength = strength + experiment.ewc * fisher

    if experiment.si:
        squared_change = experiment.dim * (student.weights - phase.student.weights) ** 2
        scaled_path_integral = experiment.si * experiment.dim * student.path_integral.clip(0)
        strength = strength + scaled_path_integral / (squared_change + experiment.si_damping)
    return strength


def _compute_exact_fisher(phase: Phase, weights: np.ndarray, head: np.ndarray, empirical: bool) -> np.ndarray:
    """Compute h_i² ⟨g'_i²⟩, or h_i² ⟨g'_i² Δ²⟩: what D times every weight's Fisher tends to as D grows."""
    activation = phase.settings.activation
    units = np.vstack([weights, phase.teachers[0]])
    covariance = units * expand_parts(phase.input_variances[0], units.shape[1]) @ units.T
    if empirical:
        signed_heads = np.r_[head, -phase.teacher_heads[0]]
        moments = compute_gradient_moments(activation, covariance, signed_heads, len(head), phase.label_noise[0])
        return head**2 * np.diag(moments)
    variances = np.diag(covariance)[: len(head)]
    mean_square_slopes = [stein(activation, variance, variance, variance)[1] for variance in variances]
    return head**2 * np.array(mean_square_slopes)


def _sample_fisher(
    phase: Phase, weights: np.ndarray, head: np.ndarray, empirical: bool, n_samples: int, rng: np.random.Generator
) -> np.ndarray:
    """Estimate D times each weight's Fisher (K, D) from new inputs of the phase's task."""
    settings = phase.settings
    batch_size = max(1, _INPUTS_PER_BATCH // settings.dim)
    total = np.zeros_like(weights)
    for n_done in range(0, n_samples, batch_size):
        inputs = rng.standard_normal((min(batch_size, n_samples - n_done), settings.dim))
        inputs *= expand_parts(np.sqrt(phase.input_variances[0]), settings.dim)
        outputs, slopes = activate(settings.activation, inputs @ weights.T)
        if empirical:
            teacher_outputs, _ = activate(phase.teacher_activations[0], inputs @ phase.teachers[0].T)
            labels = teacher_outputs @ phase.teacher_heads[0]
            labels += phase.label_noise[0] * rng.standard_normal(len(inputs))
            if settings.sign_labels:
                labels = np.where(labels > 0, 1, -1)
            slopes *= (outputs @ head - labels)[:, None]
        total += (head * slopes).T ** 2 @ inputs**2
    return total / n_samples
