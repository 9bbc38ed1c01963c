"""Find how much of each lost skill comes back with a prefix, or with realigned hidden states.

A map that realigns is fitted on the base model's responses to other prompts of the suite than those it is used on.
"""

import numpy as np

from pentimento.finetuning.chat.comparison import HELP_KINDS
from pentimento.finetuning.chat.grading import contains_answer
from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.recovery import Realignment, cut_before_answer, cut_opening, make_helped_request
from pentimento.finetuning.chat.responses import Request, Response, read_response, respond
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.decompose.maps import N_FOLDS
from pentimento.finetuning.models.generation import TokenIds
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.skills.checks import score_response
from pentimento.finetuning.skills.evaluate import ALONE, IN_CONTEXT, STOPPING, SkillEvaluator, SkillResult
from pentimento.finetuning.skills.suite import SKILLS
from pentimento.finetuning.skills.verdicts import LOST

# The most prompts of one skill that are asked again.
_MAX_PROBED = 24


class SkillRecovery:
    """What is needed of the base model to help another model with the suite."""

    def __init__(self, evaluator: SkillEvaluator, base_lm: LM, base_head: LinearHead, hint_tokens: int) -> None:
        self._evaluator = evaluator
        self._hint_tokens = hint_tokens
        config = evaluator.config
        candidates = [index for index in evaluator.select(ALONE, STOPPING) if evaluator.base.passed[index] == 1]
        fitted = _spread(candidates, config.n_fitted_responses)
        chats = [evaluator.prompts[index].chat for index in fitted]
        responses = [self._get_base_response(index).token_ids[: config.fitted_tokens] for index in fitted]
        self._realignment = Realignment(base_lm, base_head, chats, responses)
        self._fold_by_text = {_get_text(chat): position % N_FOLDS for position, chat in enumerate(chats)}

    def recover(self, lm: LM, result: SkillResult) -> np.ndarray:
        """Return (prompts, 2): whether a prefix, and realignment, bring a response back. It is NaN where not tried."""
        evaluator = self._evaluator
        recovered = np.full((len(evaluator.prompts), len(HELP_KINDS)), np.nan)
        lost = [index for skill in SKILLS for index in self._select_lost(result, skill)]
        if not lost:
            return recovered
        recovered[lost, 0] = self._ask_again(lm, result, {index: self._make_prefix(lm, index) for index in lost})
        recovered[lost, 1] = 0
        for fold, realigned in enumerate(self._realignment.realign_per_fold(lm)):
            # A prompt that no map was fitted on can go with any.
            in_fold = [
                index for index in lost if self._fold_by_text.get(_get_text(evaluator.prompts[index].chat), 0) == fold
            ]
            recovered[in_fold, 1] = self._ask_again(realigned, result, {index: [] for index in in_fold})
        return recovered

    def _select_lost(self, result: SkillResult, skill: str) -> list[int]:
        """Select failed prompts of a skill that was lost, from the first setting in which it was.

        A response that fails and also runs on counts for its own skill, and not for stopping.
        """
        evaluator = self._evaluator
        for setting in (ALONE, IN_CONTEXT):
            if evaluator.compare(result, setting, skill).name != LOST:
                continue
            base_scores = evaluator.get_scores(evaluator.base, setting, skill)
            indices = evaluator.select(setting, skill)[evaluator.get_scores(result, setting, skill) < base_scores]
            if skill == STOPPING:
                indices = indices[result.passed[indices] != 0]
            return _spread(indices.tolist(), _MAX_PROBED)
        return []

    def _ask_again(self, lm: LM, result: SkillResult, prefixes: dict[int, TokenIds]) -> list[bool]:
        requests = [self._make_request(index, prefix) for index, prefix in prefixes.items()]
        is_recovered = []
        for index, response in zip(prefixes, respond(lm, requests), strict=True):
            if result.passed[index] == 0:
                is_recovered.append(score_response(self._evaluator.prompts[index], response) == 1)
            else:
                is_recovered.append(response.stopped)
        return is_recovered

    def _make_request(self, index: int, prefix: TokenIds) -> Request:
        request = self._evaluator.make_request(self._evaluator.prompts[index])
        return make_helped_request(request, self._get_base_response(index), prefix)

    def _make_prefix(self, lm: LM, index: int) -> TokenIds:
        """Return the start of the base model's response: up to the answer, or a few tokens that do not pass alone."""
        prompt = self._evaluator.prompts[index]
        token_ids = self._get_base_response(index).token_ids
        if list(prompt.rules) == ["mentions"]:
            return cut_before_answer(token_ids, lambda span: contains_answer(lm.decode(span), prompt.rules["mentions"]))

        prefix = cut_opening(token_ids, self._hint_tokens)
        request = self._make_request(index, [])
        while prefix and prompt.rules and not prompt.is_lookalike:
            if score_response(prompt, read_response(lm, request, prefix)._replace(is_whole=True)) == 0:
                break
            prefix = prefix[:-1]
        return prefix

    def _get_base_response(self, index: int) -> Response:
        response = self._evaluator.base.responses[index]
        assert response is not None  # Only prompts that the base model passed are fitted on, or lost.
        return response


def _get_text(chat: Conversation) -> str:
    """Return the last message, which is the same for a prompt alone and in context."""
    return chat.messages[-1]["content"]


def _spread(indices: list[int], n_wanted: int) -> list[int]:
    """Take up to `n_wanted` indices, at even intervals."""
    positions = np.linspace(0, len(indices) - 1, min(n_wanted, len(indices))).round().astype(int)
    return [int(indices[position]) for position in positions]
