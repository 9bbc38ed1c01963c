"""The manifest of a run's folder: which files count, and what the recorder needs to carry on."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from pentimento.common import InputError, Notice, notice
from pentimento.common.errors import check_version
from pentimento.continual.notices import Code
from pentimento.continual.runs.keys import Key, parse_keys

FORMAT_VERSION = 2
"""Version 2 adds the keys `form`, `output` and `index_test`, and the notes after `named_classes` and `settings`."""

_RETIRED_NOTICES = {
    "head_not_run": "the model never called its head, so the layer that the head reads was inferred from its width",
    "moved_since": "the resumed model had changed since phase {phase}, and that change is counted in the next phase",
    "stream_cut": "it sampled from the first {count:,} examples only",
}
"""The notices of earlier releases that still bear on a result. Today's recorder refuses these situations."""


@dataclass
class TaskEntry:
    """What the recorder knows of one task.

    Attributes:
        number: Its place among the tasks, which names the folders of its inputs.
        onset: None until it has been learned.
        head_name: Its head's name in the model, if it was given by name.
        head_layers: The recorded layers that its head reads.
        named_classes: Whether the user said what the head's rows stand for.
        own_forward: Whether the user gave a function to run the model with.
        own_output: Whether, though it has no head, the model's output was found to answer it.
        test_digest: A number that stands for its test inputs.
        merits: By phase, its head's score on its training examples, for as long as no task has been learned.
    """

    number: int
    onset: int | None = None
    head_name: str | None = None
    head_layers: list[str] = field(default_factory=list)
    named_classes: bool = False
    own_forward: bool = False
    own_output: bool = False
    test_digest: int | None = None
    merits: dict[str, float] = field(default_factory=dict)


@dataclass
class Manifest:
    """What a run's folder holds.

    Attributes:
        files: By layer and key, the name of each array's file.
        phase: The latest that was recorded.
        training: Whether a task has been begun since then.
        pool: How tokens are pooled, or "a function". None where that was not noted.
        pools: For the layers whose tokens a head pools in its own way, that way.
        notice_records: What the recorder warned of, in this release or an earlier one.
        allow_overlap: Whether the user accepted test examples that are also training examples.
    """

    files: dict[str, dict[Key, str]]
    phase: int = 0
    tasks: dict[str, TaskEntry] = field(default_factory=dict)
    shared_head: bool | None = None
    settings: dict[str, object] = field(default_factory=dict)
    training: bool = False
    pools: dict[str, str] = field(default_factory=dict)
    notice_records: list[dict[str, Any]] = field(default_factory=list)
    pool: str | None = None
    allow_overlap: bool = False

    @property
    def notices(self) -> list[Notice]:
        """The recorder's notices that a diagnosis repeats."""
        notices = []
        for record in self.notice_records:
            if hasattr(Code, record["code"].upper()):
                notices.append(Notice.from_record(record, Code))
            elif record["code"] in _RETIRED_NOTICES:
                problem = _RETIRED_NOTICES[record["code"]].format(**record)
                notices.append(notice(Code.EARLIER_RELEASE, record["about"], problem=problem))
        return notices

    @property
    def is_stream(self) -> bool:
        """Whether the run has only snapshots, and no task was ever begun."""
        return not self.learned and not self.training

    @property
    def learned(self) -> tuple[str, ...]:
        """The tasks that have been finished, in order."""
        onsets = {name: task.onset for name, task in self.tasks.items() if task.onset is not None}
        return tuple(sorted(onsets, key=onsets.__getitem__))

    def fingerprint(self, phase: int) -> str:
        """Return what tells this recording of a phase from any other: the name of one of its files."""
        in_phase = (name for names in self.files.values() for key, name in names.items() if key.phase == phase)
        return min(in_phase, default="")

    @classmethod
    def decode(cls, text: bytes, file: Path) -> "Manifest":
        """Decode a manifest of this or any earlier version."""
        try:
            content = json.loads(text)
            check_version(file.parent, content["format_version"], FORMAT_VERSION)
            notes = content["notes"]
            tasks = {name: TaskEntry(**entry) for name, entry in notes["tasks"].items()}
            files = {}
            for layer, file_names in content["layers"].items():
                keys, _ = parse_keys(file_names, str(file.parent))
                files[layer] = {key: file_names[key_text] for key, key_text in keys.items()}
            manifest = cls(files, notes["phase"], tasks, notes["shared_head"], notes["settings"])
            if content["format_version"] == 1:  # It did not tell a task that was begun from one that was watched.
                return replace(manifest, training=any(task.onset is None for task in tasks.values()))
            return replace(
                manifest,
                training=notes["training"],
                notice_records=[{**record, "code": str(record["code"])} for record in notes["notices"]],
                pools=notes["pools"],
                pool=notes.get("pool"),
                allow_overlap=notes.get("allow_overlap", False),
            )
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is damaged: {error!r}") from error

    def encode(self) -> bytes:
        """Encode the manifest as the content of its file."""
        notes = {name: value for name, value in vars(self).items() if name != "files"}
        notes["tasks"] = {name: asdict(entry) for name, entry in self.tasks.items()}
        notes["notices"] = notes.pop("notice_records")
        layers = {layer: {str(key): name for key, name in names.items()} for layer, names in self.files.items()}
        content = {"format_version": FORMAT_VERSION, "notes": notes, "layers": layers}
        return json.dumps(content, indent=1, default=str).encode()
