"""From a pair of checkpoints and their data files to a repaired checkpoint, with one model in memory."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr

from pentimento.checkpoints.choice import search
from pentimento.checkpoints.choice.heads import new_head
from pentimento.checkpoints.choice.scoring import AFTER, BEFORE, HeldOut, Scores
from pentimento.checkpoints.choice.summary import repair_notices, repair_summary
from pentimento.checkpoints.data.corpus import Corpus, joined
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.loading import release
from pentimento.checkpoints.pair import Job
from pentimento.checkpoints.repairs import REPAIRS
from pentimento.checkpoints.repairs.base import Fitting
from pentimento.checkpoints.weights.versions import FINETUNED, OLD, Blend, Precision, Weights, keep_old_model
from pentimento.checkpoints.work import Work
from pentimento.checkpoints.writers.base import Outcome
from pentimento.core import Code, InputError, Notice, Stretches, notice


class _Parts(NamedTuple):
    """Half of each data set's documents to fit on, a quarter to choose by, and a quarter to report on."""

    fit: HeldOut
    choose: HeldOut
    report: HeldOut

    @classmethod
    def of(cls, old: list[Corpus], new: Corpus, kind: PredictorKind, work: Work, seed: int) -> "_Parts":
        splits = zip(cls._fields, *(each.split(2, 1, 1) for each in (new, *old)), strict=True)
        return cls(*(HeldOut(old, new, kind.measures, work / name, seed) for name, new, *old in splits))


@torch.no_grad()
def repair_pair(job: Job, keep: float) -> tuple[Outcome, list[Notice]]:
    """Without old data, the old model makes some up."""
    pair, old, (new,), how, work, progress = job
    if not isinstance(kind := pair.kind, PredictorKind):
        raise InputError(
            "An embedder is repaired by a map onto its old index: `pentimento diagnose` with --out saves it, "
            "and says whether to re-index instead."
        )
    times = {"old data": 8, "old model": 2} | {each.name: each.cost for each in REPAIRS} | {"choice": 26, "report": 6}
    stretches = Stretches(progress, times)

    # First all that needs the old model itself.
    model = cache(partial(pair.load, "before"))
    old = old or [kind.made_up_data(model, pair.takes["before"], how, work, stretches.steps("old data"))]
    parts, probe, store = _Parts.of(old, new, kind, work, how.seed), old[0].probe(), pair.store(work)
    before = cache(lambda: kind.predictor(model(), probe, pair.before.name))
    parts.choose.score_old_model(before)
    parts.report.score_old_model(before)
    keep_old_model(before, probe, store)
    old_head = LinearHead.kept(work, lambda: before().head, pair.device) if kind.probed else None
    release(before, model)
    stretches.steps("old model")(1)()

    relabelled, after = kind.relabelled(*pair.configs), kind.predictor(pair.load("after"), probe, pair.after.name)
    new, learned = kind.as_trained(new, after, pair.takes["after"], how)
    parts = _Parts.of(old, new, kind, work, how.seed)
    weights = Weights.of(after, probe, store, new_head=relabelled)
    if not weights.changed:
        raise InputError(f"{pair.before.name} and {pair.after.name} have the same weights, so nothing was forgotten.")
    saved = weights.precision(pair.after)
    fitting = Fitting(weights, {"old": joined(parts.fit.old), "new": parts.fit.new}, old_head if relabelled else None)
    fitted = _candidates(fitting, stretches)

    def score(data: HeldOut, step: Callable[[], None], name: str, blend: Blend) -> Scores:
        scores = data.score(name, blend, weights, fitting.old_head, saved)
        step()
        return scores

    step = stretches.steps("choice")(search.STEPS + len(fitted))
    choice = search.Search(parts.choose, partial(score, parts.choose, step), keep)
    chosen = choice.run(fitted)
    models, step = {BEFORE: OLD, AFTER: FINETUNED, "repaired": chosen.blend}, stretches.steps("report")(3)
    final = [score(parts.report, step, name, blend) for name, blend in models.items()]
    result = repair_summary(choice, chosen, parts.report, final).assign_attrs(sampled=int(not job.old))

    heads: dict[str, LinearHead] = {}
    if old_head:
        heads, result["new_head"] = _new_heads(weights, chosen.blend, saved, old_head, parts)
    weights.load(chosen.blend, rounded=saved)
    outcome = Outcome(job._replace(old=old, new=[new]), result, weights, heads, saved)
    chats = [notice(Code.CHATS_REPAIRED, [new.name])] if new.chats else []
    return outcome, [*chats, *learned, *fitting.notices, *repair_notices(result, keep)]


def _candidates(fitting: Fitting, stretches: Stretches) -> dict[str, Blend]:
    fitted, latest = {}, FINETUNED
    for repair in REPAIRS:
        if (blend := repair.candidate(fitting, latest, stretches.steps(repair.name))) is not None:
            fitted[repair.name] = latest = blend
    return fitted


def _new_heads(
    weights: Weights, repaired: Blend, saved: Precision, old: LinearHead, parts: _Parts
) -> tuple[dict[str, LinearHead], xr.DataArray]:
    """A head for the old task on the fine-tuned network and on the repaired one, and their scores."""
    heads, scores = {}, {"before": [np.nan] * len(parts.report.old)}
    for name, blend, rounded in (("after", FINETUNED, None), ("repaired", repaired, saved)):
        weights.load(blend, rounded=rounded)
        heads[name], scores[name] = new_head(weights.predictor, old, *parts)
    return heads, xr.DataArray([*scores.values()], dims=("model", "data"))
