"""Where a model's answers are in its output, and how they follow from its head's logits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from pentimento.common import InputError
from pentimento.common.objectives.base import Objective
from pentimento.continual.pytorch.reading.calling import tensors_in
from pentimento.continual.pytorch.reading.examples import as_array
from pentimento.continual.pytorch.reading.heads import agree

_MASKED = 1e9  # Stands for an infinite logit.


@dataclass(frozen=True)
class Answers:
    """The model's answers are the tensor at `place` in its output. They are logits, or else may be probabilities."""

    place: int
    objective: Objective
    are_logits: bool = False

    def __call__(self, output: object) -> np.ndarray:
        """(examples, rows)."""
        tensors = list(tensors_in(output))
        if self.place >= len(tensors):
            raise InputError("The model returns other things for some batches than for the first.")
        table = as_array(tensors[self.place].float())
        return np.nan_to_num(table.reshape(len(table), -1), nan=np.nan, posinf=_MASKED, neginf=-_MASKED)

    def logits(self, table: np.ndarray) -> np.ndarray:
        """What `__call__` gave, as a head would give it."""
        return table if self.are_logits else self.objective.as_logits(table)


class Finish(NamedTuple):
    """What a model does to its head's logits: it takes some `columns`, times `gain`, plus `offset`."""

    columns: np.ndarray
    gain: np.ndarray
    offset: np.ndarray

    @classmethod
    def nothing(cls, rows: int) -> "Finish":
        """The logits as they are."""
        return cls(np.arange(rows), np.ones(rows), np.zeros(rows))

    def changes(self, rows: int) -> bool:
        """Whether it does anything to a head of so many rows."""
        return not all(map(np.array_equal, self, Finish.nothing(rows)))


def tables_in(output: object, count: int) -> dict[int, torch.Tensor]:
    """By place, the tensors of an output that have some numbers for each of `count` examples."""
    tensors = enumerate(tensors_in(output))
    by_example = ((at, each) for at, each in tensors if each.shape[:1] == (count,))
    return {at: each for at, each in by_example if each.is_floating_point() and each.squeeze().ndim <= 2}


def same_answers(logits: np.ndarray, answers: np.ndarray, objective: Objective, precision: float) -> bool:
    """Whether they agree, apart from what changes no class: a shift for each example, and a temperature."""
    if logits.shape != answers.shape or agree(logits, answers, precision):
        return logits.shape == answers.shape
    if not objective.exclusive:
        return False
    if logits.shape[1] > 1:
        # Small probabilities are rounded or cut off, so logits far below the best are not compared.
        answers = answers - answers.max(1, keepdims=True)
        seen = answers > max(-12, np.log(precision)) if answers.min() > -100 else answers > -100
        logits, answers = (logits - logits.max(1, keepdims=True)) * seen, answers * seen
    temperature = np.vdot(logits, answers) / (np.vdot(logits, logits) or 1.0)
    return temperature > 0 and agree(temperature * logits, answers, precision)


def finish_between(logits: np.ndarray, answers: np.ndarray, objective: Objective, precision: float) -> Finish | None:
    """How `answers` follow from random `logits`, if each column is one of theirs, scaled and shifted."""
    if same_answers(logits, answers, objective, precision):
        return Finish.nothing(logits.shape[1])
    x, y = logits - logits.mean(0), answers.astype(float) - answers.mean(0, dtype=float)
    lengths = np.linalg.norm(x, axis=0)
    if len(x) < 4 or not lengths.all():
        return None
    columns = np.arange(y.shape[1]) if x.shape == y.shape else np.abs(y.T @ (x / lengths)).argmax(1)
    gain = (x[:, columns] * y).sum(0) / lengths[columns] ** 2
    finish = Finish(columns, gain, answers.mean(0, dtype=float) - gain * logits.mean(0)[columns])
    return finish if agree(logits[:, columns] * gain + finish.offset, answers, precision) else None
