"""The manifest of a run's folder: which files count, and what the recorder needs to carry on."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pentimento.core.errors import InputError
from pentimento.core.files import atomic
from pentimento.core.results import check_version
from pentimento.runs.keys import Key, parse_keys

FORMAT_VERSION = 1


@dataclass
class TaskEntry:
    """What the recorder knows of one task.

    Attributes:
        number: Its place among the tasks, which names the folders of its inputs.
        onset: None until it has been learned.
        head_name: Its head's name in the model, if it was given by name.
        head_layers: The recorded layers that its head reads.
        named_classes: Whether the user said what the head's rows stand for.
    """

    number: int
    onset: int | None = None
    head_name: str | None = None
    head_layers: list[str] = field(default_factory=list)
    named_classes: bool = False


@dataclass
class Manifest:
    """`files[layer][key]` is the name of an array's file. `phase` is the latest that was recorded."""

    files: dict[str, dict[Key, str]]
    phase: int = 0
    tasks: dict[str, TaskEntry] = field(default_factory=dict)
    shared_head: bool | None = None
    settings: dict[str, object] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> "Manifest":
        """A manifest of this or any earlier version."""
        try:
            content = json.loads(file.read_bytes())
            check_version(file.parent, content["format_version"], FORMAT_VERSION)
            notes = content["notes"]
            tasks = {name: TaskEntry(**entry) for name, entry in notes["tasks"].items()}
            files = {
                layer: {key: names[text] for key, text in parse_keys(names, str(file.parent))[0].items()}
                for layer, names in content["layers"].items()
            }
            return cls(files, notes["phase"], tasks, notes["shared_head"], notes["settings"])
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is damaged: {error!r}") from error

    def write(self, file: Path) -> None:
        """Replace `file` in one atomic step."""
        tasks = {name: asdict(entry) for name, entry in self.tasks.items()}
        notes = {"phase": self.phase, "tasks": tasks, "shared_head": self.shared_head, "settings": self.settings}
        layers = {layer: {str(key): name for key, name in names.items()} for layer, names in self.files.items()}
        content = {"format_version": FORMAT_VERSION, "notes": notes, "layers": layers}
        with atomic(file) as temporary:
            temporary.write_text(json.dumps(content, indent=1, default=str))
