"""What goes beside the weights in the folder of a saved model or adapter."""

import shutil
from pathlib import Path

from pentimento.finetuning.models.folders import VOCABULARIES
from pentimento.finetuning.pair import CheckpointPair

_SIDE_FILES = (
    ["*processor_config.json"],
    ["chat_template.json"],
    ["tokenizer.json", *VOCABULARIES, "vocab.*", "merges.txt"],
    ["modules.json", "*sentence_*.json", "[0-9]_*"],
)


def save_processor(pair: CheckpointPair, folder: Path) -> None:
    """With what a processor or Sentence Transformers keeps beside a model, from the first checkpoint that has any."""
    pair.preprocessing["after"].processor.save_pretrained(folder)
    for patterns in _SIDE_FILES:
        if source := pair.after.holding(*patterns) or pair.before.holding(*patterns):
            for file in (each for pattern in patterns for each in source.glob(pattern)):
                if not (folder / file.name).exists():
                    (shutil.copytree if file.is_dir() else shutil.copyfile)(file, folder / file.name)
