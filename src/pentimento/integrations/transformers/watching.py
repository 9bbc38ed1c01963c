"""Watch a Transformers `Trainer` forget."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from pentimento.checkpoints.data.files import Data, named_data
from pentimento.checkpoints.diagnosis.watch import EmbedderWatch, PredictorWatch
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.work import Work
from pentimento.core import Code, InputError, notice, said_once, warn
from pentimento.integrations.transformers.trainers import kind_and_inputs, looking

_PREFIX = "eval_forgetting"


class ForgettingCallback(TrainerCallback):
    """At each evaluation of a `Trainer`, measure what old data has lost, and log the split through the trainer.

    The model as it is when the callback is made counts as the old one, so make it before `train`, also when
    resuming. The keys are `eval_forgetting_` and then `total`, `head_change`, `lost`, `rigid`, `deformation`,
    `forgotten`, and `live`, the model's own score. With several files those are means, and each file has its own
    too, as `eval_forgetting_<file name>_total`. Training stays the same, bit for bit.

    Args:
        trainer: It trains any model that `diagnose_checkpoints` takes, with or without LoRA.
        old_data: Files or rows, as for `diagnose_checkpoints`.
        tokenizer: The tokenizer or image processor, if the trainer has none.
        max_tokens, context, text_column, label_column, score, end_token, seed: As for `diagnose_checkpoints`.
    """

    def __init__(
        self,
        trainer: Trainer,
        old_data: Data | Sequence[Data],
        *,
        tokenizer: Any = None,
        max_tokens: int | None = None,
        context: int | None = None,
        text_column: str | None = None,
        label_column: str | None = None,
        score: str | None = None,
        end_token: bool | None = None,
        seed: int = 0,
    ) -> None:
        self._trainer, self._last = trainer, (-1, torch.empty(0))
        self._numbers: dict[str, float] = {}
        kind, takes = kind_and_inputs(trainer, tokenizer)
        columns: dict[str, Any] = {"text_column": text_column, "label_column": label_column}
        columns |= {"score": score, "end_token": end_token}
        how = kind.sampling([takes.config], max_tokens=max_tokens, context=context, seed=seed, **columns)
        if not (files := named_data(old_data, "old data")):
            raise InputError("old_data must name at least one file.")
        with looking(trainer) as model:
            corpora = kind.corpora(files, how, takes)
            watch = PredictorWatch if isinstance(kind, PredictorKind) else EmbedderWatch
            self._watch = watch(kind, corpora, takes, how, Work.lasting_as(self))
            doubts = self._watch.begin(model)
        for finding in said_once([*(each for corpus in corpora for each in corpus.notices), *doubts]):
            warn(finding)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        """A trainer with several evaluation sets calls this for each, and the model is measured once."""
        try:
            with looking(self._trainer) as model:
                mark = self._watch.fingerprint(model)
                if fresh := self._last[0] != state.global_step or not torch.equal(self._last[1], mark):
                    self._numbers = {f"{_PREFIX}_{key}": each for key, each in self._watch.measure(model).items()}
        except InputError as error:  # A model that has diverged must not end the training.
            warn(notice(Code.NOT_MEASURED, step=state.global_step, reason=str(error)))
            return
        self._last = state.global_step, mark
        given.get("metrics", {}).update(self._numbers)
        if fresh:
            pending = control.should_log
            self._trainer.log(dict(self._numbers))
            control.should_log = pending
