"""A classifier's new heads for the old task."""

from pathlib import Path

import numpy as np

from pentimento.common.linear import Readout
from pentimento.common.saved_heads import heads_dataset, save_heads
from pentimento.finetuning.save.base import Outcome, Writer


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
