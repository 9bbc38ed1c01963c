"""`pentimento.diagnose_checkpoints` and `pentimento.repair_checkpoints`.

They import PyTorch and Transformers only once the quick checks have passed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from pentimento.checkpoints.data.files import Data, Source, named_data
from pentimento.core import InputError, Notice, PathLike, Progress, check_writable, require, said_once
from pentimento.core.destination import check_out
from pentimento.core.errors import short_of_memory
from pentimento.core.results import stamp

if TYPE_CHECKING:
    from pentimento.checkpoints.pair import Job

_TO_SAVE_MEMORY = (
    "Lower --context, which sets the size of a batch, or --max-tokens; a diagnosis also needs less with --no-by-block. "
    "The model itself must fit on its --device, at 4 bytes a weight on a CPU."
)


def diagnose_checkpoints(
    before: PathLike,
    after: PathLike,
    old_data: Data | Sequence[Data],
    *,
    new_data: Data | None = None,
    by_block: bool | None = None,
    max_tokens: int | None = None,
    context: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    score: str | None = None,
    end_token: bool | None = None,
    device: str | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """What fine-tuning cost a Hugging Face model on old data, and why. It needs the `transformers` extra.

    Args:
        before, after: Names on the hub, as `name` or `name@revision`; `save_pretrained` or `Trainer` folders; or LoRA
            adapters: of a causal language model, a sequence or image classifier, or a sentence embedder.
        old_data: A file of text, JSON Lines, CSV or Parquet; a `datasets.Dataset`; a list of rows; or a list of these.
        new_data: One such, of what was fine-tuned on, to measure the gain.
        by_block: Also find in which blocks the damage is done. That is the default, except for embedders.
        max_tokens: How much of each file to sample: by default 32,768 for a language model, 65,536 for a classifier,
            and 262,144 for an embedder. An image counts as 32.
        context: The most tokens that the model sees at once; by default 512, 4,096 for a conversation, and an
            embedder's own limit; or the model's limit if that is less.
        text_column, label_column: Where a table's usual names do not apply.
        score: Which tokens of a conversation or a completion count: those of the "assistant", by default, or "all".
        end_token: Whether the tokenizer's end token follows each row. By default it follows a completion, and not
            plain text, unless a repair finds that the fine-tuned model expects it there.
        device: As PyTorch names it; by default a GPU if there is one.
        out: A folder in which to keep unfinished work, so that the same call goes on after a kill. An embedder's
            fitted map is written there, as `map.safetensors`.
        progress: Called with `(done, total)`.

    Returns:
        `score` by `data` and `curve`; `split` by `data` and `part`, positive where the model got worse, with its
        `split_interval`; and their means over the files, `final_split` and `final_interval`.
    """
    old, new = named_data(old_data, "old data"), _only_one(new_data)
    if not old:
        raise InputError("A diagnosis needs old data: a file of what the model did well on before it was fine-tuned.")
    reading = {"max_tokens": max_tokens, "context": context, "text_column": text_column, "label_column": label_column}
    reading |= {"score": score, "end_token": end_token}
    with _job(before, after, old, new, out, device, progress, None, seed=seed, **reading) as (job, finished):
        from pentimento.checkpoints.diagnose import diagnose_pair

        return finished(*diagnose_pair(job, by_block))


def repair_checkpoints(
    before: PathLike,
    after: PathLike,
    new_data: Data,
    out: PathLike,
    *,
    old_data: Data | Sequence[Data] | None = None,
    keep: float = 0.97,
    max_tokens: int | None = None,
    context: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    score: str | None = None,
    end_token: bool | None = None,
    device: str | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Write a checkpoint that forgets less than `after`, and keeps what it learned. It needs the `transformers` extra.

    Candidates are fitted on one part of the data, chosen on a second, and reported on a third. If none beats the
    fine-tuned model, that model is what is written, with a warning. The same call goes on after a kill.

    Args:
        before, after: As for `diagnose_checkpoints`, but not embedders.
        new_data: What was fine-tuned on. Text that training has not seen is best.
        out: The checkpoint is written to `out/model`. A classifier's new heads go to `out/heads.safetensors`.
        old_data: As for `diagnose_checkpoints`. Without any, text is sampled from the old language model.
        keep: The least share of the gain on the new data to keep, from 0 to 1.
        max_tokens: How much of each file to sample: by default 16,384 for a language model, and otherwise 65,536.
        context, text_column, label_column, score, end_token, device, seed, progress: As for `diagnose_checkpoints`.

    Returns:
        `score` by `task` (old, new) and `model` (before, after, repaired); `share` by `task`, which is how much was
        won back and how much kept, with its `share_interval`; and each `candidate`'s losses, as `tried`.
    """
    old, new = named_data(old_data, "old data"), _only_one(new_data)
    if not new or out is None:
        raise InputError("A repair needs new data, to know what to keep, and a folder to write the model in.")
    if not isinstance(keep, Real) or not 0 <= keep <= 1:
        raise InputError(f"keep is {keep!r}; it must be a share from 0 to 1, such as 0.97.")
    reading = {"max_tokens": max_tokens, "context": context, "text_column": text_column, "label_column": label_column}
    reading |= {"score": score, "end_token": end_token}
    with _job(before, after, old, new, out, device, progress, float(keep), seed=seed, **reading) as (job, finished):
        from pentimento.checkpoints.repair import repair_pair

        return finished(*repair_pair(job, float(keep)))


