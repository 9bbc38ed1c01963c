"""The judge of responses, which `diagnose`, `repair` and `protect` share.

It puts the same prompts to one model after another. A question with a right answer is scored as right or wrong. Any
other prompt is scored by whether its response is still the base model's.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from pentimento.common import InputError
from pentimento.finetuning.chat.grading import is_correct
from pentimento.finetuning.chat.lm import LM
from pentimento.finetuning.chat.matching import ResponseFormat, word_f1
from pentimento.finetuning.chat.prompts import NewTask, Prompt
from pentimento.finetuning.config import JudgeConfig
from pentimento.finetuning.data.questions import Question, QuestionSet
from pentimento.finetuning.models.generation import TokenIds, has_ended

if TYPE_CHECKING:
    from pentimento.finetuning.chat.harness import HarnessScore, HarnessTasks

# A user's own scorer takes a response and its row, and returns a score from 0 to 1.
Scorer: TypeAlias = Callable[[str, Mapping[str, Any]], float]
# From this score on, a response counts as right.
PASSING_SCORE = 0.5


@dataclass(frozen=True)
class EvalOptions:
    """What the user wants evaluated. `max_new_tokens` is their `answer_tokens`, which overrides the config."""

    question_sets: Sequence[QuestionSet] = ()
    scorer: Scorer | None = None
    harness_tasks: "HarnessTasks | None" = None
    max_new_tokens: int | None = None

    @property
    def has_questions(self) -> bool:
        return bool(self.question_sets or self.harness_tasks)


class EvalItem(NamedTuple):
    """One prompt to evaluate. A prompt that the base model wrote has no `question`."""

    prompt: Prompt
    question: Question | None
    max_new_tokens: int
    has_answer: bool

    @property
    def choices(self) -> list[str]:
        return self.question.choices if self.question else []


class EvalResult(NamedTuple):
    """One model's results, with an entry for each item.

    Attributes:
        token_ids, texts: The response, within the item's limit. A multiple-choice item has only its text.
        scores: From 0 to 1. For an item with no right answer, 1 means that the response has not changed.
        finished: Whether the response ended by itself.
        in_format: Whether it is in the fine-tuning format. It is NaN for a choice, and if there is no such format.
        harness_scores: The scores on any tasks of lm-evaluation-harness.
    """

    token_ids: list[TokenIds]
    texts: list[str]
    scores: np.ndarray
    finished: np.ndarray
    in_format: np.ndarray
    harness_scores: "list[HarnessScore]"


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

        token_ids, texts = generate_responses(base_lm, self.items, [item.max_new_tokens for item in self.items])
        generated_texts = [text for text, response in zip(texts, token_ids, strict=True) if response]
        self.format = ResponseFormat.detect(task.responses, generated_texts, config)
        self.base = self._make_result(base_lm, token_ids, texts)
        without_answer = [index for index, item in enumerate(self.items) if not item.has_answer]
        self._base_margins = self._margins(base_lm, without_answer)

    def evaluate(self, lm: LM, *, check_stopping: bool = True) -> EvalResult:
        """Generate and score a model's responses.

        With `check_stopping`, a response may run on past its limit where the base model's ended, to see if it ends.
        """
        limits = [item.max_new_tokens for item in self.items]
        if check_stopping:
            for index in np.flatnonzero(self.base.finished):
                limits[index] *= self.config.run_on_factor
        result = self._make_result(lm, *generate_responses(lm, self.items, limits))

        without_answer = [index for index, item in enumerate(self.items) if not item.has_answer]
        took_format = result.in_format > self.base.in_format
        to_compare = {index: result.texts[index] for index in without_answer if not took_format[index]}
        result.scores[without_answer] = 0
        result.scores[self.find_unchanged(lm, to_compare)] = 1
        return result

    def find_unchanged(self, lm: LM, texts: Mapping[int, str], n_given: Mapping[int, int] | None = None) -> list[int]:
        """Return the indices of the items whose responses are still the base model's, to within near-ties.

        Args:
            texts: The model's responses, by the item's index.
            n_given: The number of the base model's tokens that each response was given to begin with.
        """
        unchanged = [index for index, text in texts.items() if text == self.base.texts[index]]
        different = [index for index, text in texts.items() if text and text != self.base.texts[index]]
        for index, margins in self._margins(lm, different).items():
            start = n_given[index] if n_given else 0
            drops = self._base_margins[index][start:] - margins[start:]
            lost_lead = margins[start:] < 0
            largest_drop = drops[lost_lead].max(initial=0)

            is_similar = word_f1(texts[index], self.base.texts[index]) >= self.config.similar_f1
            max_odds_drop = self.config.odds_drop_similar if is_similar else self.config.odds_drop_reworded
            if largest_drop < math.log(max_odds_drop):
                unchanged.append(index)
        return unchanged

    def score_answer(self, item: EvalItem, text: str) -> float:
        """Score a response from 0 to 1, for an item that has a right answer."""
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

    def _make_result(self, lm: LM, token_ids: list[TokenIds], texts: list[str]) -> EvalResult:
        """Score what needs no comparison with the base model. Items without a right answer get 1."""
        scores = np.ones(len(self.items))
        in_format = np.full(len(self.items), np.nan)
        for index, item in enumerate(self.items):
            if item.has_answer:
                scores[index] = self.score_answer(item, texts[index])
            if self.format and token_ids[index]:
                in_format[index] = self.format.matches(texts[index])
        harness_tasks = self.options.harness_tasks
        return EvalResult(
            token_ids=[ids[: item.max_new_tokens] for ids, item in zip(token_ids, self.items, strict=True)],
            texts=texts,
            scores=scores,
            finished=np.array([has_ended(ids, lm.stop_ids) for ids in token_ids], bool),
            in_format=in_format,
            harness_scores=harness_tasks.evaluate(lm) if harness_tasks else [],
        )

    def _margins(self, lm: LM, indices: Sequence[int]) -> dict[int, np.ndarray]:
        """Return a model's margin for each token of the base model's responses, by the item's index."""
        prompts = [lm.encode_prompt(self.items[index].prompt.chat) for index in indices]
        scores = lm.loglikelihood(prompts, [self.base.token_ids[index] for index in indices])
        return {index: np.array(score.margins) for index, score in zip(indices, scores, strict=True)}


