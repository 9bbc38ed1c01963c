"""From a checkpoint to the samples that protect it, for any trainer."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from pentimento.checkpoints.answers.hearing import PROBE
from pentimento.checkpoints.answers.requests import NewTask
from pentimento.checkpoints.data.files import Source
from pentimento.checkpoints.kinds.language import LanguageModel
from pentimento.checkpoints.notices import Code
from pentimento.checkpoints.pair import Pair
from pentimento.checkpoints.protection.samples import LENGTH, TEXT_LENGTH, Row, Sampler
from pentimento.checkpoints.work import Work
from pentimento.core import InputError, Notice, PathLike, Progress, notice


def samples_of(
    model: PathLike,
    new: Mapping[str, Source],
    count: int,
    length: int | None,
    seed: int,
    device: str | None,
    progress: Progress | None,
) -> tuple[list[Row], list[Notice]]:
    pair = Pair.find(model, model, device)
    if not isinstance(pair.kind, LanguageModel):
        raise InputError(f"{model} is {pair.kind.called}, and only a causal language model writes samples.")
    how = pair.kind.sampling([*pair.configs], seed=seed)
    corpora = pair.read("before", new, how)
    notices = [*pair.before.notices, *(each for corpus in corpora for each in corpus.notices)]
    with tempfile.TemporaryDirectory(prefix="pentimento-") as folder:
        predictor = pair.predictor("before", PROBE)
        sampler = Sampler(predictor, pair.takes["before"], Work(Path(folder)))
        if not sampler.chats:
            return sampler.texts(count, min(length or TEXT_LENGTH, how.context), how, progress), notices
        near = [each for corpus in corpora for each in NewTask.of(corpus, sampler.respondent.template).requests]
        notices += [] if near else [notice(Code.NO_NEAR_SAMPLES)]
        return sampler.conversations(count, near, length or LENGTH, seed, progress), notices
