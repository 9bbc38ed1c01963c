"""The model inside a `Trainer`, and what it takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from pentimento.common import InputError, titled
from pentimento.common.pytorch.state import observing
from pentimento.finetuning.data.options import Preprocessing
from pentimento.finetuning.models.embedding import pair_encoder
from pentimento.finetuning.models.folders import Checkpoint, cached_revisions, find_checkpoint
from pentimento.finetuning.models.loading import silence_libraries, vocab_size
from pentimento.finetuning.models.placement import Placement, keep_trainable
from pentimento.finetuning.models.predictor import graft
from pentimento.finetuning.models.shards import Shards, agree_where_shared
from pentimento.finetuning.tasks import KINDS, detect_kind, kind_for_classes
from pentimento.finetuning.tasks.base import ModelKind, PredictorKind
from pentimento.finetuning.tasks.classifier import Classifier
from pentimento.finetuning.tasks.embedder import Embedder
from pentimento.finetuning.tasks.speech import Speech

Result = TypeVar("Result")


def kind_and_inputs(trainer: Any, given: Any) -> tuple[ModelKind, Preprocessing]:
    if _is_a(model := get_base_model(trainer), "SentenceTransformer"):
        return Embedder(), Preprocessing(model.tokenizer, model.transformers_model.config)
    kind = kind_for_classes(model.config.model_type, [each.__name__ for each in type(model).__mro__])
    if not isinstance(kind, PredictorKind) or model.config.is_encoder_decoder != kind.encoder_decoder:
        raise InputError(f"{type(model).__name__} is none of: {', '.join(each.name for each in KINDS)}.")
    if (processor := trainer.processing_class if given is None else given) is None:
        raise InputError("The trainer has no tokenizer or image processor. Give it as tokenizer=.")
    part = copy(getattr(processor, "tokenizer" if vocab_size(model.config) else "image_processor", processor))
    part.chat_template = getattr(processor, "chat_template", None) or getattr(part, "chat_template", None)
    encoder = pair_encoder(trainer.model) if _is_a(trainer.model, "CrossEncoder") else None
    media = getattr(processor, "feature_extractor", None) if isinstance(kind, Speech) else processor
    has_media = hasattr(processor, "tokenizer") and media is not None
    return kind, Preprocessing(
        part, model.config, vocab_size(model.config), encoder, (lambda: media) if has_media else None
    )


def with_old_head(
    trainer: Any, kind: ModelKind, preprocessing: Preprocessing
) -> tuple[ModelKind, Preprocessing, Callable[[Any], Any]]:
    """A classifier is often given a new head when it is loaded. What can be forgotten is then read by its checkpoint's.

    The function takes the trainer's model to one that shares its network, and has that head. Transformers starts a new
    head's bias at zero, so one with another bias has been trained, and is the old head itself.
    """
    unchanged = kind, preprocessing, lambda model: model
    if not isinstance(kind, Classifier) or not (name := (model := get_base_model(trainer)).name_or_path):
        return unchanged
    bias = [None, *(each.bias for each in model.modules() if isinstance(each, nn.Linear))][-1]
    if if_sharded_on_main(trainer, lambda: bias is not None and bool(bias.any())):
        return unchanged
    with silence_libraries(), titled("The checkpoint that the model was loaded from, which has its old head"):
        own = detect_kind(checkpoint := if_sharded_on_main(trainer, lambda: _loaded_from(model, name)))
    if own is kind and (bias is None or not kind.relabelled(own.config(checkpoint), model.config)):
        return unchanged
    if own is not kind and not own.takes_heads:
        raise InputError(f"The model was loaded from {own.called}, {name}, whose old task is not read through it.")
    if trainer.is_fsdp_enabled:
        raise InputError(f"The model has another head than {name}, and under FSDP that one cannot be put back on.")
    old = own.load(checkpoint, (checkpoint, checkpoint), Placement("cpu", model.dtype))
    return own, replace(preprocessing, config=old.config), lambda model: graft(old, model).to(model.device)


def _loaded_from(model: Any, name: str) -> Checkpoint:
    """Find the checkpoint that a model was loaded from. It does not record its revision, so its weights tell."""
    if Path(name).is_dir():
        return find_checkpoint(name)
    weights = {key: value for key, value in model.base_model.state_dict().items() if isinstance(value, Tensor)}
    for folder in cached_revisions(name):
        if agree_where_shared(weights, Shards(folder)):
            return find_checkpoint(folder)
    raise InputError(
        f"No downloaded revision of {name} has the model's weights in safetensors. Save the checkpoint in a folder "
        "with save_pretrained, and load the model from there."
    )


def on_main(trainer: Any, compute: Callable[[], Result]) -> Result:
    """What the main process gets, or its error, in every process."""
    found: list[Any] = [None]
    if trainer.accelerator.is_main_process:
        try:
            found = [compute()]
        except InputError as error:
            found = [error]
    if isinstance(result := broadcast_object_list(found)[0], InputError):
        raise result
    return result


def if_sharded_on_main(trainer: Any, compute: Callable[[], Result]) -> Result:
    """Under FSDP only the main process is sure to have had the weights. Otherwise each computes for itself."""
    return on_main(trainer, compute) if trainer.is_fsdp_enabled else compute()


def check_whole(trainer: Any) -> None:
    """The old model must be whole in the main process, and FSDP is the only way to part it later."""
    if trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2):
        raise InputError(
            "DeepSpeed and version 1 of FSDP are not supported. Use FSDP's version 2, or the saved checkpoints."
        )
    if _shards(trainer):
        raise InputError("FSDP has parted the model already. Do this before the trainer first trains or evaluates.")


def _shards(trainer: Any) -> list[Any]:
    return [each for each in trainer.model.modules() if _is_a(each, "FSDPModule")]


def _is_a(model: object, name: str) -> bool:
    """By name, since Sentence Transformers is slow to import."""
    return any(each.__name__ == name for each in type(model).__mro__)


def get_base_model(trainer: Any) -> Any:
    """The Transformers model inside any wrappers. LoRA's layers are part of it."""
    model = getattr(trainer.model, "_orig_mod", trainer.model)
    if _is_a(model, "CrossEncoder"):
        model = model.transformers_model
    if _is_a(model, "SentenceTransformer") or not hasattr(model, "active_peft_config"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("The adapter acts through the prompt, and leaves the weights as they were.")
    return model.get_base_model()


@contextmanager
def unwrap_model_for_eval(trainer: Any) -> Iterator[Any]:
    """The model in its own precision, as it was before training wrapped it in autocast."""
    model = get_base_model(trainer)
    keep_trainable(model)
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
            for each in _shards(trainer):  # Some stay whole after a pass, in wait for a backward one.
                each.reshard()