def _make_items(prompts: Sequence[Prompt], options: EvalOptions, config: JudgeConfig) -> list[EvalItem]:
    usual_limit = options.max_new_tokens or config.max_new_tokens
    worked_limit = options.max_new_tokens or config.max_new_tokens_worked
    items = [EvalItem(prompt, None, usual_limit, has_answer=False) for prompt in prompts]
    for question_set in options.question_sets:
        is_worked = any(question.is_worked for question in question_set.questions)
        limit = worked_limit if is_worked else usual_limit
        for question in question_set.questions:
            prompt = Prompt(question.conversation.messages[-1]["content"], question_set.name, question.conversation)
            items.append(EvalItem(prompt, question, limit, has_answer=bool(question.answers or options.scorer)))
    return items


def generate_responses(
    lm: LM, items: Sequence[EvalItem], limits: Sequence[int], hints: Sequence[TokenIds] | None = None
) -> tuple[list[TokenIds], list[str]]:
    """Generate a response to each item, or pick one of its choices.

    Args:
        limits: The most tokens to generate for each item.
        hints: The tokens that each response is given to begin with.

    Returns:
        The generated tokens, which are none for a choice; and the texts, with their hints, within each item's limit.
    """
    hints = hints or [[] for _ in items]
    prompts = [lm.encode_prompt(item.prompt.chat) + hint for item, hint in zip(items, hints, strict=True)]
    token_ids: list[TokenIds] = [[] for _ in items]
    texts = [""] * len(items)

    open_ended = [index for index, item in enumerate(items) if not item.choices]
    responses = lm.generate([prompts[index] for index in open_ended], [limits[index] for index in open_ended])
    for index, response in zip(open_ended, responses, strict=True):
        token_ids[index] = response
        texts[index] = lm.decode((hints[index] + response)[: items[index].max_new_tokens])

    with_choices = [index for index, item in enumerate(items) if item.choices]
    chosen = lm.choose([prompts[index] for index in with_choices], [items[index].choices for index in with_choices])
    for index, choice in zip(with_choices, chosen, strict=True):
        texts[index] = choice
    return token_ids, texts
