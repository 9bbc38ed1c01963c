"""Generalisation errors from overlaps. Each is a quadratic form in the head, so no data set is needed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pentimento.theory.consolidation import activate
from pentimento.theory.engines.phase import expand_parts
from pentimento.theory.experiment import Experiment
from pentimento.theory.initialisation import RandomStream
from pentimento.theory.integrals import ACTIVATIONS, compute_output_moments

_TEST_SET_SIZE = 50_000  # Only sign labels need a test set.
_MIN_EIGENVALUE = 1e-13  # Of the hidden outputs' correlation matrix. Smaller ones are rounding, and count as zero.


class Moments(NamedTuple):
    """Second moments of the student's hidden outputs g and each task's label y, at n times."""

    hidden: np.ndarray  # (n, tasks or 1, K, K): ⟨g gᵀ⟩, under each task's inputs
    cross: np.ndarray  # (n, tasks, K): ⟨y g⟩
    label: np.ndarray  # (n, tasks): ⟨y²⟩

    def compute_error(self, heads: np.ndarray) -> np.ndarray:
        """Compute ½⟨(h·g − y)²⟩ (n, tasks), for heads (n, tasks, K)."""
        head_terms = np.sum(heads * (self._multiply_by_hidden(heads) - 2 * self.cross), -1)
        return (0.5 * (self.label + head_terms)).clip(0)

    def compute_best_error(self) -> np.ndarray:
        """Compute the error of the least-squares head, ½(⟨y²⟩ − ⟨yg⟩ᵀ⟨ggᵀ⟩⁺⟨yg⟩). A unit's scale does not matter."""
        scale = np.sqrt(np.einsum("ntkk->ntk", self.hidden).clip(1e-100))[:, :, None]
        eigenvalues, eigenvectors = np.linalg.eigh(self.hidden / scale / scale.mT)
        inverse_eigenvalues = np.where(eigenvalues > _MIN_EIGENVALUE, 1 / eigenvalues.clip(_MIN_EIGENVALUE), 0)
        projections = (self.cross[:, :, None] / scale @ eigenvectors)[:, :, 0]
        explained = np.sum(projections**2 * inverse_eigenvalues, -1)
        return (0.5 * (self.label - explained)).clip(0)

    def compute_importance(self, heads: np.ndarray) -> np.ndarray:
        """Compute the rise in error (n, tasks, K) when one unit is masked (the paper's eq. 62)."""
        mean_squares = np.einsum("ntkk->ntk", self.hidden)
        head_gradient = self._multiply_by_hidden(heads) - self.cross
        return heads * (0.5 * heads * mean_squares - head_gradient)

    def _multiply_by_hidden(self, heads: np.ndarray) -> np.ndarray:
        return (heads[:, :, None] @ self.hidden)[:, :, 0]


def get_activation_codes(experiment: Experiment) -> tuple[int, np.ndarray]:
    """Return the codes of the student's activation and of each teacher's."""
    teacher_names = [
        experiment.get_for_task("teacher_activation", task) or experiment.activation for task in range(experiment.tasks)
    ]
    return ACTIVATIONS.index(experiment.activation), np.array([ACTIVATIONS.index(name) for name in teacher_names])


def compute_field_covariances(
    coordinates: np.ndarray, self_overlaps: np.ndarray, teachers: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """Compute the covariances (n, K + F, K + F) of the fields of the student's units, and then all teachers'.

    Args:
        coordinates, self_overlaps: As in a `Trajectory`.
        teachers: Their coordinates (tasks, M, G·F).
        variances: Of the inputs' parts (G,). With ones, the covariances are the Gram matrices.
    """
    teacher_units = teachers.reshape(-1, teachers.shape[-1])
    n_teacher_units, size = teacher_units.shape
    weighted_units = teacher_units * expand_parts(variances, size)

    student_student = np.einsum("g,ngik->nik", variances, self_overlaps)
    student_teacher = coordinates @ weighted_units.T
    teacher_teacher = np.broadcast_to(
        teacher_units @ weighted_units.T, (len(coordinates), n_teacher_units, n_teacher_units)
    )
    student_rows = np.concatenate([student_student, student_teacher], 2)
    teacher_rows = np.concatenate([student_teacher.mT, teacher_teacher], 2)
    return np.concatenate([student_rows, teacher_rows], 1)


def select_own_tasks(moments_by_task: Sequence[Moments]) -> Moments:
    """From the moments under each task's inputs, take each task's under its own."""
    return Moments(
        hidden=np.concatenate([moments.hidden for moments in moments_by_task], 1),
        cross=np.stack([moments.cross[:, task] for task, moments in enumerate(moments_by_task)], 1),
        label=np.stack([moments.label[:, task] for task, moments in enumerate(moments_by_task)], 1),
    )


def compute_moments(experiment: Experiment, grams: np.ndarray, teacher_heads: np.ndarray) -> Moments:
    """Compute the moments for Gram matrices of the student's units followed by those of each teacher."""
    student_activation, teacher_activations = get_activation_codes(experiment)
    n_tasks, teacher_size = teacher_heads.shape
    n_units = grams.shape[-1] - n_tasks * teacher_size
    readout = (np.eye(n_tasks)[:, :, None] * teacher_heads).reshape(n_tasks, -1)  # (tasks, F), block diagonal
    activations = np.r_[np.full(n_units, student_activation), np.repeat(teacher_activations[:n_tasks], teacher_size)]
    if experiment.labels == "sign":
        return _sample_sign_moments(activations, grams, readout)
    outputs = compute_output_moments(activations, grams)
    return Moments(
        hidden=outputs[:, None, :n_units, :n_units],
        cross=readout @ outputs[:, n_units:, :n_units],
        label=np.sum(readout @ outputs[:, n_units:, n_units:] * readout, -1),
    )


def _sample_sign_moments(activations: np.ndarray, grams: np.ndarray, readout: np.ndarray) -> Moments:
    """Estimate the moments on one fixed test set, drawn as fields and not inputs, so that D does not set its cost."""
    n_units = grams.shape[-1] - readout.shape[-1]
    normals = RandomStream.TEST.make_generator(0).standard_normal((grams.shape[-1], _TEST_SET_SIZE))
    hidden = []
    cross = []
    for eigenvalues, eigenvectors in zip(*np.linalg.eigh(grams), strict=True):
        fields = eigenvectors * np.sqrt(eigenvalues.clip(0)) @ eigenvectors.T @ normals
        outputs = np.array([activate(code, field)[0] for code, field in zip(activations, fields, strict=True)])
        student_outputs = outputs[:n_units]
        labels = np.where(readout @ outputs[n_units:] > 0, 1.0, -1.0)
        hidden.append(student_outputs @ student_outputs.T / _TEST_SET_SIZE)
        cross.append(labels @ student_outputs.T / _TEST_SET_SIZE)
    return Moments(np.array(hidden)[:, None], np.array(cross), np.ones((len(grams), len(readout))))
