"""`pentimento.diagnose_checkpoints` and `pentimento.repair_checkpoints`.

They import PyTorch and Transformers only once the quick checks have passed.
"""

from collections.abc import Sequence
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xarray as xr

from pentimento.checkpoints.data.files import data_files
from pentimento.core.errors import InputError, require
from pentimento.core.files import PathLike, check_writable
from pentimento.core.progress import Progress
from pentimento.core.results import stamp

if TYPE_CHECKING:
    from pentimento.checkpoints.data.options import Sampling
    from pentimento.checkpoints.pair import Pair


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
    columns = {"text_column": text_column, "label_column": label_column}
    pair, how = _opened(before, after, device, out, max_tokens=max_tokens, context=context, seed=seed, **columns)
    from pentimento.checkpoints.diagnose import diagnose_pair
    from pentimento.checkpoints.work import working
    from pentimento.checkpoints.writers import write_all

    settings, folder = _settings(pair, how, old, new), _folder(out)
    with working(folder, [*pair.files(), *old.values(), *new.values()], settings) as work:
        outcome, notices = diagnose_pair(pair, old, new, how, by_block, work, progress)
        result = write_all(outcome, folder) if folder else outcome.result
    return stamp(result, "checkpoint_diagnosis", settings, [*pair.notices(), *notices])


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
    columns = {"text_column": text_column, "label_column": label_column}
    pair, how = _opened(
        before, after, device, out, max_tokens=max_tokens, context=context, seed=seed, repairing=True, **columns
    )
    from pentimento.checkpoints.repair import repair_pair
    from pentimento.checkpoints.work import working
    from pentimento.checkpoints.writers import check_destination, write_all

    folder, data = Path(out).expanduser(), [*old.values(), *new.values()]
    check_destination(folder, [*pair.before.folders, *pair.after.folders, *pair.files(), *data])
    settings = _settings(pair, how, old, new) | {"keep": float(keep)}
    with working(folder, [*pair.files(), *data], settings) as work:
        outcome, notices = repair_pair(pair, old, new, how, float(keep), work, progress)
        result = write_all(outcome, folder)
    return stamp(result, "checkpoint_repair", settings, [*pair.notices(), *notices])


def _opened(
    before: PathLike, after: PathLike, device: str | None, out: PathLike | None, **options: Any
) -> tuple["Pair", "Sampling"]:
    if folder := _folder(out):
        check_writable(folder)
    for module in ("torch", "transformers"):
        require(module, "transformers")
    from pentimento.checkpoints.pair import Pair

    pair = Pair.find(before, after, device)
    return pair, pair.kind.sampling([*pair.configs], **options)


def _one_file(given: PathLike | None) -> dict[str, Path]:
    if len(files := data_files(given)) > 1:
        raise InputError("new_data must be one file.")
    return files


def _folder(out: PathLike | None) -> Path | None:
    return None if out is None else Path(out).expanduser()


def _settings(pair: "Pair", how: "Sampling", old: dict[str, Path], new: dict[str, Path]) -> dict[str, object]:
    models = {"before": pair.before.name, "after": pair.after.name, "model": pair.kind.name}
    data = {"old_data": [*old], "new_data": next(iter(new), None)}
    return models | data | asdict(how) | {"device": pair.device, "dtype": str(pair.dtype).removeprefix("torch.")}
