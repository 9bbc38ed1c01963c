"""Causal language models."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr
from transformers.models.auto import modeling_auto

from pentimento.checkpoints.data.corpus import Corpus
from pentimento.checkpoints.data.language import Windows
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.kinds.base import PredictorKind
from pentimento.checkpoints.kinds.language.sampling import sampled
from pentimento.checkpoints.kinds.language.worst import worst
from pentimento.checkpoints.measures.observed import Observed
from pentimento.checkpoints.models.loading import added_tokens
from pentimento.checkpoints.work import Work
from pentimento.core import Code, Notice, Steps, notice, titled

_LEAST_DOCUMENTS, _LEAST_TOKENS = 12, 500


class LanguageModel(PredictorKind):
    name = "causal language model"
    auto_class, architectures = "AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    targets, peft_task = "tokens", "CAUSAL_LM"
    max_tokens, repair_tokens = 32_768, 16_384
    options = ("context", "text_column")

    def read(self, path: Path, name: str, how: Sampling, takes: Preprocessing) -> Corpus:
        windows = Windows(takes.processor, how.context, takes.template)
        with titled(path):
            examples = windows.read(path, how.text_column, how.max_tokens, how.seed)
        corpus = Corpus(name, examples, chats=windows.are_chats(examples))
        return takes.check_tokens(corpus.check_size(_LEAST_DOCUMENTS, _LEAST_TOKENS, "scored tokens"))

    def longest(self, config: Any) -> int:
        return getattr(config, "max_position_embeddings", None) or 2**20

    def notices(self, before: Any, after: Any) -> list[Notice]:
        return [notice(Code.VOCABULARY_GREW, count=count)] if (count := added_tokens(before, after)) else []

    def made_up_data(
        self, model: Callable[[], Any], takes: Preprocessing, how: Sampling, work: Work, steps: Steps
    ) -> Corpus:
        return sampled(model, Windows(takes.processor, how.context), how.max_tokens, how.seed, work, steps)

    def details(self, before: Observed, after: Observed, takes: Preprocessing) -> xr.Dataset:
        return worst(before, after, takes.processor)
