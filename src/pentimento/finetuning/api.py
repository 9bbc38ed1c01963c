"""The public calls on checkpoints. They check their arguments, read the inputs, run a job, and save its outcome.

PyTorch and Transformers are slow to import, so they are imported only once the quick checks have passed.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xarray as xr

from pentimento.common import (
    InputError,
    Notice,
    PathLike,
    Progress,
    check_writable,
    merge_notices,
    prefix_errors,
    require,
)
from pentimento.common.checks import check_integer
from pentimento.common.errors import explain_out_of_memory
from pentimento.common.results import add_metadata
from pentimento.finetuning.config import DiagnosisConfig, RepairConfig, check_scope, resolve_config
from pentimento.finetuning.data.sources import Data, Source, name_sources

if TYPE_CHECKING:
    from pentimento.finetuning.chat.judge import EvalOptions
    from pentimento.finetuning.pair import CheckpointPair, Job
    from pentimento.finetuning.save.writers import Outcome

# By default, a repair reads this many tokens of new chats. Most of a chat is its prompt, which is not scored.
_REPAIR_CHAT_TOKENS = 65_536
_MIN_BUDGET = 0.25
_MAX_BUDGET = 64
_OUT_OF_MEMORY_ADVICE = (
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
    skills: bool = True,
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
    config: DiagnosisConfig | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Find what fine-tuning cost a Hugging Face model, and why. It needs the `transformers` extra.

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
        answer_tokens: The most tokens of an answer, after any reasoning; by default 512. One that is cut off is not
            scored. For a prompt with no right answer, 64 tokens are compared by default.
        skills: Whether to ask a chat model the built-in suite of skills, whenever its responses are compared.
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
        config: A `DiagnosisConfig`. It is saved among the result's settings.
        out: A folder in which to keep unfinished work, so that the same call goes on after a kill. An embedder's
            fitted map is written there, as `map.safetensors`.
        progress: Called with `(done, total)`.

    Returns:
        `score` by `data` and `curve`; `split` by `data` and `part`, positive where the model got worse, and its mean
        over the files, `final_split`. The ends of each one's interval are `split_low`, `split_high` and so on. Where
        answers were asked for: `answers` by `effect` and `model`; `questions` and `still_known` by `file`; and all
        that was `said`. For a chat model: `skills` and `skill_verdict`, by `setting`, `skill` and `model`.
    """
    old = name_sources(old_data, "old data")
    new = _name_new_data(new_data)
    if all_checkpoints and not new:
        raise InputError("--all-checkpoints (all_checkpoints=) needs new data, to weigh the gain against forgetting.")
    evaluation = _EvalArguments.check(questions, scorer, tasks, task_limit, answer_tokens, skills)
    config = resolve_config(config, DiagnosisConfig)
    loading = {
        "device": device,
        "max_memory": max_memory,
        "quantise": quantise,
        "adapter_base": adapter_base,
        "same_classes": same_classes,
    }
    reading = {
        "max_tokens": max_tokens,
        "context": context,
        "text_column": text_column,
        "label_column": label_column,
        "labels": labels,
        "ignore_columns": ignore_columns,
        "score": score,
        "end_token": end_token,
        "seed": seed,
    }
    call = _Call("checkpoint_diagnosis", old, new, evaluation, reading, _check_out(out), progress)
    call.settings["config"] = asdict(config)

    require_libraries()
    with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
        from pentimento.finetuning.diagnose import diagnose

        pair, checkpoints = call.find_checkpoints(before, after, loading, whole_run=all_checkpoints)

        def run(job: "Job", options: "EvalOptions") -> tuple["Outcome", list[Notice]]:
            return diagnose(job, options, config, checkpoints, by_block=by_block, always_ask=always_ask)

        return call.execute(pair, run)


