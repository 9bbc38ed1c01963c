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
    import xarray as xr


def diagnose(inputs: list[Path], out: Path | None, as_json: bool, fail_above: float | None, **options: Any) -> None:
    """Measure what a fine-tuned model has forgotten, and why.

    A chat model needs nothing but the two checkpoints. Any other model needs --old-data.
    """
    before, after = _two(inputs)
    _check_limit(fail_above, options)
    check_output_folder(out, "checkpoint_diagnosis", _files(inputs, options))
    from pentimento.finetuning.api import diagnose_checkpoints

    keep_freed_memory(not (options["max_memory"] or options["quantise"]))
    with progress_bar("Diagnosing") as progress:
        is_gated = fail_above is not None  # Giving old data must not hide changed responses from the gate.
        result = diagnose_checkpoints(before, after, always_ask=is_gated, out=out, progress=progress, **options)
    show(result, out, as_json)
    _gate(result, "after", fail_above)


def repair(inputs: list[Path], as_json: bool, fail_above: float | None, **options: Any) -> None:
    """Save a model that forgets less and retains its new task.

    The options --new-data and --out are required. If no candidate beats the fine-tuned model, no
    model is saved, and the exit status is 4.
    """
    before, after = _two(inputs)
    _check_limit(fail_above, options)
    out = options["out"]
    check_output_folder(out, "checkpoint_repair", _files(inputs, options))
    from pentimento.finetuning.api import repair_checkpoints

    keep_freed_memory(not (options["max_memory"] or options["quantise"]))
    with (
        _share_between_processes(options) as is_main,
        progress_bar("Repairing") if is_main else nullcontext() as progress,
    ):
        result = repair_checkpoints(before, after, progress=progress, **options)
    if not is_main:
        return
    show(result, out, as_json)
    if not result.attrs["repaired"]:
        raise typer.Exit(NOTHING_BETTER)
    _gate(result, "repaired", fail_above)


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


def _gate(result: "xr.Dataset", model: str, limit: float | None) -> None:
    """Exit with status 3 if `model`, which is "after" or "repaired", is worse than the base model by over `limit`."""
    if limit is None:
        return
    from pentimento.finetuning.report.diagnosis import CheckpointDiagnosis
    from pentimento.finetuning.report.gate import describe_failures
    from pentimento.finetuning.report.repaired import CheckpointRepair

    report = CheckpointDiagnosis(result) if model == "after" else CheckpointRepair(result)
    failed = describe_failures(report.changes(model), limit)
    for text in failed:
        note(f"Failed: {text}")
    if failed:
        raise typer.Exit(GATE_FAILED)


def _files(inputs: list[Path], options: dict[str, Any]) -> list[object]:
    return [*inputs, options["new_data"], *(options["old_data"] or ()), *(options["questions"] or ())]


def _two(inputs: list[Path]) -> list[Path]:
    if len(inputs) != 2:
        raise InputError(f"Give two checkpoints, the base model and then the fine-tuned model. You gave {len(inputs)}.")
    return inputs


def _data(old: str, new: str, tokens: str) -> list[Parameter]:
    return [
        option(
            "old_data",
            list[Path] | None,
            f"Data on which the base model did well, as text, JSON Lines, CSV or Parquet. {old}",
            metavar="FILE",
        ),
        option("new_data", Path | None, f"Data from the fine-tuning task, in the same formats. {new}", metavar="FILE"),
        option(
            "questions",
            list[Path] | None,
            "Your own questions, with answers and optionally choices. Repeat the option for several files.",
            metavar="FILE",
        ),
        option(
            "tasks",
            list[str] | None,
            "A task of lm-evaluation-harness, or its YAML file. Repeat the option for several tasks.",
            metavar="NAME",
        ),
        option("task_limit", int | None, "The maximum number of examples of each task in --tasks."),
        option(
            "answer_tokens", int | None, "The maximum tokens in a response, after any reasoning. The default is 512."
        ),
        option("skills", bool, "Test a chat model on the built-in suite of skills.", True),
        option(
            "max_tokens",
            int | None,
            f"The tokens to sample from each file. For a language model the default is {tokens}.",
        ),
        option("context", int | None, "The maximum sequence length. The default is 512 for text and 4,096 for chats."),
        option("text_column", str | None, "The column with the text, if its name is unusual."),
        option("label_column", str | None, "The column with the class, score or target, if its name is unusual."),
        option("labels", str | None, "Whether the labels are class names or class numbers: names or numbers."),
        option("ignore_columns", list[str] | None, "Columns to leave out of the model's input, separated by commas."),
        option("score", str | None, "Which tokens of a chat are scored: assistant (the default) or all."),
        option(
            "end_token",
            bool | None,
            "Append the end-of-sequence token to each row. By default only completions get it.",
        ),
        option("device", str | None, "The device, such as cpu, cuda:1 or mps. The default is a GPU if there is one."),
        option(
            "max_memory",
            str | None,
            "Offload the weights that exceed this size, such as 20GB or 0=20GB,cpu=60GB.",
            metavar="SIZE",
        ),
        option("quantise", str | None, "Quantise an adapter's base model as QLoRA did: nf4, fp4 or int8."),
        option(
            "adapter_base",
            Path | None,
            "The model that the adapter was trained on, if its config does not name BEFORE.",
            metavar="MODEL",
        ),
        option(
            "same_classes",
            bool | None,
            "Whether a classifier has the same classes as before, if it does not name them.",
        ),
        option(
            "fail_above",
            float | None,
            "Exit with status 3 if any metric is worse than the base model's by more than this, in its own unit.",
        ),
    ]


_MODE = (
    "checkpoints",
    "BEFORE AFTER",
    "The base model and the fine-tuned model, as folders, LoRA adapters, or names on the Hub (NAME[@REVISION]).",
)
DIAGNOSE = Mode(
    *_MODE,
    [
        *_data("Repeat the option for several files.", "It is used to measure the gain.", "32,768"),
        option(
            "all_checkpoints",
            bool,
            "Measure gain and forgetting at each checkpoint in the Trainer's folder AFTER.",
            False,
        ),
        option(
            "by_block",
            bool | None,
            "Attribute the rise in loss to the model's blocks. This is on by default, and is slow.",
        ),
        *declare_output_options("the sample of each file"),
    ],
    diagnose,
)
REPAIR = Mode(
    *_MODE,
    [
        *_data(
            "Labels are optional. A causal language model generates its own.",
            "This option is required. The repair trains on part of it, so keep another file for your own tests.",
            "16,384",
        ),
        option("keep", float, "The minimum share of the gain on the new task to retain.", 0.97),
        option("scope", str, SCOPE_HELP, "similar"),
        option("budget", float, "The compute to spend, as a multiple of the default, from 0.25 to 64.", 1.0),
        option("max_rank", int | None, "The maximum rank of the saved adapter. Candidates are scored at that rank."),
        *declare_output_options("sampled and held-out examples", "model/, adapter/, "),
    ],
    repair,
)
