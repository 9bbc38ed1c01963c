"""The kinds of model, and telling which one a checkpoint is before any weight is read."""

from collections.abc import Collection

from pentimento.common import InputError, listed
from pentimento.finetuning.models.folders import OWN_CODE, Checkpoint, read_json
from pentimento.finetuning.tasks.base import ModelKind
from pentimento.finetuning.tasks.causal_lm import CausalLM
from pentimento.finetuning.tasks.classifier import ImageClassifier, TextClassifier, TokenClassifier
from pentimento.finetuning.tasks.embedder import Embedder
from pentimento.finetuning.tasks.masked_lm import MaskedLM
from pentimento.finetuning.tasks.seq2seq import Seq2Seq
from pentimento.finetuning.tasks.speech import Speech

KINDS: list[ModelKind] = [
    CausalLM(),
    Seq2Seq(),
    Speech(),
    TextClassifier(),
    TokenClassifier(),
    ImageClassifier(),
    MaskedLM(),
    Embedder(),
]


def detect_kind(checkpoint: Checkpoint) -> ModelKind:
    """By a kind's own file, an adapter's task, or the classes that the config names. An adapter's word comes first."""
    config = read_json(checkpoint.folder / "config.json")
    family, classes = config["model_type"], config.get("architectures") or []
    by_class = kind_for_classes(family, classes)
    if config.get("auto_map") and not by_class:
        raise InputError(OWN_CODE.format(name=checkpoint.name, family=family))
    found = []
    for folder in checkpoint.folders:
        if not checkpoint.is_cross_encoder:
            found += [kind for kind in KINDS if kind.own_file and (folder / kind.own_file).exists()]
        if folder == checkpoint.adapter:
            task = read_json(folder / "adapter_config.json").get("task_type")
            found += [kind for kind in KINDS if task and task == kind.peft_task and kind.classes(family)]
    kind = next(iter(found), by_class)
    if kind is None or not (kind.own_file or bool(config.get("is_encoder_decoder")) == kind.encoder_decoder):
        kinds = ", ".join(each.name for each in KINDS)
        raise InputError(f"{checkpoint.name} is a {listed(classes) or family}, which is none of: {kinds}.")
    if checkpoint.is_cross_encoder and not isinstance(kind, TextClassifier):
        raise InputError(f"{checkpoint.name} is a reranker without a classifier's head. Only those with one are read.")
    return kind


def kind_for_classes(family: str, classes: Collection[str]) -> ModelKind | None:
    """The kind that Transformers' own tables give any of these classes, or, if there are none, the family.

    A wrapper, such as FSDP's, puts its name before that of the class.
    """
    for kind in KINDS:
        if (own := kind.classes(family)) and (not classes or any(each.endswith(own) for each in classes)):
            return kind
    return None
