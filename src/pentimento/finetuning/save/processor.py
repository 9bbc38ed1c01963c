"""Save the tokenizer or processor, and the other files that go beside the weights of a model or an adapter."""

import shutil
from pathlib import Path

from pentimento.finetuning.models.checkpoint import VOCABULARY_PATTERNS
from pentimento.finetuning.pair import CheckpointPair

_COMPANION_FILES = (
    ["*processor_config.json"],
    ["chat_template.json"],
    ["normalizer.json"],  # Whisper's table of spellings.
    ["tokenizer.json", *VOCABULARY_PATTERNS, "vocab.*", "merges.txt"],
    ["modules.json", "*sentence_*.json", "[0-9]_*"],  # The modules of Sentence Transformers.
)
"""Patterns of the files that `save_pretrained` may leave out. The files of one group must come from one checkpoint."""


def save_processor(pair: CheckpointPair, folder: Path) -> None:
    """Save the fine-tuned model's processor, and copy its companion files, or else the base model's."""
    pair.preprocessing["after"].processor.save_pretrained(folder)
    for patterns in _COMPANION_FILES:
        source_folder = pair.after.find_folder_with(*patterns) or pair.before.find_folder_with(*patterns)
        if source_folder is None:
            continue
        for pattern in patterns:
            for source in source_folder.glob(pattern):
                _copy_if_missing(source, folder / source.name)


def _copy_if_missing(source: Path, destination: Path) -> None:
    if destination.exists():
        return
    if source.is_dir():
        shutil.copytree(source, destination)
    else:
        shutil.copyfile(source, destination)
