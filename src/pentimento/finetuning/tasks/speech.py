"""Encoder-decoders from speech to text, such as Whisper."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers import AutoFeatureExtractor
from transformers.models.auto import modeling_auto

from pentimento.common import InputError, listed
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Corpus
from pentimento.finetuning.data.files import Source, folder_of
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import Records
from pentimento.finetuning.data.speech import CLIPS, Transcriber, knows_languages, transcripts
from pentimento.finetuning.metrics.texts import WORD_ERRORS
from pentimento.finetuning.models.folders import Checkpoint
from pentimento.finetuning.models.predictor import Predictor, to_model_device
from pentimento.finetuning.models.processors import for_media
from pentimento.finetuning.tasks.seq2seq import LEAST, Seq2Seq

_HEARD = 9
"""Clips from which a file's language is told."""


class Speech(Seq2Seq):
    name = "speech-to-text model"
    auto_class, architectures = "AutoModelForSpeechSeq2Seq", modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES
    text_score = WORD_ERRORS
    max_tokens = repair_tokens = 131_072

    def media(self, own: Checkpoint, other: Checkpoint) -> Callable[[], Any]:
        return for_media(AutoFeatureExtractor, own, other)

    def longest(self, config: Any) -> int:
        return getattr(config, "max_target_positions", None) or super().longest(config)

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        if preprocessing.media is None:
            raise InputError("Sound needs the model's feature extractor. Give its whole processor as tokenizer=.")
        records = Records.read(source, name, [*CLIPS, data_config.text_column, data_config.label_column])
        corpus = transcripts(records, folder_of(source), preprocessing.media(), preprocessing, data_config)
        return preprocessing.check_tokens(corpus.check_size(LEAST, LEAST, "scored tokens"))

    def to_follow(self, corpus: Corpus) -> Corpus:
        """The old model's own transcripts. Loss on others' is mostly about case and marks, which tuning teaches."""
        return replace(corpus, labelled=False)

    def fill_labels(
        self,
        corpus: Corpus,
        old: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        """Clips that name no language get the one that the old model hears in a few of them, if it hears only one."""
        unnamed = [at for at, each in enumerate(corpus.examples) if each.inputs["language"] is None]
        if unnamed and knows_languages(preprocessing.config):
            heard = cache.get_or_compute_json(
                "language", lambda: _language(old().model, corpus.select(unnamed[:_HEARD]), preprocessing)
            )
            example = Transcriber(preprocessing, data_config.longest).example
            named = (
                (e.inputs["clip"], e.form.text, e.inputs["language"] or heard, e.document) for e in corpus.examples
            )
            corpus = replace(corpus, examples=[example(*each) for each in named])
        return super().fill_labels(corpus, old, preprocessing, data_config, cache)


@torch.no_grad()
def _language(model: Any, corpus: Corpus, preprocessing: Preprocessing) -> str:
    if not getattr(model.generation_config, "lang_to_id", None):
        raise InputError(f"{corpus.name} needs a column language, with a code such as de.")
    found = (
        model.detect_language(to_model_device(model, each.inputs)["input_features"]).tolist()
        for each in corpus.batches()
    )
    tokens = preprocessing.processor.convert_ids_to_tokens(sorted({token for batch in found for token in batch}))
    languages = [str(token.strip("<|>")) for token in tokens]
    if len(languages) > 1:
        raise InputError(
            f"{corpus.name} names no language, and the base model hears {listed(languages)} in it. "
            "Add a column language, with a code such as de."
        )
    return languages[0]
