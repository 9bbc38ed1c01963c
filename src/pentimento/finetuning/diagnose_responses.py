"""The diagnosis of a language model's responses, with one of the two models in memory at a time."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import xarray as xr

from pentimento.common import InputError, Notice, notice
from pentimento.finetuning.cache import DiskCache, Tensors
from pentimento.finetuning.chat.comparison import ResponseComparison, check_stop_tokens, make_lm, read_new_task
from pentimento.finetuning.chat.judge import EvalOptions
from pentimento.finetuning.chat.lm import PROBE_BATCH, pack_if_supported
from pentimento.finetuning.chat.prompts import generate_short_prompts
from pentimento.finetuning.config import DiagnosisConfig
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.decompose.summary import summarise_new_data
from pentimento.finetuning.distill.scoring import EXACT_MATCH, has_exact_answers, score_corpus
from pentimento.finetuning.metrics.loss import Loss
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.loading import count_added_tokens, release_model
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import Job
from pentimento.finetuning.skills.evaluate import SkillEvaluator
from pentimento.finetuning.skills.recovery import SkillRecovery

NEEDS_OLD_DATA = "Give --old-data (old_data=), a file of examples on which the base model did well"


@dataclass(frozen=True)
class ResponseDiagnosis:
    """The base model's half of a diagnosis, which any number of fine-tuned checkpoints can be compared with.

    Attributes:
        skills, skill_recovery: A chat model's responses to the skill suite, and the means to help another with it.
        new_sample: The part of the new data on which both models are scored here.
        base_scores: The base model's scores on it, unless that model lacks some of its tokens.
    """

    comparison: ResponseComparison
    skills: SkillEvaluator | None
    skill_recovery: SkillRecovery | None
    new_sample: Corpus | None
    base_scores: Tensors | None

    @classmethod
    def run_base_model(
        cls, job: Job, options: EvalOptions, config: DiagnosisConfig, step: Callable[[], None]
    ) -> "ResponseDiagnosis | None":
        """Have the base model write prompts and respond. Return None if there is nothing to ask.

        `step` is called once the prompts are written, and again once the skill suite has been asked.
        """
        load_base = functools.cache(functools.partial(job.pair.load_predictor, "before", PROBE_BATCH))
        base_lm = make_lm(job.pair, "before", load_base, job.cache / "responses/before")
        task = read_new_task(job)
        prompts = []
        if base_lm.is_chat:
            prompts = generate_short_prompts(base_lm, config.n_prompts, task, config.prompts, job.data_config.seed)
        if len(prompts) < config.min_prompts:
            prompts = []
        step()

        skills = SkillEvaluator.create(job, base_lm, options, config.skills, in_context=True)
        step()
        if not prompts and not options.has_questions and not (skills and skills.has_skills):
            release_model(load_base)
            if job.old_data:
                return None
            raise InputError(
                f"{job.pair.before.name} does not write conversations. {NEEDS_OLD_DATA}, or give --questions."
            )
        comparison = ResponseComparison(job, base_lm, prompts, task, options, config, probe_own_prompts=True)
        skill_recovery = None
        if skills:
            base_head = LinearHead.from_cache(job.cache, lambda: load_base().head, job.pair.device)
            skill_recovery = SkillRecovery(skills, base_lm, base_head, config.hint_tokens)

        # With old data, the decomposition measures the new loss, and only exact match on chats is left to do here.
        new_sample = None
        base_scores = None
        if job.new_data and (job.new_data[0].has_prompts or not job.old_data):
            new_sample = job.new_data[0].take_tokens(config.new_tokens)
            if count_added_tokens(*job.pair.configs) <= 0:
                base_scores = _score_new_sample(load_base, new_sample, job.cache / "before")
        release_model(load_base)
        return cls(comparison, skills, skill_recovery, new_sample, base_scores)

    def run_finetuned_model(self, job: Job, cache: DiskCache, *, is_brief: bool) -> xr.Dataset:
        """Compare the job's fine-tuned model with the base model.

        Unless `is_brief`, it is also asked the skill suite, and what it still knows of all that it lost.
        """
        load_finetuned = functools.cache(functools.partial(job.pair.load_predictor, "after", PROBE_BATCH))
        lm = make_lm(job.pair, "after", load_finetuned, cache / "responses/after", self.comparison.is_chat)
        result = self.comparison.compare(lm, probe=not is_brief)
        if self.skills and self.skill_recovery and not is_brief:
            skill_result = self.skills.evaluate(lm)
            recovered = self.skill_recovery.recover(lm, skill_result)
            result.update(self.skills.summarise({"after": skill_result}, recovered))

        if self.new_sample:
            scores = _score_new_sample(load_finetuned, self.new_sample, cache / "after")
            if has_exact_answers(scores):
                base_exact_match = float(self.base_scores[EXACT_MATCH].mean()) if self.base_scores else np.nan
                result["exact"] = ("model", [base_exact_match, float(scores[EXACT_MATCH].mean())])
            if self.base_scores and not job.old_data:
                base_losses = self.base_scores[Loss.key].numpy()
                losses = scores[Loss.key].numpy()
                result.update(summarise_new_data(base_losses, losses, self.new_sample, Loss(), job.data_config.seed))
        release_model(load_finetuned)
        return result

    def notices(self, job: Job) -> list[Notice]:
        notices = self.comparison.notices()
        if self.comparison.is_chat:
            notices += check_stop_tokens(job.pair)
        if self.new_sample is not None and self.base_scores is None and not job.old_data:
            notices.append(notice(Code.GAIN_UNKNOWN))
        return notices


def _score_new_sample(load: Callable[[], Predictor], sample: Corpus, cache: DiskCache) -> Tensors:
    def compute() -> Tensors:
        predictor = load()
        return score_corpus(predictor, pack_if_supported(sample, predictor), [Loss()])

    return cache.get_or_compute("new sample", compute)
