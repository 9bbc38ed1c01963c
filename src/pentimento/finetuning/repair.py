"""Repair a fine-tuned checkpoint, so that it forgets less and retains what it learned.

Only one model is in memory at a time. The base model is run first, and all that is needed of it is cached. The
fine-tuned model then takes on the weights of each candidate in turn.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr

from pentimento.common import InputError, Notice, Stages, format_list, notice
from pentimento.finetuning.chat.comparison import ResponseComparison, can_respond, make_lm, read_new_task
from pentimento.finetuning.chat.judge import EvalOptions
from pentimento.finetuning.chat.lm import LM, PROBE_BATCH, pack_if_supported
from pentimento.finetuning.chat.prompts import generate_short_prompts
from pentimento.finetuning.chat.task import NewTask
from pentimento.finetuning.config import DiagnosisConfig, RepairConfig
from pentimento.finetuning.data.corpus import Batch, Corpus, concatenate
from pentimento.finetuning.decompose.curves import uses_linear_probe
from pentimento.finetuning.distill import preferences, search
from pentimento.finetuning.distill.new_head import fit_old_task_head
from pentimento.finetuning.distill.reference import Reference
from pentimento.finetuning.distill.replay import ChatReplay, split_plain_data
from pentimento.finetuning.distill.retention import TaskRetention
from pentimento.finetuning.distill.scoring import BASE_NAME, FINETUNED_NAME, Scores, Split, Splits
from pentimento.finetuning.distill.select import Candidate, GenerationScores, Selector
from pentimento.finetuning.distill.summary import find_harmed_prompts, summarise_repair
from pentimento.finetuning.distill.texts import GeneratedTexts
from pentimento.finetuning.distill.train import Distiller, take_packed_tokens
from pentimento.finetuning.metrics.loss import PREFERENCES
from pentimento.finetuning.models.generation_config import add_eos_tokens
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.loading import count_added_tokens, get_vocab_size, release_model
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import FINETUNED, Blend, SaveDtypes, WeightVersions, store_base_weights
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import Job
from pentimento.finetuning.save.writers import Outcome
from pentimento.finetuning.skills.evaluate import SkillEvaluator

_STAGES = ("replay data", "base model", "merge", "distillation", "test")


class RepairGoal(NamedTuple):
    """What the user asks of a repair.

    Attributes:
        keep: The share of fine-tuning's gain on the new data that the repair must retain.
        scope: What belongs to a chat model's new task.
        budget: The multiple of the usual amount of replay and training.
        max_rank: The highest rank of the saved adapter.
    """

    keep: float
    scope: str
    budget: float
    max_rank: int | None


@torch.no_grad()
def repair(job: Job, goal: RepairGoal, options: EvalOptions, config: RepairConfig) -> tuple[Outcome, list[Notice]]:
    """Make candidates, select one, and test it. The caller saves the outcome.

    Args:
        options: The user's questions. They are never trained on, but a repair that does worse on them is not saved.
    """
    stages = Stages(job.progress, _STAGES)

    # 1. Load the base model, and get the replay data with that model's predictions on it.
    probe = job.old_data[0].make_trial_batch() if job.old_data else PROBE_BATCH
    load_base = functools.cache(functools.partial(job.pair.load_predictor, "before", probe))
    job, notices = job.fill_labels(load_base, repairing=True)
    base = _run_base_model(job, load_base, goal, options, config, stages)
    release_model(load_base)

    # 2. Load the fine-tuned model. A chat model responds to prompts of the new task.
    model, new_data, splits = _load_finetuned_model(job, base, goal.max_rank)
    if preferences.lowered_rejected_responses(splits, model.score):
        splits = preferences.as_preferences(splits)
    score = functools.partial(model.score, splits.validation)
    selector = Selector(splits.validation, score, goal.keep, config.selection)
    retention = None
    if base.chat:
        finetuned_lm = model.as_lm(selector.finetuned, is_chat=True)
        thinking_off = base.chat.find_thinking_off(new_data, finetuned_lm)
        if thinking_off:
            notices.append(notice(Code.TASK_WITHOUT_THINKING, switch=thinking_off.switches[0]))
        retention = TaskRetention.generate(
            finetuned_lm,
            base.chat.task_prompts,
            base.chat.borderline_prompts,
            splits,
            thinking_off,
            options.max_new_tokens,
            config,
            job.data_config.seed,
        )

    # 3. Make candidates on the train split, and select one on the validation split.
    distiller = _make_distiller(model, base, retention, splits, goal.budget, config, stages)
    if base.chat and retention:
        selector.score_generation = functools.partial(_score_responses, selector, model, base.chat, retention)
        selector.generate_once(selector.base)  # That runs no model, and the result shows its scores.
        selected = search.search_by_responses(selector, distiller, config)
    else:
        selected = _search_by_loss(selector, distiller, model, base, splits, config)

    # 4. Test it as it will be saved. If the test split shows harm, nothing is saved.
    step = stages.steps("test")(2)
    result, harmed = _test(selector, selected, model, base, splits.test)
    if harmed:
        selected = selector.finetuned
        result, _ = _test(selector, selected, model, base, splits.test)
        result.attrs["harm"] = format_list(harmed)
    if retention and selected is not selector.finetuned:
        result.update(retention.summarise(model.as_lm(selected, is_chat=True)))
    result.attrs["sampled"] = int(not job.old_data)
    step()

    # 5. A chat model is asked the skill suite, which decides nothing. A classifier gets heads for the old task.
    if base.skills:
        candidates = {"after": selector.finetuned, "repaired": selected}
        results = {
            name: base.skills.evaluate(model.as_lm(candidate, is_chat=True)) for name, candidate in candidates.items()
        }
        result.update(base.skills.summarise(results))
    heads: dict[str, LinearHead] = {}
    if base.head and job.old_data and uses_linear_probe(job.old_data[0]):
        heads, result["new_head"] = _fit_heads(model, selected, base.head, splits)
    step()

    if base.comparison:
        notices += base.comparison.notices()
    job = job._replace(old_data=list(splits.test.old), new_data=[new_data])
    if selected is selector.finetuned:
        return Outcome(job, result, heads=heads), notices
    model.load(selected.name, selected.blend)
    return Outcome(job, result, model.weights, heads, model.precision, selected.blend), notices


@dataclass(frozen=True)
class _BaseOutputs:
    """All that a repair needs of the base model, apart from its weights and scores, which are in the cache.

    Attributes:
        old_data: The user's old data, or the text that the base model sampled in its place.
        chat: The base model's own conversations, if it is a chat model that was fine-tuned on chats.
        reference: Its predictions on the train split of both.
        probe: The batch on which the fine-tuned model, given the base weights, is checked against the base model.
        comparison: A language model's responses to the test prompts and to the user's questions.
        skills: A chat model's responses to the skill suite.
        texts: An encoder-decoder's texts for the test split.
        head: Its head, if it is a classifier or if fine-tuning replaced the head.
    """

    old_data: list[Corpus]
    chat: ChatReplay | None
    reference: Reference
    probe: Batch
    comparison: ResponseComparison | None
    skills: SkillEvaluator | None
    texts: GeneratedTexts | None
    head: LinearHead | None


def _run_base_model(
    job: Job,
    load_base: Callable[[], Predictor],
    goal: RepairGoal,
    options: EvalOptions,
    config: RepairConfig,
    stages: Stages,
) -> _BaseOutputs:
    pair = job.pair
    lm = make_lm(pair, "before", load_base, job.cache / "responses/before") if can_respond(pair, options) else None
    task = read_new_task(job).with_scope(goal.scope)

    # Get the data to replay.
    stages.advance("replay data", 0, 1)
    chat = None
    if lm and lm.is_chat and job.new_data[0].has_prompts:
        chat = ChatReplay.generate(job, lm, task, options.max_new_tokens, config, goal.budget)
    if chat:
        assert lm is not None
        old_data = job.old_data
        probe = PROBE_BATCH
        splits = chat.split_data(job, job.new_data[0], lm)
        train_data = pack_if_supported(concatenate(splits.train.old), load_base())
    else:
        old_data = job.old_data or [_sample_old_data(job, load_base, stages)]
        probe = old_data[0].make_trial_batch()
        splits = split_plain_data(job, old_data, job.new_data[0])
        train_data = concatenate(splits.train.old)
    stages.finish("replay data")

    # Cache its predictions on the train split, and its scores on the other two.
    step = stages.steps("base model")(3)
    shared_vocab_size = get_vocab_size(pair.configs[1]) if count_added_tokens(*pair.configs) < 0 else None
    reference = Reference.load_or_compute(
        job.cache / "old data", train_data, load_base, config.top_k, shared_vocab_size
    )
    splits.validation.score_base_model(load_base)
    splits.test.score_base_model(load_base)
    step()

    # Generate what the report compares with.
    comparison = _start_comparison(job, lm, task, chat, options, config) if lm else None
    skills = SkillEvaluator.create(job, lm, options, config.skills, in_context=False) if lm else None
    texts = GeneratedTexts.create(job, splits.test.old, [splits.test.new])
    if texts:
        texts.generate("before", load_base, include_new=False)
    step()

    store_base_weights(load_base, probe, pair.make_store(job.cache))
    head = None
    if pair.labels_changed or (job.old_data and uses_linear_probe(job.old_data[0])):
        head = LinearHead.from_cache(job.cache, lambda: load_base().head, pair.device)
    step()
    return _BaseOutputs(old_data, chat, reference, probe, comparison, skills, texts, head)


def _sample_old_data(job: Job, load_base: Callable[[], Predictor], stages: Stages) -> Corpus:
    """Have a causal language model write text in place of old data. Any other kind of model is refused."""
    kind = job.pair.kind.as_predictor_kind()
    preprocessing = job.pair.preprocessing["before"]
    return kind.generate_replay_data(load_base, preprocessing, job.data_config, job.cache, stages.steps("replay data"))


def _start_comparison(
    job: Job, base_lm: LM, task: NewTask, chat: ChatReplay | None, options: EvalOptions, config: RepairConfig
) -> ResponseComparison | None:
    """Get a language model's responses to the test prompts and the user's questions, if there are any."""
    if chat:
        prompts = chat.prompts["test"]
    elif base_lm.is_chat:  # A chat model that is repaired by its loss need not get its responses back, so check them.
        n_prompts = round(config.chat.test_share * config.chat.n_prompts)
        prompts = generate_short_prompts(base_lm, n_prompts, task, config.prompts, job.data_config.seed)
    elif options.has_questions:
        prompts = []
    else:
        return None
    diagnosis_config = DiagnosisConfig(prompts=config.prompts, judge=config.judge)
    return ResponseComparison(job, base_lm, prompts, task, options, diagnosis_config, probe_own_prompts=False)


@dataclass(frozen=True)
class _CandidateModel:
    """The fine-tuned model, which takes on the weights of any candidate.

    Attributes:
        precision: The type in which each tensor will be saved.
        old_head: The base model's head, which is used on old data if fine-tuning replaced the head.
    """

    job: Job
    weights: WeightVersions
    precision: SaveDtypes
    old_head: LinearHead | None

    def load(self, name: str, blend: Blend) -> Predictor:
        """Load a candidate. A repair is rounded as it will be saved, so its scores are those of the saved model."""
        is_repair = name not in (BASE_NAME, FINETUNED_NAME)
        return self.weights.load_predictor(blend, self.precision if is_repair else None)

    def score(self, split: Split, name: str, blend: Blend) -> Scores:
        return split.score(name, functools.partial(self.load, name, blend), self.old_head)

    def loader(self, candidate: Candidate) -> Callable[[], Predictor]:
        """Return a function that loads a candidate at its first call. It must be used before another is loaded."""
        return functools.cache(functools.partial(self.load, candidate.name, candidate.blend))

    def as_lm(self, candidate: Candidate, is_chat: bool) -> LM:
        load = functools.partial(self.load, candidate.name, candidate.blend)
        lm = make_lm(self.job.pair, "after", load, self.job.cache / f"responses/{candidate.name}", is_chat)
        if candidate.name == FINETUNED_NAME:
            return lm
        # A repair is saved so that it stops where the new data's turns do.
        return replace(lm, generation_config=add_eos_tokens(lm.generation_config, self.job.new_data[0].stop_token_ids))


def _load_finetuned_model(job: Job, base: _BaseOutputs, max_rank: int | None) -> tuple[_CandidateModel, Corpus, Splits]:
    """Load the fine-tuned model. Return it with the new data and the splits, as that model reads them."""
    pair = job.pair
    predictor = pair.load_predictor("after", base.probe)
    new_data = pair.kind.as_predictor_kind().add_inferred_targets(
        job.new_data[0], predictor, pair.preprocessing["after"], job.data_config
    )
    if base.chat:
        splits = base.chat.split_data(job, new_data, make_lm(pair, "after", lambda: predictor, job.cache, is_chat=True))
    else:
        splits = split_plain_data(job, base.old_data, new_data)

    weights = WeightVersions.from_finetuned(
        predictor, base.probe, pair.make_store(job.cache), new_head=pair.labels_changed
    )
    weights.max_rank = max_rank
    if not weights.changed:
        raise InputError(f"{pair.before.name} and {pair.after.name} have the same weights, so nothing was forgotten.")
    old_head = base.head if pair.labels_changed else None
    return _CandidateModel(job, weights, weights.choose_save_dtypes(pair.after), old_head), new_data, splits


def _make_distiller(
    model: _CandidateModel,
    base: _BaseOutputs,
    retention: TaskRetention | None,
    splits: Splits,
    budget: float,
    config: RepairConfig,
    stages: Stages,
) -> Distiller:
    old_data = concatenate(splits.train.old)
    new_data = splits.train.new
    if retention:
        predictor = model.weights.predictor
        old_data = pack_if_supported(old_data, predictor)
        new_data = take_packed_tokens(new_data, round(budget * config.chat.new_train_tokens))
        new_data = pack_if_supported(concatenate([new_data, retention.train]), predictor)
    # The two models' chat templates may differ, but the responses that the reference belongs to are the same.
    old_reference = replace(base.reference, corpus=old_data)
    seed = model.job.data_config.seed
    trusts_labels = splits.validation.new.task != PREFERENCES
    return Distiller(
        model.weights, old_reference, new_data, model.old_head, base.probe, config, budget, seed, stages, trusts_labels
    )


def _search_by_loss(
    selector: Selector,
    distiller: Distiller,
    model: _CandidateModel,
    base: _BaseOutputs,
    splits: Splits,
    config: RepairConfig,
) -> Candidate:
    """Search by loss. An encoder-decoder's texts then decide."""
    job = model.job
    selected = search.search_by_loss(selector, distiller, config)
    if not base.texts:
        return selected

    # Texts vary much, so their old rows include those of the train split. That can only favour what was trained.
    old_rows = concatenate([*splits.validation.old, *splits.train.old])
    old_rows = old_rows.select(np.random.default_rng(job.data_config.seed).permutation(len(old_rows)))
    texts = GeneratedTexts.create(job._replace(cache=splits.validation.cache), [old_rows], [splits.validation.new])
    assert texts is not None
    finalists = search.pick_finalists(selector)
    selector.score_generation = functools.partial(_score_texts, model, texts)
    return search.search_by_texts(selector, finalists)


