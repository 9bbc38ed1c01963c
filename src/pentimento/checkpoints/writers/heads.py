"""A classifier's new heads for the old task."""

from pathlib import Path

import numpy as np

from pentimento.checkpoints.writers.base import Outcome, Writer
from pentimento.linear import Readout
from pentimento.repair.export import heads_dataset, save_heads


class HeadsWriter(Writer):
    name, label = "heads.safetensors", "Heads"

    def applies(self, outcome: Outcome) -> bool:
        return bool(outcome.heads)

    def write(self, outcome: Outcome, path: Path) -> None:
        readouts = {}
        for name, head in outcome.heads.items():
            weight = head.weight.float().cpu().numpy()
            bias = np.zeros(len(weight)) if head.bias is None else head.bias.float().cpu().numpy()
            readouts[name] = Readout(weight, bias, np.arange(len(weight)))
        save_heads(heads_dataset(readouts), path)
