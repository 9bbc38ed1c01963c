"""A `Realigner`'s state as one safetensors file. `docs/formats.md` describes it."""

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

from pentimento.common import InputError, PathLike, write_whole
from pentimento.common.errors import check_version
from pentimento.common.linear import FORMS
from pentimento.common.objectives import objective_named
from pentimento.continual.heads.method import State
from pentimento.continual.heads.tracker import Tracker, folds_of
from pentimento.continual.pytorch.reading.answers import Finish
from pentimento.continual.pytorch.reading.calling import Forward
from pentimento.continual.pytorch.reading.features import Tap
from pentimento.continual.pytorch.reading.heads import Head, resolve
from pentimento.continual.pytorch.writing.old_heads import OldHead, OldHeads, OldTask
from pentimento.continual.pytorch.writing.overwritten import Overwritten, below
from pentimento.continual.pytorch.writing.writable import Writable

FORMAT_VERSION = 2
"""Version 2 adds the statistics that were carried without each fold of the stored examples."""

_KIND = "pentimento realigner"


def sample_of(model: nn.Module, heads: list[nn.Module]) -> dict[str, list[float]]:
    """A few values of each parameter outside the `heads`, by which to know the model again."""
    skipped = {id(each) for head in heads for each in head.parameters()}
    kept = ((name, each) for name, each in model.named_parameters() if id(each) not in skipped and not each.is_meta)
    return {name: each.detach().flatten()[:: 1 + each.numel() // 8].float().tolist() for name, each in kept}


def write_state(
    path: PathLike, settings: Mapping[str, object], tap: Tap, old: OldHeads, trackers: Sequence[Tracker]
) -> None:
    """Arrays of numbers become tensors, and all else is JSON in the metadata."""
    tensors: dict[str, torch.Tensor] = {}
    tasks, heads, names = {}, [], {id(module): name for name, module in tap.model.named_modules()}
    for at, (name, task) in enumerate(old.tasks.items()):
        state = trackers[0].state[name]
        text = {key: array.tolist() for key, array in state.items() if array.dtype.kind == "U"}
        for tracker in trackers:
            prefix = _state_prefix(at, tracker.held_out)
            for key, array in tracker.state[name].items():
                if key not in text:
                    tensors[f"{prefix}/{key}"] = torch.from_numpy(np.array(array, order="C"))
        for number, batch in enumerate(task.examples):
            tensors |= {f"task/{at}/inputs/{number}/{key}": each.contiguous() for key, each in batch.items()}
        tasks[name] = {"text": text, "inputs": list(map(list, task.examples)), "forward": task.forward is not None}
    for at, each in enumerate(old.heads):
        head = each.writable
        tensors |= {f"head/{at}/{key}": value for key, value in each.overwritten.tensors().items()}
        finish = [part.tolist() for part in head.finish]
        facts = {"objective": head.objective.name, "form": head.form.name, "classes": head.classes.tolist()}
        heads.append({"name": names.get(id(head.module)), "tasks": each.tasks, "finish": finish, **facts})
    sample = sample_of(tap.model, [each.writable.module for each in old.heads])
    notes = {"settings": settings, "pools": tap.pools, "tasks": tasks, "heads": heads, "sample": sample}
    write_whole(path, save(tensors, {"kind": _KIND, "format_version": str(FORMAT_VERSION), "notes": json.dumps(notes)}))


@dataclass
class SavedState:
    """What `write_state` wrote."""

    path: Path
    notes: dict[str, Any]
    tensors: dict[str, torch.Tensor]

    @classmethod
    def read(cls, path: PathLike) -> "SavedState":
        """From a file of this or any earlier version."""
        try:
            with safe_open(Path(path), "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("kind") != _KIND:
                    raise InputError(f"{path} is a safetensors file, but not one that Realigner.save wrote.")
                check_version(path, int(metadata["format_version"]), FORMAT_VERSION)
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (no dictionary)
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path} is not a whole file from Realigner.save: {error}") from error
        return cls(Path(path), json.loads(metadata["notes"]), tensors)

    def states(self, held_out: int | None) -> dict[str, State]:
        """Return the state of the tracker that holds out one fold, or none."""
        states = {}
        for at, (name, task) in enumerate(self.notes["tasks"].items()):
            state = self._numbers(at, None) | {key: np.array(text) for key, text in task["text"].items()}
            if held_out is not None:
                # Version 1 has no statistics for the folds, which then go on from those of all stored examples.
                state = _without_fold(state, held_out) | self._numbers(at, held_out)
            states[name] = state
        return states

    def tasks(self, forwards: Mapping[str, Forward]) -> dict[str, OldTask]:
        """Each task, with its function from `forwards` if it had one."""
        tasks = {}
        for at, (name, task) in enumerate(self.notes["tasks"].items()):
            if task["forward"] and name not in forwards:
                raise InputError(f"Task '{name}' had a forward=, which cannot be saved. Give it in forwards=.")
            batches = enumerate(task["inputs"])
            inputs = [{key: self.tensors[f"task/{at}/inputs/{n}/{key}"] for key in keys} for n, keys in batches]
            tasks[name] = OldTask(forwards.get(name), inputs)
        return tasks

    def heads(self, tap: Tap, given: Mapping[str, Head], forwards: Mapping[str, Forward]) -> list[OldHead]:
        """Each head, as `given` for one of its tasks, or else by its name in the model."""
        heads = []
        for at, each in enumerate(self.notes["heads"]):
            task = each["tasks"][-1]
            head = next((given[name] for name in reversed(each["tasks"]) if name in given), each["name"])
            module = tap.model if head == "" else None if head is None else resolve(tap.model, head)
            if not isinstance(module, nn.Module):
                raise InputError(f"The head of task '{task}' is no part of the model. Give its module in heads=.")
            facts = FORMS[each["form"]], Finish(*map(np.array, each["finish"])), np.array(each["classes"])
            writable = Writable(tap, module, objective_named(each["objective"]), forwards.get(task), task, *facts)
            heads.append(OldHead(writable, each["tasks"], Overwritten.from_tensors(below(self.tensors, f"head/{at}"))))
        return heads

    def _numbers(self, task: int, held_out: int | None) -> State:
        return {key: tensor.numpy() for key, tensor in below(self.tensors, _state_prefix(task, held_out)).items()}


def _state_prefix(task: int, held_out: int | None) -> str:
    return f"task/{task}/state" if held_out is None else f"task/{task}/fold/{held_out}"


def _without_fold(state: State, fold: int) -> State:
    kept = folds_of(objective_named(state["objective"].item()), state["stored_targets"]) != fold
    state = state | {key: array[kept] for key, array in state.items() if key.startswith(("rows", "stored_"))}
    if not kept.any():
        state.pop("stored_features", None)
    return state
