"""Each example's score under five readouts, from which the split follows.

`before` and `live` are the two models' own. `continual` is the new states under the old head; `procrustes` and
`diagnostic` put a fitted map between them. Every example is scored by maps that were fitted on other documents.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from pentimento.common import Notice, notice
from pentimento.finetuning.cache import Tensors
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.decompose.maps import FOLDS, CrossFitted, Moments
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.notices import Code

CURVES = ("before", "live", "continual", "procrustes", "diagnostic")
Curves: TypeAlias = dict[str, np.ndarray]
"""For each curve, the sum of the scores of each example's targets."""
_TOKENS_PER_UNIT = 8
"""With fewer scored tokens for each unit of the states, a map finds clearly less of the misalignment."""


@torch.no_grad()
def mapped_curves(
    before: Predictions, after: Predictions, head: LinearHead, step: Callable[[], None], *, same_head: bool
) -> Curves:
    """`head` is the old one, and `diagnostic` reads through the affine map. It takes a step for each batch."""
    folds, maps = _fitted(before, after, head)
    score = partial(before.measure.score, head)

    def scored(batch: Tensors) -> Tensors:
        states, targets, fold = batch["states"], batch["targets"], folds[batch["examples"]]
        return {
            "continual": batch["scores"] if same_head else score(states, targets),
            "procrustes": score(maps.rigid(states, fold), targets),
            "diagnostic": score(maps.affine(states, fold), targets),
        }

    found: dict[str, list[Tensor]] = {curve: [] for curve in CURVES[2:]}
    for at, batch in enumerate(after.batches(folds.device)):
        for curve, scores in after.cache.get_or_compute(f"{at} mapped", partial(scored, batch)).items():
            found[curve].append(scores.clone())
        step()
    return _with_own(before, after, {curve: torch.cat(parts) for curve, parts in found.items()})


@torch.no_grad()
def probed_curves(before: Predictions, after: Predictions, head: LinearHead, seed: int) -> Curves:
    """`diagnostic` is a probe, as elsewhere in Pentimento, and `probe_before` is its score on the old states."""
    folds, maps = _fitted(before, after, head)
    examples, targets = (torch.tensor(before.all(key)).to(folds.device) for key in ("examples", "targets"))
    old, new = (torch.tensor(side.all("states")).to(folds.device) for side in (before, after))
    fold, score = folds[examples], before.measure.score

    def probed(states: Tensor) -> Tensor:
        scores = torch.empty_like(targets, dtype=torch.float32)
        for held in (fold == each for each in range(FOLDS)):
            scores[held] = score(head.refitted(states[~held], targets[~held], seed), states[held], targets[held])
        return scores

    found = {"continual": score(head, new, targets), "procrustes": score(head, maps.rigid(new, fold), targets)}
    return _with_own(before, after, found | {"diagnostic": probed(new), "probe_before": probed(old)})


def uses_linear_probe(corpus: Corpus) -> bool:
    """Whether its head chooses among classes, and so can be fitted anew. If not, a map of the states stands in."""
    return corpus.task in ("classes", "tags", "entities")


def too_few(corpora: Sequence[Corpus], head: LinearHead) -> list[Notice]:
    """A notice on the corpora that are small for fitting a probe, or a map."""
    (classes, units), probed = head.weight.shape, uses_linear_probe(corpora[0])
    code, enough = (Code.FEW_PER_CLASS, 15 * classes) if probed else (Code.FEW_TOKENS, _TOKENS_PER_UNIT * units)
    names = [each.name for each in corpora if each.n_targets.sum() < enough]
    return [notice(code, names, enough=enough)] if names else []


def _with_own(before: Predictions, after: Predictions, scores: Tensors) -> Curves:
    others = {curve: before.totals(each.cpu().numpy()) for curve, each in scores.items()}
    return {"before": before.totals(), "live": after.totals()} | others


def _fitted(before: Predictions, after: Predictions, head: LinearHead) -> tuple[Tensor, CrossFitted]:
    """Each example's fold, and the maps."""
    folds = torch.from_numpy(before.corpus.parts([1] * FOLDS)).to(head.weight.device)
    sums: dict[int, Moments] = {}
    for old, new in zip(before.batches(folds.device), after.batches(folds.device), strict=True):
        for fold in range(FOLDS):
            rows = folds[old["examples"]] == fold
            moments = Moments.of(new["states"][rows], old["states"][rows], _read_rows(head, old["targets"][rows]))
            sums[fold] = sums[fold] + moments if fold in sums else moments
    return folds, CrossFitted([*sums.values()])


def _read_rows(head: LinearHead, targets: Tensor) -> Tensor:
    """Rows that vary as what the head reads does: each target's own; or, where it gives scores, ± each in turn."""
    if not targets.is_floating_point():
        return head.weight.detach()[targets]
    both = torch.stack([head.weight.detach(), -head.weight.detach()], 1).flatten(0, 1)
    return both[torch.arange(len(targets)) % len(both)]
