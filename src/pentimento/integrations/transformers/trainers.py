"""Reach the model inside a `Trainer`, through the wrappers of PEFT, Sentence Transformers, Accelerate and FSDP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from pentimento.common import InputError, prefix_errors
from pentimento.common.pytorch.state import inspection_mode
from pentimento.finetuning.data.options import Preprocessing
from pentimento.finetuning.models.checkpoint import Checkpoint, find_checkpoint, list_cached_revisions
from pentimento.finetuning.models.embedders import make_pair_encoder
from pentimento.finetuning.models.loading import get_vocab_size, silence_libraries
from pentimento.finetuning.models.placement import Placement, disable_bitsandbytes_repacking
from pentimento.finetuning.models.predictor import share_backbone
from pentimento.finetuning.models.tensor_files import LazyStateDict, have_equal_shared_tensors
from pentimento.finetuning.processes import broadcast_from_main
from pentimento.finetuning.tasks import KINDS, detect_kind, find_kind_by_classes
from pentimento.finetuning.tasks.base import ModelKind, PredictorKind
from pentimento.finetuning.tasks.classifier import Classifier
from pentimento.finetuning.tasks.embedder import Embedder
from pentimento.finetuning.tasks.speech import Speech

Result = TypeVar("Result")


def get_base_model(trainer: Any) -> Any:
    """Return the Transformers model, or the `SentenceTransformer`, inside any wrappers. LoRA's layers stay in it."""
    model = getattr(trainer.model, "_orig_mod", trainer.model)  # The wrapper of `torch.compile`.
    if _is_instance(model, "CrossEncoder"):
        model = model.transformers_model
    if _is_instance(model, "SentenceTransformer") or not hasattr(model, "active_peft_config"):
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("The adapter acts through the prompt, and leaves the weights as they were.")
    return model.get_base_model()


@contextmanager
def unwrap_model_for_eval(trainer: Any) -> Iterator[Any]:
    """Provide the model for evaluation in its own precision, without the autocast that training wraps it in."""
    model = get_base_model(trainer)
    disable_bitsandbytes_repacking(model)

    # For mixed precision, Accelerate sets `forward` on the instance, and keeps the plain one as `_original_forward`.
    attributes = vars(model)
    autocast_forward = attributes.get("forward") if "_original_forward" in attributes else None
    with inspection_mode(model):
        if autocast_forward is not None:
            attributes["forward"] = attributes["_original_forward"]
        try:
            yield model
        finally:
            if autocast_forward is not None:
                attributes["forward"] = autocast_forward
            # Some modules stay gathered after a forward pass, because they expect a backward pass.
            for module in _find_fsdp_modules(trainer):
                module.reshard()


def infer_kind_and_preprocessing(trainer: Any, processor: Any) -> tuple[ModelKind, Preprocessing]:
    """Infer the kind of the trainer's model, and how its inputs are prepared.

    Args:
        trainer: The trainer.
        processor: The tokenizer or processor that the user gave, or None to use the trainer's.
    """
    model = get_base_model(trainer)
    if _is_instance(model, "SentenceTransformer"):
        return Embedder(), Preprocessing(model.tokenizer, model.transformers_model.config)

    kind = find_kind_by_classes(model.config.model_type, _get_class_names(model))
    if not isinstance(kind, PredictorKind) or model.config.is_encoder_decoder != kind.is_encoder_decoder:
        supported = ", ".join(supported_kind.name for supported_kind in KINDS)
        raise InputError(f"{type(model).__name__} is none of: {supported}.")

    if processor is None:
        processor = trainer.processing_class
    if processor is None:
        raise InputError("The trainer has no tokenizer or image processor. Give it as tokenizer=.")

    n_tokens = get_vocab_size(model.config)
    main_processor = _copy_main_processor(processor, reads_text=bool(n_tokens))
    encoder = make_pair_encoder(trainer.model) if _is_instance(trainer.model, "CrossEncoder") else None
    return kind, Preprocessing(main_processor, model.config, n_tokens, encoder, _make_media_getter(processor, kind))


def _copy_main_processor(processor: Any, *, reads_text: bool) -> Any:
    """Copy the tokenizer or the image processor out of a processor that may hold both, with the chat template."""
    component = "tokenizer" if reads_text else "image_processor"
    main_processor = copy(getattr(processor, component, processor))
    own_template = getattr(main_processor, "chat_template", None)
    main_processor.chat_template = getattr(processor, "chat_template", None) or own_template
    return main_processor


