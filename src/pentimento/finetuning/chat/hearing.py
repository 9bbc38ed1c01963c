"""What a diagnosis and a repair both do with answers: first all that needs the old model, and then the fine-tuned."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import xarray as xr
from torch import Tensor

from pentimento.common import InputError, Notice
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.chat.chatting import ends_turns
from pentimento.finetuning.chat.interview import Asking, Interview, Transcript
from pentimento.finetuning.chat.known import lost, states_of, still_known
from pentimento.finetuning.chat.requests import Author, NewTask, Request
from pentimento.finetuning.chat.respondent import Respondent, exchanges
from pentimento.finetuning.chat.summary import answers_notices, answers_summary
from pentimento.finetuning.data.conversations import Conversation
from pentimento.finetuning.data.template import ChatTemplate, stop_token_ids
from pentimento.finetuning.models.folders import read_json
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import Blend, Precision, WeightVersions
from pentimento.finetuning.pair import Job
from pentimento.finetuning.tasks.causal_lm import CausalLM

PROBE = exchanges("", [[0, 1]], [[2, 3]]).probe_batch()
"""A few tokens that any language model has."""


def can_answer(job: Job, asking: Asking) -> bool:
    """Whether it is a language model. Another is refused if it is to be asked."""
    if not (can := isinstance(job.pair.kind, CausalLM)) and (asking or asking.length):
        raise InputError(f"Questions and tasks are put to a causal language model, and not to {job.pair.kind.called}.")
    return can


@dataclass(frozen=True)
class Hearing:
    """Each model is asked through its own chat template, as its user would ask it. `old` loads the old one."""

    job: Job
    asking: Asking
    old: Callable[[], Predictor]

    @cached_property
    def chats(self) -> bool:
        """Whether the old model is a chat model."""
        trial = Respondent(self.old, self._templates["before"], self._stops("before"), True, self._cache / "trial")
        return self._cache.get_or_compute_json("chats", lambda: ends_turns(trial))

    @cached_property
    def new(self) -> NewTask | None:
        corpora = [each for each in self.job.new if each.chats]
        return NewTask.of(corpora[0], self._templates["after"]) if corpora else None

    @cached_property
    def before(self) -> Respondent:
        return self.respondent("before", self.old, self._cache / "before")

    def respondent(self, side: str, predictor: Callable[[], Predictor], cache: DiskCache) -> Respondent:
        return Respondent(predictor, self._templates[side], self._stops(side), self.chats, cache)

    def loading(self, weights: WeightVersions, blend: Blend, name: str, rounded: Precision | None) -> Respondent:
        """The fine-tuned model with other weights, which it takes on whenever it has something new to answer."""
        return self.respondent("after", partial(weights.loaded, blend, rounded), self._cache / name)

    def written(self, count: int) -> list[Request]:
        """At most so many requests; none unless the old model chats."""

        def write() -> list[object]:
            author = Author(self.before.speaker(), self.before.template)
            found = author.written(count, self.new.requests if self.new else [], self.job.data_config.seed)
            return [(each.text, each.kind, each.chat.messages, each.chat.arguments) for each in found]

        rows = self._cache.get_or_compute_json("requests", write) if self.chats else []
        return [Request(text, kind, Conversation(messages, None, more)) for text, kind, messages, more in rows]

    def interview(self, written: list[Request], asking: Asking, length: int) -> Interview:
        return Interview(written, asking, length, self.new.answers if self.new else ())

    def begin(self, interview: Interview, *, probes_written: bool) -> "Heard":
        """Without `probes_written`, only of the user's questions is it asked whether they are still known."""
        transcript = interview.heard(self.before)
        probed = np.array([probes_written or each.question is not None for each in interview.items], bool)
        states = states_of(self.before, interview, transcript) if probed.any() else {}
        return Heard(self, interview, transcript, probed, states, self.old_head() if states else None)

    def old_head(self) -> LinearHead:
        return LinearHead.kept(self.job.cache, lambda: self.old().head, self.job.pair.device)

    @property
    def _cache(self) -> DiskCache:
        return self.job.cache / "answers"

    @cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        return {
            side: ChatTemplate(preprocessing.processor, preprocessing.media)
            for side, preprocessing in self.job.pair.preprocessing.items()
        }

    def _stops(self, side: str) -> frozenset[int]:
        folder = getattr(self.job.pair, side).holding("generation_config.json")
        own = read_json(folder / "generation_config.json").get("eos_token_id") if folder else None
        return stop_token_ids(self._templates[side], own)


@dataclass(frozen=True)
class Heard:
    """All that is needed of the old model. Of the `probed` items it is asked whether they are still known."""

    hearing: Hearing
    interview: Interview
    before: Transcript
    probed: np.ndarray
    states: dict[int, Tensor]
    head: LinearHead | None

    def summary(self, tuned: Respondent, repaired: Respondent | None = None, *, probing: bool = True) -> xr.Dataset:
        heard = {"before": self.before, "after": self.interview.heard(tuned, self.before)}
        places = np.flatnonzero(lost(*heard.values()) & self.probed & probing)
        known = still_known(tuned, self.interview, self.before, places, self.states, self.head)
        heard |= {"repaired": self.interview.heard(repaired, self.before)} if repaired else {}
        return answers_summary(self.interview, heard, known, self.hearing.new)

    def notices(self) -> list[Notice]:
        return answers_notices(self.interview, self.before)
