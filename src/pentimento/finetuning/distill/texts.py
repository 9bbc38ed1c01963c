"""The texts that an encoder-decoder generates for the old data and the new, scored by chrF or word error rate."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from pentimento.common.resampling import Estimate, independent_mean, pool_estimates
from pentimento.common.results import escape_null_characters, make_interval_variables
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.distill.scoring import (
    BASE_NAME,
    PerExample,
    estimate_share,
    is_clearly_positive,
    share_variables,
    subtract,
)
from pentimento.finetuning.metrics.texts import TextMetric
from pentimento.finetuning.models.generation_config import load_generation_config
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.seq2seq import decode_text, generate_texts
from pentimento.finetuning.pair import Job

# Generation is slow, so it is limited to this many examples of each corpus.
_MAX_EXAMPLES = 400


@dataclass(frozen=True)
class GeneratedTexts:
    """The texts of several models.

    Attributes:
        corpora: The `n_old` old corpora, and then the new one if there is one.
        texts: By the model's name, its texts for each corpus.
    """

    job: Job
    metric: TextMetric
    corpora: Sequence[Corpus]
    n_old: int
    texts: dict[str, list[list[str]]] = field(default_factory=dict)

    @classmethod
    def create(cls, job: Job, old: Sequence[Corpus], new: Sequence[Corpus]) -> "GeneratedTexts | None":
        """Return None unless the model is an encoder-decoder."""
        metric = job.pair.kind.as_predictor_kind().text_metric
        if metric is None:
            return None
        corpora = [corpus.select(range(min(len(corpus), _MAX_EXAMPLES))) for corpus in (*old, *new)]
        return cls(job, metric, corpora, len(old))

    def generate(self, model_name: str, load: Callable[[], Predictor], *, include_new: bool = True) -> None:
        """Have a model generate its texts, unless they are in the cache under its name.

        The base model generates under its own generation config. Any other does so under the fine-tuned checkpoint's,
        with which a repair is saved.
        """
        side = "before" if model_name in ("before", BASE_NAME) else "after"
        tokenizer = self.job.pair.preprocessing[side].processor
        generation_config = load_generation_config(getattr(self.job.pair, side))

        def generate_for(corpus: Corpus) -> list[str]:
            rows = generate_texts(load(), corpus, tokenizer, generation_config)
            return [decode_text(token_ids, tokenizer) for token_ids in rows]

        corpora = self.corpora if include_new else self.corpora[: self.n_old]
        self.texts[model_name] = [
            self.job.cache.get_or_compute_json(f"texts/{model_name} {index}", partial(generate_for, corpus))
            for index, corpus in enumerate(corpora)
        ]

    def costs(self, model_name: str) -> PerExample:
        """Return a model's scores, with the sign that makes lower better."""
        return [-self.metric.terms.sign * scores for scores in self._scores(model_name)]

    def find_harmed(self) -> list[str]:
        """Name the old corpora for which the repaired model writes clearly worse texts than the fine-tuned one."""
        rises = subtract(self.costs("repaired"), self.costs("after"))
        pairs = zip(self.corpora[: self.n_old], rises[: self.n_old], strict=True)
        return [corpus.name for corpus, rise in pairs if is_clearly_positive(independent_mean(rise))]

    def summarise(self) -> xr.Dataset:
        """Summarise the models "before", "after" and perhaps "repaired", on the corpora that all of them were given."""
        n_corpora = min(len(texts) for texts in self.texts.values())
        corpora = self.corpora[:n_corpora]
        is_old = [index < self.n_old for index in range(n_corpora)]
        scores = {name: self._scores(name)[:n_corpora] for name in self.texts}
        changes = [independent_mean(change) for change in subtract(scores["after"], scores["before"])]
        expected = [escape_null_characters(example.origin.text) for corpus in corpora for example in corpus.examples]
        generated = [
            [escape_null_characters(text) for rows in texts[:n_corpora] for text in rows]
            for texts in self.texts.values()
        ]
        means = [[values.mean() for values in by_corpus] for by_corpus in scores.values()]

        variables: dict[str, Any] = {
            "text_score": (("text_model", "text_data"), means),
            "text_name": ("text_data", [corpus.name for corpus in corpora]),
            "text_task": ("text_data", ["old" if old else "new" for old in is_old]),
            "text_change": ("text_data", [change.value.item() for change in changes]),
            **make_interval_variables("text_change", "text_data", [change.interval()[0] for change in changes]),
            "text_place": ("text_row", np.repeat(range(n_corpora), [len(corpus) for corpus in corpora])),
            "text_wanted": ("text_row", expected),
            "text_said": (("text_model", "text_row"), generated),
        }
        if "repaired" in self.texts:
            base, finetuned, repaired = map(self.costs, ("before", "after", "repaired"))
            recovered = estimate_share(_old_mean, subtract(finetuned, repaired), subtract(finetuned, base))
            retained = estimate_share(_new_mean, subtract(base, repaired), subtract(base, finetuned))
            variables |= share_variables("text_share", recovered, retained)

        labels = [corpus.name if old else f"{corpus.name} (new)" for corpus, old in zip(corpora, is_old, strict=True)]
        coords = {"text_model": list(self.texts), "text_data": labels}
        return xr.Dataset(variables, coords, {"text_terms": json.dumps(asdict(self.metric.terms))})

    def _scores(self, model_name: str) -> PerExample:
        pairs = zip(self.texts[model_name], self.corpora, strict=False)
        return [
            self.metric.compute_pseudo_values(texts, [example.origin for example in corpus.examples])
            for texts, corpus in pairs
        ]


def _old_mean(values: PerExample) -> Estimate:
    return pool_estimates([independent_mean(corpus_values) for corpus_values in values[:-1]])


def _new_mean(values: PerExample) -> Estimate:
    return independent_mean(values[-1])
