"""The corpora of embedders. Their examples hold plain text, which Sentence Transformers tokenizes itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from pentimento.finetuning.data.corpus import BATCH_TOKENS, Corpus, Example
from pentimento.finetuning.data.options import DataConfig


@dataclass(frozen=True)
class RetrievalCorpus(Corpus):
    """Queries and the documents that they search, on which an embedder is diagnosed.

    An example's `inputs` are the text of a query, and its one target is the position of its document in `index`.

    Attributes:
        index: The texts of the documents, without repeats.
    """

    index: Sequence[str] = ()

    @cached_property
    def document_ids(self) -> torch.Tensor:
        """The position in `index` of each query's document, of shape (n_queries,)."""
        return torch.cat([example.targets for example in self.examples])


class EmbedderInput(NamedTuple):
    """A text to embed, either as a query or as a document."""

    text: str
    is_query: bool


@dataclass(frozen=True)
class EmbeddingCorpus(Corpus):
    """Queries and documents as separate examples, on which an embedder is repaired.

    An example's `inputs` are an `EmbedderInput`. A query has the same `document` as the text that it should find.

    Attributes:
        similarity: The name of the function by which the model compares embeddings.
    """

    similarity: str = "cosine"

    @cached_property
    def is_query(self) -> np.ndarray:
        """Whether each example is a query, of shape (n_examples,)."""
        return np.array([example.inputs.is_query for example in self.examples], dtype=bool)

    def plan_batches(self, tokens: int = BATCH_TOKENS) -> list[list[int]]:
        """Plan the queries' batches and then the documents'. No batch has both, since their prompts may differ."""
        batches = []
        for mask in (self.is_query, ~self.is_query):
            indices = np.flatnonzero(mask).tolist()
            for positions in Corpus.plan_batches(self.select(indices), tokens):
                batches.append([indices[position] for position in positions])
        return batches


def make_text_corpus(name: str, texts: Sequence[str], tokenizer: Any, data_config: DataConfig) -> Corpus:
    """Wrap texts in a corpus, so that it can plan their batches by length."""
    examples = []
    for text, n_tokens in zip(texts, count_tokens(texts, tokenizer, data_config), strict=True):
        placeholder_targets = torch.zeros(max(n_tokens, 1))  # A corpus takes an example's length from its targets.
        examples.append(Example(text, placeholder_targets, document=0))
    return Corpus(name, examples)


def count_tokens(texts: Sequence[str], tokenizer: Any, data_config: DataConfig) -> list[int]:
    """Count the tokens of each text, up to `data_config.context`."""
    encodings = tokenizer(list(texts), truncation=True, max_length=data_config.context)
    return [len(input_ids) for input_ids in encodings["input_ids"]]
