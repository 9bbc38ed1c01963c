"""The old model's samples and any old data, in three parts: to replay, to steer by, and to report on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pentimento.finetuning.chat.interview import Asking, Interview, Transcript
from pentimento.finetuning.chat.requests import NewTask
from pentimento.finetuning.chat.respondent import Respondent
from pentimento.finetuning.data.corpus import Corpus, concatenate
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.protection.recall import Recall
from pentimento.finetuning.protection.samples import LENGTH, Sampler

_STEERED, _REPORTED = 24, 40
"""The most documents of each source that are held out, if they are no more than a sixth of it."""
_LEAST, _MOST = 4, 32
"""Examples in a step's replay."""
_OPENING, _WHOLE = 4, 6
"""The tokens of an answer that are replayed, except in one of so many samples, which is replayed whole."""


@dataclass(frozen=True)
class Replay:
    """`brief` marks the `replayed` examples of which the opening will mostly do: the model's own conversations.

    It takes many requests to tell the old ones from the new task, and an answer's first tokens decide its form.
    """

    replayed: Recall
    steered: Recall
    reported: Recall
    brief: np.ndarray

    @classmethod
    def of(
        cls, corpora: Sequence[Corpus], old: Predictor, arranged: Callable[[Corpus, Predictor], Corpus], chats: bool
    ) -> "Replay":
        """If it `chats`, the first corpus has its conversations. Longer answers there are a user's, and stay whole."""
        parts = [*zip(*map(_parted, corpora), strict=True)]
        replayed, steered, reported = (Recall.of(arranged(concatenate(each), old), old) for each in parts)
        own = np.arange(len(replayed.corpus)) < chats * len(parts[0][0])
        steered, reported = (replace(each, variance=replayed.variance) for each in (steered, reported))
        return cls(replayed, steered, reported, own & (replayed.corpus.n_targets <= LENGTH + _OPENING))

    @property
    def chats(self) -> bool:
        return bool(self.brief.any())

    @property
    def weight(self) -> float:
        """Of the divergence from the old model, beside 1 for the trainer's own loss."""
        return 0.15 if self.chats else 0.3

    def count(self, tokens: float) -> int:
        """The examples of a step's replay, which is to have about so many tokens."""
        return int(np.clip(tokens / self.tokens, _WHOLE if self.chats else _LEAST, _MOST))

    @property
    def tokens(self) -> float:
        """The mean that an example adds to a step's replay."""
        corpus = self.replayed.corpus
        spared = self.brief * (corpus.n_targets - _OPENING).clip(min=0) * (1 - 1 / _WHOLE)
        return (corpus.tokens - spared.sum()) / len(corpus)

    def drawn(self, start: int, count: int, seed: int, *, whole: bool = False) -> Recall:
        """So many to replay, after `start` others. Each pass over them has its own order."""
        size = len(self.replayed.corpus)
        passes = range(start // size, (start + count) // size + 1)
        order = np.concatenate([np.random.default_rng([seed, each]).permutation(size) for each in passes])
        places = order[start % size :][:count]
        drawn, opened = self.replayed.select(places.tolist()), self.brief[places] & (np.arange(count) % _WHOLE > 0)
        return drawn if whole else drawn.cut(np.where(opened, _OPENING, drawn.corpus.n_targets).tolist())


@dataclass(frozen=True)
class HeldAnswers:
    """What a chat model said to the requests among its samples that are reported on."""

    respondent: Respondent
    interview: Interview
    old: Transcript

    @classmethod
    def of(cls, samples: Corpus, sampler: Sampler, new: NewTask) -> "HeldAnswers | None":
        if not sampler.chats or not (
            requests := NewTask.of(_parted(samples)[-1], sampler.respondent.template).requests
        ):
            return None
        interview = Interview(requests, Asking(), LENGTH, new.answers)
        return cls(sampler.respondent, interview, interview.heard(sampler.respondent))

    def counts(self, tuned: Predictor) -> dict[str, float]:
        """How many requests were asked, and how many of the answers changed or took the new data's form."""
        self.respondent.cache.discard("tuned")
        asked = replace(self.respondent, predictor=lambda: tuned, cache=self.respondent.cache / "tuned")
        new = self.interview.heard(asked, self.old, running_on=False)
        found = {"requests": len(new.scores), "changed": int((new.scores == 0).sum())}
        return found | ({"in_new_form": int((new.formed > self.old.formed).sum())} if self.old.form else {})


def _parted(corpus: Corpus) -> list[Corpus]:
    documents = corpus.documents
    steered, reported = (min(most, (documents.max() + 1) // 6) for most in (_STEERED, _REPORTED))
    parts = np.select([documents < steered, documents < steered + reported], [1, 2], 0)
    return [corpus.select(np.flatnonzero(parts == part)) for part in range(3)]