def _make_media_getter(processor: Any, kind: ModelKind) -> Callable[[], Any] | None:
    """Make the function that returns what prepares audio or a chat's images. Only a multimodal processor has that."""
    if not hasattr(processor, "tokenizer"):
        return None
    media_processor = getattr(processor, "feature_extractor", None) if isinstance(kind, Speech) else processor
    if media_processor is None:
        return None
    return lambda: media_processor


def find_old_head(
    trainer: Any, kind: ModelKind, preprocessing: Preprocessing
) -> tuple[ModelKind, Preprocessing, Callable[[Any], Any]]:
    """Find the head that reads the old task.

    A classifier is often given a new head when it is loaded. What it can forget is then the task of the checkpoint that
    it was loaded from, which only that checkpoint's head can read.

    Returns:
        The kind and the preprocessing of the old task, and a function that takes the trainer's model to one that
        shares its backbone and has the old head. If the model has that head already, the function changes nothing.
    """
    unchanged = (kind, preprocessing, lambda model: model)
    if not isinstance(kind, Classifier):
        return unchanged
    model = get_base_model(trainer)
    name = model.name_or_path
    if not name:
        return unchanged

    # Transformers initialises a new head's bias to zero. So a head with any other bias is trained, and is the old one.
    head_bias = _get_head_bias(model)
    if run_on_main_if_sharded(trainer, lambda: head_bias is not None and bool(head_bias.any())):
        return unchanged

    with silence_libraries(), prefix_errors("The checkpoint that the model was loaded from, which has its old head"):
        checkpoint = run_on_main_if_sharded(trainer, lambda: _find_source_checkpoint(model, name))
        old_kind = detect_kind(checkpoint)
    if old_kind is kind:
        if head_bias is None or not kind.is_relabelled(old_kind.load_config(checkpoint), model.config):
            return unchanged
    elif not old_kind.can_swap_heads:
        raise InputError(
            f"The model was loaded from {old_kind.name_with_article}, {name}, whose old task is not read through it."
        )
    if trainer.is_fsdp_enabled:
        raise InputError(f"The model has another head than {name}, and under FSDP that one cannot be put back on.")

    old_model = old_kind.load(checkpoint, (checkpoint, checkpoint), Placement("cpu", model.dtype))

    def attach_old_head(current_model: Any) -> Any:
        return share_backbone(old_model, current_model).to(current_model.device)

    return old_kind, replace(preprocessing, config=old_model.config), attach_old_head


def _get_head_bias(model: Any) -> Tensor | None:
    """Return the bias of the model's last linear layer, if it has one."""
    linear_layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    return linear_layers[-1].bias if linear_layers else None


def _find_source_checkpoint(model: Any, name: str) -> Checkpoint:
    """Find the checkpoint that a model was loaded from. A model does not record its revision, so its weights tell."""
    if Path(name).is_dir():
        return find_checkpoint(name)
    weights = {key: value for key, value in model.base_model.state_dict().items() if isinstance(value, Tensor)}
    for folder in list_cached_revisions(name):
        if have_equal_shared_tensors(weights, LazyStateDict(folder)):
            return find_checkpoint(folder)
    raise InputError(
        f"No downloaded revision of {name} has the model's weights in safetensors. Save the checkpoint in a folder "
        "with save_pretrained, and load the model from there."
    )


def run_on_main_process(trainer: Any, compute: Callable[[], Result]) -> Result:
    """Call `compute` in the main process, and return its result or raise its `InputError` in every process."""
    return broadcast_from_main(compute, is_main=trainer.accelerator.is_main_process)


def run_on_main_if_sharded(trainer: Any, compute: Callable[[], Result]) -> Result:
    """Call `compute` in every process, or only in the main one under FSDP, where no other is sure to have weights."""
    return run_on_main_process(trainer, compute) if trainer.is_fsdp_enabled else compute()


def check_not_sharded(trainer: Any) -> None:
    """Check that the main process has the whole base model, and that nothing but FSDP2 will shard it later."""
    uses_fsdp1 = trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2
    if trainer.is_deepspeed_enabled or uses_fsdp1:
        raise InputError(
            "DeepSpeed and version 1 of FSDP are not supported. Use FSDP's version 2, or the saved checkpoints."
        )
    if _find_fsdp_modules(trainer):
        raise InputError("FSDP has parted the model already. Do this before the trainer first trains or evaluates.")


def _find_fsdp_modules(trainer: Any) -> list[Any]:
    return [module for module in trainer.model.modules() if _is_instance(module, "FSDPModule")]


def _is_instance(model: object, class_name: str) -> bool:
    """Do what `isinstance` does, but by the name of the class, since Sentence Transformers is slow to import."""
    return class_name in _get_class_names(model)


def _get_class_names(model: object) -> list[str]:
    return [cls.__name__ for cls in type(model).__mro__]
