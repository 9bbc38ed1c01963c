"""From a pair of checkpoints and their data files to a repaired checkpoint, with one model in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import xarray as xr

from pentimento.checkpoints.data.corpus import Corpus, joined
from pentimento.checkpoints.data.language import Windows
from pentimento.checkpoints.data.sources import Intake, Sampling
from pentimento.checkpoints.models.folders import Kind
from pentimento.checkpoints.models.head import Head, Reader
from pentimento.checkpoints.models.loading import release, stored_dtype
from pentimento.checkpoints.models.pair import Pair
from pentimento.checkpoints.models.shelves import Blend, Shelves, blocks_of, shelve_before
from pentimento.checkpoints.models.stages import Stages
from pentimento.checkpoints.repair import choice, distil, realign, sampling, shares
from pentimento.checkpoints.repair.heads import new_head
from pentimento.checkpoints.repair.saving import save_model
from pentimento.checkpoints.repair.scoring import HeldOut, Scores, scored
from pentimento.checkpoints.repair.summary import MODELS, repair_notices, repair_summary
from pentimento.checkpoints.work import Work
from pentimento.core.errors import InputError
from pentimento.core.notices import Code, Notice, notice
from pentimento.core.progress import Progress, Stretches
from pentimento.repair.export import heads_dataset, save_heads

_PARTS = (2, 1, 1)
"""The shares of each data set's documents on which to fit, to choose and to report."""
_STRETCHES = {"old model": 10, "realignment": 18, "shares": 16, "distillation": 24, "choice": 26, "report": 6}
"""About what percentage of the time each takes."""


@torch.no_grad()
def repair_pair(
    pair: Pair,
    old_files: dict[str, Path],
    new_file: dict[str, Path],
    how: Sampling,
    keep: float,
    work: Work,
    out: Path,
    progress: Progress | None,
) -> tuple[xr.Dataset, list[Notice]]:
    """Without `old_files`, text is sampled from the old model."""
    _check_kind(pair.kind, sampled=not old_files)
    (new,) = (Intake.of(pair, "after").read(path, name, how) for name, path in new_file.items())
    old = [Intake.of(pair, "before").read(path, name, how) for name, path in old_files.items()]
    stretches = Stretches(progress, _STRETCHES)
    old, head = _from_the_old_model(pair, old, how, work, stretches)

    fit, choose, report = _parts(old, new, how.seed)
    probe = old[0].probe()
    reader = Reader.checked(pair.load("after"), probe, pair.after.name)
    shelves = Shelves.stocked(reader, probe, work, new_head=pair.new_head)
    if not shelves.changed:
        raise InputError(f"{pair.before.name} and {pair.after.name} have the same weights, so nothing was forgotten.")
    judge = _Judge(pair, shelves, head, stored_dtype(pair.after))
    stages, data = Stages.checked(reader, probe), {"old": joined(fit.old), "new": fit.new}
    realignment = realign.Realignment(shelves, stages, data)
    realignment.widen()
    realignment.run(stretches.stepper("realignment", len(blocks_of(reader.model)) + 1))
    realigned, heads = {realign.VERSION: 1.0}, {"old": judge.old_head(), "new": None}
    step = stretches.stepper("shares", shares.STEPS)
    tuned = shares.fitted_shares(shelves, realigned | {"after": 0.0}, data, heads, step)
    fitted = {"every layer realigned": realigned, "realigned, with a share for each tensor": tuned}
    distillation = distil.Distillation(shelves, data, heads)
    if distillation.run(tuned, stretches.stepper("distillation", distillation.steps)):
        fitted["realigned and distilled"] = {distil.VERSION: 1.0}

    step = stretches.stepper("choice", choice.STEPS)
    search = choice.Search(choose, partial(judge.scores, "choose", choose, step), keep)
    chosen = search.run(fitted)
    step = stretches.stepper("report", len(MODELS))
    blends = {choice.BEFORE: {}, choice.AFTER: {"after": 1.0}, "repaired": chosen.blend}
    final = [judge.scores("report", report, step, name, blend) for name, blend in blends.items()]
    result = repair_summary(search, chosen, report, final).assign_attrs(sampled=int(not old_files))
    if head is not None:
        result["new_head"] = judge.new_heads(chosen.blend, fit, choose, report, out / "heads.safetensors")

    shelves.wear(chosen.blend, rounded=judge.saved)
    save_model(reader.model, pair, judge.saved, work, out)
    chats = [notice(Code.CHATS_REPAIRED, [new.name])] if new.chats else []
    return result, chats + [notice(Code.HEAD_ALONE)] * (stages is None) + repair_notices(result, keep)


