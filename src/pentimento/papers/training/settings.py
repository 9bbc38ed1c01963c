"""The settings of a training run, and its presets."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from pentimento.common import InputError
from pentimento.continual.runs.options import MAX_UNITS

DEFAULT_STRENGTH = {"none": 0.0, "ewc": 100.0, "si": 0.1, "lwf": 1.0, "replay": 1.0}
_MINIMUMS = {
    "width": 1,
    "epochs": 1,
    "pretrain_epochs": 0,
    "batch_size": 1,
    "seed": 0,
    "tasks": 2,
    "classes_per_task": 2,
    "images_per_class": 2,
    "task_batch_size": 1,
    "strength": 0,
    "memory": 1,
}
_CHOICES = {
    "strategy": tuple(DEFAULT_STRENGTH),
    "scenario": ("task", "class"),
    "loss_over": ("all", "current"),
    "precision": ("float32", "bfloat16"),
}


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The settings of one run. The defaults are the protocol of Anthes et al. (2023), after Zenke et al. (2017)."""

    width: int = 512
    epochs: int = 60
    pretrain_epochs: int = 60
    batch_size: int = 256
    task_batch_size: int | None = None  # For the tasks alone, so that pretraining can still be shared.
    lr: float = 1e-3
    seed: int = 0
    tasks: int = 10
    classes_per_task: int | None = None
    images_per_class: int | None = None
    validation: bool = False
    transfer: bool = True  # Record tasks from the start, not just from the phase before their onset.
    strategy: str = "none"
    strength: float | None = None
    memory: int = 20
    scenario: str = "task"  # A head for each task, or one that grows by each task's classes.
    loss_over: str = "all"  # Which of a growing head's classes compete in the loss.
    precision: str = "float32"  # Of the body's products in training. Weights, heads and recording stay in float32.

    def __post_init__(self) -> None:
        for name, bound in _MINIMUMS.items():
            value = getattr(self, name)
            if value is not None and not bound <= value < math.inf:
                raise InputError(f"{name} is {value}; it must be at least {bound}.")
        if self.width > MAX_UNITS:
            raise InputError(f"width is {self.width:,}, and the widest layer that can be diagnosed has {MAX_UNITS:,}.")
        if not 0 < self.lr < math.inf:
            raise InputError(f"lr is {self.lr}; it must be positive.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} is {getattr(self, name)!r}; choose from {', '.join(choices)}.")
        if self.strategy == "none" and self.strength:
            raise InputError("A strength was given without a strategy, so it would do nothing.")

    @property
    def one_head(self) -> bool:
        """Whether all tasks' classes share a head."""
        return self.scenario == "class"

    def to_stored_settings(self) -> dict[str, Any]:
        """Return the settings that bear on the run. Stored runs and sweep cells are found by these."""
        unused = [] if self.one_head else ["scenario", "loss_over"]
        if self.precision == "float32":
            unused.append("precision")
        return {name: value for name, value in asdict(self).items() if name not in unused}


PRESETS = {"paper": TrainingSettings(), "quick": TrainingSettings(epochs=10, pretrain_epochs=3, batch_size=128)}
