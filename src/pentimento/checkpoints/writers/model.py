"""The repaired model as an ordinary checkpoint, with the fine-tuned model's config, precision and processor."""

import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from pentimento.checkpoints.models.loading import quietly, stored_dtype
from pentimento.checkpoints.writers.base import Outcome, Writer
from pentimento.core import InputError

_MARK = "pentimento.txt"
"""It lists the files that a repair put in the folder. Only those may be replaced."""


class ModelWriter(Writer):
    name, label = "model", "Model"

    def applies(self, outcome: Outcome) -> bool:
        return outcome.weights is not None

    def check(self, path: Path) -> None:
        present, marked = {each.name for each in path.glob("*")}, (path / _MARK).exists()
        if path.is_symlink() or path.is_file() or (present and not marked):
            raise InputError(f"{path} is there already, and no repair wrote it. Move it, or choose another folder.")
        if marked and (added := present - set((path / _MARK).read_text().splitlines())):
            raise InputError(f"{path} would be replaced, and {min(added)} was added to it. Choose another folder.")

    def write(self, outcome: Outcome, path: Path) -> None:
        assert outcome.weights is not None
        pair, work = outcome.job.pair, outcome.job.work
        work.discard("model")
        folder = (work / "model").folder
        try:
            with quietly():
                _save_weights(outcome.weights.predictor.model.to(stored_dtype(pair.after)), folder)
                pair.takes["after"].processor.save_pretrained(folder)
        except SafetensorError as error:
            raise OSError(f"The model could not be written in {path.parent}: {error}") from error
        (folder / _MARK).write_text("\n".join([*sorted(each.name for each in folder.iterdir()), _MARK, ""]))
        if path.exists():
            work.discard("replaced")
            path.rename((work / "replaced").folder)
        shutil.move(folder, path)


def _save_weights(model: Any, folder: Path) -> None:
    """Transformers refuses to save settings for generation that it loads without complaint, so those go around it."""
    own = model.generation_config if model.can_generate() else None
    if own is not None:
        model.generation_config = type(own)()
    model.save_pretrained(folder)
    if own is not None:
        own.to_json_file(folder / "generation_config.json")
