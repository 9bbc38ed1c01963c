"""Sentence embedders. They have no head of their own, so an index of documents takes its place."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers.models.auto import modeling_auto

from pentimento.common import InputError, format_list
from pentimento.finetuning.cache import DiskCache
from pentimento.finetuning.data.corpus import IGNORE_INDEX, Batch, Corpus, Example, take_within_budget
from pentimento.finetuning.data.options import DataConfig, Preprocessing
from pentimento.finetuning.data.records import (
    PROMPT_PART_COLUMNS,
    QUERY_DOCUMENT_COLUMNS,
    TEXT_COLUMNS,
    Records,
    cell_to_text,
    compute_document_id,
)
from pentimento.finetuning.data.retrieval import EmbedderInput, EmbeddingCorpus, RetrievalCorpus, count_tokens
from pentimento.finetuning.data.sources import Source
from pentimento.finetuning.models.checkpoint import Checkpoint
from pentimento.finetuning.models.embedders import EmbeddingPredictor, build_retrieval_head, load_embedder
from pentimento.finetuning.models.placement import Placement
from pentimento.finetuning.models.predictor import Predictor
from pentimento.finetuning.notices import Code
from pentimento.finetuning.tasks.base import UNLIMITED_LENGTH, ModelKind, PredictorKind

# Among fewer documents, finding the right one is too easy to be a test.
_MIN_DOCUMENTS = 50

# The file in which Sentence Transformers lists a model's modules, such as its pooling.
_MODULES_FILE = "modules.json"

# Columns that are not ignored silently. A title is part of its document, and a label may say that a pair is no match.
_SIGNIFICANT_COLUMNS = {*PROMPT_PART_COLUMNS, "title", "label", "score"}


class Embedder(ModelKind):
    """A Sentence Transformers model. It is scored by how well each query retrieves its document."""

    name = "sentence embedder"
    auto_class = "AutoModel"
    architectures = modeling_auto.MODEL_MAPPING_NAMES
    marker_file = _MODULES_FILE
    diagnosis_max_tokens = 262_144
    default_max_length = UNLIMITED_LENGTH  # The model's own `max_seq_length` applies.
    supported_options = ("context",)
    unused_weights = ("pooler.",)

    def as_predictor_kind(self) -> PredictorKind:
        return _EmbeddingPredictor()

    def check_pair(self, before: Checkpoint, after: Checkpoint) -> None:
        super().check_pair(before, after)
        if not (before.find_folder_with(_MODULES_FILE) or after.find_folder_with(_MODULES_FILE)):
            raise InputError(
                f"Neither {before.name} nor {after.name} says how its tokens are pooled into one vector. Save one of "
                "them with Sentence Transformers. For the mean of the tokens: SentenceTransformer(FOLDER).save(FOLDER)."
            )

    def load(self, checkpoint: Checkpoint, pair: tuple[Checkpoint, Checkpoint], placement: Placement) -> Any:
        before, after = pair
        other = after if checkpoint is before else before
        return load_embedder(checkpoint, other, placement, self.unused_weights)

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        return _read_queries(Records.read(source, name), preprocessing.processor, data_config)


class _EmbeddingPredictor(PredictorKind, Embedder):
    """An embedder as it is repaired: each query or document is an example, whose embedding is the prediction."""

    def read(self, source: Source, name: str, data_config: DataConfig, preprocessing: Preprocessing) -> Corpus:
        records = Records.read(source, name)
        tokenizer = preprocessing.processor
        has_pairs = len(records.columns) > 1
        if has_pairs:
            queries = _read_queries(records, tokenizer, data_config)
            examples = _split_pairs(queries, tokenizer, data_config)
        else:
            records.add_notice(Code.LABELLED_BY_OLD_MODEL, [name])
            examples = take_within_budget(data_config.max_tokens, _iter_unpaired_texts(records, tokenizer, data_config))

        collate = partial(_collate_texts, data_config.max_length)
        corpus = EmbeddingCorpus(name, examples, collate, notices=records.notices, task="vectors", has_labels=has_pairs)
        corpus.check_size(_MIN_DOCUMENTS, _MIN_DOCUMENTS, "texts")
        return corpus

    def make_predictor(self, model: Any, probe_batch: Batch, name: str) -> Predictor:
        return EmbeddingPredictor.from_pipeline(model, probe_batch, name)

    def fill_labels(
        self,
        corpus: Corpus,
        load_base_model: Callable[[], Predictor],
        preprocessing: Preprocessing,
        data_config: DataConfig,
        cache: DiskCache,
    ) -> Corpus:
        """Record how the base model compares embeddings, and then pair any unpaired queries with documents."""

        def get_similarity() -> str:
            return cast(EmbeddingPredictor, load_base_model()).pipeline.similarity_fn_name

        similarity = cache.get_or_compute_json("similarity", get_similarity)
        corpus = replace(cast(EmbeddingCorpus, corpus), similarity=similarity)
        return super().fill_labels(corpus, load_base_model, preprocessing, data_config, cache)

    def label_from_logits(self, corpus: Corpus, logits: Tensor) -> Corpus:
        """Pair each query with the document that the base model retrieves for it. The logits are its embeddings."""
        corpus = cast(EmbeddingCorpus, corpus)
        query_indices = np.flatnonzero(corpus.is_query)
        document_indices = np.flatnonzero(~corpus.is_query)
        index = build_retrieval_head(logits[document_indices], corpus.similarity)
        scores = index.logits(logits[query_indices])  # (n_queries, n_documents)
        retrieved_indices = document_indices[scores.argmax(dim=1).numpy()]

        examples = list(corpus.examples)
        for query_index, document_index in zip(query_indices, retrieved_indices, strict=True):
            examples[query_index] = examples[query_index]._replace(document=examples[document_index].document)
        return replace(corpus, examples=examples, has_labels=True)


def _read_queries(records: Records, tokenizer: Any, data_config: DataConfig) -> RetrievalCorpus:
    """Read a random sample of query-document pairs, of at most `data_config.max_tokens`."""
    examples = []
    document_ids: dict[str, int] = {}
    remaining_tokens = data_config.max_tokens
    for query, document in _iter_pairs(records, data_config):
        # A document is embedded once, however many queries ask for it.
        new_texts = [query] if document in document_ids else [query, document]
        remaining_tokens -= sum(count_tokens(new_texts, tokenizer, data_config))
        if remaining_tokens < 0:
            break
        document_id = document_ids.setdefault(document, len(document_ids))
        examples.append(Example(query, torch.tensor([document_id]), compute_document_id(document)))

    if len(document_ids) < _MIN_DOCUMENTS:
        raise InputError(
            f"It has too little data: {len(document_ids)} distinct documents, where {_MIN_DOCUMENTS} are needed to "
            "measure retrieval. Give more data, or raise --max-tokens."
        )
    return RetrievalCorpus(records.name, examples, index=list(document_ids), notices=records.notices, task="documents")


def _iter_pairs(records: Records, data_config: DataConfig) -> Iterator[tuple[str, str]]:
    """Yield each row's query and document, in a random order."""
    columns = records.find_column_pair(QUERY_DOCUMENT_COLUMNS)
    if columns is None:
        raise InputError(f"An embedder needs the columns query and document, not {format_list(records.columns)}.")
    records.check_unread_columns(set(records.columns) - set(columns), data_config.ignore_columns, _SIGNIFICANT_COLUMNS)

    query_column, document_column = columns
    for location, row in records.iter_shuffled(columns, data_config.seed):
        for column in columns:
            if column not in row:
                raise InputError(f"The {column} at {location} is empty.")
        yield cell_to_text(row[query_column], location), cell_to_text(row[document_column], location)


