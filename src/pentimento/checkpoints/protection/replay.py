"""The old model's samples and any old data, in three parts: to replay, to steer by, and to report on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pentimento.checkpoints.answers.interview import Asking, Interview, Transcript
from pentimento.checkpoints.answers.requests import NewTask
from pentimento.checkpoints.answers.respondent import Respondent, packed
from pentimento.checkpoints.data.corpus import Corpus, joined
from pentimento.checkpoints.models.predictor import Predictor
from pentimento.checkpoints.protection.recall import Recall
from pentimento.checkpoints.protection.samples import LENGTH, Sampler

_STEERED, _REPORTED = 24, 40
"""The most documents of each source that are held out, if they are no more than a sixth of it."""


@dataclass(frozen=True)
class Replay:
    """`heard` has the old model's answers to the requests among its samples that are reported on, if it chats."""

    replayed: Recall
    steered: Recall
    reported: Recall
    heard: tuple[Respondent, Interview, Transcript] | None

    @classmethod
    def of(cls, corpora: Sequence[Corpus], sampler: Sampler, new: NewTask) -> "Replay":
        """The first corpus is the samples."""
        parts, old, heard = [_parted(each) for each in corpora], sampler.predictor, None
        if sampler.chats and (requests := NewTask.of(parts[0][-1], sampler.respondent.template).requests):
            interview = Interview(requests, Asking(), LENGTH, new.answers)
            heard = sampler.respondent, interview, interview.heard(sampler.respondent)
        replayed, steered, reported = (Recall.of(packed(joined(each), old), old) for each in zip(*parts, strict=True))
        return cls(replayed, steered, reported, heard)

    def drawn(self, start: int, count: int, seed: int) -> Recall:
        """So many to replay, after `start` others. Each pass over them has its own order."""
        size = len(self.replayed.corpus)
        passes = range(start // size, (start + count) // size + 1)
        order = np.concatenate([np.random.default_rng([seed, each]).permutation(size) for each in passes])
        return self.replayed.only(order[start % size :][:count].tolist())

    def answers(self, tuned: Predictor) -> dict[str, float]:
        """How many requests were asked, and how many of the answers changed or took the new data's form."""
        if self.heard is None:
            return {}
        respondent, interview, old = self.heard
        respondent.work.discard("tuned")
        asked = replace(respondent, predictor=lambda: tuned, work=respondent.work / "tuned")
        new = interview.heard(asked, old, running_on=False)
        found = {"requests": len(new.scores), "changed": int((new.scores == 0).sum())}
        return found | ({"in_new_form": int((new.formed > old.formed).sum())} if old.form else {})


def _parted(corpus: Corpus) -> list[Corpus]:
    documents = corpus.documents
    steered, reported = (min(most, (documents.max() + 1) // 6) for most in (_STEERED, _REPORTED))
    parts = np.select([documents < steered, documents < steered + reported], [1, 2], 0)
    return [corpus.only(np.flatnonzero(parts == part)) for part in range(3)]
