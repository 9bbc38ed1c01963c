"""The repair of a chat model that was tuned on chats. It is fitted on the old model's own conversations."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import xarray as xr

from pentimento.common import InputError, Stretches
from pentimento.finetuning.chat.hearing import PROBE, Hearing
from pentimento.finetuning.chat.interview import Asking, Interview, Transcript
from pentimento.finetuning.chat.requests import Request
from pentimento.finetuning.chat.respondent import Respondent, exchanges, packed
from pentimento.finetuning.chat.search import ROUNDS, AnswerSearch
from pentimento.finetuning.choice.scoring import BEFORE, HeldOut, Parts, Scorer, scored, share_of
from pentimento.finetuning.choice.search import Candidate, Search
from pentimento.finetuning.data.corpus import Corpus, concatenate
from pentimento.finetuning.distill import regmean as realign
from pentimento.finetuning.distill.base import Fitting
from pentimento.finetuning.distill.mend import Lesson, Mending, Round, Teaching
from pentimento.finetuning.metrics.loss import Loss
from pentimento.finetuning.models.blocks import BlockRunner
from pentimento.finetuning.models.hidden_states import cached_hidden_states
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import FINETUNED, Blend

NAME = "the old model's answers"
_STRETCHES = {"old data": 22, "old model": 8, "realignment": 16, "round 1": 36}
_STRETCHES |= {f"round {number}": 1 for number in range(2, len(ROUNDS) + 1)} | {"report": 14}
_WRITTEN, _LEAST_WRITTEN = 256, 48
_REPORT, _CHOOSE = 0.22, 0.14
"""Shares of the old model's requests. The rest are fitted on."""
RESPONSE_TOKENS = 24
_SCORED = 16
"""Of each held-out part, the conversations whose loss is taken too."""
_HELD_ROWS, _HELD_TOKENS = 96, 2048
"""The most of the new data to choose by, and to report on: rows, and tokens of their answers."""
_REALIGNED_TOKENS = 2560
_TEACHING = {"old": Teaching(tokens=190, first=0.25), "new": Teaching(tokens=220, labels=0.5, first=0.25)}
"""An answer's first token decides its form."""
_CATCHING_UP, _CATCHING_UP_TEACHING = Round(20, 0.3, sure=2.0), Teaching(tokens=440, labels=1.0, first=0.25)
_HARDEST = 0.15
"""In a round that is catching up, this share of the new rows, with the highest loss, makes up half of the data."""


