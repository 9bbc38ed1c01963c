"""The model inside a `Trainer`, and what it takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

from pentimento.checkpoints.data.options import Preprocessing
from pentimento.checkpoints.kinds import kind_with_class
from pentimento.checkpoints.kinds.base import Kind, PredictorKind
from pentimento.checkpoints.kinds.embedder import Embedder
from pentimento.checkpoints.models.embedding import pair_encoder
from pentimento.checkpoints.models.loading import vocabulary
from pentimento.core import InputError
from pentimento.deep.reading.state import observing


def kind_and_inputs(trainer: Any, given: Any) -> tuple[Kind, Preprocessing]:
    if _is_a(model := bare(trainer), "SentenceTransformer"):
        return Embedder(), Preprocessing(model.tokenizer, model.transformers_model.config)
    kind = kind_with_class(model.config.model_type, [each.__name__ for each in type(model).__mro__])
    if not isinstance(kind, PredictorKind) or model.config.is_encoder_decoder != kind.encoder_decoder:
        raise InputError(f"{type(model).__name__} is not a causal language model, a classifier or an embedder.")
    if (processor := trainer.processing_class if given is None else given) is None:
        raise InputError("The trainer has no tokenizer or image processor. Give it as tokenizer=.")
    part = copy(getattr(processor, "tokenizer" if vocabulary(model.config) else "image_processor", processor))
    part.chat_template = getattr(processor, "chat_template", None) or getattr(part, "chat_template", None)
    encoder = pair_encoder(trainer.model) if _is_a(trainer.model, "CrossEncoder") else None
    return kind, Preprocessing(part, model.config, vocabulary(model.config), encoder)


def _is_a(model: object, name: str) -> bool:
    """By name, since Sentence Transformers is slow to import."""
    return any(each.__name__ == name for each in type(model).__mro__)


def bare(trainer: Any) -> Any:
    """The Transformers model inside any wrappers. LoRA's layers are part of it."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        raise InputError("Under FSDP or DeepSpeed no process has the whole model. Diagnose the saved checkpoints.")
    model = getattr(trainer.model, "_orig_mod", trainer.model)
    if _is_a(model, "CrossEncoder"):
        model = model.transformers_model
    if _is_a(model, "SentenceTransformer") or not hasattr(model, "active_peft_config"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("The adapter acts through the prompt, and leaves the weights as they were.")
    return model.get_base_model()


@contextmanager
def looking(trainer: Any) -> Iterator[Any]:
    """The model in its own precision, as it was before training wrapped it in autocast."""
    model = bare(trainer)
    own = vars(model)
    wrapped = own.get("forward") if "_original_forward" in own else None
    with observing(model):
        if wrapped:
            own["forward"] = own["_original_forward"]
        try:
            yield model
        finally:
            if wrapped:
                own["forward"] = wrapped
