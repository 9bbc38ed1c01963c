"""Keep a Transformers `Trainer` from forgetting, by replay of the old model's own samples."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from pentimento.common import InputError, notice, warn
from pentimento.common.pytorch.state import eval_mode
from pentimento.common.resampling import Estimate, independent_mean
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.files import Data, Source, name_sources
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.sharded import ShardedPredictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.protection.dial import Dial
from pentimento.finetuning.protection.momentum import has_momentum, into_momentum
from pentimento.finetuning.protection.recall import Recall
from pentimento.finetuning.protection.replay import HeldAnswers
from pentimento.finetuning.protection.source import FORMAT_VERSION, is_same_model
from pentimento.finetuning.tasks.base import PredictorKind
from pentimento.finetuning.tasks.causal_lm import CausalLM
from pentimento.integrations.transformers.setups import Course, check_setup
from pentimento.integrations.transformers.studying import Study, studied
from pentimento.integrations.transformers.trainers import (
    get_base_model,
    kind_and_inputs,
    on_main,
    unwrap_model_for_eval,
    with_old_head,
)

_STATE = "pentimento.protect"
"""Its key in the part of a trainer's state that callbacks add to, which is saved with every checkpoint."""
_DRIFT, _CHAT_DRIFT = 0.25, 0.15
"""A chat model's drift is mostly answers that have taken the new form, so less is allowed."""
_FAR = 2
"""At so many times the allowed drift, the task is no longer spared: answers are replayed whole, into its gradient."""
_SHARE = 0.25
"""A step's replay has about this share of its tokens."""
_CHECKS = 0.3
"""The tokens that checks of drift may take, as a share of those trained on. They need no gradient."""


def protect(
    trainer: Trainer,
    old_data: Data | Sequence[Data] | None = None,
    *,
    drift: float | None = None,
    tokenizer: Any = None,
) -> None:
    """Have a trainer replay what its model does now, as often as it takes to keep that.

    Call it before `train`, also when resuming. What is kept is the trainer's model as it is now, with all that its
    adapters have learned. A causal language model writes samples to `_pentimento/replay.jsonl` in the trainer's
    `output_dir`, unless that file is there. A trainer does not upload that folder.

    `drift` and `replay_effort` are logged beside the loss, and the last entry of the log says what was kept and what
    that cost.

    Args:
        trainer: A `Trainer`, or one of TRL or Sentence Transformers, of any model that `diagnose_checkpoints` takes
            but an embedder, with or without LoRA.
        old_data: Files or rows, as for `diagnose_checkpoints`, which need no labels. A causal language model replays
            them beside its samples, and can do without.
        drift: How much is allowed, from 0 to 1. It is about the share of held-out samples that would go astray: the
            probability that has moved to tokens which the old model found unlikely, at each one's worst place. By
            default it is 0.15 for a chat model, and 0.25 for any other.
        tokenizer: The tokenizer or processor, if the trainer has none.

    Raises:
        InputError: If this set-up cannot be protected.
    """
    if drift is not None and (isinstance(drift, bool) or not isinstance(drift, Real) or not 0 < float(drift) <= 1):
        raise InputError(f"drift must be a share above 0 and at most 1, such as 0.25, and not {drift!r}.")
    check_setup(trainer)
    if any(isinstance(each, Protection) for each in trainer.callback_handler.callbacks):
        raise InputError("This trainer is protected already.")
    protection = Protection(trainer, drift, name_sources(old_data, "old data"), tokenizer)
    trainer.callback_handler.callbacks.insert(0, protection)  # First, so that those that report see what it logs.


@dataclass
class _Progress:
    """All that a checkpoint must hold. `seconds` went on replay and checks, of `training_seconds` in all."""

    dial: Dial = field(default_factory=Dial)
    drift: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    training_seconds: float = 0.0


