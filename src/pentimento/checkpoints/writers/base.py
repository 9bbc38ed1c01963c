"""What a writer is given, and what it must do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import xarray as xr

from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.pair import Job
from pentimento.checkpoints.weights.versions import Blend, Precision, Weights
from pentimento.core import Notice


@dataclass(frozen=True)
class Outcome:
    """After a repair, `weights` has the chosen `blend` loaded, rounded to `precision` as it was scored.

    A writer may add to `notices`, and its own name to `unwritten`.
    """

    job: Job
    result: xr.Dataset
    weights: Weights | None = None
    heads: Mapping[str, LinearHead] = field(default_factory=dict)
    precision: Precision = field(default_factory=dict)
    blend: Blend = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)
    unwritten: list[str] = field(default_factory=list)


class Writer(Protocol):
    """`name` is its file or folder in `--out`, and `label` what the command calls that.

    One that `gives_way` leaves alone what is in its place, where others have the whole job refused.
    """

    name: str
    label: str
    gives_way: bool = False

    def applies(self, outcome: Outcome) -> bool:
        """Whether there is anything for it to write."""

    def write(self, outcome: Outcome, path: Path) -> None:
        """`path` must appear whole or not at all."""

    def check(self, path: Path) -> None:
        """Before a repair begins, refuse if what is at `path` must not be replaced."""
        return None
