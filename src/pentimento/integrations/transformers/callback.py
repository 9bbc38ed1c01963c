"""Watch a Transformers `Trainer` forget."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from pentimento.common import InputError, notice, said_once, warn
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.files import Data, Source, name_sources
from pentimento.finetuning.decompose.watch import EmbedderMonitor, PredictorMonitor
from pentimento.finetuning.metrics import metrics_for
from pentimento.finetuning.models.sharded import HeadLocation, ShardedPredictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.tasks.base import PredictorKind
from pentimento.integrations.transformers.trainers import (
    check_whole,
    if_sharded_on_main,
    kind_and_inputs,
    unwrap_model_for_eval,
    with_old_head,
)

_PREFIX = "eval_forgetting"


class ForgettingCallback(TrainerCallback):
    """At each evaluation of a `Trainer`, measure what old data has lost, and log the split through the trainer.

    The model as it is when the callback is made counts as the old one, so make it before `train`, also when
    resuming. The keys are `eval_forgetting_` and then `total`, `head_change`, `lost`, `rigid`, `deformation`,
    `forgotten`, and `live`, the model's own score. With several files those are means, and each file has its own
    too, as `eval_forgetting_<file name>_total`. Training stays the same, bit for bit.

    Any of the keys can be the trainer's `metric_for_best_model`. The callback then sets `greater_is_better`.

    Args:
        trainer: It trains any model that `diagnose_checkpoints` takes, with or without LoRA.
        old_data: Files or rows, as for `diagnose_checkpoints`.
        tokenizer: The tokenizer or image processor, if the trainer has none.
        max_tokens, context, text_column, label_column, labels, ignore_columns, score, end_token, seed: As for
            `diagnose_checkpoints`.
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
        labels: str | None = None,
        ignore_columns: Sequence[str] | None = None,
        score: str | None = None,
        end_token: bool | None = None,
        seed: int = 0,
    ) -> None:
        self._trainer, self._last = trainer, (-1, torch.empty(0))
        self._numbers: dict[str, float] = {}
        check_whole(trainer)
        kind, preprocessing, self._view = with_old_head(trainer, *kind_and_inputs(trainer, tokenizer))
        columns: dict[str, Any] = {"text_column": text_column, "label_column": label_column}
        columns |= {"score": score, "end_token": end_token, "labels": labels, "ignore_columns": ignore_columns}
        data_config = kind.make_data_config(
            [preprocessing.config], max_tokens=max_tokens, context=context, seed=seed, **columns
        )
        if not (files := name_sources(old_data, "old data")):
            raise InputError("old_data must name at least one file.")
        watch = PredictorMonitor if isinstance(kind, PredictorKind) else EmbedderMonitor
        self._watch = watch(
            kind,
            kind.read_all(_without_paths(files), data_config, preprocessing),
            preprocessing,
            data_config,
            DiskCache.temporary(self),
        )
        self._watch.corpora, self._place = if_sharded_on_main(trainer, self._begin)
        self._set_direction(trainer.args)

    def _set_direction(self, args: TrainingArguments) -> None:
        """A trainer takes higher for better unless a metric's name ends in "loss", and would keep the worst model."""
        if metric := _best_model_metric(args):
            terms = metrics_for(self._watch.corpora[0])[0].terms
            args.greater_is_better = metric.endswith("_live") and terms.higher_is_better

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Go first, so that early stopping and other callbacks find these metrics among the trainer's."""
        handler = self._trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def _begin(self) -> tuple[Sequence[Corpus], HeadLocation | None]:
        watch, place = self._watch, None
        with unwrap_model_for_eval(self._trainer) as model:
            doubts = watch.begin(self._view(model))
            if self._trainer.is_fsdp_enabled:
                if not isinstance(watch, PredictorMonitor):
                    raise InputError("An embedder is not watched under FSDP. Diagnose the saved checkpoints.")
                place = HeadLocation.of(watch.predictor(model))
        for finding in said_once([*(each for corpus in watch.corpora for each in corpus.notices), *doubts]):
            warn(finding)
        return watch.corpora, place

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        """A trainer with several evaluation sets calls this for each, and the model is measured once."""
        try:
            with unwrap_model_for_eval(self._trainer) as model:
                model = self._view(model)
                if self._place:
                    model = ShardedPredictor.of(
                        self._trainer.model, model, self._place, self._watch.corpora[0].probe_batch()
                    )
                mark = self._watch.fingerprint(model)
                if fresh := self._last[0] != state.global_step or not torch.equal(self._last[1], mark):
                    numbers = if_sharded_on_main(self._trainer, self._watch.measure(model))
                    self._numbers = {f"{_PREFIX}_{key}": each for key, each in numbers.items()}
        except InputError as error:  # A model that has diverged must not end the training.
            warn(notice(Code.NOT_MEASURED, step=state.global_step, reason=str(error)))
            if metric := _best_model_metric(args):
                given.get("metrics", {})[metric] = -math.inf if args.greater_is_better else math.inf
            return
        self._last = state.global_step, mark
        given.get("metrics", {}).update(self._numbers)
        if fresh:
            pending = control.should_log
            self._trainer.log(dict(self._numbers))
            control.should_log = pending


def _best_model_metric(args: TrainingArguments) -> str | None:
    """Give the key by which the trainer chooses its best model, if it is one of this callback's."""
    key = f"eval_{str(args.metric_for_best_model).removeprefix('eval_')}"
    return key if key.startswith(_PREFIX) else None


def _without_paths(files: dict[str, Source]) -> dict[str, Source]:
    """Number the files that are known by their whole paths. Their names reach the logs and the model card."""
    return {
        name if Path(name).name == name else f"{number}_{Path(name).name}": source
        for number, (name, source) in enumerate(files.items(), 1)
    }
