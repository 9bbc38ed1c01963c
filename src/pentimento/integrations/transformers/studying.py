"""All that protection takes from the old model, before training starts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pentimento.common import notice, said_once, warn
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.hearing import PROBE
from pentimento.finetuning.chat.requests import NewTask
from pentimento.finetuning.chat.respondent import key_of, packed
from pentimento.finetuning.data.corpus import BATCH_TOKENS, Batch, Corpus
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.language import read_language_data
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.sharded import HeadLocation
from pentimento.finetuning.notices import Code
from pentimento.finetuning.protection.replay import HeldAnswers, Replay
from pentimento.finetuning.protection.samples import LENGTH, TEXT_LENGTH, Row, Sampler
from pentimento.finetuning.protection.source import FILE, FOLDER, samples_in, signature
from pentimento.finetuning.tasks.base import PredictorKind
from pentimento.finetuning.tasks.causal_lm import CausalLM
from pentimento.integrations.transformers.setups import Course, old_model
from pentimento.integrations.transformers.trainers import unwrap_model_for_eval

_SAMPLES = (256, 2048)
"""The fewest and the most that are written. In between, each row trained on has a conversation, or half a text."""
_READ_TOKENS = 2**19


class Study(NamedTuple):
    """`model` and `checksums` tell the old model and the data from others. `place` is there under FSDP."""

    replay: Replay
    probe: Batch
    model: list[float]
    checksums: list[int]
    place: HeadLocation | None


def studied(
    trainer: Any,
    view: Callable[[Any], Any],
    kind: PredictorKind,
    preprocessing: Preprocessing,
    data: Mapping[str, Source],
    course: Course,
    cache: DiskCache,
) -> tuple[Study, HeldAnswers | None]:
    """`view` takes the trainer's model to the one of that `kind`, with the old head."""
    data_config, speaks, held = (
        kind.make_data_config([preprocessing.config], seed=trainer.args.seed),
        isinstance(kind, CausalLM),
        None,
    )
    data_config = (
        replace(data_config, context=min(max(course.length, LENGTH), data_config.context)) if speaks else data_config
    )
    corpora, place = kind.read_all(data, data_config, preprocessing), None
    probe = PROBE if speaks else corpora[0].probe_batch()
    with old_model(trainer) as model:
        old = Predictor.from_model(view(model), probe, "the model")
        corpora = [
            kind.fill_labels(e, lambda: old, preprocessing, data_config, cache / f"old {at}")
            for at, e in enumerate(corpora)
        ]
        mark = signature(old, None if speaks else probe)
        if speaks:
            sampler = Sampler(old, preprocessing, cache)
            new = _new_task(course, sampler, data_config)
            corpora.insert(0, _samples(trainer, sampler, course, new, data_config, mark))
            held = None if trainer.is_fsdp_enabled else HeldAnswers.of(corpora[0], sampler, new)
        replay = Replay.of(corpora, old, _in_rows if speaks else lambda corpus, _: corpus, speaks and sampler.chats)
    if trainer.is_fsdp_enabled:
        with unwrap_model_for_eval(trainer) as model:
            place = HeadLocation.of(Predictor.from_model(model, probe, "the model"))
    for finding in said_once(
        e for corpus in corpora for e in corpus.notices if e.code is not Code.LABELLED_BY_OLD_MODEL
    ):
        warn(finding)
    return Study(replay, probe, mark, [each.checksum for each in corpora], place), held


def _in_rows(corpus: Corpus, old: Predictor) -> Corpus:
    """A GPU takes about as long over a short row as over a full batch."""
    return packed(corpus, old, BATCH_TOKENS) if old.model.device.type == "cuda" else packed(corpus, old)


def _new_task(course: Course, sampler: Sampler, data_config: DataConfig) -> NewTask:
    """Rows with images are read as they were given, since their tokens do not hold those."""
    if sampler.chats and course.pictured:
        corpus = read_language_data(
            course.pictured, "the training data", sampler.preprocessing, replace(data_config, max_tokens=_READ_TOKENS)
        )
        return NewTask.of(corpus, sampler.respondent.template)
    return NewTask.in_tokens(course.rows if sampler.chats else [], sampler.respondent.template)


def _samples(
    trainer: Any, sampler: Sampler, course: Course, new: NewTask, data_config: DataConfig, mark: list[float]
) -> Corpus:
    count, folder = int(np.clip(course.in_all // (1 if sampler.chats else 2), *_SAMPLES)), Path(trainer.args.output_dir)

    def write() -> list[Row]:
        trainer.accelerator.print(f"The old model is writing up to {count:,} samples to {folder / FOLDER / FILE}.")
        if not sampler.chats:
            return sampler.texts(count, min(data_config.context, TEXT_LENGTH), data_config)
        if not new.requests:
            warn(notice(Code.NO_NEAR_SAMPLES))
        return sampler.conversations(count, new.requests, LENGTH, data_config.seed)

    file = samples_in(folder, mark, key_of([course.rows, data_config.seed, count]), write)
    return CausalLM().read_all({FILE: file}, replace(data_config, max_tokens=_READ_TOKENS), sampler.preprocessing)[0]
