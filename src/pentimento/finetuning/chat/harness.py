"""Tasks of lm-evaluation-harness, run by that library on a model that is in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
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
    """Loaded tasks. `limit` is the most examples of each, and `fingerprint` changes with their definitions and data."""

    names: Sequence[str]
    limit: int | None
    manager: Any
    fingerprint: list[str]

    @classmethod
    def load(cls, names_or_files: Sequence[str], limit: int | None) -> "HarnessTasks":
        """Load tasks by name or from their YAML files, so that a mistake shows before any model is run."""
        require("lm_eval", "harness")
        import lm_eval
        from lm_eval.tasks import TaskManager

        names = []
        files = []
        for name in names_or_files:
            if name.lower().endswith(_TASK_SUFFIXES):
                file = Path(name).expanduser()
                if not file.is_file():
                    raise InputError(f"There is no task file {file}.")
                files.append(file)
                name = str(file)
            names.append(name)

        # A task's file may include others in its folder, and call code there.
        folders = sorted({file.parent for file in files})
        definitions = [
            path for folder in folders for path in sorted(folder.iterdir()) if path.suffix in (*_TASK_SUFFIXES, ".py")
        ]
        fingerprint = [lm_eval.__version__, *names, *(path.read_bytes().hex() for path in definitions)]
        with _isolate_harness():
            manager = TaskManager(include_path=folders, include_defaults=len(files) < len(names))
            for name in names:
                with as_input_error(f"The task {name}"):
                    for task in manager.load(name)["tasks"].values():
                        fingerprint += [split._fingerprint for split in task.dataset.values()]
        return cls(names, limit, manager, fingerprint)

    def evaluate(self, lm: LM) -> list[HarnessScore]:
        """Return a model's score in each metric of each task."""
        name = f"harness {cache_key([self.fingerprint, self.limit])}"
        return [HarnessScore(*row) for row in lm.cache.get_or_compute_json(name, lambda: self._evaluate(lm))]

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


@contextmanager
def _isolate_harness() -> Iterator[None]:
    """Keep the harness from printing, and from seeding the caller's random generators."""
    with silence_libraries("lm_eval"), preserve_rng_state(), redirect_stdout(StringIO()):
        yield