class ByAnswers:
    """A `Route`."""

    probe = PROBE

    def __init__(self, hearing: Hearing, written: list[Request]) -> None:
        self._hearing, self._job, self._length = hearing, hearing.job, hearing.asking.length or RESPONSE_TOKENS
        first, second = round(_REPORT * len(written)), round((_REPORT + _CHOOSE) * len(written))
        self._requests = {"fit": written[second:], "choose": written[first:second], "report": written[:first]}
        self.stretches = Stretches(self._job.progress, _STRETCHES)

    @classmethod
    def of(cls, hearing: Hearing) -> "ByAnswers | None":
        """None unless a chat model was tuned on chats. One that writes too few prompts needs old data instead."""
        if not (hearing.new and hearing.chats):
            return None
        written = hearing.written(_WRITTEN)
        if len(written) >= _LEAST_WRITTEN:
            return cls(hearing, written)
        if hearing.job.old:
            return None
        raise InputError(
            f"{hearing.job.pair.before.name} wrote only {len(written)} different prompts of its own, and a repair "
            f"needs {_LEAST_WRITTEN}. Give --old-data (old_data=): conversations that it did well on, or prompts."
        )

    def interview(self, part: str, asking: Asking) -> Interview:
        return self._hearing.interview(self._requests[part], asking, self._length)

    def ask_old_model(self, before: Callable[[], Predictor]) -> Parts:
        self._said, step = {}, self.stretches.steps("old data")(len(self._requests))
        for part, requests in self._requests.items():
            prompts = [self._hearing.before.prompt(request.chat) for request in requests]
            self._said[part] = self._hearing.before.say(prompts, self._length)
            step()
        self._old = self.interview("choose", Asking()).heard(self._hearing.before)
        parts = self._parts(self._hearing.before, self._job.new[0], before())
        self._taught = cached_hidden_states(self._job.cache, "old lesson", before, concatenate(parts.fit.old), packed)
        self._old_head = self._hearing.old_head()
        return parts

    def parts(self, new: Corpus, after: Predictor) -> Parts:
        parts = self._parts(self._hearing.respondent("after", lambda: after, self._job.cache), new, after)
        return Parts(*(replace(each, new=packed(each.new, after)) for each in parts))

    def chosen(self, fitting: Fitting, choose: HeldOut, score: Scorer, keep: float) -> tuple[Search, Candidate]:
        interview, old, transcripts = self.interview("choose", Asking()), self._old, {}
        mending = functools.cache(lambda: self._mending(fitting))

        def hear(name: str, blend: Blend) -> Transcript:
            if name not in transcripts:
                tuned = self._hearing.loading(
                    fitting.weights, blend, name, fitting.saved if blend is not FINETUNED else None
                )
                transcripts[name] = old if name == BEFORE else interview.heard(tuned, old, running_on=False)
            return transcripts[name]

        def mended(number: int, old_weight: float, catching_up: bool) -> Blend:
            start = {f"mended {number - 1}" if number > 1 else realign.VERSION: 1.0}
            plan, made = ROUNDS[number - 1], mending()
            if not Mending.layers(fitting.weights):
                return {realign.VERSION: 1.0}
            if catching_up:
                plan, made = _CATCHING_UP, _on_the_hardest(made, start)
            made.run(start, old_weight, plan, f"mended {number}", self.stretches.steps(f"round {number}")(plan.steps))
            return {f"mended {number}": 1.0}

        search = AnswerSearch(choose, score, keep, hear)
        return search, search.mended(mended)

    def _mending(self, fitting: Fitting) -> Mending:
        """First every layer is realigned. That spares old answers once they have begun, but does not begin them."""
        weights, predictor = fitting.weights, fitting.weights.predictor
        old = packed(fitting.data["old"], predictor)
        new = _first_batches(fitting.data["new"], sum(each.steps for each in ROUNDS[:2]) * _TEACHING["new"].tokens)
        some = {"old": _first_batches(old.select(np.random.default_rng(0).permutation(len(old))), _REALIGNED_TOKENS)}
        some["new"] = _first_batches(new, _REALIGNED_TOKENS)
        realignment = realign.Realignment(weights, BlockRunner.checked(predictor, PROBE), some)
        realignment.run(self.stretches.steps("realignment")(len(predictor.blocks) + 1))
        taught = Lesson(old, self._taught, self._old_head, _TEACHING["old"])
        return Mending(fitting, {"old": taught, "new": Lesson.of(fitting, "new", new, _TEACHING["new"])})

    def _parts(self, respondent: Respondent, new: Corpus, predictor: Predictor) -> Parts:
        """The user's old data, and then the conversations, in the `respondent`'s template."""
        job, held = self._job, min(1 / 6, _HELD_ROWS / len(new), _HELD_TOKENS / new.n_targets.sum())
        splits, found = [each.split(2, 1, 1) for each in job.old], []
        for at, (part, some) in enumerate(zip(Parts._fields, new.split(1 - 2 * held, held, held), strict=True)):
            most = None if part == "fit" else _SCORED
            prompts = [respondent.prompt(each.chat) for each in self._requests[part][:most]]
            own = packed(exchanges(NAME, prompts, self._said[part][:most]), predictor)
            old = [*(each[at] for each in splits), own]
            found.append(HeldOut(old, some, job.cache / part, job.data_config.seed))
        return Parts(*found)


def _on_the_hardest(mending: Mending, start: Blend) -> Mending:
    """Teach the new data's own responses, mostly on the rows on which the weights `start` do worst."""
    lesson = mending.lessons["new"]
    losses = scored(mending.fitting.weights.loaded(start), lesson.corpus, [Loss()])[Loss.key].numpy()
    hardest, others = np.split(np.argsort(-losses), [math.ceil(_HARDEST * len(losses))])
    others = np.random.default_rng(mending.fitting.seed).permutation(others)[: 2 * len(hardest)]
    places = [*hardest, *hardest, *others]
    states = [lesson.states[place] for place in places]
    focused = Lesson(lesson.corpus.select(places), states, lesson.head, _CATCHING_UP_TEACHING)
    return replace(mending, lessons={**mending.lessons, "new": focused})


def _first_batches(corpus: Corpus, tokens: int) -> Corpus:
    """As many of its first examples as take so many tokens, once they are packed."""
    places: list[int] = []
    for some in sorted(corpus.plan_batches(), key=min):
        if tokens <= 0:
            break
        places, tokens = places + some, tokens - corpus.batch(some).scored.numel()
    return corpus.select(places)


def repair_by_answers(result: xr.Dataset) -> xr.Dataset:
    """With the share won back taken from the answers to the old model's requests."""
    before, after, repaired = result["right"].isel(asked=(result["request_file"] == "").values).values
    share, *ends = share_of(repaired - after, before - after)
    result["share"].loc["old"], result["share_interval"].loc["old"] = share, np.minimum(ends, 1)
    return result.assign_attrs(by_answers=1)
