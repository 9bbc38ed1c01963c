"""Find which of its lost responses a fine-tuned model still knows.

It gets two kinds of help, one at a time. It is given the start of the base model's response, up to where the right
answer begins. Or its final hidden states go through an affine map to the base model's head.
"""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pentimento.finetuning.chat.judge import PASSING_SCORE, Judge, generate_responses
from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.decompose.maps import N_FOLDS, AffineMap, Moments, fit_maps_per_fold
from pentimento.finetuning.models.generation import TokenIds
from pentimento.finetuning.models.head import LinearHead

# The most responses whose hidden states are kept, to fit the maps on.
_MAX_FITTED_RESPONSES = 192


class RecoveryProbe:
    """What is needed of the base model to help another: its head, and its hidden states on its own responses."""

    def __init__(self, judge: Judge, base_lm: LM, base_head: LinearHead, hint_tokens: int) -> None:
        self._judge = judge
        self._base_head = base_head
        self._hint_tokens = hint_tokens
        self._base_hidden_states = self._hidden_states(base_lm)

    def recover_with_hints(self, lm: LM, lost: Sequence[int]) -> list[int]:
        """Return those of the `lost` items that come back once their response has been begun."""
        judge = self._judge
        hints = {index: self._make_hint(lm, index) for index in lost if not judge.items[index].choices}
        items = [judge.items[index] for index in hints]
        limits = []
        for item, (index, hint) in zip(items, hints.items(), strict=True):
            # The response may be a little longer than the base model's.
            length = min(item.max_new_tokens, len(judge.base.token_ids[index]) + self._hint_tokens)
            limits.append(length - len(hint))
        _, texts = generate_responses(lm, items, limits, list(hints.values()))
        n_given = {index: len(hint) for index, hint in hints.items()}
        return self._find_recovered(lm, dict(zip(hints, texts, strict=True)), n_given)

    def recover_by_realignment(self, lm: LM, lost: Sequence[int]) -> list[int]:
        """Return those of the `lost` items that come back through a map that was fitted on other items."""
        recovered = []
        for fold, affine_map in enumerate(self._fit_maps(lm)):
            indices = [index for index in lost if index % N_FOLDS == fold]
            items = [self._judge.items[index] for index in indices]
            readout = partial(_read_through_map, self._base_head, affine_map)
            realigned = replace(lm, cache=lm.cache / f"realigned {fold}", readout=readout)
            _, texts = generate_responses(realigned, items, [item.max_new_tokens for item in items])
            recovered += self._find_recovered(realigned, dict(zip(indices, texts, strict=True)))
        return recovered

    def _find_recovered(self, lm: LM, texts: Mapping[int, str], n_given: Mapping[int, int] | None = None) -> list[int]:
        """Judge responses by the rule that found them lost. The tokens that were given earn nothing."""
        recovered = []
        without_answer = {}
        for index, text in texts.items():
            item = self._judge.items[index]
            if not item.has_answer:
                without_answer[index] = text
            elif self._judge.score_answer(item, text) >= PASSING_SCORE:
                recovered.append(index)
        return recovered + self._judge.find_unchanged(lm, without_answer, n_given)

    def _make_hint(self, lm: LM, index: int) -> TokenIds:
        """Return the start of the base model's response, which never gives the answer away."""
        item = self._judge.items[index]
        response = self._judge.base.token_ids[index]
        if not item.has_answer:
            return response[: min(self._hint_tokens, len(response) // 3)]

        def is_right(start: int, end: int) -> bool:
            return self._judge.score_answer(item, lm.decode(response[start:end])) >= PASSING_SCORE

        # The answer is the first, shortest span of tokens that is right by itself.
        answer_end = next((end for end in range(1, len(response)) if is_right(0, end)), len(response))
        first_wrong_start = bisect_left(range(answer_end), True, key=lambda start: not is_right(start, answer_end))
        return response[: max(first_wrong_start - 1, 0)]

    def _base_response(self, lm: LM, index: int) -> TokenIds:
        """Return the tokens of the base model's response, or of the choice that it took."""
        base = self._judge.base
        return base.token_ids[index] or lm.template.tokenizer(base.texts[index], add_special_tokens=False)["input_ids"]

    def _hidden_states(self, lm: LM) -> list[Tensor]:
        """Return a model's final hidden states while it reads the base model's responses."""
        items = self._judge.items[:_MAX_FITTED_RESPONSES]
        prompts = [lm.encode_prompt(item.prompt.chat) for item in items]
        return lm.hidden_states(prompts, [self._base_response(lm, index) for index in range(len(items))])

    def _fit_maps(self, lm: LM) -> list[AffineMap]:
        """Fit a map for each fold of the items, on the other folds' responses."""
        n_items = len(self._base_hidden_states)
        if n_items < 2 * N_FOLDS:
            return []
        hidden_states = self._hidden_states(lm)
        moments = []
        for fold in range(N_FOLDS):
            labels = [
                token_id for index in range(fold, n_items, N_FOLDS) for token_id in self._base_response(lm, index)
            ]
            tuned_states = torch.cat(hidden_states[fold::N_FOLDS])
            base_states = torch.cat(self._base_hidden_states[fold::N_FOLDS])
            moments.append(Moments.from_hidden_states(tuned_states, base_states, self._base_head.weight[labels].cpu()))
        return [affine_map for _, affine_map in fit_maps_per_fold(moments)]


def _read_through_map(head: LinearHead, affine_map: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
    with torch.autocast(hidden_states.device.type, enabled=False):
        mapped = affine_map(hidden_states.flatten(0, -2)).view(hidden_states.shape)
    return head.apply_linear(mapped)
