"""`pentimento diagnose` and `pentimento repair` on Hugging Face checkpoints."""

from inspect import Parameter
from pathlib import Path
from typing import Any

from pentimento.cli.common import progress_bar, show
from pentimento.cli.modes import Mode, closing_options, option
from pentimento.core import InputError


def diagnose(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Say what fine-tuning cost a model on old data, and why."""
    if not options["old_data"]:
        raise InputError("Checkpoints need --old-data: a file of what the model did well on before it was fine-tuned.")
    before, after = _two(inputs)
    from pentimento.api.checkpoints import diagnose_checkpoints

    with progress_bar("Diagnosing") as progress:
        result = diagnose_checkpoints(before, after, out=out, progress=progress, **options)
    show(result, out, as_json)


def repair(inputs: list[Path], out: Path | None, as_json: bool, **options: Any) -> None:
    """Write a checkpoint that does better on old data than the fine-tuned one, and keeps its gain.

    For a language model that means loss on text, and not a chat model's answers.
    """
    before, after = _two(inputs)
    if options["new_data"] is None or out is None:
        raise InputError("Two checkpoints need --new-data, to know what to keep, and --out, for the repaired model.")
    from pentimento.api.checkpoints import repair_checkpoints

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
        option("max_tokens", int | None, f"Tokens to sample from each file; {tokens} for a language model."),
        option("context", int | None, "Tokens that the model sees at once: 512 of text, and 4,096 of a chat."),
        option("text_column", str | None, "The column with the text, if its name is unusual."),
        option("label_column", str | None, "The column with a classifier's class, if its name is unusual."),
        option("score", str | None, "assistant, as is the default, or all: whose tokens count in a chat."),
        option("end_token", bool | None, "Score the end token after each row; by default only after a completion."),
        option("device", str | None, "cpu, cuda, cuda:1 or mps; by default a GPU if there is one."),
    ]


_MODE = (
    "checkpoints",
    "BEFORE AFTER",
    "A model before and after fine-tuning: folders, LoRA adapters, or names on the hub, as NAME[@REVISION].",
)
DIAGNOSE = Mode(
    *_MODE,
    [
        *_data("Needed; repeat it for several.", "It gives the gain.", "32,768"),
        option("by_block", bool | None, "Find in which blocks the damage is done, as is the default."),
        *closing_options("the sample of each file"),
    ],
    diagnose,
)
REPAIR = Mode(
    *_MODE,
    [
        *_data("Repeat it for several. A language model can do without.", "Needed.", "16,384"),
        option("keep", float, "The least share of the new task's gain to keep.", 0.97),
        *closing_options("sampled and held-out examples", "model/, "),
    ],
    repair,
)
