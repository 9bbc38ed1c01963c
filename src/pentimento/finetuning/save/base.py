"""What a writer is given, and what it must do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import xarray as xr

from pentimento.common import Notice
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.weights import Blend, Precision, WeightVersions
from pentimento.finetuning.pair import CheckpointPair, Job


@dataclass(frozen=True)
class Outcome:
    """After a repair, `weights` has the chosen `blend` loaded, rounded to `precision` as it was scored.

    It is None if no candidate beat the fine-tuned model. A writer may add to `notices`.
    """

    job: Job
    result: xr.Dataset
    weights: WeightVersions | None = None
    heads: Mapping[str, LinearHead] = field(default_factory=dict)
    precision: Precision = field(default_factory=dict)
    blend: Blend = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)


class Writer(Protocol):
    """`name` is its file or folder in `--out`, and `label` what the command calls that."""

    name: str
    label: str

    def may_write(self, kind: str, pair: CheckpointPair) -> bool:
        """Tell, before any work, whether a job whose result is of this kind may need its place."""
        return kind == "checkpoint_repair"

    def applies(self, outcome: Outcome) -> bool:
        """Tell whether there is anything for it to write."""

    def write(self, outcome: Outcome, path: Path) -> None:
        """Write at `path`, which is moved to `--out` once every writer has succeeded."""