class Protection(TrainerCallback):
    """Replay's gradient is taken before the step's own batches. Unless it goes into Adam's momentum, they add to it."""

    def __init__(self, trainer: Any, allowed: float | None, old: Mapping[str, Source], tokenizer: Any) -> None:
        start, (kind, preprocessing, self._view) = (
            time.perf_counter(),
            with_old_head(trainer, *kind_and_inputs(trainer, tokenizer)),
        )
        if not isinstance(kind, PredictorKind):
            raise InputError("An embedder cannot be protected. Repair it once it is trained.")
        self._trainer, self._speaks = trainer, isinstance(kind, CausalLM)
        if not old and not self._speaks:
            raise InputError(
                f"{kind.called.capitalize()} cannot write samples, as a causal language model does. Give some of its "
                "old inputs, which need no labels: protect(trainer, old_data)."
            )
        course = Course.of(trainer, self._speaks)
        self._answers: HeldAnswers | None = None

        def study() -> Study:
            found, answers = studied(trainer, self._view, kind, preprocessing, old, course, DiskCache.temporary(self))
            self._answers = answers
            return found

        self._study = on_main(trainer, study)
        replay, steered = self._study.replay, self._study.replay.steered.corpus
        self._allowed = float(allowed or (_CHAT_DRIFT if replay.chats else _DRIFT))
        in_step = course.in_step * (course.length if self._speaks else replay.tokens)
        self._count = max(replay.count(_SHARE * in_step), trainer.args.world_size if trainer.is_fsdp_enabled else 0)
        self._interval = int(np.clip(steered.tokens / (_CHECKS * in_step), 2, 10))
        self._now, self._clock, self._sampling = _Progress(), start, time.perf_counter() - start
        self._predictor = self._as_it_trains()

    def _as_it_trains(self) -> Predictor:
        if place := self._study.place:
            return ShardedPredictor.of(self._trainer.model, get_base_model(self._trainer), place, self._study.probe)
        with unwrap_model_for_eval(self._trainer) as model:
            return Predictor.from_model(self._view(model), self._study.probe, "the model")

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._now, self._clock = _Progress(), time.perf_counter()
        if saved := state.stateful_callbacks.get(_STATE):
            if saved["format_version"] > FORMAT_VERSION:
                raise InputError("The checkpoint was protected by a later version of Pentimento.")
            same_data = saved["samples"] == self._study.checksums  # Others' marks are taken on their old data.
            if not (self._speaks or same_data):
                raise InputError("The checkpoint was protected with other old data. To resume, give the same data.")
            if not is_same_model(saved["model"], self._study.model):
                raise InputError(
                    "The checkpoint was protected against another old model. To resume, give the trainer the model "
                    "that it first had, and the checkpoint as resume_from_checkpoint."
                )
            if not same_data:
                warn(notice(Code.SAMPLES_CHANGED))
            self._now = _Progress(**saved["progress"] | {"dial": Dial(**saved["progress"]["dial"])})

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if not (weight := self._now.dial.weight()):
            return
        start, accelerator = time.perf_counter(), self._trainer.accelerator
        weight *= self._study.replay.weight
        weight *= args.world_size * accelerator.gradient_accumulation_steps  # The trainer divides by both.
        far = self._now.drift > _FAR * self._allowed
        drawn = self._study.replay.drawn(self._now.steps * self._count, self._count, args.seed, whole=far)
        with eval_mode(get_base_model(self._trainer)), torch.enable_grad(), accelerator.autocast():
            drawn.teach(self._predictor, self._mine, lambda loss: accelerator.backward(weight * loss))
        optimiser = getattr(self._trainer.optimizer, "optimizer", self._trainer.optimizer)
        if self._speaks and not far and not self._trainer.is_fsdp_enabled and has_momentum(optimiser):
            pooled = partial(accelerator.reduce, reduction="mean") if args.world_size > 1 else None
            scale = accelerator.scaler.get_scale() if accelerator.scaler else 1.0
            into_momentum(optimiser, args.max_grad_norm or 0, scale, pooled)
        self._now.steps += 1
        self._now.seconds += time.perf_counter() - start

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        now = self._now
        if state.global_step % self._interval == 0 and state.global_step < state.max_steps:
            start = time.perf_counter()
            now.drift = self._drift(self._study.replay.steered).value.item()
            now.dial.turn(float(np.nan_to_num(now.drift, nan=1)), self._allowed)
            now.seconds += time.perf_counter() - start
        earlier, self._clock = self._clock, time.perf_counter()
        now.training_seconds += self._clock - earlier
        known = {"format_version": FORMAT_VERSION, "model": self._study.model, "samples": self._study.checksums}
        state.stateful_callbacks[_STATE] = known | {"progress": asdict(now)}

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **given: Any) -> None:
        if "loss" in given["logs"] and state.global_step >= self._interval:
            for each in (given["logs"], state.log_history[-1]):
                each |= {"drift": self._now.drift, "replay_effort": self._now.dial.effort}

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        now, drift = self._now, self._drift(self._study.replay.reported)
        with unwrap_model_for_eval(self._trainer):
            answers = self._answers.counts(replace(self._predictor)) if self._answers else {}
        found = {"drift": drift.value.item(), "replay_steps": now.steps, "sampling_seconds": self._sampling}
        found |= {"replay_seconds": now.seconds, "training_seconds": now.training_seconds} | answers
        self._trainer.log({f"protection_{key}": each for key, each in found.items()})
        self._trainer.accelerator.print(_closing_words(found, self._allowed, state.global_step))
        if not drift.interval()[0, 0] <= self._allowed:
            warn(notice(Code.DRIFT_EXCEEDED, drift=drift.value.item(), allowed=self._allowed))

    @property
    def _mine(self) -> slice:
        """This process's share of some examples."""
        return slice(self._trainer.args.process_index, None, self._trainer.args.world_size)

    def _drift(self, recall: Recall) -> Estimate:
        """The same in every process."""
        accelerator, sums = self._trainer.accelerator, np.zeros(len(recall.corpus))
        with unwrap_model_for_eval(self._trainer):
            if self._study.place:  # Each must run the model as often as the others.
                return independent_mean(recall.drifts(replace(self._predictor)))
            sums[self._mine] = recall.select(range(len(sums))[self._mine]).drifts(replace(self._predictor))
        total = accelerator.reduce(torch.tensor(sums, dtype=torch.float32, device=accelerator.device), "sum")
        return independent_mean(total.double().cpu().numpy())


def _closing_words(found: dict[str, float], allowed: float, steps: int) -> str:
    said = f"Drift on held-out samples is {found['drift']:.2f}, where {allowed:g} was allowed."
    if "requests" in found:
        said += f" Of {found['requests']} held-out answers, {found['changed']} changed"
        said += f", and {found['in_new_form']} took the new data's form." if "in_new_form" in found else "."
    return (
        f"{said} That took replay in {found['replay_steps']} of {steps} steps, {found['replay_seconds']:.0f} of "
        f"training's {found['training_seconds']:.0f} seconds, and {found['sampling_seconds']:.0f} seconds of sampling."
    )
