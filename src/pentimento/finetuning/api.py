"""`pentimento.diagnose_checkpoints` and `pentimento.repair_checkpoints`.

They import PyTorch and Transformers only once the quick checks have passed.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xarray as xr

from pentimento.common import InputError, Notice, PathLike, Progress, check_writable, require, said_once, titled
from pentimento.common.checks import whole_number
from pentimento.common.errors import short_of_memory
from pentimento.common.results import stamp
from pentimento.finetuning.data.files import Data, Source, name_sources

if TYPE_CHECKING:
    from pentimento.finetuning.chat.interview import Asking
    from pentimento.finetuning.pair import CheckpointPair, Job

_CHAT_TOKENS = 65_536
_SCORERS = ("jiwer", "sacrebleu", "seqeval", "soundfile")
_TO_SAVE_MEMORY = (
    "Lower --context, which sets the size of a batch, or --max-tokens; a diagnosis also needs less with --no-by-block. "
    "A CPU holds the model at 4 bytes a weight: --max-memory offloads what does not fit."
)


def diagnose_checkpoints(
    before: PathLike,
    after: PathLike,
    old_data: Data | Sequence[Data] | None = None,
    *,
    new_data: Data | None = None,
    questions: Data | Sequence[Data] | None = None,
    scorer: Callable[[str, Mapping[str, Any]], float] | None = None,
    tasks: PathLike | Sequence[PathLike] | None = None,
    task_limit: int | None = None,
    answer_tokens: int | None = None,
    always_ask: bool = False,
    all_checkpoints: bool = False,
    by_block: bool | None = None,
    max_tokens: int | None = None,
    context: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    labels: str | None = None,
    ignore_columns: Sequence[str] | None = None,
    score: str | None = None,
    end_token: bool | None = None,
    device: str | None = None,
    max_memory: str | int | Mapping[int | str, str | int] | None = None,
    quantise: str | None = None,
    adapter_base: PathLike | None = None,
    same_classes: bool | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """What fine-tuning cost a Hugging Face model, and why. It needs the `transformers` extra.

    Args:
        before, after: Names on the hub, as `name` or `name@revision`; `save_pretrained` or `Trainer` folders; or LoRA
            adapters: of a causal or masked language model; an encoder-decoder of text or speech; a classifier of texts,
            words or images; a reranker or other head with scores; or a sentence embedder.
        old_data: A file of text, JSON Lines, CSV or Parquet; a `datasets.Dataset`; a list of rows; or a list of these.
            Rows without labels get the old model's answers. A chat model needs no data: it writes requests itself, and
            the two models' answers to them are compared.
        new_data: One such, of what was fine-tuned on, to measure the gain and to write requests that are like it.
        questions: Files or rows with a `question` or `messages`, an `answer`, and perhaps `choices`.
        scorer: Takes a generated answer and its row, and gives True, False or a score from 0 to 1. By default an
            answer is right if it holds the words of the row's `answer`.
        tasks: Tasks of lm-evaluation-harness, as names or YAML files. They need the `harness` extra.
        task_limit: The most examples of each task.
        answer_tokens: The most tokens of an answer; by default 64, or 256 where answers are worked as in GSM8K.
        always_ask: Compare a chat model's responses even where old data is given. `--fail-above` does so.
        all_checkpoints: `after` is a `Trainer`'s folder: give gain and forgetting at each checkpoint, and the best.
        by_block: Also find in which blocks the damage is done. That is the default, where it can be done.
        max_tokens: How much of each file to sample: by default 32,768 for a language model, 65,536 for a classifier,
            and 262,144 for an embedder. A classifier's image counts as 32, and a clip of sound as 512.
        context: The most tokens that the model sees at once; by default 512, 4,096 for a conversation, and an
            embedder's own limit; or the model's limit if that is less.
        text_column, label_column: Where a table's usual names do not apply.
        labels: "names" or "numbers": what a classifier's labels are, where its classes' names are numbers too.
        ignore_columns: Columns that the model is not to be given. Without this, one such as `context` is refused.
        score: Which tokens of a conversation or a completion count: those of the "assistant", by default, or "all".
        end_token: Whether the tokenizer's end token follows each row. By default it follows a completion, and not
            plain text, unless a repair finds that the fine-tuned model expects it there.
        device: As PyTorch names it; by default a GPU if there is one.
        max_memory: What the weights may take on it, such as "20GB"; or on several, as in Accelerate: `{0: "20GB",
            "cpu": "60GB"}`. The blocks that do not fit are offloaded to disk.
        quantise: "nf4", "fp4" or "int8": have bitsandbytes quantise an adapter's base, as QLoRA did. A base that was
            saved quantised needs no option. Both need the `qlora` extra.
        adapter_base: The model that `after`, an adapter, was trained on. It is needed where the base that the adapter
            names is not `before`, or cannot be found.
        same_classes: Whether a classifier's fine-tuned head has the old classes. It is needed where one of the two
            checkpoints does not name them, as an adapter does not.
        out: A folder in which to keep unfinished work, so that the same call goes on after a kill. An embedder's
            fitted map is written there, as `map.safetensors`.
        progress: Called with `(done, total)`.

    Returns:
        `score` by `data` and `curve`; `split` by `data` and `part`, positive where the model got worse, with its
        `split_interval`; and their means over the files, `final_split` and `final_interval`. Where answers were
        asked for: `answers` by `effect` and `model`; `questions` and `still_known` by `file`; and all that was `said`.
    """
    old, new = name_sources(old_data, "old data"), _only_one(new_data)
    if all_checkpoints and not new:
        raise InputError("--all-checkpoints (all_checkpoints=) needs new data, to weigh the gain against forgetting.")
    asked = _Asked.checked(questions, scorer, tasks, task_limit, answer_tokens)
    reading: dict[str, Any] = {
        "max_tokens": max_tokens,
        "context": context,
        "text_column": text_column,
        "label_column": label_column,
    }
    reading |= {"score": score, "end_token": end_token, "labels": labels, "ignore_columns": ignore_columns}
    loading: dict[str, Any] = {"device": device, "max_memory": max_memory, "quantise": quantise}
    loading |= {"adapter_base": adapter_base, "same_classes": same_classes}
    inputs = _Inputs(before, after, old, new, asked, all_checkpoints)
    with _job(inputs, out, loading, progress, None, seed=seed, **reading) as (job, asking, steps, finished):
        from pentimento.finetuning.diagnose import diagnose_pair

        return finished(*diagnose_pair(job, by_block, asking, steps, always_ask=always_ask))


def repair_checkpoints(
    before: PathLike,
    after: PathLike,
    new_data: Data,
    out: PathLike,
    *,
    old_data: Data | Sequence[Data] | None = None,
    keep: float = 0.97,
    max_rank: int | None = None,
    questions: Data | Sequence[Data] | None = None,
    scorer: Callable[[str, Mapping[str, Any]], float] | None = None,
    tasks: PathLike | Sequence[PathLike] | None = None,
    task_limit: int | None = None,
    answer_tokens: int | None = None,
    max_tokens: int | None = None,
    context: int | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    labels: str | None = None,
    ignore_columns: Sequence[str] | None = None,
    score: str | None = None,
    end_token: bool | None = None,
    device: str | None = None,
    max_memory: str | int | Mapping[int | str, str | int] | None = None,
    quantise: str | None = None,
    adapter_base: PathLike | None = None,
    same_classes: bool | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Write a checkpoint that forgets less than `after`, and keeps what it learned. It needs the `transformers` extra.

    A chat model that was tuned on chats is repaired by its answers, and any other model by its loss. Candidates are
    fitted on one part of the data, chosen on a second, and reported on a third. If none beats the fine-tuned model,
    no model is written, and the result's attribute `repaired` is 0. The same call goes on after a kill.

    Args:
        before, after: As for `diagnose_checkpoints`.
        new_data: What was fine-tuned on. Rows that training has not seen are best.
        out: The checkpoint is written to `out/model`, and if `after` is an adapter, an adapter to `out/adapter`.
            On a quantised or offloaded base only the adapter is. A classifier's new heads go to
            `out/heads.safetensors`.
        old_data: As for `diagnose_checkpoints`. It needs no labels. A causal language model writes its own.
        keep: The least share of the gain on the new data to keep, from 0 to 1: in loss, and in accuracy or exact match.
            It is met on the validation rows.
        max_rank: The highest rank of the saved adapter. Every candidate is scored at that rank.
        questions, scorer, tasks, task_limit, answer_tokens: As for `diagnose_checkpoints`. Nothing is fitted to
            questions and tasks. A repair that does clearly worse on the questions than `after` is not written.
        max_tokens: How much of each file to sample: by default 16,384 of plain text, and 65,536 of chats or for
            an embedder. Other models take what their diagnosis does.
        context, text_column, label_column, labels, ignore_columns, score, end_token: As for `diagnose_checkpoints`.
        device, max_memory, quantise, adapter_base, same_classes, seed, progress: The same.

    Returns:
        `score` by `task` (old, new) and `model` (before, after, repaired); `share` by `task`, which is how much was
        won back and how much kept, with its `share_interval`; and each `candidate`'s losses, as `tried`.
        Answers are there as in a diagnosis. If the attribute `by_answers` is 1, `share` is of answers and exact match.
    """
    old, new = name_sources(old_data, "old data"), _only_one(new_data)
    if not new or out is None:
        raise InputError("A repair needs new data, to know what to keep, and a folder to write the model in.")
    if not isinstance(keep, Real) or not 0 <= keep <= 1:
        raise InputError(f"keep is {keep!r}; it must be a share from 0 to 1, such as 0.97.")
    reading: dict[str, Any] = {
        "max_tokens": max_tokens,
        "context": context,
        "text_column": text_column,
        "label_column": label_column,
    }
    reading |= {"score": score, "end_token": end_token, "labels": labels, "ignore_columns": ignore_columns}
    loading: dict[str, Any] = {"device": device, "max_memory": max_memory, "quantise": quantise}
    loading |= {"adapter_base": adapter_base, "same_classes": same_classes}
    inputs = _Inputs(before, after, old, new, _Asked.checked(questions, scorer, tasks, task_limit, answer_tokens))
    aim = _Aim(float(keep), None if max_rank is None else whole_number("max_rank", max_rank, 1))
    with _job(inputs, out, loading, progress, aim, seed=seed, **reading) as (job, asking, _, finished):
        from pentimento.finetuning.repair import repair_pair

        return finished(*repair_pair(job, aim.keep, aim.max_rank, asking))


