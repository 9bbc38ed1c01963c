"""From a pair of checkpoints and their data files to a repaired checkpoint, with one model in memory."""

from functools import cache, partial

import numpy as np
import torch
import xarray as xr

from pentimento.checkpoints.answers.hearing import PROBE, Hearing, can_answer
from pentimento.checkpoints.answers.interview import Asking
from pentimento.checkpoints.answers.repair import ByAnswers, repair_by_answers
from pentimento.checkpoints.choice.heads import new_head
from pentimento.checkpoints.choice.routes import ByLoss, Route
from pentimento.checkpoints.choice.scoring import AFTER, BEFORE, HeldOut, Parts, Scores
from pentimento.checkpoints.choice.summary import repair_notices, repair_summary
from pentimento.checkpoints.choice.writings import Writings
from pentimento.checkpoints.data.corpus import joined
from pentimento.checkpoints.diagnosis.curves import is_probed
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.loading import release
from pentimento.checkpoints.notices import Code
from pentimento.checkpoints.pair import Job
from pentimento.checkpoints.repairs.base import Fitting
from pentimento.checkpoints.weights.versions import FINETUNED, OLD, Blend, Precision, Weights, keep_old_model
from pentimento.checkpoints.writers.base import Outcome
from pentimento.core import InputError, Notice, notice


@torch.no_grad()
def repair_pair(job: Job, keep: float, asking: Asking) -> tuple[Outcome, list[Notice]]:
    """A chat model that was tuned on chats is repaired by its answers, and any other model by its loss."""
    pair, kind, store = job.pair, job.pair.kind.to_repair(), job.pair.store(job.work)

    # First all that needs the old model itself.
    before = cache(partial(pair.predictor, "before", job.old[0].probe() if job.old else PROBE))
    job, noticed = job.completed(before, repairing=True)
    _, old, (new,), how, work, _ = job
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
    if hearing and (talks or asking):
        interview = talks.interview("report", asking) if talks else hearing.interview([], asking, 0)
        heard = hearing.begin(interview, probes_written=False)
    notices = _on_the_route(hearing, new.name) if hearing and not talks else []
    keep_old_model(before, probe, store)
    relabelled, probed = pair.relabelled, bool(old) and is_probed(old[0])
    old_head = LinearHead.kept(work, lambda: before().head, pair.device) if probed or relabelled else None
    release(before)
    route.stretches.advance("old model", 1, 1)

    after = pair.predictor("after", probe)
    new, learned = kind.as_trained(new, after, pair.takes["after"], how)
    parts = route.parts(new, after)
    weights = Weights.of(after, probe, store, new_head=relabelled)
    if not weights.changed:
        raise InputError(f"{pair.before.name} and {pair.after.name} have the same weights, so nothing was forgotten.")
    data, saved = {"old": joined(parts.fit.old), "new": parts.fit.new}, weights.precision(pair.after)
    fitting = Fitting(weights, data, old_head if relabelled else None, saved, how.seed)

    def score(data: HeldOut, name: str, blend: Blend) -> Scores:
        return data.score(name, blend, weights, fitting.old_head, saved)

    search, chosen = route.chosen(fitting, parts.choose, partial(score, parts.choose), keep)
    final, step = [], route.stretches.steps("report")(4)
    for name, blend in {BEFORE: OLD, AFTER: FINETUNED, f"{chosen.name}, as saved": chosen.blend}.items():
        final.append(score(parts.report, name, blend))
        step()
    result = repair_summary(search, chosen, parts.report, final).assign_attrs(sampled=int(not old))
    if heard:
        tuned = heard.hearing.loading(weights, FINETUNED, "after", None)
        answers = heard.summary(tuned, heard.hearing.loading(weights, chosen.blend, chosen.name, saved))
        result = result.assign(answers).assign_attrs(answers.attrs)
        result, notices = repair_by_answers(result) if talks else result, notices + heard.notices()
    if texts:
        for name, blend, rounded in (
            ("before", OLD, None),
            ("after", FINETUNED, None),
            ("repaired", chosen.blend, saved),
        ):
            texts.hear(name, cache(partial(weights.loaded, blend, rounded)))
        result = result.assign(written := texts.summary()).assign_attrs(written.attrs)
        notices += texts.doubts(written, keep) if result.attrs["repaired"] else []
    step()

    heads: dict[str, LinearHead] = {}
    if old_head and probed:
        heads, result["new_head"] = _new_heads(weights, chosen.blend, saved, old_head, parts)
    weights.load(chosen.blend, rounded=saved)
    outcome = Outcome(job._replace(old=[*parts.report.old], new=[new]), result, weights, heads, saved, chosen.blend)
    return outcome, [*noticed, *notices, *learned, *repair_notices(result, keep, search.lenient)]


def _on_the_route(hearing: Hearing, new: str) -> list[Notice]:
    """Why a language model is not repaired by its answers, where its user might think that it is."""
    if hearing.new:
        return [notice(Code.LOSS_ALONE, [new])]
    return [notice(Code.CHAT_MODEL_ON_TEXT, [new])] if hearing.chats else []


def _new_heads(
    weights: Weights, repaired: Blend, saved: Precision, old: LinearHead, parts: Parts
) -> tuple[dict[str, LinearHead], xr.DataArray]:
    """A head for the old task on the fine-tuned network and on the repaired one, and their scores."""
    heads, scores = {}, {"before": [np.nan] * len(parts.report.old)}
    for name, blend, rounded in (("after", FINETUNED, None), ("repaired", repaired, saved)):
        heads[name], scores[name] = new_head(weights.loaded(blend, rounded), old, *parts)
    return heads, xr.DataArray([*scores.values()], dims=("model", "data"))
