"""Find the predictions in a model's output, and how they follow from its head's logits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from pentimento.common import InputError
from pentimento.common.objectives.base import Objective
from pentimento.continual.pytorch.reading.examples import as_array
from pentimento.continual.pytorch.reading.forward import iter_tensors
from pentimento.continual.pytorch.reading.heads import tables_agree

# An infinite logit, as from a mask, is stored as this, because a run holds only finite numbers.
_LARGEST_LOGIT = 1e9


@dataclass(frozen=True)
class OutputReader:
    """A function that takes the predictions from a model's output.

    Attributes:
        index: Which of the output's tensors holds them.
        objective: How the task is scored.
        are_logits: Whether they are known to be logits. Otherwise they may be probabilities.
    """

    index: int
    objective: Objective
    are_logits: bool = False

    def __call__(self, output: object) -> np.ndarray:
        """Return the predictions, (examples, rows)."""
        tensors = list(iter_tensors(output))
        if self.index >= len(tensors):
            raise InputError(
                "The model's output does not have the same structure for every batch. Pass a forward= function that "
                "always returns the same kind of output."
            )
        predictions = as_array(tensors[self.index].float())
        predictions = predictions.reshape(len(predictions), -1)
        return np.nan_to_num(predictions, nan=np.nan, posinf=_LARGEST_LOGIT, neginf=-_LARGEST_LOGIT)

    def to_logits(self, predictions: np.ndarray) -> np.ndarray:
        """Turn what `__call__` returned into logits."""
        return predictions if self.are_logits else self.objective.as_logits(predictions)

    def read_logits(self, output: object) -> np.ndarray:
        """Return the predictions as logits, (examples, rows)."""
        return self.to_logits(self(output))


class LogitTransform(NamedTuple):
    """What a model does to its head's logits: it takes some `columns`, times `gain`, plus `offset`."""

    columns: np.ndarray
    gain: np.ndarray
    offset: np.ndarray

    @classmethod
    def identity(cls, n_rows: int) -> "LogitTransform":
        """Make the transform that leaves the logits as they are."""
        return cls(np.arange(n_rows), np.ones(n_rows), np.zeros(n_rows))

    def changes_logits(self, n_rows: int) -> bool:
        """Tell whether the transform does anything to the logits of a head with `n_rows` rows."""
        return not all(map(np.array_equal, self, LogitTransform.identity(n_rows)))


def find_output_tensors(output: object, batch_size: int) -> dict[int, torch.Tensor]:
    """Find the tensors of an output that have a vector of floats for each example. The keys are their indices."""
    return {
        index: tensor
        for index, tensor in enumerate(iter_tensors(output))
        if tensor.shape[:1] == (batch_size,) and tensor.is_floating_point() and tensor.squeeze().ndim <= 2
    }


def logits_match(logits: np.ndarray, expected: np.ndarray, objective: Objective, precision: float) -> bool:
    """Tell whether two arrays of logits agree, apart from a shift for each example and a temperature.

    Those change no predicted class, so they are allowed only if the task has classes.
    """
    if logits.shape != expected.shape:
        return False
    if tables_agree(logits, expected, precision):
        return True
    if not objective.exclusive:
        return False

    if logits.shape[1] > 1:
        logits = logits - logits.max(1, keepdims=True)
        expected = expected - expected.max(1, keepdims=True)
        # Small probabilities are rounded or cut off, so logits far below the best are not compared.
        cutoff = max(-12, np.log(precision)) if expected.min() > -100 else -100
        is_compared = expected > cutoff
        logits = logits * is_compared
        expected = expected * is_compared
    scale = np.vdot(logits, expected) / (np.vdot(logits, logits) or 1.0)
    return scale > 0 and tables_agree(scale * logits, expected, precision)


def fit_logit_transform(
    logits: np.ndarray, outputs: np.ndarray, objective: Objective, precision: float
) -> LogitTransform | None:
    """Fit each column of `outputs` as a column of the random `logits`, scaled and shifted, or return None."""
    if logits_match(logits, outputs, objective, precision):
        return LogitTransform.identity(logits.shape[1])
    centred_logits = logits - logits.mean(0)
    centred_outputs = outputs.astype(float) - outputs.mean(0, dtype=float)
    norms = np.linalg.norm(centred_logits, axis=0)
    if len(logits) < 4 or not norms.all():
        return None

    if logits.shape == outputs.shape:
        columns = np.arange(outputs.shape[1])
    else:  # The model keeps only some logits. Each output is the one that it correlates with most.
        columns = np.abs(centred_outputs.T @ (centred_logits / norms)).argmax(1)
    gain = (centred_logits[:, columns] * centred_outputs).sum(0) / norms[columns] ** 2
    offset = outputs.mean(0, dtype=float) - gain * logits.mean(0)[columns]
    if not tables_agree(logits[:, columns] * gain + offset, outputs, precision):
        return None
    return LogitTransform(columns, gain, offset)