class _Asked(NamedTuple):
    """What the user wants put to a language model, before any of it is read."""

    questions: dict[str, Source]
    scorer: Any
    tasks: list[str]
    task_limit: int | None
    answer_tokens: int | None

    @classmethod
    def checked(cls, questions: Any, scorer: Any, tasks: Any, task_limit: Any, answer_tokens: Any) -> "_Asked":
        several = [] if tasks is None else [tasks] if isinstance(tasks, str | os.PathLike) else tasks
        files = name_sources(questions, "questions")
        if scorer is not None and not (callable(scorer) and files):
            raise InputError("scorer must be a function of an answer and its row, and needs questions to score.")
        if task_limit is not None and not several:
            raise InputError("--task-limit (task_limit=) needs --tasks (tasks=).")
        given = {"task_limit": task_limit, "answer_tokens": answer_tokens}
        limit, length = (None if each is None else whole_number(name, each, 1) for name, each in given.items())
        return cls(files, scorer, [*dict.fromkeys(map(str, several))], limit, length)

    @property
    def settings(self) -> dict[str, object]:
        """Those that were given."""
        return {
            name: each
            for name, each in (self._asdict() | {"questions": [*self.questions], "scorer": None}).items()
            if each
        }

    def read(self, ignored: Sequence[str]) -> "Asking":
        from pentimento.finetuning.chat.harness import Tasks
        from pentimento.finetuning.chat.interview import Asking
        from pentimento.finetuning.data.questions import read_questions

        files = []
        for name, source in self.questions.items():
            with titled(source if isinstance(source, Path) else name):
                files.append(read_questions(source, name, ignored, has_scorer=self.scorer is not None))
        tasks = Tasks.found(self.tasks, self.task_limit) if self.tasks else None
        return Asking(files, self.scorer, tasks, self.answer_tokens)


