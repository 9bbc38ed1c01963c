"""The old model's samples and any old data, in three parts: to replay, to steer by, and to report on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pentimento.checkpoints.answers.interview import Asking, Interview, Transcript
from pentimento.checkpoints.answers.requests import NewTask
from pentimento.checkpoints.answers.respondent import Respondent
from pentimento.checkpoints.data.corpus import Corpus, joined
from pentimento.checkpoints.models.predictor import Predictor
from pentimento.checkpoints.protection.recall import Recall
from pentimento.checkpoints.protection.samples import LENGTH, Sampler

_STEERED, _REPORTED = 24, 40
"""The most documents of each source that are held out, if they are no more than a sixth of it."""


@dataclass(frozen=True)
class Replay:
    replayed: Recall
    steered: Recall
    reported: Recall

    @classmethod
    def of(cls, corpora: Sequence[Corpus], old: Predictor, arranged: Callable[[Corpus, Predictor], Corpus]) -> "Replay":
        parts = zip(*map(_parted, corpora), strict=True)
        replayed, *held = (Recall.of(arranged(joined(each), old), old) for each in parts)
        return cls(replayed, *(replace(each, variance=replayed.variance) for each in held))

    def drawn(self, start: int, count: int, seed: int) -> Recall:
        """So many to replay, after `start` others. Each pass over them has its own order."""
        size = len(self.replayed.corpus)
        passes = range(start // size, (start + count) // size + 1)
        order = np.concatenate([np.random.default_rng([seed, each]).permutation(size) for each in passes])
        return self.replayed.only(order[start % size :][:count].tolist())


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
        self.respondent.work.discard("tuned")
        asked = replace(self.respondent, predictor=lambda: tuned, work=self.respondent.work / "tuned")
        new = self.interview.heard(asked, self.old, running_on=False)
        found = {"requests": len(new.scores), "changed": int((new.scores == 0).sum())}
        return found | ({"in_new_form": int((new.formed > self.old.formed).sum())} if self.old.form else {})


def _parted(corpus: Corpus) -> list[Corpus]:
    documents = corpus.documents
    steered, reported = (min(most, (documents.max() + 1) // 6) for most in (_STEERED, _REPORTED))
    parts = np.select([documents < steered, documents < steered + reported], [1, 2], 0)
    return [corpus.only(np.flatnonzero(parts == part)) for part in range(3)]
