"""Sentence embedders. They have no head of their own: an index of documents takes its place."""

from transformers.models.auto import modeling_auto

from pentimento.checkpoints.data.files import Source
from pentimento.checkpoints.data.options import Preprocessing, Sampling
from pentimento.checkpoints.data.retrieval import Queries, read_queries
from pentimento.checkpoints.kinds.base import Kind


class Embedder(Kind):
    name = "sentence embedder"
    auto_class, architectures = "AutoModel", modeling_auto.MODEL_MAPPING_NAMES
    targets, own_file = "documents", "modules.json"
    max_tokens = 262_144
    whole_tokens = 2**20
    options = ("context",)
    unused_weights = ("pooler.",)

    def read(self, source: Source, name: str, how: Sampling, takes: Preprocessing) -> Queries:
        return read_queries(source, name, takes.processor, how)
