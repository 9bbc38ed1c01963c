"""How hard each penalty holds a weight back, after a task: stiffness = λ·D·F, for F as in `Experiment`."""

import numpy as np
from scipy.special import erf

from pentimento.theory.engines.lesson import Learner, Lesson, spread
from pentimento.theory.experiment import Experiment
from pentimento.theory.integrals import ERF, RELU, gradient_moments, stein


def activate(kind: int, fields: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """g and g' of an array of fields."""
    if kind == ERF:
        return erf(fields / np.sqrt(2)), np.sqrt(2 / np.pi) * np.exp(-(fields**2) / 2)
    slope = (fields > 0).astype(float) if kind == RELU else np.ones_like(fields)
    return fields * slope, slope


def pull_after(experiment: Experiment, lesson: Lesson, learner: Learner, rng: np.random.Generator) -> np.ndarray:
    """The stiffness (K, G) or (K, D) that the task of `lesson` adds, now that it has left `learner` behind."""
    head = learner.heads[lesson.head_of[0]]
    width = experiment.dim if experiment.si or (experiment.ewc and experiment.fisher_samples) else lesson.parts
    stiffness = spread((experiment.l2 + experiment.node * head**2)[:, None], width)
    if experiment.ewc:
        empirical = experiment.fisher == "empirical"
        if experiment.fisher_samples:
            fisher = _sampled_fisher(lesson, learner.student, head, empirical, experiment.fisher_samples, rng)
        else:
            by_unit = _exact_fisher(lesson, learner.student, head, empirical)
            fisher = by_unit[:, None] * spread(lesson.variances[0], width)
        stiffness = stiffness + experiment.ewc * fisher
    if experiment.si:
        travelled = experiment.dim * (learner.student - lesson.learner.student) ** 2
        path = experiment.si * experiment.dim * learner.path.clip(0)
        stiffness = stiffness + path / (travelled + experiment.si_damping)
    return stiffness


def _exact_fisher(lesson: Lesson, student: np.ndarray, head: np.ndarray, empirical: bool) -> np.ndarray:
    """h_i² ⟨g'_i²⟩, or h_i² ⟨g'_i² Δ²⟩: what D times every weight's Fisher tends to as D grows."""
    units, kind = np.vstack([student, lesson.teachers[0]]), lesson.rules.activation
    gram = units * spread(lesson.variances[0], units.shape[1]) @ units.T
    if empirical:
        signed = np.r_[head, -lesson.teacher_heads[0]]
        return head**2 * np.diag(gradient_moments(kind, gram, signed, len(head), lesson.noise[0]))
    return head**2 * np.array([stein(kind, q, q, q)[1] for q in np.diag(gram)[: len(head)]])


def _sampled_fisher(
    lesson: Lesson, student: np.ndarray, head: np.ndarray, empirical: bool, samples: int, rng: np.random.Generator
) -> np.ndarray:
    rules, total = lesson.rules, np.zeros_like(student)
    chunk = max(1, 2**20 // rules.dim)
    for done in range(0, samples, chunk):
        inputs = rng.standard_normal((min(chunk, samples - done), rules.dim))
        inputs *= spread(np.sqrt(lesson.variances[0]), rules.dim)
        outputs, slopes = activate(rules.activation, inputs @ student.T)
        if empirical:
            labels = activate(lesson.teacher_kinds[0], inputs @ lesson.teachers[0].T)[0] @ lesson.teacher_heads[0]
            labels += lesson.noise[0] * rng.standard_normal(len(inputs))
            slopes *= (outputs @ head - (np.where(labels > 0, 1, -1) if rules.sign_labels else labels))[:, None]
        total += (head * slopes).T ** 2 @ inputs**2
    return total / samples
