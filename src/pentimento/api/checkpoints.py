"""`pentimento.diagnose_checkpoints` and `pentimento.repair_checkpoints`.

They import PyTorch and Transformers only once the quick checks have passed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from pentimento.checkpoints.data.files import data_files
from pentimento.core import InputError, Notice, PathLike, Progress, check_writable, require
from pentimento.core.results import stamp

if TYPE_CHECKING:
    from pentimento.checkpoints.pair import Job


def diagnose_checkpoints(
    before: PathLike,
    after: PathLike,
    old_data: PathLike | Sequence[PathLike],
    *,
    new_data: PathLike | None = None,
    by_block: bool | None = None,
    max_tokens: int | None = None,
    context: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    device: str | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """What fine-tuning cost a Hugging Face model on old data, and why. It needs the `transformers` extra.

    Args:
        before, after: Names on the hub, `save_pretrained` or `Trainer` folders, or LoRA adapters: of a causal language
            model, a sequence or image classifier, or a sentence embedder.
        old_data: One file or several: text, JSON Lines, CSV or Parquet.
        new_data: A file of what was fine-tuned on, to measure the gain.
        by_block: Also find in which blocks the damage is done. That is the default, except for embedders.
        max_tokens: How much of each file to sample: by default 32,768 for a language model, 65,536 for a classifier,
            and 262,144 for an embedder. An image counts as 32.
        context: The most tokens that the model sees at once; by default 512, or the model's limit if that is less.
        text_column, label_column: Where a table's usual names do not apply.
        device: As PyTorch names it; by default a GPU if there is one.
        out: A folder in which to keep unfinished work, so that the same call goes on after a kill. An embedder's
            fitted map is written there, as `map.safetensors`.
        progress: Called with `(done, total)`.

    Returns:
        `score` by `data` and `curve`; `split` by `data` and `part`, positive where the model got worse, with its
        `split_interval`; and their means over the files, `final_split` and `final_interval`.
    """
    old, new = data_files(old_data), _one_file(new_data)
    if not old:
        raise InputError("A diagnosis needs old data: a file of what the model did well on before it was fine-tuned.")
    reading = {"max_tokens": max_tokens, "context": context, "text_column": text_column, "label_column": label_column}
    with _job(before, after, old, new, out, device, progress, None, seed=seed, **reading) as (job, finished):
        from pentimento.checkpoints.diagnose import diagnose_pair

        return finished("checkpoint_diagnosis", *diagnose_pair(job, by_block))


def repair_checkpoints(
    before: PathLike,
    after: PathLike,
    new_data: PathLike,
    out: PathLike,
    *,
    old_data: PathLike | Sequence[PathLike] | None = None,
    keep: float = 0.97,
    max_tokens: int | None = None,
    context: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    device: str | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Write a checkpoint that forgets less than `after`, and keeps what it learned. It needs the `transformers` extra.

    Candidates are fitted on one part of the data, chosen on a second, and reported on a third. If none beats the
    fine-tuned model, that model is what is written, with a warning. The same call goes on after a kill.

    Args:
        before, after: As for `diagnose_checkpoints`, but not embedders.
        new_data: A file of what was fine-tuned on. Text that training has not seen is best.
        out: The checkpoint is written to `out/model`. A classifier's new heads go to `out/heads.safetensors`.
        old_data: One file or several. Without any, text is sampled from the old language model.
        keep: The least share of the gain on the new data to keep, from 0 to 1.
        max_tokens: How much of each file to sample: by default 16,384 for a language model, and otherwise 65,536.
        context, text_column, label_column, device, seed, progress: As for `diagnose_checkpoints`.

    Returns:
        `score` by `task` (old, new) and `model` (before, after, repaired); `share` by `task`, which is how much was
        won back and how much kept, with its `share_interval`; and each `candidate`'s losses, as `tried`.
    """
    old, new = data_files(old_data), _one_file(new_data)
    if not new or out is None:
        raise InputError("A repair needs new data, to know what to keep, and a folder to write the model in.")
    if not isinstance(keep, Real) or not 0 <= keep <= 1:
        raise InputError(f"keep is {keep!r}; it must be a share from 0 to 1, such as 0.97.")
    reading = {"max_tokens": max_tokens, "context": context, "text_column": text_column, "label_column": label_column}
    with _job(before, after, old, new, out, device, progress, float(keep), seed=seed, **reading) as (job, finished):
        from pentimento.checkpoints.repair import repair_pair

        return finished("checkpoint_repair", *repair_pair(job, float(keep)))


@contextmanager
def _job(
    before: PathLike,
    after: PathLike,
    old: dict[str, Path],
    new: dict[str, Path],
    out: PathLike | None,
    device: str | None,
    progress: Progress | None,
    keep: float | None,
    **reading: Any,
) -> Iterator[tuple["Job", Callable[..., xr.Dataset]]]:
    """The job, and a function that writes its outcome and stamps its result. Only a repair has a `keep`."""
    if folder := None if out is None else Path(out).expanduser():
        check_writable(folder)
    for module in ("torch", "transformers"):
        require(module, "transformers")
    from pentimento.checkpoints.pair import Job, Pair
    from pentimento.checkpoints.work import working
    from pentimento.checkpoints.writers import Outcome, check_destination, write_all

    pair = Pair.find(before, after, device)
    how = pair.kind.sampling([*pair.configs], repairing=keep is not None, **reading)
    files = [*pair.files(), *old.values(), *new.values()]
    settings: dict[str, object] = {"before": pair.before.name, "after": pair.after.name, "model": pair.kind.name}
    settings |= {"old_data": [*old], "new_data": next(iter(new), None), **asdict(how)}
    settings |= {"device": pair.device, "dtype": str(pair.dtype).removeprefix("torch.")}
    if folder and keep is not None:
        settings["keep"] = keep
        check_destination(folder, [*pair.before.folders, *pair.after.folders, *files])

    def finished(kind: str, outcome: Outcome, notices: list[Notice]) -> xr.Dataset:
        result = write_all(outcome, folder) if folder else outcome.result
        return stamp(result, kind, settings, [*pair.notices(), *notices])

    with working(folder, files, settings) as work:
        yield Job(pair, pair.read("before", old, how), pair.read("after", new, how), how, work, progress), finished


def _one_file(given: PathLike | None) -> dict[str, Path]:
    if len(files := data_files(given)) > 1:
        raise InputError("new_data must be one file.")
    return files