class _Aim(NamedTuple):
    """What a repair must meet."""

    keep: float
    max_rank: int | None


class _Inputs(NamedTuple):
    before: PathLike
    after: PathLike
    old: dict[str, Source]
    new: dict[str, Source]
    asked: _Asked
    all_checkpoints: bool = False


@contextmanager
def _job(
    inputs: _Inputs,
    out: PathLike | None,
    loading: dict[str, Any],
    progress: Progress | None,
    aim: _Aim | None,
    **reading: Any,
) -> Iterator[tuple["Job", "Asking", dict[int, "CheckpointPair | None"], Callable[..., xr.Dataset]]]:
    """The job, its questions, a run's checkpoints, and a function that writes its outcome and stamps its result.

    Only a repair has an `aim`. `loading` has the options of `Pair.find`.
    """
    before, after, old, new, asked, all_checkpoints = inputs
    kind = "checkpoint_diagnosis" if aim is None else "checkpoint_repair"
    data_files = [each for each in (*old.values(), *new.values()) if isinstance(each, Path)]
    question_files = [each for each in asked.questions.values() if isinstance(each, Path)]
    if folder := None if out is None else Path(out).expanduser():
        check_writable(folder)
    require_libraries()
    with short_of_memory(_TO_SAVE_MEMORY):
        from pentimento.finetuning.cache import open_cache
        from pentimento.finetuning.pair import CheckpointPair, Job, pairs_over_run
        from pentimento.finetuning.save import Outcome, check_destination, write_all

        if all_checkpoints:
            pair, steps = pairs_over_run(before, after, **loading)
        else:
            pair, steps = CheckpointPair.find(before, after, **loading), {}
        pair = pair if aim is None else pair.to_repair()
        if aim and aim.max_rank:
            pair.check_max_rank()
        data_config = pair.new_kind.make_data_config([*pair.configs], repairing=aim is not None, **reading)
        asking = asked.read(data_config.ignore_columns)
        files = [*pair.files(), *data_files, *(file for each in steps.values() if each for file in each.after.files())]
        settings: dict[str, object] = {"before": pair.before.name, "after": pair.after.name, "model": pair.kind.name}
        settings |= {"old_data": [*old], "new_data": next(iter(new), None), **data_config.settings, **pair.settings}
        settings |= {"adapter_base": str(loading["adapter_base"])} if loading["adapter_base"] else {}
        settings |= {name: value for name, value in aim._asdict().items() if value is not None} if aim else {}
        if folder:
            check_destination(folder, kind, pair, [*pair.before.folders, *pair.after.folders, *files, *question_files])
        old_corpora, new_corpora = pair.read("before", old, data_config), pair.read("after", new, data_config)
        if aim and reading["max_tokens"] is None and new_corpora[0].chats:  # Most of a chat is its prompt.
            new_corpora = pair.read("after", new, replace(data_config, max_tokens=_CHAT_TOKENS))
        settings |= asked.settings
        corpora = old_corpora + new_corpora

        def finished(outcome: Outcome, notices: list[Notice]) -> xr.Dataset:
            result = write_all(outcome, folder, kind) if folder else outcome.result
            on_data = said_once(chain(*(each.notices for each in corpora)))
            return stamp(result, kind, settings, [*pair.notices(), *on_data, *notices, *outcome.notices])

        sample = [data_config.longest, *(each.checksum for each in corpora)]
        with open_cache(folder, files, settings, sample) as cache:
            yield Job(pair, old_corpora, new_corpora, data_config, cache, progress), asking, steps, finished


def require_libraries() -> None:
    for module in ("torch", "transformers", "peft", "trl", "sentence_transformers", "ijson", *_SCORERS):
        require(module, "transformers")


def _only_one(given: Data | None) -> dict[str, Source]:
    if len(data := name_sources(given, "new data")) > 1:
        raise InputError("new_data must be one file, or one set of rows.")
    return data
