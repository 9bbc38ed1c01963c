"""Sentence embedders. They have no head of their own: an index of documents takes its place."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
from torch import Tensor
from transformers.models.auto import modeling_auto

from pentimento.common import InputError
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import Batch, Corpus
from pentimento.finetuning.data.files import Source
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.retrieval import LEAST_DOCUMENTS, Texts, read_queries
from pentimento.finetuning.models.embedding import Vectors, index_of, load_embedder
from pentimento.finetuning.models.folders import Checkpoint
from pentimento.finetuning.models.placement import Placement
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.tasks.base import ModelKind, PredictorKind


class Embedder(ModelKind):
    name = "sentence embedder"
    auto_class, architectures = "AutoModel", modeling_auto.MODEL_MAPPING_NAMES
    own_file = "modules.json"
    max_tokens = 262_144
    whole_tokens = 2**20
    options = ("context",)
    unused_weights = ("pooler.",)

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        return read_queries(source, name, preprocessing.processor, data_config)

    def check_pair(self, before: Checkpoint, after: Checkpoint) -> None:
        super().check_pair(before, after)
        if not (before.holding("modules.json") or after.holding("modules.json")):
            raise InputError(
                f"Neither {before.name} nor {after.name} says how its tokens are pooled into one vector. Save one of "
                "them with Sentence Transformers. For the mean of the tokens: SentenceTransformer(FOLDER).save(FOLDER)."
            )

    def load(self, own: Checkpoint, pair: tuple[Checkpoint, Checkpoint], placement: Placement) -> Any:
        return load_embedder(own, pair[own is pair[0]], placement, self.unused_weights)

    def to_repair(self) -> PredictorKind:
        return _OfVectors()


class _OfVectors(PredictorKind, Embedder):
    """Each query and each document is an example, whose vector is what is predicted."""

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        return Texts.read(source, name, preprocessing.processor, data_config).check_size(
            LEAST_DOCUMENTS, LEAST_DOCUMENTS, "texts"
        )

    def predictor(self, model: Any, probe: Batch, name: str) -> Predictor:
        return Vectors.of(model, probe, name)

    def fill_labels(
        self,
        corpus: Corpus,
        old: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        similarity = cache.get_or_compute_json("similarity", lambda: cast(Vectors, old()).pipeline.similarity_fn_name)
        return super().fill_labels(
            replace(cast(Texts, corpus), similarity=similarity), old, preprocessing, data_config, cache
        )

    def labelled(self, corpus: Corpus, logits: Tensor) -> Corpus:
        """Each query is to find the document that the old model finds."""
        examples, asks = [*corpus.examples], np.array([each.inputs.is_query for each in corpus.examples])
        nearest = index_of(logits[~asks], cast(Texts, corpus).similarity).logits(logits[asks]).argmax(1)
        for query, document in zip(np.flatnonzero(asks), np.flatnonzero(~asks)[nearest], strict=True):
            examples[query] = examples[query]._replace(document=examples[document].document)
        return replace(corpus, examples=examples, labelled=True)
