"""Tasks of lm-evaluation-harness, run by that library on a model that is in memory."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pentimento.common import InputError, require
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.chat.respondent import Respondent
from pentimento.finetuning.models.loading import as_input_error, silence_libraries

_BATCH = 8
_DEFINITIONS = (".yaml", ".yml", ".py")


@dataclass(frozen=True)
class Tasks:
    """`limit` is the most examples of each. `fingerprint` changes with their definitions and their data."""

    names: Sequence[str]
    limit: int | None
    manager: Any
    fingerprint: list[str]

    @classmethod
    def found(cls, given: Sequence[str], limit: int | None) -> "Tasks":
        """Each is a name, or a task's YAML file. They are loaded once now, so that a mistake shows at once."""
        require("lm_eval", "harness")
        import lm_eval
        from lm_eval.tasks import TaskManager

        files = [Path(each).expanduser() for each in given if each.lower().endswith((".yaml", ".yml"))]
        if lost := [each for each in files if not each.is_file()]:
            raise InputError(f"There is no task file {lost[0]}.")
        names = [str(Path(each).expanduser()) if Path(each).expanduser() in files else each for each in given]
        with _silently():
            manager = TaskManager(
                include_path=[*{each.parent for each in files}], include_defaults=len(files) < len(given)
            )
            # A task's file may include others in its folder, and call code there.
            sources = sorted({path for file in files for path in file.parent.iterdir() if path.suffix in _DEFINITIONS})
            fingerprint = [lm_eval.__version__, *names, *(path.read_bytes().hex() for path in sources)]
            for name in names:
                with as_input_error(f"The task {name}"):
                    tasks = manager.load(name)["tasks"].values()
                    fingerprint += [split._fingerprint for task in tasks for split in task.dataset.values()]
        return cls(names, limit, manager, fingerprint)

    def scores(self, respondent: Respondent) -> list[tuple[str, str, int, float]]:
        """Each task's name, a metric, its sign, which is 1 if higher is better, and the score."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        with _silently():
            # The harness would tie a head that was trained apart, and give the tokenizer a padding token.
            own = respondent.predictor().model
            with patch.object(own, "tie_weights"):
                model = HFLM(own, tokenizer=deepcopy(respondent.template.tokenizer), batch_size=_BATCH)
            options = {"apply_chat_template": respondent.chats, "bootstrap_iters": 0, "log_samples": False}
            try:
                found = simple_evaluate(
                    model, tasks=[*self.names], task_manager=self.manager, limit=self.limit, **options
                )
            except (AssertionError, ValueError) as error:
                raise InputError(f"lm-evaluation-harness could not run its tasks: {error!s:.400}") from error
        rows = []
        for task, scores in found["results"].items():
            for key, score in scores.items():
                metric, comma, _ = key.partition(",")
                if comma and not metric.endswith("_stderr") and isinstance(score, int | float):
                    falls = found["higher_is_better"].get(task, {}).get(metric) is False
                    rows.append((task, key.removesuffix(",none"), -1 if falls else 1, float(score)))
        return rows


@contextmanager
def _silently() -> Iterator[None]:
    """The harness seeds every generator, and writes much."""
    with silence_libraries("lm_eval"), preserve_rng_state(), redirect_stdout(StringIO()):
        yield
