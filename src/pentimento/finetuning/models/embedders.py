"""Sentence embedders and cross-encoders, which are run by Sentence Transformers.

That library is imported only when such a model is loaded, so that no other kind of model needs it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device
from torch import Tensor, nn

from pentimento.common import InputError, require
from pentimento.common.pytorch.state import preserve_rng_state
from pentimento.finetuning.data.corpus import Batch
from pentimento.finetuning.models.checkpoint import Checkpoint
from pentimento.finetuning.models.generation import agree_within_rounding
from pentimento.finetuning.models.head import LinearHead
from pentimento.finetuning.models.loading import as_input_error, load_config, load_model, silence_libraries
from pentimento.finetuning.models.placement import Placement
from pentimento.finetuning.models.predictor import Predictor

# The pooling and later modules are attached to the Transformers model under this name, so that a repair sees them.
_POOLING_MODULES_NAME = "after_pooling"

# The prompts that `encode_query` and `encode_document` look for, in their order of preference.
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


def load_embedder(checkpoint: Checkpoint, fallback: Checkpoint, placement: Placement, unused: tuple[str, ...]) -> Any:
    """Load a checkpoint as a frozen `SentenceTransformer`.

    Args:
        checkpoint: The checkpoint to load.
        fallback: Supplies the pooling and the prompts if `checkpoint` is a plain Transformers model.
        placement: The device and the dtype.
        unused: Prefixes of the weights that the checkpoint may lack.
    """
    if placement.max_memory or placement.keep_lora_unmerged:
        raise InputError("An embedder cannot be quantised or offloaded.")
    folder = checkpoint.find_folder_with("modules.json") or fallback.find_folder_with("modules.json")
    embedder = _load_pipeline("SentenceTransformer", checkpoint.name, folder)

    backbone = embedder.transformers_model
    first_module = embedder[0]
    n_transformer_modules = sum(isinstance(module, type(first_module)) for module in embedder.modules())
    if n_transformer_modules != 1 or first_module.auto_model is not backbone:
        raise InputError(f"{checkpoint.name} does not have a Transformers model as its first module.")

    # Free the backbone and load it again with `load_model`, which validates its weights and any adapter.
    if hasattr(backbone, "get_base_model"):
        backbone = backbone.get_base_model()
    backbone.to("meta")
    model_class = getattr(transformers, type(backbone).__name__)
    first_module.model = load_model(checkpoint, model_class, load_config(checkpoint), placement, unused)
    return embedder.to(placement.device, placement.dtype).requires_grad_(False).eval()


def embed_texts(embedder: Any, texts: Sequence[str], max_length: int, *, queries: bool) -> Tensor:
    """Embed texts in one batch, as queries or as documents, truncated to `max_length` tokens.

    Returns:
        A tensor of shape (n_texts, embedding_size). Its rows are normalised if the embedder uses cosine similarity.
    """
    encode = embedder.encode_query if queries else embedder.encode_document
    with _limit_sequence_length(embedder, max_length):
        embeddings = encode(
            list(texts),
            batch_size=len(texts),
            convert_to_tensor=True,
            normalize_embeddings=embedder.similarity_fn_name == "cosine",
            show_progress_bar=False,
        )
    return embeddings.float()


@dataclass(frozen=True, kw_only=True)
class EmbeddingPredictor(Predictor):
    """A sentence embedder as a `Predictor`: its hidden states are the embeddings, and its head is the identity.

    The inputs of its batches are texts and a limit on their length, instead of token ids.

    Attributes:
        pipeline: The `SentenceTransformer`. `model` is the Transformers model inside it.
    """

    pipeline: Any

    @classmethod
    @torch.no_grad()
    def from_pipeline(cls, pipeline: Any, probe: Batch, name: str) -> "EmbeddingPredictor":
        """Wrap a `SentenceTransformer`, and check on `probe` that the wrapper reproduces its embeddings."""
        model = pipeline.transformers_model
        # The modules after the backbone become a part of it, so that their weights are repaired too.
        pooling_modules = dict(list(pipeline.named_children())[1:])
        model.add_module(_POOLING_MODULES_NAME, nn.ModuleDict(pooling_modules))

        items = probe.inputs["texts"]
        texts = [item.text for item in items]
        expected = embed_texts(pipeline, texts, probe.inputs["longest"], queries=items[0].is_query)

        embedding_size = expected.shape[1]
        # On the meta device, the layer's initialisation draws no random numbers.
        identity = nn.Linear(embedding_size, embedding_size, bias=False, device="meta")
        identity.weight = nn.Parameter(torch.eye(embedding_size, device=expected.device), requires_grad=False)

        predictor = cls(model, identity, pipeline=pipeline)
        if not agree_within_rounding(predictor.hidden_states(probe), expected, model.dtype):
            raise InputError(f"The embeddings of {name} are not finite, or are computed in an unsupported way.")
        return predictor

    def run(self, batch: Batch) -> Tensor:
        """Embed a batch of queries or of documents. Unlike `SentenceTransformer.encode`, this allows gradients."""
        pipeline = self.pipeline
        items = batch.inputs["texts"]
        texts = [item.text for item in items]
        task = "query" if items[0].is_query else "document"
        with _limit_sequence_length(pipeline, batch.inputs["longest"]):
            features = pipeline.preprocess(texts, _get_prompt(pipeline, task), task=task)
        features = send_to_device(features, self.model.device)

        embeddings = pipeline(features, task=task)["sentence_embedding"]
        embeddings = embeddings[:, : pipeline.truncate_dim].float()
        if pipeline.similarity_fn_name == "cosine":
            return nn.functional.normalize(embeddings)
        return embeddings

    def hidden_states(self, batch: Batch) -> Tensor:
        """Compute the embeddings, of shape (n_texts, embedding_size)."""
        return self.run(batch)

    def save(self, folder: Path) -> None:
        """Save the embedder in the layout of Sentence Transformers."""
        # The pooling modules have their own subfolders, and must not be saved with the backbone as well.
        pooling_modules = self.model._modules.pop(_POOLING_MODULES_NAME)
        self.pipeline.save(str(folder), create_model_card=False)
        self.model.add_module(_POOLING_MODULES_NAME, pooling_modules)


def build_retrieval_head(documents: Tensor, similarity: str) -> LinearHead:
    """Build a linear head whose logits for a query rank the documents in the same order as `similarity`.

    Args:
        documents: Embeddings of shape (n_documents, embedding_size), already normalised for cosine similarity.
        similarity: The embedder's `similarity_fn_name`.
    """
    if similarity in ("cosine", "dot"):
        return LinearHead(documents, None)
    if similarity == "euclidean":
        # −|q − d|² / 2 = q · d − |d|² / 2 − |q|² / 2, and the last term is the same for every document.
        bias = -documents.square().sum(1) / 2
        return LinearHead(documents, bias)
    raise InputError(f"The embedder compares by {similarity}. Only cosine, dot and euclidean are supported.")


def load_cross_encoder(checkpoint: Checkpoint) -> Any:
    """Load a checkpoint's `CrossEncoder` for its preprocessing alone. Its weights are freed."""
    model = _load_pipeline("CrossEncoder", checkpoint.name, checkpoint.find_folder_with("modules.json"))
    return model.to("meta")