def _split_pairs(queries: RetrievalCorpus, tokenizer: Any, data_config: DataConfig) -> list[Example]:
    """Make a separate example of each distinct query and each distinct document."""
    documents_by_input: dict[EmbedderInput, int] = {}
    for pair in queries.examples:
        document_text = queries.index[int(pair.targets)]
        documents_by_input[EmbedderInput(document_text, is_query=False)] = pair.document
        documents_by_input[EmbedderInput(pair.inputs, is_query=True)] = pair.document
    return [_make_example(inputs, document, tokenizer, data_config) for inputs, document in documents_by_input.items()]


def _iter_unpaired_texts(records: Records, tokenizer: Any, data_config: DataConfig) -> Iterator[Example]:
    """Yield the texts of a single column in a random order. Every second one is taken as a query."""
    column = records.find_column(TEXT_COLUMNS) or records.columns[0]
    for row_number, (location, row) in enumerate(records.iter_shuffled([column], data_config.seed)):
        inputs = EmbedderInput(cell_to_text(row[column], location), is_query=row_number % 2 == 1)
        yield _make_example(inputs, compute_document_id(inputs.text), tokenizer, data_config)


def _make_example(inputs: EmbedderInput, document: int, tokenizer: Any, data_config: DataConfig) -> Example:
    """Make an example with a single prediction, its embedding. Its targets and values are placeholders."""
    (n_tokens,) = count_tokens([inputs.text], tokenizer, data_config)
    targets = torch.tensor([0] + [IGNORE_INDEX] * (n_tokens - 1))  # A corpus takes an example's length from these.
    return Example(inputs, targets, document, target_scores=torch.zeros(1))


def _collate_texts(max_length: int, example_inputs: Sequence[EmbedderInput]) -> dict[str, Any]:
    """Make a batch of texts, which the model's own pipeline will tokenize."""
    return {"texts": example_inputs, "longest": max_length}
