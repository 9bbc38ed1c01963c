"""A classifier's other repair: a head of its own for the old task, on a network that is left as it is."""

import torch
from torch import Tensor

from pentimento.checkpoints.choice.scoring import HeldOut
from pentimento.checkpoints.data.corpus import Corpus, joined
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.predictor import Predictor


def new_head(
    predictor: Predictor, old: LinearHead, fit: HeldOut, choose: HeldOut, report: HeldOut
) -> tuple[LinearHead, list[float]]:
    """A probe, or the old head if that does as well on `choose`; and its score on each old corpus of `report`."""
    measure = fit.measures[0]

    def score(head: LinearHead, states: Tensor, targets: Tensor) -> float:
        return float(measure.score(head, states, targets).cpu().double().mean())

    probe = old.refitted(*_examples(predictor, joined(fit.old)), fit.seed)
    held = _examples(predictor, joined(choose.old))
    best = max(old, probe, key=lambda head: measure.terms.sign * score(head, *held))
    return best, [score(best, *_examples(predictor, each)) for each in report.old]


def _examples(predictor: Predictor, corpus: Corpus) -> tuple[Tensor, Tensor]:
    states, targets = zip(*((predictor.states(each), each.targets) for each in corpus.batches()), strict=True)
    return torch.cat(states), torch.cat(targets).to(states[0].device)
