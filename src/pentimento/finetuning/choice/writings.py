"""What an encoder-decoder writes for the old data and the new, and its score: chrF, or word error rate."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

import numpy as np
import xarray as xr

from pentimento.common.resampling import Estimate, independent_mean, pooled
from pentimento.common.results import storable
from pentimento.finetuning.choice.scoring import is_clearly_positive, less, share_with_interval
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.metrics.texts import TextMetric
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.seq2seq import decode_text, generate_texts
from pentimento.finetuning.pair import Job

_MOST = 400
"""Examples of each corpus."""


@dataclass(frozen=True)
class Writings:
    """`corpora` are the `old` ones, and then any new one. `said` is by model and corpus."""

    job: Job
    score: TextMetric
    corpora: Sequence[Corpus]
    old: int
    said: dict[str, dict[int, list[str]]] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job, old: Sequence[Corpus], new: Sequence[Corpus]) -> "Writings | None":
        if (score := job.pair.kind.to_repair().text_score) is None:
            return None
        return cls(job, score, [each.select(range(len(each))[:_MOST]) for each in (*old, *new)], len(old))

    def hear(self, model: str, predictor: Callable[[], Predictor], *, new: bool = True) -> None:
        """What a model has written already is not written again. Without `new` it is given only the old data."""
        tokenizer, longest = self.job.pair.preprocessing["after"].processor, self.job.data_config.longest

        def write(corpus: Corpus) -> list[str]:
            return [decode_text(each, tokenizer) for each in generate_texts(predictor(), corpus, longest)]

        for at, corpus in enumerate(self.corpora[: None if new else self.old]):
            self.said.setdefault(model, {})[at] = self.job.cache.get_or_compute_json(
                f"texts/{model} {at}", partial(write, corpus)
            )

    def lead(self, model: str, other: str) -> tuple[Estimate, Estimate]:
        """By how much `model` writes better, on the old data and on the new."""
        *old, new = (self.score.terms.sign * each for each in less(self._values(model), self._values(other)))
        return _mean(old), _mean([new])

    def summary(self) -> xr.Dataset:
        """Of the corpora that every model was given."""
        corpora, sign = self.corpora[: min(map(len, self.said.values()))], self.score.terms.sign
        wanted = [[each.form for each in corpus.examples] for corpus in corpora]
        values = {model: self._values(model)[: len(corpora)] for model in self.said}
        changes = [independent_mean(each) for each in less(values["after"], values["before"])]
        texts = [[text for at in range(len(corpora)) for text in each[at]] for each in self.said.values()]
        variables = {
            "text_score": (("text_model", "text_data"), [[*map(np.mean, each)] for each in values.values()]),
            "text_name": ("text_data", [each.name for each in corpora]),
            "text_task": ("text_data", ["old" if at < self.old else "new" for at in range(len(corpora))]),
            "text_change": ("text_data", [each.value.item() for each in changes]),
            "text_change_interval": (("text_data", "bound"), [each.interval()[0] for each in changes]),
            "text_place": ("text_row", np.repeat(range(len(corpora)), [*map(len, wanted)])),
            "text_wanted": ("text_row", [storable(each.text) for some in wanted for each in some]),
            "text_said": (("text_model", "text_row"), [[*map(storable, each)] for each in texts]),
        }
        if "repaired" in values:
            before, after, ours = ([sign * each for each in values[name]] for name in ("before", "after", "repaired"))
            won_back = share_with_interval(_mean, less(ours, after)[:-1], less(before, after)[:-1])
            shares = np.array([won_back, share_with_interval(_mean, less(ours, before)[-1:], less(after, before)[-1:])])
            variables |= {"text_share": ("task", shares[:, 0])}
            variables |= {"text_share_interval": (("task", "bound"), shares[:, 1:])}
        names = [each.name + " (new)" * (at >= self.old) for at, each in enumerate(corpora)]
        about = {"text_terms": json.dumps(asdict(self.score.terms))}
        return xr.Dataset(variables, {"text_model": [*values], "text_data": names, "bound": ["low", "high"]}, about)

    def worse_on_old(self, model: str, other: str) -> list[str]:
        """Name the old corpora for which `model` clearly writes worse texts than `other`."""
        falls = [self.score.terms.sign * fall for fall in less(self._values(other), self._values(model))]
        old = zip(self.corpora[: self.old], falls, strict=False)
        return [corpus.name for corpus, fall in old if is_clearly_positive(independent_mean(fall))]

    def _values(self, model: str) -> list[np.ndarray]:
        said = self.said[model]
        return [self.score.values(said[at], [each.form for each in self.corpora[at].examples]) for at in sorted(said)]


def _mean(values: list[np.ndarray]) -> Estimate:
    return pooled([*map(independent_mean, values)])
