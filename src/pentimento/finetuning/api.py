"""The public calls on checkpoints. They check their arguments, read the inputs, run a job, and save its outcome.

PyTorch, Transformers and xarray are slow to import, so they are imported only once the arguments have been checked.
"""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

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
from pentimento.common.checks import check_device_name, check_integer
from pentimento.common.errors import explain_out_of_memory
from pentimento.finetuning.config import DiagnosisConfig, RepairConfig, check_scope, resolve_config
from pentimento.finetuning.data.arguments import READING_ARGUMENTS, check_reading_arguments
from pentimento.finetuning.data.sources import Data, Source, name_sources
from pentimento.finetuning.models.arguments import (
    LOADING_ARGUMENTS,
    check_model_location,
    split_max_memory,
    validate_quantise,
)

if TYPE_CHECKING:
    import xarray as xr

    from pentimento.finetuning.chat.judge import EvalOptions
    from pentimento.finetuning.pair import CheckpointPair, Job
    from pentimento.finetuning.save.writers import Outcome

# By default, a repair reads this many tokens of new chats. Most of a chat is its prompt, which is not scored.
_REPAIR_CHAT_TOKENS = 65_536
_MIN_BUDGET = 0.25
_MAX_BUDGET = 64
_OUT_OF_MEMORY_ADVICE = (
    "Lower --context, which sets the size of a batch, or --max-tokens. A diagnosis also needs less with --no-by-block. "
    "On a CPU the model takes 4 bytes for each weight, and --max-memory offloads the weights that do not fit."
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
) -> "xr.Dataset":
    """Measure what a fine-tuned Hugging Face model has forgotten, and why. This needs the `transformers` extra.

    Args:
        before, after: The base model and the fine-tuned model. Each is a name on the Hub, as `name` or
            `name@revision`, a `save_pretrained` or `Trainer` folder, or a LoRA adapter. They may be causal or masked
            language models, encoder-decoders for text or speech, classifiers of texts, tokens or images, rerankers
            and other heads with scores, or sentence embedders.
        old_data: Data on which the base model did well: a text, JSON Lines, CSV or Parquet file, a
            `datasets.Dataset`, a list of rows, or a list of these. Rows without labels are labelled by the base model.
            A chat model needs no old data, since it writes prompts itself, on which the two models are compared.
        new_data: One such data set from the fine-tuning task. It is used to measure the gain, and to write prompts
            that resemble it.
        questions: Files or rows with a `question` or `messages`, an `answer`, and optionally `choices`.
        scorer: A function that takes a response and its row, and returns True, False or a score from 0 to 1. By
            default a response is correct if it contains the words of the row's `answer`.
        tasks: Tasks of lm-evaluation-harness, as names or YAML files. They need the `harness` extra.
        task_limit: The maximum number of examples of each task.
        answer_tokens: The maximum length of a response in tokens, after any reasoning. The default is 512, or 64 for
            a prompt that has no reference answer. A response that is cut off is not scored.
        skills: Whether to test a chat model on the built-in suite of skills, whenever its responses are compared.
        always_ask: Compare a chat model's responses even if old data is given, as `--fail-above` does.
        all_checkpoints: Treat `after` as a `Trainer`'s folder, measure the gain and the forgetting at each of its
            checkpoints, and name the best.
        by_block: Whether to attribute the rise in loss to the model's blocks. By default that is done if possible.
        max_tokens: How many tokens to sample from each file. The default is 32,768 for a language model, 65,536 for a
            classifier and 262,144 for an embedder. A classifier's image counts as 32 tokens, and an audio clip as 512.
        context: The maximum sequence length. The default is 512 for text, 4,096 for a conversation, and an embedder's
            own limit. It is never more than the model's limit.
        text_column, label_column: The columns of the text and the label, if they do not have the usual names.
        labels: Whether a classifier's labels are "names" or "numbers". This is needed if its class names are numbers.
        ignore_columns: Columns to leave out. Without this, data is refused if a column such as `context` is unused.
        score: Which tokens of a conversation or a completion are scored: "assistant", which is the default, or "all".
        end_token: Whether to append the end-of-sequence token to each row. By default it is appended to a completion.
            It is appended to plain text only if a repair finds that the fine-tuned model expects it there.
        device: A PyTorch device. The default is a GPU if there is one.
        max_memory: The memory that the weights may take on the device, such as "20GB". For several devices, give a
            dictionary as in Accelerate: `{0: "20GB", "cpu": "60GB"}`. Blocks that do not fit are offloaded to disk.
        quantise: Quantise an adapter's base model with bitsandbytes, as QLoRA did: "nf4", "fp4" or "int8". A base
            model that was saved quantised does not need this. Both cases need the `qlora` extra.
        adapter_base: The model that the adapter `after` was trained on. This is needed if the base model in the
            adapter's config is not `before`, or cannot be found.
        same_classes: Whether a classifier's fine-tuned head has the same classes as before. This is needed if one of
            the two checkpoints does not name its classes, as is usual for an adapter.
        config: A `DiagnosisConfig`. It is saved among the result's settings.
        out: A folder for unfinished work, so that the same call resumes after an interruption. An embedder's fitted
            map is saved there as `map.safetensors`.
        progress: A function that is called with `(done, total)`.

    Returns:
        A dataset. With old data, it has `score` by `data` and `curve`, the decomposition `split` by `data` and `part`,
        and its mean over the files, `final_split`. A part is positive if the model got worse, and its interval is in
        `split_low`, `split_high` and so on. If responses were compared, it has `answers` by `effect` and `model`,
        `questions` and `still_known` by `file`, and every response in `said`. For a chat model, it has `skills` and
        `skill_verdict` by `setting`, `skill` and `model`.
    """
    call = _Call.check("checkpoint_diagnosis", dict(locals()))
    if all_checkpoints and not call.new:
        raise InputError("--all-checkpoints (all_checkpoints=) needs new data, to weigh the gain against forgetting.")
    config = resolve_config(config, DiagnosisConfig)
    call.settings["config"] = asdict(config)

    require_libraries()
    with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
        from pentimento.finetuning.diagnose import diagnose

        pair, checkpoints = call.find_checkpoints(before, after, whole_run=all_checkpoints)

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
) -> "xr.Dataset":
    """Save a model that forgets less than `after` and retains what it learned. This needs the `transformers` extra.

    A chat model that was fine-tuned on conversations is judged by its responses, and any other model by its loss.
    Candidates are fitted on training rows, selected on validation rows, and reported on test rows. If none beats the
    fine-tuned model, no model is saved, and the result's attribute `repaired` is 0. The same call resumes after an
    interruption.

    Args:
        before, after: As for `diagnose_checkpoints`.
        new_data: Data from the fine-tuning task. Rows that were held out from training are best.
        out: The output folder. The model is saved in `out/model`. If `after` is an adapter, an adapter is also saved in
            `out/adapter`, and on a quantised or offloaded base model only the adapter is saved. A classifier's new
            heads are saved in `out/heads.safetensors`.
        old_data: As for `diagnose_checkpoints`. It needs no labels. A causal language model generates its own.
        keep: The minimum share of the gain on the new data to retain, from 0 to 1. It is measured on the validation
            rows, in loss and also in accuracy or exact match.
        scope: Which prompts belong to a chat model's new task, and so keep their fine-tuned responses. With "similar",
            these are the prompts that resemble the training prompts. With "system-prompt", they are also all prompts
            under the data's system prompt and tools.
        budget: The compute to spend, as a multiple of the default, from 0.25 to 64. It scales the number of training
            steps, and the number of prompts that a chat model replays.
        max_rank: The maximum rank of the saved adapter. Every candidate is scored at that rank.
        questions, scorer, tasks, task_limit, answer_tokens, skills: As for `diagnose_checkpoints`. The repair is not
            trained on any of them. A repair that does clearly worse on the questions than `after` is not saved.
        max_tokens: How many tokens to sample from each file. The default is 16,384 for plain text, and 65,536 for
            conversations or an embedder. Other models have the same default as in a diagnosis.
        context, text_column, label_column, labels, ignore_columns, score, end_token: As for `diagnose_checkpoints`.
        device, max_memory, quantise, adapter_base, same_classes, seed, progress: As for `diagnose_checkpoints`.
        config: A `RepairConfig`. It is saved among the result's settings.

    Returns:
        A dataset with `score` by `task` (old, new) and `model` (before, after, repaired), and each `candidate`'s losses
        in `tried`. Its `share`, by `task`, is the share of the loss that was recovered and of the gain that was
        retained, with an interval from `share_low` to `share_high`. Responses are stored as in a diagnosis. If the
        attribute `by_answers` is 1, `share` is measured on responses and exact match. `tried_changed` is then the share
        of validation responses that each candidate changed, or NaN if it generated none.
    """
    arguments = dict(locals())
    if out is None or not _name_new_data(new_data):
        raise InputError(
            "Repairs of checkpoints need --new-data (new_data=), to know what to retain, and --out (out=), a folder "
            "for the repaired model."
        )
    if not isinstance(keep, Real) or not 0 <= keep <= 1:
        raise InputError(f"--keep (keep=) is {keep!r}; it must be a share from 0 to 1, such as 0.97.")
    if isinstance(budget, bool) or not isinstance(budget, Real) or not _MIN_BUDGET <= float(budget) <= _MAX_BUDGET:
        raise InputError(f"budget is {budget!r}; it must be a number from {_MIN_BUDGET} to {_MAX_BUDGET}, such as 2.")
    scope = check_scope(scope)
    max_rank = _optional_count("max_rank", max_rank)
    config = resolve_config(config, RepairConfig)
    call = _Call.check("checkpoint_repair", arguments)
    call.settings |= {"keep": float(keep), "scope": scope, "budget": float(budget)}
    call.chat_tokens = round(max(budget, 1) * _REPAIR_CHAT_TOKENS)
    call.settings["config"] = asdict(config)

    require_libraries()
    with explain_out_of_memory(_OUT_OF_MEMORY_ADVICE):
        from pentimento.finetuning.repair import RepairGoal, repair

        pair, _ = call.find_checkpoints(before, after)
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
            raise InputError("scorer must be a function of a response and its row, and it needs questions to score.")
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
        arguments: All arguments of the public call, by name.
        settings: What the result stores of the call, beside its inputs and those options.
        checkpoint_files: The files of a training run's other checkpoints.
        chat_tokens: The tokens to read of new data that has chats, if that differs from the default.
    """

    result_kind: str
    arguments: Mapping[str, Any]
    old: dict[str, Source]
    new: dict[str, Source]
    evaluation: _EvalArguments
    out: Path | None
    settings: dict[str, object] = field(default_factory=dict)
    checkpoint_files: list[Path] = field(default_factory=list)
    chat_tokens: int | None = None

    @classmethod
    def check(cls, result_kind: str, arguments: Mapping[str, Any]) -> "_Call":
        """Check the arguments that both public calls take, as far as that can be done without a model."""
        old = name_sources(arguments["old_data"], "old data")
        new = _name_new_data(arguments["new_data"])
        evaluation = _EvalArguments.check(**_select(arguments, _EvalArguments._fields))
        check_reading_arguments(**_select(arguments, ("max_tokens", "context", "score", "labels", "seed")))
        validate_quantise(arguments["quantise"])
        check_device_name(arguments["device"])
        split_max_memory(arguments["max_memory"])  # This refuses a malformed limit before PyTorch is imported.
        check_model_location(arguments["before"])
        check_model_location(arguments["after"])
        return cls(result_kind, arguments, old, new, evaluation, _check_out(arguments["out"]))

    def find_checkpoints(
        self, before: PathLike, after: PathLike, *, whole_run: bool = False
    ) -> tuple["CheckpointPair", dict[int, "CheckpointPair | None"]]:
        """Find the two checkpoints. With `whole_run`, also pair the base model with each step in a trainer's folder."""
        from pentimento.finetuning.pair import CheckpointPair, find_pairs_in_run

        loading = _select(self.arguments, LOADING_ARGUMENTS)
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
    ) -> "xr.Dataset":
        """Read the data, `run` the job with a cache that survives a kill, and save its outcome."""
        from pentimento.common.results import add_metadata
        from pentimento.finetuning.cache import open_cache
        from pentimento.finetuning.models.loading import freeze_existing_objects
        from pentimento.finetuning.pair import Job
        from pentimento.finetuning.processes import get_processes, work_alone
        from pentimento.finetuning.save import check_destination, write_outputs

        is_repair = self.result_kind == "checkpoint_repair"
        reading = _select(self.arguments, READING_ARGUMENTS)
        data_config = pair.finetuned_kind.make_data_config(list(pair.configs), repairing=is_repair, **reading)
        options = self.evaluation.read(data_config.ignore_columns)
        input_files = [*pair.list_files(), *_paths(self.old), *_paths(self.new), *self.checkpoint_files]
        if self.out:
            inputs = [*pair.before.folders, *pair.after.folders, *input_files, *_paths(self.evaluation.questions)]
            check_destination(self.out, self.result_kind, pair, inputs)

        old = pair.read_data("before", self.old, data_config)
        new = pair.read_data("after", self.new, data_config)
        if self.chat_tokens and new[0].has_prompts and reading["max_tokens"] is None:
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
        with open_cache(self.out, input_files, settings, drawn_sample) as cache, freeze_existing_objects():
            outcome, job_notices = run(Job(pair, old, new, data_config, cache, self.arguments["progress"]), options)
            processes = get_processes()
            processes.wait()  # The main process deletes the cache once it has saved the model.
            result = outcome.result
            if self.out and processes.is_main:
                with work_alone():
                    result = write_outputs(outcome, self.out, self.result_kind)
            data_notices = merge_notices(found for corpus in old + new for found in corpus.notices)
            notices = [*pair.get_notices(), *data_notices, *job_notices, *outcome.notices]
            result = result.assign_attrs(command_options=json.dumps(self._list_command_options()))
            return add_metadata(result, self.result_kind, settings, notices)

    def _list_command_options(self) -> dict[str, bool | list[str]]:
        """List the arguments as they would be typed in a command, so that a report can suggest the next one.

        Data in memory has no path, and a scorer cannot be typed, so such data is left out.
        """
        given = _select(self.arguments, (*READING_ARGUMENTS, *LOADING_ARGUMENTS, "task_limit", "answer_tokens"))
        given["seed"] = given["seed"] or None
        given["skills"] = None if self.evaluation.skills else False
        given["tasks"] = self.evaluation.tasks
        if isinstance(given["max_memory"], Mapping):
            given["max_memory"] = ",".join(f"{device}={size}" for device, size in given["max_memory"].items())
        if self.result_kind == "checkpoint_repair":
            given["out"] = self.out

        datasets = {"old_data": self.old, "new_data": self.new}
        if self.evaluation.scorer is None:
            datasets["questions"] = self.evaluation.questions
        for name, sources in datasets.items():
            if len(_paths(sources)) == len(sources):
                given[name] = _paths(sources)

        options: dict[str, bool | list[str]] = {}
        for name, value in given.items():
            if isinstance(value, bool):
                options[name] = value
            elif isinstance(value, list | tuple):
                options[name] = [str(item) for item in value]
            elif value is not None:
                options[name] = [str(value)]
        return options


def _select(arguments: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: arguments[name] for name in names}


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
