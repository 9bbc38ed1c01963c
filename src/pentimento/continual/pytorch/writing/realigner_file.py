"""Save and load a `Realigner`'s state as one safetensors file. `docs/formats.md` describes it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import nn

from pentimento.common import InputError, PathLike, write_bytes_atomically
from pentimento.common.errors import check_version
from pentimento.common.linear import FORMS
from pentimento.common.objectives import get_objective
from pentimento.continual.heads.method import State
from pentimento.continual.heads.tracker import Tracker, assign_folds
from pentimento.continual.pytorch.reading.features import FeatureExtractor
from pentimento.continual.pytorch.reading.forward import Forward
from pentimento.continual.pytorch.reading.heads import Head, resolve_head
from pentimento.continual.pytorch.reading.outputs import LogitTransform
from pentimento.continual.pytorch.writing.backup import ParameterBackup, select_by_prefix
from pentimento.continual.pytorch.writing.registry import HeadRegistry, RegisteredHead, TaskInputs
from pentimento.continual.pytorch.writing.writable_head import WritableHead

FORMAT_VERSION = 2
"""Version 2 adds the state of the trackers that each hold out one fold of the exemplars."""

_KIND = "pentimento realigner"


def sample_parameters(model: nn.Module, heads: list[nn.Module]) -> dict[str, list[float]]:
    """Take a few values of each parameter outside the `heads`, by which to recognise the model."""
    head_ids = {id(parameter) for head in heads for parameter in head.parameters()}
    sample = {}
    for name, parameter in model.named_parameters():
        if id(parameter) not in head_ids and not parameter.is_meta:
            stride = 1 + parameter.numel() // 8
            sample[name] = parameter.detach().flatten()[::stride].float().tolist()
    return sample


def write_state(
    path: PathLike,
    settings: Mapping[str, object],
    extractor: FeatureExtractor,
    registry: HeadRegistry,
    trackers: Sequence[Tracker],
) -> None:
    """Write the file. Arrays of numbers become tensors, and all else is JSON in the metadata."""
    tensors: dict[str, torch.Tensor] = {}
    task_notes = {}
    for task_index, (name, task) in enumerate(registry.tasks.items()):
        text_arrays = {key: array.tolist() for key, array in trackers[0].state[name].items() if array.dtype.kind == "U"}
        for tracker in trackers:
            prefix = _state_prefix(task_index, tracker.held_out)
            for key, array in tracker.state[name].items():
                if key not in text_arrays:
                    tensors[f"{prefix}/{key}"] = torch.from_numpy(np.array(array, order="C"))
        for batch_index, batch in enumerate(task.examples):
            for key, tensor in batch.items():
                tensors[f"task/{task_index}/inputs/{batch_index}/{key}"] = tensor.contiguous()
        input_keys = [list(batch) for batch in task.examples]
        task_notes[name] = {"text": text_arrays, "inputs": input_keys, "forward": task.forward is not None}

    module_names = {id(module): name for name, module in extractor.model.named_modules()}
    head_notes = []
    for head_index, entry in enumerate(registry.heads):
        for key, tensor in entry.backup.to_tensors().items():
            tensors[f"head/{head_index}/{key}"] = tensor
        head = entry.writable
        head_notes.append(
            {
                "name": module_names.get(id(head.module)),
                "tasks": entry.tasks,
                "finish": [array.tolist() for array in head.transform],
                "objective": head.objective.name,
                "form": head.form.name,
                "classes": head.classes.tolist(),
            }
        )

    sample = sample_parameters(extractor.model, [entry.writable.module for entry in registry.heads])
    notes = {"settings": settings, "pools": extractor.pools, "tasks": task_notes, "heads": head_notes, "sample": sample}
    metadata = {"kind": _KIND, "format_version": str(FORMAT_VERSION), "notes": json.dumps(notes)}
    write_bytes_atomically(path, save(tensors, metadata))


@dataclass
class SavedState:
    """What `write_state` wrote."""

    path: Path
    notes: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    @classmethod
    def read(cls, path: PathLike) -> "SavedState":
        """Read a file of this or any earlier version."""
        try:
            with safe_open(Path(path), "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("kind") != _KIND:
                    raise InputError(f"{path} is a safetensors file, but not one that Realigner.save wrote.")
                check_version(path, int(metadata["format_version"]), FORMAT_VERSION)
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (no dictionary)
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is not a complete file from Realigner.save: {error}") from error
        return cls(Path(path), json.loads(metadata["notes"]), tensors)

    def load_tracker_state(self, held_out: int | None) -> dict[str, State]:
        """Return the state of the tracker that holds out one fold, or none."""
        states = {}
        for task_index, (name, task) in enumerate(self.notes["tasks"].items()):
            state = self._load_arrays(task_index, None) | {key: np.array(text) for key, text in task["text"].items()}
            if held_out is not None:
                # Version 1 has no statistics for the folds, which then go on from those of all stored examples.
                state = _without_fold(state, held_out) | self._load_arrays(task_index, held_out)
            states[name] = state
        return states

    def load_tasks(self, forwards: Mapping[str, Forward]) -> dict[str, TaskInputs]:
        """Load each task's exemplars, and give it its function from `forwards` if it had one."""
        tasks = {}
        for task_index, (name, notes) in enumerate(self.notes["tasks"].items()):
            if notes["forward"] and name not in forwards:
                raise InputError(
                    f"Task '{name}' had a forward= function, which cannot be saved. Pass it again in forwards=."
                )
            batches = []
            for batch_index, keys in enumerate(notes["inputs"]):
                batches.append({key: self.tensors[f"task/{task_index}/inputs/{batch_index}/{key}"] for key in keys})
            tasks[name] = TaskInputs(forwards.get(name), batches)
        return tasks

    def load_heads(
        self, extractor: FeatureExtractor, heads_by_task: Mapping[str, Head], forwards: Mapping[str, Forward]
    ) -> list[RegisteredHead]:
        """Find each head's module: in `heads_by_task` under one of its tasks, or else by its name in the model."""
        heads = []
        for head_index, notes in enumerate(self.notes["heads"]):
            last_task = notes["tasks"][-1]
            given_heads = [heads_by_task[name] for name in notes["tasks"] if name in heads_by_task]
            head = given_heads[-1] if given_heads else notes["name"]
            module: object = None
            if head == "":  # The model itself is the head.
                module = extractor.model
            elif head is not None:
                module = resolve_head(extractor.model, head)
            if not isinstance(module, nn.Module):
                raise InputError(f"The head of task '{last_task}' is not part of the model. Pass its module in heads=.")

            writable = WritableHead(
                extractor,
                module,
                objective=get_objective(notes["objective"]),
                forward=forwards.get(last_task),
                task=last_task,
                form=FORMS[notes["form"]],
                transform=LogitTransform(*[np.array(values) for values in notes["finish"]]),
                classes=np.array(notes["classes"]),
            )
            backup = ParameterBackup.from_tensors(select_by_prefix(self.tensors, f"head/{head_index}"))
            heads.append(RegisteredHead(writable, notes["tasks"], backup))
        return heads

    def _load_arrays(self, task_index: int, held_out: int | None) -> State:
        return {
            key: tensor.numpy()
            for key, tensor in select_by_prefix(self.tensors, _state_prefix(task_index, held_out)).items()
        }


def _state_prefix(task_index: int, held_out: int | None) -> str:
    return f"task/{task_index}/state" if held_out is None else f"task/{task_index}/fold/{held_out}"


def _without_fold(state: State, fold: int) -> State:
    """Remove one fold of the exemplars from a task's state."""
    kept = assign_folds(get_objective(state["objective"].item()), state["stored_targets"]) != fold
    state = state | {key: array[kept] for key, array in state.items() if key.startswith(("rows", "stored_"))}
    if not kept.any():
        state.pop("stored_features", None)
    return state
