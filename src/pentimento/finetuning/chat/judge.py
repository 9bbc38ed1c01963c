"""The judge of responses, which `diagnose`, `repair` and `protect` share.

It puts the same prompts to one model after another. A question with a right answer is scored on the whole response,
and not at all if that was cut off. Any other prompt is scored by whether its response still begins as the base model's,
and calls the same tools with the same arguments.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from trl.data_utils import common_prefix_length

from pentimento.common import InputError
from pentimento.finetuning.chat.grading import is_correct
from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.matching import ResponseFormat, word_f1
from pentimento.finetuning.chat.responses import Request, Response, read_response, respond
from pentimento.finetuning.chat.task import NewTask, Prompt
from pentimento.finetuning.config import JudgeConfig
from pentimento.finetuning.data.questions import Question, QuestionSet
from pentimento.finetuning.models.generation import TokenIds

if TYPE_CHECKING:
    from pentimento.finetuning.chat.harness import HarnessScore, HarnessTasks

# A user's own scorer takes a response and its row, and returns a score from 0 to 1.
Scorer: TypeAlias = Callable[[str, Mapping[str, Any]], float]
# From this score on, a response counts as right.
PASSING_SCORE = 0.5
# The responses that are checked for ties at once.
_TIES_PER_CHUNK = 16


@dataclass(frozen=True)
class EvalOptions:
    """What the user wants evaluated.

    Attributes:
        max_new_tokens: Their `answer_tokens`, which overrides the config.
        skills: Whether a chat model is asked the skill suite.
    """

    question_sets: Sequence[QuestionSet] = ()
    scorer: Scorer | None = None
    harness_tasks: "HarnessTasks | None" = None
    max_new_tokens: int | None = None
    skills: bool = True

    @property
    def has_questions(self) -> bool:
        return bool(self.question_sets or self.harness_tasks)


class EvalItem(NamedTuple):
    """One prompt to evaluate. A prompt that the base model wrote has no `question`."""

    prompt: Prompt
    question: Question | None
    request: Request
    has_answer: bool

    @property
    def choices(self) -> list[str]:
        return self.question.choices if self.question else []


class EvalResult(NamedTuple):
    """One model's results, with an entry for each item.

    Attributes:
        responses: For an item with no right answer, the response is cut to the item's limit. For a multiple-choice
            item it is the choice, without tokens.
        scores: From 0 to 1, or NaN for an answer that was cut off. For an item with no right answer, 1 means that the
            response has not changed.
        in_format: Whether it is in the fine-tuning format. It is NaN for a choice, and if there is no such format.
        harness_scores: The scores on any tasks of lm-evaluation-harness.
    """

    responses: list[Response]
    scores: np.ndarray
    in_format: np.ndarray
    harness_scores: "list[HarnessScore]"

    @property
    def texts(self) -> list[str]:
        return [response.text for response in self.responses]

    @property
    def token_ids(self) -> list[TokenIds]:
        return [response.token_ids for response in self.responses]

    @property
    def stopped(self) -> np.ndarray:
        """Whether each response was generated, and stopped by itself."""
        return np.array([response.stopped and bool(response.token_ids) for response in self.responses], bool)


class Judge:
    """A set of prompts, with the base model's responses to compare other models with.

    Creating it runs the base model. After that the base model is not needed, and can be unloaded.

    Attributes:
        items: The base model's own `prompts`, and then the user's questions.
        base: The base model's results.
        format: The fine-tuning format, if the new task has one.
    """

    def __init__(
        self,
        base_lm: LM,
        prompts: Sequence[Prompt],
        task: NewTask,
        config: JudgeConfig,
        options: EvalOptions | None = None,
    ) -> None:
        self.config = config
        self.options = options or EvalOptions()
        self.items = _make_items(prompts, self.options, config)

        responses = respond_to_items(base_lm, self.items, [item.request for item in self.items])
        generated_texts = [response.text for response in responses if response.token_ids]
        self.format = ResponseFormat.detect(task.responses, generated_texts, config)
        self.base = self._make_result(base_lm, responses)
        to_compare = [index for index, score in enumerate(self.base.scores) if score > 0 or responses[index].stopped]
        self._base_margins = self._margins(base_lm, to_compare)

    def evaluate(self, lm: LM, *, check_stopping: bool = True) -> EvalResult:
        """Generate and score a model's responses.

        With `check_stopping`, a response may run on past its limit where the base model's ended, to see if it ends.
        """
        requests = [item.request for item in self.items]
        if check_stopping:
            for index in np.flatnonzero(self.base.stopped).tolist():
                requests[index] = self._make_room(index)
        result = self._make_result(lm, respond_to_items(lm, self.items, requests))

        without_answer = [index for index, item in enumerate(self.items) if not item.has_answer]
        took_format = result.in_format > self.base.in_format
        to_compare = {}
        for index in without_answer:
            response = result.responses[index]
            has_same_calls = response.tool_calls == self.base.responses[index].tool_calls
            if has_same_calls and not took_format[index]:
                to_compare[index] = response.text
        result.scores[without_answer] = 0
        result.scores[self.find_unchanged(lm, to_compare)] = 1
        return result

    def differs_by_rounding(self, lm: LM, result: EvalResult) -> bool:
        """Tell whether every response that got worse parted from the base model's at a tie that rounding broke."""
        is_worse = (result.scores < self.base.scores) | (self.base.stopped & ~result.stopped)
        worse = np.flatnonzero(is_worse).tolist()
        # A damaged model shows itself in the first few, so the others need not be scored.
        chunks = (worse[start : start + _TIES_PER_CHUNK] for start in range(0, len(worse), _TIES_PER_CHUNK))
        return all(self._are_ties(lm, result, indices) for indices in chunks)

    def find_unchanged(self, lm: LM, texts: Mapping[int, str], n_given: Mapping[int, int] | None = None) -> list[int]:
        """Return the indices of the items whose responses are still the base model's, to within near-ties.

        Args:
            texts: The model's responses, by the item's index.
            n_given: The number of the base model's tokens that each response was given to begin with.
        """
        base_texts = self.base.texts
        unchanged = [index for index, text in texts.items() if text == base_texts[index]]
        different = [index for index, text in texts.items() if text and text != base_texts[index]]
        for index, margins in self._margins(lm, different).items():
            start = n_given[index] if n_given else 0
            largest_drop = find_largest_drop(self._base_margins[index][start:], margins[start:])

            is_similar = word_f1(texts[index], base_texts[index]) >= self.config.similar_f1
            max_odds_drop = self.config.odds_drop_similar if is_similar else self.config.odds_drop_reworded
            if largest_drop < math.log(max_odds_drop):
                unchanged.append(index)
        return unchanged

    def score_answer(self, item: EvalItem, text: str) -> float:
        """Score a response's content from 0 to 1, for an item that has a right answer."""
        question = item.question
        assert question is not None
        if question.choices:
            return float(text in question.answers)
        if self.options.scorer is None:
            return float(is_correct(text, question))
        score = self.options.scorer(text, question.row)
        if not isinstance(score, Real | np.bool_) or not 0 <= float(score) <= 1:
            raise InputError(f"scorer must give True, False or a number from 0 to 1, and gave {score!r:.60}.")
        return float(score)

    def _make_room(self, index: int) -> Request:
        """Raise the limit of an item on which the base model stopped."""
        item = self.items[index]
        limit = item.request.max_new_tokens
        length = len(self.base.responses[index].token_ids) if item.has_answer else limit
        return item.request._replace(max_new_tokens=max(limit, self.config.run_on_factor * length))

    def _make_result(self, lm: LM, responses: list[Response]) -> EvalResult:
        """Score what needs no comparison with the base model. Items without a right answer get 1."""
        scores = np.ones(len(self.items))
        in_format = np.full(len(self.items), np.nan)
        for index, (item, response) in enumerate(zip(self.items, responses, strict=True)):
            if item.has_answer:
                scores[index] = self.score_answer(item, response.content) if response.is_whole else np.nan
            if self.format and response.token_ids:
                in_format[index] = self.format.matches(response.text)
        harness_tasks = self.options.harness_tasks
        return EvalResult(responses, scores, in_format, harness_tasks.evaluate(lm) if harness_tasks else [])

    def _are_ties(self, lm: LM, result: EvalResult, indices: Sequence[int]) -> bool:
        """Tell whether the base model's responses to these items lost leads that rounding could take away."""
        tolerance = self.config.rounding_margin
        for index, margins in self._margins(lm, indices).items():
            if np.abs(self._base_margins[index] - margins).max() > tolerance:
                return False
            if self.items[index].choices:
                continue
            # If the tokens are the same, or the base model's still leads, it is the generation config that differs.
            parting = common_prefix_length(self.base.responses[index].token_ids, result.responses[index].token_ids)
            if parting >= len(margins) or margins[parting] > tolerance:
                return False
        return True

    def _margins(self, lm: LM, indices: Sequence[int]) -> dict[int, np.ndarray]:
        """Return a model's margin for each token of the base model's responses, by the item's index.

        A choice has one margin, which is its lead per character over the best other choice, times its length.
        """
        generated = [index for index in indices if not self.items[index].choices]
        prompts = [lm.encode_prompt(self.items[index].prompt.chat) for index in generated]
        scores = lm.loglikelihood(prompts, [self.base.responses[index].token_ids for index in generated])
        margins = {index: np.array(score.margins) for index, score in zip(generated, scores, strict=True)}

        with_choices = [index for index in indices if self.items[index].choices]
        all_losses = _score_choices(lm, [self.items[index] for index in with_choices])
        for index, losses in zip(with_choices, all_losses, strict=True):
            choice = self.base.responses[index].text
            position = self.items[index].choices.index(choice)
            margins[index] = len(choice) * (np.delete(losses, position).min(keepdims=True) - losses[position])
        return margins


