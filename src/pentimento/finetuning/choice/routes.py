"""The way from the old model to a chosen candidate; and the usual one, which goes by loss."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pentimento.common import Stretches
from pentimento.finetuning.choice.scoring import AFTER, BEFORE, HeldOut, Parts, Scorer
from pentimento.finetuning.choice.search import Candidate, Search
from pentimento.finetuning.choice.texts import TextSearch
from pentimento.finetuning.choice.writings import Writings
from pentimento.finetuning.data.corpus import Batch, Corpus, concatenate
from pentimento.finetuning.distill import REPAIRS
from pentimento.finetuning.distill.base import Fitting
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.weights import FINETUNED, Blend
from pentimento.finetuning.pair import Job
from pentimento.finetuning.tasks.base import PredictorKind


class Route(Protocol):
    """Its methods are called in this order. Its `stretches` include "old model", and end with "report"."""

    stretches: Stretches

    @property
    def probe(self) -> Batch:
        """On which the new model is held against the old."""

    def ask_old_model(self, before: Callable[[], Predictor]) -> Parts:
        """Do all that needs the old model itself. Gives the parts as that model reads them."""

    def parts(self, new: Corpus, after: Predictor) -> Parts:
        """As the fine-tuned model reads them."""

    def chosen(self, fitting: Fitting, choose: HeldOut, score: Scorer, keep: float) -> tuple[Search, Candidate]:
        """The search, and its choice."""


@dataclass
class ByLoss:
    """Without old data, the old model makes some up."""

    job: Job
    kind: PredictorKind

    def __post_init__(self) -> None:
        times = {"old data": 14, "old model": 6} | {each.name: each.cost for each in REPAIRS}
        self.stretches, self._old = Stretches(self.job.progress, times | {"choice": 8, "report": 12}), self.job.old

    @property
    def probe(self) -> Batch:
        return self._old[0].probe_batch()

    def ask_old_model(self, before: Callable[[], Predictor]) -> Parts:
        pair, _, (new,), data_config, cache, _ = self.job
        steps = self.stretches.steps("old data")
        self._old = self._old or [
            self.kind.generate_replay_data(before, pair.preprocessing["before"], data_config, cache, steps)
        ]
        return self.parts(new)

    def parts(self, new: Corpus, after: Predictor | None = None) -> Parts:
        """Half of each data set's documents to fit on, a quarter to choose by, and a quarter to report on."""
        cache, seed = self.job.cache, self.job.data_config.seed
        new = (
            new.take_tokens(self.job.data_config.max_tokens) if new.chats else new
        )  # More was read, in case it went by answers.
        splits = zip(Parts._fields, *(each.split(2, 1, 1) for each in (new, *self._old)), strict=True)
        return Parts(*(HeldOut(old, new, cache / name, seed) for name, new, *old in splits))

    def chosen(self, fitting: Fitting, choose: HeldOut, score: Scorer, keep: float) -> tuple[Search, Candidate]:
        def fitted() -> Iterator[tuple[str, Blend]]:
            latest = FINETUNED
            for repair in REPAIRS:
                if (blend := repair.candidate(fitting, latest, self.stretches.steps(repair.name))) is not None:
                    yield repair.name, (latest := blend)

        found = self._search(fitting, choose, score, keep)
        chosen = found.run(fitted())
        self.stretches.advance("choice", 1, 1)
        return found, chosen

    def _search(self, fitting: Fitting, choose: HeldOut, score: Scorer, keep: float) -> Search:
        """Texts vary much, so their old rows include those fitted on. That can only favour what was fitted."""
        old = concatenate([*choose.old, fitting.data["old"]])
        old = old.select(np.random.default_rng(self.job.data_config.seed).permutation(len(old)))
        if texts := Writings.of(self.job._replace(cache=choose.cache), [old], [choose.new]):

            def loaded(candidate: Candidate) -> Predictor:
                is_repair = candidate.name not in (BEFORE, AFTER)
                return fitting.weights.loaded(candidate.blend, fitting.saved if is_repair else None)

            return TextSearch(choose, score, keep, texts, loaded)
        return Search(choose, score, keep)
