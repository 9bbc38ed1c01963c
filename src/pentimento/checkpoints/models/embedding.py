"""Embedders and cross-encoders, which Sentence Transformers runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from pentimento.checkpoints.models.folders import Checkpoint
from pentimento.checkpoints.models.head import LinearHead
from pentimento.checkpoints.models.loading import load_config, load_model, quietly, refusing
from pentimento.checkpoints.models.processors import TOKENIZERS
from pentimento.core import InputError
from pentimento.deep.reading.state import kept_randomness


def load_embedder(own: Checkpoint, other: Checkpoint, dtype: torch.dtype, device: str, unused: tuple[str, ...]) -> Any:
    """A `SentenceTransformer`. A bare checkpoint takes the `other`'s pooling and prompts.

    Its network is then loaded as any other is, so that an adapter, and the weights that are there, get checked.
    """
    holders = (each.holding(*files) for files in (["modules.json"], TOKENIZERS) for each in (own, other))
    model = _pipeline("SentenceTransformer", own.name, folder := next(filter(None, holders)))
    if not (folder / "modules.json").exists():  # Nothing says that it was trained through its chat template.
        model[0].modality_config.pop("message", None)
    inner = model.transformers_model
    if sum(isinstance(each, type(model[0])) for each in model.modules()) != 1 or model[0].auto_model is not inner:
        raise InputError(f"{own.name} does not begin with one Transformers model.")
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    inner.to("meta")
    model[0].model = load_model(own, getattr(transformers, type(inner).__name__), load_config(own), dtype, unused)
    return model.to(device, dtype).eval()


def embedded(model: Any, texts: Sequence[str], longest: int, *, queries: bool) -> Tensor:
    """(texts, units). Where the model compares by cosine, they have length 1."""
    encode, cosine = model.encode_query if queries else model.encode_document, model.similarity_fn_name == "cosine"
    with _at_most(model, longest):
        options = {"convert_to_tensor": True, "normalize_embeddings": cosine, "show_progress_bar": False}
        return encode([*texts], batch_size=len(texts), **options).float()


def index_of(documents: Tensor, similarity: str) -> LinearHead:
    """Its logits put the documents in the order in which the model's `similarity` does."""
    if similarity not in ("cosine", "dot", "euclidean"):
        raise InputError(f"The embedder compares by {similarity}. Only cosine, dot and euclidean are read.")
    return LinearHead(documents, -documents.square().sum(1) / 2 if similarity == "euclidean" else None)


def cross_encoder(checkpoint: Checkpoint) -> Any:
    """Its `CrossEncoder`, without the weights."""
    return _pipeline("CrossEncoder", checkpoint.name, checkpoint.holding("modules.json")).to("meta")


def pair_encoder(model: Any) -> Callable[[Sequence[str], int], dict[str, Tensor]]:
    """What a `CrossEncoder` gives its network for a pair of texts."""
    if len(model) != 1:
        raise InputError("The cross-encoder has layers after its classifier, so its answers cannot be split.")

    def encode(texts: Sequence[str], longest: int) -> dict[str, Tensor]:
        if len(texts) != 2:
            raise InputError("A cross-encoder needs a pair of texts in each row, such as sentence1 and sentence2.")
        with _at_most(model, longest):
            return model.preprocess([tuple(texts)], prompt=model.prompts.get(model.default_prompt_name))

    return encode


def _pipeline(kind: str, name: str, folder: Any) -> Any:
    import sentence_transformers

    for pickle in folder.rglob("pytorch_model.bin"):  # It would open these, for the layers after the pooling.
        if not any(pickle.parent.glob("model*.safetensors")):
            raise InputError(f"{pickle} is a pickle, which is never opened. Save the model again as safetensors.")
    with quietly("sentence_transformers"), kept_randomness(), refusing(name):
        safe = {"trust_remote_code": False, "local_files_only": True, "model_kwargs": {"use_safetensors": True}}
        return getattr(sentence_transformers, kind)(str(folder), device="cpu", **safe)


@contextmanager
def _at_most(model: Any, tokens: int) -> Iterator[None]:
    own = model.max_seq_length
    model.max_seq_length = min(own or tokens, tokens)
    try:
        yield
    finally:
        model.max_seq_length = own
