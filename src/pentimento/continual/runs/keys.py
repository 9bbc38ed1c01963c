"""The names of a run's arrays. They are text only in files; this module alone writes and parses that text."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from pentimento.common import InputError

Split = Literal["train", "test"]
SPLITS: tuple[Split, Split] = ("train", "test")
VERSION_KEY = "format_version"

TASK_PARTS = ("onset", "objective", "form", "labels_train", "labels_test", "index_test", "weight", "bias", "classes")
PHASE_PARTS = ("train", "test", "output", "weight", "bias", "classes")
MODULE_PARTS = tuple(
    f"module_{field}" for field in ("weight", "bias", "rows", "weight_gain", "bias_gain", "offset", "equal_rows")
)
"""What a recorder adds to a phase for the fields of a `HeadModule`."""

_OF_TASK = re.compile(rf"(.*)/({'|'.join(TASK_PARTS)})", re.DOTALL)
_OF_PHASE = re.compile(rf"(.*)/(-?\d+)/({'|'.join(PHASE_PARTS + MODULE_PARTS)})", re.DOTALL)


class Key(NamedTuple):
    """One array: a `part` of a task, either in one phase or, without a phase, of the task as a whole."""

    task: str
    part: str
    phase: int | None = None

    @classmethod
    def targets(cls, task: str, split: Split) -> "Key":
        """The key of a split's labels."""
        return cls(task, f"labels_{split}")

    def sibling(self, part: str) -> "Key":
        """Another part of the same task and phase."""
        return self._replace(part=part)

    def __str__(self) -> str:
        return f"{self.task}/{self.part}" if self.phase is None else f"{self.task}/{self.phase}/{self.part}"


def parse_keys(texts: Iterable[str], source: str) -> tuple[dict[Key, str], list[str]]:
    """Each key with the text that it was written as, and the texts that are no part of the format.

    A task's name may itself hold slashes and digits, so the tasks are found first, by their training labels.
    """
    texts = [text for text in texts if text != VERSION_KEY]
    tasks = {text.removesuffix("/labels_train") for text in texts if text.endswith("/labels_train")}
    keys: dict[Key, str] = {}
    strays = []
    for text in texts:
        own, phased = _OF_TASK.fullmatch(text), _OF_PHASE.fullmatch(text)
        if own and own[1] in tasks:
            keys[Key(own[1], own[2])] = text
        elif phased and phased[1] in tasks:
            if (other := keys.setdefault(Key(phased[1], phased[3], int(phased[2])), text)) != text:
                raise InputError(f"{source}: '{text}' and '{other}' name the same phase.")
        elif match := phased or own:
            raise InputError(f"{source}: '{Key.targets(match[1], 'train')}' is missing, though '{text}' is there.")
        else:
            strays.append(text)
    return keys, strays


def check_strays(strays: Iterable[str], tasks: Iterable[str], source: str) -> None:
    """Refuse an unknown key that names a task or a part of the format, since it may be a misspelt one.

    Other keys, such as `seed`, are the user's own notes.
    """
    names = "|".join(map(re.escape, (*tasks, *TASK_PARTS, *PHASE_PARTS)))
    for text in strays:
        if re.match(rf"\s*({names})(?![^\W_])", text, re.IGNORECASE):
            raise InputError(
                f"{source}: '{text}' is not a key of the format. A task has '<task>/<part>' for "
                f"{', '.join(TASK_PARTS)}, and '<task>/<phase>/<part>' for {', '.join(PHASE_PARTS)}. "
                f"Correct it, or give --ignore-keys '{text}' (ignore_keys=)."
            )


def check_task_names(names: Iterable[str]) -> None:
    """Refuse a task whose keys would be taken for those of another task's phase."""
    names = set(names)
    for name in names:
        if (match := re.fullmatch(r"(.*)/-?\d+", name, re.DOTALL)) and match[1] in names:
            raise InputError(f"Task '{name}' would be taken for a phase of task '{match[1]}'. Rename either.")
