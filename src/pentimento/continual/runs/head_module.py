"""The parameters of a head's module, where the model scales, shifts, masks or selects what they compute."""

from dataclasses import dataclass, replace

import numpy as np

from pentimento.common.linear import normalise_rows
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.keys import MODULE_PARTS, Key

MIN_GAIN = 1e-6
"""Below this gain, the model overwrites a logit."""


@dataclass(frozen=True)
class HeadModule:
    """A module's `weight` (rows, units) and `bias` (rows,), and the logits that the model makes of them.

    Logit k has the weight `weight_gain[k] * weight[rows[k]]` and the bias `bias_gain[k] * bias[rows[k]] + offset[k]`.
    A module without a bias has a `bias_gain` of zero. With `equal_rows`, it brings its rows to one length itself.
    """

    weight: np.ndarray
    bias: np.ndarray
    rows: np.ndarray
    weight_gain: np.ndarray
    bias_gain: np.ndarray
    offset: np.ndarray
    equal_rows: np.ndarray

    def compute_effective_head(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and bias that map features to the model's logits."""
        weight = self.weight_gain[:, None] * self.weight[self.rows]
        return weight, self.bias_gain * self.bias[self.rows] + self.offset

    def with_effective_head(self, weight: np.ndarray, bias: np.ndarray) -> "HeadModule":
        """Return the module whose effective weight and bias are as near to these as it can hold."""
        new_weight = self.weight.astype(float)
        is_unmasked = np.abs(self.weight_gain) > MIN_GAIN
        new_weight[self.rows[is_unmasked]] = weight[is_unmasked] / self.weight_gain[is_unmasked, None]
        if self.equal_rows:
            new_weight = np.linalg.norm(self.weight, axis=1).mean() * normalise_rows(new_weight)
        new_bias = self.bias.astype(float)
        is_unmasked = np.abs(self.bias_gain) > MIN_GAIN
        new_bias[self.rows[is_unmasked]] = (bias - self.offset)[is_unmasked] / self.bias_gain[is_unmasked]
        return replace(self, weight=new_weight, bias=new_bias)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays under the names that they have in a run."""
        return {f"module_{name}": array for name, array in vars(self).items()}

    @classmethod
    def load(cls, arrays: Arrays, task: str, phase: int) -> "HeadModule | None":
        """Read the module that a run has for a task in one phase, if any."""
        if Key(task, "module_weight", phase) not in arrays:
            return None
        return cls(**{part.removeprefix("module_"): np.array(arrays[Key(task, part, phase)]) for part in MODULE_PARTS})
