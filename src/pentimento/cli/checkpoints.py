"""`pentimento diagnose` and `pentimento repair` on Hugging Face checkpoints."""

from inspect import Parameter
from pathlib import Path
from typing import Any

import typer

from pentimento.cli.allocator import keep_freed_memory
from pentimento.cli.common import note, progress_bar, show
from pentimento.cli.modes import Mode, closing_options, option
from pentimento.core import InputError


def diagnose(inputs: list[Path], out: Path | None, as_json: bool, fail_above: float | None, **options: Any) -> None:
    """Say what fine-tuning cost a model, and why: in a chat model's answers, or on old data."""
    before, after = _two(inputs)
    if fail_above is not None and not (
        0 <= fail_above < 1 or (fail_above > 0 and (options["old_data"] or options["tasks"]))
    ):
        raise InputError(
            f"--fail-above is {fail_above:g}. Give a share from 0 to below 1, such as 0.05 for five points."
        )
    from pentimento.api.checkpoints import diagnose_checkpoints
    from pentimento.report.checkpoints.diagnosis import CheckpointDiagnosis

    keep_freed_memory(not (options["max_memory"] or options["quantise"]))
    with progress_bar("Diagnosing") as progress:
        result = diagnose_checkpoints(before, after, out=out, progress=progress, **options)
    show(result, out, as_json)
    if fail_above is not None:
        failed = [(name, loss) for name, loss in CheckpointDiagnosis(result).losses() if not loss <= fail_above + 1e-9]
        for name, loss in failed:
            note(f"Failed: {name} got worse by {loss:.3f}, which is above {fail_above:g}.")
        raise typer.Exit(3 if failed else 0)


def repair(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Write a checkpoint that has the old model's answers back, or does better on old data, and keeps the gain."""
    before, after = _two(inputs)
    if options["new_data"] is None or out is None:
        raise InputError("Two checkpoints need --new-data, to know what to keep, and --out, for the repaired model.")
    from pentimento.api.checkpoints import repair_checkpoints

    keep_freed_memory(not (options["max_memory"] or options["quantise"]))
    with progress_bar("Repairing") as progress:
        result = repair_checkpoints(before, after, out=out, progress=progress, **options)
    show(result, out, as_json)


def _two(inputs: list[Path]) -> list[Path]:
    if len(inputs) != 2:
        raise InputError(f"Give two checkpoints, the one before fine-tuning and the one after, and not {len(inputs)}.")
    return inputs


def _data(old: str, new: str, tokens: str) -> list[Parameter]:
    return [
        option(
            "old_data", list[Path] | None, f"Text, JSON Lines, CSV or Parquet of the old task. {old}", metavar="FILE"
        ),
        option("new_data", Path | None, f"The same of the task that was tuned on. {new}", metavar="FILE"),
        option(
            "questions",
            list[Path] | None,
            "Rows with a question, an answer, and perhaps choices. Repeat it for several.",
            metavar="FILE",
        ),
        option(
            "tasks",
            list[str] | None,
            "A task of lm-evaluation-harness, or its YAML file. Repeat it for several.",
            metavar="NAME",
        ),
        option("task_limit", int | None, "The most examples of each such task."),
        option("answer_tokens", int | None, "The most tokens of an answer; by default 64."),
        option("max_tokens", int | None, f"Tokens to sample from each file; {tokens} for a language model."),
        option("context", int | None, "Tokens that the model sees at once: 512 of text, and 4,096 of a chat."),
        option("text_column", str | None, "The column with the text, if its name is unusual."),
        option("label_column", str | None, "The column with the class, score or target, if its name is unusual."),
        option("score", str | None, "assistant, as is the default, or all: whose tokens count in a chat."),
        option("end_token", bool | None, "Score the end token after each row; by default only after a completion."),
        option("device", str | None, "cpu, cuda, cuda:1 or mps; by default a GPU if there is one."),
        option("max_memory", str | None, "Offload the weights beyond this: 20GB, or 0=20GB,cpu=60GB.", metavar="SIZE"),
        option("quantise", str | None, "nf4, fp4 or int8: quantise an adapter's base, as QLoRA did."),
    ]


_MODE = (
    "checkpoints",
    "BEFORE AFTER",
    "A model before and after fine-tuning: folders, LoRA adapters, or names on the hub, as NAME[@REVISION].",
)
DIAGNOSE = Mode(
    *_MODE,
    [
        *_data("Repeat it for several. A chat model can do without.", "It gives the gain.", "32,768"),
        option(
            "fail_above",
            float | None,
            "End with status 3 if any file's score got worse by more than this, in its own unit.",
        ),
        option(
            "all_checkpoints", bool, "AFTER is a Trainer's folder: weigh gain against forgetting at each step.", False
        ),
        option("by_block", bool | None, "Find in which blocks the damage is done, as is the default."),
        *closing_options("the sample of each file"),
    ],
    diagnose,
)
REPAIR = Mode(
    *_MODE,
    [
        *_data("It needs no labels, and a causal language model needs none.", "Needed.", "16,384"),
        option("keep", float, "The least share of the new task's gain to keep.", 0.97),
        *closing_options("sampled and held-out examples", "model/, adapter/, "),
    ],
    repair,
)
