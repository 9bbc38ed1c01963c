"""Find which of its lost responses a fine-tuned model still knows.

It gets two kinds of help, one at a time. It is given a prefix of the base model's response, which stops short of the
answer. Or it is realigned: its final hidden states go through an affine map to the base model's head.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pentimento.finetuning.chat.judge import PASSING_SCORE, Judge, respond_to_items
from pentimento.finetuning.chat.lm import LM, cache_key
from pentimento.finetuning.chat.responses import Request, Response
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.decompose.maps import N_FOLDS, Moments, fit_maps_per_fold
from pentimento.finetuning.models.generation import TokenIds
from pentimento.finetuning.models.head import LinearHead

# The most responses whose hidden states are kept, to fit the maps on, and the most tokens of each.
_MAX_FITTED_RESPONSES = 192
_MAX_FITTED_TOKENS = 64
# With help, a response may be this many times as long as the base model's, and this many tokens more.
_LENGTH_FACTOR = 2
_EXTRA_TOKENS = 16


class Realignment:
    """The base model's head, and its hidden states on some of its own responses, to which another model's are mapped.

    Response number `i` is in fold `i % N_FOLDS`.
    """

    def __init__(
        self, base_lm: LM, base_head: LinearHead, chats: list[Conversation], responses: list[TokenIds]
    ) -> None:
        self._base_head = base_head
        self._chats = chats
        self._responses = responses
        self._name = f"realigned {cache_key(responses)}"
        self._base_hidden_states = self._hidden_states(base_lm) if len(responses) >= 2 * N_FOLDS else []

    def realign_per_fold(self, lm: LM) -> list[LM]:
        """Return the model for each fold, under a map fitted on the others. There is none with too few responses."""
        if not self._base_hidden_states:
            return []
        realigned = []
        for fold, maps in enumerate(fit_maps_per_fold(self._compute_moments(lm))):
            readout = partial(_read_through_map, self._base_head, maps.affine)
            realigned.append(replace(lm, cache=lm.cache / f"{self._name} {fold}", readout=readout))
        return realigned

    def _hidden_states(self, lm: LM) -> list[Tensor]:
        return lm.hidden_states([lm.encode_prompt(chat) for chat in self._chats], self._responses)

    def _compute_moments(self, lm: LM) -> list[Moments]:
        hidden_states = self._hidden_states(lm)
        moments = []
        for fold in range(N_FOLDS):
            labels = [token_id for response in self._responses[fold::N_FOLDS] for token_id in response]
            tuned_states = torch.cat(hidden_states[fold::N_FOLDS])
            base_states = torch.cat(self._base_hidden_states[fold::N_FOLDS])
            moments.append(Moments.from_hidden_states(tuned_states, base_states, self._base_head.weight[labels].cpu()))
        return moments


def _read_through_map(head: LinearHead, affine_map: Callable[[Tensor], Tensor], hidden_states: Tensor) -> Tensor:
    with torch.autocast(hidden_states.device.type, enabled=False):
        mapped = affine_map(hidden_states.flatten(0, -2)).view(hidden_states.shape)
    return head.apply_linear(mapped)


def cut_before_answer(response: TokenIds, holds_answer: Callable[[TokenIds], bool]) -> TokenIds:
    """Return the tokens before the answer, which is the first and shortest span that holds it by itself."""
    answer_end = next((end for end in range(1, len(response)) if holds_answer(response[:end])), len(response))
    starts = range(answer_end)
    first_wrong_start = bisect_left(starts, True, key=lambda start: not holds_answer(response[start:answer_end]))
    return response[: max(first_wrong_start - 1, 0)]


def cut_opening(response: TokenIds, n_tokens: int) -> TokenIds:
    """Return the first tokens of a response, but no more than a third of it."""
    return response[: min(n_tokens, len(response) // 3)]


def make_helped_request(request: Request, base: Response, prefix: Sequence[int] = ()) -> Request:
    """Make a request whose response may be somewhat longer than the base model's. A longer one has not come back."""
    longest = request.max_new_tokens + request.max_reasoning_tokens
    limit = min(_LENGTH_FACTOR * len(base.token_ids) + _EXTRA_TOKENS, longest)
    return request._replace(max_new_tokens=limit, max_reasoning_tokens=0, prefix=prefix)


class RecoveryProbe:
    """Both kinds of help, for the items of a `Judge`."""

    def __init__(self, judge: Judge, base_lm: LM, base_head: LinearHead, hint_tokens: int) -> None:
        self._judge = judge
        self._hint_tokens = hint_tokens
        chats = [item.prompt.chat for item in judge.items[:_MAX_FITTED_RESPONSES]]
        responses = []
        for response in judge.base.responses[:_MAX_FITTED_RESPONSES]:
            choice_ids = base_lm.template.tokenizer.encode(response.text, add_special_tokens=False, verbose=False)
            responses.append((response.token_ids or choice_ids)[:_MAX_FITTED_TOKENS])
        self._realignment = Realignment(base_lm, base_head, chats, responses)

    def recover_with_hints(self, lm: LM, lost: Sequence[int]) -> list[int]:
        """Return those of the `lost` items that come back once their response has been begun."""
        hints = {index: self._make_hint(lm, index) for index in lost if not self._judge.items[index].choices}
        return self._find_recovered(lm, hints)

    def recover_by_realignment(self, lm: LM, lost: Sequence[int]) -> list[int]:
        """Return those of the `lost` items that come back through a map that was fitted on other items."""
        recovered = []
        for fold, realigned in enumerate(self._realignment.realign_per_fold(lm)):
            recovered += self._find_recovered(realigned, {index: [] for index in lost if index % N_FOLDS == fold})
        return recovered

    def _find_recovered(self, lm: LM, hints: dict[int, TokenIds]) -> list[int]:
        """Judge responses by the rule that found them lost. The tokens that were given earn nothing."""
        judge = self._judge
        items = [judge.items[index] for index in hints]
        requests = [
            make_helped_request(judge.items[index].request, judge.base.responses[index], hint)
            for index, hint in hints.items()
        ]
        recovered = []
        without_answer = {}
        for index, item, response in zip(hints, items, respond_to_items(lm, items, requests), strict=True):
            if not item.has_answer:
                without_answer[index] = response.text
            elif response.is_whole and judge.score_answer(item, response.content) >= PASSING_SCORE:
                recovered.append(index)
        n_given = {index: len(hint) for index, hint in hints.items()}
        return recovered + judge.find_unchanged(lm, without_answer, n_given)

    def _make_hint(self, lm: LM, index: int) -> TokenIds:
        """Return the start of the base model's response, which never gives the answer away."""
        item = self._judge.items[index]
        response = self._judge.base.responses[index].token_ids
        if not item.has_answer:
            return cut_opening(response, self._hint_tokens)
        return cut_before_answer(
            response, lambda span: self._judge.score_answer(item, lm.decode(span)) >= PASSING_SCORE
        )