def make_pair_encoder(model: Any) -> Callable[[Sequence[str], int], dict[str, Tensor]]:
    """Make a function that tokenizes a pair of texts, up to a maximum length, as the `CrossEncoder` itself does."""
    if len(model) != 1:
        raise InputError("The cross-encoder has layers after its classifier, so its loss cannot be decomposed.")

    def encode(texts: Sequence[str], max_length: int) -> dict[str, Tensor]:
        if len(texts) != 2:
            raise InputError("A cross-encoder needs a pair of texts in each row, such as sentence1 and sentence2.")
        prompt = model.prompts.get(model.default_prompt_name)
        with _limit_sequence_length(model, max_length):
            return model.preprocess([tuple(texts)], prompt=prompt)

    return encode


def _load_pipeline(class_name: str, checkpoint_name: str, folder: Any) -> Any:
    """Load a `SentenceTransformer` or a `CrossEncoder` onto the CPU, without opening pickles or running its code."""
    require("sentence_transformers", "transformers")
    import sentence_transformers

    # For the modules after the pooling, the library falls back to a pickle if it finds no safetensors file.
    for pickle_path in folder.rglob("pytorch_model.bin"):
        if not any(pickle_path.parent.glob("model*.safetensors")):
            raise InputError(f"{pickle_path} is a pickle, which is never opened. Save the model again as safetensors.")

    with silence_libraries("sentence_transformers"), preserve_rng_state(), as_input_error(checkpoint_name):
        pipeline_class = getattr(sentence_transformers, class_name)
        return pipeline_class(
            str(folder),
            device="cpu",
            trust_remote_code=False,
            local_files_only=True,
            model_kwargs={"use_safetensors": True},
        )


def _get_prompt(embedder: Any, task: str) -> str | None:
    """Return the text that an embedder puts before each "query" or each "document"."""
    for prompt_name in _PROMPT_NAMES[task]:
        if prompt_name in embedder.prompts:
            return embedder.prompts[prompt_name]
    return embedder.prompts.get(embedder.default_prompt_name)


@contextmanager
def _limit_sequence_length(pipeline: Any, max_length: int) -> Iterator[None]:
    """Temporarily truncate inputs to `max_length` tokens, unless the model's own limit is lower."""
    original_max_length = pipeline.max_seq_length
    pipeline.max_seq_length = min(original_max_length or max_length, max_length)
    try:
        yield
    finally:
        pipeline.max_seq_length = original_max_length
