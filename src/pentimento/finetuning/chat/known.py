"""Of the answers that were lost, those that the fine-tuned model still knows.

It is helped in two ways. It is given the old answer's opening, up to where the right answer begins. Or its final
states go through an affine map to the old model's head, as in the split of a loss.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from pentimento.finetuning.chat.interview import Interview, Item, Transcript, answered
from pentimento.finetuning.chat.respondent import Respondent
from pentimento.finetuning.decompose.maps import FOLDS, AffineMap, Moments, fit_maps_per_fold
from pentimento.finetuning.models.generation import TokenIds
from pentimento.finetuning.models.head import LinearHead

HELPS = ("opening", "realigned")
_OPENING = 8
"""Tokens that are given of an answer that has no right and wrong; at most a third of it."""
_FITTED = 192
"""The most answers that the maps are fitted on."""


def lost(before: Transcript, after: Transcript) -> np.ndarray:
    return (before.scores >= 0.5) & (after.scores < 0.5)


def states_of(respondent: Respondent, interview: Interview, old: Transcript) -> dict[int, Tensor]:
    """By item, while it reads the old model's answer; or, among choices, the one that the old model took."""
    places = [*range(len(interview.items))][:_FITTED]
    prompts = [respondent.prompt(interview.items[at].request.chat) for at in places]
    return dict(
        zip(places, respondent.hidden_states(prompts, [_answer(respondent, old, at) for at in places]), strict=True)
    )


def still_known(
    tuned: Respondent,
    interview: Interview,
    old: Transcript,
    places: np.ndarray,
    old_states: dict[int, Tensor],
    head: LinearHead | None,
) -> np.ndarray:
    """(items, `HELPS`): at the `places`, 1 where that help brings the answer back and 0 where not; elsewhere NaN."""
    items = interview.items
    found = np.full((len(items), len(HELPS)), np.nan)
    found[places] = 0
    if not len(places) or head is None:
        return found
    free = [at for at in places if not items[at].choices]
    openings = [_opening(tuned, interview, items[at], old.said[at]) for at in free]
    limits = [
        min(items[at].limit, len(old.said[at]) + _OPENING) - len(each) for at, each in zip(free, openings, strict=True)
    ]
    _, texts = answered(tuned, [items[at] for at in free], limits, openings)
    found[free, 0] = _recovered(tuned, interview, old, free, texts, [len(opening) for opening in openings])

    for fold, fitted in enumerate(_maps(tuned, interview, old, old_states, head)):
        if some := [at for at in places if at % FOLDS == fold]:
            realigned = tuned.through(f"realigned {fold}", partial(_read, head, fitted))
            _, texts = answered(realigned, [items[at] for at in some], [items[at].limit for at in some])
            found[some, 1] = _recovered(realigned, interview, old, some, texts, [0] * len(some))
    return found


def _recovered(
    helped: Respondent, interview: Interview, old: Transcript, places: list[int], texts: list[str], given: list[int]
) -> list[bool]:
    """Judge responses by the rule that found them lost. The tokens that were `given` earn nothing."""
    unjudged = [not interview.has_answer(interview.items[place]) for place in places]
    doubted = [*compress(places, unjudged)]
    unchanged = iter(
        interview.unchanged(helped, old, doubted, [*compress(texts, unjudged)], [*compress(given, unjudged)])
    )
    return [
        next(unchanged) if is_unjudged else interview.score(interview.items[place], text) >= 0.5
        for place, text, is_unjudged in zip(places, texts, unjudged, strict=True)
    ]


def _answer(respondent: Respondent, old: Transcript, at: int) -> TokenIds:
    return old.said[at] or respondent.template.tokenizer(old.texts[at], add_special_tokens=False)["input_ids"]


def _opening(respondent: Respondent, interview: Interview, item: Item, said: TokenIds) -> TokenIds:
    """It ends where the shortest stretch that is right by itself begins, so it never gives the answer away."""
    if not interview.has_answer(item):
        return said[: min(_OPENING, len(said) // 3)]

    def is_right(start: int, end: int) -> bool:
        return interview.score(item, respondent.text(said[start:end])) >= 0.5

    end = next((end for end in range(1, len(said)) if is_right(0, end)), len(said))
    return said[: max(bisect_left(range(end), True, key=lambda start: not is_right(start, end)) - 1, 0)]


def _maps(
    tuned: Respondent, interview: Interview, old: Transcript, old_states: dict[int, Tensor], head: LinearHead
) -> Sequence[AffineMap]:
    """For each fold of the items, the map that was fitted on the others' answers."""
    if len(old_states) < 2 * FOLDS:
        return []
    new_states, folds = states_of(tuned, interview, old), []
    for fold in range(FOLDS):
        places = [at for at in old_states if at % FOLDS == fold]
        targets = [token for at in places for token in _answer(tuned, old, at)]
        new, earlier = (torch.cat([each[at] for at in places]) for each in (new_states, old_states))
        folds.append(Moments.of(new, earlier, head.weight[targets].cpu()))
    return [affine for _, affine in fit_maps_per_fold(folds)]


def _read(head: LinearHead, fitted: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
    with torch.autocast(states.device.type, enabled=False):
        mapped = fitted(states.flatten(0, -2)).view(states.shape)
    return head.outputs(mapped)
