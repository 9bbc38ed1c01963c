"""An embedder's map, as the `weight` and `bias` of a linear layer that takes a new query's vector to the old index."""

from pathlib import Path

import numpy as np
from safetensors.numpy import save

from pentimento.common import write_whole
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.save.base import Outcome, Writer
from pentimento.finetuning.tasks.embedder import Embedder

FORMAT_VERSION = 1


class MapWriter(Writer):
    name, label = "map.safetensors", "Map"

    def may_write(self, kind: str, pair: CheckpointPair) -> bool:
        return isinstance(pair.kind, Embedder) and kind == "checkpoint_diagnosis"

    def applies(self, outcome: Outcome) -> bool:
        return "map_weight" in outcome.result

    def write(self, outcome: Outcome, path: Path) -> None:
        result = outcome.result
        tensors = {name: np.ascontiguousarray(result[f"map_{name}"].values, np.float32) for name in ("weight", "bias")}
        metadata = {"format_version": str(FORMAT_VERSION), "normalised": str(bool(result.attrs["normalised"])).lower()}
        write_whole(path, save(tensors, metadata))
