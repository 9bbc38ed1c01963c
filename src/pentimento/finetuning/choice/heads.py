"""A classifier's other repair: a head of its own for the old task, on a network that is left as it is."""

import numpy as np
import torch
from torch import Tensor

from pentimento.finetuning.choice.scoring import HeldOut
from pentimento.finetuning.data.corpus import Corpus, concatenate
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor


def new_head(
    predictor: Predictor, old: LinearHead, fit: HeldOut, choose: HeldOut, report: HeldOut
) -> tuple[LinearHead, list[float]]:
    """A probe, or the old head if that does as well on `choose`; and its score on each old corpus of `report`."""
    measure = fit.measures(0)[0]

    def scores(corpus: Corpus, *heads: LinearHead) -> list[float]:
        states, targets, examples = _examples(predictor, corpus)
        found = (measure.score(each, states, targets).cpu().double().numpy() for each in heads)
        return [measure.sums(corpus, examples, each).sum() / len(targets) for each in found]

    heads = old, old.refitted(*_examples(predictor, concatenate(fit.old))[:2], fit.seed)
    best = heads[np.argmax(measure.terms.sign * np.array(scores(concatenate(choose.old), *heads)))]
    return best, [scores(each, best)[0] for each in report.old]


def _examples(predictor: Predictor, corpus: Corpus) -> tuple[Tensor, Tensor, np.ndarray]:
    """The states, the targets, and whose they are."""
    found = ((predictor.hidden_states(each), each.targets, each.examples) for each in corpus.batches())
    states, targets, examples = zip(*found, strict=True)
    return torch.cat(states), torch.cat(targets).to(states[0].device), np.concatenate(examples)
