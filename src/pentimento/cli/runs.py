"""`pentimento diagnose` and `pentimento repair` on recorded runs."""

import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import typer

from pentimento.cli.common import NOTHING_BETTER, note, progress_bar, show
from pentimento.cli.modes import Mode, declare_output_options, option
from pentimento.common import InputError
from pentimento.common.output_folder import check_output_folder, stage_output

_HEADS_FILE = "heads.safetensors"
# These choices are repeated here, so that a wrong one is refused before NumPy is imported. A test compares them.
SCALINGS = ("least-squares", "variance")
OBJECTIVES = ("classification", "balanced", "regression", "multilabel")


def diagnose(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Measure forgetting in a recorded continual-learning run.

    The loss on earlier tasks is decomposed into rigid misalignment, deformation and true forgetting.
    """
    check_choice("--scaling", options["scaling"], SCALINGS)
    keywords = to_keywords(options)
    check_paths_exist(inputs)
    check_output_folder(out, "diagnosis", inputs)
    from pentimento.continual.diagnose import diagnose

    with progress_bar("Diagnosing") as progress:
        result = diagnose(inputs, progress=progress, **keywords)
    show(result, out, as_json)


def repair(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Fit new heads for the old tasks of a recorded run.

    The backbone is not changed, and a head is replaced only if the new one is clearly better.
    """
    if len(inputs) > 1:
        raise InputError(
            f"Repair takes one run, but {len(inputs)} were given. Repair each run into a subfolder of one "
            "folder, such as out/repaired/seed0. Then pentimento compare takes that folder as one method."
        )
    keywords = to_keywords(options)
    check_paths_exist(inputs)
    check_output_folder(out, "repair", inputs)
    from pentimento.common.saved_heads import save_heads, why_nothing_to_save
    from pentimento.continual.realign import realign

    with progress_bar("Repairing") as progress:
        result = realign(inputs[0], progress=progress, **keywords)
    obstacle = why_nothing_to_save(result) if out else None
    if out and not obstacle:
        with stage_output(out, "repair") as folder:
            save_heads(result, folder / _HEADS_FILE)
        result.attrs["heads_file"] = str(out / _HEADS_FILE)
        note(f"Heads: {out / _HEADS_FILE}")
    if obstacle:
        note(f"No heads were written. {obstacle}")
    show(result, out, as_json, keep=[] if obstacle else [_HEADS_FILE])
    if obstacle:
        raise typer.Exit(NOTHING_BETTER)


def check_choice(flag: str, value: str, choices: Collection[str]) -> None:
    """Refuse an option's value that is not among its choices."""
    if value not in choices:
        raise InputError(f"{flag} is {value!r}; choose from {', '.join(choices)}.")


def check_paths_exist(paths: Iterable[Path | None]) -> None:
    """Refuse a path that does not exist."""
    for path in paths:
        if path is not None and not path.exists():
            raise InputError(f"{path} does not exist.")


def check_objective(name: str | None) -> None:
    """Refuse an unknown objective. A program that has imported the objectives may have registered more."""
    if name is None or "pentimento.common.objectives" in sys.modules:
        return
    if re.sub(r"[-_\s]", "", name).lower() not in OBJECTIVES:
        check_choice("--objective", name, OBJECTIVES)


def to_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Turn a command's options into the keywords of the Python calls. Those that were not given are left out."""
    keywords = {name: value for name, value in options.items() if value is not None}
    check_objective(keywords.get("objective"))
    if "onsets" in keywords:
        keywords["onsets"] = _parse_onsets(keywords["onsets"])
    return keywords


def _parse_onsets(values: list[str]) -> dict[str, int] | str:
    """Parse the values of --onsets, which are TASK=PHASE once for each task, or just "best"."""
    if values == ["best"]:
        return "best"
    onsets = {}
    for value in values:
        task, _, phase = value.rpartition("=")
        if not task or not phase.removeprefix("-").isdecimal():
            raise InputError(f"--onsets is {value!r}. Give TASK=PHASE once for each task, or the word best.")
        onsets[task] = int(phase)
    return onsets


_VARYING = option(
    "varying",
    list[str] | None,
    "A recorded setting in which the repetitions may differ. It can be given several times.",
)
_READ_OPTIONS = [
    option(
        "onsets",
        list[str] | None,
        "For a run of snapshots, the phase in which each task was learned, as TASK=PHASE. Give best to infer them.",
    ),
    option(
        "ignore_keys",
        list[str] | None,
        "A key of the run to leave out, or a pattern of keys. It can be given several times.",
    ),
    option("allow_overlap", bool, "Keep test examples that are also training examples.", False),
    option("check_order", bool, "Refuse an .npz whose rows seem to be shuffled.", True),
    option("resize_heads", bool, "Allow a layer's width to change, if it only gains or loses units at its end.", False),
]
_OBJECTIVE = option(
    "objective",
    str | None,
    "Give balanced for balanced accuracy. If the tasks have different objectives, give the one to report on: "
    "classification, regression or multilabel.",
)
DIAGNOSE = Mode(
    "runs",
    "RUN...",
    "A folder that a Recorder wrote, or features in an .npz file. Several runs are treated as repetitions of one "
    "experiment.",
    [
        option(
            "shared_head",
            bool | None,
            "The model has one head for all classes, so report confusion between tasks separately.",
        ),
        _OBJECTIVE,
        option(
            "scaling", str, "How Procrustes alignment chooses its scale: least-squares or variance.", "least-squares"
        ),
        option("repair", bool, "Also measure how much repair would recover.", True),
        _VARYING,
        *_READ_OPTIONS,
        *declare_output_options("the probes' validation examples and the bootstrap"),
    ],
    diagnose,
)
REPAIR = Mode(
    "runs",
    "RUN",
    "A folder that a Recorder wrote, or features in an .npz file.",
    [
        option("exemplars", int, "How many old examples repair may store for each class, label or quintile.", 0, min=0),
        option("shared_head", bool | None, "Build one head over all classes, and score it without giving it the task."),
        option(
            "same_classes",
            bool | None,
            "For separate heads, whether a label that appears in several tasks is the same class.",
        ),
        option(
            "layer", str | None, "The layer that the new heads read. By default it is the one that the old heads read."
        ),
        _OBJECTIVE,
        *_READ_OPTIONS,
        *declare_output_options("the probes' validation examples", "heads.safetensors, "),
    ],
    repair,
)