def _score_responses(
    selector: Selector, model: _CandidateModel, chat: ChatReplay, retention: TaskRetention, candidate: Candidate
) -> GenerationScores:
    """Mark the validation prompts whose responses changed, and the exact matches on old data that were lost."""
    if candidate is selector.base:
        is_changed = np.zeros(len(chat.validation.prompts))
    else:
        is_changed = chat.validation.find_changed(model.as_lm(candidate, is_chat=True))
    task_changed = 0.0
    if candidate not in (selector.base, selector.finetuned):
        task_changed = retention.share_changed(model.as_lm(candidate, is_chat=True))
    old_costs = np.concatenate([is_changed, *search.find_lost_exact_matches(selector, candidate)])
    return GenerationScores(old_costs, changed=float(is_changed.mean()), task_changed=task_changed)


def _score_texts(model: _CandidateModel, texts: GeneratedTexts, candidate: Candidate) -> GenerationScores:
    texts.generate(candidate.name, model.loader(candidate))
    old_costs, new_costs = texts.costs(candidate.name)
    return GenerationScores(old_costs, float(new_costs.mean()))


def _test(
    selector: Selector, selected: Candidate, model: _CandidateModel, base: _BaseOutputs, test: Split
) -> tuple[xr.Dataset, list[str]]:
    """Score the base, the fine-tuned and the selected model on the test split.

    Returns the result, and the data sets on which the selected model is clearly worse than the fine-tuned one.
    """
    finetuned = selector.finetuned
    scores = [model.score(test, candidate.name, candidate.blend) for candidate in (selector.base, finetuned, selected)]
    harmed = test.find_harmed(scores[2], scores[1])
    details = []

    responses = None
    if base.comparison:
        is_chat = base.comparison.is_chat
        responses = base.comparison.compare(model.as_lm(finetuned, is_chat), model.as_lm(selected, is_chat))
        harmed += find_harmed_prompts(responses, selector.keep)
        details.append(responses)

    if base.texts:
        base.texts.generate("before", model.loader(selector.base))
        base.texts.generate("after", model.loader(finetuned))
        if selected is finetuned:
            base.texts.texts["repaired"] = base.texts.texts["after"]
        else:
            base.texts.generate("repaired", model.loader(selected))
        harmed += base.texts.find_harmed()
        details.append(base.texts.summarise())

    result = summarise_repair(selector, selected, test, scores, responses if base.chat else None)
    for variables in details:
        result = result.assign(variables).assign_attrs(variables.attrs)
    return result, list(dict.fromkeys(harmed))


def _fit_heads(
    model: _CandidateModel, selected: Candidate, base_head: LinearHead, splits: Splits
) -> tuple[dict[str, LinearHead], xr.DataArray]:
    """Fit a head for the old task on the fine-tuned network, and on any repaired one. Return their test scores too."""
    heads = {}
    heads["after"], finetuned_scores = fit_old_task_head(model.load(FINETUNED_NAME, FINETUNED), base_head, splits)
    repaired_scores = finetuned_scores
    if selected.name != FINETUNED_NAME:
        repaired = model.load(selected.name, selected.blend)
        heads["repaired"], repaired_scores = fit_old_task_head(repaired, base_head, splits)
    base_scores = [np.nan] * len(splits.test.old)
    return heads, xr.DataArray([base_scores, finetuned_scores, repaired_scores], dims=("model", "data"))
