"""A callback that measures what a model forgets while a Transformers `Trainer` trains it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from pentimento.common import InputError, merge_notices, notice, warn
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.sources import Data, Source, name_sources
from pentimento.finetuning.decompose.monitor import EmbedderMonitor, PredictorMonitor
from pentimento.finetuning.metrics import get_metrics
from pentimento.finetuning.models.fsdp import HeadLocation, ShardedPredictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.tasks.base import PredictorKind
from pentimento.integrations.transformers.trainers import (
    check_not_sharded,
    find_old_head,
    infer_kind_and_preprocessing,
    run_on_main_if_sharded,
    unwrap_model_for_eval,
)

_METRIC_PREFIX = "eval_forgetting"
"""How the keys of this callback's metrics begin. A trainer selects its best model only by keys with `eval_`."""


class _Measurement(NamedTuple):
    """The metrics of one evaluation, with the step and the model's fingerprint at which they were measured."""

    step: int
    fingerprint: Tensor
    metrics: dict[str, float]


class ForgettingCallback(TrainerCallback):
    """Measure forgetting on old data at each evaluation of a `Trainer`, and log its decomposition.

    The model's state when the callback is created counts as the base model, so create it before `train`, also when
    resuming. The logged keys are `eval_forgetting_` followed by `total`, `head_change`, `lost`, `rigid`, `deformation`,
    `forgotten` or `live`, which is the model's own score. With several files these are means, and each file also has
    its own keys, such as `eval_forgetting_<file name>_total`. The callback does not change training in any way.

    Any of the keys can be the trainer's `metric_for_best_model`. The callback then sets `greater_is_better`.

    Args:
        trainer: A trainer for any model that `diagnose_checkpoints` takes, with or without LoRA.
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
        check_not_sharded(trainer)
        kind, preprocessing = infer_kind_and_preprocessing(trainer, tokenizer)
        kind, preprocessing, attach_old_head = find_old_head(trainer, kind, preprocessing)
        data_config = kind.make_data_config(
            [preprocessing.config],
            max_tokens=max_tokens,
            context=context,
            seed=seed,
            text_column=text_column,
            label_column=label_column,
            score=score,
            end_token=end_token,
            labels=labels,
            ignore_columns=ignore_columns,
        )
        sources = name_sources(old_data, "old data")
        if not sources:
            raise InputError("old_data must name at least one file.")
        corpora = kind.read_all(_hide_paths(sources), data_config, preprocessing)

        monitor_class = PredictorMonitor if isinstance(kind, PredictorKind) else EmbedderMonitor
        self._monitor = monitor_class(kind, corpora, preprocessing, data_config, DiskCache.temporary(self))
        self._trainer = trainer
        self._attach_old_head = attach_old_head
        self._latest: _Measurement | None = None

        # The base model may have filled in missing labels, and every process needs the corpora with those.
        self._monitor.corpora, self._head_location = run_on_main_if_sharded(trainer, self._record_base_model)
        self._set_greater_is_better(trainer.args)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """Go first, so that early stopping and other callbacks find these metrics among the trainer's."""
        handler = self._trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda callback: callback is not self)

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        """Measure the model, add the metrics to the trainer's, and log them once."""
        trainer_metrics = kwargs.get("metrics", {})
        try:
            measurement = self._measure(state.global_step)
        except InputError as error:
            # A model that has diverged must not end the training, nor be kept as the best.
            warn(notice(Code.NOT_MEASURED, step=state.global_step, reason=str(error)))
            best_model_key = _get_best_model_key(args)
            if best_model_key is not None:
                trainer_metrics[best_model_key] = -math.inf if args.greater_is_better else math.inf
            return

        trainer_metrics.update(measurement.metrics)
        if measurement is not self._latest:
            self._latest = measurement
            # Logging clears `should_log`, and the trainer's own log of this step may still be due.
            should_log = control.should_log
            self._trainer.log(dict(measurement.metrics))
            control.should_log = should_log

    def _record_base_model(self) -> tuple[Sequence[Corpus], HeadLocation | None]:
        """Cache the base model's outputs. Return the labelled corpora and, under FSDP, where the head is."""
        monitor = self._monitor
        head_location = None
        with unwrap_model_for_eval(self._trainer) as model:
            monitor_notices = monitor.record_base_model(self._attach_old_head(model))
            if self._trainer.is_fsdp_enabled:
                if not isinstance(monitor, PredictorMonitor):
                    raise InputError("An embedder cannot be monitored under FSDP. Diagnose its saved checkpoints.")
                head_location = HeadLocation.from_predictor(monitor.as_predictor(model))

        data_notices = [data_notice for corpus in monitor.corpora for data_notice in corpus.notices]
        for warning in merge_notices([*data_notices, *monitor_notices]):
            warn(warning)
        return monitor.corpora, head_location

    def _set_greater_is_better(self, args: TrainingArguments) -> None:
        """Tell the trainer which way is better, if it selects its best model by one of this callback's metrics.

        A trainer assumes that higher is better unless a metric's name ends in "loss", and would keep the worst model.
        """
        best_model_key = _get_best_model_key(args)
        if best_model_key is not None:
            terms = get_metrics(self._monitor.corpora[0])[0].terms
            args.greater_is_better = best_model_key.endswith("_live") and terms.higher_is_better

    def _measure(self, step: int) -> _Measurement:
        """Measure the model, or return the latest measurement if neither the step nor the model has changed.

        A trainer with several evaluation sets calls `on_evaluate` once for each.
        """
        with unwrap_model_for_eval(self._trainer) as model:
            model = self._attach_old_head(model)
            if self._head_location is not None:
                probe_batch = self._monitor.corpora[0].make_trial_batch()
                model = ShardedPredictor.from_location(self._trainer.model, model, self._head_location, probe_batch)

            fingerprint = self._monitor.compute_fingerprint(model)
            latest = self._latest
            if latest is not None and latest.step == step and torch.equal(latest.fingerprint, fingerprint):
                return latest

            compute_metrics = self._monitor.run_model(model)
            metrics = run_on_main_if_sharded(self._trainer, compute_metrics)
        return _Measurement(step, fingerprint, {f"{_METRIC_PREFIX}_{name}": value for name, value in metrics.items()})


def _get_best_model_key(args: TrainingArguments) -> str | None:
    """Return the key by which the trainer selects its best model, if it is one of this callback's."""
    key = "eval_" + str(args.metric_for_best_model).removeprefix("eval_")
    return key if key.startswith(_METRIC_PREFIX) else None


def _hide_paths(sources: dict[str, Source]) -> dict[str, Source]:
    """Replace the folders in a source's name by a number, since the names reach the logs and the model card."""
    renamed = {}
    for number, (name, source) in enumerate(sources.items(), start=1):
        file_name = Path(name).name
        public_name = name if name == file_name else f"{number}_{file_name}"
        renamed[public_name] = source
    return renamed
