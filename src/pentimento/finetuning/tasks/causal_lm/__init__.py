"""Causal language models, also those that see images."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import transformers
import xarray as xr
from transformers.models.auto import modeling_auto

from pentimento.common import Steps
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Corpus, Example
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.language import make_example, read_language_data
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.template import ChatTemplate, stop_token_ids
from pentimento.finetuning.metrics.predictions import Predictions
from pentimento.finetuning.models.adapters import adapter_shapes
from pentimento.finetuning.models.folders import Checkpoint, read_json
from pentimento.finetuning.models.generation import Speaker, TokenIds
from pentimento.finetuning.models.loading import max_positions
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.models.processors import for_media
from pentimento.finetuning.tasks.base import PredictorKind
from pentimento.finetuning.tasks.causal_lm.sampling import sample_text
from pentimento.finetuning.tasks.causal_lm.worst import worst

_LEAST_DOCUMENTS, _LEAST_TOKENS, _LEAST_REQUESTS = 12, 500, 24
_ANSWER = 32
"""The most tokens that the old model gives to a request that has no answer."""
_SEEING = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
_EXPECTED = 0.1
"""The end token's mean probability after a row, from which a model counts as trained on it."""


class CausalLM(PredictorKind):
    name = "causal language model"
    auto_class, architectures = "AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    peft_task = "CAUSAL_LM"
    max_tokens, repair_tokens = 32_768, 16_384
    whole_tokens = 4096
    options = ("context", "text_column", "score", "end_token")

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        corpus = read_language_data(source, name, preprocessing, data_config)
        least = _LEAST_TOKENS if corpus.labelled else _LEAST_REQUESTS
        return preprocessing.check_tokens(
            corpus.check_size(_LEAST_DOCUMENTS, least, "scored tokens" if corpus.labelled else "requests")
        )

    def classes(self, family: str) -> tuple[str, ...]:
        return super().classes(family) + tuple(filter(None, [_SEEING.get(family)]))

    def loader(self, before: Checkpoint, after: Checkpoint) -> Any:
        """A model that also sees images is loaded whole, unless its language model alone was fine-tuned."""
        whole = _sees(before) and _sees(after)
        return transformers.AutoModelForImageTextToText if whole else super().loader(before, after)

    def media(self, own: Checkpoint, other: Checkpoint) -> Callable[[], Any] | None:
        return for_media(transformers.AutoProcessor, own, other) if _sees(own) and _sees(other) else None

    def longest(self, config: Any) -> int:
        return max_positions(config)

    def generate_replay_data(
        self,
        model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
        steps: Steps,
    ) -> Corpus:
        return sample_text(model, preprocessing, data_config, cache, steps)

    def fill_labels(
        self,
        corpus: Corpus,
        old: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        if corpus.labelled:
            return corpus
        template = ChatTemplate(preprocessing.processor, preprocessing.media)
        prompts = [template.prompt(each.form) for each in corpus.examples]

        def say() -> list[TokenIds]:
            stops = stop_token_ids(template, old().model.generation_config.eos_token_id)
            return Speaker(old(), stops).continued(prompts, _ANSWER)

        answered = zip(corpus.examples, prompts, cache.get_or_compute_json("answers", say), strict=True)
        examples = [make_example(p + a, e.document, [False] * len(p) + [True] * len(a)) for e, p, a in answered if a]
        return replace(corpus, examples=examples, labelled=True)

    def as_trained(
        self, new: Corpus, tuned: Predictor, preprocessing: Preprocessing, data_config: DataConfig
    ) -> Corpus:
        """Some trainers put the end token after each row of plain text. If the model expects it there, it is kept."""
        end, lasts = preprocessing.processor.eos_token_id, [each for each in new.examples if each.last][:32]
        if data_config.end_token is not None or end is None or not lasts:
            return new
        ends = replace(
            new, examples=[_ending(each, end, torch.full_like(each.targets, IGNORE_INDEX)) for each in lasts]
        )
        if torch.cat([tuned.losses(batch) for batch in ends.batches()]).neg().exp().mean() < _EXPECTED:
            return new
        examples = [_ending(each, end, each.targets) if each.last else each for each in new.examples]
        return replace(new, examples=examples, stops=[*new.stops, end])

    def details(self, before: Predictions, after: Predictions, preprocessing: Preprocessing) -> xr.Dataset:
        return worst(before, after, preprocessing.processor)


def _ending(row: Example, end: int, targets: torch.Tensor) -> Example:
    return row._replace(targets=torch.cat([targets[:-1], torch.tensor([end])]))


def _sees(checkpoint: Checkpoint) -> bool:
    """An adapter's names show whether it was made for the whole model."""
    config, adapted = read_json(checkpoint.folder / "config.json"), adapter_shapes(checkpoint.adapter)
    if (whole := _SEEING.get(config["model_type"])) is None or config["model_type"] not in CausalLM.architectures:
        return whole is not None
    is_whole = any(each.endswith(whole) for each in config.get("architectures") or ())
    return is_whole and not any(key.startswith("model.layers.") for key in adapted)
