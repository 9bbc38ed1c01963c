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

_TASK_KEY_PATTERN = re.compile(rf"(.*)/({'|'.join(TASK_PARTS)})", re.DOTALL)
_PHASE_KEY_PATTERN = re.compile(rf"(.*)/(-?\d+)/({'|'.join(PHASE_PARTS + MODULE_PARTS)})", re.DOTALL)


class Key(NamedTuple):
    """One array: a `part` of a task, either in one phase or, without a phase, of the task as a whole."""

    task: str
    part: str
    phase: int | None = None

    @classmethod
    def targets(cls, task: str, split: Split) -> "Key":
        """Make the key of a split's labels."""
        return cls(task, f"labels_{split}")

    def sibling(self, part: str) -> "Key":
        """Make the key of another part of the same task and phase."""
        return self._replace(part=part)

    def __str__(self) -> str:
        return f"{self.task}/{self.part}" if self.phase is None else f"{self.task}/{self.phase}/{self.part}"


def parse_keys(texts: Iterable[str], source: str) -> tuple[dict[Key, str], list[str]]:
    """Parse keys. Return each with the text that it was written as, and the texts that are no part of the format.

    A task's name may itself hold slashes and digits, so the tasks are found first, by their training labels.
    """
    texts = [text for text in texts if text != VERSION_KEY]
    tasks = {text.removesuffix("/labels_train") for text in texts if text.endswith("/labels_train")}
    keys: dict[Key, str] = {}
    unknown_texts = []
    for text in texts:
        task_match = _TASK_KEY_PATTERN.fullmatch(text)
        phase_match = _PHASE_KEY_PATTERN.fullmatch(text)
        any_match = phase_match or task_match
        if task_match and task_match[1] in tasks:
            task, part = task_match.groups()
            keys[Key(task, part)] = text
        elif phase_match and phase_match[1] in tasks:
            task, phase, part = phase_match.groups()
            first_text = keys.setdefault(Key(task, part, int(phase)), text)
            if first_text != text:  # As with "a/1/test" and "a/01/test".
                raise InputError(f"{source}: '{text}' and '{first_text}' name the same phase.")
        elif any_match:
            raise InputError(f"{source}: '{Key.targets(any_match[1], 'train')}' is missing, though '{text}' is there.")
        else:
            unknown_texts.append(text)
    return keys, unknown_texts


def check_unknown_keys(unknown_texts: Iterable[str], tasks: Iterable[str], source: str) -> None:
    """Refuse an unknown key that names a task or a part of the format, since it may be a misspelt one.

    Other keys, such as `seed`, are the user's own notes.
    """
    names = "|".join(map(re.escape, (*tasks, *TASK_PARTS, *PHASE_PARTS)))
    for text in unknown_texts:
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
        match = re.fullmatch(r"(.*)/-?\d+", name, re.DOTALL)
        if match and match[1] in names:
            raise InputError(f"Task '{name}' would be mistaken for a phase of task '{match[1]}'. Rename one of them.")
