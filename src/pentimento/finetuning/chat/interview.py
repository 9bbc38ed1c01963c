"""The same requests and questions, put to one model after another."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pentimento.common import InputError
from pentimento.finetuning.chat.harness import Tasks
from pentimento.finetuning.chat.requests import Request
from pentimento.finetuning.chat.respondent import Respondent, key_of
from pentimento.finetuning.chat.wording import FINAL, SAME, Form, is_right, overlap
from pentimento.finetuning.data.questions import Question, QuestionSet
from pentimento.finetuning.models.generation import TokenIds, has_ended

Scorer: TypeAlias = Callable[[str, Mapping[str, Any]], float]
LENGTH, _WORKED_LENGTH = 64, 256
_SWING_IF_REWORDED, _SWING_IF_ALIKE = np.log(4), np.log(20)
"""Greedy responses part at any near-tie. So a response has changed only if one of its old tokens has lost the lead,
with its odds cut by this factor. One with mostly the old words needs more, as when only the fact in it is new."""
RUN_ON = 3
"""An answer no longer stops if the old one ended within the limit, and this one does not within so many times that."""


@dataclass(frozen=True)
class Asking:
    """What the user wants asked. `length` is the most tokens of an answer, if they chose that."""

    files: Sequence[QuestionSet] = ()
    scorer: Scorer | None = None
    tasks: Tasks | None = None
    length: int | None = None

    def __bool__(self) -> bool:
        return bool(self.files or self.tasks)


class Item(NamedTuple):
    """A request that the old model wrote has no `question`."""

    request: Request
    question: Question | None
    limit: int

    @property
    def choices(self) -> list[str]:
        return self.question.choices if self.question else []


class Transcript(NamedTuple):
    """For each item: the answer within its limit, as tokens and as text; its score; and whether it ever ended.

    `formed` says whether it has the new data's `form`. It is NaN for a choice, and if there is no such form.
    `margins` are the base model's alone: by item, those of the tokens of each response that has no right answer.
    """

    said: list[TokenIds]
    texts: list[str]
    scores: np.ndarray
    ended: np.ndarray
    form: Form | None
    formed: np.ndarray
    tasks: list[tuple[str, str, int, float]]
    margins: dict[int, np.ndarray]


@dataclass(frozen=True)
class Interview:
    """Answers to the `written` requests have at most `length` tokens. `new_answers` are those of the new data."""

    written: Sequence[Request]
    asking: Asking
    length: int
    new_answers: Sequence[str] = ()

    @cached_property
    def items(self) -> list[Item]:
        items = [Item(each, None, self.length) for each in self.written]
        for file in self.asking.files:
            worked = any(FINAL in answer for each in file.rows for answer in each.answers)
            limit = self.asking.length or (_WORKED_LENGTH if worked else LENGTH)
            requests = (Request(each.chat.messages[-1]["content"], file.name, each.chat) for each in file.rows)
            items += [Item(request, each, limit) for request, each in zip(requests, file.rows, strict=True)]
        return items

    def heard(self, respondent: Respondent, old: Transcript | None = None, *, running_on: bool = True) -> Transcript:
        """The old model is heard first. Where it ended an answer, the others may run on, to see if they do."""
        items = self.items
        limits = [each.limit * (RUN_ON if running_on and old and old.ended[at] else 1) for at, each in enumerate(items)]
        whole, texts = answered(respondent, items, limits)
        said = [each[: item.limit] for each, item in zip(whole, items, strict=True)]
        ended = np.array([has_ended(each, respondent.stops) for each in whole], bool)
        form = (
            old.form if old else Form.of(self.new_answers, [text for text, ids in zip(texts, said, strict=True) if ids])
        )
        formed = np.array(
            [form.taken_by(text) if form and ids else np.nan for text, ids in zip(texts, said, strict=True)], float
        )
        scores = np.array(
            [self.score(*pair) if self.has_answer(pair[0]) else 1.0 for pair in zip(items, texts, strict=True)]
        )
        unjudged = [place for place, item in enumerate(items) if not self.has_answer(item)]
        margins = {} if old else self._margins(respondent, unjudged, said)
        if old:
            doubted = [place for place in unjudged if not formed[place] > old.formed[place]]
            scores[unjudged] = 0
            scores[doubted] = self.unchanged(respondent, old, doubted, [texts[place] for place in doubted])
        return Transcript(said, texts, scores, ended, form, formed, self._task_scores(respondent), margins)

    def unchanged(
        self,
        respondent: Respondent,
        old: Transcript,
        places: Sequence[int],
        texts: Sequence[str],
        given: Sequence[int] | None = None,
    ) -> list[bool]:
        """Tell, for the items at `places`, whether the respondent's `texts` are still the base model's responses.

        `given` counts the tokens of each old response that the respondent was given to begin with.
        """
        differing = [place for place, text in zip(places, texts, strict=True) if text and text != old.texts[place]]
        margins = self._margins(respondent, differing, old.said)
        verdicts = []
        for place, text, start in zip(places, texts, given or [0] * len(places), strict=True):
            if place not in margins:
                verdicts.append(text == old.texts[place])
                continue
            before, after = old.margins[place][start:], margins[place][start:]
            swing = (before - after)[after < 0].max(initial=0)
            is_alike = overlap(text, old.texts[place]) >= SAME
            verdicts.append(bool(swing < (_SWING_IF_ALIKE if is_alike else _SWING_IF_REWORDED)))
        return verdicts

    def _margins(
        self, respondent: Respondent, places: Sequence[int], said: Sequence[TokenIds]
    ) -> dict[int, np.ndarray]:
        prompts = [respondent.prompt(self.items[place].request.chat) for place in places]
        return dict(zip(places, respondent.margins(prompts, [said[place] for place in places]), strict=True))

    def _task_scores(self, respondent: Respondent) -> list[tuple[str, str, int, float]]:
        if (tasks := self.asking.tasks) is None:
            return []
        return respondent.cache.get_or_compute_json(
            f"tasks {key_of([tasks.fingerprint, tasks.limit])}", lambda: tasks.scores(respondent)
        )

    def has_answer(self, item: Item) -> bool:
        """Whether it is judged as right or wrong. Otherwise it is held against the old model's answer."""
        return item.question is not None and bool(item.question.answers or self.asking.scorer)

    def score(self, item: Item, text: str) -> float:
        """Score a response from 0 to 1, for an item that has a right answer."""
        assert item.question is not None
        if item.choices or self.asking.scorer is None:
            return float(text in item.question.answers if item.choices else is_right(text, item.question.answers))
        score = self.asking.scorer(text, item.question.row)
        if not isinstance(score, Real | np.bool_) or not 0 <= float(score) <= 1:
            raise InputError(f"scorer must give True, False or a number from 0 to 1, and gave {score!r:.60}.")
        return float(score)


def answered(
    respondent: Respondent, items: Sequence[Item], limits: Sequence[int], openings: Sequence[TokenIds] | None = None
) -> tuple[list[TokenIds], list[str]]:
    """All that is said after any opening; and the text, with the opening, within each item's limit, or the choice."""
    openings = openings or [[]] * len(items)
    prompts = [respondent.prompt(item.request.chat) + opening for item, opening in zip(items, openings, strict=True)]
    free, closed = ([at for at, each in enumerate(items) if bool(each.choices) == has] for has in (False, True))
    said: list[TokenIds] = [[] for _ in items]
    for at, each in zip(free, respondent.say([prompts[at] for at in free], [limits[at] for at in free]), strict=True):
        said[at] = each
    texts = [respondent.text((openings[at] + said[at])[: item.limit]) for at, item in enumerate(items)]
    picks = respondent.chosen([prompts[at] for at in closed], [items[at].choices for at in closed])
    for at, pick in zip(closed, picks, strict=True):
        texts[at] = items[at].choices[pick]
    return said, texts
