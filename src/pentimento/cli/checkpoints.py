"""`pentimento diagnose` and `pentimento repair` on Hugging Face checkpoints."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from inspect import Parameter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from pentimento.cli.allocator import keep_freed_memory
from pentimento.cli.common import GATE_FAILED, NOTHING_BETTER, SCOPE_HELP, note, progress_bar, show
from pentimento.cli.modes import Mode, declare_output_options, option
from pentimento.common import InputError
from pentimento.common.output_folder import check_output_folder

if TYPE_CHECKING:
    from pentimento.finetuning.report.parts import CheckpointReport


def diagnose(inputs: list[Path], out: Path | None, as_json: bool, fail_above: float | None, **options: Any) -> None:
    """Say what fine-tuning cost a model, and why: in a chat model's answers, or on old data."""
    before, after = _two(inputs)
    _check_limit(fail_above, options)
    check_output_folder(out, "checkpoint_diagnosis", _files(inputs, options))
    from pentimento.finetuning.api import diagnose_checkpoints
    from pentimento.finetuning.report.diagnosis import CheckpointDiagnosis

    keep_freed_memory(not (options["max_memory"] or options["quantise"]))
    with progress_bar("Diagnosing") as progress:
        is_gated = fail_above is not None  # Giving old data must not hide changed responses from the gate.
        result = diagnose_checkpoints(before, after, always_ask=is_gated, out=out, progress=progress, **options)
    show(result, out, as_json)
    _gate(CheckpointDiagnosis(result), "after", fail_above)


def repair(inputs: list[Path], out: Path | None, as_json: bool, fail_above: float | None, **options: Any) -> None:
    """Write a checkpoint that has the old model's answers back, or does better on old data, and keeps the gain.

    If no candidate beats the fine-tuned model, no model is written, and the exit status is 4.
    """
    before, after = _two(inputs)
    if options["new_data"] is None or out is None:
        raise InputError("Two checkpoints need --new-data, to know what to keep, and --out, for the repaired model.")
    _check_limit(fail_above, options)
    check_output_folder(out, "checkpoint_repair", _files(inputs, options))
    from pentimento.finetuning.api import repair_checkpoints
    from pentimento.finetuning.report.repaired import CheckpointRepair

    keep_freed_memory(not (options["max_memory"] or options["quantise"]))
    with (
        _share_between_processes(options) as is_main,
        progress_bar("Repairing") if is_main else nullcontext() as progress,
    ):
        result = repair_checkpoints(before, after, out=out, progress=progress, **options)
    if not is_main:
        return
    show(result, out, as_json)
    if not result.attrs["repaired"]:
        raise typer.Exit(NOTHING_BETTER)
    _gate(CheckpointRepair(result), "repaired", fail_above)


@contextmanager
def _share_between_processes(options: dict[str, Any]) -> Iterator[bool]:
    """Join the other processes of `accelerate launch`, if there are any, and tell whether this is the main one."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        yield True
        return
    if options["max_memory"]:
        raise InputError("--max-memory spreads one model over devices. Run it as one process, without a launcher.")
    from pentimento.finetuning.api import require_libraries

    require_libraries()
    from pentimento.finetuning.processes import share_work

    with share_work(options["device"]) as processes:
        options["device"] = processes.device
        yield processes.is_main


def _check_limit(limit: float | None, options: dict[str, Any]) -> None:
    """Refuse at once a limit that nothing could exceed. Only old data and tasks have scores that are not shares."""
    if limit is None:
        return
    highest = math.inf if options["old_data"] or options["tasks"] else 1
    if not 0 <= limit < highest:
        raise InputError(f"--fail-above is {limit:g}. Give a share from 0 to below 1, such as 0.05 for five points.")


def _gate(report: "CheckpointReport", model: str, limit: float | None) -> None:
    from pentimento.finetuning.report.gate import describe_failures

    failed = [] if limit is None else describe_failures(report.changes(model), limit)
    for text in failed:
        note(f"Failed: {text}")
    if failed:
        raise typer.Exit(GATE_FAILED)


def _files(inputs: list[Path], options: dict[str, Any]) -> list[object]:
    return [*inputs, options["new_data"], *(options["old_data"] or ()), *(options["questions"] or ())]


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
        option("answer_tokens", int | None, "The most tokens of an answer, after any reasoning; by default 512."),
        option("skills", bool, "Ask a chat model the built-in suite of skills.", True),
        option("max_tokens", int | None, f"Tokens to sample from each file; {tokens} for a language model."),
        option("context", int | None, "Tokens that the model sees at once: 512 of text, and 4,096 of a chat."),
        option("text_column", str | None, "The column with the text, if its name is unusual."),
        option("label_column", str | None, "The column with the class, score or target, if its name is unusual."),
        option("labels", str | None, "names or numbers: what the labels are, if the classes' names are numbers too."),
        option("ignore_columns", list[str] | None, "Columns that the model is not to be given, separated by commas."),
        option("score", str | None, "assistant, as is the default, or all: whose tokens count in a chat."),
        option("end_token", bool | None, "Score the end token after each row; by default only after a completion."),
        option("device", str | None, "cpu, cuda, cuda:1 or mps; by default a GPU if there is one."),
        option("max_memory", str | None, "Offload the weights beyond this: 20GB, or 0=20GB,cpu=60GB.", metavar="SIZE"),
        option("quantise", str | None, "nf4, fp4 or int8: quantise an adapter's base, as QLoRA did."),
        option(
            "adapter_base",
            Path | None,
            "The model that the adapter was trained on, if that is in doubt.",
            metavar="MODEL",
        ),
        option(
            "same_classes", bool | None, "Whether a classifier's head still has the old classes, if that is in doubt."
        ),
        option(
            "fail_above",
            float | None,
            "End with status 3 if anything measured is worse than for BEFORE by more than this, in its own unit.",
        ),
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
            "all_checkpoints", bool, "AFTER is a Trainer's folder: weigh gain against forgetting at each step.", False
        ),
        option("by_block", bool | None, "Find in which blocks the damage is done, as is the default."),
        *declare_output_options("the sample of each file"),
    ],
    diagnose,
)
REPAIR = Mode(
    *_MODE,
    [
        *_data("It needs no labels, and a causal language model needs none.", "Needed.", "16,384"),
        option("keep", float, "The least share of the new task's gain to keep.", 0.97),
        option("scope", str, SCOPE_HELP, "similar"),
        option("budget", float, "The compute to spend, as a multiple of the usual. More gives a better model.", 1.0),
        option("max_rank", int | None, "The highest rank of the saved adapter. Candidates are scored at that rank."),
        *declare_output_options("sampled and held-out examples", "model/, adapter/, "),
    ],
    repair,
)
