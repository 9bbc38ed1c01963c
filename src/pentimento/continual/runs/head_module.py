"""The parameters of a head's module, where the model scales, shifts, masks or selects what they compute."""

from dataclasses import dataclass, replace

import numpy as np

from pentimento.common.linear import unit_rows
from pentimento.continual.runs.arrays import Arrays
from pentimento.continual.runs.keys import MODULE_PARTS, Key

MASKED = 1e-6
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

    def effective(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight and bias that map features to the model's logits."""
        weight = self.weight_gain[:, None] * self.weight[self.rows]
        return weight, self.bias_gain * self.bias[self.rows] + self.offset

    def holding(self, weight: np.ndarray, bias: np.ndarray) -> "HeadModule":
        """Return the module whose effective weight and bias are as near to these as it can hold."""
        new_weight = self.weight.astype(float)
        free = np.abs(self.weight_gain) > MASKED
        new_weight[self.rows[free]] = weight[free] / self.weight_gain[free, None]
        if self.equal_rows:
            new_weight = np.linalg.norm(self.weight, axis=1).mean() * unit_rows(new_weight)
        new_bias = self.bias.astype(float)
        free = np.abs(self.bias_gain) > MASKED
        new_bias[self.rows[free]] = (bias - self.offset)[free] / self.bias_gain[free]
        return replace(self, weight=new_weight, bias=new_bias)

    def parts(self) -> dict[str, np.ndarray]:
        """Return the arrays under the names that they have in a run."""
        return {f"module_{name}": array for name, array in vars(self).items()}

    @classmethod
    def stored(cls, arrays: Arrays, task: str, phase: int) -> "HeadModule | None":
        """Read the module that a run has for a task in one phase, if any."""
        if Key(task, "module_weight", phase) not in arrays:
            return None
        return cls(**{part.removeprefix("module_"): np.array(arrays[Key(task, part, phase)]) for part in MODULE_PARTS})
