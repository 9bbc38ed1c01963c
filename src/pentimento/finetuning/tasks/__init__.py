"""The kinds of model that are supported, and how a checkpoint's kind is detected before any weight is read."""

from collections.abc import Collection

from pentimento.common import InputError, format_list
from pentimento.finetuning.models.checkpoint import REMOTE_CODE_MESSAGE, Checkpoint, read_json
from pentimento.finetuning.tasks.base import ModelKind
from pentimento.finetuning.tasks.causal_lm import CausalLM
from pentimento.finetuning.tasks.embedder import Embedder
from pentimento.finetuning.tasks.image_classifier import ImageClassifier
from pentimento.finetuning.tasks.masked_lm import MaskedLM
from pentimento.finetuning.tasks.seq2seq import Seq2Seq
from pentimento.finetuning.tasks.sequence_classifier import SequenceClassifier
from pentimento.finetuning.tasks.speech import Speech
from pentimento.finetuning.tasks.token_classifier import TokenClassifier

# The order matters: where a class belongs to several kinds, the first is taken.
KINDS: list[ModelKind] = [
    CausalLM(),
    Seq2Seq(),
    Speech(),
    SequenceClassifier(),
    TokenClassifier(),
    ImageClassifier(),
    MaskedLM(),
    Embedder(),
]


def detect_kind(checkpoint: Checkpoint) -> ModelKind:
    """Detect a checkpoint's kind from a marker file, an adapter's task type, or else the classes in its config.

    Raises:
        InputError: If it is of no supported kind, or needs code of its own.
    """
    config = read_json(checkpoint.folder / "config.json")
    model_type = config["model_type"]
    architectures = config.get("architectures") or []
    architecture_kind = find_kind_by_classes(model_type, architectures)
    if config.get("auto_map") and architecture_kind is None:
        raise InputError(REMOTE_CODE_MESSAGE.format(name=checkpoint.name, family=model_type))

    declared_kinds = _find_declared_kinds(checkpoint, model_type)
    kind = declared_kinds[0] if declared_kinds else architecture_kind

    # A kind with a marker file brings its own pipeline, which can run either sort of network.
    is_encoder_decoder = bool(config.get("is_encoder_decoder"))
    if kind is None or (kind.marker_file is None and kind.is_encoder_decoder != is_encoder_decoder):
        supported = ", ".join(known_kind.name for known_kind in KINDS)
        raise InputError(
            f"{checkpoint.name} is a {format_list(architectures) or model_type}, which is none of the supported "
            f"kinds: {supported}."
        )
    if checkpoint.is_cross_encoder and not isinstance(kind, SequenceClassifier):
        raise InputError(f"{checkpoint.name} is a reranker without a classification head, which is not supported.")
    return kind


def _find_declared_kinds(checkpoint: Checkpoint, model_type: str) -> list[ModelKind]:
    """List the kinds that marker files and an adapter's task type point to. An adapter's come before its base's."""
    declared_kinds: list[ModelKind] = []
    for folder in checkpoint.folders:
        if not checkpoint.is_cross_encoder:  # A cross-encoder has the same marker file as an embedder.
            declared_kinds += [kind for kind in KINDS if kind.marker_file and (folder / kind.marker_file).exists()]
        if folder == checkpoint.adapter:
            task_type = read_json(folder / "adapter_config.json").get("task_type")
            for kind in KINDS:
                if task_type and task_type == kind.peft_task_type and kind.get_architectures(model_type):
                    declared_kinds.append(kind)
    return declared_kinds


def find_kind_by_classes(model_type: str, class_names: Collection[str]) -> ModelKind | None:
    """Find the first kind to which Transformers' own tables assign any of `class_names`.

    If no class is named, it is the first kind that exists for `model_type`.
    """
    for kind in KINDS:
        architectures = kind.get_architectures(model_type)
        if not architectures:
            continue
        # Only the end of a name is compared, since a wrapper such as FSDP puts its own name before the class's.
        if not class_names or any(name.endswith(architectures) for name in class_names):
            return kind
    return None