@contextmanager
def _job(
    before: PathLike,
    after: PathLike,
    old: dict[str, Source],
    new: dict[str, Source],
    out: PathLike | None,
    device: str | None,
    progress: Progress | None,
    keep: float | None,
    **reading: Any,
) -> Iterator[tuple["Job", Callable[..., xr.Dataset]]]:
    """The job, and a function that writes its outcome and stamps its result. Only a repair has a `keep`."""
    kind = "checkpoint_diagnosis" if keep is None else "checkpoint_repair"
    data_files = [each for each in (*old.values(), *new.values()) if isinstance(each, Path)]
    if folder := None if out is None else Path(out).expanduser():
        check_writable(folder)
        check_out(folder, kind, data_files)
    for module in ("torch", "transformers", "peft", "trl", "sentence_transformers", "ijson"):
        require(module, "transformers")
    with short_of_memory(_TO_SAVE_MEMORY):
        from pentimento.checkpoints.pair import Job, Pair
        from pentimento.checkpoints.upgrade import read_as_in_version_1
        from pentimento.checkpoints.work import working
        from pentimento.checkpoints.writers import Outcome, check_destination, write_all

        pair = Pair.find(before, after, device)
        how = pair.kind.sampling([*pair.configs], repairing=keep is not None, **reading)
        files = [*pair.files(), *data_files]
        settings: dict[str, object] = {"before": pair.before.name, "after": pair.after.name, "model": pair.kind.name}
        settings |= {"old_data": [*old], "new_data": next(iter(new), None), **how.settings}
        settings |= {"device": pair.device, "dtype": str(pair.dtype).removeprefix("torch.")}
        if folder and keep is not None:
            settings["keep"] = keep
            check_destination(folder, [*pair.before.folders, *pair.after.folders, *files])
        old_corpora, new_corpora = pair.read("before", old, how), pair.read("after", new, how)
        corpora = old_corpora + new_corpora

        def finished(outcome: Outcome, notices: list[Notice]) -> xr.Dataset:
            result = write_all(outcome, folder) if folder else outcome.result
            on_data = said_once(each for corpus in corpora for each in corpus.notices)
            return stamp(result, kind, settings, [*pair.notices(), *on_data, *notices])

        sample = [how.longest, *(each.checksum for each in corpora)]
        alike = read_as_in_version_1(pair, corpora, data_files)
        with working(folder, files, settings, sample, like_version_1=alike) as work:
            yield Job(pair, old_corpora, new_corpora, how, work, progress), finished


def _only_one(given: Data | None) -> dict[str, Source]:
    if len(data := named_data(given, "new data")) > 1:
        raise InputError("new_data must be one file, or one set of rows.")
    return data
