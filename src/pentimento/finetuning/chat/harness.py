"""Tasks of lm-evaluation-harness, run by that library on a model that is in memory."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

from pentimento.common import InputError, require
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.chat.lm import LM, cache_key
from pentimento.finetuning.models.loading import as_input_error, silence_libraries

_BATCH_SIZE = 8
_TASK_SUFFIXES = (".yaml", ".yml")


class HarnessScore(NamedTuple):
    """One metric of one task. `sign` is 1 if higher is better, and −1 if lower is."""

    task: str
    metric: str
    sign: int
    value: float


@dataclass(frozen=True)
class HarnessTasks:
    """Loaded tasks.

    Attributes:
        names: The name or the file by which the harness loads each task, group or tag.
        limit: The most examples of each task.
        fingerprint: Texts that change with the tasks' definitions and data.
        members: The tasks in each of the `names`, by the name under which it is scored. A task is its own only member.
    """

    names: Sequence[str]
    limit: int | None
    manager: Any
    fingerprint: list[str]
    members: Mapping[str, Sequence[str]]

    @classmethod
    def load(cls, names_or_files: Sequence[str], limit: int | None) -> "HarnessTasks":
        """Load tasks by name or from their YAML files, so that a mistake shows before any model is run."""
        require("lm_eval", "harness")
        import lm_eval

        files = {name: Path(name).expanduser() for name in names_or_files if name.lower().endswith(_TASK_SUFFIXES)}
        for file in files.values():
            if not file.is_file():
                raise InputError(f"There is no task file {file}.")

        # A task's file may include others in its folder, and call code there.
        folders = sorted({file.parent for file in files.values()})
        definitions = [
            path for folder in folders for path in sorted(folder.iterdir()) if path.suffix in (*_TASK_SUFFIXES, ".py")
        ]
        fingerprint = [lm_eval.__version__, *names_or_files, *(path.read_bytes().hex() for path in definitions)]
        names = []
        members = {}
        with _isolate_harness():
            manager = _make_manager(folders, needs_built_in_tasks=len(files) < len(set(names_or_files)))
            for name_or_file in names_or_files:
                name = _find_name(files[name_or_file], manager) if name_or_file in files else name_or_file
                with as_input_error(f"The task {name_or_file}"):
                    tasks = manager.load(name)["tasks"]
                for task in tasks.values():
                    fingerprint += [split._fingerprint for split in task.dataset.values()]
                fingerprint += _read_definitions(tasks, manager)
                names.append(name)
                members[name if name in manager.task_index else next(iter(tasks))] = list(tasks)
        return cls(names, limit, manager, fingerprint, members)

    def evaluate(self, lm: LM) -> list[HarnessScore]:
        """Return a model's score in each metric of each task. Those that the user named come first, in that order."""
        key = f"harness {cache_key([self.fingerprint, self.limit])}"
        scores = [HarnessScore(*row) for row in lm.cache.get_or_compute_json(key, lambda: self._evaluate(lm))]
        named_scores = []
        for name, tasks in self.members.items():
            named_scores += [score for score in scores if score.task == name] or _average_tasks(name, tasks, scores)
        return named_scores + [score for score in scores if score.task not in self.members]

    def _evaluate(self, lm: LM) -> list[HarnessScore]:
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        with _isolate_harness():
            # The harness would tie a head that was trained apart, and give the tokenizer a padding token.
            model = lm.load().model
            with patch.object(model, "tie_weights"):
                harness_model = HFLM(model, tokenizer=deepcopy(lm.template.tokenizer), batch_size=_BATCH_SIZE)
            try:
                output = simple_evaluate(
                    harness_model,
                    tasks=list(self.names),
                    task_manager=self.manager,
                    limit=self.limit,
                    apply_chat_template=lm.is_chat,
                    bootstrap_iters=0,
                    log_samples=False,
                )
            except (AssertionError, ValueError) as error:
                raise InputError(f"lm-evaluation-harness could not run its tasks: {error!s:.400}") from error

        scores = []
        for task, values in output["results"].items():
            for key, value in values.items():
                metric, has_filter, _ = key.partition(",")  # A metric's key is "metric,filter".
                if not has_filter or metric.endswith("_stderr") or not isinstance(value, int | float):
                    continue
                lower_is_better = output["higher_is_better"].get(task, {}).get(metric) is False
                scores.append(HarnessScore(task, key.removesuffix(",none"), -1 if lower_is_better else 1, float(value)))
        return scores


def _make_manager(folders: Sequence[Path], *, needs_built_in_tasks: bool) -> Any:
    """Index the tasks in the user's folders. The harness's own take long to index, and are added only if needed."""
    from lm_eval.tasks import TaskManager

    if not needs_built_in_tasks:
        manager = TaskManager(include_path=folders, include_defaults=False)
        groups = [manager.task_index[name].cfg for name in manager.all_groups]
        if all(member in manager.task_index for group in groups for member in _list_members(group)):
            return manager
    return TaskManager(include_path=folders)


def _list_members(config: Any) -> list[str]:
    """Return the names that a group's definition refers to. A member that defines its own data refers to none."""
    if isinstance(config, str):
        return [config]
    if isinstance(config, list):
        return [name for member in config for name in _list_members(member)]
    if isinstance(config, dict) and "dataset_path" not in config:
        return _list_members(config.get("task") or config.get("group"))
    return []


def _find_name(file: Path, manager: Any) -> str:
    """Return what the harness loads a file by: its path if it is a task, and its name if it is a group."""
    import yaml

    with as_input_error(f"The task {file}"):
        config = yaml.load(file.read_bytes(), yaml.BaseLoader)  # This loader passes over tags such as !function.
    if not isinstance(config, dict) or "group" not in config or isinstance(config.get("task"), str):
        return str(file)

    name = str(config["group"])
    entry = manager.task_index.get(name)
    if entry is None or entry.yaml_path is None or not file.samefile(entry.yaml_path):
        raise InputError(
            f"lm-evaluation-harness does not find the group {name!r} in {file}. The file's name must end in .yaml, "
            "and no other file in its folder may define that name."
        )
    return name


def _read_definitions(task_names: Iterable[str], manager: Any) -> list[str]:
    """Return the contents of the files that define tasks. A group's tasks may lie in folders below its own."""
    entries = [manager.task_index[name] for name in task_names if name in manager.task_index]
    return [entry.yaml_path.read_bytes().hex() for entry in entries if entry.yaml_path]


def _average_tasks(name: str, tasks: Sequence[str], scores: Sequence[HarnessScore]) -> list[HarnessScore]:
    """Score a tag, or a group with no score of its own, by the mean over its tasks of each metric that all have."""
    scores_by_metric: dict[str, list[HarnessScore]] = {}
    for score in scores:
        if score.task in tasks:
            scores_by_metric.setdefault(score.metric, []).append(score)
    return [
        HarnessScore(name, metric, task_scores[0].sign, fmean(score.value for score in task_scores))
        for metric, task_scores in scores_by_metric.items()
        if len(task_scores) == len(tasks)
    ]


@contextmanager
def _isolate_harness() -> Iterator[None]:
    """Keep the harness from printing, and from seeding the caller's random generators."""
    with silence_libraries("lm_eval"), preserve_rng_state(), redirect_stdout(StringIO()):
        yield