def repair_checkpoints(
    before: PathLike,
    after: PathLike,
    new_data: Data,
    out: PathLike,
    *,
    old_data: Data | Sequence[Data] | None = None,
    keep: float = 0.97,
    scope: str = "similar",
    budget: float = 1.0,
    max_rank: int | None = None,
    questions: Data | Sequence[Data] | None = None,
    scorer: Callable[[str, Mapping[str, Any]], float] | None = None,
    tasks: PathLike | Sequence[PathLike] | None = None,
    task_limit: int | None = None,
    answer_tokens: int | None = None,
    skills: bool = True,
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
    config: RepairConfig | None = None,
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
        scope: What belongs to a chat model's new task, and so stays as fine-tuning made it: prompts that are "similar"
            to the training prompts; or with "system-prompt", also everything under the data's system prompt and tools.
        budget: The compute to spend, from 0.25 to 64, as a multiple of the usual. It scales the steps of training,
            and the number of prompts that a chat model replays.
        max_rank: The highest rank of the saved adapter. Every candidate is scored at that rank.
        questions, scorer, tasks, task_limit, answer_tokens, skills: As for `diagnose_checkpoints`. Nothing is fitted
            to any of them. A repair that does clearly worse on the questions than `after` is not written.
        max_tokens: How much of each file to sample: by default 16,384 of plain text, and 65,536 of chats or for
            an embedder. Other models take what their diagnosis does.
        context, text_column, label_column, labels, ignore_columns, score, end_token: As for `diagnose_checkpoints`.
        device, max_memory, quantise, adapter_base, same_classes, seed, progress: The same.
        config: A `RepairConfig`. It is saved among the result's settings.

    Returns:
        `score` by `task` (old, new) and `model` (before, after, repaired); `share` by `task`, which is how much was
        won back and how much kept, from `share_low` to `share_high`; and each `candidate`'s losses, as `tried`.
        Answers are there as in a diagnosis. If the attribute `by_answers` is 1, `share` is of answers and exact match,
        and `tried_changed` is each candidate's share of changed validation answers, or NaN if it generated none.
    """
    old = name_sources(old_data, "old data")
    new = _name_new_data(new_data)
    if not new or out is None:
        raise InputError("A repair needs new data, to know what to keep, and a folder to write the model in.")
    if not isinstance(keep, Real) or not 0 <= keep <= 1:
        raise InputError(f"keep is {keep!r}; it must be a share from 0 to 1, such as 0.97.")
    if isinstance(budget, bool) or not isinstance(budget, Real) or not _MIN_BUDGET <= float(budget) <= _MAX_BUDGET:
        raise InputError(f"budget is {budget!r}; it must be a number from {_MIN_BUDGET} to {_MAX_BUDGET}, such as 2.")
    scope = check_scope(scope)
    max_rank = _optional_count("max_rank", max_rank)
    evaluation = _EvalArguments.check(questions, scorer, tasks, task_limit, answer_tokens, skills)
    config = resolve_config(config, RepairConfig)
    loading = {
        "device": device,
        "max_memory": max_memory,
        "quantise": quantise,
        "adapter_base": adapter_base,
        "same_classes": same_classes,
    }
    reading = {
        "max_tokens": max_tokens,
        "context": context,
        "text_column": text_column,
        "label_column": label_column,
        "labels": labels,
        "ignore_columns": ignore_columns,
        "score": score,
        "end_token": end_token,
        "seed": seed,
    }
    call = _Call("checkpoint_repair", old, new, evaluation, reading, _check_out(out), progress)
    call.settings |= {"keep": float(keep), "scope": scope, "budget": float(budget)}
    call.chat_tokens = round(max(budget, 1) * _REPAIR_CHAT_TOKENS)
    call.settings["config"] = asdict(config)

    require_libraries()
    with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
        from pentimento.finetuning.repair import RepairGoal, repair

        pair, _ = call.find_checkpoints(before, after, loading)
        pair = pair.with_repair_kind()
        if max_rank:
            pair.check_max_rank()
            call.settings["max_rank"] = max_rank
        goal = RepairGoal(float(keep), scope, float(budget), max_rank)
        return call.execute(pair, lambda job, options: repair(job, goal, options, config))


def require_libraries() -> None:
    """Refuse to go on without the libraries that every model needs. Those of one kind of model are required by it."""
    graders = ("latex2sympy2_extended", "text_to_num", "py3langid", "pydantic_monty")
    for module in ("torch", "transformers", "peft", "trl", "ijson", *graders):
        require(module, "transformers")


class _EvalArguments(NamedTuple):
    """The user's arguments on what to ask a language model, before any file is read."""

    questions: dict[str, Source]
    scorer: Any
    tasks: list[str]
    task_limit: int | None
    answer_tokens: int | None
    skills: bool

    @classmethod
    def check(
        cls, questions: Any, scorer: Any, tasks: Any, task_limit: Any, answer_tokens: Any, skills: bool
    ) -> "_EvalArguments":
        if tasks is None:
            tasks = []
        elif isinstance(tasks, str | os.PathLike):
            tasks = [tasks]
        question_sources = name_sources(questions, "questions")
        if scorer is not None and not (callable(scorer) and question_sources):
            raise InputError("scorer must be a function of an answer and its row, and needs questions to score.")
        if task_limit is not None and not tasks:
            raise InputError("--task-limit (task_limit=) needs --tasks (tasks=).")
        return cls(
            questions=question_sources,
            scorer=scorer,
            tasks=list(dict.fromkeys(map(str, tasks))),
            task_limit=_optional_count("task_limit", task_limit),
            answer_tokens=_optional_count("answer_tokens", answer_tokens),
            skills=bool(skills),
        )

    @property
    def settings(self) -> dict[str, object]:
        """The arguments that were given, as a result stores them."""
        settings = {
            "questions": list(self.questions),
            "tasks": self.tasks,
            "task_limit": self.task_limit,
            "answer_tokens": self.answer_tokens,
        }
        return {name: value for name, value in settings.items() if value}

    def read(self, ignored_columns: Sequence[str]) -> "EvalOptions":
        """Read the questions, and load the tasks."""
        from pentimento.finetuning.chat.harness import HarnessTasks
        from pentimento.finetuning.chat.judge import EvalOptions
        from pentimento.finetuning.data.questions import read_questions

        question_sets = []
        for name, source in self.questions.items():
            with prefix_errors(source if isinstance(source, Path) else name):
                question_sets.append(read_questions(source, name, ignored_columns, has_scorer=self.scorer is not None))
        harness_tasks = HarnessTasks.load(self.tasks, self.task_limit) if self.tasks else None
        return EvalOptions(question_sets, self.scorer, harness_tasks, self.answer_tokens, self.skills)


@dataclass
class _Call:
    """The steps that a diagnosis and a repair share, around the job itself.

    Attributes:
        result_kind: "checkpoint_diagnosis" or "checkpoint_repair".
        reading: The options for reading data, from which a `DataConfig` is made.
        settings: What the result stores of the call, beside its inputs and those options.
        checkpoint_files: The files of a training run's other checkpoints.
        chat_tokens: The tokens to read of new data that has chats, if that differs from the default.
    """

    result_kind: str
    old: dict[str, Source]
    new: dict[str, Source]
    evaluation: _EvalArguments
    reading: dict[str, Any]
    out: Path | None
    progress: Progress | None
    settings: dict[str, object] = field(default_factory=dict)
    checkpoint_files: list[Path] = field(default_factory=list)
    chat_tokens: int | None = None

    def find_checkpoints(
        self, before: PathLike, after: PathLike, loading: dict[str, Any], *, whole_run: bool = False
    ) -> tuple["CheckpointPair", dict[int, "CheckpointPair | None"]]:
        """Find the two checkpoints. With `whole_run`, also pair the base model with each step in a trainer's folder."""
        from pentimento.finetuning.pair import CheckpointPair, find_pairs_in_run

        if loading["adapter_base"]:
            self.settings["adapter_base"] = str(loading["adapter_base"])
        if not whole_run:
            return CheckpointPair.find(before, after, **loading), {}
        pair, by_step = find_pairs_in_run(before, after, **loading)
        for step_pair in filter(None, by_step.values()):
            self.checkpoint_files += step_pair.after.list_files()
        return pair, by_step

    def execute(
        self, pair: "CheckpointPair", run: Callable[["Job", "EvalOptions"], tuple["Outcome", list[Notice]]]
    ) -> xr.Dataset:
        """Read the data, `run` the job with a cache that survives a kill, and save its outcome."""
        from pentimento.finetuning.cache import open_cache
        from pentimento.finetuning.pair import Job
        from pentimento.finetuning.processes import get_processes, work_alone
        from pentimento.finetuning.save import check_destination, write_outputs

        is_repair = self.result_kind == "checkpoint_repair"
        data_config = pair.finetuned_kind.make_data_config(list(pair.configs), repairing=is_repair, **self.reading)
        options = self.evaluation.read(data_config.ignore_columns)
        input_files = [*pair.list_files(), *_paths(self.old), *_paths(self.new), *self.checkpoint_files]
        if self.out:
            inputs = [*pair.before.folders, *pair.after.folders, *input_files, *_paths(self.evaluation.questions)]
            check_destination(self.out, self.result_kind, pair, inputs)

        old = pair.read_data("before", self.old, data_config)
        new = pair.read_data("after", self.new, data_config)
        if self.chat_tokens and new[0].has_prompts and self.reading["max_tokens"] is None:
            new = pair.read_data("after", self.new, replace(data_config, max_tokens=self.chat_tokens))

        settings = {
            "before": pair.before.name,
            "after": pair.after.name,
            "model": pair.kind.name,
            "old_data": list(self.old),
            "new_data": next(iter(self.new), None),
            **data_config.settings,
            **pair.settings,
            **self.evaluation.settings,
            **self.settings,
        }
        drawn_sample = [data_config.max_length, *(corpus.checksum for corpus in old + new)]
        with open_cache(self.out, input_files, settings, drawn_sample) as cache:
            outcome, job_notices = run(Job(pair, old, new, data_config, cache, self.progress), options)
            processes = get_processes()
            processes.wait()  # The main process deletes the cache once it has saved the model.
            result = outcome.result
            if self.out and processes.is_main:
                with work_alone():
                    result = write_outputs(outcome, self.out, self.result_kind)
            data_notices = merge_notices(found for corpus in old + new for found in corpus.notices)
            notices = [*pair.get_notices(), *data_notices, *job_notices, *outcome.notices]
            return add_metadata(result, self.result_kind, settings, notices)


def _name_new_data(new_data: Data | None) -> dict[str, Source]:
    sources = name_sources(new_data, "new data")
    if len(sources) > 1:
        raise InputError("new_data must be one file, or one set of rows.")
    return sources


def _check_out(out: PathLike | None) -> Path | None:
    if out is None:
        return None
    folder = Path(out).expanduser()
    check_writable(folder)
    return folder


def _optional_count(name: str, value: Any) -> int | None:
    return None if value is None else check_integer(name, value, 1)


def _paths(sources: Mapping[str, Source]) -> list[Path]:
    """Return those sources that are files, and not rows in memory."""
    return [source for source in sources.values() if isinstance(source, Path)]
