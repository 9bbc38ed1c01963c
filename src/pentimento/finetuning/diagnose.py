"""Diagnose a pair of checkpoints, of any kind of model: what fine-tuning cost it, and why."""

import functools
from collections.abc import Mapping

import xarray as xr

from pentimento.common import InputError, Notice, Stages
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.comparison import can_respond
from pentimento.finetuning.chat.judge import EvalOptions
from pentimento.finetuning.config import DiagnosisConfig
from pentimento.finetuning.decompose.embedders import diagnose_embedders
from pentimento.finetuning.decompose.predictors import diagnose_predictors
from pentimento.finetuning.decompose.steps import summarise_steps
from pentimento.finetuning.diagnose_responses import NEEDS_OLD_DATA, ResponseDiagnosis
from pentimento.finetuning.distill.texts import GeneratedTexts
from pentimento.finetuning.metrics import get_metrics
from pentimento.finetuning.metrics.base import PooledMetric
from pentimento.finetuning.metrics.loss import Loss
from pentimento.finetuning.models.loading import count_added_tokens, release_model
from pentimento.finetuning.pair import CheckpointPair, Job
from pentimento.finetuning.save.writers import Outcome
from pentimento.finetuning.tasks.base import PredictorKind


def diagnose(
    job: Job,
    options: EvalOptions,
    config: DiagnosisConfig,
    checkpoints: Mapping[int, CheckpointPair | None],
    *,
    by_block: bool | None,
    always_ask: bool,
) -> tuple[Outcome, list[Notice]]:
    """Compare the models' responses, and decompose their loss on old data. Each is done where it applies.

    Args:
        checkpoints: A training run's checkpoints by step, or None where one diverged. It is empty for a single pair.
        by_block: Whether to find the blocks that did the damage. By default that is done wherever it can be.
        always_ask: Compare a language model's responses even where old data alone would do.
    """
    is_language_model = can_respond(job.pair, options)
    if not job.old_data and (by_block or not is_language_model):
        needed_by = "--by-block" if is_language_model else job.pair.kind.name_with_article.capitalize()
        raise InputError(f"{needed_by} needs old data. {NEEDS_OLD_DATA}.")
    by_block = _resolve_by_block(job, by_block)
    has_chats = any(corpus.has_prompts for corpus in job.new_data)
    asks = is_language_model and (always_ask or options.has_questions or has_chats or not job.old_data)
    other_checkpoints = {step: pair for step, pair in checkpoints.items() if pair and pair != job.pair}
    is_stage_run = {
        "base model's responses": asks,
        "decomposition": bool(job.old_data),
        "fine-tuned model's responses": asks,
        "other checkpoints": bool(other_checkpoints),
    }
    stages = Stages(job.progress, [name for name, is_run in is_stage_run.items() if is_run])

    # First, everything that the base model generates.
    job, texts, notices = _run_base_model_on_old_data(job)
    responses = None
    if asks:
        step = stages.steps("base model's responses")(3)
        responses = ResponseDiagnosis.run_base_model(job, options, config, step)
        step()

    decomposition_job = job._replace(progress=functools.partial(stages.advance, "decomposition"))
    result, decomposition_notices = _decompose(decomposition_job, by_block, job.cache)

    # Then everything that the fine-tuned model generates.
    if texts:
        load_finetuned = functools.cache(
            functools.partial(job.pair.load_predictor, "after", job.old_data[0].make_trial_batch())
        )
        texts.generate("after", load_finetuned)
        release_model(load_finetuned)
        result = _with_variables(result, texts.summarise())
    if responses:
        compared = responses.run_finetuned_model(job, job.cache, is_brief=False)
        result = xr.merge([result, compared], compat="no_conflicts", combine_attrs="no_conflicts", join="exact")
        notices += responses.notices(job)
    if asks:
        stages.finish("fine-tuned model's responses")

    terms = [get_metrics(corpus)[0].terms for corpus in (*job.old_data, *job.new_data)] or [Loss.terms]
    if checkpoints:
        by_step = {step_number: result for step_number, pair in checkpoints.items() if pair}
        step = stages.steps("other checkpoints")(len(other_checkpoints))
        for step_number, pair in other_checkpoints.items():
            step_job = job._replace(pair=pair, progress=None)
            by_step[step_number] = _diagnose_briefly(step_job, responses, job.cache / f"step {step_number}")
            step()
        over_run = summarise_steps(by_step, list(checkpoints), terms[0].unit, config.best_step_keep)
        result = _with_variables(result, over_run)

    result = result.assign_attrs(terms[0].attributes(new=terms[-1]))
    return Outcome(job, result), notices + decomposition_notices


def _resolve_by_block(job: Job, by_block: bool | None) -> bool:
    """Decide on the view by block. It needs each weight's gradient, of a loss that is a mean over examples."""
    if not isinstance(job.pair.kind, PredictorKind):
        obstacle = job.pair.kind.name_with_article
    elif job.old_data and isinstance(get_metrics(job.old_data[0])[-1], PooledMetric):
        obstacle = "a ranking"
    elif job.pair.placement.max_memory:
        obstacle = "an offloaded model"
    else:
        return by_block is None or by_block
    if by_block:
        raise InputError(f"--by-block (by_block=) does not apply to {obstacle}.")
    return False


def _run_base_model_on_old_data(job: Job) -> tuple[Job, GeneratedTexts | None, list[Notice]]:
    """Have the base model label any unlabelled old data, and generate its texts if it is an encoder-decoder."""
    if not job.old_data or not isinstance(job.pair.kind, PredictorKind):
        return job, None, []
    load_base = functools.cache(
        functools.partial(job.pair.load_predictor, "before", job.old_data[0].make_trial_batch())
    )
    job, notices = job.fill_labels(load_base)
    texts = GeneratedTexts.create(job, job.old_data, job.new_data)
    if texts:
        texts.generate("before", load_base, include_new=count_added_tokens(*job.pair.configs) <= 0)
    release_model(load_base)
    return job, texts, notices


def _decompose(job: Job, by_block: bool, finetuned_cache: DiskCache) -> tuple[xr.Dataset, list[Notice]]:
    """Decompose the loss on old data into misalignment, deformation and true forgetting."""
    if not job.old_data:
        return xr.Dataset(), []
    if isinstance(job.pair.kind, PredictorKind):
        return diagnose_predictors(job, job.pair.kind, by_block, finetuned_cache)
    return diagnose_embedders(job, finetuned_cache)


def _diagnose_briefly(job: Job, responses: ResponseDiagnosis | None, cache: DiskCache) -> xr.Dataset:
    """Measure only the gain and the forgetting of one more checkpoint."""
    result, _ = _decompose(job, False, cache)
    if responses:
        result = result.assign(responses.run_finetuned_model(job, cache, is_brief=True))
    return result


def _with_variables(result: xr.Dataset, more: xr.Dataset) -> xr.Dataset:
    return result.assign(more).assign_attrs(more.attrs)
