"""The diagnosis of a model with a linear head, with one of the two models in memory at a time."""

import functools
from dataclasses import replace
from functools import partial

import torch
import xarray as xr

from pentimento.common import InputError, Notice, notice, stepper
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.decompose import blocks
from pentimento.finetuning.decompose.curves import mapped_curves, probed_curves, too_few, uses_linear_probe
from pentimento.finetuning.decompose.summary import new_summary, old_summary
from pentimento.finetuning.metrics import metrics_for
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.loading import count_added_tokens, release_model
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import MismatchError, WeightVersions, store_base_weights
from pentimento.finetuning.notices import Code
from pentimento.finetuning.pair import SIDES, Job
from pentimento.finetuning.tasks.base import PredictorKind


def diagnose_predictors(
    job: Job, kind: PredictorKind, by_block: bool, tuned: DiskCache
) -> tuple[xr.Dataset, list[Notice]]:
    """The variables of the result, and what was noticed. What depends on the fine-tuned model is kept in `tuned`."""
    pair, old, new, data_config, cache, progress = job
    measure, probe, store, probed = (
        metrics_for(old[0])[0],
        old[0].probe_batch(),
        pair.store(cache),
        uses_linear_probe(old[0]),
    )
    relabelled = pair.relabelled
    rows = pair.old_rows if relabelled else None
    # The old model cannot read new tokens or classes. The new model, given the old weights, then stands in for it.
    stands_in = bool(new) and (relabelled or count_added_tokens(*pair.configs) > 0)
    works = {"before": cache, "after": tuned}
    on_old = {
        side: [Predictions(each, works[side] / f"{side} on old {at}", measure) for at, each in enumerate(old)]
        for side in SIDES
    }
    on_new = {side: [Predictions(e, works[side] / f"{side} on new", metrics_for(e)[0]) for e in new] for side in SIDES}
    old_batches, new_batches = (sum(len(each.plan_batches()) for each in corpora) for corpora in (old, new))
    block_steps = blocks.STEPS * len(old) if by_block else 0
    step = stepper(progress, (2 if probed else 3) * old_batches + 2 * new_batches + block_steps)
    parts, notices = [], []

    @functools.cache
    def predictor(side: str) -> Predictor:
        return pair.predictor(side, probe)

    def observe(observations: list[Predictions], side: str, *, states: bool) -> None:
        for each in observations:
            each.run(partial(predictor, side), step, states=states)

    observe(on_old["before"], "before", states=True)
    if not stands_in:
        observe(on_new["before"], "before", states=False)
    for observed in on_old["before"]:
        _check_scale(observed)
    head = LinearHead.kept(cache, lambda: predictor("before").head, pair.device)
    if by_block or stands_in:
        store_base_weights(partial(predictor, "before"), probe, store)
    release_model(predictor)

    if relabelled:  # The old head stands in for one that has other classes.
        on_old["after"] = [replace(each, rows=rows, head=head if rows is None else None) for each in on_old["after"]]
    observe(on_old["after"], "after", states=True)
    observe(on_new["after"], "after", states=False)
    same_head = bool(
        tuned.get_or_compute("same head", lambda: {"is": torch.tensor(head.equals(predictor("after").head))})["is"]
    )
    weights = None
    try:
        weights = (
            WeightVersions.of(predictor("after"), probe, store, new_head=relabelled) if by_block or stands_in else None
        )
    except MismatchError as error:
        if stands_in:
            raise
        notices.append(notice(Code.NO_BLOCKS, reason=str(error)))
    if stands_in:
        observe(on_new["before"], "after", states=False)
    if by_block and weights and weights.changed:
        damage = blocks.by_block(weights, old, head if relabelled else None, step)
        if blocks.adds_up(damage):
            parts.append(damage)
        else:
            notices.append(notice(Code.NO_BLOCKS, reason=blocks.DOES_NOT_ADD_UP))
    else:
        for _ in range(block_steps):
            step()
    del weights
    release_model(predictor)

    sides = list(zip(on_old["before"], on_old["after"], strict=True))
    if probed:
        curves = [probed_curves(*each, head, data_config.seed) for each in sides]
    else:
        curves = [mapped_curves(*each, head, step, same_head=same_head) for each in sides]
    parts.append(xr.concat([kind.details(*each, pair.preprocessing["before"]) for each in sides], "data"))
    for before, after in zip(*on_new.values(), strict=True):
        parts.append(new_summary(before.totals(), after.totals(), after.corpus, after.measure, data_config.seed))
    result = xr.merge(
        [old_summary(curves, old, measure, data_config.seed), *parts], compat="no_conflicts", join="exact"
    )
    return result, notices + too_few(old, head)


def _check_scale(before: Predictions) -> None:
    """Refuse labels on which the base model does worse than a constant, since its scores are then on another scale."""
    if before.measure.terms.below_constant(before.totals().sum() / before.corpus.n_targets.sum()):
        raise InputError(
            f"On {before.corpus.name} the base model does worse than a constant answer, so its scores are not on the "
            "labels' scale. For a reranker, give relevance as 0 or 1. Or leave the labels out, to compare with the "
            "base model's own scores."
        )
