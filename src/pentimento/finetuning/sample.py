"""From a checkpoint to the samples that protect it, for any trainer."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from pentimento.common import InputError, Notice, PathLike, Progress, notice
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.hearing import PROBE
from pentimento.finetuning.chat.requests import NewTask
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import CheckpointPair
from pentimento.finetuning.protection.samples import TEXT_LENGTH, Row, Sampler
from pentimento.finetuning.tasks.causal_lm import CausalLM

RESPONSE_TOKENS = 256


def samples_of(
    model: PathLike,
    new: Mapping[str, Source],
    count: int,
    length: int | None,
    unfinished: bool,
    seed: int,
    device: str | None,
    progress: Progress | None,
) -> tuple[list[Row], list[Notice]]:
    """Have a model write its own conversations or text.

    Responses that do not end within `length` tokens are dropped unless `unfinished` is set, since a trainer that
    learns them would learn to stop early.
    """
    pair = CheckpointPair.find(model, model, device)
    if not isinstance(pair.kind, CausalLM):
        raise InputError(f"{model} is {pair.kind.called}, and only a causal language model writes samples.")
    data_config = pair.kind.make_data_config([*pair.configs], seed=seed)
    corpora = pair.read("before", new, data_config)
    notices = [each for corpus in corpora for each in corpus.notices]
    with tempfile.TemporaryDirectory(prefix="pentimento-") as folder:
        predictor = pair.predictor("before", PROBE)
        sampler = Sampler(predictor, pair.preprocessing["before"], DiskCache(Path(folder)))
        if not sampler.chats:
            return sampler.texts(count, min(length or TEXT_LENGTH, data_config.context), data_config, progress), notices
        near = [each for corpus in corpora for each in NewTask.of(corpus, sampler.respondent.template).requests]
        if corpora and not near:
            notices.append(notice(Code.NO_NEAR_SAMPLES))
        limit = length or RESPONSE_TOKENS
        rows = sampler.conversations(count, near, limit, seed, progress)
    kept = [row for row in rows if unfinished or row["finished"]]
    if not kept:
        raise InputError(f"None of the model's {len(rows)} responses ended within {limit} tokens. Raise --tokens.")
    return kept, notices
