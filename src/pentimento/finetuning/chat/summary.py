"""Transcripts as labelled variables, and what to warn of in them."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from pentimento.common import Notice, notice
from pentimento.common.results import storable
from pentimento.finetuning.chat.interview import Interview, Transcript
from pentimento.finetuning.chat.known import HELPS, lost
from pentimento.finetuning.chat.requests import Likeness, NewTask
from pentimento.finetuning.notices import Code

_SHOWN = 600
"""The most letters of a request that are stored."""


def answers_summary(
    interview: Interview, heard: Mapping[str, Transcript], known: np.ndarray, new: NewTask | None
) -> xr.Dataset:
    """`heard` is by model: "before", "after", and perhaps "repaired"."""
    result, before = xr.Dataset(coords={"model": [*heard]}), heard["before"]
    if before.tasks:
        names, metrics, signs, _ = zip(*before.tasks, strict=True)
        result["harness_score"] = ("model", "harness"), [[row[-1] for row in each.tasks] for each in heard.values()]
        result.update({"harness_task": ("harness", [*names]), "harness_metric": ("harness", [*metrics])})
        result["harness_sign"] = "harness", [*signs]
    if not interview.items:
        return result
    result = result.merge(_by_item(interview, heard, known, new), join="exact")
    if written := len(interview.written):
        some = result.isel(asked=slice(written))
        effects = [1 - some["right"].mean("asked"), some["formed"].mean("asked"), some["endless"].mean("asked")]
        result["answers"] = xr.concat(effects, "effect").assign_coords(effect=["changed", "formed", "endless"])
    if files := [each.name for each in interview.asking.files]:
        helped = np.where(np.nan_to_num(known).any(1), before.scores, heard["after"].scores)
        rows = [(result["request_file"] == name).values for name in files]
        result["questions"] = ("file", "model"), [result["right"].values[:, each].mean(1) for each in rows]
        result["still_known"] = "file", [helped[each].mean() for each in rows]
        result = result.assign_coords(file=files)
    return result


def _by_item(
    interview: Interview, heard: Mapping[str, Transcript], known: np.ndarray, new: NewTask | None
) -> xr.Dataset:
    items, before = interview.items, heard["before"]
    requests = [each.request for each in items]
    likeness = Likeness([each.text for each in new.requests]) if new and new.requests else None
    along = {
        "request": [_stored(each.text) for each in requests],
        "request_kind": [item.request.kind if item.question is None else "" for item in items],
        "request_file": ["" if item.question is None else item.request.kind for item in items],
        "expected": [_stored(" | ".join(item.question.answers)) if item.question else "" for item in items],
        "judged": [interview.has_answer(each) for each in items],
        "answer_tokens": [each.limit for each in items],
        "likeness": likeness([each.text for each in requests]) if likeness else np.full(len(items), np.nan),
        "lost": lost(before, heard["after"]),
    }
    by_model = {
        "said": [each.texts for each in heard.values()],
        "right": [each.scores for each in heard.values()],
        "formed": [each.formed for each in heard.values()],
        "endless": [np.where(before.ended, ~each.ended, np.nan) for each in heard.values()],
    }
    variables: dict[str, tuple[object, object]] = {name: ("asked", each) for name, each in along.items()}
    variables |= {name: (("model", "asked"), each) for name, each in by_model.items()}
    about = {"form_marks": " ".join(sorted(before.form.marks))} if before.form else {}
    return xr.Dataset(variables | {"known": (("asked", "help"), known)}, {"model": [*heard], "help": [*HELPS]}, about)


def answers_notices(interview: Interview, before: Transcript) -> list[Notice]:
    """On files of which the old model gets so little right that they say little."""
    found = []
    for file in interview.asking.files:
        rows = [at for at, each in enumerate(interview.items) if each.question and each.request.kind == file.name]
        if before.scores[rows].mean() < 0.1:
            cut = np.mean([not before.ended[at] and not interview.items[at].choices for at in rows])
            found.append(notice(Code.FEW_RIGHT, [file.name], cut=float(cut), limit=interview.items[rows[0]].limit))
    return found


def _stored(text: str) -> str:
    return storable(text[:_SHOWN]) + "…" * (len(text) > _SHOWN)
