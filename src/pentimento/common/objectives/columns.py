"""What objectives share whose targets are a table of numbers, with one row of the head for each column."""

import numpy as np

from pentimento.common.checks import describe_non_finite
from pentimento.common.linear import Readout, find_varying_columns
from pentimento.common.objectives.base import Objective, TargetError


class Columns(Objective):
    """Targets are (examples, outputs); a single output may be given flat. Constant columns are not scored."""

    exclusive = False

    def read(self, values: np.ndarray) -> np.ndarray:
        table = values[:, None] if values.ndim == 1 else values
        if table.ndim != 2 or not table.size:
            raise TargetError(f"has shape {values.shape}, but must be (examples, outputs)")
        table = np.array(table.tolist()) if table.dtype == object else table
        problem = describe_non_finite(table)
        if problem:
            raise TargetError(problem)
        return np.array(table, float)

    def check(self, targets: np.ndarray, train: np.ndarray) -> None:
        if targets.shape[1] != train.shape[1]:
            raise TargetError(f"has {targets.shape[1]} columns, but the training targets have {train.shape[1]}")
        if not find_varying_columns(targets).any():
            raise TargetError("is the same for every example, so there is nothing to predict")

    def labels(self, targets: np.ndarray) -> np.ndarray:
        return np.arange(targets.shape[1])

    def find_unscored_columns(self, targets: np.ndarray) -> list[int]:
        return np.flatnonzero(~find_varying_columns(targets)).tolist()

    def outputs(self, readout: Readout, features: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Compute the readout's outputs, in the shape and order of `targets`."""
        return readout.reorder_classes(self.labels(targets)).logits(features)
