"""`pentimento diagnose` and `pentimento repair` on recorded runs."""

from pathlib import Path
from typing import Any

import typer

from pentimento.cli.common import NOTHING_BETTER, note, progress_bar, show
from pentimento.cli.modes import Mode, declare_output_options, option
from pentimento.common import InputError
from pentimento.common.output_folder import check_output_folder, stage_output

_HEADS_FILE = "heads.safetensors"


def diagnose(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Split what a run's earlier tasks lost into rigid misalignment, deformation and true forgetting."""
    check_output_folder(out, "diagnosis", inputs)
    from pentimento.continual.diagnose import diagnose

    with progress_bar("Diagnosing") as progress:
        result = diagnose(inputs, progress=progress, **to_keywords(options))
    show(result, out, as_json)


def repair(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Give a run's old tasks new heads, or one head over all classes."""
    if len(inputs) > 1:
        raise InputError(f"Repair takes one run, and not {len(inputs)}.")
    check_output_folder(out, "repair", inputs)
    from pentimento.common.saved_heads import save_heads, why_nothing_to_save
    from pentimento.continual.realign import realign

    with progress_bar("Repairing") as progress:
        result = realign(inputs[0], progress=progress, **to_keywords(options))
    obstacle = why_nothing_to_save(result) if out else None
    if out and not obstacle:
        with stage_output(out, "repair") as folder:
            save_heads(result, folder / _HEADS_FILE)
        note(f"Heads: {out / _HEADS_FILE}")
    show(result, out, as_json, keep=[] if obstacle else [_HEADS_FILE])
    if obstacle:
        note(f"No heads were written. {obstacle}")
        raise typer.Exit(NOTHING_BETTER)


def to_keywords(options: dict[str, Any]) -> dict[str, Any]:
    """Turn a command's options into the keywords of the Python calls. Those that were not given are left out."""
    keywords = {name: value for name, value in options.items() if value is not None}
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
            raise InputError(f"--onsets is {value!r}; give TASK=PHASE once for each task, or best.")
        onsets[task] = int(phase)
    return onsets


_VARYING = option("varying", list[str] | None, "A recorded setting in which repetitions may differ; can be repeated.")
_READ_OPTIONS = [
    option("onsets", list[str] | None, "TASK=PHASE for each task of a stream of snapshots, or best."),
    option("ignore_keys", list[str] | None, "A key of the run to leave out, or a pattern; can be repeated."),
    option("allow_overlap", bool, "Score on test examples that are also training examples.", False),
    option("check_order", bool, "Refuse an .npz whose rows seem to be shuffled.", True),
    option("resize_heads", bool, "A layer whose width changes only gains or loses units at its end.", False),
]
_OBJECTIVE = option(
    "objective",
    str | None,
    "balanced scores classes by balanced accuracy. If the tasks differ, which to report on: classification, "
    "regression or multilabel.",
)
DIAGNOSE = Mode(
    "runs",
    "RUN...",
    "A recorder's folder, or features as .npz. Several are repetitions.",
    [
        option("shared_head", bool | None, "One head serves all classes: set confusion between tasks apart."),
        _OBJECTIVE,
        option("scaling", str, "The Procrustes scale: least-squares or variance.", "least-squares"),
        option("repair", bool, "Measure what repair would win back.", True),
        _VARYING,
        *_READ_OPTIONS,
        *declare_output_options("held-out examples and the bootstrap"),
    ],
    diagnose,
)
REPAIR = Mode(
    "runs",
    "RUN",
    "A recorder's folder, or features as .npz.",
    [
        option("exemplars", int, "Stored examples per class, label or quintile.", 0, min=0),
        option("shared_head", bool | None, "Make one head over all classes seen, and score with no hint of the task."),
        option(
            "same_classes", bool | None, "Whether a label of several tasks is one class, where the heads are separate."
        ),
        option("layer", str | None, "The layer to read out; by default the one that the heads read."),
        _OBJECTIVE,
        *_READ_OPTIONS,
        *declare_output_options("held-out examples", "heads.safetensors, "),
    ],
    repair,
)