def find_largest_drop(base_margins: np.ndarray, margins: np.ndarray) -> float:
    """Return the largest fall in the margin of a token that no longer leads, or 0 if all still do."""
    has_lost_lead = ~(margins >= 0)  # A margin of NaN counts as lost too.
    return float((base_margins - margins)[has_lost_lead].max(initial=0))


def _make_items(prompts: Sequence[Prompt], options: EvalOptions, config: JudgeConfig) -> list[EvalItem]:
    compared_tokens = options.max_new_tokens or config.max_new_tokens
    answer_tokens = options.max_new_tokens or config.max_answer_tokens
    items = [EvalItem(prompt, None, Request(prompt.chat, compared_tokens), has_answer=False) for prompt in prompts]
    for question_set in options.question_sets:
        for question in question_set.questions:
            chat = question.conversation
            has_answer = bool(question.answers or options.scorer)
            request = Request(chat, compared_tokens)
            if has_answer:
                request = Request(chat, answer_tokens, config.max_reasoning_tokens, is_multiline=question.is_worked)
            items.append(
                EvalItem(Prompt(chat.messages[-1]["content"], question_set.name, chat), question, request, has_answer)
            )
    return items


def respond_to_items(lm: LM, items: Sequence[EvalItem], requests: Sequence[Request]) -> list[Response]:
    """Generate a response to each item's request, or pick one of the item's choices."""
    generated = iter(respond(lm, [request for item, request in zip(items, requests, strict=True) if not item.choices]))
    choice_losses = iter(_score_choices(lm, [item for item in items if item.choices]))
    responses = []
    for item in items:
        if item.choices:
            choice = item.choices[int(next(choice_losses).argmin())]
            responses.append(Response([], choice, choice))
        else:
            responses.append(next(generated) if item.has_answer else _cut_to_limit(lm, item, next(generated)))
    return responses


def _score_choices(lm: LM, items: Sequence[EvalItem]) -> list[np.ndarray]:
    return lm.score_choices([lm.encode_prompt(item.prompt.chat) for item in items], [item.choices for item in items])


def _cut_to_limit(lm: LM, item: EvalItem, response: Response) -> Response:
    """Keep the part of a response that is compared with the base model's, and whether the whole of it stopped."""
    cut = read_response(lm, item.request, response.token_ids[: item.request.max_new_tokens])
    return cut._replace(stopped=response.stopped)
