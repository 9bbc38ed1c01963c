"""From a pair of checkpoints and their data files to a repaired checkpoint, with one model in memory."""

import functools
from functools import partial

import numpy as np
import torch
import xarray as xr

from pentimento.common import InputError, Notice, listed
from pentimento.finetuning.chat.hearing import PROBE, Heard, Hearing, can_answer
from pentimento.finetuning.chat.interview import Asking
from pentimento.finetuning.chat.repair import RESPONSE_TOKENS, ByAnswers, repair_by_answers
from pentimento.finetuning.choice.heads import new_head
from pentimento.finetuning.choice.routes import ByLoss, Route
from pentimento.finetuning.choice.scoring import AFTER, BEFORE, HeldOut, Parts, Scores
from pentimento.finetuning.choice.search import Candidate, Search
from pentimento.finetuning.choice.summary import repair_summary, worse_answers
from pentimento.finetuning.choice.writings import Writings
from pentimento.finetuning.data.corpus import concatenate
from pentimento.finetuning.decompose.curves import uses_linear_probe
from pentimento.finetuning.distill.base import Fitting
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.loading import release_model
from pentimento.finetuning.models.weights import BASE, FINETUNED, Blend, Precision, WeightVersions, store_base_weights
from pentimento.finetuning.pair import Job
from pentimento.finetuning.save.base import Outcome

_CHECKED_PROMPTS = 64


@torch.no_grad()
def repair_pair(job: Job, keep: float, max_rank: int | None, asking: Asking) -> tuple[Outcome, list[Notice]]:
    """A chat model that was tuned on chats is repaired by its answers, and any other model by its loss."""
    pair, kind, store = job.pair, job.pair.kind.to_repair(), job.pair.store(job.cache)

    # First all that needs the old model itself.
    before = functools.cache(partial(pair.predictor, "before", job.old[0].probe_batch() if job.old else PROBE))
    job, notices = job.fill_labels(before, repairing=True)
    _, old, (new,), data_config, cache, _ = job
    hearing = Hearing(job, asking, before) if can_answer(job, asking) else None
    talks = ByAnswers.of(hearing) if hearing else None
    route: Route = talks or ByLoss(job, kind)
    parts = route.ask_old_model(before)
    probe = route.probe
    parts.choose.score_old_model(before)
    parts.report.score_old_model(before)
    if texts := Writings.of(job, parts.report.old, [parts.report.new]):
        texts.hear("before", before, new=False)
    heard = None
    if hearing and talks:
        heard = hearing.begin(talks.interview("report", asking), probes_written=False)
    elif hearing and (hearing.chats or asking):  # A repair by loss need not restore responses, so they are checked.
        interview = hearing.interview(hearing.written(_CHECKED_PROMPTS), asking, asking.length or RESPONSE_TOKENS)
        heard = hearing.begin(interview, probes_written=False)
    store_base_weights(before, probe, store)
    relabelled, probed = pair.relabelled, bool(old) and uses_linear_probe(old[0])
    old_head = LinearHead.kept(cache, lambda: before().head, pair.device) if probed or relabelled else None
    release_model(before)
    route.stretches.advance("old model", 1, 1)

    after = pair.predictor("after", probe)
    new = kind.as_trained(new, after, pair.preprocessing["after"], data_config)
    parts = route.parts(new, after)
    weights = WeightVersions.of(after, probe, store, new_head=relabelled)
    weights.max_rank = max_rank
    if not weights.changed:
        raise InputError(f"{pair.before.name} and {pair.after.name} have the same weights, so nothing was forgotten.")
    data, saved = {"old": concatenate(parts.fit.old), "new": parts.fit.new}, weights.precision(pair.after)
    fitting = Fitting(weights, data, old_head if relabelled else None, saved, data_config.seed)

    def score(data: HeldOut, name: str, blend: Blend) -> Scores:
        return data.score(name, blend, weights, fitting.old_head, saved)

    search, chosen = route.chosen(fitting, parts.choose, partial(score, parts.choose), keep)
    step = route.stretches.steps("report")(2)
    result, harmed = _tested(search, chosen, fitting, parts.report, heard, texts)
    if harmed:
        chosen = search.tried[AFTER]
        result = _tested(search, chosen, fitting, parts.report, heard, texts)[0].assign_attrs(harm=listed(harmed))
    result = (repair_by_answers(result) if talks else result).assign_attrs(sampled=int(not old))
    step()

    heads: dict[str, LinearHead] = {}
    if old_head and probed:
        heads, result["new_head"] = _new_heads(weights, chosen, saved, old_head, parts)
    step()
    job = job._replace(old=[*parts.report.old], new=[new])
    notices += heard.notices() if heard else []
    if chosen.name == AFTER:
        return Outcome(job, result, heads=heads), notices
    weights.load(chosen.blend, rounded=saved)
    return Outcome(job, result, weights, heads, saved, chosen.blend), notices


def _tested(
    search: Search, chosen: Candidate, fitting: Fitting, test: HeldOut, heard: Heard | None, texts: Writings | None
) -> tuple[xr.Dataset, list[str]]:
    """Score the base, fine-tuned and chosen models on the test rows.

    Returns the result, and the data sets on which the chosen model is clearly worse than the fine-tuned one.
    """
    weights = fitting.weights
    is_repair = chosen.name != AFTER
    models = {BEFORE: BASE, AFTER: FINETUNED, chosen.name: chosen.blend}
    scores = {name: test.score(name, blend, weights, fitting.old_head, fitting.saved) for name, blend in models.items()}
    result = repair_summary(search, chosen, test, [scores[BEFORE], scores[AFTER], scores[chosen.name]])
    harmed = test.worse_on_old(scores[chosen.name], scores[AFTER])
    if heard:
        tuned = heard.hearing.loading(weights, FINETUNED, "after", None)
        repaired = heard.hearing.loading(weights, chosen.blend, chosen.name, fitting.saved) if is_repair else tuned
        answers = heard.summary(tuned, repaired)
        result = result.assign(answers).assign_attrs(answers.attrs)
        harmed += worse_answers(result, search.keep)
    if texts:
        texts.hear("before", functools.cache(partial(weights.loaded, BASE)))
        texts.hear("after", functools.cache(partial(weights.loaded, FINETUNED)))
        if is_repair:
            texts.hear("repaired", functools.cache(partial(weights.loaded, chosen.blend, fitting.saved)))
        else:
            texts.said["repaired"] = texts.said["after"]
        written = texts.summary()
        result = result.assign(written).assign_attrs(written.attrs)
        harmed += texts.worse_on_old("repaired", "after")
    return result, [*dict.fromkeys(harmed)]


def _new_heads(
    weights: WeightVersions, chosen: Candidate, saved: Precision, old: LinearHead, parts: Parts
) -> tuple[dict[str, LinearHead], xr.DataArray]:
    """Fit a head for the old task on the fine-tuned network, and on any repaired one. Returns their scores too."""
    heads, scores = {}, {"before": [np.nan] * len(parts.report.old)}
    heads["after"], scores["after"] = new_head(weights.loaded(FINETUNED), old, *parts)
    scores["repaired"] = scores["after"]
    if chosen.name != AFTER:
        heads["repaired"], scores["repaired"] = new_head(weights.loaded(chosen.blend, saved), old, *parts)
    return heads, xr.DataArray([*scores.values()], dims=("model", "data"))
