"""Embedders and cross-encoders, which Sentence Transformers runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device
from torch import Tensor, nn

from pentimento.common import InputError
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.folders import Checkpoint
from pentimento.finetuning.models.generation import agree_within_rounding
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.loading import as_input_error, load_config, load_model, silence_libraries
from pentimento.finetuning.models.placement import Placement
from pentimento.finetuning.models.predictor import Predictor

_REST = "after_pooling"


def load_embedder(own: Checkpoint, other: Checkpoint, placement: Placement, unused: tuple[str, ...]) -> Any:
    """A `SentenceTransformer`. A bare checkpoint takes the `other`'s pooling and prompts.

    Its network is then loaded as any other is, so that an adapter, and the weights that are there, get checked.
    """
    if placement.room or placement.low_rank:
        raise InputError("An embedder is neither quantised nor offloaded.")
    model = _pipeline("SentenceTransformer", own.name, own.holding("modules.json") or other.holding("modules.json"))
    inner = model.transformers_model
    if sum(isinstance(each, type(model[0])) for each in model.modules()) != 1 or model[0].auto_model is not inner:
        raise InputError(f"{own.name} does not begin with one Transformers model.")
    inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner
    inner.to("meta")
    model[0].model = load_model(own, getattr(transformers, type(inner).__name__), load_config(own), placement, unused)
    return model.to(placement.device, placement.dtype).requires_grad_(False).eval()


def embedded(model: Any, texts: Sequence[str], longest: int, *, queries: bool) -> Tensor:
    """(texts, units). Where the model compares by cosine, they have length 1."""
    encode, cosine = model.encode_query if queries else model.encode_document, model.similarity_fn_name == "cosine"
    with _at_most(model, longest):
        options = {"convert_to_tensor": True, "normalize_embeddings": cosine, "show_progress_bar": False}
        return encode([*texts], batch_size=len(texts), **options).float()


@dataclass(frozen=True, kw_only=True)
class Vectors(Predictor):
    """An embedder whose states are its vectors, under a head that changes nothing. Its batches have `texts`."""

    pipeline: Any

    @classmethod
    @torch.no_grad()
    def of(cls, pipeline: Any, probe: Batch, name: str) -> "Vectors":
        """The layers after the network are made a part of it, so that their weights are repaired too."""
        model, texts, longest = pipeline.transformers_model, probe.inputs["texts"], probe.inputs["longest"]
        model.add_module(_REST, nn.ModuleDict(dict([*pipeline.named_children()][1:])))
        own = embedded(pipeline, [each.text for each in texts], longest, queries=texts[0].is_query)
        layer = nn.Linear(own.shape[1], own.shape[1], bias=False, device="meta")
        layer.weight = nn.Parameter(torch.eye(own.shape[1], device=own.device), requires_grad=False)
        found = cls(model, layer, pipeline=pipeline)
        if not agree_within_rounding(found.hidden_states(probe), own, model.dtype):
            raise InputError(f"The vectors of {name} are not made in a way that is known here, or are not finite.")
        return found

    def run(self, batch: Batch) -> Tensor:
        pipeline, texts = self.pipeline, batch.inputs["texts"]
        names = ("query",) if texts[0].is_query else ("document", "passage", "corpus")
        name = next((each for each in names if each in pipeline.prompts), pipeline.default_prompt_name)
        with _at_most(pipeline, batch.inputs["longest"]):
            features = pipeline.preprocess([each.text for each in texts], pipeline.prompts.get(name), task=names[0])
        vectors = pipeline(send_to_device(features, self.model.device), task=names[0])["sentence_embedding"]
        vectors = vectors[:, : pipeline.truncate_dim].float()
        return nn.functional.normalize(vectors) if pipeline.similarity_fn_name == "cosine" else vectors

    def hidden_states(self, batch: Batch) -> Tensor:
        return self.run(batch)

    def save(self, folder: Path) -> None:
        rest = self.model._modules.pop(_REST)
        self.pipeline.save(str(folder), create_model_card=False)
        self.model.add_module(_REST, rest)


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
    with silence_libraries("sentence_transformers"), preserve_rng_state(), as_input_error(name):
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