def _check_kind(kind: Kind, *, sampled: bool) -> None:
    if kind is Kind.EMBEDDER:
        raise InputError(
            "An embedder is repaired by a map onto its old index: `pentimento diagnose` with --out saves it, "
            "and says whether to re-index instead."
        )
    if sampled and kind is not Kind.LANGUAGE:
        raise InputError(f"A {kind} cannot make up its old data, as a language model can. Give --old-data.")


def _parts(old: list[Corpus], new: Corpus, seed: int) -> list[HeldOut]:
    splits = zip(*(each.split(*_PARTS) for each in (*old, new)), strict=True)
    return [HeldOut(corpora[:-1], corpora[-1], seed) for corpora in splits]


def _from_the_old_model(
    pair: Pair, old: list[Corpus], how: Sampling, work: Work, stretches: Stretches
) -> tuple[list[Corpus], Head | None]:
    """Take all that needs the old model itself, and let it go. Gives the old data, and a classifier's head."""
    model = cache(partial(pair.load, "before"))
    step = stretches.stepper("old model", 2 + (not old) * sampling.plan(how.max_tokens, how.context)[0])
    if not old:
        old = [
            sampling.sampled(
                model, Windows(pair.tokenizers["before"], how.context), how.max_tokens, how.seed, work, step
            )
        ]
    reader = cache(lambda: Reader.checked(model(), old[0].probe(), pair.before.name))
    for at, corpus in enumerate(old):
        for part, held in zip(("choose", "report"), corpus.split(*_PARTS)[1:], strict=True):
            work.once(f"{part}/{choice.BEFORE} {at}", lambda: scored(reader(), held, None))  # noqa: B023
    step()
    shelve_before(reader, old[0].probe(), work)
    head = None
    if pair.kind is not Kind.LANGUAGE:
        head = Head.from_tensors(work.once("old head", lambda: reader().head.tensors()), pair.device)
    reader.cache_clear()
    model.cache_clear()
    release()
    step()
    return old, head


@dataclass(frozen=True)
class _Judge:
    """Scores blends. A repair is scored as it would be saved: rounded to the type `saved`."""

    pair: Pair
    shelves: Shelves
    head: Head | None
    saved: torch.dtype

    def old_head(self) -> Head | None:
        """What reads the old data, if not the model's own head."""
        return self.head if self.pair.new_head else None

    def scores(self, part: str, data: HeldOut, step: Callable[[], None], name: str, blend: Blend) -> Scores:
        wear = cache(
            partial(self.shelves.wear, blend, rounded=None if name in (choice.BEFORE, choice.AFTER) else self.saved)
        )

        def measure(corpus: Corpus) -> dict[str, torch.Tensor]:
            wear()
            return scored(self.shelves.reader, corpus, None if corpus is data.new else self.old_head())

        found = [
            self.shelves.work.once(f"{part}/{name} {at}", partial(measure, c)) for at, c in enumerate(data.corpora)
        ]
        step()
        return [{key: np.array(values.numpy()) for key, values in each.items()} for each in found]

    def new_heads(self, blend: Blend, fit: HeldOut, choose: HeldOut, report: HeldOut, path: Path) -> xr.DataArray:
        """Save a head for the old task on the fine-tuned network and on the repaired one, and give their accuracies."""
        assert self.head is not None
        heads, scores = {}, {"before": [np.nan] * len(report.old)}
        for name, worn, rounded in (("after", {"after": 1.0}, None), ("repaired", blend, self.saved)):
            self.shelves.wear(worn, rounded=rounded)
            parts = joined(fit.old), joined(choose.old), report.old
            heads[name], scores[name] = new_head(self.shelves.reader, self.head, *parts, fit.seed)
        save_heads(heads_dataset(heads), path)
        return xr.DataArray([scores[name] for name in MODELS], dims=("model", "data"))
