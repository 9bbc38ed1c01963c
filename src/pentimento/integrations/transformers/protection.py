"""Keep a Transformers `Trainer` from forgetting. The method itself is in `pentimento.finetuning.protect`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from pentimento.common import InputError, merge_notices, notice, warn
from pentimento.common.pytorch.state import eval_mode
from pentimento.common.resampling import Estimate, independent_mean
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.config import ProtectConfig, check_scope, resolve_config
from pentimento.finetuning.data.sources import Data, Source, name_sources
from pentimento.finetuning.distill.drift import measure_drift
from pentimento.finetuning.distill.loss import accumulate_gradients
from pentimento.finetuning.distill.momentum import has_momentum, move_gradients_to_momentum
from pentimento.finetuning.distill.reference import Reference
from pentimento.finetuning.distill.replay_file import is_same_model
from pentimento.finetuning.models.fsdp import HeadLocation, ShardedPredictor
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.protect import ReplayData, ReplayPlan, ReplaySchedule, ResponseCheck, prepare_replay
from pentimento.finetuning.tasks.base import PredictorKind
from pentimento.finetuning.tasks.causal_lm import CausalLM
from pentimento.integrations.transformers.trainer_setup import check_can_protect, describe_run, model_before_training
from pentimento.integrations.transformers.trainers import (
    find_old_head,
    get_base_model,
    infer_kind_and_preprocessing,
    run_on_main_process,
    unwrap_model_for_eval,
)

# The key and the version of what is added to the trainer's state, which is saved with every checkpoint.
_STATE_KEY = "pentimento.protect"
_STATE_VERSION = 2
# Limits on the number of steps between two checks of drift.
_MIN_CHECK_INTERVAL = 2
_MAX_CHECK_INTERVAL = 10


def protect(
    trainer: Trainer,
    old_data: Data | Sequence[Data] | None = None,
    *,
    drift: float | None = None,
    scope: str | None = None,
    tokenizer: Any = None,
    config: ProtectConfig | None = None,
) -> None:
    """Have a trainer replay what its model does now, so that fine-tuning keeps it.

    Call it before `train`, also when resuming. What is kept is the trainer's model as it is now, with all that its
    adapters have learned. A causal language model writes samples to `_pentimento/replay.jsonl` in the trainer's
    `output_dir`, unless that file is there for the same run. A trainer does not upload that folder.

    `drift` and `replay_effort` are logged beside the loss, and the last entry of the log says what was kept and what
    that cost.

    Args:
        trainer: A `Trainer`, or one of TRL or Sentence Transformers, of any model that `diagnose_checkpoints` takes
            but an embedder, with or without LoRA.
        old_data: Files or rows, as for `diagnose_checkpoints`, which need no labels. A causal language model replays
            them beside its samples, and can do without.
        drift: How much is allowed, from 0 to 1. It is about the share of held-out samples that would go astray: the
            probability that has moved to tokens which the base model found unlikely, at each one's worst position. By
            default it is 0.15 for a chat model and 0.25 for any other, and every step has replay. At twice the
            default, every second step has. Whenever drift is above the limit, every step has replay, with more weight.
        scope: What belongs to a chat model's new task, and so is not replayed: prompts that are "similar" to the
            training prompts; or with "system-prompt", also everything under the data's system prompt and tools.
            By default it is "system-prompt" if the data has either, since replay there can cost the task in other
            wordings. Give "similar" for a general system prompt, under which old behaviour is to stay.
        tokenizer: The tokenizer or processor, if the trainer has none.
        config: A `ProtectConfig`. It is saved in the state of each of the trainer's checkpoints.

    Raises:
        InputError: If this set-up cannot be protected.
    """
    if drift is not None and (isinstance(drift, bool) or not isinstance(drift, Real) or not 0 < float(drift) <= 1):
        raise InputError(f"drift must be a share above 0 and at most 1, such as 0.25, and not {drift!r}.")
    if scope is not None:
        check_scope(scope)
    config = resolve_config(config, ProtectConfig)
    check_can_protect(trainer)
    callbacks = trainer.callback_handler.callbacks
    if any(isinstance(callback, ProtectionCallback) for callback in callbacks):
        raise InputError("This trainer is protected already.")
    # It goes first, so that the callbacks that report metrics see what it logs.
    sources = name_sources(old_data, "old data")
    callbacks.insert(0, ProtectionCallback(trainer, sources, drift, scope, tokenizer, config))


@dataclass
class _Progress:
    """What has happened so far.

    Attributes:
        drift: The value at the last check.
        steps: The number of steps that had replay.
        seconds, training_seconds: The time spent on replay and checks, and on all of training.
    """

    drift: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    training_seconds: float = 0.0


class ProtectionCallback(TrainerCallback):
    """The callback that `protect` adds. It takes replay's gradient at the start of a step, before the step's own."""

    def __init__(
        self,
        trainer: Any,
        old_data: Mapping[str, Source],
        drift: float | None,
        scope: str | None,
        tokenizer: Any,
        config: ProtectConfig,
    ) -> None:
        start = time.perf_counter()
        kind, preprocessing, with_base_head = find_old_head(trainer, *infer_kind_and_preprocessing(trainer, tokenizer))
        if not isinstance(kind, PredictorKind):
            raise InputError("An embedder cannot be protected. Repair it once it is trained.")
        self._is_language_model = isinstance(kind, CausalLM)
        if not old_data and not self._is_language_model:
            raise InputError(
                f"{kind.name_with_article.capitalize()} cannot write samples, as a causal language model does. "
                "Give some of its "
                "old inputs, which need no labels: protect(trainer, old_data)."
            )
        self._trainer = trainer
        self._config = config
        self._response_check: ResponseCheck | None = None
        is_fsdp = trainer.is_fsdp_enabled
        run = describe_run(trainer, read_rows=self._is_language_model)
        # One process cannot run a sharded model alone, so its responses are not checked.
        plan = ReplayPlan(kind, preprocessing, old_data, run, scope, config, check_responses=not is_fsdp)

        def prepare() -> tuple[ReplayData, HeadLocation | None]:
            with model_before_training(trainer) as model:
                replay, self._response_check, notices = prepare_replay(
                    with_base_head(model), plan, DiskCache.temporary(self), trainer.accelerator.print
                )
            for found in merge_notices(notices):
                warn(found)
            if not is_fsdp:
                return replay, None
            with unwrap_model_for_eval(trainer) as model:
                return replay, HeadLocation.from_predictor(Predictor.from_model(model, replay.probe, "the model"))

        # The main process samples, and sends the others the result.
        replay, head_location = run_on_main_process(trainer, prepare)
        self._replay = replay
        self._sampling_seconds = time.perf_counter() - start
        if head_location:
            self._student: Predictor = ShardedPredictor.from_location(
                trainer.model, get_base_model(trainer), head_location, replay.probe
            )
        else:
            with unwrap_model_for_eval(trainer) as model:
                self._student = Predictor.from_model(with_base_head(model), replay.probe, "the model")

        # Fit the amount of replay, and of checking, to the size of a training step.
        row_length = run.mean_length if self._is_language_model else replay.tokens_per_example
        tokens_per_step = run.rows_per_step * row_length
        self._batch_size = replay.batch_size(tokens_per_step)
        if is_fsdp:  # Every process must have an example.
            self._batch_size = max(self._batch_size, trainer.args.world_size)
        steps_per_check = replay.validation.corpus.n_tokens / (config.check_share * tokens_per_step)
        self._check_interval = int(np.clip(steps_per_check, _MIN_CHECK_INTERVAL, _MAX_CHECK_INTERVAL))

        default_limit = config.chat_drift if replay.is_chat else config.drift
        drift_limit = float(drift or default_limit)
        period = config.replay_every or max(round(drift_limit / default_limit), 1)
        self._schedule = ReplaySchedule(period, drift_limit, config)
        self._progress = _Progress()
        self._last_step_end = start

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._progress = _Progress()
        self._schedule.boost = None
        self._last_step_end = time.perf_counter()
        if state.stateful_callbacks.get(_STATE_KEY):
            self._resume(_migrate_state(state.stateful_callbacks[_STATE_KEY]))

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        weight_factor = self._schedule.weight_factor(state.global_step)
        if weight_factor:
            start = time.perf_counter()
            self._replay_step(args, weight_factor)
            self._progress.steps += 1
            self._progress.seconds += time.perf_counter() - start

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        progress = self._progress
        if state.global_step % self._check_interval == 0 and state.global_step < state.max_steps:
            start = time.perf_counter()
            progress.drift = self._mean_drift(self._replay.validation).value.item()
            self._schedule.update(progress.drift)
            progress.seconds += time.perf_counter() - start

        now = time.perf_counter()
        progress.training_seconds += now - self._last_step_end
        self._last_step_end = now
        state.stateful_callbacks[_STATE_KEY] = {
            "format_version": _STATE_VERSION,
            "model": self._replay.fingerprint,
            "samples": self._replay.checksums,
            "progress": asdict(progress),
            "boost": self._schedule.boost,
            "drift_limit": self._schedule.drift_limit,
            "config": asdict(self._config),
        }

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"] and state.global_step >= self._check_interval:
            metrics = {"drift": self._progress.drift, "replay_effort": self._schedule.effort}
            kwargs["logs"].update(metrics)
            state.log_history[-1].update(metrics)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        drift = self._mean_drift(self._replay.test)
        metrics = {
            "drift": drift.value.item(),
            "replay_steps": self._progress.steps,
            "sampling_seconds": self._sampling_seconds,
            "replay_seconds": self._progress.seconds,
            "training_seconds": self._progress.training_seconds,
        }
        if self._response_check:
            with unwrap_model_for_eval(self._trainer):
                metrics |= self._response_check.count_changes(self._fresh_student())
        drift_limit = self._schedule.drift_limit
        self._trainer.log({f"protection_{name}": value for name, value in metrics.items()})
        self._trainer.accelerator.print(_describe_outcome(metrics, drift_limit, state.global_step))
        if not drift.interval()[0, 0] <= drift_limit:
            warn(notice(Code.DRIFT_EXCEEDED, drift=drift.value.item(), allowed=drift_limit))

    def _replay_step(self, args: TrainingArguments, weight_factor: float) -> None:
        """Take the gradient of the distillation loss on one batch of replay."""
        trainer = self._trainer
        accelerator = trainer.accelerator
        config = self._config
        weight = weight_factor * (config.chat_weight if self._replay.is_chat else config.weight)
        weight *= args.world_size * accelerator.gradient_accumulation_steps  # The trainer divides by both.

        def backward(loss: torch.Tensor) -> None:
            accelerator.backward(weight * loss)

        is_far = self._progress.drift > config.far_drift_factor * self._schedule.drift_limit
        batch = self._replay.draw(self._progress.steps * self._batch_size, self._batch_size, args.seed, whole=is_far)
        with eval_mode(get_base_model(trainer)), torch.enable_grad(), accelerator.autocast():
            accumulate_gradients(self._student, batch, config.loss, backward, shard=self._shard)

        # Unless the gradient is moved to Adam's momentum here, the step's own batches add theirs to it.
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        if self._is_language_model and has_momentum(optimizer) and not is_far and not trainer.is_fsdp_enabled:
            move_gradients_to_momentum(
                optimizer,
                max_grad_norm=args.max_grad_norm or 0,
                bound=config.momentum_bound,
                loss_scale=accelerator.scaler.get_scale() if accelerator.scaler else 1.0,
                all_reduce=partial(accelerator.reduce, reduction="mean") if args.world_size > 1 else None,
            )

    def _mean_drift(self, reference: Reference) -> Estimate:
        """Measure the mean drift on a held-out split. Every process gets the same value."""
        with unwrap_model_for_eval(self._trainer):
            if self._trainer.is_fsdp_enabled:  # Each process must run the model as often as the others.
                return independent_mean(measure_drift(self._fresh_student(), reference, self._config.drift_measure))
            own_examples = reference.select(range(len(reference))[self._shard])
            drifts = np.zeros(len(reference))
            drifts[self._shard] = measure_drift(self._fresh_student(), own_examples, self._config.drift_measure)
        accelerator = self._trainer.accelerator
        all_drifts = accelerator.reduce(torch.tensor(drifts, dtype=torch.float32, device=accelerator.device), "sum")
        return independent_mean(all_drifts.double().cpu().numpy())

    def _fresh_student(self) -> Predictor:
        """Return the student without its cached copy of the head, which training has outdated."""
        return replace(self._student)

    @property
    def _shard(self) -> slice:
        """This process's share of any list of examples."""
        return slice(self._trainer.args.process_index, None, self._trainer.args.world_size)

    def _resume(self, saved: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, if it was protected against the same base model."""
        has_same_data = saved["samples"] == self._replay.checksums
        # Only a language model's fingerprint is independent of the old data.
        if not has_same_data and not self._is_language_model:
            raise InputError("The checkpoint was protected with other old data. To resume, give the same data.")
        if not is_same_model(saved["model"], self._replay.fingerprint):
            raise InputError(
                "The checkpoint was protected against another base model. To resume, give the trainer the model "
                "that it first had, and the checkpoint as resume_from_checkpoint."
            )
        if not has_same_data:
            warn(notice(Code.SAMPLES_CHANGED))
        self._progress = _Progress(**saved["progress"])
        self._schedule.boost = saved["boost"]


def _migrate_state(saved: dict[str, Any]) -> dict[str, Any]:
    """Bring a stored state to the current version."""
    if saved["format_version"] > _STATE_VERSION:
        raise InputError("The checkpoint was protected by a later version of Pentimento.")
    if saved["format_version"] == 1:  # It stores the replay effort, of which a value above 1 is a boost.
        progress = dict(saved["progress"])
        effort = progress.pop("dial")["effort"]
        return saved | {"progress": progress, "boost": effort if effort > 1 else None}
    return saved


def _describe_outcome(metrics: Mapping[str, float], drift_limit: float, n_steps: int) -> str:
    """Say what was kept, and what that cost."""
    sentences = [f"Drift on held-out samples is {metrics['drift']:.2f}, where {drift_limit:g} was allowed."]
    if "requests" in metrics:
        changes = f"Responses changed on {metrics['changed']} of {metrics['requests']} held-out prompts"
        if "in_new_form" in metrics:
            changes += f", and {metrics['in_new_form']} are in the fine-tuning format"
        sentences.append(changes + ".")
    sentences.append(
        f"That took replay in {metrics['replay_steps']} of {n_steps} steps, {metrics['replay_seconds']:.0f} of "
        f"training's {metrics['training_seconds']:.0f} seconds, and {metrics['sampling_seconds']:.0f} seconds of "
        "sampling."
    )
    return " ".join(sentences)
