"""The interface of a writer, and the two writers that save a single file of linear layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import xarray as xr
from safetensors.numpy import save

from pentimento.common import Notice, write_bytes_atomically
from pentimento.common.linear import Readout
from pentimento.common.saved_heads import heads_dataset, save_heads
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.weights import Blend, SaveDtypes, WeightVersions
from pentimento.finetuning.pair import CheckpointPair, Job
from pentimento.finetuning.tasks.embedder import Embedder

MAP_FORMAT_VERSION = 1
"""The version of the format of `map.safetensors`."""


@dataclass(frozen=True)
class Outcome:
    """All that a diagnosis or a repair hands to the writers.

    Attributes:
        job: The checkpoints and their data.
        result: The variables of the result.
        weights: The repaired model, with `blend` loaded and rounded to `precision`, as it was scored. It is None after
            a diagnosis, and if no candidate beat the fine-tuned model.
        heads: A classifier's new heads for the old task, by the name of the model that each belongs to.
        precision: The dtype in which each tensor is to be saved.
        blend: The selected candidate.
        notices: What to warn the user of. A writer may add to it.
    """

    job: Job
    result: xr.Dataset
    weights: WeightVersions | None = None
    heads: Mapping[str, LinearHead] = field(default_factory=dict)
    precision: SaveDtypes = field(default_factory=dict)
    blend: Blend = field(default_factory=dict)
    notices: list[Notice] = field(default_factory=list)


class Writer(Protocol):
    """The code that saves one file or folder in the output folder.

    Attributes:
        name: The name of the file or folder.
        label: What the command calls it.
    """

    name: str
    label: str

    def may_write(self, kind: str, pair: CheckpointPair) -> bool:
        """Tell, before any work is done, whether a job with this kind of result may write the file or folder."""
        return kind == "checkpoint_repair"

    def applies(self, outcome: Outcome) -> bool:
        """Tell whether there is anything to write."""

    def write(self, outcome: Outcome, path: Path) -> None:
        """Write at `path`, which is moved to the output folder once every writer has succeeded."""


class HeadsWriter(Writer):
    """The writer of a classifier's new heads for the old task."""

    name = "heads.safetensors"
    label = "Heads"

    def applies(self, outcome: Outcome) -> bool:
        return bool(outcome.heads)

    def write(self, outcome: Outcome, path: Path) -> None:
        readouts = {}
        for name, head in outcome.heads.items():
            weight = head.weight.float().cpu().numpy()
            n_classes = len(weight)
            bias = np.zeros(n_classes) if head.bias is None else head.bias.float().cpu().numpy()
            readouts[name] = Readout(weight, bias, np.arange(n_classes))
        save_heads(heads_dataset(readouts), path)


class MapWriter(Writer):
    """The writer of an embedder's map: a linear layer that takes a new query's embedding to the old index."""

    name = "map.safetensors"
    label = "Map"

    def may_write(self, kind: str, pair: CheckpointPair) -> bool:
        return isinstance(pair.kind, Embedder) and kind == "checkpoint_diagnosis"

    def applies(self, outcome: Outcome) -> bool:
        return "map_weight" in outcome.result

    def write(self, outcome: Outcome, path: Path) -> None:
        result = outcome.result
        tensors = {
            "weight": np.ascontiguousarray(result["map_weight"].values, np.float32),
            "bias": np.ascontiguousarray(result["map_bias"].values, np.float32),
        }
        metadata = {
            "format_version": str(MAP_FORMAT_VERSION),
            "normalised": "true" if result.attrs["normalised"] else "false",
        }
        write_bytes_atomically(path, save(tensors, metadata))
