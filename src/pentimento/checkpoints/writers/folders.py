"""A saved model's folder: what goes beside the weights, and putting it in the place of an earlier repair's."""

import shutil
from pathlib import Path

from pentimento.checkpoints.pair import Pair
from pentimento.checkpoints.work import Work
from pentimento.core import InputError

_SIDE_FILES = (
    ["*processor_config.json"],
    ["chat_template.json"],
    ["tokenizer.json", "*.model", "vocab.*", "merges.txt"],
    ["modules.json", "*sentence_*.json", "[0-9]_*"],
)
_MARK = "pentimento.txt"
"""It lists the files that a repair put in the folder. Only those may be replaced."""


def check_replaceable(path: Path) -> None:
    present, marked = {each.name for each in path.glob("*")}, (path / _MARK).exists()
    if path.is_symlink() or path.is_file() or (present and not marked):
        raise InputError(f"{path} is there already, and no repair wrote it. Move it, or choose another folder.")
    if marked and (added := present - set((path / _MARK).read_text().splitlines())):
        raise InputError(f"{path} would be replaced, and {min(added)} was added to it. Choose another folder.")


def save_processor(pair: Pair, folder: Path) -> None:
    """With what a processor or Sentence Transformers keeps beside a model, from the first checkpoint that has any."""
    pair.takes["after"].processor.save_pretrained(folder)
    for patterns in _SIDE_FILES:
        if source := pair.after.holding(*patterns) or pair.before.holding(*patterns):
            for file in (each for pattern in patterns for each in source.glob(pattern)):
                if not (folder / file.name).exists():
                    (shutil.copytree if file.is_dir() else shutil.copyfile)(file, folder / file.name)


def put_in_place(folder: Path, path: Path, work: Work) -> None:
    (folder / _MARK).write_text("\n".join([*sorted(each.name for each in folder.iterdir()), _MARK, ""]))
    if path.exists():
        work.discard("replaced")
        path.rename((work / "replaced").folder)
    shutil.move(folder, path)
