"""The diagnosis of a language model or a classifier, with one of the two models in memory at a time."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
import xarray as xr

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.diagnosis import blocks
from pentimento.checkpoints.diagnosis.curves import Seen, class_curves, language_curves
from pentimento.checkpoints.diagnosis.summary import new_summary, old_summary
from pentimento.checkpoints.diagnosis.worst import worst
from pentimento.checkpoints.models.folders import Kind
from pentimento.checkpoints.models.head import Head, Reader
from pentimento.checkpoints.models.loading import release
from pentimento.checkpoints.models.pair import Pair
from pentimento.checkpoints.models.shelves import MismatchError, Shelves, shelve_before
from pentimento.checkpoints.work import Work
from pentimento.core.notices import Code, Notice, notice
from pentimento.core.progress import Progress, stepper

_TOKENS_PER_UNIT = 8
"""With fewer scored tokens for each unit of the states, a map finds clearly less of the misalignment."""


def diagnose_predictors(
    pair: Pair,
    old: Sequence[Corpus],
    new: Corpus | None,
    work: Work,
    by_block: bool,
    seed: int,
    progress: Progress | None,
) -> tuple[xr.Dataset, list[Notice]]:
    """The variables of the result, and what was noticed."""
    language, probe = pair.kind is Kind.LANGUAGE, old[0].probe()
    batches = (2 + language) * sum(len(each.plan()) for each in old) + (2 * len(new.plan()) if new else 0)
    step = stepper(progress, batches + by_block * blocks.STEPS * len(old))
    unreadable = new is not None and (pair.new_head or pair.added_tokens > 0)  # By the old model as it stands.
    seen = {side: [Seen(each, work / f"{side} on old {at}") for at, each in enumerate(old)] for side in pair.configs}
    fresh = {side: Seen(new, work / f"{side} on new") for side in pair.configs} if new else {}
    parts, notices = [], []

    @cache
    def reader(side: str) -> Reader:
        return Reader.checked(pair.load(side), probe, getattr(pair, side).name)

    def observe(side: str, with_new: bool) -> None:
        for each in seen[side]:
            each.observe(lambda: reader(side), step)
        if fresh and with_new:
            fresh[side].observe(lambda: reader(side), step, states=False)

    observe("before", with_new=not unreadable)
    head = Head.from_tensors(work.once("old head", lambda: reader("before").head.tensors()), pair.device)
    if by_block or unreadable:
        shelve_before(lambda: reader("before"), probe, work)
    reader.cache_clear()
    release()

    observe("after", with_new=True)
    same_head = bool(work.once("same head", lambda: {"is": torch.tensor(head.equals(reader("after").head))})["is"])
    if by_block or unreadable:
        try:
            shelves = Shelves.stocked(reader("after"), probe, work, new_head=pair.new_head)
        except MismatchError as error:
            if unreadable:
                raise
            notices.append(notice(Code.NO_BLOCKS, reason=str(error)))
            _skip(step, blocks.STEPS * len(old))
        else:
            if unreadable:
                fresh["before"].observe(lambda: shelves.reader, step, states=False)
            if by_block and shelves.changed:
                parts.append(blocks.by_block(shelves, old, head if pair.new_head else None, step))
            elif by_block:
                _skip(step, blocks.STEPS * len(old))
            del shelves
    reader.cache_clear()
    release()

    sides, sign = list(zip(seen["before"], seen["after"], strict=True)), -1 if language else 1
    if language:
        curves = [language_curves(*each, head, step, same_head=same_head) for each in sides]
        parts.append(xr.concat([worst(*each, pair.tokenizers["before"]) for each in sides], "data"))
    else:
        curves = [class_curves(*each, head, pair.old_rows, seed) for each in sides]
    if new:
        parts.append(new_summary({side: _own_scores(each, language) for side, each in fresh.items()}, new, sign, seed))
    result = xr.merge([old_summary(curves, old, sign, seed), *parts], compat="no_conflicts", join="exact")
    chats = [notice(Code.CHATS_DIAGNOSED, [new.name])] if new and new.chats else []
    return result, chats + notices + too_few(old, head, language) + _inexact(result)


def _own_scores(seen: Seen, language: bool) -> np.ndarray:
    return seen.by_example(seen.all("losses") if language else seen.all("answers") == seen.all("targets"))


def _skip(step: Callable[[], None], steps: int) -> None:
    for _ in range(steps):
        step()


def too_few(corpora: Sequence[Corpus], head: Head, language: bool) -> list[Notice]:
    """A notice on the corpora that are small for fitting a map, or a probe."""
    classes, units = head.weight.shape
    code, enough = (Code.FEW_TOKENS, _TOKENS_PER_UNIT * units) if language else (Code.FEW_PER_CLASS, 15 * classes)
    names = [each.name for each in corpora if each.counts.sum() < enough]
    return [notice(code, names, enough=enough)] if names else []


def _inexact(result: xr.Dataset) -> list[Notice]:
    if "block_total" not in result:
        return []
    gap = abs(result["block_damage"].sum("block") - result["block_total"])
    names = result["data"].values[(gap > 0.1 * abs(result["block_total"]) + 0.002).values].tolist()
    return [notice(Code.BLOCKS_INEXACT, names)] if names else []
