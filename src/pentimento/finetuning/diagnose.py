"""From a pair of checkpoints and their data files to a diagnosis, whatever the kind of model."""

import functools
from collections.abc import Mapping
from functools import partial

import xarray as xr

from pentimento.common import InputError, Notice, Stretches
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.diagnosis import NEEDS_OLD_DATA, AnswerDiagnosis
from pentimento.finetuning.chat.hearing import can_answer
from pentimento.finetuning.chat.interview import Asking
from pentimento.finetuning.choice.writings import Writings
from pentimento.finetuning.decompose.embedders import diagnose_embedders
from pentimento.finetuning.decompose.predictors import diagnose_predictors
from pentimento.finetuning.decompose.steps import steps_summary
from pentimento.finetuning.metrics import metrics_for
from pentimento.finetuning.metrics.base import PooledMetric
from pentimento.finetuning.metrics.loss import Loss
from pentimento.finetuning.models.loading import count_added_tokens, release_model
from pentimento.finetuning.pair import CheckpointPair, Job
from pentimento.finetuning.save.base import Outcome
from pentimento.finetuning.tasks.base import PredictorKind


def diagnose_pair(
    job: Job, by_block: bool | None, asking: Asking, steps: Mapping[int, CheckpointPair | None], *, always_ask: bool
) -> tuple[Outcome, list[Notice]]:
    """Diagnose a pair. By default the view by block is given wherever it can be.

    `steps` are the run's checkpoints, or None where one diverged.
    """
    kind, chats = job.pair.kind, [each.name for each in job.new if each.chats]
    speaks, writes = can_answer(job, asking), kind.to_repair().text_score is not None
    if not job.old and (by_block or not speaks):
        raise InputError(f"{NEEDS_OLD_DATA}. {'--by-block' if speaks else kind.called.capitalize()} cannot do without.")
    if (obstacle := _against_blocks(job)) and by_block:
        raise InputError(f"--by-block (by_block=) does not apply to {obstacle}.")
    asks, others = (
        speaks and bool(always_ask or asking or chats or not job.old),
        {n: p for n, p in steps.items() if p and p != job.pair},
    )
    sizes = {"old answers": 100 * (asks or writes), "data": 200 * bool(job.old), "answers": 100 * (asks or writes)}
    stretches = Stretches(job.progress, sizes | {"steps": 100 * len(others)})
    job, texts, noticed = _begun(job)
    answers = AnswerDiagnosis.begun(job, asking, stretches.steps("old answers")(2)) if asks else None

    on_data = job._replace(progress=partial(stretches.advance, "data") if asks or writes or others else job.progress)
    result, notices = _on_data(on_data, not obstacle if by_block is None else by_block, job.cache)
    if texts:
        texts.hear("after", tuned := functools.cache(partial(job.pair.predictor, "after", job.old[0].probe_batch())))
        release_model(tuned)
        result = result.assign(written := texts.summary()).assign_attrs(written.attrs)
    if answers:
        result = xr.merge(
            [result, answers.of(job, job.cache, probing=True)],
            compat="no_conflicts",
            combine_attrs="no_conflicts",
            join="exact",
        )
        notices = answers.notices(job) + notices
    stretches.steps("answers")(1)()

    found = {number: result for number, pair in steps.items() if pair}
    step = stretches.steps("steps")(len(others))
    for number, pair in others.items():
        earlier, cache = job._replace(pair=pair, progress=None), job.cache / f"step {number}"
        found[number] = _on_data(earlier, False, cache)[0]
        found[number] = found[number].assign(answers.of(earlier, cache, probing=False)) if answers else found[number]
        step()
    terms = [metrics_for(each)[0].terms for each in (*job.old, *job.new)] or [Loss.terms]
    if steps:
        result = result.assign(over_run := steps_summary(found, [*steps], terms[0].unit)).assign_attrs(over_run.attrs)
    return Outcome(job, result.assign_attrs(terms[0].attributes(new=terms[-1]))), noticed + notices


def _against_blocks(job: Job) -> str | None:
    """What it is, if it has no view by block. That needs each weight's gradient, of a mean over examples."""
    if not isinstance(job.pair.kind, PredictorKind):
        return job.pair.kind.called
    if job.old and isinstance(metrics_for(job.old[0])[-1], PooledMetric):
        return "a ranking"
    return "an offloaded model" if job.pair.placement.room else None


def _begun(job: Job) -> tuple[Job, Writings | None, list[Notice]]:
    """With any labels from the old model, and what it writes if it is an encoder-decoder."""
    if not job.old or not isinstance(job.pair.kind, PredictorKind):
        return job, None, []
    job, notices = job.fill_labels(
        old := functools.cache(partial(job.pair.predictor, "before", job.old[0].probe_batch()))
    )
    if texts := Writings.of(job, job.old, job.new):
        texts.hear("before", old, new=count_added_tokens(*job.pair.configs) <= 0)
    release_model(old)
    return job, texts, notices


def _on_data(job: Job, by_block: bool, tuned: DiskCache) -> tuple[xr.Dataset, list[Notice]]:
    if not job.old:
        return xr.Dataset(), []
    if isinstance(kind := job.pair.kind, PredictorKind):
        return diagnose_predictors(job, kind, by_block, tuned)
    return diagnose_embedders(job, tuned)
